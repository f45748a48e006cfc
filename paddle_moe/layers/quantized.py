"""What every layer with quantised weights needs in order to live inside a Paddle model."""

import contextlib
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle

from paddle_moe import places
from paddle_moe.backends import backend_for
from paddle_moe.checks import FLOAT_TYPES, check_tensor
from paddle_moe.finite import check_finite
from paddle_moe.formats import CODE_TYPES, TensorSpec
from paddle_moe.layers.watch import Watch, counting_writes

State = dict[str, paddle.Tensor]


def as_stored(name: str, value: paddle.Tensor, spec: TensorSpec, beside: paddle.Tensor | None = None) -> paddle.Tensor:
    """`value`, checked, contiguous and in the dtype that the layer keeps. It is copied only if it has to be."""
    is_codes = spec.dtype in CODE_TYPES
    check_tensor(name, value, CODE_TYPES if is_codes else FLOAT_TYPES, spec.shape, beside)
    value = value.detach().contiguous()
    if value.dtype != spec.dtype:
        value = value.view(spec.dtype) if is_codes else value.astype(spec.dtype)
    return value.clone() if value.data_ptr() % 16 else value


def as_borrowed(name: str, value: paddle.Tensor, spec: TensorSpec, beside: paddle.Tensor) -> paddle.Tensor:
    """A handle that follows `value` even when its memory is swapped. A copy or a view would go stale."""
    check_tensor(name, value, CODE_TYPES if spec.dtype in CODE_TYPES else (spec.dtype,), spec.shape, beside)
    if not value.is_contiguous() or value.data_ptr() % 16:
        raise ValueError(f"{name} is used in place, so it must be contiguous and start on a multiple of 16 bytes")
    return value.detach()


def check_call_device(layer: "QuantizedLayer") -> None:
    """A static graph runs on the default device, whatever holds the weights."""
    place, default = layer._anchor().place, places.default_place()
    if layer.backend not in ("cpu", "reference") and str(place) != str(default):
        raise ValueError(f"A static graph runs on {default}, but the layer is on {place}: use paddle.set_device.")


