"""The experts on an engine's own FP8 tensors."""

from paddle_moe import ops
from tests.equipment.catalogue.backends import FP8_BACKENDS
from tests.equipment.catalogue.calls import BF16, E4M3, FEW, MANY, Call, entry, live_rows, op
from tests.equipment.catalogue.quant import block_scales, fp8_rows
from tests.equipment.tolerances import FP8_STEP


def _weights(dice, experts):
    """Widths of whole blocks with float32 scales reach the fused kernels, and the rest the grouped products."""
    hidden, width = dice.pick("hidden", 128, 256, 640), dice.pick("width", 80, 128, 192, 256)
    packed, tensors = dice.pick("packed_weight_scales", False, False, True), {}
    for name, rows, depth in (("gate_up", 2 * width, hidden), ("down", hidden, width)):
        scales = block_scales(dice, experts, -(-rows // 128), width=depth, packed=packed, size=1 / 1024)
        tensors[name] = dice.normal(experts, rows, depth, dtype=E4M3, size=64)
        tensors[f"{name}_scale"] = scales.repeat(128, 1)[:, :rows] if packed else scales
    return hidden, tensors


@entry("fp8_experts", backend=FP8_BACKENDS)
def _experts(dice):
    tokens, experts = dice.tokens(), dice.pick("groups", FEW)
    hidden, weights = _weights(dice, experts)
    ids = dice.ids(tokens, dice.top_k(experts), experts)
    tensors = {"x": dice.normal(tokens, hidden, dtype=BF16), "topk_ids": ids, "topk_weights": dice.positive(*ids.shape)}
    return Call(op(ops.fp8_experts), tensors | weights, {0: FP8_STEP}, by_row=tuple(tensors))


@entry("fp8_masked_experts", backend=FP8_BACKENDS)
def _masked_experts(dice):
    capacity, experts, expected = dice.tokens(), dice.pick("groups", FEW), dice.pick("expected", FEW, MANY)
    hidden, weights = _weights(dice, experts)
    codes, scales = fp8_rows(dice, experts, capacity, hidden, packed=dice.flag("ue8m0"))
    tensors = {"x's codes": codes, "x's scales": scales, "masked_m": dice.counts(experts, capacity)}

    def run(**given):
        codes, scales, *rest = given.values()
        return ops.fp8_masked_experts((codes, scales), *rest, expected)

    return Call(lambda device: run, tensors | weights, {0: FP8_STEP}, {0: live_rows(tensors["masked_m"], capacity)})
