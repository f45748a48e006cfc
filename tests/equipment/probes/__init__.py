"""Test equipment in CUDA, compiled on first use."""

import contextlib
import ctypes
import functools
import os
import types
from pathlib import Path

import paddle

from paddle_moe import extension
from tests.equipment.compiling import shared_library

HERE = Path(__file__).parent


@functools.cache
def libraries():
    """The paths of probes.cu and fences.cc as libraries."""
    site = Path(paddle.__file__).parent
    with_paddle = f"-I{site}/include", f"-I{site}/include/third_party", f"-L{site}/libs", "-lphi_core", "-lcommon"
    probes = shared_library(HERE / "probes.cu", "-arch=native", "-w")
    return probes, shared_library(HERE / "fences.cc", "-w", *with_paddle)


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


def copy_late(device, pairs):
    """Fills each target from its source, in a kernel that lets the next one start some milliseconds before that."""
    pairs = [(target, source) for target, source in pairs if target.size]
    copies = [(to.data_ptr(), source.data_ptr(), int(to.size) * to.element_size()) for to, source in pairs]
    _call("copy_late", (ctypes.c_int64 * 3 * len(copies))(*copies), len(copies), _stream(device))


def plant_early_read(device, target, source):
    _call("plant_early_read", target.data_ptr(), source.data_ptr(), _stream(device))


def plant_store(device, address):
    _call("plant_store", address, _stream(device))


def plant_race(device, address):
    _call("plant_race", address, _stream(device))


def take_launches():
    """The kernels launched since the last call, if probes.so is in LD_PRELOAD."""
    take = _loaded()[0].take_launches
    take.restype = ctypes.c_char_p
    return take().decode().split()
