"""FusedMoE as a part of a Paddle model: arguments, state, casts, autograd and static graphs."""

import dataclasses
from unittest import mock

import numpy as np
import paddle
import pytest

from paddle_moe import FP8Linear, FusedMoE, MoEConfig, timing
from paddle_moe.backends import calls
from paddle_moe.dispatch import Backend
from paddle_moe.formats import FORMATS, Experts, fp8
from tests.equipment.moe_cases import (
    DEEPSEEK,
    ERNIE,
    QWEN,
    RAGGED,
    array,
    assert_matches,
    float_weights,
    make_layer,
    random_routing,
    shared_layer,
    tokens,
)
from tests.equipment.op_checks import assert_same_bits

NAMES = Experts.names(FORMATS["fp8"])


class Model(paddle.nn.Layer):
    def __init__(self, moe):
        super().__init__()
        self.norm, self.mlp = paddle.nn.LayerNorm(moe.config.hidden_size), moe

    def forward(self, x):
        return x + self.mlp(self.norm(x))


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"hidden_size": 100}, ValueError),
        ({"hidden_size": 256.0}, TypeError),
        ({"intermediate_size": 0}, ValueError),
        ({"num_experts": 1028}, ValueError),
        ({"top_k": 17}, ValueError),
        ({"scoring": "tanh"}, ValueError),
        ({"renormalize": "false"}, TypeError),
        ({"num_groups": 5}, ValueError),
        ({"top_groups": 5}, ValueError),
        ({"routed_scaling_factor": float("nan")}, ValueError),
        ({"shared_intermediate_size": -16}, ValueError),
        ({"swiglu_limit": 0}, ValueError),
    ],
)
def test_bad_configs_are_refused(change, error):
    with pytest.raises(error, match=next(iter(change))):
        dataclasses.replace(DEEPSEEK, **change)


def test_bad_weights_are_refused():
    weights = float_weights(ERNIE)
    for change, error, words in [
        ({"gate_up": weights["down"]}, ValueError, r"gate_up must have shape \[8, 256, 256\], not \[8, 256, 128\]"),
        ({"down": weights["down"].astype("int32")}, TypeError, "down must be bfloat16"),
        ({"router": weights["router"].numpy()}, TypeError, "router must be a paddle.Tensor"),
        ({"shared_down": None}, TypeError, "shared_down"),
        ({"shared_gate_up": None, "shared_down": None}, ValueError, "shared_intermediate_size is 256"),
        ({"weight_format": "fp6"}, ValueError, "weight_format must be .*'fp8'"),
        ({"backend": "sm90"}, ValueError, "needs a Hopper GPU"),
        ({"activation_scales": weights["selection_bias"]}, ValueError, "activation_scales"),
    ]:
        with pytest.raises(error, match=words):
            FusedMoE.from_weights(ERNIE, **weights | change)


def test_bad_calls_are_refused(device):
    layer = shared_layer(QWEN, device)
    x, ids, weights = (value.to(device) for value in (tokens(QWEN, 4), *random_routing(QWEN, 4)))
    for call, error, words in [
        (lambda: layer(x[:, :256]), ValueError, r"x must have shape \[..., 512\], not \[4, 256\]"),
        (lambda: layer(ids), TypeError, "x must be bfloat16 or float16 or float32, not int64"),
        (lambda: layer(x[0, 0]), ValueError, "x "),
        (lambda: layer.experts(x, ids[:3], weights[:3]), ValueError, "topk_ids must have shape"),
        (lambda: layer.experts(x, ids, weights[:, :2]), ValueError, "topk_weights must have shape"),
        (lambda: layer.experts(x, weights, ids), TypeError, "topk_ids must be int32 or int64"),
    ]:
        with pytest.raises(error, match=words):
            call()
    assert array(layer(x)).any()


def test_too_many_tokens_are_refused(monkeypatch):
    monkeypatch.setattr("paddle_moe.layers.linear.MAX_PAIRS", 4)
    with pytest.raises(ValueError, match="x has 5 tokens, but one call takes at most 4"):
        FP8Linear(512, 8)(tokens(QWEN, 5))
    monkeypatch.setattr("paddle_moe.layers.fused_moe.MAX_PAIRS", 16)
    with pytest.raises(ValueError, match="x has 5 tokens, but one call takes at most 4"):
        shared_layer(QWEN)(tokens(QWEN, 5))


@pytest.mark.gpu
def test_tensors_on_another_device_are_refused(gpu):
    layer, x, (ids, weights) = shared_layer(QWEN, gpu), tokens(QWEN, 4), random_routing(QWEN, 4)
    with pytest.raises(ValueError, match="x is on"):
        layer(x)
    with pytest.raises(ValueError, match="topk_weights is on"):
        layer.experts(x.to(gpu), ids.to(gpu), weights)
    assert_matches(array(layer(x.to(gpu))), array(shared_layer(QWEN)(x)))


def test_from_quantized_shares_the_engine_s_memory(device):
    source, x = shared_layer(ERNIE, device), tokens(ERNIE, 5).to(device)
    state = source.state_dict()
    tensors = [state[name].view("float8_e4m3fn") if name.endswith("weight") else state[name] for name in NAMES]
    shared = [state[f"shared_experts.{name}"] for name in NAMES]
    layer = FusedMoE.from_quantized(
        ERNIE, *tensors, state["gate.weight"], state["gate.e_score_correction_bias"], shared
    )
    assert [layer.state_dict()[name].data_ptr() for name in NAMES] == [tensor.data_ptr() for tensor in tensors]
    assert_same_bits(layer(x), source(x))

    bare = FusedMoE.from_quantized(dataclasses.replace(ERNIE, shared_intermediate_size=0), *tensors)
    assert_same_bits(bare.experts(x, *source.route(x)), source.experts(x, *source.route(x)))
    with pytest.raises(ValueError, match="without a router"):
        bare(x)
    with pytest.raises(ValueError, match="intermediate_size must be a multiple of 128"):
        FusedMoE.from_quantized(RAGGED, *tensors)


