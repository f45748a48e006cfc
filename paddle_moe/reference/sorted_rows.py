"""The steps of the NVFP4 and int8 operators, on rows that are sorted by expert. Undefined rows come out as zeros."""

from collections.abc import Callable

import paddle

from paddle_moe.activation import swiglu
from paddle_moe.formats import int8, nvfp4
from paddle_moe.formats.fp8 import code_values, to_fp8
from paddle_moe.tensors import Product, append_zero_rows, indices_along, length_of, place_of, put_rows, round_to

SWIZZLE_ROWS = 128


def _where(condition: paddle.Tensor, values: paddle.Tensor, otherwise: int) -> paddle.Tensor:
    return paddle.where(condition, values, paddle.full_like(values, otherwise))


def _sort(ids: paddle.Tensor, num_experts: int) -> list[paddle.Tensor]:
    """Each expert's count, each row's pair, and each pair's row and expert (-1 for none), as int64."""
    ids = ids.astype("int64").flatten()
    valid = (ids >= 0) & (ids < num_experts)
    keys = _where(valid, ids, num_experts)
    experts = paddle.arange(num_experts, dtype="int64", device=place_of(ids))
    counts = (keys.unsqueeze(0) == experts.unsqueeze(1)).astype("int64").sum(axis=1)
    order = paddle.argsort(keys, stable=True)
    return [counts, order, _where(valid, paddle.argsort(order), -1), _where(valid, ids, -1)]


def sort_pairs(ids: paddle.Tensor, num_experts: int, intermediate: int, hidden: int) -> list[paddle.Tensor]:
    counts, order, pair_rows, _ = _sort(ids, num_experts)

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


def sort_slots(ids: paddle.Tensor, num_experts: int, slot_experts: int) -> list[paddle.Tensor]:
    counts, order, pair_rows, experts = _sort(ids.astype("int64") + indices_along(ids, 1) * slot_experts, num_experts)
    shape = [length_of(ids, 0), ids.shape[1]]
    outputs = (
        order // shape[1],
        counts.cumsum(0),
        pair_rows.reshape(shape).T,
        experts.reshape(shape),
        _take(experts, order),
    )
    return [output.astype("int32") for output in outputs]


def _take(rows: paddle.Tensor, indices: paddle.Tensor) -> paddle.Tensor:
    """Zeros for an index that names no row."""
    indices = indices.astype("int64") + 1
    padded = paddle.concat([paddle.zeros([1, *rows.shape[1:]], rows.dtype, device=place_of(rows)), rows])
    return paddle.gather(padded, _where((indices > 0) & (indices <= length_of(rows, 0)), indices, 0))


def gather_rows(rows: paddle.Tensor, sources: paddle.Tensor) -> paddle.Tensor:
    return _take(rows.astype("float32"), sources).astype(rows.dtype)


def reduce_rows(
    rows: paddle.Tensor,
    weights: paddle.Tensor,
    pair_rows: paddle.Tensor,
    pair_experts: paddle.Tensor | None,
    bias: paddle.Tensor | None,
    normalize: bool,
    factor: float,
) -> paddle.Tensor:
    pair_rows = pair_rows.T if pair_rows.ndim == 2 else pair_rows.reshape([length_of(weights, 0), weights.shape[1]])
    weights = _where((pair_rows >= 0) & (pair_rows < length_of(rows, 0)), weights, 0)
    values, total, total_weight = rows.astype("float32"), 0.0, paddle.zeros_like(weights[:, :1])
    for slot in range(weights.shape[1]):
        weight = weights[:, slot : slot + 1]
        total, total_weight = weight * _take(values, pair_rows[:, slot]) + total, total_weight + weight
        if bias is not None and pair_experts is not None:
            total = total + weight * _take(bias.astype("float32"), pair_experts[:, slot])
    factors = paddle.full_like(total_weight, factor)
    return (total * (factors / _where(total_weight != 0, total_weight, 1) if normalize else factors)).astype(rows.dtype)


def _experts_of(rows: paddle.Tensor, ends: paddle.Tensor) -> paddle.Tensor:
    """The number of experts for a row past the last one's end."""
    return (indices_along(rows, 0).unsqueeze(1) >= ends.astype("int64")).astype("int64").sum(axis=1)


