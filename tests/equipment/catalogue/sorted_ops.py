"""The NVFP4 and int8 operators."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.calls import (
    BF16,
    E4M3,
    FEW,
    FLOAT32,
    FP4_STEP,
    HALF,
    MANY,
    SOME,
    THOUSANDS,
    Call,
    entry,
    op,
    round_up,
)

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
    return Call(op(ops.moe_expert_ffn), tensors | _int8_weights(dice, experts, hidden), {0: HALF})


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
    bind = op(ops.fused_expert_moe, quant_method="weight_only_int8", **rule)
    return Call(bind, tensors | _int8_weights(dice, experts, hidden), {0: HALF}, by_row=("input",))


@entry("plain_int8_weight", only_kernels=False)
def _plain_weight(dice):
    weight = dice.values.integers(-128, 128, (dice.pick("columns", 16, 48), dice.pick("depth", 64, 192)), np.int8)
    layout = dice.pick("layout", "sm80", "sm70", "metax", "llm.int8")
    return Call(op(ops.plain_int8_weight, layout=layout), {"weight": weight})
