"""The linear layers: `FP8Linear` alone, and `Linear` beside cuBLAS in bf16 on both sides of each tile size."""

import functools
import math
from collections.abc import Iterator

import torch

from benchmarks.gpu import fused_moe
from benchmarks.gpu.harness import H100, Case, Row, as_torch, measure, to_paddle
from benchmarks.gpu.untuned import HIDDEN, WIDTH, assert_close, normal, untuned_cases, with_floor
from paddle_moe import FP8Linear, Linear, timing

SHAPES = (5120, 2048), (2048, 4096), (8192, 8192), (3584, 2560)  # out and in
ROWS = 1, 8, 9, 16, 17, 32, 33, 64, 65, 128, 129, 256, 257, 512, 513
ERRORS = {"fp8": 0.05, "nvfp4": 0.12, "bf16": 0.005}  # what each format loses against the float weights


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


def _call_us(calls: list[timing.Call]) -> float:
    with timing.captured(calls) as (graph, _):
        return round(timing.replay_us(graph, least_ms=1, rest_seconds=0) / len(calls), 1)


def sweep(weight_format: str, columns: int, depth: int) -> Row:
    """The time at each of `ROWS`. "cublas" stands for PyTorch's product in bf16."""
    weight, times = normal(columns, depth) / 50, {}
    copies = range(math.ceil(timing.COLD_BYTES / weight.numel()))
    if weight_format == "cublas":
        weights = [weight.clone().T for _ in copies]
    else:
        layers = [Linear.from_weights(to_paddle(weight), weight_format=weight_format) for _ in copies]
    for rows in ROWS:
        x, out = normal(rows, depth), normal(rows, columns)
        if weight_format == "cublas":
            calls: list[timing.Call] = [functools.partial(torch.mm, x, each, out=out) for each in weights]
            calls[0]()
        else:
            calls = [functools.partial(layer.__call__, to_paddle(x)) for layer in layers]
            assert_close(as_torch(calls[0]()), x.float() @ weight.float().T, ERRORS[weight_format])
        times[rows] = _call_us(calls)
    return {"us": times[1], "us_at_rows": times}


def cases() -> Iterator[Case]:
    yield from untuned_cases({"FP8Linear": linear})
    for columns, depth in SHAPES:
        for name in "cublas", *ERRORS:
            yield Case(f"linear/{columns}x{depth}/{name}", functools.partial(sweep, name, columns, depth))
