"""A call to time, with the least that it must move and compute."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import paddle

# The small and the large size. No code was tuned for these.
TOKENS = (3, 700)
HIDDEN, WIDTH, EXPERTS, TOP_K = 1280, 384, 24, 4
EXPERT_FLOPS = 6 * HIDDEN * WIDTH  # for one row


class Work(NamedTuple):
    call: Callable[[], Any]
    bytes: float
    flops: float


Cases = dict[str, Callable[[], Work]]


def bytes_of(values: Any) -> int:
    if isinstance(values, paddle.Tensor):
        return int(values.size) * values.element_size()
    return sum(map(bytes_of, values)) if isinstance(values, list | tuple) else 0


def work(function: Callable[..., Any], *args: Any, flops: float = 0, extra_bytes: float = 0, **options: Any) -> Work:
    """Each tensor among the arguments and results moves once; `extra_bytes` corrects that."""
    call = functools.partial(function, *args, **options)
    return Work(call, bytes_of([args, list(options.values()), call()]) + extra_bytes, flops)


def at_both_sizes(prefix: str, makers: dict[str, Callable[[int], Work]]) -> Cases:
    return {
        f"{prefix}/{name}/{tokens}": functools.partial(make, tokens)
        for name, make in makers.items()
        for tokens in TOKENS
    }


def normal(*shape: int, dtype: str = "bfloat16", deviation: float = 1.0) -> paddle.Tensor:
    return (paddle.randn(shape) * deviation).astype(dtype)


def int32(values: Any) -> paddle.Tensor:
    return paddle.to_tensor(values, "int32")


def choices(tokens: int) -> list[paddle.Tensor]:
    """Ids and weights."""
    return list(paddle.topk(paddle.rand([tokens, EXPERTS]), TOP_K))[::-1]


def touched_share(ids: paddle.Tensor, num_experts: int = EXPERTS) -> float:
    return len(paddle.unique(ids)) / num_experts