def test_a_move_that_runs_out_of_memory_leaves_the_layer_as_it_was(monkeypatch):
    layer, x = make_layer(ERNIE, "cpu", weight_format="nvfp4"), tokens(ERNIE, 3)
    expected, state = layer(x), layer.state_dict()
    with monkeypatch.context() as patch, pytest.raises(MemoryError):
        patch.setattr("paddle_moe.layers.quantized.backend_for", lambda *_: Backend.PORTABLE)
        patch.setattr("paddle_moe.extension.kernels", mock.Mock(side_effect=MemoryError))
        layer._fill(state)
    assert layer.backend == "reference"
    assert_same_bits(layer(x), expected)


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("backend", ["auto", "reference"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_the_router_sees_unrounded_tokens(device, backend, dtype):
    layer, x = make_layer(QWEN, device, backend=backend), tokens(QWEN, 300, dtype)
    scores = np.exp(array(x).astype(np.float64) @ array(float_weights(QWEN)["router"]).T)
    ids, weights = layer.route(x.to(device))
    chosen = np.take_along_axis(scores, ids.numpy(), 1)
    np.testing.assert_allclose(weights.numpy(), chosen / chosen.sum(1, keepdims=True), rtol=2e-5)
    assert_matches(array(layer(x.to(device))), array(layer.experts(x.to(device), ids, weights)))


def test_a_buffer_cannot_be_replaced():
    layer = make_layer(ERNIE)
    with pytest.raises(AttributeError, match="use set_state_dict"):
        layer.down_proj_weight = paddle.zeros_like(layer.down_proj_weight)


def test_a_shared_expert_is_never_dropped():
    layer = FusedMoE(dataclasses.replace(ERNIE, shared_intermediate_size=0))
    with pytest.raises(ValueError, match="shared_experts"):
        layer.set_state_dict(shared_layer(ERNIE).state_dict())


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 77])
def test_a_captured_graph_follows_new_weights(gpu, count):
    layer = make_layer(ERNIE, gpu, router=float_weights(ERNIE)["router"].astype("bfloat16"))
    other, x = shared_layer(ERNIE, gpu, seed=1), tokens(ERNIE, count, "float32").to(gpu)
    paddle.set_device(gpu)
    with timing.captured([lambda: layer(x)]) as (graph, (y,)):
        Model(layer).set_state_dict(Model(other).state_dict())
        graph.replay()
        assert_same_bits(y, other(x))
    assert_same_bits(layer(x), other(x))


@pytest.mark.gpu
def test_the_reference_runs_on_the_gpu_when_asked(gpu):
    layer, x = FusedMoE(ERNIE, backend="reference").to(gpu), tokens(ERNIE, 3)
    layer.set_state_dict(shared_layer(ERNIE).state_dict())
    assert_matches(array(layer(x.to(gpu))), array(shared_layer(ERNIE)(x)))


def test_forward_needs_no_no_grad(device):
    layer, x = shared_layer(QWEN, device), tokens(QWEN, 3, "float32").to(device)
    expected = layer(x)
    x.stop_gradient = False
    y = layer(x)
    assert not y.stop_gradient
    assert_same_bits(y.detach(), expected)
    assert_same_bits(layer.experts(x, *layer.route(x)).detach(), expected)


def test_backward_raises():
    y = Model(shared_layer(QWEN))(tokens(QWEN, 3, "float32"))
    with pytest.raises((RuntimeError, OSError), match="no gradients"):
        y.sum().backward()


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static(full_graph):
    config = MoEConfig(144, 32, 4, 2, shared_intermediate_size=32)
    model = Model(make_layer(config))
    model.eval()
    inputs = [tokens(config, 6, "float32").reshape([2, 3, 144]), tokens(config, 1, "float32").reshape([1, 1, 144])]
    with paddle.no_grad():
        expected = [array(model(x)) for x in inputs]
        specs = [paddle.static.InputSpec([None, None, 144], "float32")] if full_graph else None
        static = paddle.jit.to_static(model, input_spec=specs, full_graph=full_graph, backend=None)
        for x, y in zip(inputs, expected, strict=True):
            np.testing.assert_allclose(array(static(x)), y, rtol=1e-5, atol=1e-5)


def test_a_static_graph_decodes_every_fp8_code():
    codes = paddle.arange(256).astype("uint8")
    traced = paddle.jit.to_static(fp8.code_values, full_graph=True, backend=None)
    np.testing.assert_array_equal(traced(codes), fp8.code_values(codes))


def test_static_graphs_infer_the_kernels_outputs(kernels):
    layer = make_layer(ERNIE)
    layer.backend = "sm90"
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        values = {name: paddle.static.data(name, value.shape, value.dtype) for name, value in layer._buffers.items()}
        local, x = layer._bind(values), paddle.static.data("x", [-1, 5, 256], "float16")
        ids, weights = calls.route(x, ERNIE, local.router, Backend.SM90)
        unshared = dataclasses.replace(local.experts, shared=None)
        outputs = [calls.forward(x, local.router, loaded) for loaded in (local.experts, unshared)]
        outputs.append(calls.experts(x, ids, weights, unshared))
        assert [(value.shape, value.dtype) for value in (ids, weights)] == [
            ([-1, 5, 3], paddle.int64),
            ([-1, 5, 3], paddle.float32),
        ]
        assert all((y.shape, y.dtype) == (x.shape, x.dtype) for y in outputs)
