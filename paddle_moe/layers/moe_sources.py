"""Makes an MoE layer's state dict from float weights, an engine's tensors or a checkpoint."""

import math
from collections.abc import Sequence

import paddle

from paddle_moe import places
from paddle_moe.backends.finite import check_finite
from paddle_moe.checkpoints import StoredLayer
from paddle_moe.checks import FLOAT_TYPES, check_int, check_tensor
from paddle_moe.config import MoEConfig
from paddle_moe.formats import Formats, WeightFormat
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.layers.moe_weights import (
    ACTIVATION_SCALES,
    BIAS,
    EXPERT_TABLE,
    LOGIT_BIAS,
    ROUTER,
    SHARED_GATE,
    expert_specs,
    expert_state,
    router_specs,
)
from paddle_moe.layers.state import State, as_borrowed, as_stored
from paddle_moe.parallel.shard import Shard

Arguments = dict[str, paddle.Tensor | None]  # by their names


def from_floats(
    shard: Shard,
    formats: Formats,
    matrices: Arguments,
    biases: Arguments,
    routing: Arguments,
    activation_scales: paddle.Tensor | None,
) -> State:
    """`matrices` are the routed gate-up and down and then the shared ones, and `biases` those of the first two."""
    config, (gate_up, down, shared_gate_up, shared_down) = shard.config, matrices.values()
    hidden, width, shared_width = config.hidden_size, config.intermediate_size, config.shared_intermediate_size
    shapes = [[config.num_experts, 2 * width, hidden], [config.num_experts, hidden, width]]
    if _wants("shared_gate_up and shared_down", shared_gate_up is not None or shared_down is not None, config):
        shapes += [2 * shared_width, hidden], [hidden, shared_width]
    checked = list(zip(matrices.items(), shapes, strict=False))
    for (name, tensor), shape in zip(biases.items(), shapes, strict=False):
        if _wants(name, tensor is not None, config, "expert_bias"):
            checked.append(((name, tensor), shape[:2]))
    for (name, tensor), shape in checked:
        check_tensor(name, tensor, FLOAT_TYPES, shape, gate_up)
        check_finite(name, tensor)
    with places.as_default(places.place_of(gate_up)):
        state = _router_state(config, gate_up, **routing)
        state |= _activation_state(formats.routed, activation_scales, gate_up)
        parts = shard.quantize(formats, gate_up, down, shared_gate_up, shared_down)
        first, second = biases.values()
        return state | expert_state(*shard.with_biases(parts, (first, second) if config.expert_bias else None))


def from_engine(
    shard: Shard,
    routed: Sequence[paddle.Tensor],
    shared: Sequence[paddle.Tensor] | None,
    router: paddle.Tensor | None,
    bias: paddle.Tensor | None,
) -> tuple[State, State]:
    """The state dict, and the engine's own tensors under the same names."""
    config = shard.config
    for option in ("router_bias", "expert_bias", "shared_gate"):
        if getattr(config, option):
            raise ValueError(f"{option} must be False for from_quantized: load such a layer with set_state_dict")
    if config.hash_vocab_size:
        raise ValueError("hash_vocab_size must be 0 for from_quantized: load such a layer with set_state_dict")
    # Otherwise an engine's scale block would straddle gate and up.
    check_int("intermediate_size", config.intermediate_size, BLOCK, multiple_of=BLOCK)
    check_int("shared_intermediate_size", config.shared_intermediate_size, 0, multiple_of=BLOCK)
    given = dict(zip(("gate_up", "gate_up_scale", "down", "down_scale"), routed, strict=True))
    if _wants("shared", shared is not None, config):
        check_int("len(shared)", len(shared or ()), 4, 4)
        given.update((f"shared[{index}]", tensor) for index, tensor in enumerate(shared or ()))
    pairs = zip(expert_specs(shard, Formats.named("fp8")).items(), given.items(), strict=True)
    state = {name: as_borrowed(argument, tensor, spec, routed[0]) for (name, spec), (argument, tensor) in pairs}
    own = state | {name: tensor for name, tensor in ((ROUTER, router), (BIAS, bias)) if tensor is not None}
    with places.as_default(routed[0].place):
        return state | _router_state(config, routed[0], router, bias), own


def from_checkpoint(shard: Shard, formats: Formats, stored: StoredLayer) -> State:
    router, scales = stored.router(), stored.activation_scales() if formats.routed.calibrated else None
    with places.as_default(router.place):
        others = stored.selection_bias(), stored.router_bias(), stored.shared_gate(), stored.expert_table()
        state = _router_state(shard.config, router, router, *others)
        state |= _activation_state(formats.routed, scales, router)
        return state | expert_state(*shard.with_biases(shard.read(stored, formats), stored.expert_biases()))


def _wants(arguments: str, given: bool, config: MoEConfig, field: str = "shared_intermediate_size") -> bool:
    if given != bool(value := getattr(config, field)):
        raise ValueError(f"{arguments} must be {'None' if given else 'given'}, as {field} is {value} in the config")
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
    config: MoEConfig,
    beside: paddle.Tensor,
    router: paddle.Tensor | None,
    selection_bias: paddle.Tensor | None,
    router_bias: paddle.Tensor | None = None,
    shared_gate: paddle.Tensor | None = None,
    expert_table: paddle.Tensor | None = None,
) -> State:
    # By argument: its name in the state dict, its value, and the field of the config that asks for it.
    options = {
        "router_bias": (LOGIT_BIAS, router_bias, "router_bias"),
        "shared_gate": (SHARED_GATE, shared_gate, "shared_gate"),
        "expert_table": (EXPERT_TABLE, expert_table, "hash_vocab_size"),
    }
    if router is None:
        for argument, (_, tensor, *_) in {"selection_bias": (BIAS, selection_bias), **options}.items():
            if tensor is not None:
                raise ValueError(f"{argument} must be None when there is no router")
        return {}
    specs, bias = router_specs(config), selection_bias
    state = {ROUTER: as_stored("router", router, specs[ROUTER], beside)}
    if isinstance(bias, paddle.Tensor) and bias.shape == [1, config.num_experts]:
        bias = bias[0]
    if bias is not None:
        if config.hash_vocab_size:
            raise ValueError("selection_bias must be None in a hash layer, whose table chooses the experts")
        state[BIAS] = as_stored("selection_bias", bias, specs[BIAS], beside).clone()
    elif BIAS in specs:
        state[BIAS] = paddle.zeros(*specs[BIAS])
    for argument, (name, tensor, field) in options.items():
        if _wants(argument, tensor is not None, config, field):
            state[name] = as_stored(argument, tensor, specs[name], beside).clone()
    return state
