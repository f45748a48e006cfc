"""The int8 operators."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.calls import BF16, FEW, MANY, SOME, Call, entry, op
from tests.equipment.catalogue.nvfp4 import WIDTHS
from tests.equipment.tolerances import FLOAT32, HALF


@entry("moe_expert_dispatch")
def _dispatch(dice):
    tokens, experts = dice.tokens(), dice.pick("experts", range(2, 9), SOME, MANY)
    top_k, mode = dice.top_k(experts), dice.pick("mode", "softmax", "bias", "scores", "groups")
    experts -= experts % top_k if mode == "groups" else 0
    tensors = {
        "input": dice.normal(tokens, dice.pick("hidden", range(1, 70), 2880), dtype=dice.half_type()),
        "gating_output": dice.logits(tokens, experts),
        # So large that it orders the experts of two classes without bringing any two close.
        "gating_correction_bias": np.float32(dice.values.integers(2, size=experts)) if mode == "bias" else None,
    }
    bind = op(ops.moe_expert_dispatch, moe_topk=top_k, group_moe=mode == "groups", topk_only_mode=mode == "scores")
    return Call(bind, tensors, {3: FLOAT32})


def _int8_weights(dice, experts, hidden):
    width, tensors = dice.pick("intermediate", *WIDTHS[:3]), {}
    for name, shape in (("up_gate_proj", (experts, 2 * width, hidden)), ("down_proj", (experts, hidden, width))):
        tensors[f"{name}_weight"] = dice.values.integers(-128, 128, shape, np.int8)
        tensors[f"{name}_scale"] = dice.positive(*shape[:2], size=shape[2] ** -0.5 / 74).astype(BF16)
    return tensors | {"up_gate_proj_bias": dice.normal(experts, 2 * width, dtype=BF16) if dice.flag("bias") else None}


@entry("moe_expert_ffn")
def _ffn(dice):
    rows, experts, hidden = dice.tokens(), dice.pick("experts", FEW, 20), dice.pick("hidden", *WIDTHS)
    tensors = {
        "permute_input": dice.normal(rows, hidden, dtype=BF16),
        "tokens_expert_prefix_sum": dice.offsets(experts, rows)[1:].astype(dice.index_type()),
    }
    return Call(op(ops.moe_expert_ffn, layout="plain"), tensors | _int8_weights(dice, experts, hidden), {0: HALF})


@entry("moe_expert_reduce")
def _reduce(dice):
    tokens, experts, rows = dice.tokens(), dice.pick("experts", FEW, SOME), dice.pick("rows", FEW, MANY)
    top_k, hidden, dtype = dice.top_k(experts), dice.pick("hidden", 8, 200, 1032), dice.half_type()
    tensors = {
        "ffn_out": dice.normal(rows, hidden, dtype=dtype),
        "top_k_weight": dice.positive(tokens, top_k),
        "permute_indices_per_token": dice.values.integers(-1, rows, (top_k, tokens), np.int32),
        "top_k_indices": dice.ids(tokens, top_k, experts, np.int32),
        "down_proj_bias": dice.normal(experts, hidden, dtype=dtype) if dice.flag("bias") else None,
    }
    bind = op(ops.moe_expert_reduce, norm_topk_prob=dice.flag("renormalize"), routed_scaling_factor=2.5)
    return Call(bind, tensors, {0: HALF})


@entry("fused_expert_moe", only_kernels=False)
def _int8_layer(dice):
    tokens, experts, hidden = dice.tokens(), dice.pick("experts", FEW, 20), dice.pick("hidden", *WIDTHS)
    tensors = {
        "input": dice.normal(tokens, hidden, dtype=BF16),
        "gate_weight": dice.normal(hidden, experts, size=0.05),
        "down_proj_bias": dice.normal(experts, hidden, dtype=BF16) if dice.flag("down_bias") else None,
    }
    rule = {"moe_topk": dice.top_k(experts), "norm_topk_prob": dice.flag("renormalize")}
    bind = op(ops.fused_expert_moe, quant_method="weight_only_int8", layout="plain", **rule)
    return Call(bind, tensors | _int8_weights(dice, experts, hidden), {0: HALF}, by_row=("input",))


@entry("plain_int8_weight", only_kernels=False)
def _plain_weight(dice):
    weight = dice.values.integers(-128, 128, (dice.pick("columns", 16, 48), dice.pick("depth", 64, 192)), np.int8)
    layout = dice.pick("layout", "sm80", "sm70", "metax", "llm.int8")
    return Call(op(ops.plain_int8_weight, layout=layout), {"weight": weight})
