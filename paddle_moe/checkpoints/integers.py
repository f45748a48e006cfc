"""Integer codes that AWQ, GPTQ and compressed-tensors pack into 32-bit words.

A weight is (code - zero point) * scale, with a scale and a zero point for each group of inputs. `group` is its size,
or None for all inputs.
"""

import functools
import math
from collections.abc import Sequence

import numpy as np
import paddle

from paddle_moe.checkpoints.encodings import SCALE_TYPES, Encoding, Part, Tensors, scale_values
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.formats.groups import GROUP

_WORDS = (paddle.int32,)
_AWQ_ORDER = (0, 4, 1, 5, 2, 6, 3, 7)  # the nibble that holds each of a word's eight output channels


def on_host(array: np.ndarray) -> paddle.Tensor:
    return paddle.to_tensor(np.ascontiguousarray(array), place=paddle.CPUPlace())


def _unpack_rows(words: paddle.Tensor, bits: int, order: Sequence[int], offset: int = 0) -> np.ndarray:
    """uint8 fields of words that each hold several rows. `offset` is added to the whole word, carries and all."""
    unsigned = words.contiguous().numpy().view("uint32") + np.uint32(offset)
    shifts = bits * np.array(order, "uint32")[:, None]
    return (unsigned[:, None] >> shifts & (1 << bits) - 1).astype("uint8").reshape(-1, words.shape[1])


def _bytes(words: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    """Words that hold several columns, with the first in the lowest bits, already have our byte layout."""
    return words.contiguous().view("uint8")


def _awq_codes(words: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
    codes = _unpack_rows(words, 4, _AWQ_ORDER)
    return on_host(codes[:, 0::2] | codes[:, 1::2] << 4)


def _zero_points(suffix: str, bits: int, group: int | None, order: Sequence[int] = (), offset: int = 0) -> Part:
    def convert(words: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
        return on_host(_unpack_rows(words, bits, order or range(32 // bits), offset))

    return Part(suffix, _WORDS, (32 // bits, group), convert)


def _group_indices(group: int | None) -> Part:
    def check(indices: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
        count = indices.shape[1]
        if (indices.numpy() != np.arange(count) // (group or count)).any():
            raise ValueError("reorders the inputs, as GPTQ's desc_act does: we read only groups of adjacent inputs")
        return indices

    return Part("g_idx", (paddle.int32, paddle.int64), (None, 1), check)


def assemble_groups(
    bits: int,
    group: int | None,
    shape: tuple[int, int],
    codes: paddle.Tensor,
    scales: paddle.Tensor,
    zeros: paddle.Tensor | None = None,
    indices: paddle.Tensor | None = None,
) -> Tensors:
    """Split the groups into those of `int4`, or else into a size that divides 128, so that ranks can cut there."""
    (rows, depth), size, is_int4 = shape, group or shape[1], _kind(bits, group) == "int4"
    groups = np.arange(0, depth, GROUP if is_int4 else math.gcd(size, depth, BLOCK)) // size
    points = np.full(scales.shape, 1 << bits - 1, "uint8") if zeros is None else zeros.numpy()[:rows]
    values = scales.contiguous().numpy()
    values, *of_rows = _in_fp16(values) if is_int4 else [values]
    return codes[:, : depth * bits // 8], *map(on_host, (values[:, groups], *of_rows, points[:, groups]))


def _in_fp16(scales: np.ndarray) -> list[np.ndarray]:
    """Factor `scales` into fp16 scales per group and float32 scales per row, exactly if `scales` had 16 bits."""
    if scales.shape[1] == 1:
        return [np.ones_like(scales, "float16"), scales]
    with np.errstate(over="ignore"):
        is_exact = (scales.astype("float16") == scales).all(axis=1, keepdims=True)
    exponents = np.frexp(np.abs(scales).max(axis=1, keepdims=True))[1] - 15  # as high as fp16 has room for
    of_rows = np.ldexp(np.float32(1), np.where(is_exact, 0, exponents.clip(-100)))
    return [(scales / of_rows).astype("float16"), of_rows]


def _kind(bits: int, group: int | None) -> str:
    return "int4" if bits == 4 and (group or GROUP) % GROUP == 0 else f"int{bits}_group"


def _signed(shape: tuple[int, int], codes: paddle.Tensor, scales: paddle.Tensor) -> Tensors:
    return on_host((codes.numpy()[:, : shape[1]] ^ 0x80).view("int8")), scales


def _encoding(bits: int, group: int | None, *parts: Part) -> Encoding:
    return Encoding(_kind(bits, group), parts, assemble=functools.partial(assemble_groups, bits, group))


def _transposed(bits: int, group: int | None, codes: Part, *others: Part) -> Encoding:
    parts = codes, Part("scales", SCALE_TYPES, (1, group), scale_values), *others
    return _encoding(bits, group, *(part._replace(transposed=True) for part in parts))


def awq(group: int | None) -> list[Encoding]:
    codes = Part("qweight", _WORDS, (8, 1), _awq_codes)
    return [_transposed(4, group, codes, _zero_points("qzeros", 4, group, _AWQ_ORDER))]


def gptq(bits: int, group: int | None, is_v2: bool) -> list[Encoding]:
    """GPTQ's first version stores each zero point minus one."""
    codes = Part("qweight", _WORDS, (1, 32 // bits), _bytes)
    zeros = _zero_points("qzeros", bits, group, offset=0 if is_v2 else 0xFFFFFFFF // ((1 << bits) - 1))
    return [_transposed(bits, group, codes, zeros, *indices) for indices in ([], [_group_indices(group)])]


def compressed(bits: int, group: int | None, is_symmetric: bool) -> Encoding:
    codes = Part("weight_packed", _WORDS, (1, 32 // bits), _bytes)
    scales = Part("weight_scale", SCALE_TYPES, (1, group), scale_values)
    if not is_symmetric:
        return _encoding(bits, group, codes, scales, _zero_points("weight_zero_point", bits, group))
    if bits == 8 and group is None:
        return Encoding("int8", (codes, scales), assemble=_signed)
    return _encoding(bits, group, codes, scales)
