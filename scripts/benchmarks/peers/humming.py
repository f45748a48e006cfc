"""Humming's indexed GEMMs on 4-bit weights, chained as vLLM chains them."""

import functools
from typing import Any

import torch
from humming import ops
from humming.layer import HummingLayer
from humming.tune import get_heuristics_config
from sglang.kernels.ops.moe.moe_fused_mul_sum import moe_fused_mul_sum
from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size

from benchmarks.peers import Experts, Stack, Stacks, with_one_global_scale
from paddle_moe import MoEConfig

SCHEMAS = {"mxfp4": {"quant_method": "mxfp4"}, "nvfp4": {"quant_method": "modelopt", "quant_algo": "nvfp4"}}


def _load(stack: Stack, weight_format: str) -> HummingLayer:
    experts, rows, depth_bytes = stack["weight"].shape
    if weight_format == "nvfp4":
        stack = stack | {"weight_scale": stack["weight_scale"].view(torch.float8_e4m3fn)}
    options = {"pad_n_to_multiple": 256, "pad_k_to_multiple": 128, "has_bias": "bias" in stack}
    with torch.device("cuda"):
        layer = HummingLayer(rows, 2 * depth_bytes, SCHEMAS[weight_format], num_experts=experts, **options)
    layer.load_from_tensors(stack)
    layer.transform()
    return layer


def prepare(stacks: Stacks) -> list[HummingLayer]:
    return [_load(stack, stacks.weight_format) for stack in with_one_global_scale(stacks)]


def activate(config: MoEConfig, gate_up: torch.Tensor) -> torch.Tensor:
    """Humming compiles its activation from an expression in the gate, `a`, and up, `b`."""
    expression = "a / (1.f + expf(-a)) * b"
    if config.hidden_act == "swiglu_oai":
        limit = f"{config.swiglu_limit:f}f"
        gate, up = f"fminf(a, {limit})", f"fmaxf(fminf(b, {limit}), -{limit})"
        expression = f"{gate} / (1.f + expf(-1.702f * {gate})) * ({up} + 1.f)"
    return ops.process_input(gate_up, activation_type="binary_split", activation_impl=expression, use_pdl=True)[0]


def tuning(layer: HummingLayer, pairs: int) -> dict[str, Any]:
    return get_heuristics_config(layer.humming_config, shape_m=pairs, gemm_type="indexed")


def _experts(
    config: MoEConfig, layers: list[HummingLayer], x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    align = functools.cache(lambda tile_rows: moe_align_block_size(ids, tile_rows, config.num_experts))

    def multiply(layer: HummingLayer, rows: torch.Tensor, top_k: int) -> torch.Tensor:
        choice = tuning(layer, ids.numel())
        order = dict(
            zip(("sorted_ids", "expert_ids", "num_tokens_padded"), align(choice["block_shape"][0]), strict=True)
        )
        return layer(rows, top_k=top_k, compute_config={"gemm_type": "indexed"}, tuning_config=choice, **order)

    products = multiply(layers[1], activate(config, multiply(layers[0], x, config.top_k)), 1)
    return moe_fused_mul_sum(products.view(*ids.shape, -1), shares)


def variants(config: MoEConfig, weight_format: str, tokens: int) -> dict[str, Experts]:
    return {"indexed": functools.partial(_experts, config)}
