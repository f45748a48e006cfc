"""The embedding, RMSNorm and SwiGLU. Arithmetic is float32, and a result is rounded once."""

import math

import paddle

from paddle_moe import dispatch
from paddle_moe.activation import Activation
from paddle_moe.checks import FLOAT_TYPES, INDEX_TYPES, MAX_PAIRS, check_int, check_positive, check_tensor
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE
from paddle_moe.reference import decoder as reference


def _check_rows(x: paddle.Tensor, halves: int = 1) -> list[int]:
    if not (shape := check_tensor("x", x, FLOAT_TYPES)):
        raise ValueError("x must have at least one axis")
    check_int("the last axis of x", shape[-1], 1, halves * MAX_WIDTH, halves * WIDTH_MULTIPLE)
    _check_count("x", shape[:-1])
    return shape


def _check_count(name: str, shape: list[int]) -> None:
    if -1 not in shape and math.prod(shape) > MAX_PAIRS:
        raise ValueError(f"{name} must have at most {MAX_PAIRS} tokens, not {math.prod(shape)}")


@dispatch.traced
def embedding(ids: paddle.Tensor, weight: paddle.Tensor, scale: float = 1.0) -> paddle.Tensor:
    """Rows `ids` of `weight` [vocab, hidden] times `scale`, as [..., hidden]. An id that names no row gives zeros."""
    _check_count("ids", check_tensor("ids", ids, INDEX_TYPES))
    vocab, hidden = check_tensor("weight", weight, FLOAT_TYPES, ("vocab", "hidden"), ids)
    check_int("the rows of weight", vocab, 1)
    check_int("the columns of weight", hidden, 1, MAX_WIDTH, WIDTH_MULTIPLE)
    check_positive("scale", scale)
    return dispatch.run("embedding", reference.embedding, ids, weight, float(scale))


@dispatch.traced
def rms_norm(
    x: paddle.Tensor, weight: paddle.Tensor, eps: float, residual: paddle.Tensor | None = None
) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
    """`x / sqrt(mean(x ** 2) + eps) * weight` for `x` [..., hidden] and a float32 `weight` [hidden].

    With a `residual` like `x`, it rounds their sum, and returns the norm of that and the sum itself.
    """
    shape = _check_rows(x)
    check_tensor("weight", weight, (paddle.float32,), shape[-1:], x)
    check_positive("eps", eps)
    if residual is not None:
        check_tensor("residual", residual, (x.dtype,), shape, x)
    y, total = dispatch.run("rms_norm", reference.rms_norm, x, weight, residual, float(eps))
    return y if residual is None else (y, total)


@dispatch.traced
def swiglu(x: paddle.Tensor, limit: float | None = None) -> paddle.Tensor:
    """`silu(gate) * up` for `x` [..., 2 * width], whose first half is gate.

    `limit` caps gate from above, and up on both sides.
    """
    _check_rows(x, halves=2)
    if limit is not None:
        check_positive("limit", limit)
    activation = Activation(limit=float(limit or math.inf))
    return dispatch.run("swiglu", reference.swiglu, x, int(activation.kind), activation.limit)
