"""Products of block-FP8 rows and weights."""

import math

import paddle

from paddle_moe.formats import fp8
from paddle_moe.formats.fp8 import BLOCK, num_blocks, split_blocks
from paddle_moe.tensors import Product, indices_along, length_of, place_of, put_rows

TILE_ROWS = 128
_UE8M0_VALUES = [0.0] + [2.0**exponent for exponent in range(-126, 128)] + [math.inf]


def _float_scales(scales: paddle.Tensor, blocks: int) -> paddle.Tensor:
    if scales.dtype == paddle.float32:
        return scales
    words = scales.astype("int64") % 2**32
    exponents = paddle.stack([words // 256**index % 256 for index in range(4)], axis=-1).flatten(-2)[..., :blocks]
    return paddle.to_tensor(_UE8M0_VALUES, "float32", place_of(scales))[exponents]


def dequantize_rows(codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    """Float32 [rows, depth] for FP8 [..., depth] with scales of either kind."""
    depth = codes.shape[-1]
    row_scales = _float_scales(scales, num_blocks(depth)).flatten(0, -2)
    return (split_blocks(codes.astype("float32").flatten(0, -2)) * row_scales.unsqueeze(2)).flatten(1)[:, :depth]


def groups_of_rows(a: paddle.Tensor, groups: paddle.Tensor) -> paddle.Tensor:
    """Each row's group, or -1."""
    if a.ndim == 2:
        return groups
    live = indices_along(a, 1).unsqueeze(0) < groups.astype("int64").reshape([-1, 1])
    return (live.astype("int64") * (indices_along(a, 0).unsqueeze(1) + 1) - 1).flatten()


def _strays(groups: paddle.Tensor) -> paddle.Tensor:
    """Which rows belong to another group than the first row of their tile, whose weights the kernels use."""
    return (groups >= 0) & (groups != paddle.gather(groups, indices_along(groups, 0) // TILE_ROWS * TILE_ROWS))


def fp8_gemm(
    a: paddle.Tensor,
    a_scale: paddle.Tensor,
    b: paddle.Tensor,
    b_scale: paddle.Tensor,
    groups: paddle.Tensor | None,
    addend: paddle.Tensor | None,
    out: paddle.Tensor,
    expected_rows: int,
    backend: int | None,
    product: Product = fp8.product,
) -> paddle.Tensor:
    """Fill and return `out`. Rows without a group are left unchanged."""
    if 0 in out.shape:
        return out
    depth = a.shape[-1]
    b = b if isinstance(b, paddle.Tensor) else b.astype("float32")  # A static graph cannot slice FP8.
    rows = dequantize_rows(a, a_scale[..., : length_of(a, a.ndim - 2), :])
    weight_scales = _float_scales(
        b_scale if b_scale.dtype == paddle.float32 else b_scale[..., ::BLOCK, :], num_blocks(depth)
    )
    if groups is None:
        result = product(rows, b, weight_scales)
        result = result if addend is None else result + addend.astype("float32")
    else:
        result, row_groups = out.astype("float32").flatten(0, -2), groups_of_rows(a, groups)
        for group in range(b.shape[0]):
            chosen = paddle.nonzero(row_groups == group).flatten()
            if chosen.shape[0] != 0:
                result = put_rows(result, chosen, product(paddle.gather(rows, chosen), b[group], weight_scales[group]))
        if a.ndim == 2:
            result = paddle.where(_strays(groups).unsqueeze(1), paddle.full_like(result, math.nan), result)
    result = result.reshape(paddle.shape(out) if -1 in out.shape else out.shape).astype(out.dtype)
    if isinstance(out, paddle.Tensor):
        out.copy_(result, True)
    else:
        paddle.assign(result, out)
    return out
