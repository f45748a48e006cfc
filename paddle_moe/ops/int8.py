"""FastDeploy's MoE operators for int8 weights and bf16 activations.

Weights are plain signed [experts, out, in] matrices, gate's rows before up's, with a bf16 scale for each row.
"""

import numpy as np
import paddle
from paddle.jit.marker import unified

from paddle_moe import dispatch
from paddle_moe.backends import cpu
from paddle_moe.checks import HALF_TYPES, INDEX_TYPES, MAX_EXPERTS, MAX_TOP_K, check_choice, check_int, check_tensor
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE
from paddle_moe.ops.nvfp4 import check_pairs
from paddle_moe.ops.routing import moe_topk_select, noaux_tc
from paddle_moe.reference import sorted_rows as reference
from paddle_moe.reference.tensors import length_of

_BF16, _FLOAT32, _INT8, _INT32 = (paddle.bfloat16,), (paddle.float32,), (paddle.int8,), (paddle.int32,)
_METHOD = "weight_only_int8"


def _as_rows(input: paddle.Tensor) -> paddle.Tensor:
    shape = check_tensor("input", input, HALF_TYPES)
    if len(shape) not in (2, 3):
        raise ValueError(f"input must have shape [tokens, hidden] or [batch, length, hidden], not {list(shape)}")
    return input if len(shape) == 2 else input.flatten(0, 1)


