"""The NVFP4 operators. Undefined rows come out as zeros."""

import paddle

from paddle_moe.activation import swiglu
from paddle_moe.formats import nvfp4
from paddle_moe.formats.fp8 import code_values, to_fp8
from paddle_moe.reference.sorting import experts_of_rows, for_each_expert, kept, sort_by_expert, take_rows
from paddle_moe.tensors import Product, append_zero_rows, indices_along, length_of, place_of, round_to

SWIZZLE_ROWS = 128


def sort_pairs(ids: paddle.Tensor, num_experts: int, intermediate: int, hidden: int) -> list[paddle.Tensor]:
    counts, order, pair_rows, _ = sort_by_expert(ids, num_experts)

    def offsets(sizes: paddle.Tensor) -> paddle.Tensor:
        return paddle.concat([sizes[:1] * 0, sizes.cumsum(0)])

    def problems(*sizes: int) -> paddle.Tensor:
        return paddle.stack([counts, *(paddle.full_like(counts, size) for size in sizes)], axis=1)

    padded = (counts + SWIZZLE_ROWS - 1) // SWIZZLE_ROWS * SWIZZLE_ROWS
    sizes = problems(2 * intermediate, hidden), problems(hidden, intermediate)
    return [
        output.astype("int32")
        for output in (offsets(counts), *sizes, order // ids.shape[1], pair_rows, offsets(padded))
    ]


def gather_rows(rows: paddle.Tensor, sources: paddle.Tensor) -> paddle.Tensor:
    return take_rows(rows.astype("float32"), sources).astype(rows.dtype)


def _scale_rows(experts: paddle.Tensor, offsets: paddle.Tensor, scale_offsets: paddle.Tensor) -> paddle.Tensor:
    return indices_along(experts, 0) + take_rows((scale_offsets - offsets).astype("int64"), experts)


def _swizzle(scales: paddle.Tensor) -> paddle.Tensor:
    rows, columns = length_of(scales, 0), scales.shape[1]
    return (
        scales.reshape([rows // SWIZZLE_ROWS, 4, 32, columns // 4, 4])
        .transpose([0, 3, 2, 1, 4])
        .reshape([rows, columns])
    )


def _movable(scales: paddle.Tensor) -> paddle.Tensor:
    """E4m3 scales as bytes, or in a static graph, which has no views, as float32."""
    if isinstance(scales, paddle.Tensor) and scales.size:
        return scales.contiguous().view("uint8")
    return _scale_values(scales)


def _scale_values(scales: paddle.Tensor) -> paddle.Tensor:
    return code_values(scales) if scales.dtype == paddle.uint8 else scales.astype("float32")


def _unswizzle(scales: paddle.Tensor) -> paddle.Tensor:
    rows, columns = length_of(scales, 0), scales.shape[1]
    return (
        scales.reshape([rows // SWIZZLE_ROWS, columns // 4, 32, 4, 4])
        .transpose([0, 3, 2, 1, 4])
        .reshape([rows, columns])
    )


def quantize_fp4(
    rows: paddle.Tensor,
    global_scales: paddle.Tensor,
    offsets: paddle.Tensor | None,
    scale_offsets: paddle.Tensor | None,
    sources: paddle.Tensor | None,
    gated: bool,
) -> list[paddle.Tensor]:
    values = rows.astype("float32") if sources is None else take_rows(rows.astype("float32"), sources)
    if gated:
        values = round_to(swiglu(values[:, : rows.shape[1] // 2], values[:, rows.shape[1] // 2 :]), rows.dtype)
    count, blocks = length_of(values, 0), values.shape[1] // nvfp4.BLOCK
    if offsets is None:
        codes, scales = nvfp4.quantize_rows(values, global_scales)
        linear = append_zero_rows(
            scales.astype("float32"), SWIZZLE_ROWS - 1 - (count + SWIZZLE_ROWS - 1) % SWIZZLE_ROWS
        )
    else:
        experts, num_experts = experts_of_rows(values, offsets[1:]), offsets.shape[0] - 1
        codes, scales = nvfp4.quantize_rows(values, take_rows(global_scales, experts))
        busy = min(count, num_experts) if isinstance(count, int) else paddle.clip(count, max=num_experts)
        capacity = (count + (SWIZZLE_ROWS - 1) * (busy + 1)) // SWIZZLE_ROWS * SWIZZLE_ROWS
        targets = _scale_rows(experts, offsets, scale_offsets)
        targets = kept((experts < num_experts) & (targets >= 0) & (targets < capacity), targets, 0)
        linear = paddle.zeros([capacity, blocks], "float32", device=place_of(rows))
        linear = paddle.index_add(linear, targets, 0, scales.astype("float32"))
    linear = paddle.concat([linear, *[paddle.zeros_like(linear[:, :1])] * (-blocks % 4)], axis=1)
    return [codes, to_fp8(_swizzle(linear))]


def fp4_group_mm(
    a: paddle.Tensor,
    b: paddle.Tensor,
    a_scales: paddle.Tensor,
    b_scales: paddle.Tensor,
    alphas: paddle.Tensor,
    offsets: paddle.Tensor,
    scale_offsets: paddle.Tensor,
    fp16: bool,
    backend: int,
    product: Product = nvfp4.product,
) -> paddle.Tensor:
    (num_experts, columns, _), blocks = b.shape, 2 * a.shape[1] // nvfp4.BLOCK
    experts = experts_of_rows(a, offsets) - 1
    scale_rows = _scale_rows(experts, offsets[:num_experts], scale_offsets[:num_experts])
    rows = nvfp4.dequantize_rows(a, take_rows(_unswizzle(_scale_values(a_scales)), scale_rows)[:, :blocks])
    weight_scales = _movable(b_scales)
    alphas = alphas.reshape([num_experts, -1])
    alphas = paddle.repeat_interleave(alphas, columns // alphas.shape[1], axis=1)

    def multiply(inputs: paddle.Tensor, expert: int) -> paddle.Tensor:
        return product(inputs, b[expert], _unswizzle(weight_scales[expert])[:columns, :blocks]) * alphas[expert]

    return for_each_expert(rows, experts, num_experts, columns, multiply).astype("float16" if fp16 else "bfloat16")