def _scale_rows(experts: paddle.Tensor, offsets: paddle.Tensor, scale_offsets: paddle.Tensor) -> paddle.Tensor:
    return indices_along(experts, 0) + _take((scale_offsets - offsets).astype("int64"), experts)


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
    values = rows.astype("float32") if sources is None else _take(rows.astype("float32"), sources)
    if gated:
        values = round_to(swiglu(values[:, : rows.shape[1] // 2], values[:, rows.shape[1] // 2 :]), rows.dtype)
    count, blocks = length_of(values, 0), values.shape[1] // nvfp4.BLOCK
    if offsets is None:
        codes, scales = nvfp4.quantize_rows(values, global_scales)
        linear = append_zero_rows(
            scales.astype("float32"), SWIZZLE_ROWS - 1 - (count + SWIZZLE_ROWS - 1) % SWIZZLE_ROWS
        )
    else:
        experts, num_experts = _experts_of(values, offsets[1:]), offsets.shape[0] - 1
        codes, scales = nvfp4.quantize_rows(values, _take(global_scales, experts))
        busy = min(count, num_experts) if isinstance(count, int) else paddle.clip(count, max=num_experts)
        capacity = (count + (SWIZZLE_ROWS - 1) * (busy + 1)) // SWIZZLE_ROWS * SWIZZLE_ROWS
        targets = _scale_rows(experts, offsets, scale_offsets)
        targets = _where((experts < num_experts) & (targets >= 0) & (targets < capacity), targets, 0)
        linear = paddle.zeros([capacity, blocks], "float32", device=place_of(rows))
        linear = paddle.index_add(linear, targets, 0, scales.astype("float32"))
    linear = paddle.concat([linear, *[paddle.zeros_like(linear[:, :1])] * (-blocks % 4)], axis=1)
    return [codes, to_fp8(_swizzle(linear))]


def _by_expert(
    rows: paddle.Tensor,
    experts: paddle.Tensor,
    num_experts: int,
    columns: int,
    function: Callable[[paddle.Tensor, int], paddle.Tensor],
) -> paddle.Tensor:
    output = paddle.zeros([length_of(rows, 0), columns], "float32", device=place_of(rows))
    for expert in range(num_experts):
        chosen = paddle.nonzero(experts == expert).flatten()
        if chosen.shape[0] != 0:
            output = put_rows(output, chosen, function(paddle.gather(rows, chosen), expert))
    return output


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
    experts = _experts_of(a, offsets) - 1
    scale_rows = _scale_rows(experts, offsets[:num_experts], scale_offsets[:num_experts])
    rows = nvfp4.dequantize_rows(a, _take(_unswizzle(_scale_values(a_scales)), scale_rows)[:, :blocks])
    weight_scales = _movable(b_scales)
    alphas = alphas.reshape([num_experts, -1])
    alphas = paddle.repeat_interleave(alphas, columns // alphas.shape[1], axis=1)

    def multiply(inputs: paddle.Tensor, expert: int) -> paddle.Tensor:
        return product(inputs, b[expert], _unswizzle(weight_scales[expert])[:columns, :blocks]) * alphas[expert]

    return _by_expert(rows, experts, num_experts, columns, multiply).astype("float16" if fp16 else "bfloat16")


def int8_experts(
    rows: paddle.Tensor,
    ends: paddle.Tensor,
    gate_up: paddle.Tensor,
    down: paddle.Tensor,
    bias: paddle.Tensor | None,
    gate_up_scales: paddle.Tensor,
    down_scales: paddle.Tensor,
    product: Product = int8.product,
) -> paddle.Tensor:
    def ffn(inputs: paddle.Tensor, expert: int) -> paddle.Tensor:
        both = product(inputs, gate_up[expert], gate_up_scales[expert])
        both = round_to(both if bias is None else both + bias[expert].astype("float32"), rows.dtype)
        return product(round_to(swiglu(*paddle.split(both, 2, axis=1)), rows.dtype), down[expert], down_scales[expert])

    return _by_expert(rows.astype("float32"), _experts_of(rows, ends), down.shape[0], down.shape[1], ffn).astype(
        rows.dtype
    )
