"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import huggingface_hub
import paddle
import safetensors
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

_INDEX, _SINGLE = "model.safetensors.index.json", "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"


class CheckpointFiles:
    """Opens, and downloads, a shard only when one of its tensors is read."""

    def __init__(self, source: str | os.PathLike[str]) -> None:
        self.source = os.path.expanduser(source)
        self._shards: dict[str, Any] = {}
        self.config = self._read_json(self._require("config.json"))

    @functools.cached_property
    def _shard_of(self) -> dict[str, str]:
        if index := self._find(_INDEX):
            return self._read_json(index).get("weight_map", {})
        return dict.fromkeys(self._open(_SINGLE).keys(), _SINGLE)

    def __contains__(self, name: str) -> bool:
        return name in self._shard_of

    def read(self, name: str, shape: list[int] | None = None) -> paddle.Tensor:
        """A tensor of `shape` on the CPU. It is a view of the file, so only the parts that are used get read."""
        if name not in self:
            raise ValueError(f"{self.source} has no tensor {name}")
        shard = self._shard_of[name]
        if name not in self._open(shard).keys():  # noqa: SIM118 (not a dict)
            raise ValueError(f"{self.source}/{shard} has no tensor {name}, though {_INDEX} says so")
        stored = self._open(shard).get_slice(name)
        if shape is not None and stored.get_shape() != shape:
            raise ValueError(
                f"{self.source}/{shard}: {name} has shape {stored.get_shape()}, but config.json implies {shape}"
            )
        return self._open(shard).get_tensor(name)

    def _find(self, name: str) -> Path | None:
        if os.path.isdir(self.source):
            path = Path(self.source, name)
            return path if path.is_file() else None
        try:
            return Path(huggingface_hub.hf_hub_download(self.source, name))
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.source} is neither a folder nor a model that the hub lets you read"
            ) from error
        except EntryNotFoundError as error:
            # Offline, the index of a cached single-file model is missing in the same way as an uncached file.
            if isinstance(error, LocalEntryNotFoundError) and name != _INDEX:
                raise
            return None

    def _require(self, name: str) -> Path:
        if path := self._find(name):
            return path
        raise FileNotFoundError(f"{self.source} has no {name}")

    def _open(self, shard: str) -> Any:
        if shard not in self._shards:
            path = self._require(shard)
            try:
                self._shards[shard] = safetensors.safe_open(path, framework="paddle", device="cpu")
            except safetensors.SafetensorError as error:
                raise _unreadable(path, f"is truncated or not a safetensors file ({error})") from error
        return self._shards[shard]

    @staticmethod
    def _read_json(path: Path) -> dict[str, Any]:
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise _unreadable(path, f"is not valid JSON ({error})") from error
        if not isinstance(content, dict):
            raise ValueError(f"{path} must hold a JSON object, not a {type(content).__name__}")
        return content


def _unreadable(path: Path, cause: str) -> ValueError:
    with path.open("rb") as file:
        is_pointer = file.read(len(_LFS_POINTER)) == _LFS_POINTER
    return ValueError(f"{path} {'is a Git LFS pointer: run `git lfs pull`' if is_pointer else cause}")
