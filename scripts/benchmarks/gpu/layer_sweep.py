"""Looks for cliffs in the experts' plan, on six more shapes. docs/benchmarks/README.md has the method."""

import functools
import itertools
import math
from collections.abc import Iterator
from statistics import geometric_mean

import torch

from benchmarks.gpu import fused_moe
from benchmarks.gpu.harness import Case, Row, as_torch, to_paddle
from benchmarks.gpu.untuned import assert_close, normal
from paddle_moe import MoEConfig, timing

SHAPES = {
    "Granite-1B": fused_moe.UNTUNED["Granite-1B"][0],
    "OLMoE-1B-7B": MoEConfig(2048, 1024, 64, 8),
    "Qwen3-Next-80B-A3B": MoEConfig(2048, 512, 512, 10),
    "Qwen3-235B-A22B-TP8": fused_moe.UNTUNED["Qwen3-235B-A22B-TP8"][0],
    "Mixtral-8x7B-TP4": MoEConfig(4096, 3584, 8, 2),
    "gpt-oss-120B": fused_moe.GPT_OSS["gpt-oss-120B"],
}
MOST_TOKENS, LEAST_TOKENS_NEAR_FLOOR = 4096, 16
MOST_CALLS, REPLAY_US = 16, 600
ALL_COPIES_US = 600  # Copies that take this long to read are about 40 times as large as L2.
CHECKED_ROWS = 4
SORT_BLOCK_PAIRS = 1024


@functools.cache
def steps(config: MoEConfig, weight_format: str) -> set[int]:
    """The token counts that are timed beside the count after them."""
    plans = [
        fused_moe.plan(config, tokens, False, weight_format) | {"scratch_bytes": 0}
        for tokens in range(1, MOST_TOKENS + 1)
    ]
    switches = [tokens for tokens, (old, new) in enumerate(itertools.pairwise(plans), 1) if old != new]
    # The plan does not tell where weights are first fetched during the sort, nor where the sort takes a second block.
    hidden = [(pairs - 1) // config.top_k for pairs in (config.num_experts // 2, config.num_experts)]
    hidden.append(SORT_BLOCK_PAIRS // config.top_k)
    return {*range(1, 9), *(2**power for power in range(4, MOST_TOKENS.bit_length())), *switches, *hidden} - {0}


def summarise(times: dict[int, float], floors: dict[int, float]) -> Row:
    """One more token may leave the time as it is, or raise it as much as it raises the floor."""

    def step(tokens: int) -> float:
        change = times[tokens + 1] / times[tokens]
        return change / min(max(change, 1), floors[tokens + 1] / floors[tokens])

    cliff = max((tokens for tokens in times if tokens + 1 in times), key=lambda tokens: abs(step(tokens) - 1))
    ratios = {tokens: us / floors[tokens] for tokens, us in times.items() if tokens >= LEAST_TOKENS_NEAR_FLOOR}
    return {
        "us": round(geometric_mean(times.values()), 2),
        "one_more_token": round(step(cliff), 2),
        "step_from_tokens": cliff,
        "most_times_the_floor": round(max(ratios.values()), 2),
        "most_at_tokens": max(ratios, key=ratios.__getitem__),
        "us_at_tokens": {tokens: round(us, 1) for tokens, us in times.items()},
        "floor_us_at_tokens": {tokens: round(us, 1) for tokens, us in floors.items()},
    }


def sweep(config: MoEConfig, weight_format: str, skew: str) -> Row:
    """Every count takes the first tokens of the same batches, so one more token changes no other's routing."""
    floor_us = functools.partial(fused_moe.floor_us, config, whole=False, name=weight_format)
    copies = min(math.ceil(ALL_COPIES_US / floor_us(1, config.num_experts)), MOST_CALLS)
    layers, x = fused_moe._layers(config, copies, weight_format), normal(MOST_TOKENS + 1, config.hidden_size)
    routings = [fused_moe.draw_routing(config, len(x), skew) for _ in range(MOST_CALLS)]
    all_ids, tokens_in = torch.stack([ids for ids, _ in routings]), to_paddle(x)
    batches = [(tokens_in, *map(to_paddle, routing)) for routing in routings]

    def mean_floor_us(tokens: int, num_calls: int) -> float:
        touched = torch.zeros(num_calls, config.num_experts, device="cuda")
        return floor_us(
            tokens, touched.scatter_(1, all_ids[:num_calls, :tokens].flatten(1), 1).sum().item() / num_calls
        )

    # The reference is slow, so it checks a few rows of the largest batch, which then checks every row of the others.
    largest = as_torch(layers[0].experts(*batches[0]))
    rows = torch.linspace(0, MOST_TOKENS, CHECKED_ROWS, device="cuda").long()
    assert_close(largest[rows], fused_moe.sample_results(layers[0], *(each[rows] for each in (x, *routings[0])))[1])

    times: dict[int, float] = {}
    floors, counts = {}, steps(config, weight_format)
    for tokens in sorted(counts | {count + 1 for count in counts}):
        if tokens - 1 not in times:  # Neighbours have equally many calls in a replay.
            num_calls = min(max(round(REPLAY_US / mean_floor_us(tokens, MOST_CALLS)), 2), MOST_CALLS)
        calls = [
            functools.partial(layer.experts, *(tensor[:tokens] for tensor in batch))
            for layer, batch in zip(itertools.cycle(layers), batches[:num_calls])
        ]
        with timing.captured(calls) as (graph, outputs):
            graph.replay()
            assert_close(as_torch(outputs[0]), largest[:tokens], 0.02)
            times[tokens] = timing.replay_us(graph, least_ms=0, rest_seconds=0) / num_calls
        floors[tokens] = mean_floor_us(tokens, num_calls)
    return summarise(times, floors)


def cases() -> Iterator[Case]:
    for weight_format, (model, config), skew in itertools.product(
        ("fp8", "nvfp4"), SHAPES.items(), ("uniform", "zipf")
    ):
        yield Case(f"layer-sweep/{weight_format}/{model}/{skew}", functools.partial(sweep, config, weight_format, skew))
