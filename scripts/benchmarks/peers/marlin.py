"""vLLM's Marlin GEMMs on 4-bit weights, with vLLM's padding and its choice of tiles."""

import functools
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F
import vllm
from sglang.kernels.ops.moe.moe_topk_sum import moe_topk_sum
from sglang.srt.layers.moe.moe_runner.triton_utils.moe_align_block_size import moe_align_block_size
from vllm.model_executor.layers.quantization.utils import marlin_utils, marlin_utils_fp4, marlin_utils_test
from vllm.scalar_type import scalar_types

from benchmarks.peers import Experts, Stack, Stacks, with_one_global_scale
from benchmarks.peers.humming import activate
from paddle_moe import MoEConfig

HIDDEN_STEP, WIDTH_STEP = 256, 128
EXPERTS_AT_ONCE = 16  # Repacking takes a byte for each weight, several times over.

torch.ops.load_library(Path(vllm.__file__).with_name("_moe_C_stable_libtorch.abi3.so"))


class Matrices(NamedTuple):
    codes: torch.Tensor
    bias: torch.Tensor | None
    scales: torch.Tensor
    global_scales: torch.Tensor | None
    locks: torch.Tensor


def _padded(stack: Stack, halves: int, row_step: int, depth_step: int) -> Stack:
    depth, padded = 2 * stack["weight"].shape[2], dict(stack)
    for name in stack.keys() - {"weight_scale_2"}:
        parts = stack[name].unflatten(1, (halves, -1))
        columns = () if name == "bias" else (0, -depth % depth_step * parts.shape[3] // depth)
        padded[name] = F.pad(parts, (*columns, 0, -parts.shape[2] % row_step)).flatten(1, 2)
    return padded


def _repack(codes: torch.Tensor) -> torch.Tensor:
    """What vLLM's repacking kernel does. That one lies in a much larger library."""
    by_depth = torch.stack([codes.mT & 15, codes.mT >> 4], dim=2).flatten(0, 2)
    order = marlin_utils_test.get_weight_perm(4).to(codes.device)
    tiles = marlin_utils_test.marlin_permute_weights(by_depth, *by_depth.shape, order)
    return (tiles[:, ::2] | tiles[:, 1::2] << 4).view(torch.int32).unflatten(0, (len(codes), -1))


def _load(stack: Stack, weight_format: str) -> Matrices:
    experts, rows, depth_bytes = stack["weight"].shape
    scale_type, group = (torch.float8_e4m3fn, 16) if weight_format == "nvfp4" else (torch.float8_e8m0fnu, 32)
    scales, global_scales = stack["weight_scale"].view(scale_type).bfloat16().mT, None
    scales = marlin_utils.marlin_permute_scales(scales, 2 * depth_bytes, rows, group)
    if weight_format == "nvfp4":
        scales, factor = marlin_utils_fp4.nvfp4_marlin_process_scales(scales)
        global_scales = stack["weight_scale_2"] / factor
        global_scales = marlin_utils_fp4.nvfp4_marlin_process_global_scale(global_scales, torch.bfloat16)
    else:
        scales = marlin_utils_fp4.mxfp4_marlin_process_scales(scales)
    codes = torch.cat([_repack(some) for some in stack["weight"].split(EXPERTS_AT_ONCE)])
    bias = marlin_utils.marlin_permute_bias(stack["bias"]) if "bias" in stack else None
    blocks = torch.cuda.get_device_properties().multi_processor_count * marlin_utils.MARLIN_MAX_BLOCKS_PER_SM
    return Matrices(codes, bias, scales.view(experts, -1, rows), global_scales, codes.new_zeros(blocks))


def prepare(stacks: Stacks) -> list[Matrices]:
    gate_up, down = with_one_global_scale(stacks)
    padded = _padded(gate_up, 2, WIDTH_STEP, HIDDEN_STEP), _padded(down, 1, HIDDEN_STEP, WIDTH_STEP)
    return [_load(stack, stacks.weight_format) for stack in padded]


def _experts(
    config: MoEConfig, tile_rows: int, weights: list[Matrices], x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    order = moe_align_block_size(ids, tile_rows, config.num_experts)

    def multiply(b: Matrices, a: torch.Tensor, top_k: int, weighted: bool) -> torch.Tensor:
        operands = a, None, b.codes, b.bias, b.scales, None, b.global_scales, None, b.locks
        sizes = {"size_m": len(a), "size_n": b.scales.shape[2], "size_k": a.shape[1]}
        options = {"use_atomic_add": False, "use_fp32_reduce": True, "is_zp_float": False}
        automatic = dict.fromkeys(("thread_k", "thread_n", "blocks_per_sm"), -1)
        return torch.ops._moe_C.moe_wna16_marlin_gemm(
            *operands,
            *order,
            shares,
            tile_rows,
            top_k,
            weighted,
            scalar_types.float4_e2m1f.id,
            **sizes | options | automatic,
        )

    products = multiply(weights[1], activate(config, multiply(weights[0], x, config.top_k, False)), 1, True)
    return moe_topk_sum(products.view(*ids.shape, -1), torch.empty_like(x))


def variants(config: MoEConfig, weight_format: str, tokens: int) -> dict[str, Experts]:
    rows_per_expert = tokens * config.top_k / config.num_experts
    tile_rows = next((rows for rows in (8, 16, 32, 48) if rows_per_expert < 0.9 * rows), 64)
    return {f"{tile_rows} rows": functools.partial(_experts, config, tile_rows)}
