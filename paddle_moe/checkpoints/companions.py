"""The files that travel with a model's weights: its tokenizer, chat templates, card, licences and code."""

import fnmatch
import os
from pathlib import Path
from typing import NamedTuple

from paddle_moe.checkpoints.destination import MANIFEST
from paddle_moe.checkpoints.files import CONFIG, INDEX, CheckpointFiles

# Other copies of the weights, and a trainer's state.
_WEIGHT_TYPES = "safetensors bin pt pth ckpt distcp pdparams pdiparams pdopt gguf h5 msgpack onnx onnx_data"
_WEIGHTS = [f"*.{suffix}{index}" for suffix in _WEIGHT_TYPES.split() for index in ("", ".index.json")]


class Companions(NamedTuple):
    copied: dict[str, Path]  # by their names in the checkpoint
    left_out: list[str]


def companions(files: CheckpointFiles) -> Companions:
    """Everything but hidden files, weights, and folders that hold weights or are links."""
    root, found = files.folder(without=_WEIGHTS), Companions({}, [])
    rewritten = {CONFIG, INDEX, MANIFEST, *files.shards}

    def visit(folder: Path) -> None:
        for path in sorted(folder.iterdir()):
            name = path.relative_to(root).as_posix()
            if path.name.startswith(".") or name in rewritten:
                continue
            if path.is_file() and not _is_weights(path.name):
                found.copied[name] = path
            elif path.is_dir() and not path.is_symlink() and not any(map(_is_weights, os.listdir(path))):
                visit(path)
            else:
                found.left_out.append(name)

    visit(root)
    return found


def _is_weights(name: str) -> bool:
    return any(fnmatch.fnmatchcase(name, pattern) for pattern in _WEIGHTS)
