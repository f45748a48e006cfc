"""FP8 weights with one float32 scale for each 128 x 128 block."""

import paddle
import paddle.nn.functional as F

from paddle_moe.reference.fp8 import BLOCK, FP8_MAX, num_blocks, split_blocks, to_fp8, ue8m0_scales
from paddle_moe.reference.tensors import look_up

_LEAST_AMAX = 1e-4
_MAGNITUDES = [code / 512 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127)] + [0.0]
_CODE_VALUES = _MAGNITUDES + [-magnitude for magnitude in _MAGNITUDES]
_CODE_DIVISORS = ([1.0] * 127 + [0.0]) * 2


def _as_blocks(matrices: paddle.Tensor) -> paddle.Tensor:
    """[matrices, rows, depth] as float32 [matrices, row blocks, 128, depth blocks, 128], padded with zeros."""
    count, rows, depth = matrices.shape
    matrices = matrices.astype("float32")
    if rows % BLOCK or depth % BLOCK:
        matrices = F.pad(matrices, [0, 0, 0, -rows % BLOCK, 0, -depth % BLOCK])
    return matrices.reshape([count, num_blocks(rows), BLOCK, num_blocks(depth), BLOCK])


def _from_blocks(blocks: paddle.Tensor, rows: int, depth: int) -> paddle.Tensor:
    return blocks.reshape([0, blocks.shape[1] * BLOCK, -1])[:, :rows, :depth]


def power_of_two_range(amax: paddle.Tensor) -> paddle.Tensor:
    """The least range that covers `amax` with a scale that is a power of two."""
    return ue8m0_scales(amax)[0] * FP8_MAX


def quantize(weights: paddle.Tensor, ue8m0: bool = False) -> list[paddle.Tensor]:
    """The uint8 codes and the scales of [matrices, rows, depth]."""
    _, rows, depth = weights.shape
    codes, scales = [], []
    for matrix in weights:  # One at a time, to bound the float32 copies.
        blocks = _as_blocks(matrix.unsqueeze(0))
        amax = blocks.abs().max(axis=4, keepdim=True).max(axis=2, keepdim=True).clip(min=_LEAST_AMAX)
        amax = power_of_two_range(amax) if ue8m0 else amax
        limit = paddle.full_like(amax, FP8_MAX)
        codes.append(to_fp8(_from_blocks(blocks * (limit / amax), rows, depth)).view("uint8"))
        scales.append((amax / limit).squeeze([2, 4]))
    return [paddle.concat(codes), paddle.concat(scales)]


def quantize_ue8m0(weights: paddle.Tensor) -> list[paddle.Tensor]:
    return quantize(weights, ue8m0=True)


def code_values(codes: paddle.Tensor) -> paddle.Tensor:
    """The bytes of e4m3 codes as float32."""
    if isinstance(codes, paddle.Tensor):
        return codes.view("float8_e4m3fn").astype("float32")
    codes = codes.astype("uint8")
    # A static graph has no views, and a saved one cannot hold a NaN constant: NaN's codes give 0 / 0.
    return look_up(_CODE_VALUES, codes) / look_up(_CODE_DIVISORS, codes)


def dequantize(codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    count, rows, depth = codes.shape
    values = code_values(codes) if codes.dtype in (paddle.uint8, paddle.int8) else codes
    # Paddle broadcasts quickly only along the last axis.
    row_scales = scales.unsqueeze(2).tile([1, 1, BLOCK, 1]).flatten(1, 2)[:, :rows].reshape([count * rows, -1, 1])
    return (split_blocks(values.flatten(0, 1)) * row_scales).reshape([count, rows, -1])[:, :, :depth]


def product(rows: paddle.Tensor, codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    """Float32 rows times one transposed matrix."""
    return paddle.matmul(rows, dequantize(codes.unsqueeze(0), scales.unsqueeze(0))[0], transpose_y=True)
