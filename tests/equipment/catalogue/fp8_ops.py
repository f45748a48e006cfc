"""FastDeploy's quantisation, routing and permutation operators, and DeepGEMM's products."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.backends import FP8_BACKENDS
from tests.equipment.catalogue.calls import (
    BF16,
    E4M3,
    FEW,
    FLOAT32,
    FP8_STEP,
    HALF,
    MANY,
    SOME,
    THOUSANDS,
    Call,
    entry,
    live_rows,
    op,
    round_up,
)

BLOCKS = (128, 256, 640, 1152)
EXPERTS = (FEW, SOME, MANY, range(400, 1025))


def block_scales(dice, *leading, width, packed, size=1.0):
    """One for every 128 values of `width`: float32, or four ue8m0 bytes to a word."""
    blocks = -(-width // 128)
    if not packed:
        return dice.positive(*leading, blocks, size=size)
    exponents = dice.values.integers(126, 129, (*leading, round_up(blocks, 4))) + round(np.log2(size))
    return exponents.astype(np.uint8).view(np.int32)


def fp8_rows(dice, *shape, packed):
    return dice.normal(*shape, dtype=E4M3, size=64), block_scales(
        dice, *shape[:-1], width=shape[-1], packed=packed, size=1 / 64
    )


@entry("per_token_quant", "per_token_quant_padding")
def _quantize(dice, name):
    width = dice.pick("hidden", *BLOCKS, *([] if "padding" in name else [range(1, 300)] * 2 + [2880]))
    bind = op(getattr(ops, name), block_size=128, use_ue8m0=dice.flag("ue8m0"))
    return Call(bind, {"input": dice.normal(dice.tokens(), width, dtype=dice.half_type())}, by_row=("input",))


@entry("masked_per_token_quant", "group_swiglu_with_masked", "fused_mask_swiglu_fp8_quant")
def _masked(dice, name):
    gated, quantized = "swiglu" in name, "quant" in name
    experts, capacity = dice.pick("groups", FEW, range(33, 40)), dice.pick("tokens", FEW, SOME)
    width = dice.pick("hidden", *BLOCKS, *([] if quantized else [8, 200]))
    counts = dice.counts(experts, capacity, dice.index_type())
    options = {"block_size": 128, "use_ue8m0": dice.flag("ue8m0")} if quantized else {}
    tensors = {
        "input": dice.normal(experts, capacity, width << gated, dtype=dice.half_type()),
        "token_nums_per_expert" if gated else "recv_expert_count": counts,
    }
    tolerances = ({0: FP8_STEP, 1: HALF} if quantized else {0: HALF}) if gated else {}
    defined = dict.fromkeys(range(1 + quantized), live_rows(counts, capacity))
    return Call(op(getattr(ops, name), **options), tensors, tolerances, defined, by_row=tuple(tensors))


@entry("moe_topk_select")
def _softmax_routing(dice):
    experts = dice.pick("experts", *EXPERTS, range(65, 129))
    tokens = dice.tokens(*[THOUSANDS] * (experts <= 128))
    bias = dice.normal(experts, size=0.01) if dice.flag("bias") else None
    bind = op(ops.moe_topk_select, moe_topk=dice.top_k(experts), apply_norm_weight=dice.flag("renormalize"))
    tensors = {"gating_logits": dice.logits(tokens, experts), "bias": bias}
    return Call(bind, tensors, {1: FLOAT32}, by_row=("gating_logits",), near_ties=True)


@entry("noaux_tc", "get_moe_scores")
def _grouped_routing(dice, name):
    groups = dice.pick("num_groups", 1, 2, 3, 8, 32)
    experts = max(dice.pick("experts", *EXPERTS) // groups, 2) * groups
    kept = dice.pick("top_groups", range(1, groups + 1))
    top_k, logits = dice.top_k(experts // groups * kept), dice.logits(dice.tokens(), experts)
    rule = {"n_group": groups, "topk_group": kept, "renormalize": dice.flag("renormalize")}
    bias, scores = dice.normal(experts, size=0.1), 1 / (1 + np.exp(-logits))
    if name == "noaux_tc":
        tensors = {"scores": scores, "scores_with_bias": scores + bias}
        return Call(op(ops.noaux_tc, topk=top_k, routed_scaling_factor=2.5, **rule), tensors, by_row=tuple(tensors))
    bind = op(ops.get_moe_scores, top_k=top_k, routed_scaling_factor=2.5, **rule)
    tensors = {"gating_output": logits, "e_score_correction_bias": bias}
    return Call(bind, tensors, {0: FLOAT32, 1: FLOAT32}, by_row=("gating_output",), near_ties=True)


def _routed_ids(dice):
    """The references hold tokens x top_k x experts values, so only few experts get many tokens."""
    experts = dice.pick("experts", FEW, FEW, SOME, MANY)
    tokens = dice.tokens(*[THOUSANDS] * 2 * (experts in FEW))
    return dice.ids(tokens, dice.top_k(experts), experts), experts


@entry("count_tokens_per_expert_func")
def _count(dice):
    ids, experts = _routed_ids(dice)
    bind = op(ops.count_tokens_per_expert_func, num_experts=experts, compute_padded_cumsum=dice.flag("cumsum"))
    return Call(bind, {"topk_ids": ids})


@entry("ep_moe_expert_dispatch_fp8")
def _dispatch(dice):
    ids, experts = _routed_ids(dice)
    codes, scales = fp8_rows(dice, len(ids), dice.pick("hidden", *BLOCKS), packed=dice.flag("ue8m0"))
    counts = np.bincount(ids[ids >= 0], minlength=experts).astype(np.int32)
    padded, in_ep = round_up(counts, 128), dice.flag("in_ep")
    num_rows = round_up(ids.size + 127 * experts, 128 if in_ep else 1)
    live = np.concatenate([np.arange(rows) < count for rows, count in zip(padded, counts, strict=True)])
    live = np.pad(live, (0, num_rows - len(live)))
    tensors = {
        "input": codes,
        "scale": scales,
        "topk_ids": ids,
        "topk_weights": dice.positive(*ids.shape),
        "num_experts_per_rank_tensor": counts,
        "num_experts_per_rank_padded_tensor": padded,
    }
    bind = op(ops.ep_moe_expert_dispatch_fp8, use_in_ep=in_ep, token_nums_this_rank_padded=num_rows)
    return Call(bind, tensors, defined={0: live, 1: np.arange(num_rows) < padded.sum()})


@entry("ep_moe_expert_combine")
def _combine(dice):
    experts, rows = dice.pick("experts", FEW, SOME), dice.pick("rows", FEW, MANY)
    tokens = dice.tokens(*[range(9000, 9100)] * 2 * (experts in FEW))
    hidden, dtype = dice.pick("hidden", 8, 200, *[1032, 2880] * (tokens < 9000)), dice.half_type()
    places = dice.values.integers(-rows, rows, (experts, tokens), np.int32).clip(-1)
    tensors = {
        "ffn_out": dice.normal(rows, hidden, dtype=dtype),
        "expert_scales_float": dice.positive(rows),
        "permute_indices_per_token": places,
        "top_k_indices": np.where(places.T < 0, -1, np.arange(experts)).astype(np.int32, order="C"),
        "down_proj_bias": dice.normal(experts, hidden, dtype=dtype) if dice.flag("bias") else None,
    }
    return Call(op(ops.ep_moe_expert_combine), tensors)


def _product(dice, function, rows, groups, **more):
    """Tensors have the names that refusals give them."""
    columns = dice.pick("columns", 8, 136, 256, 520)
    depth = dice.pick("hidden", 16, 128, 400, *[1152, 2880] * bool(np.prod(rows) * columns < 1 << 17))
    a, a_scales = fp8_rows(dice, *rows, depth, packed=dice.flag("ue8m0"))
    packed = dice.flag("packed_weight_scales")
    b_scales = block_scales(dice, *groups, -(-columns // 128), width=depth, packed=packed, size=1 / 64)
    tensors = {
        "a's codes": a,
        "a's scales": a_scales,
        "b's codes": dice.normal(*groups, columns, depth, dtype=E4M3, size=64),
        "b's scales": b_scales.repeat(128, -2)[..., :columns, :] if packed else b_scales,
        "the output": dice.normal(*rows, columns, dtype=BF16),
    }

    def multiply(**given):
        a, a_scales, b, b_scales, *rest = given.values()
        function((a, a_scales), (b, b_scales), *rest)

    return Call(lambda device: multiply, tensors | more, {0: HALF}, written=("the output",))


@entry("fp8_gemm_nt", backend=FP8_BACKENDS)
def _dense(dice):
    call = _product(dice, ops.deep_gemm.fp8_gemm_nt, [dice.tokens(THOUSANDS)], [])
    if dtype := dice.pick("addend", None, BF16, np.float32):
        call.tensors["c"] = dice.normal(*call.tensors["the output"].shape, dtype=dtype)
    call.by_row = tuple(name for name in call.tensors if not name.startswith("b's"))
    return call


@entry("m_grouped_fp8_gemm_nt_contiguous", backend=FP8_BACKENDS)
def _contiguous(dice):
    groups, rows = dice.pick("groups", FEW), dice.tokens(range(400, 1500))
    segments = -(-rows // 128)
    owners = np.sort(dice.values.integers(groups, size=segments))
    counts = np.where(np.diff(owners, append=-1) == 0, 128, dice.counts(segments, 128))
    indices = np.where(live_rows(counts, 128), owners[:, None], -1).ravel()[:rows].astype(np.int32)
    call = _product(dice, ops.deep_gemm.m_grouped_fp8_gemm_nt_contiguous, [rows], [groups], m_indices=indices)
    call.defined = {0: indices >= 0}
    return call


@entry("m_grouped_fp8_gemm_nt_masked", backend=FP8_BACKENDS)
def _masked_product(dice):
    groups, capacity, expected = dice.pick("groups", FEW), dice.tokens(), dice.pick("expected", FEW, MANY, 5000)

    def multiply(*tensors):
        ops.deep_gemm.m_grouped_fp8_gemm_nt_masked(*tensors, expected)

    return _product(dice, multiply, [groups, capacity], [groups], masked_m=dice.counts(groups, capacity))
