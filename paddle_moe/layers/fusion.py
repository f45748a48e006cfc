"""Checks the options that fuse a norm, a residual sum and a scale into a layer."""

import math
from collections.abc import Callable
from numbers import Real
from typing import Any

import paddle

from paddle_moe.checks import check_tensor, dtype_name
from paddle_moe.dispatch import without_backward
from paddle_moe.layers.rms_norm import RMSNorm
from paddle_moe.reference.decoder import NO_FUSION, Fusion


def fusion_of(
    x: paddle.Tensor,
    out_features: int,
    norm: RMSNorm | None,
    residual: paddle.Tensor | None,
    scale: float,
    out_dtype: Any = None,
    live_rows: paddle.Tensor | None = None,
) -> Fusion:
    """Check the options and collect them. The caller has already checked `x`."""
    if type(scale) is not float and (not isinstance(scale, Real) or isinstance(scale, bool)):
        raise TypeError(f"scale must be a number, not {scale!r}")
    if norm is residual is out_dtype is live_rows is None and scale == 1:
        return NO_FUSION
    if not math.isfinite(scale):
        raise ValueError(f"scale must be finite, not {scale}")
    shape, norm_weight, float32_out = x.shape, None, _is_float32(out_dtype, x)
    if norm is not None:
        if not isinstance(norm, RMSNorm):
            raise TypeError(f"norm must be a paddle_moe.RMSNorm, not {type(norm).__name__}")
        norm_weight = norm._operands(x)["weight"]
        check_tensor("norm.weight", norm_weight, (paddle.float32,), shape[-1:], x)
    if residual is not None:
        check_tensor(
            "residual", residual, (paddle.float32 if float32_out else x.dtype,), [*shape[:-1], out_features], x
        )
    if live_rows is not None:
        check_tensor("live_rows", live_rows, (paddle.int32,), [1], x)
    eps = 0.0 if norm is None else norm.eps
    return Fusion(norm_weight, eps, residual, float(scale), float32_out, live_rows)


def fused_call(call: Callable[..., paddle.Tensor], x: paddle.Tensor, fusion: Fusion, *args: Any) -> paddle.Tensor:
    """`call(x, *args, fusion)`, which refuses a gradient for the residual as it does for `x`."""
    if fusion.residual is None or fusion.residual.stop_gradient:
        return call(x, *args, fusion)
    return without_backward(lambda x, _: call(x, *args, fusion), x, fusion.residual)


def _is_float32(out_dtype: Any, x: paddle.Tensor) -> bool:
    if out_dtype is None:
        return False
    name, own = (dtype_name(dtype).removeprefix("DataType.").lower() for dtype in (out_dtype, x.dtype))
    if name not in ("float32", own):
        raise ValueError(f'out_dtype must be "float32", or {own} like x, not {out_dtype!r}')
    return name == "float32"
