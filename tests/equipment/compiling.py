"""Compiles equipment that is written in C++ or CUDA, on first use."""

import fcntl
import hashlib
import subprocess

import pytest

from paddle_moe import build
from tests.equipment import ROOT


def shared_library(source, *flags, headers=()):
    """The path of `source` as a library, which is kept under build/ until it, `headers` or `flags` change."""
    if not (nvcc := build.find_nvcc()):
        pytest.skip(f"{source.name} needs nvcc")
    command = [nvcc, "-std=c++17", "-shared", "-cudart=shared", "-Xcompiler=-fPIC", source, *flags]
    digest = hashlib.sha256(str([flags, *(path.read_text() for path in (source, *headers))]).encode()).hexdigest()
    path = ROOT / "build" / "equipment" / f"{source.stem}-{digest[:16]}.so"
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not path.exists():
            subprocess.run([*command, "-o", path.with_suffix(".part")], check=True)
            path.with_suffix(".part").rename(path)
    return path
