"""The Mixture-of-Experts layer."""

import functools
import math
import operator
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_moe import checkpoints, places
from paddle_moe.backends import BACKENDS
from paddle_moe.checks import FLOAT_TYPES, INDEX_TYPES, MAX_PAIRS, MAX_TOP_K, check_choice, check_int, check_tensor
from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import untraced, without_backward
from paddle_moe.formats import FORMATS, Experts, TensorSpec
from paddle_moe.layers.quantized import QuantizedLayer, State, as_borrowed, as_stored, check_call_device
from paddle_moe.layers.watch import Watch
from paddle_moe.parallel import deepep, modes
from paddle_moe.parallel.collectives import agreed
from paddle_moe.parallel.local import LocalExperts
from paddle_moe.parallel.shard import Shard
from paddle_moe.reference.fp8 import BLOCK
from paddle_moe.router import Router, join_terms, split_terms

_ROUTER, _BIAS, _SHARED = "gate.weight", "gate.e_score_correction_bias", "shared_experts."
_ACTIVATION_SCALES, _BOUNDS = "activation_scales", "shard_bounds"


class FusedMoE(QuantizedLayer):
    """A router, its experts and an optional shared expert, for inference.

    `FusedMoE(config)` holds zeros on the default device until `set_state_dict` fills it. The other constructors put
    the layer where its weights are.

    With `parallel`, each rank of `group` (by default, every process) holds only its part, and all of them make the
    layer and call it together. Under "expert" a rank has some of the experts and its own tokens. Under "tensor" it has
    a slice of every expert, and all ranks have the same tokens.

    Attributes:
        config: The layer's `MoEConfig`.
        weight_format: The name of the arithmetic, which is the same on every backend.
        backend: What runs it on its present device: "sm90", "sm100", "portable", "cpu" or "reference".
        shard: The part that this process holds.
    """

    @agreed
    def __init__(
        self,
        config: MoEConfig,
        weight_format: str = "fp8",
        backend: str = "auto",
        *,
        group: Group | None = None,
        parallel: str | None = None,
        _state: State | None = None,
        _shard: Shard | None = None,
    ) -> None:
        _check_config(config, weight_format)
        super().__init__(backend)
        self.config, self.weight_format = config, weight_format
        self.shard = _shard or Shard.of(config, group, parallel)
        self._has_router = _state is None or _ROUTER in _state
        self._slots = config.top_k + -(-config.shared_intermediate_size // config.intermediate_size)
        self._fill(_state)

    @classmethod
    @agreed
    def from_weights(
        cls,
        config: MoEConfig,
        router: paddle.Tensor | None,
        gate_up: paddle.Tensor,
        down: paddle.Tensor,
        selection_bias: paddle.Tensor | None = None,
        shared_gate_up: paddle.Tensor | None = None,
        shared_down: paddle.Tensor | None = None,
        activation_scales: paddle.Tensor | None = None,
        weight_format: str = "fp8",
        backend: str = "auto",
        *,
        group: Group | None = None,
        parallel: str | None = None,
    ) -> "FusedMoE":
        """Quantise float weights. Matrices are [out, in], and gate rows come before up rows.

        Args:
            router: [experts, hidden], or None for a layer that only runs `experts`.
            gate_up: [experts, 2 * intermediate, hidden].
            down: [experts, hidden, intermediate].
            selection_bias: [experts] or [1, experts], added to the scores for the choice only.
            shared_gate_up: [2 * shared_intermediate, hidden].
            shared_down: [hidden, shared_intermediate].
            activation_scales: For "nvfp4_w4a4" only: amax / 2688 of the tokens and of the SwiGLU's output, as [2] or
                as [experts, 2], of which the largest are kept.
        """
        _check_config(config, weight_format)
        hidden, width, shared_width = config.hidden_size, config.intermediate_size, config.shared_intermediate_size
        check_tensor("gate_up", gate_up, FLOAT_TYPES, [config.num_experts, 2 * width, hidden])
        check_tensor("down", down, FLOAT_TYPES, [config.num_experts, hidden, width], gate_up)
        kind, shard = FORMATS[weight_format], Shard.of(config, group, parallel)
        if _wants_shared(
            config, shared_gate_up is not None or shared_down is not None, "shared_gate_up and shared_down"
        ):
            check_tensor("shared_gate_up", shared_gate_up, FLOAT_TYPES, [2 * shared_width, hidden], gate_up)
            check_tensor("shared_down", shared_down, FLOAT_TYPES, [hidden, shared_width], gate_up)
        with places.as_default(gate_up.place):
            state = _router_state(config, router, selection_bias, gate_up)
            state |= _activation_state(weight_format, activation_scales, gate_up)
            if shard.shared_width:
                shared = shard.quantize_shared(kind, shared_gate_up, shared_down)
                state.update((_SHARED + name, tensor[0]) for name, tensor in zip(kind.names, shared, strict=True))
            if shard.has_routed:
                state.update(zip(kind.names, shard.quantize(kind, gate_up, down), strict=True))
        return cls(config, weight_format, backend, _state=state, _shard=shard)

    @classmethod
    def from_quantized(
        cls,
        config: MoEConfig,
        gate_up: paddle.Tensor,
        gate_up_scale: paddle.Tensor,
        down: paddle.Tensor,
        down_scale: paddle.Tensor,
        router: paddle.Tensor | None = None,
        selection_bias: paddle.Tensor | None = None,
        shared: Sequence[paddle.Tensor] | None = None,
        backend: str = "auto",
    ) -> "FusedMoE":
        """Use an engine's block-FP8 tensors where they are, without a copy.

        Args:
            gate_up: FP8 (or its bytes) [experts, 2 * intermediate, hidden], gate rows first.
            gate_up_scale: [experts, 2 * intermediate / 128, blocks of hidden]; a weight is its code times its scale.
            down: [experts, hidden, intermediate].
            down_scale: [experts, blocks of hidden, intermediate / 128].
            router: Float [experts, hidden]. Without it the layer only runs `experts`.
            selection_bias: [experts] or [1, experts].
            shared: The same four tensors for the shared expert, without the first axis.
        """
        _check_config(config, "fp8")
        # Otherwise an engine's scale block would straddle gate and up.
        check_int("intermediate_size", config.intermediate_size, BLOCK, multiple_of=BLOCK)
        check_int("shared_intermediate_size", config.shared_intermediate_size, 0, multiple_of=BLOCK)
        given = {"gate_up": gate_up, "gate_up_scale": gate_up_scale, "down": down, "down_scale": down_scale}
        if _wants_shared(config, shared is not None, "shared"):
            check_int("len(shared)", len(shared or ()), 4, 4)
            given.update((f"shared[{index}]", tensor) for index, tensor in enumerate(shared or ()))
        specs = _expert_specs(Shard.of(config), "fp8").items()
        state = {
            name: as_borrowed(argument, tensor, spec, gate_up)
            for (name, spec), (argument, tensor) in zip(specs, given.items(), strict=True)
        }
        with places.as_default(gate_up.place):
            layer = cls(config, "fp8", backend, _state=state | _router_state(config, router, selection_bias, gate_up))
        for name, tensor in zip([*state, _ROUTER, _BIAS], [*given.values(), router, selection_bias], strict=True):
            if tensor is not None:
                layer._watches.append(Watch(name, tensor, None))
        return layer

    @classmethod
    @agreed
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        layer: int,
        weight_format: str | None = None,
        backend: str = "auto",
        *,
        group: Group | None = None,
        parallel: str | None = None,
    ) -> "FusedMoE":
        """Load one MoE layer of a checkpoint onto the default device, reading only that layer's tensors.

        Args:
            source: A folder, or a model id on the Hugging Face hub.
            layer: The index of the decoder layer.
            weight_format: By default the checkpoint's own, so that nothing loses precision unasked.
        """
        if weight_format is not None:
            check_choice("weight_format", weight_format, FORMATS)
        stored = checkpoints.open_layer(source, layer)
        shard = Shard.of(stored.config, group, parallel)
        return cls._from_stored(stored, weight_format or stored.weight_format, backend, shard)

    @classmethod
    def _from_stored(
        cls, stored: checkpoints.StoredLayer, weight_format: str, backend: str, shard: Shard | None = None
    ) -> "FusedMoE":
        kind, router, shard = FORMATS[weight_format], stored.router(), shard or Shard.of(stored.config)
        with places.as_default(router.place):
            state = _router_state(stored.config, router, stored.selection_bias(), router)
            state |= _activation_state(weight_format, stored.activation_scales() if kind.calibrated else None, router)
            if shard.has_routed:
                state.update(zip(kind.names, shard.read(stored, kind), strict=True))
            if shard.shared_width:
                shared = shard.read_shared(stored, kind)
                state.update((_SHARED + name, tensor[0]) for name, tensor in zip(kind.names, shared, strict=True))
        return cls(stored.config, weight_format, backend, _state=state, _shard=shard)

    def forward(self, x: paddle.Tensor, capacity: int | None = None) -> paddle.Tensor:
        """The layer's output for `x` [..., hidden] in bf16, fp16 or float32, with the same shape and dtype.

        Under expert parallelism, `capacity` bounds every rank's tokens, so that the host need not wait for counts.
        All ranks pass the same value.
        """
        return _forward(self, x, capacity)

    def route(self, x: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The chosen experts (int64) and their weights (float32), each [..., top_k] and best first.

        The weights include `routed_scaling_factor`.
        """
        ids, weights = _route(self, x)
        return ids, weights

    def experts(
        self, x: paddle.Tensor, topk_ids: paddle.Tensor, topk_weights: paddle.Tensor, capacity: int | None = None
    ) -> paddle.Tensor:
        """The weighted sum of the given routed experts, without the shared one.

        `topk_ids` (int32 or int64) and `topk_weights` (float32) are [..., choices] or [tokens, choices]. An id of -1,
        or any other that names no expert, adds nothing.
        """
        return _experts(self, x, topk_ids, topk_weights, capacity)

    def deepep_normal(
        self, recv_x: deepep.Quantized | paddle.Tensor, recv_topk_idx: paddle.Tensor, recv_topk_weights: paddle.Tensor
    ) -> paddle.Tensor:
        """This rank's weighted sums for what DeepEP's `dispatch` returned, as bf16 [rows, hidden] for its `combine`.

        `recv_x` is FP8 [rows, hidden] with its float32 or packed ue8m0 scales, or bf16 alone. Ids are local, or -1.
        """
        return _deepep(deepep.normal, self, recv_x, recv_topk_idx, recv_topk_weights)

    def deepep_low_latency(
        self, recv_x: deepep.Quantized, recv_count: paddle.Tensor, expected_rows: int = 128
    ) -> paddle.Tensor:
        """This rank's experts on what DeepEP's `low_latency_dispatch` returned, as bf16 for its `low_latency_combine`.

        `recv_x` is FP8 [experts, capacity, hidden] with its scales. Rows from `recv_count[expert]` on are not read,
        and are undefined in the result. `expected_rows`, the usual count, is a hint and never a bound.
        """
        return _deepep(deepep.low_latency, self, recv_x, recv_count, expected_rows)

    def extra_repr(self) -> str:
        return f"{self.config}, weight_format={self.weight_format!r}, backend={self.backend!r}"

    def _state_specs(self) -> dict[str, TensorSpec]:
        specs = _router_specs(self.config) if self._has_router else {}
        specs |= _expert_specs(self.shard, self.weight_format)
        if FORMATS[self.weight_format].calibrated:
            specs[_ACTIVATION_SCALES] = TensorSpec([2], paddle.float32)
        if self.shard.parallel:
            specs[_BOUNDS] = TensorSpec([len(self.shard.bounds)], paddle.float32)
        return specs

    def _load(self, state: Mapping[str, Any]) -> None:
        if self.shard.parallel:
            self.shard.check_bounds(state.get(_BOUNDS))
        super()._load(state)

    def _check_values(self, state: State) -> None:
        # An infinite bias bars an expert, or forces it.
        super()._check_values(state | ({_BIAS: state[_BIAS].clip(-1, 1)} if self._has_router else {}))
        FORMATS[self.weight_format].check_values(state)

    def _pack(self, state: State) -> State:
        weight_format, backend, shard = FORMATS[self.weight_format], BACKENDS[self.backend], self.shard
        names, buffer_names = weight_format.names, backend.buffer_names(weight_format)
        buffers: State = {}
        if shard.has_routed:
            routed = backend.pack(shard.routed_config, weight_format, tuple(state[name] for name in names))
            buffers.update(zip(buffer_names, routed, strict=True))
        if shard.shared_width:
            shared = backend.pack(
                shard.shared_config, weight_format, tuple(state[_SHARED + name].unsqueeze(0) for name in names)
            )
            buffers.update((f"shared_{name}", tensor) for name, tensor in zip(buffer_names, shared, strict=True))
        if self._has_router:
            router = Router(*split_terms(state[_ROUTER]), state[_BIAS])
            buffers.update((f"router_{name}", tensor) for name, tensor in router._asdict().items())
        if _ACTIVATION_SCALES in state:
            buffers[_ACTIVATION_SCALES] = state[_ACTIVATION_SCALES]
        if self.shard.parallel:
            buffers[_BOUNDS] = paddle.to_tensor(self.shard.bounds, "float32")
        self._buffer_names = buffer_names
        return buffers

    def _unpack(self) -> State:
        config, weight_format, buffers = self.config, FORMATS[self.weight_format], self._buffers

        def plain(prefix: str, width: range) -> State:
            packed = tuple(buffers[prefix + name] for name in self._buffer_names)
            experts = BACKENDS[self.backend].unpack(config, weight_format, packed, len(width))
            return dict(zip(weight_format.names, experts, strict=True))

        state = (
            {_ROUTER: join_terms(buffers["router_terms"]), _BIAS: buffers["router_bias"]} if self._has_router else {}
        )
        if self.shard.has_routed:
            state.update(plain("", self.shard.width))
        if self.shard.shared_width:
            state.update(
                (_SHARED + name, tensor[0]) for name, tensor in plain("shared_", self.shard.shared_width).items()
            )
        state.update((name, buffers[name]) for name in (_ACTIVATION_SCALES, _BOUNDS) if name in buffers)
        return state

    def _tensors(self, x: paddle.Tensor, prefix: str, names: tuple[str, ...]) -> Experts:
        # Attribute access is slow, but only it turns a buffer into a value of a static graph.
        if isinstance(x, paddle.Tensor):
            return _picker(prefix, names)(self._buffers)
        return tuple([getattr(self, prefix + name) for name in names])

    def _router(self, x: paddle.Tensor) -> Router:
        if not self._has_router:
            raise ValueError("This layer was made without a router, so it can only run `experts`.")
        return Router._make(self._tensors(x, "router_", Router._fields))

    def _activation_scales(self, x: paddle.Tensor) -> paddle.Tensor | None:
        scales = self._buffers.get(_ACTIVATION_SCALES)
        return scales if scales is None or isinstance(x, paddle.Tensor) else getattr(self, _ACTIVATION_SCALES)

    def _local(self, x: paddle.Tensor) -> LocalExperts:
        shard, kind = self.shard, FORMATS[self.weight_format]
        routed = self._tensors(x, "", self._buffer_names) if shard.has_routed else None
        shared = self._tensors(x, "shared_", self._buffer_names) if shard.shared_width else None
        return LocalExperts(shard, self.backend, kind, routed, shared, self._activation_scales(x))

    def _settings(self) -> dict[str, Any]:
        anchor = self._anchor()
        return modes.settings(self._local(anchor), self._router(anchor) if self._has_router else None)

    def _count_tokens(self, x: paddle.Tensor, slots: int) -> int:
        """Check `x`; the count is negative if a static graph leaves it open."""
        if self._watches:
            self._load_writes()
        if not isinstance(x, paddle.Tensor) and isinstance(x, paddle.pir.Value):
            check_call_device(self)
        shape = check_tensor("x", x, FLOAT_TYPES, beside=self._anchor())
        if not shape or shape[-1] != self.config.hidden_size:
            raise ValueError(f"x must have shape [..., {self.config.hidden_size}], not {list(shape)}")
        tokens = -1 if -1 in shape else math.prod(shape) // shape[-1]
        if tokens * slots > MAX_PAIRS:
            raise ValueError(f"x has {tokens} tokens, but one call takes at most {MAX_PAIRS // slots}")
        return tokens


@untraced
def _forward(layer: FusedMoE, x: paddle.Tensor, capacity: int | None) -> paddle.Tensor:
    layer._count_tokens(x, layer._slots)
    if layer.shard.parallel or capacity is not None:
        return without_backward(modes.forward, x, layer._local(x), layer._router(x), capacity)
    config, weight_format = layer.config, FORMATS[layer.weight_format]
    routed = layer._tensors(x, "", layer._buffer_names)
    shared = layer._tensors(x, "shared_", layer._buffer_names) if config.shared_intermediate_size else None
    return without_backward(
        BACKENDS[layer.backend].forward,
        x,
        config,
        weight_format,
        layer._router(x),
        routed,
        shared,
        layer._activation_scales(x),
    )


@untraced
def _route(layer: FusedMoE, x: paddle.Tensor) -> list[paddle.Tensor]:
    layer._count_tokens(x, layer.config.top_k)
    return without_backward(BACKENDS[layer.backend].route, x, layer.config, layer._router(x))


@untraced
def _experts(
    layer: FusedMoE, x: paddle.Tensor, topk_ids: paddle.Tensor, topk_weights: paddle.Tensor, capacity: int | None
) -> paddle.Tensor:
    shape = check_tensor("topk_ids", topk_ids, INDEX_TYPES, beside=layer._anchor())
    choices = shape[-1] if shape else 0
    check_int("the last axis of topk_ids", choices, 1, MAX_TOP_K)
    tokens = layer._count_tokens(x, choices)
    check_tensor("topk_ids", topk_ids, INDEX_TYPES, [tokens, choices] if len(shape) == 2 else [*x.shape[:-1], choices])
    check_tensor("topk_weights", topk_weights, (paddle.float32,), shape, x)
    if layer.shard.parallel or capacity is not None:
        return without_backward(modes.experts, x, topk_ids, topk_weights, layer._local(x), capacity)
    weight_format = FORMATS[layer.weight_format]
    routed = layer._tensors(x, "", layer._buffer_names)
    return without_backward(
        BACKENDS[layer.backend].experts,
        x,
        topk_ids,
        topk_weights,
        layer.config,
        weight_format,
        routed,
        layer._activation_scales(x),
    )


@untraced
def _deepep(method: Callable[..., paddle.Tensor], layer: FusedMoE, *received: Any) -> paddle.Tensor:
    layer._load_writes()
    return method(layer._local(layer._anchor()), *received)


@functools.cache
def _picker(prefix: str, names: tuple[str, ...]) -> Callable[[State], Experts]:
    return operator.itemgetter(*(prefix + name for name in names))


def _check_config(config: MoEConfig, weight_format: str) -> None:
    if not isinstance(config, MoEConfig):
        raise TypeError(f"config must be a MoEConfig, not {type(config).__name__}")
    check_choice("weight_format", weight_format, FORMATS)


def _wants_shared(config: MoEConfig, given: bool, arguments: str) -> bool:
    if given != bool(config.shared_intermediate_size):
        wanted = "None" if given else "given"
        raise ValueError(
            f"{arguments} must be {wanted}, as shared_intermediate_size is {config.shared_intermediate_size}"
        )
    return given


def _router_specs(config: MoEConfig) -> dict[str, TensorSpec]:
    return {
        _ROUTER: TensorSpec([config.num_experts, config.hidden_size], paddle.float32),
        _BIAS: TensorSpec([config.num_experts], paddle.float32),
    }


def _expert_specs(shard: Shard, format_name: str) -> dict[str, TensorSpec]:
    weight_format, hidden = FORMATS[format_name], shard.config.hidden_size
    routed = weight_format.specs(len(shard.experts), hidden, len(shard.width))
    specs = dict(zip(weight_format.names, routed, strict=True)) if shard.has_routed else {}
    if shard.shared_width:
        shared = weight_format.specs(1, hidden, len(shard.shared_width))
        for name, spec in zip(weight_format.names, shared, strict=True):
            specs[_SHARED + name] = TensorSpec(spec.shape[1:], spec.dtype)
    return specs


def _activation_state(format_name: str, scales: paddle.Tensor | None, beside: paddle.Tensor) -> State:
    if FORMATS[format_name].calibrated != (scales is not None):
        raise ValueError(f"activation_scales must be {'given' if scales is None else 'None'} for {format_name!r}")
    if scales is None:
        return {}
    shape = check_tensor("activation_scales", scales, FLOAT_TYPES, beside=beside)
    check_tensor("activation_scales", scales, FLOAT_TYPES, ["experts", 2] if len(shape) == 2 else [2])
    scales = scales.detach().astype("float32").reshape([-1, 2])
    if not scales.size or not all(0 < value < math.inf for value in scales.flatten().tolist()):
        raise ValueError(f"activation_scales must be positive and finite, not {scales.tolist()}")
    return {_ACTIVATION_SCALES: scales.max(axis=0)}


def _router_state(
    config: MoEConfig, router: paddle.Tensor | None, bias: paddle.Tensor | None, beside: paddle.Tensor
) -> State:
    if router is None:
        if bias is not None:
            raise ValueError("selection_bias must be None when there is no router")
        return {}
    specs = _router_specs(config)
    weight = as_stored("router", router, specs[_ROUTER], beside)
    if bias is None:
        return {_ROUTER: weight, _BIAS: paddle.zeros_like(weight[:, 0])}
    if isinstance(bias, paddle.Tensor) and bias.shape == [1, config.num_experts]:
        bias = bias[0]
    return {_ROUTER: weight, _BIAS: as_stored("selection_bias", bias, specs[_BIAS], beside).clone()}
