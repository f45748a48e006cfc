"""The quantisers and the masked SwiGLU. Rows that the kernels leave undefined are computed from zeros."""

import os
import re

import paddle

from paddle_moe import activation
from paddle_moe.formats import fp8
from paddle_moe.tensors import append_zero_rows, column_major, indices_along, length_of

RANGE_SWITCH = "PER_TOKEN_QUANT_FP8_USE_FINEGRAINED_RANGE"


def _amax_factor() -> float:
    """7 if the switch starts with an integer other than zero, as the binding's `strtol` reads it."""
    return 7.0 if re.match(r"\s*[+-]?0*[1-9]", os.environ.get(RANGE_SWITCH, "")) else 1.0


def pack_exponents(exponents: paddle.Tensor) -> paddle.Tensor:
    """int64 bytes [rows, blocks] as little-endian int32 words [rows, ceil(blocks / 4)], spare bytes zero."""
    spare = -exponents.shape[1] % 4
    if spare:
        exponents = paddle.concat([exponents, *[paddle.zeros_like(exponents[:, :1])] * spare], axis=1)
    words = exponents[:, 0::4] + exponents[:, 1::4] * 2**8 + exponents[:, 2::4] * 2**16 + exponents[:, 3::4] * 2**24
    return words.astype("int32")


def _quantize(rows: paddle.Tensor, ue8m0: bool) -> tuple[paddle.Tensor, paddle.Tensor]:
    blocks = fp8.split_blocks(rows)
    amax = fp8.block_amax(blocks) * _amax_factor()
    if ue8m0:
        powers, exponents = fp8.ue8m0_scales(amax)
        codes, scales = fp8.to_fp8(blocks / powers), pack_exponents(exponents.squeeze(-1))
    else:
        codes, scales = fp8.quantize_blocks(blocks, amax)
        scales = scales.squeeze(-1)
    codes = codes.reshape([0, blocks.shape[1] * fp8.BLOCK])
    if rows.shape[1] % fp8.BLOCK:  # Static graphs cannot slice FP8.
        codes = fp8.to_fp8(codes.astype("float32")[:, : rows.shape[1]])
    return codes, scales


def per_token_quant(rows: paddle.Tensor, pad_rows: bool, ue8m0: bool) -> list[paddle.Tensor]:
    codes, scales = _quantize(rows, ue8m0)
    if pad_rows:
        scales = column_major(append_zero_rows(scales, 3 - (length_of(rows, 0) + 3) % 4), 4)
    return [codes, scales]


def _live_rows(groups: paddle.Tensor, counts: paddle.Tensor) -> paddle.Tensor:
    values = groups.astype("float32")
    live = indices_along(groups, 1) < counts.astype("int64").reshape([-1, 1])
    return paddle.where(live.unsqueeze(2), values, paddle.zeros_like(values))


def masked_swiglu(groups: paddle.Tensor, counts: paddle.Tensor) -> paddle.Tensor:
    values, width = _live_rows(groups, counts), groups.shape[2] // 2
    return activation.swiglu(values[:, :, :width], values[:, :, width:]).astype(groups.dtype)


def masked_quant(groups: paddle.Tensor, counts: paddle.Tensor, swiglu: bool, ue8m0: bool) -> list[paddle.Tensor]:
    values = masked_swiglu(groups, counts) if swiglu else _live_rows(groups, counts)
    codes, scales = _quantize(values.flatten(0, 1), ue8m0)
    leading = [groups.shape[0], length_of(groups, 1)]
    scales = scales.reshape([*leading, scales.shape[1]])
    return [codes.reshape([*leading, codes.shape[1]]), column_major(scales, 4 if ue8m0 else 1)]
