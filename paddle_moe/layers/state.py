"""The tensors of a state dict, on their way into a layer."""

from collections.abc import Callable
from typing import Any

import paddle

from paddle_moe import places
from paddle_moe.checks import FLOAT_TYPES, INDEX_TYPES, check_tensor
from paddle_moe.formats import CODE_TYPES, TensorSpec

State = dict[str, paddle.Tensor]


def as_stored(name: str, value: paddle.Tensor, spec: TensorSpec, beside: paddle.Tensor | None = None) -> paddle.Tensor:
    """`value`, checked, contiguous and in the dtype that the layer keeps. It is copied only if it has to be."""
    is_codes = spec.dtype in CODE_TYPES
    accepted = CODE_TYPES if is_codes else INDEX_TYPES if spec.dtype in INDEX_TYPES else FLOAT_TYPES
    check_tensor(name, value, accepted, spec.shape, beside)
    value = value.detach().contiguous()
    if value.dtype != spec.dtype:
        value = value.view(spec.dtype) if is_codes else value.astype(spec.dtype)
    return value.clone() if value.data_ptr() % 16 else value


def as_borrowed(name: str, value: paddle.Tensor, spec: TensorSpec, beside: paddle.Tensor) -> paddle.Tensor:
    """A handle that follows `value` even when its memory is swapped. A copy or a view would go stale."""
    check_tensor(name, value, CODE_TYPES if spec.dtype in CODE_TYPES else (spec.dtype,), spec.shape, beside)
    if not value.is_contiguous() or value.data_ptr() % 16:
        raise ValueError(f"{name} is used in place, so it must be contiguous and aligned to 16 bytes")
    return value.detach()


def overwrite(target: paddle.Tensor, values: paddle.Tensor) -> None:
    """In place, so that captured graphs see the new values."""
    if target.data_ptr() in (None, values.data_ptr()):
        return
    if values.dtype != target.dtype:
        values = values.view(target.dtype) if target.dtype in CODE_TYPES else values.astype(target.dtype)
    target.copy_(places.moved(values.reshape(target.shape), target.place), True)


class ParentLoad:
    """Stands in for a layer's tensors while a parent's `set_state_dict` runs.

    The parent reads each slot's shape to compare it, and then calls `set_value` on those that match. On a mismatch it
    would only warn, so the slots raise instead.
    """

    def __init__(self, specs: dict[str, TensorSpec], load: Callable[[dict[str, Any]], None], prefix: str) -> None:
        self.load, self.prefix = load, prefix
        self.slots = {name: _Slot(self, name, spec) for name, spec in specs.items()}
        self.values: dict[str, Any] = {}

    def receive(self, name: str, value: Any) -> None:
        self.values[name] = value
        if len(self.values) == sum(slot.offered for slot in self.slots.values()):
            self.load(self.values)


class _Slot:
    def __init__(self, load: ParentLoad, name: str, spec: TensorSpec) -> None:
        self._load, self._key, self._shape = load, name, spec.shape
        self.name, self.dtype, self.offered = load.prefix + name, spec.dtype, False

    @property
    def shape(self) -> list[int]:
        if self.offered:  # Paddle asks again only to word its warning, and swallows a ValueError.
            raise RuntimeError(
                f"{self.name} must have shape {self._shape}: the state dict is for another format or config."
            )
        self.offered = True
        return self._shape

    def set_value(self, value: Any) -> None:
        self._load.receive(self._key, value)
