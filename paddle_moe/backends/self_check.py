"""Compares the sm100 kernels with the portable ones on small problems, before a process first relies on them."""

import os
import warnings
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe import extension, places
from paddle_moe.backends import calls
from paddle_moe.backends.cuda import SM100_FORMATS
from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import CUDA_BACKENDS, Backend, call_kernel, call_reference
from paddle_moe.formats import FORMATS, Experts
from paddle_moe.reference.linear import LoadedMatrix
from paddle_moe.reference.moe import LoadedExperts
from paddle_moe.router import Router, split_terms

SWITCH = "PADDLE_MOE_DISABLE_SM100"
# Every axis ends in a partial tile, the shared expert's last slice is short, and there are more tiles than SMs.
_CONFIG, _TOKENS = MoEConfig(400, 144, 40, 2, shared_intermediate_size=272), 700
_WHOLE_TOLERANCE = 0.01
# For one row. A product may differ by its last bit, which in gate or up can move a code of the SwiGLU by a whole step.
_PRODUCT_TOLERANCE, _FP8_LAYER_TOLERANCE, _FP4_LAYER_TOLERANCE = 2**-7, 0.06, 0.25

_faults: dict[str, str | None] = {}


class _Draw:
    """The same tensors every time, without touching Paddle's random state."""

    def __init__(self, place: paddle.base.core.Place) -> None:
        self.place, self._generator = place, np.random.default_rng(0)

    def exactly(self, values: object, dtype: str) -> paddle.Tensor:
        return paddle.to_tensor(np.asarray(values, dtype), place=self.place)

    def floats(self, *shape: int, size: float = 1.0, block_rows: int = 128) -> paddle.Tensor:
        """Each block has a different magnitude, so that a misplaced scale changes the result."""
        *matrices, rows, depth = shape
        sizes = size * 4 ** self._generator.uniform(-1, 1, [*matrices, rows // block_rows + 1, depth // 128 + 1])
        sizes = sizes.astype("float32").repeat(block_rows, -2).repeat(128, -1)[..., :rows, :depth]
        return self.exactly((self._generator.random(shape, np.float32) - 0.5) * sizes, "float32")

    def codes(self, *shape: int, least: int = 0, most: int = 255) -> paddle.Tensor:
        return self.exactly(self._generator.integers(least, most, shape, endpoint=True), "uint8")


class Problem(NamedTuple):
    run: Callable[[Backend], paddle.Tensor]
    row_tolerance: float = _PRODUCT_TOLERANCE


def _layer(draw: _Draw, name: str) -> Problem:
    kind, hidden, count = FORMATS[name], _CONFIG.hidden_size, _CONFIG.num_experts
    weights = [
        Experts.quantize(
            kind, draw.floats(experts, 2 * width, hidden, size=0.1), draw.floats(experts, hidden, width, size=0.1)
        )
        for experts, width in ((count, _CONFIG.intermediate_size), (1, _CONFIG.shared_intermediate_size))
    ]
    unused = [-1e3 * (expert % 7 == 0) for expert in range(count)]
    router = Router(*split_terms(draw.floats(count, hidden)), draw.exactly(unused, "float32"))
    scales = draw.exactly([2 / 2688, 4 / 2688], "float32") if kind.calibrated else None
    x = draw.floats(_TOKENS, hidden, block_rows=1)

    def run(backend: Backend) -> paddle.Tensor:
        routed, shared = (calls.pack(experts, _CONFIG, kind, backend) for experts in weights)
        return calls.forward(x, router, LoadedExperts(_CONFIG, kind, backend, routed, shared, scales))

    return Problem(run, _FP4_LAYER_TOLERANCE if kind.calibrated else _FP8_LAYER_TOLERANCE)


def _float32_product(draw: _Draw) -> Problem:
    x, kind = draw.floats(201, 400, block_rows=1), FORMATS["fp8"]
    tensors = [tensor[0] for tensor in kind.ordered(kind.quantize(draw.floats(1, 264, 400)))]
    return Problem(lambda backend: calls.linear(x, LoadedMatrix(kind, backend, tensors, None, 264)))


def _fp4_product(draw: _Draw, fp16: bool) -> Problem:
    a, b = draw.codes(205, 160), draw.codes(3, 200, 160)
    scales = [draw.codes(*shape, least=0x28, most=0x40) for shape in ((384, 20), (3, 256, 20))]
    alphas = draw.exactly([0.5, 1, 2], "float32")
    offsets = [draw.exactly(starts, "int32") for starts in ([0, 5, 5], [0, 128, 128])]
    arguments = a, b, *scales, alphas, *offsets, fp16
    return Problem(lambda backend: call_kernel("fp4_group_mm", *arguments, CUDA_BACKENDS[backend]).astype("float32"))


def _problems(draw: _Draw, name: str) -> list[Problem]:
    """Problems that together reach every GEMM of the format. Float32 row scales make ue8m0 use the FP8 GEMMs."""
    if name == "nvfp4_w4a4":
        return [_layer(draw, name), _fp4_product(draw, False), _fp4_product(draw, True)]
    return [_layer(draw, "fp8"), _float32_product(draw), *([_layer(draw, name)] if name != "fp8" else [])]


def _find_fault(name: str, place: paddle.base.core.Place) -> str | None:
    for problem in _problems(_Draw(place), name):
        expected = problem.run(Backend.PORTABLE).cpu().numpy().astype("float64")
        try:
            errors = problem.run(Backend.SM100).cpu().numpy() - expected
        except (RuntimeError, OSError) as error:
            return f"failed ({error})"
        whole = np.linalg.norm(errors) / np.linalg.norm(expected)
        worst = np.max(np.linalg.norm(errors, axis=1) / np.linalg.norm(expected, axis=1))
        if not (whole < _WHOLE_TOLERANCE and worst < problem.row_tolerance):
            return f"differ from the portable ones by {whole:.1%}, and by {worst:.1%} in the worst row"
    return None


def _is_turned_off() -> bool:
    return os.environ.get(SWITCH, "0") not in ("", "0")


def fault(name: str, beside: paddle.Tensor) -> str | None:
    """Why the sm100 kernels of format `name` must not be used, or None. Only the first call runs them, and warns."""
    if _is_turned_off():
        return f"are turned off by {SWITCH}"
    if name not in _faults:
        place = places.place_of(beside)
        with places.eagerly(), places.as_default(place):
            if extension.kernels().is_capturing(paddle.empty([1], "uint8")):
                return "cannot be checked while a CUDA graph is captured"
            _faults[name] = call_reference(_find_fault, name, place)
        if _faults[name]:
            warnings.warn(
                f"paddle_moe uses its portable backend for {name}, since the sm100 kernels {_faults[name]}. "
                f"Please report this. {SWITCH}=1 keeps them from running at all.",
                RuntimeWarning,
                stacklevel=2,
            )
    return _faults[name]


def is_pending(capability: int, name: str | None) -> bool:
    """Whether a later call may still run the check."""
    return capability == 100 and name in SM100_FORMATS and name not in _faults and not _is_turned_off()
