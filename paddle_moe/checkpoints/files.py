"""The files of a checkpoint, in a folder or on the Hugging Face hub."""

import bisect
import functools
import json
import math
import os
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Any

import huggingface_hub
import numpy as np
import paddle
import safetensors
from huggingface_hub.errors import (
    EntryNotFoundError,
    HFValidationError,
    LocalEntryNotFoundError,
    RepositoryNotFoundError,
)

from paddle_moe.checkpoints.hub import quiet_requests

CONFIG, INDEX, _SINGLE = "config.json", "model.safetensors.index.json", "model.safetensors"
_LFS_POINTER = b"version https://git-lfs"


class CheckpointFiles:
    """Opens, and downloads, a shard only when one of its tensors is read.

    Attributes:
        source: The folder or the hub id.
        settings: The content of config.json.
    """

    in_out = False

    def __init__(self, source: str | os.PathLike[str]) -> None:
        if not isinstance(source, str | os.PathLike):
            raise TypeError(f"source must be a folder or a model id on the hub, not {type(source).__name__}")
        self.source = os.path.expanduser(source)
        if os.path.isfile(self.source):
            raise NotADirectoryError(f"{self.source} is a file: give the folder that holds {CONFIG} and the weights")
        self._is_local = os.path.isdir(self.source)
        self._revision: str | None = None
        self._shards: dict[str, Any] = {}
        self._headers: dict[str, dict[str, Any]] = {}
        self._views: dict[str, paddle.Tensor] = {}
        path = self.require(CONFIG)
        self.settings = _read_json(path)
        # The other files must come from the same commit, whose hash is the name of the cache's folder.
        if not self._is_local:
            self._revision = path.parent.name

    @property
    def names(self) -> Collection[str]:
        """The names of all tensors."""
        return self._shard_of.keys()

    def names_under(self, prefix: str) -> Collection[str]:
        names = self._sorted_names
        return names[bisect.bisect_left(names, prefix) : bisect.bisect_left(names, prefix + chr(sys.maxunicode))]

    def where(self, name: str | None = None) -> str:
        """The file of a tensor, or of the settings, for an error message."""
        return f"{self.source}/{CONFIG if name is None else self._shard_of[name]}"

    def read(self, name: str) -> paddle.Tensor:
        """A tensor on the CPU. It is a view of the file, so only the parts that are used get read.

        E8M0 scales, which Paddle has no type for, come as their bytes.
        """
        if name not in self._views:  # Paddle aborts when it frees a second view that safetensors made at one address.
            self._views[name] = self._view(name)
        return self._views[name]

    def release(self) -> None:
        """Unmap the files once their views are gone, so that what was read no longer counts as our memory."""
        self._shards, self._views = {}, {}

    def _view(self, name: str) -> paddle.Tensor:
        shard = self._open(self._shard_of[name])
        try:
            return shard.get_tensor(name)
        except safetensors.SafetensorError as error:
            raise ValueError(f"{self.where(name)} has no tensor {name}, though {INDEX} says so") from error
        except AttributeError as error:
            dtype = shard.get_slice(name).get_dtype()
            if dtype == "F8_E8M0":
                return self._bytes_of(name)
            raise ValueError(f"{self.where(name)}: {name} is {dtype}, a type that Paddle lacks") from error

    def _bytes_of(self, name: str) -> paddle.Tensor:
        """A tensor of one-byte entries, as uint8. `safetensors` has checked the header, but does not give offsets."""
        with self.require(self._shard_of[name]).open("rb") as file:
            size = int.from_bytes(file.read(8), "little")
            if file.name not in self._headers:
                self._headers[file.name] = json.loads(file.read(size))
            entry = self._headers[file.name][name]
            file.seek(8 + size + entry["data_offsets"][0])
            values = np.fromfile(file, "uint8", math.prod(entry["shape"]))
        return paddle.to_tensor(values.reshape(entry["shape"]), place=paddle.CPUPlace())

    def require(self, name: str) -> Path:
        """A file of the checkpoint, downloaded if need be."""
        if path := self._find(name):
            return path
        raise FileNotFoundError(f"{self.source} has no {name}")

    def folder(self, without: list[str]) -> Path:
        """Where the files are. From the hub, it downloads all that match none of the patterns `without`."""
        if self._is_local:
            return Path(self.source)
        with quiet_requests():
            found = huggingface_hub.snapshot_download(self.source, revision=self._revision, ignore_patterns=without)
        return Path(found)

    @property
    def shards(self) -> set[str]:
        """The names of the files that hold the tensors."""
        return set(self._shard_of.values())

    @functools.cached_property
    def _sorted_names(self) -> list[str]:
        return sorted(self.names)

    @functools.cached_property
    def _shard_of(self) -> dict[str, str]:
        # As in `transformers`, which leaves a stale index behind when it saves one file over shards.
        if self._find(_SINGLE):
            return dict.fromkeys(self._open(_SINGLE).keys(), _SINGLE)
        index = self._find(INDEX)
        if not index:
            raise FileNotFoundError(
                f"{self.source} has no {_SINGLE} or {INDEX}. Pickled weights (.bin, .pdparams) are never read: "
                "save the model as safetensors."
            )
        shard_of = _read_json(index).get("weight_map")
        if not isinstance(shard_of, dict) or not all(isinstance(shard, str) for shard in shard_of.values()):
            raise ValueError(f"{index} must have a weight_map from tensor names to file names")
        if outside := [shard for shard in set(shard_of.values()) if os.path.isabs(shard) or ".." in Path(shard).parts]:
            raise ValueError(f"{index} names {outside[0]}, which is outside the checkpoint")
        return shard_of

    def _find(self, name: str) -> Path | None:
        if self._is_local:
            path = Path(self.source, name)
            return path if path.is_file() else None
        try:
            with quiet_requests():
                return Path(huggingface_hub.hf_hub_download(self.source, name, revision=self._revision))
        except (HFValidationError, RepositoryNotFoundError) as error:
            raise FileNotFoundError(
                f"{self.source} is neither a folder nor a model that the hub lets you read"
            ) from error
        except EntryNotFoundError as error:
            # Offline, a file that the model lacks is missing in the same way as one that is not cached.
            if isinstance(error, LocalEntryNotFoundError) and name != _SINGLE:
                raise FileNotFoundError(
                    f"{self.source} is not a folder, and its {name} is not cached and could not be downloaded"
                ) from error
            return None

    def _open(self, shard: str) -> Any:
        if shard not in self._shards:
            path = self.require(shard)
            try:
                self._shards[shard] = safetensors.safe_open(path, framework="paddle", device="cpu")
            except safetensors.SafetensorError as error:
                raise _unreadable(path, f"is truncated or not a safetensors file ({error})") from error
        return self._shards[shard]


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
