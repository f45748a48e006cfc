"""Sorts tokens' rows into one segment per expert, and sums the experts' results for each token."""

import math

import paddle

from paddle_moe import dispatch, places
from paddle_moe.checks import (
    FP8,
    HALF_TYPES,
    INDEX_TYPES,
    MAX_EXPERTS,
    MAX_TOP_K,
    SCALE_TYPES,
    check_choice,
    check_int,
    check_tensor,
    memoized,
)
from paddle_moe.config import MAX_WIDTH
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.ops.nvfp4 import check_pairs
from paddle_moe.reference import permute as reference
from paddle_moe.reference.int8 import reduce_rows

_FLOAT32 = (paddle.float32,)
_INT32 = (paddle.int32,)
_INT64 = (paddle.int64,)
_MAX_ROWS = 2**30  # Row numbers are int32, with room for padding.


@dispatch.traced
def count_tokens_per_expert_func(
    topk_ids: paddle.Tensor, num_experts: int, compute_padded_cumsum: bool = False
) -> paddle.Tensor:
    """Count each expert's entries in int64 `topk_ids` [T, K], skipping ids outside [0, num_experts).

    Returns int32 [2 or 3, num_experts]: the counts, the counts rounded up to 128, and if asked their running sum.
    """
    check_tensor("topk_ids", topk_ids, _INT64, ("tokens", "top_k"))
    check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    return dispatch.run("count_tokens", reference.count_tokens, topk_ids, num_experts, bool(compute_padded_cumsum))


