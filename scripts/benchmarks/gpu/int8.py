"""The int8 operators."""

from collections.abc import Iterator

import torch

from benchmarks.gpu.harness import Case, Row
from benchmarks.gpu.untuned import (
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    Pairs,
    assert_close,
    experts_work,
    mlp,
    normal,
    random_bytes,
    timed,
    untuned_cases,
)
from paddle_moe import ops


def int8_dispatch(tokens: int) -> Row:
    pairs, x = Pairs(tokens), normal(tokens, HIDDEN)
    return timed(
        lambda x, logits: ops.moe_expert_dispatch(x, logits, None, None, TOP_K),
        [x, pairs.logits],
        lambda rows, *_: assert_close(rows, x[pairs.row_tokens], 0),
        (1 + TOP_K) * x.nbytes,
    )


def int8_ffn(tokens: int) -> Row:
    pairs, x = Pairs(tokens), normal(tokens * TOP_K, HIDDEN)
    codes = [random_bytes(EXPERTS, *shape).view(torch.int8) for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    scales = [normal(*matrices.shape[:2]).abs() / 4000 for matrices in codes]
    matrices = [c[pairs.expert].float() * s[pairs.expert, :, None] for c, s in zip(codes, scales, strict=True)]
    return timed(
        lambda *tensors: ops.moe_expert_ffn(*tensors[:4], None, *tensors[4:], layout="plain"),
        [x, pairs.offsets[1:], *codes, *scales],
        lambda out: assert_close(out[pairs.own], mlp(x[pairs.own], *matrices)),
        *experts_work(pairs, 1, pairs.rows),
    )


def int8_reduce(tokens: int) -> Row:
    pairs, rows = Pairs(tokens), normal(tokens * TOP_K, HIDDEN)
    places = pairs.pair_rows.view(tokens, TOP_K)
    return timed(
        ops.moe_expert_reduce,
        [rows, pairs.weights, places.T, pairs.ids.int()],
        lambda out: assert_close(out, (rows[places] * pairs.weights[..., None]).sum(1)),
        rows.nbytes * (1 + 1 / TOP_K),
    )


def cases() -> Iterator[Case]:
    yield from untuned_cases(
        {"moe_expert_dispatch": int8_dispatch, "moe_expert_ffn": int8_ffn, "moe_expert_reduce": int8_reduce}
    )
