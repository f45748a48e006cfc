"""Makes an MoE layer's state dict from float weights, an engine's tensors or a checkpoint."""

import math
from collections.abc import Sequence

import paddle

from paddle_moe import places
from paddle_moe.backends.finite import check_finite
from paddle_moe.checkpoints import StoredLayer
from paddle_moe.checks import FLOAT_TYPES, check_int, check_tensor
from paddle_moe.config import MoEConfig
from paddle_moe.formats import FORMATS, WeightFormat
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.layers.moe_weights import ACTIVATION_SCALES, BIAS, ROUTER, expert_specs, expert_state, router_specs
from paddle_moe.layers.state import State, as_borrowed, as_stored
from paddle_moe.parallel.shard import Shard


def from_floats(
    shard: Shard,
    weight_format: WeightFormat,
    matrices: dict[str, paddle.Tensor | None],
    router: paddle.Tensor | None,
    bias: paddle.Tensor | None,
    activation_scales: paddle.Tensor | None,
) -> State:
    """`matrices` are the routed gate-up and down and then the shared ones, under their arguments' names."""
    config, (gate_up, down, shared_gate_up, shared_down) = shard.config, matrices.values()
    hidden, width, shared_width = config.hidden_size, config.intermediate_size, config.shared_intermediate_size
    shapes = [[config.num_experts, 2 * width, hidden], [config.num_experts, hidden, width]]
    if _wants_shared(config, shared_gate_up is not None or shared_down is not None, "shared_gate_up and shared_down"):
        shapes += [2 * shared_width, hidden], [hidden, shared_width]
    for (name, tensor), shape in zip(matrices.items(), shapes, strict=False):
        check_tensor(name, tensor, FLOAT_TYPES, shape, gate_up)
        check_finite(name, tensor)
    with places.as_default(places.place_of(gate_up)):
        state = _router_state(config, router, bias, gate_up)
        state |= _activation_state(weight_format, activation_scales, gate_up)
        return state | expert_state(*shard.quantize(weight_format, gate_up, down, shared_gate_up, shared_down))


def from_engine(
    shard: Shard,
    routed: Sequence[paddle.Tensor],
    shared: Sequence[paddle.Tensor] | None,
    router: paddle.Tensor | None,
    bias: paddle.Tensor | None,
) -> tuple[State, State]:
    """The state dict, and the engine's own tensors under the same names."""
    config = shard.config
    # Otherwise an engine's scale block would straddle gate and up.
    check_int("intermediate_size", config.intermediate_size, BLOCK, multiple_of=BLOCK)
    check_int("shared_intermediate_size", config.shared_intermediate_size, 0, multiple_of=BLOCK)
    given = dict(zip(("gate_up", "gate_up_scale", "down", "down_scale"), routed, strict=True))
    if _wants_shared(config, shared is not None, "shared"):
        check_int("len(shared)", len(shared or ()), 4, 4)
        given.update((f"shared[{index}]", tensor) for index, tensor in enumerate(shared or ()))
    pairs = zip(expert_specs(shard, FORMATS["fp8"]).items(), given.items(), strict=True)
    state = {name: as_borrowed(argument, tensor, spec, routed[0]) for (name, spec), (argument, tensor) in pairs}
    own = state | {name: tensor for name, tensor in ((ROUTER, router), (BIAS, bias)) if tensor is not None}
    with places.as_default(routed[0].place):
        return state | _router_state(config, router, bias, routed[0]), own


def from_checkpoint(shard: Shard, weight_format: WeightFormat, stored: StoredLayer) -> State:
    router, scales = stored.router(), stored.activation_scales() if weight_format.calibrated else None
    with places.as_default(router.place):
        state = _router_state(shard.config, router, stored.selection_bias(), router)
        state |= _activation_state(weight_format, scales, router)
        return state | expert_state(*shard.read(stored, weight_format))


def _wants_shared(config: MoEConfig, given: bool, arguments: str) -> bool:
    if given != bool(width := config.shared_intermediate_size):
        raise ValueError(f"{arguments} must be {'None' if given else 'given'}, as shared_intermediate_size is {width}")
    return given


def _activation_state(weight_format: WeightFormat, scales: paddle.Tensor | None, beside: paddle.Tensor) -> State:
    if weight_format.calibrated != (scales is not None):
        wanted = "given" if scales is None else "None"
        raise ValueError(f"activation_scales must be {wanted} for {weight_format.name!r}")
    if scales is None:
        return {}
    shape = check_tensor("activation_scales", scales, FLOAT_TYPES, beside=beside)
    check_tensor("activation_scales", scales, FLOAT_TYPES, ["experts", 2] if len(shape) == 2 else [2])
    scales = scales.detach().astype("float32").reshape([-1, 2])
    if not scales.size or not all(0 < value < math.inf for value in scales.flatten().tolist()):
        raise ValueError(f"activation_scales must be positive and finite, not {scales.tolist()}")
    return {ACTIVATION_SCALES: scales.max(axis=0)}


def _router_state(
    config: MoEConfig, router: paddle.Tensor | None, bias: paddle.Tensor | None, beside: paddle.Tensor
) -> State:
    if router is None:
        if bias is not None:
            raise ValueError("selection_bias must be None when there is no router")
        return {}
    specs = router_specs(config)
    weight = as_stored("router", router, specs[ROUTER], beside)
    if bias is None:
        return {ROUTER: weight, BIAS: paddle.zeros(*specs[BIAS])}
    if isinstance(bias, paddle.Tensor) and bias.shape == [1, config.num_experts]:
        bias = bias[0]
    return {ROUTER: weight, BIAS: as_stored("selection_bias", bias, specs[BIAS], beside).clone()}
