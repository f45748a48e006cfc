"""FP8 weights with one float32 scale for each 128 x 128 block."""

import math

import paddle
import paddle.nn.functional as F

from paddle_moe.reference.fp8 import BLOCK, FP8_MAX, num_blocks, to_fp8

_LEAST_AMAX = 1e-4
_MAGNITUDES = [code / 512 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127)] + [math.nan]
_CODE_VALUES = _MAGNITUDES + [-magnitude for magnitude in _MAGNITUDES]


def _as_blocks(matrices: paddle.Tensor) -> paddle.Tensor:
    """[matrices, rows, depth] as float32 [matrices, row blocks, 128, depth blocks, 128], padded with zeros."""
    count, rows, depth = matrices.shape
    matrices = matrices.astype("float32")
    if rows % BLOCK or depth % BLOCK:
        matrices = F.pad(matrices, [0, 0, 0, -rows % BLOCK, 0, -depth % BLOCK])
    return matrices.reshape([count, num_blocks(rows), BLOCK, num_blocks(depth), BLOCK])


def _from_blocks(blocks: paddle.Tensor, rows: int, depth: int) -> paddle.Tensor:
    return blocks.reshape([0, blocks.shape[1] * BLOCK, -1])[:, :rows, :depth]


def quantize(weights: paddle.Tensor) -> list[paddle.Tensor]:
    """The uint8 codes and the scales of [matrices, rows, depth]."""
    _, rows, depth = weights.shape
    codes, scales = [], []
    for matrix in weights:  # One at a time, to bound the float32 copies.
        blocks = _as_blocks(matrix.unsqueeze(0))
        amax = blocks.abs().max(axis=4, keepdim=True).max(axis=2, keepdim=True).clip(min=_LEAST_AMAX)
        limit = paddle.full_like(amax, FP8_MAX)
        codes.append(to_fp8(_from_blocks(blocks * (limit / amax), rows, depth)).view("uint8"))
        scales.append((amax / limit).squeeze([2, 4]))
    return [paddle.concat(codes), paddle.concat(scales)]


def dequantize(codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    _, rows, depth = codes.shape
    if isinstance(codes, paddle.Tensor):
        values = codes.view("float8_e4m3fn")
    else:  # A static graph has no views.
        table = paddle.to_tensor(_CODE_VALUES, "float32")
        values = paddle.index_select(table, codes.flatten().astype("int32")).reshape(codes.shape)
    return _from_blocks(_as_blocks(values) * scales.unsqueeze([2, 4]), rows, depth)
