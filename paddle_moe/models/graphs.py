"""CUDA graphs that are captured on first use, and kept."""

import atexit
import contextlib
import gc
import weakref
from collections.abc import Callable, Hashable
from typing import Any

import paddle
from paddle.device.cuda.graphs import CUDAGraph

from paddle_moe import places


class Graphs:
    """They share one pool of memory, so each one's outputs last only until the next replay of any."""

    def __init__(self, place: paddle.base.core.Place) -> None:
        self._place = place
        self._pool = paddle.base.core.CUDAGraph.gen_new_memory_pool_id()
        self._captured: dict[Hashable, tuple[CUDAGraph, Any]] = {}
        _alive.add(self)

    def __contains__(self, key: Hashable) -> bool:
        return key in self._captured

    def capture(self, key: Hashable, function: Callable[[], Any]) -> None:
        """Record what `function` launches, without running it."""
        graph = CUDAGraph(places.named(self._place), pool_id=self._pool)
        was_collecting = gc.isenabled()
        gc.disable()  # Freeing another graph, or pinned memory, would spoil the capture.
        try:
            graph.capture_begin()
            outputs = function()
            graph.capture_end()
            self._captured[key] = graph, outputs
        except BaseException:  # Ctrl-C may come at any point, so either step may have nothing to do.
            with contextlib.suppress(Exception):
                if paddle.base.core.is_cuda_graph_capturing():  # Without a capture, Paddle would follow a null pointer.
                    graph.capture_end()
                graph.reset()
            raise
        finally:
            if was_collecting:
                gc.enable()

    def replay(self, key: Hashable) -> Any:
        graph, outputs = self._captured[key]
        graph.replay()
        return outputs

    def clear(self) -> None:
        graphs, self._captured = [graph for graph, _ in self._captured.values()], {}
        if graphs:
            places.synchronize(self._place)
        for graph in graphs:
            graph.reset()

    __del__ = clear


_alive: "weakref.WeakSet[Graphs]" = weakref.WeakSet()


@atexit.register
def _clear_all() -> None:
    """A graph that outlives Paddle's devices aborts the process."""
    for graphs in list(_alive):
        graphs.clear()