class QuantizedLayer(paddle.nn.Layer):
    """Keeps its tensors in buffers that casts leave alone, and loads a state dict whole or not at all.

    A subclass describes its state dict in `_state_specs`, and converts between that and its buffers in `_pack` and
    `_unpack`. The buffers may depend on `backend`. Each call starts with `_load_writes`, since loaders write into the
    tensors of a state dict, which may be copies.
    """

    weight_format: str

    def __init__(self, backend: str) -> None:
        super().__init__()
        self._requested_backend = backend
        self.backend = ""
        self._watches: list[Watch] = []

    def _state_specs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def _check_values(self, state: State) -> None:
        """Refuse a state dict that has the right names, shapes and dtypes, but cannot be this layer's."""
        for name, tensor in state.items():
            if tensor.dtype in FLOAT_TYPES:
                check_finite(name, tensor)

    def _pack(self, state: State) -> State:
        raise NotImplementedError

    def _unpack(self) -> State:
        raise NotImplementedError

    def _fill(self, state: State | None) -> None:
        """Make the first buffers, from `state` where it is, or of zeros on the default device."""
        if state is None:
            backend_for(self._requested_backend, paddle.empty([1], "uint8"), self.weight_format)
            state = {name: paddle.zeros(*spec) for name, spec in self._state_specs().items()}
            return self._adopt(state, places.default_place())
        place = next((tensor.place for tensor in state.values()), places.default_place())
        with places.as_default(place):
            self._check_values(state)
        self._adopt(state, place)

    def _adopt(self, state: State, place: paddle.base.core.Place) -> None:
        """Choose the backend for a checked state dict on `place`, and make the buffers, sharing memory if they can."""
        with places.as_default(place):
            probe, previous = paddle.empty([1], "uint8"), self.backend
            self.backend = backend_for(self._requested_backend, probe, self.weight_format)
            try:
                buffers = self._pack(state)
                for name, tensor in buffers.items():  # A kernel would take any address for its own device's.
                    check_tensor(name, tensor, (tensor.dtype,), beside=probe)
            except BaseException:  # After a move that runs out of memory, the old buffers must still be usable.
                self.backend = previous
                raise
        self._buffers.clear()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def _anchor(self) -> paddle.Tensor:
        """A tensor on the layer's device."""
        return next(iter(self._buffers.values()))

    def _state(self) -> State:
        specs = self._state_specs()
        with places.eagerly(), places.as_default(self._anchor().place):
            return {name: as_stored(name, tensor, specs[name]) for name, tensor in self._unpack().items()}

    def _load(self, state: Mapping[str, Any]) -> None:
        specs, place = self._state_specs(), self._anchor().place
        if missing := [name for name in specs if name not in state]:
            raise ValueError(f"The state dict lacks {', '.join(missing)}: it is of another format or config.")
        if unexpected := [name for name in state if name not in specs]:
            raise ValueError(
                f"This layer has no {', '.join(unexpected)}: the state dict is of another format or config."
            )
        with places.eagerly(), places.as_default(place):
            checked = {}
            for name, spec in specs.items():
                value = state[name]
                value = paddle.to_tensor(value, place="cpu") if isinstance(value, np.ndarray) else value
                value = places.moved(value, place) if isinstance(value, paddle.Tensor) else value
                checked[name] = as_stored(name, value, spec)
            self._check_values(checked)
            swapped = {watch.tensor.data_ptr() for watch in self._watches if watch.is_swapped()}
            for name, tensor in self._pack(checked).items():
                if tensor.data_ptr() in swapped - {self._buffers[name].data_ptr()}:
                    tensor._share_buffer_to(self._buffers[name])
                else:  # in place, so that captured graphs see the new weights
                    _overwrite(self._buffers[name], tensor)
            self._watches = [watch for watch in self._watches if not watch.is_dropped()]
            for watch in self._watches[:]:
                _overwrite(watch.tensor, checked[watch.name])
                watch.reset()

    def _on_drop(self, watch: Watch) -> None:
        if watch.is_changed():
            with contextlib.suppress(Exception):  # The write stays pending, so the next call raises.
                self._load_writes()
        else:
            self._watches = [other for other in self._watches if other is not watch]

    def _load_writes(self) -> None:
        if written := {watch.name: watch.tensor for watch in self._watches if watch.is_changed()}:
            state = self._state()
            with places.eagerly():
                self._load(state | {name: tensor.reshape(state[name].shape) for name, tensor in written.items()})

    def __getstate__(self) -> dict[str, Any]:
        self._load_writes()
        return self.__dict__ | {"_watches": []}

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
        if use_hook:
            self._load_writes()
        if include_non_persistable_buffer:  # Static graphs want the buffers themselves.
            return super()._state_dict_impl(
                destination, include_sublayers, structured_name_prefix, True, use_hook, keep_vars
            )
        destination = OrderedDict() if destination is None else destination
        entries: Mapping[str, Any] = self._lend() if use_hook else _ParentLoad(self, structured_name_prefix).slots
        destination.update((structured_name_prefix + name, entry) for name, entry in entries.items())
        for hook in self._state_dict_hooks.values() if use_hook else ():
            destination = hook(destination) or destination
        return destination

    def _lend(self) -> State:
        state, on_drop = self._state(), weakref.WeakMethod(self._on_drop)
        with places.eagerly():
            state = {name: counting_writes(tensor) for name, tensor in state.items()}
            for name, tensor in state.items():
                self._watches.append(Watch(name, tensor, lambda watch: (method := on_drop()) and method(watch)))
        return state

    def _apply(self, func: Callable[..., Any], device: Any, dtype: Any, blocking: Any, *args: Any) -> None:
        """Moves between devices pass; casts of codes, scales or a router would destroy them."""
        place = paddle.device._convert_to_place(device)
        if place is not None and str(place) != str(self._anchor().place):
            self._load_writes()
            with places.as_default(place):
                backend_for(self._requested_backend, paddle.empty([1], "uint8"), self.weight_format)
                self._adopt({name: places.moved(tensor, place) for name, tensor in self._state().items()}, place)


def _overwrite(target: paddle.Tensor, values: paddle.Tensor) -> None:
    if target.data_ptr() in (None, values.data_ptr()):
        return
    if values.dtype != target.dtype:
        values = values.view(target.dtype) if target.dtype in CODE_TYPES else values.astype(target.dtype)
    target.copy_(places.moved(values.reshape(target.shape), target.place), True)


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
