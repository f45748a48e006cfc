"""The weights of an MoE layer: its state dict, and the buffers that its backend reads."""

from collections.abc import Mapping
from typing import Any

import paddle

from paddle_moe.backends import calls
from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import Backend
from paddle_moe.formats import FORMATS, Experts, TensorSpec, WeightFormat
from paddle_moe.layers.quantized import QuantizedLayer
from paddle_moe.layers.rank_state import BOUNDS
from paddle_moe.layers.state import State
from paddle_moe.parallel.collectives import check_sums_are_invariant
from paddle_moe.parallel.local import LocalWeights
from paddle_moe.parallel.shard import Shard
from paddle_moe.reference.moe import LoadedExperts
from paddle_moe.router import Router, join_terms, split_terms

ROUTER, BIAS, SHARED = "gate.weight", "gate.e_score_correction_bias", "shared_experts."
ACTIVATION_SCALES = "activation_scales"


def router_specs(config: MoEConfig) -> dict[str, TensorSpec]:
    shapes = {ROUTER: [config.num_experts, config.hidden_size], BIAS: [config.num_experts]}
    return {name: TensorSpec(shape, paddle.float32) for name, shape in shapes.items()}


def expert_specs(shard: Shard, weight_format: WeightFormat) -> dict[str, TensorSpec]:
    routed, shared = shard.specs(weight_format)
    specs = routed.named() if routed else {}
    return specs | (shared.map(lambda spec: spec._replace(shape=spec.shape[1:])).named(SHARED) if shared else {})


def expert_state(routed: Experts | None, shared: Experts | None) -> State:
    """A state dict has the shared expert without its first axis."""
    return (routed.named() if routed else {}) | (shared.map(lambda stack: stack[0]).named(SHARED) if shared else {})


class MoeWeights(QuantizedLayer):
    def __init__(
        self, shard: Shard, weight_format: str, backend: str, batch_invariant: bool, state: State | None
    ) -> None:
        super().__init__(weight_format, backend, batch_invariant)
        if batch_invariant and shard.parallel == "tensor":
            check_sums_are_invariant(shard.group)
        self.config, self.shard, self._has_router = shard.config, shard, state is None or ROUTER in state
        self._split_over = shard.group
        self._fill(state)

    def _state_specs(self) -> dict[str, TensorSpec]:
        specs = router_specs(self.config) if self._has_router else {}
        specs |= expert_specs(self.shard, FORMATS[self.weight_format])
        if FORMATS[self.weight_format].calibrated:
            specs[ACTIVATION_SCALES] = TensorSpec([2], paddle.float32)
        if self.shard.parallel:
            specs[BOUNDS] = TensorSpec([len(self.shard.bounds)], paddle.float32)
        return specs

    def _load(self, state: Mapping[str, Any]) -> None:
        if self.shard.parallel:
            self.shard.check_bounds(state.get(BOUNDS))
        super()._load(state)

    def _check_values(self, state: State) -> None:
        # An infinite bias bars an expert, or forces it.
        super()._check_values(state | ({BIAS: state[BIAS].clip(-1, 1)} if self._has_router else {}))

    def _pack(self, state: State, backend: Backend) -> State:
        weight_format, shard = FORMATS[self.weight_format], self.shard
        buffers: State = {}
        if shard.has_routed:
            buffers |= calls.pack(Experts.among(state), shard.routed_config, weight_format, backend).named()
        if shard.shared_width:
            shared = Experts.among(state, SHARED).map(lambda tensor: tensor.unsqueeze(0))
            buffers |= calls.pack(shared, shard.shared_config, weight_format, backend).named("shared_")
        if self._has_router:
            router = Router(*split_terms(state[ROUTER]), state[BIAS])
            buffers |= {f"router_{name}": tensor for name, tensor in router._asdict().items()}
        if ACTIVATION_SCALES in state:
            buffers[ACTIVATION_SCALES] = state[ACTIVATION_SCALES]
        if shard.parallel:
            buffers[BOUNDS] = paddle.to_tensor(shard.bounds, "float32")
        return buffers

    def _unpack(self) -> State:
        weight_format, buffers = FORMATS[self.weight_format], self._buffers
        routed, shared = (
            specs and calls.unpack(Experts.among(buffers, prefix), specs, weight_format, Backend(self.backend))
            for prefix, specs in zip(("", "shared_"), self.shard.specs(weight_format), strict=True)
        )
        state = {ROUTER: join_terms(buffers["router_terms"]), BIAS: buffers["router_bias"]} if self._has_router else {}
        others = {name: buffers[name] for name in (ACTIVATION_SCALES, BOUNDS) if name in buffers}
        return state | expert_state(routed, shared) | others

    def _bind(self, buffers: State) -> LocalWeights:
        shard, scales, invariant = self.shard, buffers.get(ACTIVATION_SCALES), self.batch_invariant
        kind = FORMATS[self.weight_format], Backend(self.backend)
        router = Router(*(buffers[f"router_{name}"] for name in Router._fields)) if self._has_router else None
        shared, shared_alone, experts = Experts.among(buffers, "shared_") if shard.shared_width else None, None, None
        if shared and shard.parallel == "expert":
            shared_alone, shared = LoadedExperts(shard.shared_config, *kind, shared, None, scales, invariant), None
        if shard.has_routed:
            experts = LoadedExperts(shard.routed_config, *kind, Experts.among(buffers), shared, scales, invariant)
        return LocalWeights(shard, *kind, invariant, router, experts, shared_alone)
