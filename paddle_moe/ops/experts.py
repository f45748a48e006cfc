"""The routed experts on an engine's own block-FP8 tensors. Nothing is copied or kept, so calls follow every update.

`gate_up` is [E, 2 I, H] with gate's rows first, and `down` is [E, H, I]. Their scales are those of `deep_gemm`, for
each matrix as a whole: float32 [E, blocks of rows, blocks of depth], or packed int32 [E, rows, words].
"""

import functools
from collections.abc import Sequence

import paddle
from paddle import Tensor

from paddle_moe import places
from paddle_moe.backends import backend_for, calls
from paddle_moe.checks import (
    FP8,
    INDEX_TYPES,
    MAX_EXPERTS,
    MAX_PAIRS,
    SCALE_TYPES,
    check_codes_and_scales,
    check_int,
    check_tensor,
    memoized,
)
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE, MoEConfig
from paddle_moe.dispatch import Backend, untraced
from paddle_moe.formats import FORMATS, Experts
from paddle_moe.formats.fp8 import BLOCK, num_blocks
from paddle_moe.ops import deep_gemm, permute, quant
from paddle_moe.ops.nvfp4 import check_pairs
from paddle_moe.reference.moe import LoadedExperts

Operand = Sequence[Tensor]
_config = functools.cache(MoEConfig)


def fp8_experts(
    x: Tensor | Operand,
    topk_ids: Tensor,
    topk_weights: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    expected_m: int | None = None,
) -> Tensor:
    """Each token's weighted sum of its experts, as bf16 [T, H].

    `x` is bf16 [T, H], or FP8 codes with their scales, as from `per_token_quant` or DeepEP's `dispatch`. `topk_ids` and
    float32 `topk_weights` are [T, K]. A token names an expert at most once, and an id that names none adds nothing.
    `expected_m`, the usual number of tokens for an expert, is a hint and never a bound.
    """
    return _experts(x, topk_ids, topk_weights, (gate_up, gate_up_scale), (down, down_scale), expected_m)


def fp8_masked_experts(
    x: Operand,
    masked_m: Tensor,
    gate_up: Tensor,
    gate_up_scale: Tensor,
    down: Tensor,
    down_scale: Tensor,
    expected_m: int = 128,
) -> Tensor:
    """Expert e on the first `masked_m[e]` of its rows, as bf16 [E, capacity, H]. The other rows are undefined.

    `x` is FP8 codes [E, capacity, H] with their scales, as from DeepEP's `low_latency_dispatch`.
    """
    return _masked_experts(x, masked_m, (gate_up, gate_up_scale), (down, down_scale), expected_m)


