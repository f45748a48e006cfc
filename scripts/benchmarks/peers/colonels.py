"""FlashInfer's Colonels kernels, which run a whole expert at once and add into the output, in FP8 and bf16."""

import dataclasses
import functools
from typing import Any

import torch
from flashinfer.fused_moe.backends.colonels import runtime
from flashinfer.fused_moe.backends.colonels.prepare import interleave_gate_up
from flashinfer.fused_moe.backends.colonels.tactics import ColonelsTactic
from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant
from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

from benchmarks.peers import Experts, Stacks, Unsuited, fp8_weights
from paddle_moe import MoEConfig

SWIGLU, HOPPER = 0, 90
MOST_GEMV_TOKENS = 8
# By the most rows that an expert gets on average: the heights of tiles to try.
HEIGHTS = {4: [8], 8: [16], 16: [24, 32], 32: [48], 48: [64], 64: [80, 96], float("inf"): [64, 80, 112, 128]}


def prepare(stacks: Stacks) -> dict[str, torch.Tensor]:
    def interleaved(gate_up: torch.Tensor, run: int) -> torch.Tensor:
        return interleave_gate_up(gate_up.roll(gate_up.shape[1] // 2, 1), run)  # FlashInfer takes up first.

    if stacks.weight_format == "bf16":
        return {"w1": interleaved(stacks.gate_up["weight"], 8), "w2": stacks.down["weight"]}
    (codes, scales), (down, down_scales) = fp8_weights(stacks)
    codes = interleaved(codes.view(torch.int64), 8).view(codes.dtype)
    return {"w1": codes, "w1_scale": interleaved(scales, 1), "w2": down, "w2_scale": down_scales}


def tactics(config: MoEConfig, weight_format: str, tokens: int) -> list[ColonelsTactic]:
    """A few from the catalogue, most with as many stages as shared memory holds."""
    kernel, rows_per_expert = {"fp8": "w8a8", "bf16": "bf16"}[weight_format], tokens * config.top_k / config.num_experts
    chosen = []
    for rows in next(heights for most, heights in HEIGHTS.items() if rows_per_expert <= most):
        stages = 5 if rows <= 32 else 4 if rows <= 96 else 3
        chosen += [ColonelsTactic(kernel, rows, 32, 8, stages)]
        chosen += [ColonelsTactic(f"{kernel}_persistent", rows + -rows % 16, 32, 8, stages)]
        if rows <= 64:
            chosen += [ColonelsTactic(kernel, rows, 64, 4, 3 if rows <= 16 else 2)]
        if rows <= 96:
            chosen += [ColonelsTactic(kernel, rows, 64, 8, 3 if rows <= 16 else 2)]
        if 64 <= rows <= 96:
            chosen += [ColonelsTactic(f"{kernel}_persistent", rows, 64, 8, 2)]
    tall = [each for each in chosen if each.variant == "w8a8_persistent" and each.block_m >= 64]
    chosen += [dataclasses.replace(each, red_store=True) for each in tall]  # their other way to add into the output
    if weight_format == "bf16" and tokens <= MOST_GEMV_TOKENS:  # Narrower tiles would round too many partial sums.
        chosen += [ColonelsTactic("bf16_gemv", block_n=columns, warp_n=columns // 16) for columns in (64, 128)]
    return [
        each
        for each in dict.fromkeys(chosen)
        if each.supports_shape(config.hidden_size, config.intermediate_size, True)
    ]


def _experts(
    tactic: ColonelsTactic, weights: dict[str, Any], x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    out, scales = torch.empty_like(x), None
    if "w1_scale" in weights:
        x, scales = per_token_group_quant(x)
    if tactic.variant == "bf16_gemv":
        routing = ids, ids.new_empty(1), ids.new_empty(1)
    else:
        pairs, experts, count = moe_align_block_size(ids, tactic.block_m, len(weights["w1"]))
        routing = pairs[: len(pairs) - len(pairs) % tactic.block_m], experts, count
    if not runtime.launch(tactic, SWIGLU, x, routing=routing, weights=shares, out=out, x_scale=scales, **weights):
        raise Unsuited
    return out


def variants(config: MoEConfig, weight_format: str, tokens: int) -> dict[str, Experts]:
    chosen = tactics(config, weight_format, tokens)
    runtime.precompile_kernels(chosen, SWIGLU, HOPPER)
    return {_describe(tactic): functools.partial(_experts, tactic) for tactic in chosen}


def _describe(tactic: ColonelsTactic) -> str:
    if tactic.variant == "bf16_gemv":
        return f"{tactic.variant}, {tactic.block_n} columns"
    tile = f"{tactic.block_m} rows, {tactic.warp_n} warps of {tactic.block_n} columns"
    return f"{tactic.variant}, {tile}, {tactic.stages} stages" + ", red_store" * tactic.red_store
