"""What some families add to the layer: biases, other activations and rules, and a shared expert's gate or format."""

import dataclasses

import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig, RMSNorm
from paddle_moe.backends import cpu
from paddle_moe.formats import FORMATS
from paddle_moe.parallel.shard import MODES
from tests.equipment.moe_cases import (
    array,
    assert_forward_matches,
    assert_matches,
    assert_routes_alike,
    float_weights,
    make_layer,
    shared_layer,
    tensor,
    tokens,
)
from tests.equipment.op_checks import assert_same_bits
from tests.equipment.parallel_cases import assert_agrees, batch
from tests.equipment.played_ranks import play_well, played_groups

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.skipif(not cpu.is_built(), reason="the CPU kernels are not built")]
GATED = MoEConfig(272, 144, 6, 2, shared_intermediate_size=400, shared_gate=True)
ALL = dataclasses.replace(GATED, swiglu_limit=1.5, hidden_act="swiglu_oai", router_bias=True, expert_bias=True)
COUNTS = [1, 3, 77, 300]  # one for each loop and tile
on_kernels = pytest.mark.parametrize("backend", ["auto", "portable"])


@pytest.mark.parametrize("name", FORMATS)
def test_the_cpu_kernels_match_the_reference(name):
    assert_forward_matches(ALL, tokens(ALL, 9), "cpu", name, "reference")


@pytest.mark.gpu
@on_kernels
@pytest.mark.parametrize("name", ["fp8", "fp8_ue8m0", "fp8_channel", "nvfp4_w4a4", "mxfp4", "bf12"])
def test_a_gpu_matches_the_cpu(gpu, name, backend):
    for count in COUNTS:
        assert_forward_matches(ALL, tokens(ALL, count), gpu, name, backend)


@pytest.mark.parametrize(
    "config",
    [
        MoEConfig(64, 16, 160, 6, renormalize=False, num_groups=8, top_groups=3, group_scoring="best"),
        MoEConfig(64, 16, 256, 6, "sqrtsoftplus", routed_scaling_factor=1.5, shared_intermediate_size=16),
        MoEConfig(64, 16, 128, 4, router_bias=True),
        *(MoEConfig(64, 16, count, 8, shared_intermediate_size=16, shared_gate=True) for count in (256, 512)),
    ],
    ids=["DeepSeek-V2", "DeepSeek-V4", "gpt-oss", "Qwen3.5", "Qwen3-Next"],
)
def test_the_rules_at_their_own_numbers_of_experts(device, config):
    layer = make_layer(config, device, 0, "bf16")
    reference = make_layer(config, "cpu", 0, "bf16", "reference" if device == "cpu" else "cpu")
    for count in [20] if device == "cpu" else [1, 5, 20, 1100]:
        x = tokens(config, count)
        same = assert_routes_alike(layer, reference, x, device)
        assert_matches(array(layer(x.to(device)))[same], array(reference(x))[same])


@pytest.mark.parametrize("config", [ALL, dataclasses.replace(GATED, shared_gate=False, routed_scaling_factor=2.5)])
@pytest.mark.parametrize(("routed", "shared"), [("int4", "bf16"), ("mxfp4", "fp8"), ("nvfp4_w4a4", "int8")])
def test_a_shared_expert_in_a_format_of_its_own(device, config, routed, shared):
    layer = make_layer(config, device, 0, routed, shared_format=shared)
    first, second = (shared_layer(config, weight_format=name) for name in (routed, shared))
    for key, value in layer.state_dict().items():
        assert_same_bits(value, (second if key.startswith("shared_experts.") else first).state_dict()[key])
    zeros = {name: value * 0 for name, value in float_weights(config).items() if name in ("down", "down_bias")}
    only_shared, norm = make_layer(config, weight_format=shared, **zeros), RMSNorm(config.hidden_size)
    for count in (1, 40):
        x = tokens(config, count)
        normal = norm.to("cpu")(x)
        expected = array(x) + (array(first.experts(normal, *first.route(normal))) + array(only_shared(normal))) * 4
        y, ids = layer(x.to(device), norm=norm.to(device), residual=x.to(device), scale=4, return_experts=True)
        assert y.dtype == x.dtype and ids.tolist() == first.route(normal)[0].tolist()
        assert_matches(array(y), expected)


