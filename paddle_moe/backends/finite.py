"""Refuses weights that are NaN or infinite, which quantising or choosing experts would hide."""

import ctypes

import numpy as np
import paddle

from paddle_moe import extension, places

_INFINITY_BITS = {paddle.bfloat16: 0x7F80, paddle.float16: 0x7C00, paddle.float32: 0x7F800000}


def check_finite(name: str, values: paddle.Tensor) -> None:
    if extension.is_built() and extension.capability(values):
        is_finite = not extension.kernels().has_non_finite(values).numpy()[0]
    elif values.place.is_cpu_place():
        is_finite = not values.size or largest_magnitude(values) < _INFINITY_BITS[values.dtype]
    else:
        with places.as_default(values.place):
            is_finite = bool(paddle.isfinite(values).all())
    if not is_finite:
        raise ValueError(f"{name} must be finite, not NaN or infinite")


def largest_magnitude(values: paddle.Tensor) -> int:
    """The largest magnitude, as its bit pattern. It runs on the host, where NumPy is many times as fast as Paddle."""
    with places.as_default(values.place):
        values, size = values.contiguous().cpu(), values.element_size()
    memory = (ctypes.c_char * (int(values.size) * size)).from_address(values.data_ptr())
    positive, negative = (int(np.frombuffer(memory, f"{kind}{size}").max()) for kind in "iu")
    return max(positive, negative - (1 << (8 * size - 1)))
