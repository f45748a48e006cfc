"""The int8 operators. Undefined rows come out as zeros."""

import paddle

from paddle_moe.activation import swiglu
from paddle_moe.formats import int8
from paddle_moe.reference.sorting import experts_of_rows, for_each_expert, kept, sort_by_expert, take_rows
from paddle_moe.tensors import Product, indices_along, length_of, round_to


def sort_slots(ids: paddle.Tensor, num_experts: int, slot_experts: int) -> list[paddle.Tensor]:
    counts, order, pair_rows, experts = sort_by_expert(
        ids.astype("int64") + indices_along(ids, 1) * slot_experts, num_experts
    )
    shape = [length_of(ids, 0), ids.shape[1]]
    outputs = (
        order // shape[1],
        counts.cumsum(0),
        pair_rows.reshape(shape).T,
        experts.reshape(shape),
        take_rows(experts, order),
    )
    return [output.astype("int32") for output in outputs]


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

    return for_each_expert(
        rows.astype("float32"), experts_of_rows(rows, ends), down.shape[0], down.shape[1], ffn
    ).astype(rows.dtype)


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
    weights = kept((pair_rows >= 0) & (pair_rows < length_of(rows, 0)), weights, 0)
    values, total, total_weight = rows.astype("float32"), 0.0, paddle.zeros_like(weights[:, :1])
    for slot in range(weights.shape[1]):
        weight = weights[:, slot : slot + 1]
        total, total_weight = weight * take_rows(values, pair_rows[:, slot]) + total, total_weight + weight
        if bias is not None and pair_experts is not None:
            total = total + weight * take_rows(bias.astype("float32"), pair_experts[:, slot])
    factors = paddle.full_like(total_weight, factor)
    return (total * (factors / kept(total_weight != 0, total_weight, 1) if normalize else factors)).astype(rows.dtype)