@pytest.mark.parametrize("shared", [None, "bf16"])
def test_batch_invariance_covers_them(device, shared):
    arguments, x = {name: value.to(device) for name, value in float_weights(ALL).items()}, tokens(ALL, 70).to(device)
    layer = FusedMoE.from_weights(ALL, **arguments, weight_format="int4", shared_format=shared, batch_invariant=True)
    for rows in np.s_[69:], np.s_[3:8]:
        assert_same_bits(layer(x[rows]), layer(x)[rows])


@pytest.mark.parametrize("parallel", MODES)
@pytest.mark.parametrize(("routed", "shared"), [("fp8_channel", None), ("int4", "bf12")])
def test_ranks_agree_with_the_whole_layer(device, parallel, routed, shared):
    groups, whole = played_groups(3), make_layer(ALL, device, 0, routed, shared_format=shared)
    arguments = {name: value.to(device) for name, value in float_weights(ALL).items()}
    arguments |= {"weight_format": routed, "shared_format": shared, "parallel": parallel}
    layers = play_well(groups, lambda rank: FusedMoE.from_weights(ALL, **arguments, group=groups[rank]))
    inputs = [batch(ALL, parallel, rank).to(device) for rank in range(3)]
    for x, y in zip(inputs, play_well(groups, lambda rank: layers[rank](inputs[rank])), strict=True):
        assert_agrees(y, whole(x))


@pytest.mark.parametrize("shared", [None, "bf16"])
def test_the_state_dict_holds_them_all(device, shared):
    source, x = make_layer(ALL, device, 0, "mxfp4", shared_format=shared), tokens(ALL, 5).to(device)
    names = {"gate.bias": "router_bias", "shared_expert_gate.weight": "shared_gate"}
    for key, name in (names | {"up_gate_proj_bias": "gate_up_bias", "down_proj_bias": "down_bias"}).items():
        assert_same_bits(source.state_dict()[key], float_weights(ALL)[name])
    paddle.set_device(device)
    layer = FusedMoE(ALL, "mxfp4", shared_format=shared)
    layer.set_state_dict(source.state_dict())
    assert_same_bits(layer(x), source(x))


@pytest.mark.parametrize("shared", [None, "int8"])
def test_to_static(shared):
    config = dataclasses.replace(ALL, hidden_size=32, num_experts=2, scoring="sqrtsoftplus")
    layer, x = make_layer(config, weight_format="bf16", shared_format=shared).eval(), tokens(config, 6, "float32")
    with paddle.no_grad():
        expected, specs = array(layer(x)), [paddle.static.InputSpec([None, 32], "float32")]
        assert_matches(array(paddle.jit.to_static(layer, specs, full_graph=True, backend=None)(x)), expected)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["fp8", "fp8_channel"])
def test_long_rows_that_fill_no_whole_block_are_padded_out_of_sight(gpu, name):
    config = MoEConfig(1040, 1072, 2, 2, shared_intermediate_size=1200)
    layer = shared_layer(config, gpu, weight_format=name, backend="auto")
    for key, value in shared_layer(config, weight_format=name).state_dict().items():
        assert_same_bits(layer.state_dict()[key], value)
    for count in (1, 150):
        assert_forward_matches(config, tokens(config, count), gpu, name)


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        (ALL, {"router_bias": None}, "router_bias must be given"),
        (ALL, {"down_bias": None}, "down_bias must be given"),
        (ALL, {"shared_gate": tensor(np.zeros(272))}, "shared_gate must have shape"),
        (ALL, {"gate_up_bias": tensor(np.full((6, 288), np.nan))}, "gate_up_bias must be finite"),
        (GATED, {"gate_up_bias": tensor(np.zeros((6, 288)))}, "gate_up_bias must be None"),
        (GATED, {"router": None, "selection_bias": None}, "shared_gate must be None when there is no router"),
        (GATED, {"shared_format": "nvfp4_w4a4"}, "shared_format must be"),
        (MoEConfig(16, 16, 1, 1), {"shared_format": "bf16"}, "shared_format must be None"),
    ],
)
def test_arguments_must_agree_with_the_config(config, changes, words):
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_weights(config, **float_weights(config) | changes)
