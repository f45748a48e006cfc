"""Keeps the Paddle ops inside an operator on the device of its tensors."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import paddle

from paddle_moe import places

_Function = TypeVar("_Function", bound=Callable[..., Any])


def beside_first_tensor(function: _Function) -> _Function:
    """Paddle runs an eager op on the default GPU, even if its inputs are on another."""

    @functools.wraps(function)
    def call(first: Any, *args: Any, **options: Any) -> Any:
        if not isinstance(first, paddle.Tensor):
            return function(first, *args, **options)
        with places.as_default(first.place):
            return function(first, *args, **options)

    return cast(_Function, call)
