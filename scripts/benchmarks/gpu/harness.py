"""What the benchmarks share. PyTorch makes the large inputs and the references, in Paddle's memory."""

import functools
import gc
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, TypeVar, cast

import paddle
import torch

from paddle_moe import roofline, timing
from paddle_moe.checks import dtype_name

Row = dict[str, Any]
H100 = roofline.Limits(3.18e6, 1487e6)  # measured: a plain read, and a dense FP8 product
H100_BF16 = H100._replace(flops_per_us=783e6)

Maker = TypeVar("Maker", bound=Callable[..., Any])
_kept: list[Any] = []


@dataclass(frozen=True)
class Case:
    name: str
    run: Callable[[], Row]  # Makes its inputs only when it is chosen.
    module: str = ""  # The runner fills it in.


def share_stream() -> None:
    """Put PyTorch's work on Paddle's stream, so that neither has to wait for the other."""
    stream = paddle.device.current_stream().stream_base
    torch.cuda.set_stream(torch.cuda.ExternalStream(stream.raw_stream))


def release_memory() -> None:
    """Paddle, PyTorch and each graph have pools of their own, and none can use what another has cached."""
    gc.collect()
    paddle.device.empty_cache()
    torch.cuda.empty_cache()


def kept(make: Maker) -> Maker:
    """Keeps the last inputs that `make` made for the cases that follow, until `drop_inputs`."""
    _kept.append(functools.lru_cache(maxsize=1)(make))
    return cast(Maker, _kept[-1])


def drop_inputs() -> None:
    for cache in _kept:
        cache.cache_clear()
    release_memory()


def as_torch(tensor: paddle.Tensor) -> torch.Tensor:
    """A PyTorch view of a Paddle tensor's GPU memory."""
    dtype = getattr(torch, dtype_name(tensor.dtype))
    interface = {
        "shape": tuple(tensor.shape),
        "strides": tuple(stride * dtype.itemsize for stride in tensor.strides),
        "typestr": f"<i{dtype.itemsize}",
        "data": (tensor.data_ptr(), False),
        "version": 2,
    }
    return torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface, owner=tensor), device="cuda").view(dtype)


def to_paddle(tensor: torch.Tensor) -> paddle.Tensor:
    copy = paddle.empty(list(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    as_torch(copy).copy_(tensor)
    return copy


def measure(calls: Sequence[timing.Call], check: Callable[[Any], None], flush_cache: bool = True) -> Row:
    """Capture `calls` in one graph, `check` the first one's replayed output, then time a call."""
    calls[0]()
    with timing.captured(calls) as (graph, outputs):
        graph.replay()
        check(outputs[0])
        us = timing.replay_us(graph, flush_cache) / len(calls)
    return {"us": round(us, 2), "eager_host_us": round(timing.host_us(calls[0]), 1)}
