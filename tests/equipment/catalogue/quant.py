"""The FP8 quantisers."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.calls import E4M3, FEW, SOME, Call, entry, live_rows, op, round_up
from tests.equipment.tolerances import FP8_STEP, HALF

BLOCKS = (128, 256, 640, 1152)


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
    tolerances = {0: FP8_STEP if quantized else HALF} if gated else {}
    if gated and quantized and not options["use_ue8m0"]:  # Packed exponents have no nearby values.
        tolerances[1] = HALF
    defined = dict.fromkeys(range(1 + quantized), live_rows(counts, capacity))
    return Call(op(getattr(ops, name), **options), tensors, tolerances, defined, by_row=tuple(tensors))
