"""The NVFP4 operators."""

import functools
from collections.abc import Iterator

import paddle
import torch

from benchmarks.gpu import fused_moe
from benchmarks.gpu.harness import Case, Row
from benchmarks.gpu.untuned import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    Pairs,
    assert_close,
    experts_work,
    filled,
    mlp,
    normal,
    random_bytes,
    timed,
    untuned_cases,
)
from paddle_moe import ops

GLOBAL_SCALE = 400.0


def fp4_values(codes: torch.Tensor, swizzled: torch.Tensor) -> torch.Tensor:
    scales = swizzled.view(torch.uint8).view(len(swizzled) // 128, -1, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return fused_moe.dequantize("nvfp4", codes, scales.reshape(swizzled.shape)[: len(codes)], filled(1.0))


def fp4_matrices(*shape: int) -> list[torch.Tensor]:
    return [random_bytes(*shape[:-1], shape[-1] // 2), random_bytes(*shape[:-1], shape[-1] // 16, least=48, end=64)]


def check_fp4(rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    assert_close(fp4_values(codes, scales) / GLOBAL_SCALE, rows, 0.11)  # Four bits lose a tenth of normal values.


def prepare(tokens: int) -> Row:
    pairs = Pairs(tokens)
    return timed(
        lambda ids: ops.prepare_moe_input(ids, None, None, None, None, None, EXPERTS, WIDTH, HIDDEN),
        [pairs.ids.int()],
        lambda *outputs: assert_close(outputs[4], pairs.pair_rows, 0),
        12 * pairs.rows,
    )


def shuffle(tokens: int) -> Row:
    pairs, x = Pairs(tokens), normal(tokens, HIDDEN)
    return timed(
        lambda x, sources: ops.shuffle_rows(x, sources, (pairs.rows, HIDDEN)),
        [x, pairs.row_tokens],
        lambda out: assert_close(out, x[pairs.row_tokens], 0),
        (1 + TOP_K) * x.nbytes,
    )


def fp4_quant(tokens: int) -> Row:
    x = normal(tokens, HIDDEN)
    return timed(
        ops.scaled_fp4_quant, [x, filled(GLOBAL_SCALE, 1)], functools.partial(check_fp4, x), (2 + 9 / 16) * x.numel()
    )


def fp4_experts_quant(tokens: int) -> Row:
    pairs, x = Pairs(tokens), normal(tokens * TOP_K, HIDDEN)
    return timed(
        lambda *tensors: ops.scaled_fp4_experts_quant(*tensors, TOP_K),
        [x, filled(GLOBAL_SCALE, EXPERTS), pairs.offsets, pairs.scale_offsets],
        lambda codes, scales: check_fp4(x[pairs.own], codes[pairs.own], scales[pairs.own_scales]),
        (2 + 9 / 16) * x.numel(),
    )


def fp4_product(tokens: int) -> Row:
    pairs, (b, b_scales) = Pairs(tokens), fp4_matrices(EXPERTS, 2 * WIDTH, HIDDEN)
    a, a_scales = fp4_matrices(int(pairs.scale_offsets[-1]), HIDDEN)

    def multiply(*tensors: paddle.Tensor) -> paddle.Tensor:
        params = {"expert_offsets": tensors[5], "blockscale_offsets": tensors[6]}
        return ops.cutlass_fp4_group_mm(*tensors[:5], "bfloat16", None, params)

    def check(out: torch.Tensor) -> None:
        rows = fp4_values(a[pairs.own], a_scales[pairs.own_scales])
        assert_close(out[pairs.own], rows @ fp4_values(b[pairs.expert], b_scales[pairs.expert]).T)

    inputs = [a[: pairs.rows], b, a_scales, b_scales, filled(1.0, EXPERTS), pairs.offsets, pairs.scale_offsets]
    num_bytes = (pairs.touched * 2 * WIDTH + pairs.rows) * HIDDEN * 9 / 16 + 4 * pairs.rows * WIDTH
    return timed(multiply, inputs, check, num_bytes, 4 * pairs.rows * WIDTH * HIDDEN)


def fp4_experts(tokens: int) -> Row:
    pairs, x, scale, size = Pairs(tokens), normal(tokens, HIDDEN), 100.0, 1 / 150
    first, second = fp4_matrices(EXPERTS, 2 * WIDTH, HIDDEN), fp4_matrices(EXPERTS, HIDDEN, WIDTH)
    scales, alphas = filled(scale, EXPERTS), filled(size / scale, EXPERTS)

    def check(out: torch.Tensor) -> None:
        terms = [
            weight
            * mlp(x[-1], *(size * fp4_values(codes[expert], blocks[expert]) for codes, blocks in (first, second)))
            for weight, expert in zip(pairs.weights[-1], pairs.ids[-1], strict=True)
        ]
        assert_close(out[-1], torch.stack(terms).sum(0), 0.25)  # Gate, up and down each see 4-bit activations.

    inputs = [x, scales, *first, alphas, scales, *second, alphas, pairs.weights, pairs.ids]
    return timed(ops.cutlass_moe_fp4, inputs, check, *experts_work(pairs, 9 / 16, tokens))


def cases() -> Iterator[Case]:
    yield from untuned_cases(
        {
            "prepare_moe_input": prepare,
            "shuffle_rows": shuffle,
            "scaled_fp4_quant": fp4_quant,
            "scaled_fp4_experts_quant": fp4_experts_quant,
            "cutlass_fp4_group_mm": fp4_product,
            "cutlass_moe_fp4": fp4_experts,
        }
    )
