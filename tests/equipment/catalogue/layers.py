"""`FusedMoE` in every format and role, and `FP8Linear`."""

import dataclasses
import functools

import numpy as np
import paddle

from paddle_moe import FP8Linear, FusedMoE, MoEConfig
from paddle_moe.backends.cuda import SM100_FORMATS
from paddle_moe.config import SCORINGS
from paddle_moe.formats import FORMATS
from tests.equipment.catalogue.backends import FP8_BACKENDS, GPU_BACKENDS, ORACLE
from tests.equipment.catalogue.calls import BF16, FEW, MANY, SOME, Call, Dice, entry, live_rows
from tests.equipment.catalogue.decoder import fused
from tests.equipment.catalogue.quant import fp8_rows
from tests.equipment.op_checks import to_paddle
from tests.equipment.played_ranks import group_of_twins
from tests.equipment.tolerances import FLOAT32, FP4_STEP, FP8_STEP, HALF

FLOAT_TYPES = (BF16, np.float16, np.float32)
TOLERANCES = (
    dict.fromkeys(FORMATS, HALF)
    | dict.fromkeys(["fp8", "fp8_ue8m0", "fp8_channel"], FP8_STEP)
    | {"nvfp4_w4a4": FP4_STEP}
)


def _config(
    dice,
    hidden=(16, 144, 256, 400, 1152),
    experts=(range(1, 5), FEW, 20),
    width=(16, 128, 208, 384),
    shared=(0, 0, 48, 272),
):
    hidden, count = dice.pick("hidden", *hidden), dice.pick("experts", *experts)
    # The reference's time follows the number of weights.
    width = dice.pick("intermediate", *(each for each in width if each == 16 or count * hidden * each < 1 << 19))
    groups = dice.pick("num_groups", *(each for each in (1, 1, 2, 4) if each == 1 or count % (2 * each) == 0))
    kept = dice.pick("top_groups", range(1, groups + 1))
    return MoEConfig(
        *(hidden, width, count, dice.top_k(count // groups * kept), dice.pick("scoring", "softmax", "sigmoid")),
        *(dice.flag("renormalize"), groups, kept, dice.pick("factor", 1.0, 2.5)),
        *(dice.pick("shared", *shared), dice.pick("limit", None, 1.5)),
    )


def _float_weights(dice, config, weight_format):
    count, hidden = config.num_experts, config.hidden_size

    def matrices(*shape):
        sizes = dice.positive(*shape[:-1], 1, size=shape[-1] ** -0.5)
        return (dice.normal(*shape) * sizes).astype(BF16)

    weights = {
        "gate_up": matrices(count, 2 * config.intermediate_size, hidden),
        "down": matrices(count, hidden, config.intermediate_size),
        "router": dice.normal(count, hidden) * np.float32(hidden**-0.5),
        "selection_bias": dice.normal(count, size=0.01),
    }
    if width := config.shared_intermediate_size:
        weights |= {"shared_gate_up": matrices(2 * width, hidden), "shared_down": matrices(hidden, width)}
    if config.hash_vocab_size:
        del weights["selection_bias"]
        weights["expert_table"] = dice.values.integers(count, size=(config.hash_vocab_size, config.top_k))
    if config.router_bias:
        weights["router_bias"] = dice.normal(count)
    if config.shared_gate:
        weights["shared_gate"] = matrices(1, hidden)
    if config.expert_bias:
        weights |= {
            "gate_up_bias": dice.normal(count, 2 * config.intermediate_size),
            "down_bias": dice.normal(count, hidden),
        }
    if FORMATS[weight_format].calibrated:
        weights["activation_scales"] = np.float32([7 / 2688, 20 / 2688])
    return weights


def _layers(config, weight_format, routes=False, **parallel):
    """From a device to the layer. The oracle takes another's tensors, since a GPU quantises far sooner."""
    made = {}

    def on(device):
        if device in made:
            return made[device]
        if made and device is ORACLE:
            other = next(iter(made.values()))
            state = {name: tensor.cpu() for name, tensor in other.state_dict().items()}
            made[device] = FusedMoE(config, weight_format, _state=state, _shard=other.shard)
        else:
            weights = _float_weights(Dice(), config, weight_format)
            unused = {} if routes else {"router": None, "selection_bias": None}
            weights = {name: to_paddle(value, device) for name, value in weights.items() if name not in unused}
            made[device] = FusedMoE.from_weights(config, **weights | unused, weight_format=weight_format, **parallel)
        return made[device]

    return on


def _tokens(dice, config):
    count = dice.pick("tokens", 1, FEW, FEW, SOME, MANY, *[range(800, 1300)] * (config.num_experts < 5))
    return dice.normal(count, config.hidden_size, dtype=dice.pick("dtype", *FLOAT_TYPES))


def _choices(dice, tokens, config):
    ids = dice.ids(tokens, config.top_k, config.num_experts, dice.index_type())
    return ids, dice.positive(*ids.shape)


@entry("FusedMoE", weight_format=["fp8"], backend=["reference"])
@entry("FusedMoE", weight_format=SM100_FORMATS, backend=["sm100"])
@entry("FusedMoE", weight_format=FORMATS, backend=GPU_BACKENDS)
def _forward(dice, weight_format):
    return _forward_call(dice, _config(dice), weight_format)


@entry("FusedMoE.options", weight_format=["fp8_channel", "mxfp4"], backend=GPU_BACKENDS)
def _options(dice, weight_format):
    config = _config(dice)
    options = {name: dice.flag(name) for name in ("router_bias", "expert_bias", "shared_gate")}
    options["shared_gate"] &= config.shared_intermediate_size > 0
    options["scoring"] = dice.pick("other_scoring", config.scoring, "sqrtsoftplus")
    options["group_scoring"] = dice.pick("group_scoring", "best_two", "best")
    options["hidden_act"] = dice.pick("hidden_act", "swiglu", "swiglu_oai")
    return _forward_call(dice, dataclasses.replace(config, **options), weight_format)


def _hash_case(dice, config, weight_format):
    options = {"scoring": dice.pick("other_scoring", *SCORINGS), "router_bias": dice.flag("router_bias")}
    config = dataclasses.replace(config, num_groups=1, top_groups=1, hash_vocab_size=50, **options)
    x = _tokens(dice, config)
    token_ids = dice.values.integers(-2, 52, len(x)).astype(dice.index_type())
    return _layers(config, weight_format, routes=True), {"x": x, "token_ids": token_ids}


@entry("FusedMoE.hash", weight_format=["fp8"], backend=["sm100"])
@entry("FusedMoE.hash", weight_format=["mxfp4"], backend=GPU_BACKENDS)
def _hash(dice, weight_format):
    layers, tensors = _hash_case(dice, _config(dice), weight_format)
    return Call(layers, tensors, {0: TOLERANCES[weight_format]}, by_row=tuple(tensors))


@entry("FusedMoE.hash_route", backend=GPU_BACKENDS)
def _hash_route(dice):
    layers, tensors = _hash_case(dice, _config(dice, (16, 144, 1152), (FEW, SOME, MANY), [16], [0]), "bf16")
    return Call(lambda device: layers(device).route, tensors, {1: FLOAT32}, by_row=tuple(tensors))


def _forward_call(dice, config, weight_format):
    layers = _layers(config, weight_format, routes=True)

    def bind(device):
        layer = layers(device)
        return lambda x: [layer(x), layer.route(x)[0]]

    return Call(bind, {"x": _tokens(dice, config)}, {0: TOLERANCES[weight_format]}, by_row=("x",), near_ties=True)


@entry("FusedMoE.fused", weight_format=["fp8"], backend=["sm100"])
@entry("FusedMoE.fused", weight_format=["fp8", "nvfp4"], backend=GPU_BACKENDS)
def _fused(dice, weight_format):
    # Every token takes every expert, so that a last bit of the norm changes no route.
    config = _config(dice, experts=[range(1, 6)])
    config = dataclasses.replace(config, num_groups=1, top_groups=1, top_k=min(config.num_experts, 32))
    x = _tokens(dice, config)
    bind, tensors = fused(dice, x, config.hidden_size, _layers(config, weight_format, routes=True))
    live = dice.counts(1, len(x)) if dice.flag("with_live_rows") else None
    defined = {} if live is None else {0: live_rows(live, len(x))[0]}
    return Call(bind, tensors | {"live_rows": live}, {0: TOLERANCES[weight_format]}, defined, by_row=tuple(tensors))


@entry("FusedMoE.experts", weight_format=FORMATS, backend=GPU_BACKENDS)
def _experts(dice, weight_format):
    config = _config(dice, shared=[0])
    layers, x = _layers(config, weight_format), _tokens(dice, config)
    tensors = dict(zip(("x", "topk_ids", "topk_weights"), (x, *_choices(dice, len(x), config)), strict=True))
    return Call(lambda device: layers(device).experts, tensors, {0: TOLERANCES[weight_format]}, by_row=tuple(tensors))


@entry("FusedMoE.route", backend=GPU_BACKENDS)
def _route(dice):
    config = _config(dice, (16, 144), (FEW, SOME, range(65, 129), MANY, range(400, 1025)), [16], [0])
    layers, tensors = _layers(config, "bf16", routes=True), {"x": _tokens(dice, config)}
    return Call(lambda device: layers(device).route, tensors, {1: FLOAT32}, by_row=("x",), near_ties=True)


@entry("FusedMoE.from_weights", weight_format=FORMATS, only_kernels=False)
def _quantize(dice, weight_format):
    config = _config(dice, (16, 144), (1, 2), (16, 144), (0, 16))

    def stored(device, **weights):
        layer = FusedMoE.from_weights(config, **weights, weight_format=weight_format)
        return list(layer.state_dict().values())

    return Call(lambda device: functools.partial(stored, device), _float_weights(dice, config, weight_format))


@entry("FusedMoE.parallel", weight_format=["fp8", "int8"], backend=["reference"])
@entry("FusedMoE.parallel", weight_format=("fp8", "fp8_ue8m0", "int8"), backend=GPU_BACKENDS)
def _expert_parallel(dice, weight_format):
    config = _config(dice, shared=[0])
    group = group_of_twins(dice.pick("ranks", 2, 3))
    layers, x = _layers(config, weight_format, group=group, parallel="expert"), _tokens(dice, config)
    tensors = dict(zip(("x", "topk_ids", "topk_weights"), (x, *_choices(dice, len(x), config)), strict=True))

    def bind(device):
        return functools.partial(layers(device).experts, capacity=len(x) + 3)

    return Call(bind, tensors, {0: TOLERANCES[weight_format]})


def _received(dice, *leading):
    """A layer, and FP8 rows for it under the names that refusals give them."""
    config = _config(dice, (128, 256, 640), shared=[0])
    layers = _layers(config, dice.pick("weight_format", "fp8", "fp8_ue8m0"))
    shape = [config.num_experts if axis is None else axis for axis in leading]
    codes, scales = fp8_rows(dice, *shape, config.hidden_size, packed=dice.flag("ue8m0"))
    return config, layers, {"recv_x's codes": codes, "recv_x's scales": scales}


def _with_a_pair(method, **options):
    def call(**given):
        codes, scales, *rest = given.values()
        return method((codes, scales), *rest, **options)

    return call


@entry("FusedMoE.deepep_normal", backend=FP8_BACKENDS)
def _normal(dice):
    rows = dice.tokens()
    config, layers, tensors = _received(dice, rows)
    tensors["recv_topk_idx"], tensors["recv_topk_weights"] = _choices(dice, rows, config)
    return Call(lambda device: _with_a_pair(layers(device).deepep_normal), tensors, {0: FP8_STEP}, by_row=(*tensors,))


@entry("FusedMoE.deepep_low_latency", backend=["auto", "sm100"])
def _low_latency(dice):
    capacity, expected = dice.tokens(), dice.pick("expected", FEW, MANY)
    config, layers, tensors = _received(dice, None, capacity)
    counts = tensors["recv_count"] = dice.counts(config.num_experts, capacity)

    def bind(device):
        return _with_a_pair(layers(device).deepep_low_latency, expected_rows=expected)

    return Call(bind, tensors, {0: FP8_STEP}, {0: live_rows(counts, capacity)})


@entry("FP8Linear", backend=[*FP8_BACKENDS, "reference"])
def _linear(dice):
    depth, columns = dice.pick("hidden", 16, 128, 400, 2880), dice.pick("columns", 8, 136, 520)
    x, biased = dice.normal(dice.tokens(), depth, dtype=dice.pick("dtype", *FLOAT_TYPES)), dice.flag("bias")

    @functools.cache
    def on(device):
        linear = paddle.nn.Linear(depth, columns, bias_attr=None if biased else False).to("cpu", "float32")
        for parameter in linear.parameters():
            parameter.set_value(Dice().normal(*parameter.shape, size=0.1))
        return FP8Linear.from_linear(linear.to(device))

    return Call(on, {"x": x}, {0: HALF}, by_row=("x",))
