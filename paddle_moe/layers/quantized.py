"""What every layer with quantised weights needs in order to live inside a Paddle model."""

import contextlib
import math
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import paddle
from paddle.distributed.communication.group import Group
from paddle.pir import Value

from paddle_moe import places
from paddle_moe.backends import backend_for
from paddle_moe.backends.finite import check_finite
from paddle_moe.checks import FLOAT_TYPES, check_choice, check_tensor
from paddle_moe.dispatch import CUDA_BACKENDS, Backend
from paddle_moe.formats import FORMATS, TensorSpec, WeightFormat, format_named
from paddle_moe.layers import rank_state
from paddle_moe.layers.state import ParentLoad, State, as_stored, overwrite
from paddle_moe.layers.watch import Watch, counting_writes


class QuantizedLayer(paddle.nn.Layer):
    """Keeps its tensors in buffers that casts leave alone, and loads a state dict whole or not at all.

    A subclass describes its state dict in `_state_specs`, goes between that and its buffers in `_pack` and `_unpack`,
    and calls `_fill`. Its calls run on `_operands`, which is what its `_bind` makes of the buffers.
    """

    def __init__(self, weight_format: str, backend: str, batch_invariant: bool = False) -> None:
        super().__init__()
        check_choice("batch_invariant", batch_invariant, (False, True))
        self._batch_invariant = bool(batch_invariant)
        self.weight_format, self.backend, self._requested_backend = format_named(weight_format).name, "", backend
        self._watches: list[Watch] = []
        self._split_over: Group | None = None  # set if the layer is one rank's part of a parallel layer

    @property
    def batch_invariant(self) -> bool:
        """Whether a token gets the same bits alone and in any batch."""
        return self._batch_invariant

    def _make_batch_invariant(self) -> None:
        _check_is_invariant(Backend(self.backend))
        self._batch_invariant = True
        self._bound = self._bind(self._buffers)

    def _state_specs(self) -> dict[str, TensorSpec]:
        raise NotImplementedError

    def _pack(self, state: State, backend: Backend) -> State:
        raise NotImplementedError

    def _unpack(self) -> State:
        raise NotImplementedError

    def _bind(self, buffers: State) -> Any:
        raise NotImplementedError

    def _check_values(self, state: State) -> None:
        """Refuse a state dict that has the right names, shapes and dtypes, but cannot be this layer's."""
        for name, tensor in state.items():
            if tensor.dtype in FLOAT_TYPES:
                check_finite(name, tensor)
            self._format_of(name).check_values(name, tensor)

    def _format_of(self, name: str) -> WeightFormat:
        """The weight format of one tensor of the state dict."""
        return FORMATS[self.weight_format]

    def _fill(self, state: State | None) -> None:
        """Create the buffers from `state` on its device, or as zeros on the default device."""
        with places.as_default(next((tensor.place for tensor in (state or {}).values()), places.default_place())):
            backend = self._choose_backend()
            if state is None:
                state = {name: paddle.zeros(*spec) for name, spec in self._state_specs().items()}
            else:
                self._check_values(state)
            self._adopt(state, backend)

    def _choose_backend(self) -> Backend:
        backend = backend_for(self._requested_backend, paddle.empty([1], "uint8"), self.weight_format)
        if self.batch_invariant:
            _check_is_invariant(backend)
        return backend

    def _adopt(self, state: State, backend: Backend) -> None:
        """Make the buffers from a checked state dict on the default device, sharing its memory if they can."""
        buffers, probe = self._pack(state, backend), paddle.empty([1], "uint8")
        for name, tensor in buffers.items():  # A kernel would treat any pointer as belonging to its own device.
            check_tensor(name, tensor, (tensor.dtype,), beside=probe)
        self.backend = backend.value
        self._buffers.clear()
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)
        self._bound = self._bind(self._buffers)
        places.synchronize(probe.place)  # Kernels read their weights without waiting for earlier kernels.

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__dict__.get("_buffers", ()):
            raise AttributeError(
                f"{name} cannot be assigned, because the backend has its own layout: use set_state_dict."
            )
        super().__setattr__(name, value)

    def _anchor(self) -> paddle.Tensor:
        """A tensor on the layer's device."""
        return next(iter(self._buffers.values()))

    def _operands(self, x: Any = None) -> Any:
        """The weights in the form that a call on `x` takes."""
        if self._watches:
            self._load_writes()
        if not isinstance(x, Value):
            return self._bound
        if self.batch_invariant and self.backend not in CUDA_BACKENDS:
            raise ValueError("On a CPU, batch_invariant needs eager calls: use to_static(full_graph=False).")
        place, default = self._anchor().place, places.default_place()
        if self.backend in CUDA_BACKENDS and str(place) != str(default):
            raise ValueError(f"A static graph runs on {default}, but the layer is on {place}: use paddle.set_device.")
        return self._bind({name: getattr(self, name) for name in self._buffers})  # as values of the graph

    def _count_rows(self, x: paddle.Tensor, width: int, most: int) -> int:
        """Check `x`; the count is negative if a static graph leaves it open."""
        shape = check_tensor("x", x, FLOAT_TYPES, None, self._anchor())
        if not shape or shape[-1] != width:
            raise ValueError(f"x must have shape [..., {width}], not {list(shape)}")
        if (count := -1 if -1 in shape else math.prod(shape) // width) > most:
            raise ValueError(f"x has {count} tokens, but one call takes at most {most}")
        return count

    def _plain_state(self) -> State:
        specs = self._state_specs()
        with places.eagerly(), places.as_default(self._anchor().place):
            return {name: as_stored(name, tensor, specs[name]) for name, tensor in self._unpack().items()}

    def _load(self, state: Mapping[str, Any]) -> None:
        specs, place = self._state_specs(), self._anchor().place
        if missing := [name for name in specs if name not in state]:
            raise ValueError(f"The state dict lacks {', '.join(missing)}: it is for another format or config.")
        if unexpected := [name for name in state if name not in specs]:
            raise ValueError(
                f"This layer has no {', '.join(unexpected)}: the state dict is for another format or config."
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
            for name, tensor in self._pack(checked, Backend(self.backend)).items():
                if tensor.data_ptr() in swapped - {self._buffers[name].data_ptr()}:
                    tensor._share_buffer_to(self._buffers[name])
                else:
                    overwrite(self._buffers[name], tensor)
            self._watches = [watch for watch in self._watches if not watch.is_dropped()]
            for watch in self._watches[:]:
                overwrite(watch.tensor, checked[watch.name])
                watch.reset()
            places.synchronize(place)

    def _on_drop(self, watch: Watch) -> None:
        if watch.is_changed():
            with contextlib.suppress(Exception):  # The write stays pending, so the next call raises.
                self._load_writes()
        else:
            self._watches = [other for other in self._watches if other is not watch]

    def _load_writes(self) -> None:
        """Load what has been written into state-dict or engine tensors, since the buffers may be copies of those."""
        if written := {watch.name: watch.tensor for watch in self._watches if watch.is_changed()}:
            state = self._plain_state()
            with places.eagerly():
                self._load(state | {name: tensor.reshape(state[name].shape) for name, tensor in written.items()})

    def __getstate__(self) -> dict[str, Any]:
        self._load_writes()
        return self.__dict__ | {"_watches": [], "_bound": self._bind(self._buffers)}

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
        entries = (
            self._lend() if use_hook else ParentLoad(self._state_specs(), self._load, structured_name_prefix).slots
        )
        for tensor in entries.values() if use_hook and self._split_over is not None else ():
            rank_state.refusing_distributed_checkpoints(tensor)
        destination.update((structured_name_prefix + name, entry) for name, entry in entries.items())
        for hook in self._state_dict_hooks.values() if use_hook else ():
            destination = hook(destination) or destination
        return destination

    def sharded_state_dict(self, structured_name_prefix: str = "") -> dict[str, Any]:
        """What `paddle.distributed.save_state_dict` and `load_state_dict` take."""
        if self._split_over is None:
            return super().sharded_state_dict(structured_name_prefix)
        self._load_writes()
        return rank_state.by_rank(self._lend(), self._split_over, structured_name_prefix)

    def _lend(self) -> State:
        state, on_drop = self._plain_state(), weakref.WeakMethod(self._on_drop)
        with places.eagerly():
            state = {name: counting_writes(tensor) for name, tensor in state.items()}
            for name, tensor in state.items():
                self._watches.append(Watch(name, tensor, lambda watch: (method := on_drop()) and method(watch)))
        return state

    def _apply(self, func: Callable[..., Any], device: Any, dtype: Any, blocking: Any, *args: Any) -> None:
        """Allow moves between devices, but ignore casts, which would destroy codes, scales and the router."""
        place = paddle.device._convert_to_place(device)
        if place is not None and str(place) != str(self._anchor().place):
            self._load_writes()
            with places.as_default(place):
                backend = self._choose_backend()
                self._adopt(
                    {name: places.moved(tensor, place) for name, tensor in self._plain_state().items()}, backend
                )


def _check_is_invariant(backend: Backend) -> None:
    if backend is Backend.REFERENCE:
        raise ValueError(
            "batch_invariant needs our GPU or CPU kernels, not the reference backend. `paddle-moe info` lists them."
        )
