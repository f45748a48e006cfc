"""FastDeploy's MoE operators for bf16 activations, with int8 or bf16 weights. Gate comes before up."""

import paddle

from paddle_moe import dispatch
from paddle_moe.backends import backend_for, calls, cpu
from paddle_moe.checks import HALF_TYPES, INDEX_TYPES, MAX_EXPERTS, MAX_TOP_K, check_choice, check_int, check_tensor
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE, MoEConfig
from paddle_moe.formats import FORMATS, Experts
from paddle_moe.ops.cuda_signatures import takes_cuda_signatures
from paddle_moe.ops.int8_layouts import LAYOUTS, plain_int8_weight
from paddle_moe.ops.nvfp4 import check_pairs
from paddle_moe.ops.placement import beside_first_tensor
from paddle_moe.ops.routing import moe_topk_select, noaux_tc
from paddle_moe.reference import int8 as reference
from paddle_moe.reference.gemm import groups_of_rows
from paddle_moe.reference.moe import LoadedExperts
from paddle_moe.reference.nvfp4 import gather_rows
from paddle_moe.tensors import indices_along, length_of

_BF16, _FLOAT32, _INT8, _INT32 = (paddle.bfloat16,), (paddle.float32,), (paddle.int8,), (paddle.int32,)
_METHOD, _UNQUANTIZED = "weight_only_int8", "w16a16"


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
    merits = logits if bias is None else beside_first_tensor(paddle.add)(logits, bias)
    _, weights, ids = noaux_tc(logits, merits, 1, 1, top_k, False, 1.0)
    return [ids, weights]


@dispatch.traced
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
    check_choice("moe_quant_type", moe_quant_type, (_METHOD, _UNQUANTIZED))
    ids, weights = _choose(gating_output, bias, moe_topk, group_moe, topk_only_mode)
    check_pairs("the chosen ids", ids)
    slot_experts = experts // moe_topk if group_moe else 0
    row_tokens, ends, pair_rows, ids, row_experts = dispatch.run(
        "sort_slots", reference.sort_slots, ids, experts, slot_experts
    )
    return [
        dispatch.run("gather_rows", gather_rows, rows, row_tokens),
        ends,
        pair_rows,
        weights,
        ids,
        row_experts,
    ]


