"""SGLang's Triton kernel and DeepGEMM on our cases, if $PADDLE_MOE_PEERS names the folder of `--fetch-peers`."""

import contextlib
import functools
import math
import os
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import torch

from benchmarks.gpu import deep_gemm, fused_moe
from benchmarks.gpu.harness import Case, Row, as_torch
from benchmarks.peers import Weights
from paddle_moe import FusedMoE, MoEConfig, timing
from paddle_moe.timing import COLD_BYTES

ONE_RANK = MoEConfig(7168, 2048, 32, 8)  # an eighth of DeepSeek-V3's experts
LOW_LATENCY_CAPACITY = 1024
LOW_LATENCY_ROWS = [8, 32, 128]


@contextlib.contextmanager
def _captured(calls: Sequence[timing.Call]) -> Iterator[tuple[torch.cuda.CUDAGraph, Any]]:
    """A graph of `calls` and the first one's output. PyTorch captures it, since the peers use its allocator."""
    torch.cuda.empty_cache()  # Each earlier graph left a memory pool behind.
    calls[0]()
    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    try:
        output = calls[0]()
        for call in calls[1:]:
            call()
    finally:
        graph.capture_end()
    try:
        yield graph, output
    finally:
        torch.cuda.synchronize()
        graph.reset()


def _rough_ms(calls: Sequence[timing.Call]) -> float:
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    with _captured(calls) as (graph, _):
        for mark in marks:
            graph.replay()
            mark.record()
    return marks[0].elapsed_time(marks[1])


def measure(calls: Sequence[timing.Call], check: Callable[[Any], None], flush_cache: bool = False) -> Row:
    with _captured(calls) as (graph, output):
        graph.replay()
        check(output)
        us = timing.replay_us(graph, flush_cache) / len(calls)
    return {"us": round(us, 2)}


def _weights(layer: FusedMoE) -> Weights:
    tensors = [as_torch(tensor) for name, tensor in layer.named_buffers() if name.startswith(("up_", "down_"))]
    return Weights(*((tensors[at].view(torch.float8_e4m3fn), tensors[at + 1]) for at in (0, 2)))


def _check(layer: FusedMoE, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, y: torch.Tensor) -> None:
    """The peers round SwiGLU in their own ways, so they are held to the format's error and not to its result."""
    rows, expected, exact = fused_moe.sample_results(layer, x, ids, shares)
    errors = (y[rows].float() - exact).norm(dim=1)
    assert errors.norm() < 1.05 * (expected - exact).norm(), errors.norm() / (expected - exact).norm()
    assert (errors < 1.25 * (expected - exact).norm(dim=1)).all()


def _run_layer(peer: ModuleType, config: MoEConfig, tokens: int) -> Row:
    layers, inputs = fused_moe.rotate_layers(config, tokens), []
    weights = {layer: _weights(layer) for layer in set(layers)}
    for call, layer in enumerate(layers):
        x = torch.randn(tokens, config.hidden_size, device="cuda").bfloat16()
        ids, shares = fused_moe.draw_like_peers(config, tokens, call)
        inputs.append((weights[layer], x, ids.int(), shares))
    variants = {
        name: [functools.partial(experts, *arguments) for arguments in inputs]
        for name, experts in peer.variants(tokens, tokens * config.top_k / config.num_experts).items()
    }
    best = min(variants, key=lambda name: _rough_ms(variants[name]))
    return measure(variants[best], functools.partial(_check, layers[0], *inputs[0][1:])) | {"variant": best}


def _run_gemm(deepgemm: ModuleType, kind: str, groups: int, rows: int, columns: int, depth: int) -> Row:
    a_shape = (groups, deep_gemm.MASKED_CAPACITY) if kind == "masked" else (groups * rows,)
    codes, scales = deep_gemm.draw_operand(*a_shape, depth, block_rows=1)
    a, out = (codes, deepgemm.column_major(scales)), codes.new_empty(*a_shape, columns, dtype=torch.bfloat16)
    weights = deep_gemm.draw_operand(groups, columns, depth, block_rows=128)
    indices = torch.arange(groups, device="cuda", dtype=torch.int32).repeat_interleave(rows)
    counts = indices.new_full([groups], rows)
    layout = {"dense": [], "contiguous": [indices], "masked": [counts, rows]}[kind]
    calls = []
    for _ in range(max(math.ceil(COLD_BYTES / weights[0].numel()), 2)):
        b = [(tensor[0] if kind == "dense" else tensor).clone() for tensor in weights]
        calls.append(functools.partial(getattr(deepgemm, f"{kind}_gemm"), a, b, out, *layout))
    last = (-1, slice(rows - min(rows, 64), rows)) if kind == "masked" else slice(-min(rows, 64), None)

    def check(_: None) -> None:
        deep_gemm.check_rows((codes[last], scales[last]), (weights[0][-1], weights[1][-1]), out[last])

    row = measure(calls, check)
    return row | {"tflops": round(2 * groups * rows * columns * depth / row["us"] / 1e6)}


def _run_low_latency(deepgemm: ModuleType, rows: int) -> Row:
    experts = ONE_RANK.num_experts
    layers = fused_moe.rotate_layers(ONE_RANK, experts * rows // ONE_RANK.top_k)
    x = torch.randn(experts, LOW_LATENCY_CAPACITY, ONE_RANK.hidden_size, device="cuda", dtype=torch.bfloat16)
    counts = torch.full([experts], rows, device="cuda", dtype=torch.int32)
    received = deepgemm.quantize_masked(x, counts, rows, swiglu=False)
    ids = torch.arange(experts, device="cuda").repeat_interleave(rows)[:, None]

    def check(y: torch.Tensor) -> None:
        _check(layers[0], x[:, :rows].flatten(0, 1), ids, torch.ones_like(ids), y[:, :rows].flatten(0, 1))

    calls = [functools.partial(deepgemm.masked_pipeline, _weights(layer), received, counts, rows) for layer in layers]
    return measure(calls, check)


def cases() -> Iterator[Case]:
    if not (folder := os.environ.get("PADDLE_MOE_PEERS")):
        return
    from benchmarks.peers import loading

    loading.install(Path(folder))
    from benchmarks.peers import deepgemm, sglang_triton

    for kind, sizes in deep_gemm.GROUPS_AND_ROWS.items():
        for groups, rows in sizes:
            for columns, depth in deep_gemm.SHAPES:
                run = functools.partial(_run_gemm, deepgemm, kind, groups, rows, columns, depth)
                yield Case(f"peer/deepgemm/gemm/{kind}/{groups}x{rows}x{columns}x{depth}", run)
    for rows in LOW_LATENCY_ROWS:
        run = functools.partial(_run_low_latency, deepgemm, rows)
        yield Case(f"peer/deepgemm/deepep-low-latency/{ONE_RANK.num_experts}x{rows}", run)
    for model, config in fused_moe.MODELS.items():
        for name, peer in (("deepgemm", deepgemm), ("triton", sglang_triton)):
            for tokens in fused_moe.TOKENS:
                run = functools.partial(_run_layer, peer, config, tokens)
                yield Case(f"peer/{name}/layer-fp8/{model}/{tokens}", run)
