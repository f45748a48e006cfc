"""DeepGEMM's grouped GEMMs, made into expert layers with the kernels that vLLM and SGLang put round them."""

import functools
import math

import torch
import triton
import triton.language as tl
from sglang.kernels.ops.quantization.per_token_group_quant import per_token_group_quant
from vllm.model_executor.layers.fused_moe.deep_gemm_utils import count_expert_num_tokens, ep_gather, ep_scatter
from vllm.model_executor.layers.quantization.utils.fp8_utils import silu_mul_per_token_group_quant_fp8_colmajor
from vllm.third_party import deep_gemm

from benchmarks.peers import Experts, Operand, Weights, fp8_weights
from paddle_moe import MoEConfig

MOST_MASKED_TOKENS = 512  # The masked layout has room for every token in every expert.

deep_gemm.set_pdl(True)
dense_gemm = deep_gemm.fp8_gemm_nt
masked_gemm = deep_gemm.m_grouped_fp8_gemm_nt_masked


def contiguous_gemm(
    a: Operand, b: Operand, out: torch.Tensor, layout: torch.Tensor, alignment: int = 128, prefix_sums: bool = False
) -> None:
    deep_gemm.set_mk_alignment_for_contiguous_layout(alignment)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, layout, use_psum_layout=prefix_sums)


def column_major(scales: torch.Tensor) -> torch.Tensor:
    """The layout that DeepGEMM reads without a copy: each column starts on a multiple of 16 bytes."""
    *groups, rows, blocks = scales.shape
    return scales.new_empty(*groups, blocks, triton.cdiv(rows, 4) * 4).mT[..., :rows, :].copy_(scales)


def _product_of(a: Operand, b: Operand) -> torch.Tensor:
    return a[0].new_empty(*a[0].shape[:-1], b[0].shape[1], dtype=torch.bfloat16)


def _gather(products: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, places: torch.Tensor) -> torch.Tensor:
    out = products.new_empty(len(ids), products.shape[-1])
    ep_gather(products.flatten(0, -2), ids, shares, places, None, out)
    return out


def quantize_masked(rows: torch.Tensor, counts: torch.Tensor, expected_rows: int, swiglu: bool) -> Operand:
    return per_token_group_quant(
        rows, fuse_silu_and_mul=swiglu, masked_m=counts, expected_m=expected_rows, column_major_scales=True
    )


def masked_pipeline(weights: Weights, rows: Operand, counts: torch.Tensor, expected_rows: int) -> torch.Tensor:
    """From DeepEP's low-latency layout, [experts, capacity, hidden], to the same in bf16."""
    gate_up = _product_of(rows, weights.gate_up)
    masked_gemm(rows, weights.gate_up, gate_up, counts, expected_rows)
    activations = quantize_masked(gate_up, counts, expected_rows, swiglu=True)
    products = _product_of(activations, weights.down)
    masked_gemm(activations, weights.down, products, counts, expected_rows)
    return products


@triton.jit
def _quantize_and_scatter(
    x: tl.tensor,
    ids: tl.tensor,
    counts: tl.tensor,
    places: tl.tensor,
    codes: tl.tensor,
    scales: tl.tensor,
    capacity: tl.tensor,
    TOP_K: tl.constexpr,
    BLOCKS: tl.constexpr,
    PADDED_BLOCKS: tl.constexpr,
) -> None:
    """Does DeepEP's part on one GPU: each program appends one token to one expert's rows."""
    pair = tl.program_id(0)
    expert = tl.load(ids + pair)
    row = tl.atomic_add(counts + expert, 1, sem="relaxed")
    place = expert * capacity + row
    tl.store(places + pair, place)
    block = tl.arange(0, PADDED_BLOCKS)
    inside = block < BLOCKS
    column = block[:, None] * 128 + tl.arange(0, 128)[None, :]
    values = tl.load(x + pair // TOP_K * BLOCKS * 128 + column, inside[:, None], 0.0).to(tl.float32)
    amax = tl.maximum(tl.max(tl.abs(values), 1), 1e-10)
    rounded = (values * (448 / amax)[:, None]).to(tl.float8e4nv)
    tl.store(codes + place.to(tl.int64) * BLOCKS * 128 + column, rounded, inside[:, None])
    tl.store(scales + (expert * BLOCKS + block) * capacity + row, amax / 448, inside)


def _masked(weights: Weights, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor) -> torch.Tensor:
    experts, capacity, blocks = len(weights.down[0]), triton.cdiv(len(x), 128) * 128, x.shape[1] // 128
    counts, places = ids.new_zeros(experts), torch.empty_like(ids)
    codes = x.new_empty(experts, capacity, x.shape[1], dtype=torch.float8_e4m3fn)
    scales = shares.new_empty(experts, blocks, capacity)
    _quantize_and_scatter[(ids.numel(),)](
        x, ids, counts, places, codes, scales, capacity, ids.shape[1], blocks, triton.next_power_of_2(blocks)
    )
    products = masked_pipeline(weights, (codes, scales.mT), counts, math.ceil(ids.numel() / experts))
    return _gather(products, ids, shares, places)


def _contiguous(
    alignment: int, weights: Weights, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    experts = len(weights.down[0])
    most_rows = triton.cdiv(ids.numel() + min(ids.numel(), experts) * (alignment - 1), 128) * 128
    codes, scales = per_token_group_quant(x)
    rows = codes.new_empty(most_rows, codes.shape[1]), scales.new_empty(most_rows, scales.shape[1])
    starts, ends, places = ids.new_empty(experts), ids.new_empty(experts), torch.empty_like(ids)
    counts = count_expert_num_tokens(ids, experts, None)
    ep_scatter(codes, scales, ids, counts, None, starts, *rows, ends, places, alignment, use_psum_layout=True)
    gate_up = _product_of(rows, weights.gate_up)
    contiguous_gemm(rows, weights.gate_up, gate_up, ends, alignment, prefix_sums=True)
    activations = silu_mul_per_token_group_quant_fp8_colmajor(
        gate_up, use_ue8m0=False, expert_ends=ends, expert_alignment=alignment
    )
    products = _product_of(activations, weights.down)
    contiguous_gemm(activations, weights.down, products, ends, alignment, prefix_sums=True)
    return _gather(products, ids, shares, places)


prepare = fp8_weights


def variants(config: MoEConfig, weight_format: str, tokens: int) -> dict[str, Experts]:
    """The masked layout and the contiguous one, without the alignments that would be mostly padding."""
    layouts: dict[str, Experts] = {"contiguous, aligned to 64": functools.partial(_contiguous, 64)}
    if tokens * config.top_k / config.num_experts > 64:
        layouts["contiguous, aligned to 128"] = functools.partial(_contiguous, 128)
    if tokens <= MOST_MASKED_TOKENS:
        layouts["masked"] = _masked
    return layouts
