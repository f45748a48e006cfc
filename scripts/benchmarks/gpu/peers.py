"""Other projects' kernels on our cases, if $PADDLE_MOE_PEERS names the folder of `--fetch-peers`."""

import contextlib
import functools
import importlib
import itertools
import math
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from benchmarks.gpu import deep_gemm, fused_moe, sampling
from benchmarks.gpu.harness import Case, Row, as_torch, kept, release_memory
from benchmarks.peers import Stacks, Unsuited
from paddle_moe import FusedMoE, MoEConfig, timing
from paddle_moe.formats import Experts
from paddle_moe.timing import COLD_BYTES

ONE_RANK = MoEConfig(7168, 2048, 32, 8)  # an eighth of DeepSeek-V3's experts
LOW_LATENCY_CAPACITY = 1024
LOW_LATENCY_ROWS = [8, 32, 128]
SHAPES = fused_moe.MODELS | fused_moe.WIDE | fused_moe.GPT_OSS


class Peer(NamedTuple):
    module: str
    models: dict[str, list[str]]  # by weight format
    rounding: float = 0  # the relative error that it may add to the format's, by rounding its sums to bf16


_FP8 = {"fp8": list(fused_moe.MODELS)}
_FP4 = {"mxfp4": ["gpt-oss-120B"], "nvfp4": fused_moe.OTHER_FORMATS["nvfp4"]}
PEERS = {
    "deepgemm": Peer("deepgemm", _FP8),
    "triton": Peer("sglang_triton", _FP8),
    "colonels": Peer("colonels", _FP8 | {"bf16": fused_moe.OTHER_FORMATS["bf16"]}, 0.025),
    "humming": Peer("humming", _FP4, 0.005),
    "marlin": Peer("marlin", _FP4, 0.005),
}


def installed() -> bool:
    """Makes the peers importable, if their folder is given."""
    if folder := os.environ.get("PADDLE_MOE_PEERS"):
        from benchmarks.peers import loading

        loading.install(Path(folder))
    return bool(folder)


def glue_of(module: str) -> ModuleType:
    """Imported when a case needs it, since each peer takes seconds to load."""
    return importlib.import_module(f"benchmarks.peers.{module}")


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
    try:
        with _captured(calls) as (graph, _):
            for mark in marks:
                graph.replay()
                mark.record()
    except Unsuited:
        return math.inf
    return marks[0].elapsed_time(marks[1])


def measure(calls: Sequence[timing.Call], check: Callable[[Any], Row | None], flush_cache: bool = False) -> Row:
    with _captured(calls) as (graph, output):
        graph.replay()
        found = check(output) or {}
        us = timing.replay_us(graph, flush_cache) / len(calls)
    return {"us": round(us, 2)} | found


def measure_fastest(
    variants: Mapping[str, Sequence[timing.Call]], check: Callable[[Any], Row | None], flush_cache: bool = False
) -> Row:
    best = min(variants, key=lambda name: _rough_ms(variants[name]) if len(variants) > 1 else 0)
    return measure(variants[best], check, flush_cache) | {"variant": best}


@kept
def _preparer(module: str, config: MoEConfig, weight_format: str) -> Callable[[FusedMoE], Any]:
    """Keeps the peer's copy of each layer's weights until a case has another peer or shape."""

    @functools.cache
    def prepare(layer: FusedMoE) -> Any:
        release_memory()  # The float weights from which the layers were made are several times as large.
        stacks = Experts.among({name: as_torch(tensor) for name, tensor in layer.state_dict().items()})
        return glue_of(module).prepare(Stacks(config, weight_format, *stacks))

    return prepare


def _check(
    layer: FusedMoE, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor, y: torch.Tensor, rounding: float = 0
) -> Row:
    """The peers round SwiGLU in their own ways, so they are held to the format's error and not to its result."""
    hidden = layer.config.hidden_size
    rows, expected, exact = fused_moe.sample_results(layer, x[:, :hidden], ids, shares)
    errors = (y[rows, :hidden].float() - exact).norm(dim=1)
    allowed = (expected - exact).norm(dim=1).hypot(rounding * exact.norm(dim=1))
    assert errors.norm() < 1.05 * allowed.norm(), errors.norm() / allowed.norm()
    assert (errors < 1.25 * allowed).all(), (errors / allowed).max()
    return {"error": round((errors.norm() / exact.norm()).item(), 4)}