@memoized
def _check_dispatch(
    input: paddle.Tensor,
    scale: paddle.Tensor,
    topk_ids: paddle.Tensor,
    topk_weights: paddle.Tensor,
    counts: paddle.Tensor,
    padded_counts: paddle.Tensor,
) -> None:
    *leading, hidden_size = check_tensor("input", input, (FP8,)) or [0]
    if len(leading) not in (1, 2):
        raise ValueError(f"input must have shape [tokens, hidden] or [batch, length, hidden], not {list(input.shape)}")
    check_int("input's width", hidden_size, BLOCK, multiple_of=BLOCK)
    num_tokens = math.prod(leading) if min(leading) >= 0 else -1
    blocks = hidden_size // BLOCK
    columns = -(-blocks // 4) if getattr(scale, "dtype", None) == paddle.int32 else blocks
    check_tensor("scale", scale, SCALE_TYPES, (num_tokens, columns), input)
    _, top_k = check_tensor("topk_ids", topk_ids, _INT64, (num_tokens, "top_k"), input)
    check_int("topk_ids' width", top_k, 1, MAX_TOP_K)
    if num_tokens * top_k > _MAX_ROWS:
        raise ValueError(f"topk_ids must have at most {_MAX_ROWS} entries, not {num_tokens * top_k}")
    check_tensor("topk_weights", topk_weights, _FLOAT32, (num_tokens, top_k), input)
    (num_experts,) = check_tensor("num_experts_per_rank_tensor", counts, _INT32, ("experts",), input)
    check_int("the number of experts", num_experts, 1, MAX_EXPERTS)
    check_tensor("num_experts_per_rank_padded_tensor", padded_counts, _INT32, (num_experts,), input)


@dispatch.traced
def ep_moe_expert_dispatch_fp8(
    input: paddle.Tensor,
    scale: paddle.Tensor,
    topk_ids: paddle.Tensor,
    topk_weights: paddle.Tensor,
    num_experts_per_rank_tensor: paddle.Tensor,
    num_experts_per_rank_padded_tensor: paddle.Tensor,
    use_in_ep: bool,
    token_nums_this_rank_padded: int,
) -> list[paddle.Tensor]:
    """Copy each row of FP8 `input` [T, H], and its scales, into the segments of its experts, in token order.

    The two count tensors are rows 0 and 1 of `count_tokens_per_expert_func`. There are R rows:
    `token_nums_this_rank_padded` if `use_in_ep`, else T * K + 127 * G. Returns

    0. the rows, FP8 [R, H], undefined in the padding;
    1. their scales, column-major;
    2. each pair's row or -1, int32 [G, T];
    3. the running sum of the counts, int64 [G];
    4. that of the padded counts;
    5. each row's routing weight, float32 [R];
    6. each pair's expert or -1, int32 [T, G];
    7. the counts, int32 [G];
    8. each row's expert or -1, int32 [R].
    """
    counts, padded_counts = num_experts_per_rank_tensor, num_experts_per_rank_padded_tensor
    _check_dispatch(input, scale, topk_ids, topk_weights, counts, padded_counts)
    if use_in_ep:
        check_int("token_nums_this_rank_padded", token_nums_this_rank_padded, 0, _MAX_ROWS)
    elif token_nums_this_rank_padded not in (-1, 0):
        most = math.prod(topk_ids.shape) + (reference.SEGMENT_ALIGNMENT - 1) * counts.shape[0]
        check_choice("Without use_in_ep, token_nums_this_rank_padded", token_nums_this_rank_padded, (-1, 0, most))
    num_rows = token_nums_this_rank_padded if use_in_ep else -1
    return dispatch.run(
        "dispatch_fp8", reference.dispatch_fp8, input, scale, topk_ids, topk_weights, counts, padded_counts, num_rows
    )


@memoized
def _check_combine(
    ffn_out: paddle.Tensor,
    expert_scales_float: paddle.Tensor,
    rows_by_expert: paddle.Tensor,
    top_k_indices: paddle.Tensor,
    down_proj_bias: paddle.Tensor | None,
) -> None:
    num_rows, hidden_size = check_tensor("ffn_out", ffn_out, HALF_TYPES, ("rows", "hidden"))
    check_int("ffn_out's width", hidden_size, 8, multiple_of=8)
    check_tensor("expert_scales_float", expert_scales_float, _FLOAT32, (num_rows,), ffn_out)
    num_experts, num_tokens = check_tensor(
        "permute_indices_per_token", rows_by_expert, _INT32, ("experts", "tokens"), ffn_out
    )
    check_int("the number of experts", num_experts, 1, MAX_EXPERTS)
    check_tensor("top_k_indices", top_k_indices, _INT32, (num_tokens, num_experts), ffn_out)
    if down_proj_bias is not None:
        check_tensor("down_proj_bias", down_proj_bias, (ffn_out.dtype,), (num_experts, hidden_size), ffn_out)


@dispatch.traced
def ep_moe_expert_combine(
    ffn_out: paddle.Tensor,
    expert_scales_float: paddle.Tensor,
    permute_indices_per_token: paddle.Tensor,
    top_k_indices: paddle.Tensor,
    down_proj_bias: paddle.Tensor | None = None,
    norm_topk_prob: bool = False,
    routed_scaling_factor: float = 1.0,
) -> paddle.Tensor:
    """Sum each token's weighted rows of bf16 or fp16 `ffn_out` [R, H] in float32, and return [T, H].

    The next three arguments are outputs 5, 2 and 6 of `ep_moe_expert_dispatch_fp8`. Each of a token's experts also adds
    its row of `down_proj_bias` [G, H], unweighted. The last two must keep their defaults: routing applies them.
    """
    rows_by_expert = permute_indices_per_token
    _check_combine(ffn_out, expert_scales_float, rows_by_expert, top_k_indices, down_proj_bias)
    check_choice("norm_topk_prob", norm_topk_prob, (False,))
    check_choice("routed_scaling_factor", routed_scaling_factor, (1.0,))
    return dispatch.run("combine", reference.combine, ffn_out, expert_scales_float, rows_by_expert, down_proj_bias)


def prefill_permute_to_masked_gemm(
    x: paddle.Tensor, scale: paddle.Tensor, topk_ids: paddle.Tensor, num_local_experts: int, max_token_num: int
) -> list[paddle.Tensor]:
    """Copy each row of FP8, bf16 or fp16 `x` [T, H], and of `scale` [T, C], to each of its experts, in token order.

    With G for `num_local_experts` and S for `max_token_num`, it returns

    0. the rows [G, S, H], undefined from an expert's count on;
    1. their scales [G, S, C], column-major within an expert;
    2. each choice's row among all G * S, int32 [T, K]: -1 if its id names no expert, or the expert is full;
    3. the counts, int32 [G, 1].
    """
    return _permute_to_masked(x, scale, topk_ids, num_local_experts, max_token_num)


@dispatch.untraced
def _permute_to_masked(
    x: paddle.Tensor, scale: paddle.Tensor, ids: paddle.Tensor, experts: int, capacity: int
) -> list[paddle.Tensor]:
    tokens, hidden = check_tensor("x", x, (FP8, *HALF_TYPES), ("tokens", "hidden"))
    check_int("x's width", hidden, BLOCK, multiple_of=BLOCK)
    check_tensor("scale", scale, SCALE_TYPES, (tokens, "columns"), x)
    _, top_k = check_pairs("topk_ids", ids, x)
    check_tensor("topk_ids", ids, INDEX_TYPES, (tokens, top_k))
    check_int("num_local_experts", experts, 1, MAX_EXPERTS)
    check_int("max_token_num", capacity, 1, _MAX_ROWS // experts)
    if not isinstance(x, paddle.Tensor):
        raise ValueError("The masked layout cannot be traced into a static graph: use to_static(full_graph=False).")
    with places.as_default(x.place):
        return dispatch.without_backward(_to_equal_segments, x, scale, ids, experts, capacity)


def _to_equal_segments(
    x: paddle.Tensor, scale: paddle.Tensor, ids: paddle.Tensor, experts: int, capacity: int
) -> list[paddle.Tensor]:
    """The masked layout is the dispatch's, with every segment padded to the same length."""
    (tokens, hidden), columns = x.shape, scale.shape[1]
    if tokens == 0:
        scales = paddle.zeros([experts, columns, capacity], scale.dtype).mT
        no_rows, no_counts = paddle.empty(ids.shape, "int32"), paddle.zeros([experts, 1], "int32")
        return [paddle.empty([experts, capacity, hidden], x.dtype), scales, no_rows, no_counts]
    ids, lengths = ids.astype("int64"), paddle.full([experts], capacity, "int32")
    unused = paddle.zeros(ids.shape, "float32")  # the weights, and the scales of rows that have none
    # A view of another width starts at the wrong byte of a slice, so it is taken of a copy.
    as_bytes = x if x.dtype == FP8 else x.contiguous().clone().view(FP8)
    arguments = as_bytes, scale if columns else unused, ids, unused, lengths, lengths, experts * capacity
    rows, scales, rows_by_expert, *_ = dispatch.run("dispatch_fp8", reference.dispatch_fp8, *arguments)
    if columns:
        scales = scales.T.reshape([columns, experts, capacity]).transpose([1, 0, 2]).contiguous().mT
    else:
        scales = paddle.empty([experts, capacity, 0], scale.dtype)
    named = (ids >= 0) & (ids < experts)
    pair_rows = rows_by_expert.T.take_along_axis(ids * named.astype("int64"), axis=1, broadcast=False)
    return [
        (rows if x.dtype == FP8 else rows.view(x.dtype)).reshape([experts, capacity, hidden]),
        scales,
        paddle.where(named, pair_rows, paddle.full_like(pair_rows, -1)),
        (rows_by_expert >= 0).astype("int32").sum(axis=1, dtype="int32", keepdim=True),
    ]


@dispatch.traced
def depermute_prefill_combine(
    x: paddle.Tensor, indice_map: paddle.Tensor, topk_weights: paddle.Tensor, num_worst_tokens: int
) -> paddle.Tensor:
    """Sum each token's weighted rows of bf16 or fp16 `x` [G, S, H] in float32, and return [T, H].

    `indice_map` is output 2 of `prefill_permute_to_masked_gemm`, `topk_weights` is float32 [T, K], and
    `num_worst_tokens` is T. A token without a row gets zeros.
    """
    _, _, hidden = check_tensor("x", x, HALF_TYPES, ("experts", "capacity", "hidden"))
    check_int("x's width", hidden, 8, MAX_WIDTH, 8)
    check_int("num_worst_tokens", num_worst_tokens, 0)
    _, top_k = check_pairs("indice_map", indice_map, x)
    check_tensor("indice_map", indice_map, _INT32, (num_worst_tokens, top_k))
    check_tensor("topk_weights", topk_weights, _FLOAT32, (num_worst_tokens, top_k), x)
    with places.as_default(places.place_of(x)):
        rows, pair_rows = x.flatten(0, 1), indice_map.flatten()
    return dispatch.run("reduce_rows", reduce_rows, rows, topk_weights, pair_rows, None, None, False, 1.0)
