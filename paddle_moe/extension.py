"""Loads the compiled kernels and tells which tensors they can serve."""

import functools
import importlib
import json
import platform
from pathlib import Path
from types import ModuleType

import paddle

from paddle_moe.version import VERSION

LIBRARY = Path(__file__).with_name("_kernels.so")
MANIFEST = LIBRARY.with_suffix(".json")
HOW_TO_BUILD = "Run `paddle-moe build`, or `python setup_ops.py install` in the checkout."


def environment() -> str:
    """All that a build depends on besides the GPU."""
    wheel = "paddlepaddle-gpu" if paddle.is_compiled_with_cuda() else "paddlepaddle"
    python = ".".join(platform.python_version_tuple()[:2])
    return f"paddle_moe {VERSION}, {wheel} {paddle.__version__}, Python {python}"


def is_built() -> bool:
    return LIBRARY.exists() and MANIFEST.exists()


def built_targets() -> list[str]:
    return json.loads(MANIFEST.read_text())["targets"] if is_built() else []


@functools.cache
def kernels() -> ModuleType:
    """The extension module. Loading it registers the `paddle_moe_<name>` ops."""
    if not is_built():
        raise RuntimeError(f"paddle_moe's CUDA kernels are not built. {HOW_TO_BUILD}")
    built_for = json.loads(MANIFEST.read_text())["built_for"]
    if built_for != environment():
        raise RuntimeError(f"The kernels were built for {built_for}, but this is {environment()}. {HOW_TO_BUILD}")
    from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

    load_op_meta_info_and_register_op(str(LIBRARY))
    return importlib.import_module("paddle_moe._kernels")


_capabilities: dict[str, int] = {}


def capability(tensor: paddle.Tensor) -> int:
    """The compute capability (90 for Hopper) of the NVIDIA GPU that holds `tensor`, or 0 on any other device.

    While a static graph is traced, tensors have no place and the default device counts.
    """
    eager = isinstance(tensor, paddle.Tensor)
    key = tensor._place_str if eager else str(paddle.framework._current_expected_place_())
    if key not in _capabilities:
        _capabilities[key] = _ask_cuda(tensor.place if eager else paddle.framework._current_expected_place_())
    return _capabilities[key]


def _ask_cuda(place: paddle.base.core.Place) -> int:
    with paddle.base.dygraph.guard():  # Its `place` argument is ignored when it comes from a tensor.
        probe = paddle.empty([1], "uint8", device=place)  # The guard takes a tensor's place for the default device.
    # A device plug-in may be any maker's, so only CUDA can tell whether the memory is its own.
    is_cuda = probe.place.is_gpu_place() and not paddle.is_compiled_with_rocm()
    if not (is_cuda or (probe.place.is_custom_place() and is_built())):
        return 0
    found: int = kernels().compute_capability(probe)
    if found and str(found) not in [target.rstrip("a") for target in built_targets()]:
        targets = ", ".join(f"sm{target}" for target in built_targets())
        raise RuntimeError(f"The kernels were built for {targets}, but {place} is sm{found}. {HOW_TO_BUILD}")
    return found
