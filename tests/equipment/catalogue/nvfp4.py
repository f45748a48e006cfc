"""The NVFP4 operators."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.calls import BF16, E4M3, FEW, MANY, SOME, THOUSANDS, Call, entry, op, round_up
from tests.equipment.tolerances import FP4_STEP, HALF

WIDTHS = (16, 80, 192, 416, 1152)


def _scale_offsets(offsets):
    return np.int32([0, *round_up(np.diff(offsets), 128).cumsum()])


def _fp4_matrices(dice, *leading, depth, scale_rows=None):
    """Codes and swizzled scales. Their values are about 3 in size."""
    *groups, rows = leading
    shape = (*groups, scale_rows or round_up(rows, 128), round_up(depth // 16, 4))
    scales = dice.values.integers(0x30, 0x40, shape, np.uint8)
    codes = dice.values.integers(0, 256, (*leading, depth // 2), np.uint8)
    return codes, scales.view(E4M3) if dice.flag("scales_as_fp8") else scales


def _alphas(dice, experts, depth, size):
    return dice.positive(experts, *[2] * dice.flag("two_alphas"), size=size * depth**-0.5)


@entry("scaled_fp4_quant")
def _quantize(dice):
    rows = dice.normal(dice.tokens(), dice.pick("hidden", *WIDTHS, 2880), dtype=dice.half_type())
    tensors = {"input": rows, "input_global_scale": dice.positive(1, size=500)}
    return Call(op(ops.scaled_fp4_quant), tensors, by_row=("input",))


@entry("scaled_fp4_experts_quant")
def _quantize_experts(dice):
    rows, experts, gathered = dice.tokens(), dice.pick("experts", FEW, SOME), dice.flag("gathered")
    offsets = dice.offsets(experts, rows)
    tensors = {
        "input_tensor": dice.normal(rows, dice.pick("hidden", *WIDTHS), dtype=dice.half_type()),
        "input_global_scale": dice.positive(experts, size=500),
        "expert_offsets": offsets,
        "blockscale_offsets": _scale_offsets(offsets),
        "expert_map": dice.values.permutation(rows).astype(np.int32) if gathered else None,
    }
    return Call(op(ops.scaled_fp4_experts_quant, topk=2), tensors)


@entry("prepare_moe_input")
def _prepare(dice):
    experts = dice.pick("experts", FEW, SOME, MANY, 1024)
    ids = dice.ids(dice.tokens(*[THOUSANDS] * (experts in FEW)), dice.top_k(experts), experts, dice.index_type())
    targets = {"problem_sizes1": (experts, 3), "output_permutation": ids.size} if dice.flag("filled") else {}
    tensors = {"topk_ids": ids} | {name: np.zeros(shape, np.int32) for name, shape in targets.items()}
    return Call(op(ops.prepare_moe_input, num_experts=experts, n=48, k=80), tensors, written=tuple(targets))


@entry("shuffle_rows")
def _shuffle(dice):
    rows, width, given = dice.tokens(), dice.pick("hidden", range(1, 70), 2880), dice.pick("rows", FEW, SOME)
    tensors = {
        "input_tensor": dice.normal(given, width, dtype=dice.pick("dtype", BF16, np.float16, np.float32, E4M3)),
        "dst2src_map": dice.values.integers(-1, given, rows, np.int32),
    }
    return Call(op(ops.shuffle_rows, output_tensor_shape=(rows, width)), tensors)


@entry("cutlass_fp4_group_mm", backend=["auto", "sm100"])
def _group_product(dice):
    rows, experts, depth = dice.tokens(), dice.pick("experts", FEW), dice.pick("hidden", *WIDTHS)
    offsets, dtype = dice.offsets(experts, rows), np.dtype(dice.half_type()).name
    a, a_scales = _fp4_matrices(dice, rows, depth=depth, scale_rows=round_up(rows + 127 * experts, 128))
    b, b_scales = _fp4_matrices(dice, experts, dice.pick("columns", 8, 136, 256, 392), depth=depth)
    entries = experts + dice.flag("with_the_end")
    tensors = {
        "a_fp4": a,
        "b_fp4": b,
        "a_blockscale": a_scales,
        "b_blockscale": b_scales,
        "alphas": _alphas(dice, experts, depth, 0.1),
        "expert_offsets": offsets[:entries],
        "blockscale_offsets": _scale_offsets(offsets)[:entries],
    }

    def multiply(a_fp4, b_fp4, a_blockscale, b_blockscale, alphas, **params):
        return ops.cutlass_fp4_group_mm(a_fp4, b_fp4, a_blockscale, b_blockscale, alphas, dtype, None, params)

    return Call(lambda device: multiply, tensors, {0: HALF})


@entry("cutlass_moe_fp4", backend=["auto", "sm100"])
def _fp4_experts(dice):
    tokens, experts = dice.tokens(), dice.pick("experts", FEW, 20)
    hidden, width = dice.pick("hidden", *WIDTHS), dice.pick("intermediate", *WIDTHS[:3])
    ids = dice.ids(tokens, dice.top_k(experts), experts, dice.index_type())
    tensors = {"a": dice.normal(tokens, hidden, dtype=dice.half_type())}
    for step, rows, depth in (("1", 2 * width, hidden), ("2", hidden, width)):
        tensors[f"a{step}_gscale"] = dice.positive(experts, size=100)
        tensors[f"w{step}_fp4"], tensors[f"w{step}_blockscale"] = _fp4_matrices(dice, experts, rows, depth=depth)
        tensors[f"w{step}_alphas"] = _alphas(dice, experts, depth, 1 / 300)
    tensors |= {"topk_weights": dice.positive(*ids.shape), "topk_ids": ids}
    return Call(op(ops.cutlass_moe_fp4), tensors, {0: FP4_STEP}, by_row=("a", "topk_weights", "topk_ids"))
