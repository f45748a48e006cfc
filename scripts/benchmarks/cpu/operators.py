"""Everything in `paddle_moe.ops`."""

import functools
from collections.abc import Callable
from typing import Any

import paddle

from benchmarks.cpu import attention
from benchmarks.cpu.work import (
    EXPERT_FLOPS,
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    Cases,
    Work,
    at_both_sizes,
    bytes_of,
    choices,
    int32,
    normal,
    touched_share,
    work,
)
from paddle_moe import ops
from paddle_moe.ops import deep_gemm

VOCAB = 50_000
ROUTED = 160  # experts, for the ops that only route or count
FP8 = "float8_e4m3fn"


def _untouched(weights: Any, ids: paddle.Tensor) -> float:
    return bytes_of(weights) * (touched_share(ids) - 1)


def _masked(tokens: int, width: int) -> list[paddle.Tensor]:
    """Groups whose rows are all live, and their counts."""
    rows = -(-tokens * TOP_K // EXPERTS)
    return [normal(EXPERTS, rows, width), int32([rows] * EXPERTS)]


def _logits(tokens: int, width: int = ROUTED) -> paddle.Tensor:
    return normal(tokens, width, dtype="float32")


def _dispatch_arguments(tokens: int) -> list[Any]:
    ids, weights = choices(tokens)
    counts, padded = ops.count_tokens_per_expert_func(ids, EXPERTS)
    return [*ops.per_token_quant(normal(tokens, HIDDEN), 128), ids, weights, counts, padded, True, padded.sum().item()]


def _combine(tokens: int) -> Work:
    outputs = ops.ep_moe_expert_dispatch_fp8(*_dispatch_arguments(tokens))
    rows = normal(*outputs[0].shape)
    padding = bytes_of(rows) - 2 * tokens * TOP_K * HIDDEN
    return work(ops.ep_moe_expert_combine, rows, outputs[5], outputs[2], outputs[6], extra_bytes=-padding)


@functools.cache
def _fp8_weights(*shape: int) -> tuple[paddle.Tensor, paddle.Tensor]:
    return normal(*shape, dtype=FP8), paddle.rand([*shape[:-2], shape[-2] // 128, shape[-1] // 128])


def _dense(tokens: int) -> Work:
    rows, out = ops.per_token_quant(normal(tokens, HIDDEN), 128), paddle.empty([tokens, 3 * HIDDEN], "bfloat16")
    return work(deep_gemm.fp8_gemm_nt, rows, _fp8_weights(3 * HIDDEN, HIDDEN), out, flops=6 * tokens * HIDDEN**2)


def _contiguous(tokens: int) -> Work:
    arguments = _dispatch_arguments(tokens)
    *rows, groups = (ops.ep_moe_expert_dispatch_fp8(*arguments)[index] for index in (0, 1, 8))
    weights, out = _fp8_weights(EXPERTS, 2 * WIDTH, HIDDEN), paddle.empty([len(groups), 2 * WIDTH], "bfloat16")
    unread = _untouched(weights, arguments[2]) - bytes_of([rows, out]) * (1 - tokens * TOP_K / len(groups))
    flops = 4 * tokens * TOP_K * WIDTH * HIDDEN
    return work(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, rows, weights, out, groups, flops=flops, extra_bytes=unread)


def _masked_gemm(tokens: int) -> Work:
    groups, counts = _masked(tokens, HIDDEN)
    rows, weights = ops.masked_per_token_quant(groups, counts, 128), _fp8_weights(EXPERTS, 2 * WIDTH, HIDDEN)
    out = paddle.empty([*groups.shape[:2], 2 * WIDTH], "bfloat16")
    return work(deep_gemm.m_grouped_fp8_gemm_nt_masked, rows, weights, out, counts, 16, flops=2 * out.size * HIDDEN)


def _engine_weights() -> list[paddle.Tensor]:
    return [*_fp8_weights(EXPERTS, 2 * WIDTH, HIDDEN), *_fp8_weights(EXPERTS, HIDDEN, WIDTH)]


def _fp8_experts(tokens: int) -> Work:
    (ids, shares), weights = choices(tokens), _engine_weights()
    arguments, flops = (normal(tokens, HIDDEN), ids, shares, *weights), tokens * TOP_K * EXPERT_FLOPS
    return work(ops.fp8_experts, *arguments, flops=flops, extra_bytes=_untouched(weights, ids))


def _fp8_masked_experts(tokens: int) -> Work:
    groups, counts = _masked(tokens, HIDDEN)
    rows, flops = ops.masked_per_token_quant(groups, counts, 128), groups.size // HIDDEN * EXPERT_FLOPS
    return work(ops.fp8_masked_experts, rows, counts, *_engine_weights(), flops=flops)


def _masked_arguments(tokens: int) -> list[Any]:
    """With room for the fullest expert, and no more."""
    codes, scales, ids, _, counts, *_ = _dispatch_arguments(tokens)
    return [codes, scales, ids, EXPERTS, counts.max().item()]


def _from_masked(tokens: int) -> Work:
    rows, _, pair_rows, _ = ops.prefill_permute_to_masked_gemm(*_masked_arguments(tokens))
    arguments = normal(*rows.shape), pair_rows, choices(tokens)[1], tokens
    return work(ops.depermute_prefill_combine, *arguments, extra_bytes=2 * (tokens * TOP_K * HIDDEN - rows.size))


def _sort(ids: paddle.Tensor) -> list[Any]:
    return [ids, *[None] * 5, EXPERTS, WIDTH, HIDDEN]


def _fp4_rows(tokens: int, ids: paddle.Tensor) -> list[Any]:
    """The arguments of `scaled_fp4_experts_quant`."""
    offsets, _, _, sources, _, scale_offsets = ops.prepare_moe_input(*_sort(ids))
    return [normal(tokens, HIDDEN), paddle.full([EXPERTS], 500.0), offsets, scale_offsets, TOP_K, sources]


@functools.cache
def _fp4_weights(rows: int, depth: int) -> list[paddle.Tensor]:
    """Codes, block scales and alphas."""
    codes = paddle.randint(0, 256, [EXPERTS, rows, depth // 2], "int32").astype("uint8")
    return [codes, paddle.uniform([EXPERTS, rows, depth // 16], min=1, max=2).astype(FP8), paddle.full([EXPERTS], 1e-5)]


def _shuffle(tokens: int) -> Work:
    x, *_, sources = _fp4_rows(tokens, choices(tokens)[0])
    return work(ops.shuffle_rows, x, sources, [tokens * TOP_K, HIDDEN])


def _fp4_group_mm(tokens: int) -> Work:
    ids, weights = choices(tokens)[0], _fp4_weights(2 * WIDTH, HIDDEN)
    rows = _fp4_rows(tokens, ids)
    codes, scales = ops.scaled_fp4_experts_quant(*rows)
    params = {"expert_offsets": rows[2], "blockscale_offsets": rows[3]}
    arguments = codes, weights[0], scales, *weights[1:], "bfloat16", None, params
    flops = 4 * len(codes) * WIDTH * HIDDEN
    return work(ops.cutlass_fp4_group_mm, *arguments, flops=flops, extra_bytes=_untouched(weights, ids))


def _fp4_moe(tokens: int) -> Work:
    (ids, weights), scales = choices(tokens), paddle.full([EXPERTS], 500.0)
    experts = scales, *_fp4_weights(2 * WIDTH, HIDDEN), scales, *_fp4_weights(HIDDEN, WIDTH)
    x, flops = normal(tokens, HIDDEN), tokens * TOP_K * EXPERT_FLOPS
    return work(ops.cutlass_moe_fp4, x, *experts, weights, ids, flops=flops, extra_bytes=_untouched(experts, ids))


@functools.cache
def _int8_weights() -> list[paddle.Tensor]:
    """Gate and up, down, and their scales."""
    shapes = [EXPERTS, 2 * WIDTH, HIDDEN], [EXPERTS, HIDDEN, WIDTH]
    codes = [paddle.randint(-127, 128, shape, "int32").astype("int8") for shape in shapes]
    return [*codes, *(normal(*shape[:2], deviation=1e-3) for shape in shapes)]


def _int8_dispatch(tokens: int) -> list[Any]:
    return [normal(tokens, HIDDEN), _logits(tokens, EXPERTS), None, None, TOP_K]


def _int8_ffn(tokens: int) -> Work:
    (rows, ends, _, _, ids, _), weights = ops.moe_expert_dispatch(*_int8_dispatch(tokens)), _int8_weights()
    arguments = rows, ends, *weights[:2], None, *weights[2:]
    return work(
        ops.moe_expert_ffn,
        *arguments,
        layout="plain",
        flops=len(rows) * EXPERT_FLOPS,
        extra_bytes=_untouched(weights, ids),
    )


def _int8_reduce(tokens: int) -> Work:
    rows, _, places, weights, ids, _ = ops.moe_expert_dispatch(*_int8_dispatch(tokens))
    return work(ops.moe_expert_reduce, rows, weights, places, ids)


def _int8_moe(tokens: int) -> Work:
    x, router, weights = normal(tokens, HIDDEN), _logits(HIDDEN, EXPERTS) / 32, _int8_weights()
    unread = _untouched(weights, paddle.topk(x.astype("float32") @ router, TOP_K)[1])
    arguments = x, router, *weights[:2], None, weights[2], None, weights[3], "weight_only_int8", TOP_K, True
    return work(
        ops.fused_expert_moe, *arguments, layout="plain", flops=tokens * TOP_K * EXPERT_FLOPS, extra_bytes=unread
    )


def _token_logits(tokens: int) -> paddle.Tensor:
    return normal(-(-tokens // 20), VOCAB, dtype="float32", deviation=3)


def _probs(tokens: int) -> paddle.Tensor:
    return paddle.nn.functional.softmax(_token_logits(tokens))


OPS: dict[str, Callable[[int], Work]] = {
    "per_token_quant": lambda n: work(ops.per_token_quant, normal(n, HIDDEN), 128),
    "per_token_quant_padding": lambda n: work(ops.per_token_quant_padding, normal(n, HIDDEN), 128),
    "masked_per_token_quant": lambda n: work(ops.masked_per_token_quant, *_masked(n, WIDTH), 128),
    "group_swiglu_with_masked": lambda n: work(ops.group_swiglu_with_masked, *_masked(n, 2 * WIDTH)),
    "fused_mask_swiglu_fp8_quant": lambda n: work(ops.fused_mask_swiglu_fp8_quant, *_masked(n, 2 * WIDTH), 128),
    "moe_topk_select": lambda n: work(ops.moe_topk_select, _logits(n), None, 6, True),
    "noaux_tc": lambda n: work(ops.noaux_tc, _logits(n), _logits(n), 8, 3, 6, True, 2.5),
    "get_moe_scores": lambda n: work(ops.get_moe_scores, _logits(n), 8, 3, 6, 2.5, _logits(1), True),
    "count_tokens_per_expert_func": lambda n: work(
        ops.count_tokens_per_expert_func, paddle.randint(0, ROUTED, [n, 6]), ROUTED
    ),
    "ep_moe_expert_dispatch_fp8": lambda n: work(ops.ep_moe_expert_dispatch_fp8, *_dispatch_arguments(n)),
    "ep_moe_expert_combine": _combine,
    "prefill_permute_to_masked_gemm": lambda n: work(ops.prefill_permute_to_masked_gemm, *_masked_arguments(n)),
    "depermute_prefill_combine": _from_masked,
    "fp8_experts": _fp8_experts,
    "fp8_masked_experts": _fp8_masked_experts,
    "deep_gemm.fp8_gemm_nt": _dense,
    "deep_gemm.m_grouped_fp8_gemm_nt_contiguous": _contiguous,
    "deep_gemm.m_grouped_fp8_gemm_nt_masked": _masked_gemm,
    "scaled_fp4_quant": lambda n: work(ops.scaled_fp4_quant, normal(n, HIDDEN), paddle.full([1], 500.0)),
    "prepare_moe_input": lambda n: work(ops.prepare_moe_input, *_sort(choices(n)[0])),
    "shuffle_rows": _shuffle,
    "scaled_fp4_experts_quant": lambda n: work(ops.scaled_fp4_experts_quant, *_fp4_rows(n, choices(n)[0])),
    "cutlass_fp4_group_mm": _fp4_group_mm,
    "cutlass_moe_fp4": _fp4_moe,
    "moe_expert_dispatch": lambda n: work(ops.moe_expert_dispatch, *_int8_dispatch(n)),
    "moe_expert_ffn": _int8_ffn,
    "moe_expert_reduce": _int8_reduce,
    "fused_expert_moe": _int8_moe,
    "plain_int8_weight": lambda n: work(ops.plain_int8_weight, normal(16 * n, HIDDEN, dtype="int8"), "sm80"),
    **attention.OPS,
    "embedding": lambda n: work(ops.embedding, paddle.randperm(n), normal(n, HIDDEN), 12.0),
    "rms_norm": lambda n: work(ops.rms_norm, normal(n, HIDDEN), paddle.ones([HIDDEN]), 1e-6, normal(n, HIDDEN)),
    "swiglu": lambda n: work(ops.swiglu, normal(n, 2 * HIDDEN)),
    "token_logprobs": lambda n: work(ops.token_logprobs, logits := _token_logits(n), logits.argmax(axis=1)),
    "apply_penalties": lambda n: work(ops.apply_penalties, logits := _token_logits(n), logits.astype("int32"), 1.1),
    "sample_from_logits": lambda n: work(ops.sample_from_logits, _token_logits(n), 0.8, top_k=50, top_p=0.9),
    "rejection_top_p_sampling": lambda n: work(ops.rejection_top_p_sampling, _probs(n), 0.9),
    "top_k_top_p_sampling": lambda n: work(ops.top_k_top_p_sampling, _probs(n), 0.9, 50),
    "top_k_renorm_probs": lambda n: work(ops.top_k_renorm_probs, _probs(n), 50),
    "min_p_sampling": lambda n: work(ops.min_p_sampling, _probs(n), 0.05),
}


def cases() -> Cases:
    return at_both_sizes("ops", OPS)
