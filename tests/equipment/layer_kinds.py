"""A small layer of every kind that holds weights."""

import functools

import paddle

from paddle_moe import FP8Linear, FusedMoE, Linear, MoEConfig
from paddle_moe.formats import FORMATS
from tests.equipment.moe_cases import make_layer, tensor, tokens
from tests.equipment.op_checks import assert_same_bits

CONFIG = MoEConfig(144, 48, 4, 2, shared_intermediate_size=160)
KINDS = [*FORMATS, "FP8Linear", "Linear-nvfp4"]


def blank(kind, device):
    paddle.set_device(device)
    linears = {"FP8Linear": lambda: FP8Linear(144, 144), "Linear-nvfp4": lambda: Linear(144, 131, "nvfp4")}
    layer = linears[kind]() if kind in linears else FusedMoE(CONFIG, kind)
    paddle.set_device("cpu")
    return layer


@functools.cache
def state_of(kind, seed=0):
    if kind not in FORMATS:
        paddle.seed(seed)
        like = blank(kind, "cpu")
        linear = paddle.nn.Linear(144, like.out_features, bias_attr=paddle.nn.initializer.Normal())
        return type(like).from_linear(linear, weight_format=like.weight_format).state_dict()
    state = make_layer(CONFIG, seed=seed, weight_format=kind).state_dict()
    return state | ({"activation_scales": tensor([(7 + seed) / 2688] * 2, "float32")} if "w4a4" in kind else {})


def filled(kind, device, seed=0):
    layer = blank(kind, device)
    layer.set_state_dict(state_of(kind, seed))
    return layer


def parent_of(layer):
    return paddle.nn.Sequential(paddle.nn.Identity(), paddle.nn.Sequential(layer))


def assert_holds(layer, kind, device, seed=0):
    state, x = layer.state_dict(), tokens(CONFIG, 5).to(device)
    assert list(state) == list(state_of(kind, seed))
    for name, value in state_of(kind, seed).items():
        assert_same_bits(state[name], value)
    assert_same_bits(layer(x), filled(kind, device, seed)(x))
