"""Argument checks. Each refusal names the argument, the value given and what is accepted."""

import functools
import math
import sys
from collections.abc import Callable, Collection, Sequence
from numbers import Real
from typing import Any, TypeVar

import paddle
from paddle.jit.marker import unified

FP8 = paddle.float8_e4m3fn
HALF_TYPES = (paddle.bfloat16, paddle.float16)
FLOAT_TYPES = (*HALF_TYPES, paddle.float32)
INDEX_TYPES = (paddle.int32, paddle.int64)
SCALE_TYPES = (paddle.float32, paddle.int32)  # int32 words hold four ue8m0 bytes
MAX_EXPERTS = 1024
MAX_TOP_K = 32
# The limit on the rows of all experts in one call, which keeps every row and tile index within 32 bits.
MAX_PAIRS = 1 << 24
# This module is in `sys.modules` once a kernel has run, and has faster versions of some checks.
KERNELS = "paddle_moe._kernels"
_MEMOIZED_CALLS = 4096
_Result = TypeVar("_Result")


def dtype_name(dtype: paddle.dtype) -> str:
    return str(dtype).removeprefix("paddle.")


def check_tensor(
    name: str,
    value: paddle.Tensor,
    dtypes: Collection[paddle.dtype],
    shape: Sequence[int | str] | None = None,
    beside: paddle.Tensor | None = None,
) -> list[int]:
    """Check a tensor's dtype, its shape and that it is on the device of `beside`, and return the shape.

    A string in `shape` names an axis of any length. Axes that a static graph leaves open (-1) match anything.
    """
    kernels = sys.modules.get(KERNELS)
    if kernels and (fitting := kernels.fitting_shape(value, dtypes, shape, beside)):
        return fitting
    eager = isinstance(value, paddle.Tensor)
    if not eager and not isinstance(value, paddle.pir.Value):
        raise TypeError(f"{name} must be a paddle.Tensor, not {type(value).__name__}")
    if value.dtype not in dtypes:
        raise TypeError(f"{name} must be {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(value.dtype)}")
    actual = value.shape
    if shape is not None and not _matches(actual, shape):
        raise ValueError(f"{name} must have shape [{', '.join(map(str, shape))}], not {list(actual)}")
    # Not `place._equals`, which crashes under `to_static`'s bytecode tracer.
    if eager and isinstance(beside, paddle.Tensor) and value._place_str != beside._place_str:
        raise ValueError(f"{name} is on {value.place}, but must be on {beside.place}")
    return actual


def _matches(actual: Sequence[int], wanted: Sequence[int | str]) -> bool:
    if len(actual) != len(wanted):
        return False
    for size, want in zip(actual, wanted, strict=True):
        if size != want and not isinstance(want, str) and size >= 0 and want >= 0:
            return False
    return True


def memoized(check: Callable[..., _Result]) -> Callable[..., _Result]:
    """Cache the result of `check`, and skip it for arguments like those that it has already passed.

    `check` may look only at a tensor's dtype, shape and place.
    """
    passed: dict[bytes | None, _Result] = {}

    @unified
    @functools.wraps(check)
    def call(*args: Any) -> _Result:
        kernels = sys.modules.get(KERNELS)
        signature = kernels.signature(args) if kernels else None
        if signature in passed:
            return passed[signature]
        result = check(*args)
        if signature:
            if len(passed) >= _MEMOIZED_CALLS:
                passed.clear()
            passed[signature] = result
        return result

    return call


def check_shape_among(
    name: str, value: paddle.Tensor, dtypes: Collection[paddle.dtype], shapes: list[list[int]], beside: paddle.Tensor
) -> None:
    shape = list(check_tensor(name, value, dtypes, None, beside))
    if shape not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, not {shape}")


def check_codes_and_scales(name: str, value: Sequence[paddle.Tensor]) -> Sequence[paddle.Tensor]:
    if not isinstance(value, (tuple, list)) or len(value) != 2:
        raise TypeError(f"{name} must be a pair (codes, scales), not {type(value).__name__}")
    return value


def check_int(name: str, value: int, least: int, most: int | None = None, multiple_of: int = 1) -> None:
    if type(value) is not int and (not isinstance(value, int) or isinstance(value, bool)):
        raise TypeError(f"{name} must be an int, not {value!r}")
    if value < least or (most is not None and value > most):
        accepted = f"at least {least}" if most is None else f"from {least} to {most}"
        raise ValueError(f"{name} must be {accepted}, not {value}")
    if value % multiple_of:
        raise ValueError(f"{name} must be a multiple of {multiple_of}, not {value}")


def check_positive(name: str, value: Any) -> None:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, not {value}")


def check_choice(name: str, value: object, accepted: Collection[object]) -> None:
    if value not in accepted:
        raise ValueError(f"{name} must be {' or '.join(map(repr, accepted))}, not {value!r}")