def _choose(
    logits: paddle.Tensor, bias: paddle.Tensor | None, top_k: int, by_groups: bool, are_scores: bool
) -> list[paddle.Tensor]:
    """Ids and weights. With `by_groups`, an id counts from its group's first expert."""
    tokens, experts = length_of(logits, 0), logits.shape[1]
    if by_groups:
        if experts % top_k or bias is not None or are_scores:
            raise ValueError(
                f"group_moe needs moe_topk ({top_k}) to divide {experts} experts, and neither a bias nor topk_only_mode"
            )
        chosen = moe_topk_select(logits.reshape([tokens * top_k, experts // top_k]), None, 1, False)
        return [output.reshape([tokens, top_k]) for output in chosen]
    if not are_scores:
        return moe_topk_select(logits, bias, top_k, False)
    _, weights, ids = noaux_tc(logits, logits if bias is None else logits + bias, 1, 1, top_k, False, 1.0)
    return [ids, weights]


@unified
def moe_expert_dispatch(
    input: paddle.Tensor,
    gating_output: paddle.Tensor,
    gating_correction_bias: paddle.Tensor | None,
    w4a8_in_scale: None,
    moe_topk: int,
    group_moe: bool = False,
    moe_quant_type: str = _METHOD,
    topk_only_mode: bool = False,
) -> list[paddle.Tensor]:
    """Route tokens `input` [M, H] by float32 `gating_output` [M, E], and sort their rows by expert and then by token.

    The scores are a softmax over the experts, over each of `moe_topk` equal groups with `group_moe` (which takes each
    group's best), or `gating_output` itself with `topk_only_mode`. The bias counts for the choice only. Returns

    0. the rows [M * T, H];
    1. where each expert's rows end, int32 [E];
    2. each choice's row, int32 [T, M];
    3. the chosen scores, not renormalised, float32 [M, T];
    4. the chosen experts, int32 [M, T];
    5. each row's expert, int32 [M * T].
    """
    rows = _as_rows(input)
    _, experts = check_tensor("gating_output", gating_output, _FLOAT32, (rows.shape[0], "experts"), input)
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    check_int("moe_topk", moe_topk, 1, min(MAX_TOP_K, experts))
    if (bias := gating_correction_bias) is not None:
        rank = len(check_tensor("gating_correction_bias", bias, _FLOAT32, beside=input))
        check_tensor("gating_correction_bias", bias, _FLOAT32, (1, experts) if rank == 2 else (experts,))
    if w4a8_in_scale is not None:
        raise ValueError("w4a8_in_scale must be None: activations are not quantised")
    check_choice("moe_quant_type", moe_quant_type, (_METHOD,))
    ids, weights = _choose(gating_output, bias, moe_topk, group_moe, topk_only_mode)
    check_pairs("the chosen ids", ids)
    slot_experts = experts // moe_topk if group_moe else 0
    row_tokens, ends, pair_rows, ids, row_experts = dispatch.run(
        "sort_slots", reference.sort_slots, ids, experts, slot_experts
    )
    return [
        dispatch.run("gather_rows", reference.gather_rows, rows, row_tokens),
        ends,
        pair_rows,
        weights,
        ids,
        row_experts,
    ]


@unified
def moe_expert_ffn(
    permute_input: paddle.Tensor,
    tokens_expert_prefix_sum: paddle.Tensor,
    up_gate_proj_weight: paddle.Tensor,
    down_proj_weight: paddle.Tensor,
    up_gate_proj_bias: paddle.Tensor | None,
    up_gate_proj_scale: paddle.Tensor,
    down_proj_scale: paddle.Tensor,
    expert_idx_per_token: paddle.Tensor | None = None,
    quant_method: str = _METHOD,
) -> paddle.Tensor:
    """Run each expert's SwiGLU MLP on its bf16 rows [R, H], given outputs 0 and 1 of `moe_expert_dispatch`.

    Weights are [E, 2 I, H] and [E, H, I]; scales and the bias are [E, 2 I] and [E, H]. `expert_idx_per_token` is not
    read.
    """
    rows = permute_input
    check_choice("quant_method", quant_method, (_METHOD,))
    _, hidden = check_tensor("permute_input", rows, _BF16, ("rows", "hidden"))
    experts, _, width = check_tensor(
        "down_proj_weight", down_proj_weight, _INT8, ("experts", hidden, "intermediate"), rows
    )
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    check_int("permute_input's width", hidden, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
    check_int("down_proj_weight's width", width, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
    check_tensor("tokens_expert_prefix_sum", tokens_expert_prefix_sum, INDEX_TYPES, (experts,), rows)
    check_tensor("up_gate_proj_weight", up_gate_proj_weight, _INT8, (experts, 2 * width, hidden), rows)
    check_tensor("up_gate_proj_scale", up_gate_proj_scale, _BF16, (experts, 2 * width), rows)
    check_tensor("down_proj_scale", down_proj_scale, _BF16, (experts, hidden), rows)
    if up_gate_proj_bias is not None:
        check_tensor("up_gate_proj_bias", up_gate_proj_bias, _BF16, (experts, 2 * width), rows)
    weights = up_gate_proj_weight, down_proj_weight, up_gate_proj_bias, up_gate_proj_scale, down_proj_scale
    return dispatch.run("int8_experts", cpu.int8_experts, rows, tokens_expert_prefix_sum, *weights)


@unified
def moe_expert_reduce(
    ffn_out: paddle.Tensor,
    top_k_weight: paddle.Tensor,
    permute_indices_per_token: paddle.Tensor,
    top_k_indices: paddle.Tensor,
    down_proj_bias: paddle.Tensor | None = None,
    norm_topk_prob: bool = False,
    routed_scaling_factor: float = 1.0,
) -> paddle.Tensor:
    """Sum each token's weighted rows of `ffn_out` [R, H], each with its expert's bias, in float32, and return [M, H].

    The next three arguments are outputs 3, 2 and 4 of `moe_expert_dispatch`. `norm_topk_prob` divides by the sum of the
    weights, unless that is 0.
    """
    _, hidden = check_tensor("ffn_out", ffn_out, HALF_TYPES, ("rows", "hidden"))
    check_int("ffn_out's width", hidden, 8, MAX_WIDTH, 8)
    tokens, top_k = check_pairs("top_k_indices", top_k_indices, ffn_out)
    check_tensor("top_k_indices", top_k_indices, _INT32)
    check_tensor("top_k_weight", top_k_weight, _FLOAT32, (tokens, top_k), ffn_out)
    check_tensor("permute_indices_per_token", permute_indices_per_token, _INT32, (top_k, tokens), ffn_out)
    if down_proj_bias is not None:
        check_tensor("down_proj_bias", down_proj_bias, (ffn_out.dtype,), ("experts", hidden), ffn_out)
    tensors = ffn_out, top_k_weight, permute_indices_per_token, top_k_indices, down_proj_bias
    return dispatch.run(
        "reduce_rows", reference.reduce_rows, *tensors, bool(norm_topk_prob), float(routed_scaling_factor)
    )


@unified
def fused_expert_moe(
    input: paddle.Tensor,
    gate_weight: paddle.Tensor,
    up_gate_proj_weight: paddle.Tensor,
    down_proj_weight: paddle.Tensor,
    up_gate_proj_bias: paddle.Tensor | None,
    up_gate_proj_scale: paddle.Tensor,
    down_proj_bias: paddle.Tensor | None,
    down_proj_scale: paddle.Tensor,
    quant_method: str,
    moe_topk: int,
    norm_topk_prob: bool,
    group_moe: bool = False,
) -> paddle.Tensor:
    """Route `input` by float32 `gate_weight` [H, E], then dispatch, run the experts and reduce."""
    rows = _as_rows(input)
    experts, _, _ = check_tensor("down_proj_weight", down_proj_weight, _INT8, ("experts", "hidden", "intermediate"))
    check_tensor("gate_weight", gate_weight, _FLOAT32, (rows.shape[1], experts), input)
    if down_proj_bias is not None:
        check_tensor("down_proj_bias", down_proj_bias, _BF16, (experts, rows.shape[1]), input)
    logits = dispatch.without_backward(dispatch.call_reference, _logits, rows, gate_weight)
    sorted_rows, ends, pair_rows, weights, ids, _ = moe_expert_dispatch(
        rows, logits, None, None, moe_topk, group_moe, quant_method
    )
    matrices = up_gate_proj_weight, down_proj_weight, up_gate_proj_bias, up_gate_proj_scale, down_proj_scale
    output = moe_expert_reduce(
        moe_expert_ffn(sorted_rows, ends, *matrices), weights, pair_rows, ids, down_proj_bias, norm_topk_prob
    )
    return output.reshape([length_of(input, axis) for axis in range(input.ndim)])


def _logits(rows: paddle.Tensor, gate_weight: paddle.Tensor) -> paddle.Tensor:
    if rows.shape[0] == 0:
        return paddle.empty([0, gate_weight.shape[1]], "float32", device=rows.place)
    return paddle.matmul(rows.astype("float32"), gate_weight)


def plain_int8_weight(weight: paddle.Tensor, layout: str) -> paddle.Tensor:
    """One int8 matrix from `paddle.nn.quant.weight_quantize`, which labels it [N, K], as the plain signed [N, K].

    Nothing records its layout, so `layout` names what made it: "sm80" (`arch` 75 or later), "sm70", "metax", or
    "llm.int8" (that `algo`, which is already plain).
    """
    rows, depth = check_tensor("weight", weight, _INT8, ("N", "K"))
    check_choice("layout", layout, ("sm80", "sm70", "metax", "llm.int8"))
    values = weight.cpu().numpy()
    if layout in ("sm80", "sm70"):
        check_int("weight's rows", rows, 16, multiple_of=16)
        check_int("weight's width", depth, 64, multiple_of=64)
        values = values ^ np.int8(-128)  # They are stored unsigned, plus 128.
    if layout == "sm80":  # Two rows take turns every 64 values, and within 16 the pairs of each half do.
        values = values.reshape(rows // 2, depth // 64, 2, 4, 4, 2, 2).transpose(0, 2, 1, 3, 6, 4, 5)
    elif layout == "sm70":
        values = values.reshape(-1, 2, 2).transpose(0, 2, 1).reshape(depth, rows).T
    elif layout == "metax":
        values = values.reshape(depth, rows).T
    return paddle.to_tensor(np.ascontiguousarray(values.reshape(rows, depth)), place=weight.place)