def _run_layer(peer: Peer, config: MoEConfig, weight_format: str, tokens: int) -> Row:
    glue, prepare = glue_of(peer.module), _preparer(peer.module, config, weight_format)
    layers, inputs = fused_moe.rotate_layers(config, tokens, name=weight_format), []
    padding = -config.hidden_size % getattr(glue, "HIDDEN_STEP", 1)  # Not timed, which favours the peer.
    for call, layer in enumerate(layers):
        x = F.pad(torch.randn(tokens, config.hidden_size, device="cuda").bfloat16(), (0, padding))
        ids, shares = fused_moe.draw_like_peers(config, tokens, call)
        inputs.append((prepare(layer), x, ids.int(), shares))
    variants = {
        name: [functools.partial(experts, *arguments) for arguments in inputs]
        for name, experts in glue.variants(config, weight_format, tokens).items()
    }
    return measure_fastest(variants, functools.partial(_check, layers[0], *inputs[0][1:], rounding=peer.rounding))


def _run_sampler(batch: int, vocab: int, top_p: float, top_k: int = 0, shape: str = "peaked") -> Row:
    count, sample = sampling.count_calls(4 * batch * vocab), glue_of("flashinfer_sampler").sample
    inputs = [sampling.make_logits(batch, vocab, shape).softmax(1) for _ in range(count)]
    calls = [functools.partial(sample, probs, top_k, top_p, seed) for seed, probs in enumerate(inputs)]

    def check(ids: torch.Tensor) -> None:
        sampling.check_draws(inputs[0], ids.long()[:, None], top_k, top_p)

    return measure(calls, check, flush_cache=True)


def _run_gemm(kind: str, groups: int, rows: int, columns: int, depth: int) -> Row:
    deepgemm = glue_of("deepgemm")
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


def _run_low_latency(rows: int) -> Row:
    deepgemm, prepare, experts = glue_of("deepgemm"), _preparer("deepgemm", ONE_RANK, "fp8"), ONE_RANK.num_experts
    layers = fused_moe.rotate_layers(ONE_RANK, experts * rows // ONE_RANK.top_k)
    x = torch.randn(experts, LOW_LATENCY_CAPACITY, ONE_RANK.hidden_size, device="cuda", dtype=torch.bfloat16)
    counts = torch.full([experts], rows, device="cuda", dtype=torch.int32)
    received = deepgemm.quantize_masked(x, counts, rows, swiglu=False)
    ids = torch.arange(experts, device="cuda").repeat_interleave(rows)[:, None]

    def check(y: torch.Tensor) -> None:
        _check(layers[0], x[:, :rows].flatten(0, 1), ids, torch.ones_like(ids), y[:, :rows].flatten(0, 1))

    calls = [functools.partial(deepgemm.masked_pipeline, prepare(layer), received, counts, rows) for layer in layers]
    return measure(calls, check)


def cases() -> Iterator[Case]:
    if not installed():
        return
    for kind, sizes in deep_gemm.GROUPS_AND_ROWS.items():
        for groups, rows in sizes:
            for columns, depth in deep_gemm.SHAPES:
                run = functools.partial(_run_gemm, kind, groups, rows, columns, depth)
                yield Case(f"peer/deepgemm/gemm/{kind}/{groups}x{rows}x{columns}x{depth}", run)
    for rows in LOW_LATENCY_ROWS:
        run = functools.partial(_run_low_latency, rows)
        yield Case(f"peer/deepgemm/deepep-low-latency/{ONE_RANK.num_experts}x{rows}", run)
    for name, peer in PEERS.items():
        for weight_format, models in peer.models.items():
            for model, tokens in itertools.product(models, fused_moe.TOKENS):
                run = functools.partial(_run_layer, peer, SHAPES[model], weight_format, tokens)
                yield Case(f"peer/{name}/layer-{weight_format}/{model}/{tokens}", run)
    for case in sampling.cases():
        if isinstance(ours := case.run, functools.partial) and ours.func is sampling.sample_probs:
            yield Case(f"peer/flashinfer/{case.name}", functools.partial(_run_sampler, *ours.args, **ours.keywords))
