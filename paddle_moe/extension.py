"""Loads the compiled kernels and tells which tensors they can serve."""

import functools
import hashlib
import importlib
import json
import platform
import sys
from collections.abc import Collection
from pathlib import Path
from types import ModuleType

import paddle

from paddle_moe.checks import KERNELS
from paddle_moe.places import as_default, eagerly, place_of
from paddle_moe.version import VERSION

LIBRARY = Path(__file__).with_name("_kernels.so")
MANIFEST = LIBRARY.with_suffix(".json")
IS_CHECKOUT = not LIBRARY.with_name("custom_ops").is_dir()
SOURCES = LIBRARY.parents[IS_CHECKOUT] / "custom_ops"
LEAST_CAPABILITY = 80
# In a checkout, the `paddle-moe` command may belong to an installed copy.
HOW_TO_BUILD = f"Run `python -m paddle_moe build` in {SOURCES.parent}." if IS_CHECKOUT else "Run `paddle-moe build`."


def environment() -> str:
    """All that a build depends on besides the GPU."""
    version = paddle.__version__ if paddle.__version__ != "0.0.0" else paddle.version.commit  # a development build
    has_cuda = paddle.is_compiled_with_cuda()
    wheel = f"paddlepaddle-gpu {version} for CUDA {paddle.version.cuda()}" if has_cuda else f"paddlepaddle {version}"
    python = ".".join(platform.python_version_tuple()[:2])
    return f"paddle_moe {VERSION}, {wheel}, Python {python}"


def sources_digest() -> str:
    return hashlib.sha256(b"".join(path.read_bytes() for path in sorted(SOURCES.rglob("*.*")))).hexdigest()


def is_built() -> bool:
    return LIBRARY.exists() and MANIFEST.exists()


def built_targets() -> list[str]:
    return json.loads(MANIFEST.read_text())["targets"] if is_built() else []


@functools.cache
def kernels() -> ModuleType:
    """The extension module. Loading it registers the `paddle_moe_<name>` ops."""
    if not is_built():
        raise RuntimeError(f"paddle_moe's CUDA kernels are not built. {HOW_TO_BUILD}")
    built = json.loads(MANIFEST.read_text())
    if (built_for := built["built_for"]) != environment():
        raise RuntimeError(f"The kernels were built for {built_for}, but this is {environment()}. {HOW_TO_BUILD}")
    # pip leaves the library behind when it installs another commit of the same version.
    if not IS_CHECKOUT and built.get("sources") != sources_digest():
        raise RuntimeError(f"The kernels were built from another revision of paddle_moe {VERSION}. {HOW_TO_BUILD}")
    from paddle.utils.cpp_extension import load_op_meta_info_and_register_op

    try:
        load_op_meta_info_and_register_op(str(LIBRARY))
    except RuntimeError as error:  # such as a CUDA toolkit that has since been removed
        raise RuntimeError(f"{LIBRARY} cannot be loaded. {HOW_TO_BUILD} Paddle says: {error}") from None
    return importlib.import_module(KERNELS)


def check_served(capability: int, built: Collection[str]) -> None:
    """Refuse an NVIDIA GPU for which none of the `built` targets has kernels."""
    if capability < LEAST_CAPABILITY:
        raise RuntimeError(
            f'The kernels need sm80 or later, but this GPU is sm{capability}. Use paddle.set_device("cpu").'
        )
    if str(capability) not in [target.rstrip("a") for target in built]:
        targets = ", ".join(f"sm{target}" for target in built) or "no GPU"
        raise RuntimeError(f"The kernels were built for {targets}, but this GPU is sm{capability}. {HOW_TO_BUILD}")


_capabilities: dict[int | str, int] = {}


def capability(tensor: paddle.Tensor) -> int:
    """The compute capability (90 for Hopper) of the NVIDIA GPU that holds `tensor`, or 0 on any other device."""
    loaded = sys.modules.get(KERNELS)
    key = loaded and loaded.place_number(tensor)
    if not key:
        key = tensor._place_str if isinstance(tensor, paddle.Tensor) else str(place_of(tensor))
    if key not in _capabilities:
        _capabilities[key] = _ask_cuda(place_of(tensor))
    return _capabilities[key]


def _ask_cuda(place: paddle.base.core.Place) -> int:
    with eagerly(), as_default(place):
        probe = paddle.empty([1], "uint8")
    # A device plug-in may be any maker's, so only CUDA can tell whether the memory is its own.
    is_cuda = probe.place.is_gpu_place() and not paddle.is_compiled_with_rocm()
    if not (is_cuda or (probe.place.is_custom_place() and is_built())):
        return 0
    found: int = kernels().compute_capability(probe)
    if is_cuda and not found:
        raise RuntimeError(
            f"The CUDA toolkit that built the kernels cannot use {place}, most likely because the driver is older. "
            f"Set CUDA_HOME to a toolkit no newer than the CUDA version that nvidia-smi shows. {HOW_TO_BUILD}"
        )
    if found:
        check_served(found, built_targets())
    return found
