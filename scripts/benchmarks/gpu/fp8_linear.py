"""`FP8Linear`."""

import functools
from collections.abc import Iterator

import torch

from benchmarks.gpu import fused_moe
from benchmarks.gpu.harness import H100, Case, Row, as_torch, measure, to_paddle
from benchmarks.gpu.untuned import HIDDEN, WIDTH, assert_close, normal, untuned_cases, with_floor
from paddle_moe import FP8Linear


def linear(tokens: int) -> Row:
    columns, x = 5 * WIDTH, normal(tokens, HIDDEN)
    codes = (normal(columns, HIDDEN) * 64).to(torch.float8_e4m3fn).view(torch.uint8)
    scales, bias = torch.rand(columns // 128, HIDDEN // 128, device="cuda") / 2000, normal(columns).float()
    state = dict(zip(("weight", "weight_scale_inv", "bias"), map(to_paddle, (codes, scales, bias)), strict=True))
    layers = [FP8Linear(HIDDEN, columns) for _ in range(12 if tokens < 100 else 4)]
    for layer in layers:
        layer.set_state_dict(state)
    expected = fused_moe.round_rows(x[-8:].float()) @ fused_moe.dequantize("fp8", codes, scales).T + bias
    row = measure(
        [functools.partial(layer.__call__, to_paddle(x)) for layer in layers],
        lambda y: assert_close(as_torch(y)[-8:], expected),
    )
    return with_floor(row, codes.nbytes + 2 * tokens * (HIDDEN + columns), 2 * tokens * codes.numel(), H100)


def cases() -> Iterator[Case]:
    yield from untuned_cases({"FP8Linear": linear})
