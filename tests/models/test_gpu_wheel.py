"""Imitations of what Paddle's graphs and allocator do on a GPU, so that a machine without one shows the faults."""

import types

import paddle
import pytest

from paddle_moe import extension, places
from paddle_moe.models import cache, graphs


@pytest.mark.parametrize("interrupted", ["before begin", "after begin", "within", "after end"])
def test_ctrl_c_ends_a_capture_only_if_there_is_one(monkeypatch, interrupted):
    """Ending none crashes the process."""
    calls = []

    def reach(point):
        if point == interrupted:
            raise KeyboardInterrupt

    class Graph:
        def __init__(self, place, pool_id):
            pass

        def capture_begin(self):
            reach("before begin")
            calls.append("begin")
            reach("after begin")

        def capture_end(self):
            calls.append("end")
            reach("after end")

        def reset(self):
            pass

    monkeypatch.setattr(graphs, "CUDAGraph", Graph)
    monkeypatch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: calls[-1:] == ["begin"])
    with pytest.raises(KeyboardInterrupt):
        graphs.Graphs(paddle.CPUPlace()).capture("key", lambda: reach("within"))
    assert calls == ([] if interrupted == "before begin" else ["begin", "end"])


def test_memory_is_released_on_the_model_s_gpu_alone(monkeypatch):
    """`empty_cache` starts CUDA on each of the selected GPUs, which by default are all."""
    flags, seen = {"FLAGS_selected_gpus": ""}, []
    monkeypatch.setattr(paddle, "get_flags", lambda name: {name: flags[name]})
    monkeypatch.setattr(paddle, "set_flags", flags.update)
    monkeypatch.setattr(paddle.device, "empty_cache", lambda: seen.extend(flags.values()), raising=False)
    monkeypatch.setattr(extension, "capability", lambda _: 90)
    monkeypatch.setattr(places, "synchronize", lambda _: None)
    place = types.SimpleNamespace(is_gpu_place=lambda: True, gpu_device_id=lambda: 3)
    cache.release_unused_memory(types.SimpleNamespace(place=place))
    assert seen == ["3"] and flags == {"FLAGS_selected_gpus": ""}
