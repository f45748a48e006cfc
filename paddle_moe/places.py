"""Where tensors are, and how to work on a device that is not the default one."""

import contextlib
from contextlib import AbstractContextManager

import paddle
from paddle.base import framework
from paddle.base.core import Place


def default_place() -> Place:
    return framework._current_expected_place_()


def place_of(tensor: paddle.Tensor) -> Place:
    """While a static graph is traced, tensors have no place and the default device counts."""
    return tensor.place if isinstance(tensor, paddle.Tensor) else default_place()


def named(place: Place) -> Place:
    """The kind of place that Paddle's functions take. Some refuse a tensor's own kind, and others forget it."""
    return paddle.device._convert_to_place(str(place)[len("Place(") : -1])


def synchronize(place: Place) -> None:
    """Wait for the device."""
    if not isinstance(place := named(place), paddle.CPUPlace):
        paddle.device.synchronize(place)


def as_default(place: Place) -> AbstractContextManager[None]:
    """Makes `place` the default device for a while.

    Paddle runs an eager op on the default GPU wherever its inputs are, and ignores the number in `device=`.
    """
    name = str(place)
    if name == str(default_place()):
        return contextlib.nullcontext()
    if "pinned" in name:
        raise ValueError(f'Tensors must be on a device, not in pinned memory ({name}): use .cpu() or .to("gpu").')
    return framework._dygraph_place_guard(named(place))


def eagerly() -> AbstractContextManager[None]:
    """Runs ops at once, even while a static graph is traced."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


def moved(tensor: paddle.Tensor, place: Place) -> paddle.Tensor:
    """`tensor` on `place`, copied only if it is elsewhere."""
    # Paddle empties the tensor that it moves off a nearly full GPU. After a copy that does not block, it frees the
    # source on a thread that can deadlock with Python's.
    return tensor.detach().to(place, blocking=True)
