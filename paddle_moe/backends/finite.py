"""Refuses weights that are NaN or infinite, which quantising or choosing experts would hide."""

import collections
import ctypes
from collections.abc import Mapping

import numpy as np
import paddle

from paddle_moe import extension, places

_INFINITY_BITS = {paddle.bfloat16: 0x7F80, paddle.float16: 0x7C00, paddle.float32: 0x7F800000}


def check_finite(name: str, values: paddle.Tensor) -> None:
    check_all_finite({name: values})


def check_all_finite(tensors: Mapping[str, paddle.Tensor]) -> None:
    """It waits for each GPU once, however many of the tensors are there."""
    names_by_place = collections.defaultdict(list)
    for name, values in tensors.items():
        names_by_place[values._place_str].append(name)
    for names in names_by_place.values():
        if (index := _first_non_finite([tensors[name] for name in names])) >= 0:
            raise ValueError(f"{names[index]} must be finite, not NaN or infinite")


def _first_non_finite(tensors: list[paddle.Tensor]) -> int:
    if extension.is_built() and extension.capability(tensors[0]):
        return int(extension.kernels().first_non_finite(tensors).numpy()[0])
    return next((index for index, values in enumerate(tensors) if not _is_finite(values)), -1)


def _is_finite(values: paddle.Tensor) -> bool:
    if values.place.is_cpu_place():
        return not values.size or largest_magnitude(values) < _INFINITY_BITS[values.dtype]
    with places.as_default(values.place):
        return bool(paddle.isfinite(values).all())


def largest_magnitude(values: paddle.Tensor) -> int:
    """The largest magnitude, as its bit pattern. It runs on the host, where NumPy is many times as fast as Paddle."""
    with places.as_default(values.place):
        values, size = values.contiguous().cpu(), values.element_size()
    memory = (ctypes.c_char * (int(values.size) * size)).from_address(values.data_ptr())
    positive, negative = (int(np.frombuffer(memory, f"{kind}{size}").max()) for kind in "iu")
    return max(positive, negative - (1 << (8 * size - 1)))
