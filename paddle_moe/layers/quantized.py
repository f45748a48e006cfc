"""What every layer with quantised weights needs in order to live inside a Paddle model."""

from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from paddle_moe.backends import backend_for
from paddle_moe.checks import FLOAT_TYPES, check_tensor
from paddle_moe.formats import CODE_TYPES, TensorSpec

State = dict[str, paddle.Tensor]


def as_stored(name: str, value: paddle.Tensor, spec: TensorSpec, beside: paddle.Tensor | None = None) -> paddle.Tensor:
    """`value`, checked, contiguous and in the dtype that the layer keeps. It is copied only if it has to be."""
    is_codes = spec.dtype in CODE_TYPES
    check_tensor(name, value, CODE_TYPES if is_codes else FLOAT_TYPES, spec.shape, beside)
    value = value.detach().contiguous()
    if value.dtype != spec.dtype:
        value = value.view(spec.dtype) if is_codes else value.astype(spec.dtype)
    return value.clone() if value.data_ptr() % 16 else value


class QuantizedLayer(paddle.nn.Layer):
    """Keeps its tensors in buffers that casts leave alone, and loads a state dict whole or not at all.

    A subclass describes its state dict in `_state_specs`, and converts between that and its buffers in `_pack` and
    `_unpack`. The buffers may depend on `backend`.
    """

    weight_format: str

    def __init__(self, backend: str) -> None:
        super().__init__()
        self._requested_backend = backend
        self.backend = ""

    def _state_specs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def _check_values(self, state: State) -> None:
        """Refuse a state dict that has the right names, shapes and dtypes, but cannot be this layer's."""

    def _pack(self, state: State) -> State:
        raise NotImplementedError

    def _unpack(self) -> State:
        raise NotImplementedError

    def _adopt(self, state: State) -> None:
        """Choose the backend for where a checked state dict is, and make the buffers, sharing memory if they can."""
        probe = next(iter(state.values())) if state else paddle.empty([1], "uint8")
        previous, self.backend = self.backend, backend_for(self._requested_backend, probe, self.weight_format)
        try:
            buffers = self._pack(state)
        except BaseException:  # After a move that runs out of memory, the old buffers must still be usable.
            self.backend = previous
            raise
        self._buffers.clear()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def _adopt_zeros(self) -> None:
        backend_for(self._requested_backend, paddle.empty([1], "uint8"), self.weight_format)
        self._adopt({name: paddle.zeros(*spec) for name, spec in self._state_specs().items()})

    def _anchor(self) -> paddle.Tensor:
        """A tensor on the layer's device."""
        return next(iter(self._buffers.values()))

    def _load(self, state: Mapping[str, Any]) -> None:
        specs = self._state_specs()
        if missing := [name for name in specs if name not in state]:
            raise ValueError(f"The state dict lacks {', '.join(missing)}: it is of another format or config.")
        if unexpected := [name for name in state if name not in specs]:
            raise ValueError(
                f"This layer has no {', '.join(unexpected)}: the state dict is of another format or config."
            )
        checked = {}
        for name, spec in specs.items():
            value = state[name]
            value = paddle.to_tensor(value, place="cpu") if isinstance(value, np.ndarray) else value
            checked[name] = as_stored(name, value, spec).to(self._anchor().place)
        self._check_values(checked)
        # In place, so that captured graphs see the new weights.
        for name, tensor in self._pack(checked).items():
            self._buffers[name].copy_(tensor, True)

    def set_state_dict(self, state_dict: Mapping[str, Any], use_structured_name: bool = True) -> tuple[list, list]:
        """Load every tensor of `state_dict` in place, or raise and change nothing."""
        if not use_structured_name:
            raise ValueError("use_structured_name must be True: this layer's tensors have no other names")
        self._load(state_dict)
        return [], []

    set_dict = load_dict = set_state_dict

    def _state_dict_impl(
        self,
        destination: dict[str, Any] | None = None,
        include_sublayers: bool = True,
        structured_name_prefix: str = "",
        include_non_persistable_buffer: bool = False,
        use_hook: bool = True,
        keep_vars: bool = True,
    ) -> dict[str, Any]:
        """The one method of a child that a parent's `state_dict` and `set_state_dict` reach."""
        if include_non_persistable_buffer:  # Static graphs want the buffers themselves.
            return super()._state_dict_impl(
                destination, include_sublayers, structured_name_prefix, True, use_hook, keep_vars
            )
        destination = OrderedDict() if destination is None else destination
        entries: Mapping[str, Any] = self._unpack() if use_hook else _ParentLoad(self, structured_name_prefix).slots
        destination.update((structured_name_prefix + name, entry) for name, entry in entries.items())
        for hook in self._state_dict_hooks.values() if use_hook else ():
            destination = hook(destination) or destination
        return destination

    def _apply(self, func: Callable[..., Any], device: Any, dtype: Any, blocking: Any, *args: Any) -> None:
        """Moves between devices pass; casts of codes, scales or a router would destroy them."""
        if device is None:
            return
        probe = paddle.zeros([1], "uint8").to(device)
        if probe._place_str != self._anchor()._place_str:
            backend_for(self._requested_backend, probe, self.weight_format)
            self._adopt({name: tensor.to(device) for name, tensor in self._unpack().items()})


class _ParentLoad:
    """Stands in for a layer's tensors while a parent's `set_state_dict` runs.

    The parent reads each slot's shape to compare it, and then calls `set_value` on those that match. On a mismatch it
    would only warn, so the slots raise instead.
    """

    def __init__(self, layer: QuantizedLayer, prefix: str) -> None:
        self.layer, self.prefix = layer, prefix
        self.slots = {name: _Slot(self, name, spec) for name, spec in layer._state_specs().items()}
        self.values: dict[str, Any] = {}

    def receive(self, name: str, value: Any) -> None:
        self.values[name] = value
        if len(self.values) == sum(slot.offered for slot in self.slots.values()):
            self.layer._load(self.values)


class _Slot:
    def __init__(self, load: _ParentLoad, name: str, spec: TensorSpec) -> None:
        self._load, self._key, self._shape = load, name, spec.shape
        self.name, self.dtype, self.offered = load.prefix + name, spec.dtype, False

    @property
    def shape(self) -> list[int]:
        if self.offered:  # Paddle asks again only to word its warning, and swallows a ValueError.
            raise RuntimeError(
                f"{self.name} must have shape {self._shape}: the state dict is of another format or config."
            )
        self.offered = True
        return self._shape

    def set_value(self, value: Any) -> None:
        self._load.receive(self._key, value)
