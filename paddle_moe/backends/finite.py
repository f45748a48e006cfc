"""Refuses weights that are NaN or infinite, which quantising or choosing experts would hide."""

import numpy as np
import paddle

from paddle_moe import extension, places
from paddle_moe.backends import calls
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE, MoEConfig
from paddle_moe.dispatch import Backend
from paddle_moe.router import TERMS, Router

_LEAST_FOR_KERNEL = 1 << 20
# Of one slab, which bounds the scratch memory.
_MOST_ROWS, _MOST_VALUES = 1 << 15, 1 << 26


def check_finite(name: str, values: paddle.Tensor) -> None:
    width = values.shape[-1]
    large = values.size >= _LEAST_FOR_KERNEL and width % WIDTH_MULTIPLE == 0 and width <= MAX_WIDTH
    is_finite = _finite_by_kernel if large and extension.is_built() and extension.capability(values) else _finite
    with places.as_default(values.place):
        rows, step = values.detach().reshape([-1, width]), min(_MOST_ROWS, _MOST_VALUES // width)
        if not all(is_finite(rows[start : start + step]) for start in range(0, len(rows), step)):
            raise ValueError(f"{name} must be finite, not NaN or infinite")


def _finite(rows: paddle.Tensor) -> bool:
    return bool(paddle.isfinite(rows).all())


def _finite_by_kernel(rows: paddle.Tensor) -> bool:
    """In one pass: a router of zeros gives a row the score 1, or NaN if the row is not finite."""
    config = MoEConfig(rows.shape[1], WIDTH_MULTIPLE, num_experts=1, top_k=1, renormalize=False)
    terms, bias = paddle.zeros([TERMS, 1, rows.shape[1]], "bfloat16"), paddle.zeros([1], "float32")
    _, scores = calls.route(rows, config, Router(terms, paddle.ones([1], "int32"), bias), Backend.PORTABLE)
    return bool(np.isfinite(scores.numpy()).all())
