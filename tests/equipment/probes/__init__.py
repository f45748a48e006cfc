"""Test equipment in CUDA, compiled on first use."""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import subprocess
import types
from pathlib import Path

import paddle

from paddle_moe import extension
from paddle_moe.build import find_nvcc
from tests.equipment import ROOT

HERE = Path(__file__).parent
BUILD = ROOT / "build" / "probes"


@functools.cache
def libraries():
    """The paths of probes.cu and fences.cc as libraries."""
    site = Path(paddle.__file__).parent
    sources = HERE / "probes.cu", HERE / "fences.cc"
    digest = hashlib.sha256(b"".join([bytes(site), *map(Path.read_bytes, sources)])).hexdigest()[:16]
    folder = BUILD / digest
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{source.stem}.so" for source in sources]
    with (folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder / "done").exists():
            nvcc = [find_nvcc(), "-std=c++17", "-shared", "-cudart=shared", "-arch=native", "-Xcompiler=-fPIC", "-w"]
            with_paddle = [f"-I{site}/include", f"-I{site}/include/third_party", f"-L{site}/libs"]
            flags = [], [*with_paddle, "-lphi_core", "-lcommon"]
            compilers = [
                subprocess.Popen([*nvcc, source, *more, "-o", path])
                for source, more, path in zip(sources, flags, paths, strict=True)
            ]
            assert [compiler.wait() for compiler in compilers] == [0, 0], "the probes did not compile"
            (folder / "done").touch()
    return paths


@functools.cache
def _loaded():
    extension.kernels()  # It loads what the probes link to.
    return [ctypes.CDLL(path, os.RTLD_GLOBAL) for path in libraries()]


def _call(name, *arguments):
    (function,) = (getattr(library, name) for library in _loaded() if hasattr(library, name))
    error = function(*(ctypes.c_void_p(each) if isinstance(each, int) else each for each in arguments))
    assert error == 0, f"CUDA error {error} in {name}"


def _count(name):
    count = ctypes.c_uint64()
    _call(name, ctypes.byref(count))
    return count.value


def _stream(device):
    return paddle.device.current_stream(device).stream_base.raw_stream


def compare(device, actual, expected, mask):
    """Adds the bytes that differ under `mask` to `take_differences`, on the stream. The tensors are contiguous."""
    _call("compare_bytes", actual.data_ptr(), expected.data_ptr(), mask.data_ptr(), int(mask.size), _stream(device))


def take_differences():
    return _count("take_differences")


@contextlib.contextmanager
def fenced(device, guarded=True):
    """What is allocated inside starts as NaN, and lies between guard bytes that must not change."""
    if device == "cpu":
        yield
        return
    kind, index = device.split(":")
    _call("start_fences", kind.encode(), int(index), _stream(device), int(guarded))
    usage = types.SimpleNamespace()
    try:
        yield usage
    finally:
        usage.peak_bytes, changed = _count("stop_fences"), take_differences()
    assert changed == 0, f"{changed} guard bytes were overwritten"


@contextlib.contextmanager
def sms_held(spared):
    """Another kernel holds all SMs but `spared` until the block ends. Wait only for single streams inside."""
    _call("hold_sms", spared)
    try:
        yield
    finally:
        left = _count("release_sms")
    assert left <= spared, "the work did not end until the other kernel gave up its SMs"


def plant_store(device, address):
    _call("plant_store", address, _stream(device))


def plant_race(device, address):
    _call("plant_race", address, _stream(device))


def take_launches():
    """The kernels launched since the last call, if probes.so is in LD_PRELOAD."""
    take = _loaded()[0].take_launches
    take.restype = ctypes.c_char_p
    return take().decode().split()
