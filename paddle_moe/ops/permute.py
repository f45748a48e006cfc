"""Sorting tokens' rows into one segment an expert, and summing the experts' results back."""

import math

import paddle
from paddle.jit.marker import unified

from paddle_moe import dispatch
from paddle_moe.checks import (
    FP8,
    HALF_TYPES,
    MAX_EXPERTS,
    MAX_TOP_K,
    SCALE_TYPES,
    check_choice,
    check_int,
    check_tensor,
    memoized,
)
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.reference import permute as reference

_FLOAT32 = (paddle.float32,)
_INT32 = (paddle.int32,)
_INT64 = (paddle.int64,)
_MAX_ROWS = 2**30  # Row numbers are int32, with room for padding.


@unified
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


@unified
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


@unified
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
