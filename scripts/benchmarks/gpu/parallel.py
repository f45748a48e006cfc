"""One rank of DeepSeek-V3 under expert parallelism, without the communication."""

import functools
import math
from collections.abc import Iterator
from unittest import mock

import numpy as np
import paddle
import torch
from paddle.distributed.communication.group import Group

from benchmarks.gpu import fused_moe
from benchmarks.gpu.harness import H100, Case, Row, as_torch, kept, measure, to_paddle
from paddle_moe import FusedMoE, MoEConfig
from paddle_moe.backends import backend_for
from paddle_moe.formats import FORMATS, Experts
from paddle_moe.parallel import collectives
from paddle_moe.parallel.shard import Shard
from paddle_moe.timing import COLD_BYTES

DEEPSEEK = MoEConfig(7168, 2048, 256, 8, "sigmoid", True, 8, 4, 2.5, 2048)
HIDDEN, WIDTH = DEEPSEEK.hidden_size, DEEPSEEK.intermediate_size
CAPACITY = 1024
NAMES = Experts.names(FORMATS["fp8"])


def _local_layers(experts: int, count: int) -> list[FusedMoE]:
    return fused_moe._layers(MoEConfig(HIDDEN, WIDTH, experts, 1, shared_intermediate_size=WIDTH), count)


def _local_layer(experts: int) -> FusedMoE:
    return _local_layers(experts, 1)[0]


def _quantize(x: torch.Tensor) -> tuple[paddle.Tensor, torch.Tensor]:
    blocks = x.float().unflatten(-1, (-1, 128))
    amax = blocks.abs().amax(dim=-1, keepdim=True)
    return to_paddle((blocks * 448 / amax).to(torch.float8_e4m3fn).flatten(-2)), amax[..., 0] / 448


def _assert_close(y: torch.Tensor, expected: torch.Tensor) -> None:
    error, expected = y.float() - expected.float(), expected.float()
    assert error.norm() < 0.01 * expected.norm(), error.norm() / expected.norm()
    assert (error.norm(dim=1) < 0.06 * expected.norm(dim=1)).all()


def _floor_us(experts: int, pairs: int, moved_bytes: int) -> float:
    weights = 3 * HIDDEN * WIDTH
    return round(max((experts * weights + moved_bytes) / H100[0], 2 * pairs * weights / H100[1]), 1)


