"""Notices writes to tensors that stand for a layer's weights: those of a state dict, or an engine's own."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import paddle


class Watch:
    """Follows the memory of `tensor`, and calls `on_drop` with itself when the last reference to `tensor` goes.

    Without `on_drop` it keeps `tensor` alive.

    Attributes:
        name: The tensor's key in a state dict.
        tensor: Another handle, which outlives the given one and shares its memory even after a swap.
    """

    def __init__(self, name: str, tensor: paddle.Tensor, on_drop: Callable[["Watch"], None] | None) -> None:
        self.name, self.tensor = name, tensor.detach()
        self.reset()
        own = weakref.ref(self)  # A cycle would keep the memory until the next collection.
        self._given = weakref.ref(tensor, lambda _: (watch := own()) and on_drop(watch)) if on_drop else lambda: tensor

    def reset(self) -> None:
        self._address, self._version = self.tensor.data_ptr(), self.tensor._inplace_version()

    def is_dropped(self) -> bool:
        return self._given() is None

    def is_swapped(self) -> bool:
        """Whether the tensor now points at other memory. Memory that has only been freed does not count."""
        return self.tensor.data_ptr() not in (self._address, None)

    def is_changed(self) -> bool:
        address = self.tensor.data_ptr()
        return address is not None and (address != self._address or self.tensor._inplace_version() != self._version)


def counting_writes(tensor: paddle.Tensor) -> paddle.Tensor:
    """A handle on `tensor` whose `copy_` and `set_value` raise its version, as Paddle's other in-place ops do."""
    handle = tensor.detach()
    handle.copy_, handle.set_value = (functools.partial(_write, tensor, name) for name in ("copy_", "set_value"))
    return handle


def _write(tensor: paddle.Tensor, method: str, *args: Any, **options: Any) -> Any:
    tensor._bump_inplace_version()
    return getattr(tensor, method)(*args, **options)