def _check_absent(why: str, **tensors: paddle.Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            raise ValueError(f"{name} must be None {why}")


def _check_layout(layout: str | None) -> str:
    if layout is None:
        raise ValueError(
            'layout must say how the weights are stored: "plain", or for those from weight_quantize "sm80" (arch 75 '
            'or later), "sm70" or "metax". plain_int8_weight converts them once.'
        )
    check_choice("layout", layout, LAYOUTS)
    return layout


@dispatch.traced
@takes_cuda_signatures
def moe_expert_ffn(
    permute_input: paddle.Tensor,
    tokens_expert_prefix_sum: paddle.Tensor,
    up_gate_proj_weight: paddle.Tensor,
    down_proj_weight: paddle.Tensor,
    up_gate_proj_bias: paddle.Tensor | None,
    up_gate_proj_scale: paddle.Tensor | None,
    down_proj_scale: paddle.Tensor | None,
    expert_idx_per_token: paddle.Tensor | None = None,
    quant_method: str = _METHOD,
    *,
    layout: str | None = None,
    used_in_ep_low_latency: bool = False,
    activation: str = "swiglu",
    up_proj_in_scale: None = None,
    down_proj_in_scale: None = None,
    max_tokens_per_expert: paddle.Tensor | None = None,
    estimate_total_token_nums: int = -1,
    hadamard_block_size: int = 128,
) -> paddle.Tensor:
    """Run each expert's SwiGLU MLP on its bf16 rows [R, H], given outputs 0 and 1 of `moe_expert_dispatch`.

    Int8 weights are [E, 2 I, H] and [E, H, I] in the given `layout`; scales and the bias are [E, 2 I] and [E, H]. With
    "w16a16" the weights are bf16 [E, H, 2 I] and [E, I, H]. Any but plain int8 are rearranged on each call.
    With `used_in_ep_low_latency` the rows are [E, capacity, H], and the second argument counts each expert's.

    `expert_idx_per_token` and the last three arguments serve FastDeploy's 4-bit methods and its choice of tiles. No
    result of these two methods depends on them.
    """
    rows, ends, gate_up, down = permute_input, tokens_expert_prefix_sum, up_gate_proj_weight, down_proj_weight
    check_choice("quant_method", quant_method, (_METHOD, _UNQUANTIZED))
    check_choice("activation", activation, ("swiglu",))
    _check_absent("for bf16 activations", up_proj_in_scale=up_proj_in_scale, down_proj_in_scale=down_proj_in_scale)
    leading = ["experts", "capacity"] if used_in_ep_low_latency else ["rows"]
    hidden = check_tensor("permute_input", rows, _BF16, (*leading, "hidden"))[-1]
    if quant_method == _METHOD:
        experts, _, width = check_tensor("down_proj_weight", down, _INT8, ("experts", hidden, "intermediate"), rows)
    else:
        experts, width, _ = check_tensor("down_proj_weight", down, _BF16, ("experts", "intermediate", hidden), rows)
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    check_int("permute_input's width", hidden, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
    check_int("down_proj_weight's width", width, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
    check_tensor("tokens_expert_prefix_sum", ends, INDEX_TYPES, (experts,), rows)
    if used_in_ep_low_latency:
        check_tensor("permute_input", rows, _BF16, (experts, "capacity", hidden))
    if used_in_ep_low_latency or quant_method == _UNQUANTIZED:
        _check_absent("with bf16 weights or in the low-latency layout", up_gate_proj_bias=up_gate_proj_bias)

    if quant_method == _UNQUANTIZED:
        check_tensor("up_gate_proj_weight", gate_up, _BF16, (experts, hidden, 2 * width), rows)
        scales = {"up_gate_proj_scale": up_gate_proj_scale, "down_proj_scale": down_proj_scale}
        _check_absent("with bf16 weights", layout=layout, **scales)
        return dispatch.without_backward(_on_the_layers_kernels, rows, ends, "bf16", gate_up.mT, down.mT)

    check_tensor("up_gate_proj_weight", gate_up, _INT8, (experts, 2 * width, hidden), rows)
    check_tensor("up_gate_proj_scale", up_gate_proj_scale, _BF16, (experts, 2 * width), rows)
    check_tensor("down_proj_scale", down_proj_scale, _BF16, (experts, hidden), rows)
    if up_gate_proj_bias is not None:
        check_tensor("up_gate_proj_bias", up_gate_proj_bias, _BF16, (experts, 2 * width), rows)
    if layout != "plain":
        gate_up, down = (plain_int8_weight(weight, _check_layout(layout)) for weight in (gate_up, down))
    if used_in_ep_low_latency:
        weights = gate_up, up_gate_proj_scale, down, down_proj_scale
        return dispatch.without_backward(_on_the_layers_kernels, rows, ends, "int8", *weights)
    tensors = gate_up, down, up_gate_proj_bias, up_gate_proj_scale, down_proj_scale
    backend = backend_for("auto", rows, "int8")
    return dispatch.run(
        "int8_experts", reference.int8_experts, rows, ends, *tensors, backend=backend, cpu=cpu.int8_experts
    )


@beside_first_tensor
def _on_the_layers_kernels(
    rows: paddle.Tensor, ends: paddle.Tensor, format_name: str, *weights: paddle.Tensor
) -> paddle.Tensor:
    """Each row is a token that has chosen one expert, or none. With rows [E, capacity, H], `ends` are counts."""
    if not isinstance(rows, paddle.Tensor):
        raise ValueError("A static graph needs int8 weights and sorted rows: use to_static(full_graph=False).")
    if 0 in rows.shape:
        return paddle.empty(rows.shape, rows.dtype)
    ends = ends.astype("int64")
    if rows.ndim == 3:
        ids = groups_of_rows(rows, ends)
    else:
        ids = paddle.searchsorted(ends, indices_along(rows, 0), right=True)
    check_pairs("permute_input's rows", ids := ids.reshape([-1, 1]))
    kind, backend = FORMATS[format_name], backend_for("auto", rows, format_name)
    config = MoEConfig(rows.shape[-1], weights[0].shape[1] // 2, len(ends), 1)
    plain = tuple(tensor.astype("float32") if tensor.ndim == 2 else tensor.contiguous() for tensor in weights)
    packed = calls.pack(Experts.among(dict(zip(Experts.names(kind), plain, strict=True))), config, kind, backend)
    return calls.experts(rows, ids, paddle.ones(ids.shape, "float32"), LoadedExperts(config, kind, backend, packed))


@dispatch.traced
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


@dispatch.traced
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
    *,
    layout: str | None = None,
) -> paddle.Tensor:
    """Route `input` by float32 `gate_weight` [H, E], then dispatch, run the int8 experts and reduce."""
    check_choice("quant_method", quant_method, (_METHOD,))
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
    results = moe_expert_ffn(sorted_rows, ends, *matrices, layout=layout)
    output = moe_expert_reduce(results, weights, pair_rows, ids, down_proj_bias, norm_topk_prob)
    return output.reshape([length_of(input, axis) for axis in range(input.ndim)])


@beside_first_tensor
def _logits(rows: paddle.Tensor, gate_weight: paddle.Tensor) -> paddle.Tensor:
    if rows.shape[0] == 0:
        return paddle.empty([0, gate_weight.shape[1]], "float32", device=rows.place)
    return paddle.matmul(rows.astype("float32"), gate_weight)
