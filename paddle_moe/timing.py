"""Times calls on the GPU: replayed in a CUDA graph, and eagerly."""

import contextlib
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
from paddle.device.cuda.graphs import CUDAGraph

from paddle_moe import extension

Call = Callable[[], Any]
COLD_BYTES = 200e6  # between two reads of a weight, so that it has left L2


@contextlib.contextmanager
def captured(calls: Sequence[Call]) -> Iterator[tuple[CUDAGraph, list[Any]]]:
    """A CUDA graph of `calls` and their outputs, which each replay fills."""
    graph = CUDAGraph()
    graph.capture_begin()
    try:
        try:
            outputs = [call() for call in calls]
        finally:
            graph.capture_end()
        yield graph, outputs
    finally:
        paddle.device.synchronize()
        graph.reset()


def replay_us(graph: CUDAGraph, flush_cache: bool = False, least_ms: float = 40.0, rest_seconds: float = 0.1) -> float:
    """The median time of at least 7 replays that together take about `least_ms`, after a short rest."""
    anchor = paddle.empty([128 << 20 if flush_cache else 1], "uint8")

    def laps(count: int) -> list[float]:
        stopwatch = extension.kernels().Stopwatch(anchor)
        for _ in range(count):
            if flush_cache:
                anchor.fill_(0)
            stopwatch.mark()
            graph.replay()
            stopwatch.mark()
        return stopwatch.intervals_us()[::2]

    estimate = laps(2)[1]
    time.sleep(rest_seconds)  # Lets the clocks recover from the power limit.
    return statistics.median(laps(min(max(7, round(least_ms * 1000 / estimate)), 100)))


def host_us(call: Call, repeats: int = 40) -> float:
    """The median host time of an eager call, with the GPU's queue too short to block it."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    paddle.device.synchronize()
    return statistics.median(times[repeats // 2 :]) * 1e6  # The first calls warm the allocator and the caches.
