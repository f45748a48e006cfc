"""Choosing each token's experts and their weights. Choices come best first, and ties go to the lower id."""

from collections.abc import Callable
from typing import Any

import paddle

from paddle_moe import dispatch
from paddle_moe.checks import (
    FLOAT_TYPES,
    MAX_EXPERTS,
    MAX_TOP_K,
    check_choice,
    check_int,
    check_shape_among,
    check_tensor,
)
from paddle_moe.config import MAX_GROUPS
from paddle_moe.ops.placement import beside_first_tensor
from paddle_moe.reference import routing as reference

_FLOAT32 = (paddle.float32,)


def _check_bias(name: str, bias: paddle.Tensor, num_experts: int, logits: paddle.Tensor) -> None:
    check_shape_among(name, bias, _FLOAT32, [[num_experts], [1, num_experts]], logits)


def _check_groups(num_experts: int, n_group: int, topk_group: int, top_k_name: str, top_k: int) -> None:
    check_int("the number of experts", num_experts, 2, MAX_EXPERTS)
    check_int("n_group", n_group, 1, min(MAX_GROUPS, num_experts // 2))
    if num_experts % n_group:
        raise ValueError(f"n_group must divide the {num_experts} experts, but is {n_group}")
    check_int("topk_group", topk_group, 1, n_group)
    check_int(top_k_name, top_k, 1, min(MAX_TOP_K, num_experts // n_group * topk_group))


@dispatch.traced
def moe_topk_select(
    gating_logits: paddle.Tensor,
    bias: paddle.Tensor | None,
    moe_topk: int,
    apply_norm_weight: bool,
    enable_softmax_top_k_fused: bool = False,
) -> list[paddle.Tensor]:
    """The best `moe_topk` experts by softmax(`gating_logits`) + `bias`; logits are float32 [T, E] or [B, L, E].

    Returns int64 ids and float32 weights, each [T, moe_topk]. The weights leave out the bias, and sum to 1 with
    `apply_norm_weight`. The last argument picks between two kernels of FastDeploy's; here one serves both.
    """
    shape = check_tensor("gating_logits", gating_logits, _FLOAT32)
    if len(shape) not in (2, 3):
        raise ValueError(
            f"gating_logits must have shape [tokens, experts] or [batch, length, experts], not {list(shape)}"
        )
    num_experts = shape[-1]
    check_int("the number of experts", num_experts, 1, MAX_EXPERTS)
    check_int("moe_topk", moe_topk, 1, min(MAX_TOP_K, num_experts))
    if bias is not None:
        _check_bias("bias", bias, num_experts, gating_logits)
    return dispatch.run("softmax_topk", reference.softmax_topk, gating_logits, bias, moe_topk, bool(apply_norm_weight))


@dispatch.traced
def noaux_tc(
    scores: paddle.Tensor,
    scores_with_bias: paddle.Tensor,
    n_group: int,
    topk_group: int,
    topk: int,
    renormalize: bool | float = True,
    routed_scaling_factor: float | None = None,
) -> list[paddle.Tensor]:
    """DeepSeek's routing: the best `topk` experts of the best `topk_group` groups; inputs are float32 [T, E].

    `scores_with_bias` ranks experts, and a group ranks by the sum of its best two. Weights come from `scores`.
    Returns the weights spread over [T, E], the weights [T, topk] and the int64 ids [T, topk].
    """
    if routed_scaling_factor is None:
        if isinstance(renormalize, bool):
            raise TypeError("noaux_tc needs routed_scaling_factor")
        renormalize, routed_scaling_factor = True, renormalize  # The oldest callers pass six arguments.
    shape = check_tensor("scores", scores, _FLOAT32, ("tokens", "experts"))
    check_tensor("scores_with_bias", scores_with_bias, _FLOAT32, shape, scores)
    _check_groups(shape[1], n_group, topk_group, "topk", topk)
    rule = (n_group, topk_group, topk, bool(renormalize), float(routed_scaling_factor))
    return dispatch.run("grouped_topk", reference.grouped_topk, scores, scores_with_bias, False, *rule)


@dispatch.traced
def get_moe_scores(
    gating_output: paddle.Tensor,
    n_group: int,
    topk_group: int,
    top_k: int,
    routed_scaling_factor: float,
    e_score_correction_bias: paddle.Tensor,
    renormalize: bool = False,
    expert_id_to_ep_rank_array: None = None,
    expert_in_rank_num_list: None = None,
    tokens_per_expert_stats_list: None = None,
    redundant_ep_rank_num_plus_one: int = 1,
    topk_reduce_func: Callable[[paddle.Tensor], paddle.Tensor] | None = None,
    use_fused_cast: bool = False,
) -> list[paddle.Tensor]:
    """`noaux_tc` on sigmoid(`gating_output`) and that plus the bias, in one kernel. Group counts below 1 mean 1.

    With `renormalize`, `topk_reduce_func(weights)` gives the divisor [T, 1] in place of their sum. With
    `use_fused_cast` the logits may be bf16 or fp16. The four arguments for redundant experts must keep their defaults.
    """
    logits, bias, dtypes = gating_output, e_score_correction_bias, FLOAT_TYPES if use_fused_cast else _FLOAT32
    _, num_experts = check_tensor("gating_output", logits, dtypes, ("tokens", "experts"))
    _check_bias("e_score_correction_bias", bias, num_experts, logits)
    n_group, topk_group = max(n_group, 1), max(topk_group, 1)
    _check_groups(num_experts, n_group, topk_group, "top_k", top_k)
    for name, table in (
        ("expert_id_to_ep_rank_array", expert_id_to_ep_rank_array),
        ("expert_in_rank_num_list", expert_in_rank_num_list),
        ("tokens_per_expert_stats_list", tokens_per_expert_stats_list),
    ):
        if table is not None:
            raise ValueError(f"{name} must be None: redundant experts are not supported")
    check_choice("redundant_ep_rank_num_plus_one", redundant_ep_rank_num_plus_one, (1,))
    if logits.dtype != paddle.float32:
        logits = beside_first_tensor(paddle.cast)(logits, "float32")
    own_divisor, factor = renormalize and topk_reduce_func is not None, float(routed_scaling_factor)
    rule = n_group, topk_group, top_k, *((False, 1.0) if own_divisor else (bool(renormalize), factor))
    dense, weights, ids = dispatch.run("grouped_topk", reference.grouped_topk, logits, bias, True, *rule)
    if own_divisor and logits.shape[0] != 0:
        dense, weights = _divided(dense, weights, topk_reduce_func, factor)
    return [dense, weights, ids]


@beside_first_tensor
def _divided(dense: paddle.Tensor, weights: paddle.Tensor, divisor_of: Any, factor: float) -> list[paddle.Tensor]:
    divisor = divisor_of(weights)
    return [dense / divisor * factor, weights / divisor * factor]
