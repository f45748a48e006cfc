"""The operators that count, dispatch and combine FP8 rows."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.calls import (
    FEW,
    MANY,
    SOME,
    THOUSANDS,
    Call,
    entry,
    live_rows,
    op,
    round_up,
)
from tests.equipment.catalogue.quant import BLOCKS, fp8_rows
from tests.equipment.tolerances import HALF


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


@entry("prefill_permute_to_masked_gemm", only_kernels=False)
def _to_masked(dice):
    experts, capacity = dice.pick("experts", FEW, SOME), dice.pick("capacity", FEW, SOME, 128)
    ids = dice.ids(dice.tokens(), dice.top_k(experts), experts, dice.index_type())
    codes, scales = fp8_rows(dice, len(ids), dice.pick("hidden", *BLOCKS), packed=dice.flag("ue8m0"))
    rows = codes.astype(dice.half_type()) if dice.flag("as_half") else codes
    live = live_rows(np.bincount(ids[ids >= 0], minlength=experts), capacity)
    bind = op(ops.prefill_permute_to_masked_gemm, num_local_experts=experts, max_token_num=capacity)
    return Call(bind, {"x": rows, "scale": scales, "topk_ids": ids}, defined={0: live, 1: live})


@entry("depermute_prefill_combine")
def _from_masked(dice):
    tokens, experts, capacity = dice.tokens(), dice.pick("experts", FEW, SOME), dice.pick("capacity", FEW, SOME)
    shape = tokens, dice.top_k(experts)
    tensors = {
        "x": dice.normal(experts, capacity, dice.pick("hidden", 8, 200, 1032), dtype=dice.half_type()),
        "indice_map": dice.values.integers(-1, experts * capacity, shape, np.int32),
        "topk_weights": dice.positive(*shape),
    }
    return Call(op(ops.depermute_prefill_combine, num_worst_tokens=tokens), tensors, {0: HALF})
