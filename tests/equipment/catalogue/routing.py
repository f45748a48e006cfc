"""The routing operators."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.calls import FEW, MANY, SOME, THOUSANDS, Call, entry, op
from tests.equipment.tolerances import FLOAT32

EXPERTS = (FEW, SOME, MANY, range(400, 1025))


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