def _low_latency(experts: int, rows: int) -> Row:
    """Timed like DeepGEMM's pipeline: layers take turns, which keeps their weights out of L2."""
    layers = _local_layers(experts, math.ceil(COLD_BYTES / (3 * experts * HIDDEN * WIDTH)) + 1)
    x = torch.randn(experts, CAPACITY, HIDDEN, device="cuda", dtype=torch.bfloat16)
    codes, scales = _quantize(x)
    recv_x = codes, to_paddle(scales.mT).transpose([0, 2, 1])
    counts = paddle.full([experts], rows, "int32")

    def check(y: paddle.Tensor) -> None:
        for expert in (0, experts // 2, experts - 1):
            tensors = [as_torch(getattr(layers[0], name))[expert] for name in NAMES]
            _assert_close(as_torch(y)[expert, :rows], fused_moe.apply_expert(x[expert, :rows].float(), tensors)[0])

    calls = [functools.partial(layer.deepep_low_latency, recv_x, counts, rows) for layer in layers]
    row = measure(calls, check, flush_cache=False)
    return row | {"floor_us": _floor_us(experts, experts * rows, 3 * experts * rows * HIDDEN)}


def _normal(ranks: int, tokens: int) -> Row:
    """What rank 0 receives when every rank has `tokens` tokens."""
    experts = DEEPSEEK.num_experts // ranks
    ids, weights = fused_moe.draw_routing(DEEPSEEK, ranks * tokens)
    received = (ids < experts).any(dim=1)
    routing = to_paddle(torch.where(ids < experts, ids, -1)[received]), to_paddle(weights[received])
    layer, x = _local_layer(experts), torch.randn(int(received.sum()), HIDDEN, device="cuda", dtype=torch.bfloat16)
    codes, scales = _quantize(x)

    def check(y: paddle.Tensor) -> None:
        _assert_close(as_torch(y), as_torch(layer.experts(to_paddle(x), *routing)))

    row = measure([functools.partial(layer.deepep_normal, (codes, to_paddle(scales)), *routing)], check)
    return row | {"floor_us": _floor_us(experts, int((ids < experts).sum()), 3 * len(x) * HIDDEN)}


@kept
def _router_state() -> dict[str, paddle.Tensor]:
    return {
        "gate.weight": to_paddle(
            (torch.randn(DEEPSEEK.num_experts, HIDDEN, device="cuda") / HIDDEN**0.5).bfloat16().float()
        ),
        "gate.e_score_correction_bias": paddle.zeros([DEEPSEEK.num_experts], "float32"),
    }


@kept
def _rank(ranks: int) -> tuple[FusedMoE, FusedMoE]:
    """Rank 0, and a whole layer of its experts."""
    local, shard = (
        _local_layer(DEEPSEEK.num_experts // ranks),
        Shard.of(DEEPSEEK, Group(0, 1, list(range(ranks))), "expert"),
    )
    return FusedMoE(DEEPSEEK, _state=local.state_dict() | _router_state(), _shard=shard), local


def _forward(ranks: int, tokens: int, capacity: int | None) -> Row:
    """The rank receives its own messages, which gives it the load of a group whose ranks are all alike."""
    layer, local = _rank(ranks)
    x = to_paddle(torch.randn(tokens, HIDDEN, device="cuda", dtype=torch.bfloat16))
    ids, weights = layer.route(x)
    experts = local.config.num_experts
    goes = torch.zeros(tokens, ranks, device="cuda").scatter_(1, as_torch(ids) // experts, 1)
    table = np.zeros([ranks, ranks], np.int32)
    table[0] = table[:, 0] = goes.sum(dim=0).clamp(min=1).cpu().numpy()

    def check(y: paddle.Tensor) -> None:
        routed = local.experts(x, to_paddle(as_torch(ids) % experts), weights)
        tensors = [local.state_dict()[f"shared_experts.{name}"] for name in NAMES]
        rows = slice(0, None, -(-tokens // fused_moe.SAMPLED_ROWS))
        shared = fused_moe.apply_expert(as_torch(x)[rows].float(), list(map(as_torch, tensors)))[0]
        _assert_close(as_torch(y)[rows], as_torch(routed)[rows] + shared)

    # The table of counts is known, so the host waits for nothing and a graph can be captured without `capacity`.
    with (
        mock.patch.multiple(collectives, all_to_all=lambda rows, *_: rows, gather_on_host=lambda *_: table),
        mock.patch.object(paddle.base.core, "is_cuda_graph_capturing", lambda: False),
    ):
        row = measure([functools.partial(layer.__call__, x, capacity)], check)
    return row | {"messages": ranks * capacity if capacity else int(table[0].sum())}


def cases() -> Iterator[Case]:
    has_low_latency = backend_for("auto", paddle.empty([1]), "fp8") != "portable"
    for rows in (8, 32, 128) if has_low_latency else ():
        yield Case(f"deepep-low-latency/32x{rows}", functools.partial(_low_latency, 32, rows))
    yield Case("deepep-normal/8x4096", functools.partial(_normal, 8, 4096))
    for ranks in (8, 64, 256):
        if ranks > 8 and has_low_latency:  # 32 tokens on each rank
            yield Case(
                f"deepep-low-latency/{256 // ranks}x{ranks}", functools.partial(_low_latency, 256 // ranks, ranks)
            )
        yield Case(f"expert-parallel/{ranks}x32/capacity", functools.partial(_forward, ranks, 32, 32))
        for tokens in (32, 4096):
            yield Case(f"expert-parallel/{ranks}x{tokens}", functools.partial(_forward, ranks, tokens, None))
