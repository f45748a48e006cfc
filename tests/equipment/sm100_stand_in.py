"""Makes any GPU pass for sm100, with `sm100_stand_in.cu` in the place of CUTLASS's GEMMs."""

import contextlib
import ctypes
import functools
import importlib.metadata
import re
from pathlib import Path

import numpy as np
import pytest

from paddle_moe import backends, extension
from paddle_moe.backends import self_check
from tests.equipment.compiling import shared_library

SCALINGS, OUTPUT_TYPES = ("Blockwise", "MxFp8", "Nvfp4"), ("Bf16", "Fp16", "Fp32")
FAULTS = (None, "fails to launch", "shifts scales", "skips a row")
SOURCE = Path(__file__).with_suffix(".cu")
# The instantiations that a build for sm100 has; the stand-in takes no others.
GEMMS = {
    (SCALINGS.index(scaling), OUTPUT_TYPES.index(output))
    for path in extension.SOURCES.glob("**/tcgen05/*.cu")
    for scaling, output in re.findall(r"<Scaling::k(\w+), FloatType::k(\w+)>", path.read_text())
}


class Controls(ctypes.Structure):
    _fields_ = (
        ("fault", ctypes.c_int64),
        ("compares_layouts", ctypes.c_int64),
        ("launches", ctypes.c_int64 * 3 * 3),
        ("offsets_compared", ctypes.c_int64),
        ("offsets_wrong", ctypes.c_int64),
    )

    def launched(self):
        return {(scaling, output) for scaling, output in np.ndindex(3, 3) if self.launches[scaling][output]}


@functools.cache
def library():
    extension.kernels()  # It brings CUDA's runtime.
    if not (cutlass := list(importlib.metadata.distributions(name="nvidia-cutlass"))):
        pytest.skip("the stand-in needs nvidia-cutlass")
    flags = ["-DNDEBUG", "--expt-relaxed-constexpr", "-Xcompiler=-O1"]
    flags += [f"-I{extension.SOURCES}", "-isystem", cutlass[0].locate_file("cutlass_library/source/include")]
    flags += [f"-gencode=arch=compute_{target},code=sm_{target}" for target in extension.built_targets()]
    headers = [next(extension.SOURCES.glob(f"**/sm100/{name}")) for name in ("arguments.cuh", "gemms.h")]
    loaded = ctypes.CDLL(shared_library(SOURCE, *flags, headers=headers))
    loaded.StandIn.restype = loaded.ControlsAddress.restype = ctypes.c_void_p
    return loaded


def scale_offsets(scaling, rows, depth):
    offsets = np.empty((rows, depth), np.int32)
    library().ScaleOffsets(SCALINGS.index(scaling), rows, depth, ctypes.c_void_p(offsets.ctypes.data))
    return offsets


def gemm_table():
    """The extension's own table of GEMMs, as addresses by scaling and output type."""
    return np.ctypeslib.as_array((ctypes.c_uint64 * 3 * 3).from_address(extension.kernels().sm100_gemm_table()))


@contextlib.contextmanager
def standing_in():
    """Yields the stand-in's controls. No format has been checked yet."""
    controls = Controls.from_address(library().ControlsAddress())
    ctypes.memset(ctypes.addressof(controls), 0, ctypes.sizeof(controls))
    table = gemm_table()
    original, capability, targets = table.copy(), extension.capability, extension.built_targets()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "capability", lambda tensor: 100 if capability(tensor) else 0)
        patch.setattr(extension, "built_targets", lambda: [*targets, "100a"])
        patch.setattr(backends, "_settled", {})
        patch.setattr(self_check, "_faults", {})
        patch.delenv(self_check.SWITCH, raising=False)
        try:
            for scaling, output in GEMMS:
                table[scaling, output] = library().StandIn(scaling)
            yield controls
        finally:
            table[:] = original