@untraced
def _experts(
    x: Tensor | Operand, ids: Tensor, weights: Tensor, gate_up: Operand, down: Operand, expected_m: int | None
) -> Tensor:
    first = x[0] if isinstance(x, (tuple, list)) and x else x
    config = _check_weights(gate_up, down, first)
    if isinstance(x, (tuple, list)):
        (tokens,) = _check_rows(x, ["tokens"], config)
    else:
        tokens, _ = check_tensor("x", x, (paddle.bfloat16,), ["tokens", config.hidden_size])
    _, top_k = check_pairs("topk_ids", ids, first)
    check_tensor("topk_ids", ids, INDEX_TYPES, [tokens, top_k])
    check_tensor("topk_weights", weights, (paddle.float32,), [tokens, top_k], first)
    if expected_m is not None:
        check_int("expected_m", expected_m, 1)
    if not (loaded := _for_fused_kernels(config, x, gate_up, down)):
        with places.as_default(ids.place):
            return _by_grouped_products(x, ids, weights, gate_up, down)
    if isinstance(x, Tensor):
        return calls.experts(x, ids, weights, loaded)
    usual = expected_m or -(-tokens * top_k // config.num_experts)
    return calls.quantized_experts((*x, ids, weights), loaded, min(usual, tokens))


@untraced
def _masked_experts(x: Operand, counts: Tensor, gate_up: Operand, down: Operand, expected_m: int) -> Tensor:
    config = _check_weights(gate_up, down, check_codes_and_scales("x", x)[0])
    experts, capacity = _check_rows(x, [config.num_experts, "capacity"], config)
    check_int("the capacity of x", capacity, 0, MAX_PAIRS // experts)
    check_tensor("masked_m", counts, (paddle.int32,), [experts], x[0])
    check_int("expected_m", expected_m, 1)
    if (loaded := _for_fused_kernels(config, x, gate_up, down)) and loaded.backend is not Backend.PORTABLE:
        return calls.masked_experts((*x, counts), loaded, min(expected_m, capacity))

    def product(rows: Operand, matrices: Operand) -> Tensor:
        out = paddle.empty([experts, capacity, matrices[0].shape[1]], "bfloat16")
        deep_gemm.m_grouped_fp8_gemm_nt_masked(rows, matrices, out, counts, expected_m)
        return out

    with places.as_default(counts.place):
        if capacity == 0:
            return paddle.empty(x[0].shape, "bfloat16")
        return product(_activate(product(x, gate_up), counts, _is_packed(down)), down)


def _is_packed(operand: Operand) -> bool:
    return getattr(operand[1], "dtype", None) == paddle.int32


def _scale_columns(operand: Operand, depth: int) -> int:
    return -(-num_blocks(depth) // 4) if _is_packed(operand) else num_blocks(depth)


def _check_rows(x: Operand, leading: list[int | str], config: MoEConfig) -> list[int]:
    codes, scales = check_codes_and_scales("x", x)
    *axes, hidden = check_tensor("x's codes", codes, (FP8,), [*leading, config.hidden_size])
    check_tensor("x's scales", scales, SCALE_TYPES, [*axes, _scale_columns(x, hidden)], codes)
    return axes


@memoized
def _check_shapes(gate_up: Tensor, gate_up_scale: Tensor, down: Tensor, down_scale: Tensor) -> MoEConfig:
    experts, hidden, width = check_tensor("down", down, (FP8,), ("experts", "hidden", "intermediate"))
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    check_int("down's rows", hidden, BLOCK, MAX_WIDTH, BLOCK)
    check_int("down's width", width, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
    check_tensor("gate_up", gate_up, (FP8,), (experts, 2 * width, hidden), down)
    for name, operand in (("gate_up_scale", (gate_up, gate_up_scale)), ("down_scale", (down, down_scale))):
        _, rows, depth = operand[0].shape
        shape = experts, rows if _is_packed(operand) else num_blocks(rows), _scale_columns(operand, depth)
        check_tensor(name, operand[1], SCALE_TYPES, shape, down)
    return _config(hidden, width, experts, 1)


def _check_weights(gate_up: Operand, down: Operand, rows: object) -> MoEConfig:
    for name, tensor in zip(("gate_up", "gate_up_scale", "down", "down_scale"), (*gate_up, *down), strict=True):
        if isinstance(tensor, paddle.pir.Value):
            raise ValueError("These experts cannot be traced into a static graph: use to_static(full_graph=False).")
        if isinstance(tensor, Tensor) and not tensor._is_initialized():
            raise ValueError(f"{name} must hold weights, but its memory has been freed")
    check_tensor("down", down[0], (FP8,), None, rows if isinstance(rows, Tensor) else None)
    return _check_shapes(*gate_up, *down)


def _for_fused_kernels(config: MoEConfig, x: Tensor | Operand, gate_up: Operand, down: Operand) -> LoadedExperts | None:
    """None unless the scales are float32, and gate and up share none. On Hopper they may share one, half each."""
    if _is_packed(gate_up) or _is_packed(down):
        return None
    backend, rest = backend_for("auto", down[0], "fp8"), config.intermediate_size % BLOCK
    if rest and (2 * rest != BLOCK or backend is not Backend.SM90 or (not isinstance(x, Tensor) and _is_packed(x))):
        return None
    if not all(tensor.is_contiguous() and tensor.data_ptr() % 16 == 0 for tensor in (*gate_up, *down)):
        return None
    stacks = ({"weight": codes, "weight_scale_inv": scales} for codes, scales in (gate_up, down))
    return LoadedExperts(config, FORMATS["fp8"], backend, Experts(*stacks))


def _activate(projected: Tensor, counts: Tensor, ue8m0: bool) -> Operand:
    """The quantised SwiGLU of the live rows of [groups, capacity, 2 I]."""
    groups, capacity, both = projected.shape
    if both % (2 * BLOCK) == 0:
        return quant.fused_mask_swiglu_fp8_quant(projected, counts, BLOCK, ue8m0)
    gated = quant.group_swiglu_with_masked(projected, counts).flatten(0, 1)
    return [part.reshape([groups, capacity, -1]) for part in quant.per_token_quant(gated, BLOCK, ue8m0)]


def _by_grouped_products(x: Tensor | Operand, ids: Tensor, weights: Tensor, gate_up: Operand, down: Operand) -> Tensor:
    """The grouped GEMM takes scales of either kind, and knows nothing of gate and up."""
    experts, hidden, _ = down[0].shape
    if ids.shape[0] == 0:
        return paddle.empty([0, hidden], "bfloat16")
    tokens = quant.per_token_quant(x, BLOCK, _is_packed(gate_up)) if isinstance(x, Tensor) else x
    ids = ids if ids.dtype == paddle.int64 else ids.astype("int64")
    counts = permute.count_tokens_per_expert_func(ids, experts)
    codes, scales, rows_by_expert, _, ends, row_weights, experts_by_token, _, row_experts = (
        permute.ep_moe_expert_dispatch_fp8(tokens[0], tokens[1], ids, weights, counts[0], counts[1], False, -1)
    )

    def product(rows: Operand, matrices: Operand) -> Tensor:
        out = paddle.empty([len(row_experts), matrices[0].shape[1]], "bfloat16")
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous(rows, matrices, out, row_experts)
        return out

    # Treat all the segments as one masked group, so that the unused rows at the end are skipped.
    codes, scales = _activate(product((codes, scales), gate_up).unsqueeze(0), ends[-1:], _is_packed(down))
    results = product((codes[0], scales[0]), down)
    return permute.ep_moe_expert_combine(results, row_weights, rows_by_expert, experts_by_token)
