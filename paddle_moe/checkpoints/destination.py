"""The folder that `quantize` fills. A manifest of what it wrote tells a later run what it may replace."""

import contextlib
import hashlib
import json
import os
import tempfile
from collections.abc import Collection, Iterator
from pathlib import Path

from paddle_moe.checkpoints.files import CONFIG

MANIFEST = "quantize-manifest.json"


@contextlib.contextmanager
def filling(dest: Path, overwrite: bool, names: Collection[str]) -> Iterator[Path]:
    """An empty folder, whose files move to `dest` if nothing goes wrong. `names` will be among them."""
    old = _replaceable(dest, overwrite)
    _check_room(dest, old, names)
    stamps = _stamps(dest, old)
    # A folder that exists is kept: it may be a mount point, or a shell's working directory.
    home = dest if dest.exists() else dest.parent
    home.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f".{dest.name}.", home) as scratch:
        staged = Path(scratch, "new")
        staged.mkdir()
        yield staged
        new = sorted(path.relative_to(staged).as_posix() for path in staged.rglob("*") if path.is_file())
        digests = {name: _digest(staged / name) for name in new}
        (staged / MANIFEST).write_text(json.dumps({"sha256": digests}, indent=2) + "\n")
        if not dest.exists():
            staged.rename(dest)
            return
        if _stamps(dest, old) != stamps:
            raise FileExistsError(f"{dest} changed during the run, so it is not overwritten")
        _check_room(dest, old, [*new, MANIFEST])
        # Remove the config first and add it last, so that no program can load a mixture of old and new files.
        moves = [(dest / name, Path(scratch, "old", name)) for name in sorted(old, key=lambda name: name != CONFIG)]
        moves += [(staged / name, dest / name) for name in sorted([*new, MANIFEST], key=lambda name: name == CONFIG)]
        _move_all(moves)


def _replaceable(dest: Path, overwrite: bool) -> set[str]:
    """The files in `dest` that an earlier run wrote."""
    if not dest.exists() or (dest.is_dir() and all(_is_scratch(dest, path) for path in dest.iterdir())):
        return set()
    try:
        digests = dict(json.loads((dest / MANIFEST).read_bytes())["sha256"])
    except (FileNotFoundError, NotADirectoryError, KeyError, TypeError, ValueError) as error:
        raise FileExistsError(
            f"{dest} exists, and has no {MANIFEST} to show that quantize wrote it: name a new or empty folder"
        ) from error
    if not overwrite:
        raise FileExistsError(f"{dest} exists: name another folder, or pass --overwrite")
    present = {Path(folder, name).relative_to(dest).as_posix() for folder, _, names in os.walk(dest) for name in names}
    for name in sorted(present & digests.keys()):
        if _digest(dest / name) != digests[name]:
            raise FileExistsError(f"{dest / name} has changed since quantize wrote it: move it, or name another folder")
    return present & {MANIFEST, *digests}


def _is_scratch(dest: Path, path: Path) -> bool:
    """Whether this is a leftover scratch folder. Only SIGKILL or a power cut leaves one behind."""
    return path.name.startswith(f".{dest.name}.") and path.suffix == ".partial"


def _check_room(dest: Path, old: set[str], names: Collection[str]) -> None:
    # Engines load every safetensors file in a folder.
    for name in sorted({*names, *(path.name for path in dest.glob("*.safetensors"))} - old):
        if os.path.lexists(dest / name):
            raise FileExistsError(f"{dest / name} was not written by quantize: move it, or name another folder")


def _stamps(dest: Path, names: Collection[str]) -> dict[str, int]:
    return {name: (dest / name).stat().st_mtime_ns for name in names}


def _digest(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()


def _move_all(moves: list[tuple[Path, Path]]) -> None:
    """Move all the files, or none if a move fails."""
    with contextlib.ExitStack() as undo:
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            undo.callback(_move_back, target, source)  # first, since a signal may come just after the move
            source.rename(target)
        undo.pop_all()


def _move_back(target: Path, source: Path) -> None:
    if not os.path.lexists(source):
        target.rename(source)
