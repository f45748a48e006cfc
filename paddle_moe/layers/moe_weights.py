"""The weights of an MoE layer: its state dict, and the buffers that its backend reads."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import paddle

from paddle_moe import copies
from paddle_moe.backends import calls
from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import Backend
from paddle_moe.formats import Experts, Formats, TensorSpec, WeightFormat
from paddle_moe.layers.quantized import QuantizedLayer
from paddle_moe.layers.rank_state import BOUNDS
from paddle_moe.layers.state import State
from paddle_moe.parallel.collectives import check_sums_are_invariant
from paddle_moe.parallel.local import LocalWeights
from paddle_moe.parallel.shard import Shard
from paddle_moe.reference.moe import LoadedExperts
from paddle_moe.router import Router, check_expert_table, join_terms, split_terms

ROUTER, BIAS, SHARED = "gate.weight", "gate.e_score_correction_bias", "shared_experts."
LOGIT_BIAS, SHARED_GATE = "gate.bias", "shared_expert_gate.weight"
ACTIVATION_SCALES, EXPERT_TABLE = "activation_scales", "gate.tid2eid"


def router_specs(config: MoEConfig) -> dict[str, TensorSpec]:
    shapes = {ROUTER: [config.num_experts, config.hidden_size]}
    shapes |= {} if config.hash_vocab_size else {BIAS: [config.num_experts]}
    shapes |= {LOGIT_BIAS: [config.num_experts]} if config.router_bias else {}
    shapes |= {SHARED_GATE: [1, config.hidden_size]} if config.shared_gate else {}
    specs = {name: TensorSpec(shape, paddle.float32) for name, shape in shapes.items()}
    if config.hash_vocab_size:
        specs[EXPERT_TABLE] = TensorSpec([config.hash_vocab_size, config.top_k], paddle.int64)
    return specs


def expert_specs(shard: Shard, formats: Formats) -> dict[str, TensorSpec]:
    routed, shared = shard.specs(formats)
    specs = routed.named() if routed else {}
    return specs | (shared.map(lambda spec: spec._replace(shape=spec.shape[1:])).named(SHARED) if shared else {})


def expert_state(routed: Experts | None, shared: Experts | None) -> State:
    """A state dict has the shared expert without its first axis."""
    return (routed.named() if routed else {}) | (shared.map(lambda stack: stack[0]).named(SHARED) if shared else {})


def _pack_router(state: State) -> Router:
    """A gate on the shared expert is one more logit."""
    weight, logit_bias = state[ROUTER], state.get(LOGIT_BIAS)
    bias = state[BIAS] if BIAS in state else paddle.zeros([len(weight)], "float32")
    if SHARED_GATE in state:
        weight = copies.join_rows([weight, state[SHARED_GATE]])
        logit_bias = None if logit_bias is None else copies.join_rows([logit_bias, paddle.zeros([1], "float32")])
    return Router(*split_terms(weight), bias, logit_bias)


def _unpack_router(router: Router, table: paddle.Tensor | None) -> State:
    weight, count = join_terms(router.terms), len(router.bias)
    state = {ROUTER: weight[:count]} | ({BIAS: router.bias} if table is None else {EXPERT_TABLE: table})
    state |= {} if router.logit_bias is None else {LOGIT_BIAS: router.logit_bias[:count]}
    return state | ({SHARED_GATE: weight[count:]} if len(weight) > count else {})


def _router_buffers(router: Router, prefix: str) -> State:
    return {prefix + name: tensor for name, tensor in zip(Router._fields, router.tensors, strict=False)}


def _router_among(buffers: State, prefix: str) -> Router | None:
    return Router(*(buffers.get(prefix + name) for name in Router._fields)) if f"{prefix}terms" in buffers else None


class MoeWeights(QuantizedLayer):
    """With `in_place`, the experts' tensors in `state` are an engine's, which no buffer may copy."""

    def __init__(
        self,
        shard: Shard,
        weight_format: str,
        shared_format: str | None,
        backend: str,
        batch_invariant: bool,
        state: State | None,
        in_place: bool,
    ) -> None:
        super().__init__(weight_format, backend, batch_invariant)
        if batch_invariant and shard.parallel == "tensor":
            check_sums_are_invariant(shard.group)
        self.config, self.shard, self._has_router = shard.config, shard, state is None or ROUTER in state
        self._split_over = shard.group
        self.shared_format, self._in_place = Formats.named(weight_format, shared_format).shared.name, in_place
        if not self.config.shared_intermediate_size and self.shared_format != weight_format:
            raise ValueError(f"shared_format must be None, as shared_intermediate_size is 0, not {shared_format!r}")
        has_given_routes = shard.parallel == "expert" or self.config.hash_vocab_size > 0
        self._shared_is_alone = has_given_routes or self.shared_format != weight_format
        self._fill(state)

    @property
    def _formats(self) -> Formats:
        return Formats.named(self.weight_format, self.shared_format)

    def _format_of(self, name: str) -> WeightFormat:
        return self._formats.shared if name.startswith(SHARED) else self._formats.routed

    def _choose_backend(self) -> Backend:
        backend = super()._choose_backend()
        if backend is not Backend.SM100 or not self.config.expert_bias:
            return backend
        if self._requested_backend == "sm100":
            raise ValueError('The sm100 backend runs no experts with biases. Use backend="auto".')
        return Backend.PORTABLE

    def _shared_backend(self, backend: Backend) -> Backend:
        """The shared expert's backend. sm100 may have no kernels for its format."""
        return Backend.PORTABLE if backend is Backend.SM100 and self.shared_format != self.weight_format else backend

    def _state_specs(self) -> dict[str, TensorSpec]:
        specs = router_specs(self.config) if self._has_router else {}
        specs |= expert_specs(self.shard, self._formats)
        if self._formats.routed.calibrated:
            specs[ACTIVATION_SCALES] = TensorSpec([2], paddle.float32)
        if self.shard.parallel:
            specs[BOUNDS] = TensorSpec([len(self.shard.bounds)], paddle.float32)
        return specs

    def _load(self, state: Mapping[str, Any]) -> None:
        if self.shard.parallel:
            self.shard.check_bounds(state.get(BOUNDS))
        super()._load(state)

    def _check_values(self, state: State) -> None:
        # An infinite bias is allowed: it excludes an expert, or always chooses it.
        super()._check_values(state | ({BIAS: state[BIAS].clip(-1, 1)} if BIAS in state else {}))
        if EXPERT_TABLE in state:
            check_expert_table(EXPERT_TABLE, state[EXPERT_TABLE], self.config.num_experts)

    def _pack_experts(self, plain: Experts, is_shared: bool, backend: Backend) -> Experts:
        config = self.shard.shared_config if is_shared and self._shared_is_alone else self.shard.routed_config
        kind = self._formats[is_shared], self._shared_backend(backend) if is_shared else backend
        packed = calls.pack(plain, config, *kind)
        return packed if self._in_place else calls.align_rows(packed, *kind)

    def _unpack_experts(self, is_shared: bool) -> Experts | None:
        specs, backend = self.shard.specs(self._formats)[is_shared], Backend(self.backend)
        kind = self._formats[is_shared], self._shared_backend(backend) if is_shared else backend
        return specs and calls.unpack(Experts.among(self._buffers, "shared_" * is_shared), specs, *kind)

    def _pack(self, state: State, backend: Backend) -> State:
        shard = self.shard
        buffers = self._pack_experts(Experts.among(state), False, backend).named() if shard.has_routed else {}
        if shard.shared_width:
            shared = Experts.among(state, SHARED).map(lambda tensor: tensor.unsqueeze(0))
            buffers |= self._pack_experts(shared, True, backend).named("shared_")
        if self._has_router:
            buffers |= _router_buffers(_pack_router(state), "router_")
        if self._has_router and shard.shared_width and self._shared_is_alone:
            gate = (
                state[SHARED_GATE] if self.config.shared_gate else paddle.zeros([1, self.config.hidden_size], "float32")
            )
            buffers |= _router_buffers(Router(*split_terms(gate), paddle.zeros([1], "float32")), "shared_router_")
        if EXPERT_TABLE in state:
            buffers["expert_table"] = state[EXPERT_TABLE]
        if ACTIVATION_SCALES in state:
            buffers[ACTIVATION_SCALES] = state[ACTIVATION_SCALES]
        if shard.parallel:
            buffers[BOUNDS] = paddle.to_tensor(shard.bounds, "float32")
        return buffers

    def _unpack(self) -> State:
        buffers, routed, shared = self._buffers, self._unpack_experts(False), self._unpack_experts(True)
        router = _router_among(buffers, "router_")
        state = _unpack_router(router, buffers.get("expert_table")) if router else {}
        others = {name: buffers[name] for name in (ACTIVATION_SCALES, BOUNDS) if name in buffers}
        return state | expert_state(routed, shared) | others

    def _bind(self, buffers: State) -> LocalWeights:
        shard, formats, backend, invariant = self.shard, self._formats, Backend(self.backend), self.batch_invariant
        scales, experts, shared_alone = buffers.get(ACTIVATION_SCALES), None, None
        shared = Experts.among(buffers, "shared_") if shard.shared_width else None
        if shared and self._shared_is_alone:
            kind = formats.shared, self._shared_backend(backend)
            own_scales = scales if formats.shared.calibrated else None
            shared_alone, shared = LoadedExperts(shard.shared_config, *kind, shared, None, own_scales, invariant), None
        if shard.has_routed:
            config = shard.routed_config
            config = config if shared else dataclasses.replace(config, shared_intermediate_size=0, shared_gate=False)
            experts = LoadedExperts(config, formats.routed, backend, Experts.among(buffers), shared, scales, invariant)
        router, shared_router = (_router_among(buffers, prefix) for prefix in ("router_", "shared_router_"))
        parts = router, experts, shared_alone, shared_router, buffers.get("expert_table")
        return LocalWeights(shard, formats.routed, backend, invariant, *parts)
