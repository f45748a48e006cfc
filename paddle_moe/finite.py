"""Refuses weights that are NaN or infinite, which quantising or choosing experts would hide."""

import numpy as np
import paddle

from paddle_moe import dispatch, extension

_LEAST_FOR_KERNEL = 1 << 20
# Of one slab, which bounds the scratch memory.
_MOST_ROWS, _MOST_VALUES = 1 << 15, 1 << 26


def check_finite(name: str, values: paddle.Tensor) -> None:
    rows = values.detach().reshape([-1, values.shape[-1]])
    large = rows.size >= _LEAST_FOR_KERNEL and rows.shape[1] % 16 == 0
    is_finite = _finite_by_kernel if large and extension.is_built() and extension.capability(rows) else _finite
    step = min(_MOST_ROWS, _MOST_VALUES // rows.shape[1])
    if not all(is_finite(rows[start : start + step]) for start in range(0, len(rows), step)):
        raise ValueError(f"{name} must be finite, not NaN or infinite")


def _finite(rows: paddle.Tensor) -> bool:
    return bool(paddle.isfinite(rows).all())


def _finite_by_kernel(rows: paddle.Tensor) -> bool:
    """In one pass: a router of zeros gives a row the score 1, or NaN if the row is not finite."""
    router = paddle.zeros([3, 1, rows.shape[1]], "bfloat16"), paddle.ones([1], "int32"), None
    _, scores = dispatch.call_kernel("moe_route", rows, *router, 1, False, False, 1, 1, 1.0, True)
    return bool(np.isfinite(scores.numpy()).all())
