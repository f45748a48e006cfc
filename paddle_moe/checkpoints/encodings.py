"""The ways in which checkpoints store one matrix. The tensors' names, types and shapes tell them apart."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe.checkpoints.matrix import Cell, exponent_values
from paddle_moe.checks import FLOAT_TYPES, FP8
from paddle_moe.formats import CODE_TYPES, nvfp4
from paddle_moe.formats.fp8 import BLOCK, code_values, to_fp8
from paddle_moe.formats.groups import GROUP

KNOWN = (
    f"floats, FP8 (in blocks of {BLOCK} x {BLOCK}, by channel or by tensor), NVFP4, MXFP4, or integers of 4 or 8 bits "
    "from AWQ, GPTQ, compressed-tensors or FastDeploy (WINT4, WINT8)"
)

Tensors = tuple[paddle.Tensor, ...]

SCALE_TYPES = (*FLOAT_TYPES, paddle.float64, FP8)
_OR_EXPONENTS = (*SCALE_TYPES, paddle.uint8)  # E8M0, which tools also store as plain bytes
_WHOLE, _ROW = (None, None), (1, None)
# These serve other engines' arithmetic. We quantise activations dynamically, or not at all.
_STATIC_ACTIVATIONS = ("input_scale", "input_zero_point", "activation_scale")


def _as_stored(tensor: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    return tensor


class Part(NamedTuple):
    """One of the tensors of a matrix.

    Attributes:
        convert: Takes it as [out, in], with FP8 and int8 viewed as uint8, and its stored dtype.
        transposed: Whether it is [in, out] in a checkpoint whose float matrices are not.
        run: If its rows are stored in runs, along one more axis, how many entries each has.
        tiled: Whether it is [out, in] in every checkpoint, with the entries of neighbouring rows mixed.
    """

    suffix: str
    dtypes: tuple[paddle.dtype, ...]
    cell: Cell
    convert: Callable[[paddle.Tensor, paddle.dtype], paddle.Tensor] = _as_stored
    transposed: bool = False
    run: int = 0
    tiled: bool = False


class Encoding(NamedTuple):
    """One tool's tensors for a matrix.

    Attributes:
        kind: A key of `KINDS`.
        input_scale: Of calibrated activations; a checkpoint may go without.
        unused: Suffixes of further tensors that it may have.
        assemble: Makes the kind's tensors from the matrix's shape and the converted parts.
    """

    kind: str
    parts: tuple[Part, ...]
    input_scale: Part | None = None
    unused: tuple[str, ...] = ()
    assemble: Callable[..., Tensors] = lambda shape, *parts: parts


def scale_values(scales: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    if dtype == FP8:
        return code_values(scales.contiguous())
    return exponent_values(scales) if dtype == paddle.uint8 else scales.astype("float32")


def _powers_of_two(scales: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    scales = scale_values(scales, dtype)
    if (np.frexp(scales.cpu().numpy())[0] != 0.5).any():
        raise ValueError("has scales that are not powers of two, though its format is ue8m0 or MXFP4")
    return scales


def _exponents(scales: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    if dtype == paddle.uint8 and scales.cpu().numpy().max() < 255:
        return scales
    bits = _powers_of_two(scales, dtype).cpu().numpy().view("uint32")
    return paddle.to_tensor((bits >> 23).astype("uint8"), place=paddle.CPUPlace())


def _e4m3(scales: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    if dtype in (FP8, paddle.uint8):
        return scales
    codes = to_fp8(scales.astype("float32")).view("uint8")
    if (code_values(codes) != scales.astype("float32")).any():
        raise ValueError("has block scales that e4m3 does not hold, so it is not NVFP4")
    return codes


def _positive(scale: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    scale = scale_values(scale, dtype)
    if not 0 < scale.item() < float("inf"):
        raise ValueError(f"must be positive and finite, not {scale.item()}")
    return scale


def _inverted(scale: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    return _positive(scale, dtype).reciprocal()


def _nvfp4(codes: str, overall: str, input_scale: str, convert: Callable[..., paddle.Tensor]) -> Encoding:
    parts = (
        Part(codes, (paddle.uint8,), (1, 2)),
        Part("weight_scale", (*SCALE_TYPES, paddle.uint8), (1, nvfp4.BLOCK), _e4m3),
        Part(overall, SCALE_TYPES, _WHOLE, convert),
    )
    return Encoding("nvfp4", parts, Part(input_scale, SCALE_TYPES, _WHOLE, convert))


def _by_row(code_type: paddle.dtype, shape: tuple[int, int], codes: paddle.Tensor, scales: paddle.Tensor) -> Tensors:
    codes = codes.contiguous().view("int8") if code_type == paddle.int8 else codes
    return codes, scales.tile([shape[0] // len(scales), 1])


def by_channel(code_type: paddle.dtype, scales: str) -> list[Encoding]:
    """FP8 or int8, with a scale for each output channel or one for all."""
    return [
        Encoding(
            "int8" if code_type == paddle.int8 else "fp8_channel",
            (Part("weight", (code_type,), (1, 1)), Part(scales, SCALE_TYPES, cell, scale_values)),
            unused=_STATIC_ACTIVATIONS,
            assemble=functools.partial(_by_row, code_type),
        )
        for cell in (_ROW, _WHOLE)
    ]


def block_fp8(codes: str, scales: str, is_ue8m0: bool) -> Encoding:
    kind, convert = ("fp8_ue8m0", _powers_of_two) if is_ue8m0 else ("fp8", scale_values)
    code_types = CODE_TYPES if codes == "quant_weight" else (FP8,)  # Paddle saves FP8 as int8.
    return Encoding(kind, (Part(codes, code_types, (1, 1)), Part(scales, _OR_EXPONENTS, (BLOCK, BLOCK), convert)))


def mxfp4(codes: str, scales: str, run: int = 0) -> Encoding:
    code_types = (paddle.uint8, paddle.int8)
    return Encoding(
        "mxfp4", (Part(codes, code_types, (1, 2), run=run), Part(scales, _OR_EXPONENTS, (1, GROUP), _exponents))
    )


FLOATS = Encoding("bf16", (Part("weight", FLOAT_TYPES, (1, 1)),))
MODELOPT_NVFP4 = _nvfp4("weight", "weight_scale_2", "input_scale", _positive)
COMPRESSED_NVFP4 = _nvfp4("weight_packed", "weight_global_scale", "input_global_scale", _inverted)
