"""FusedMoE's results: the reference against NumPy, and the kernels against the reference."""

import dataclasses

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig, timing
from tests.equipment.moe_cases import (
    CONFIGS,
    DEEPSEEK,
    ERNIE,
    QWEN,
    RAGGED,
    array,
    assert_forward_matches,
    assert_matches,
    assert_routes_alike,
    float_weights,
    make_layer,
    own_backend,
    random_routing,
    relative_error,
    shared_layer,
    tensor,
    tokens,
)
from tests.equipment.op_checks import assert_same_bits

# One count for each loop and tile of the kernels; see test_the_counts_reach_every_plan.
COUNTS = [1, 3, 8, 30, 77, 300, 1600]
PATH_COUNTS = [1, 8, 300]


def on(device, *tensors):
    return [value.to(device) for value in tensors]


def numpy_fp8(values, block_rows, least):
    rounded = np.empty_like(values)
    for row in range(0, values.shape[0], block_rows):
        for column in range(0, values.shape[1], 128):
            block = np.s_[row : row + block_rows, column : column + 128]
            amax = np.float32(max(np.abs(values[block]).max(), least))
            scaled = values[block] * 448 / amax if block_rows == 1 else values[block] * (448 / amax)
            rounded[block] = scaled.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn).astype(np.float32) * (amax / 448)
    return rounded


def numpy_expert(x, gate_up, down, limit):
    def bf16(values):
        return values.astype(ml_dtypes.bfloat16).astype(np.float32)

    gate, up = (numpy_fp8(x, 1, 1e-10) @ numpy_fp8(half, 128, 1e-4).T for half in np.split(gate_up, 2))
    gate, up = bf16(np.minimum(gate, limit)), bf16(up.clip(-limit, limit))
    return bf16(numpy_fp8(bf16(up * gate / (1 + np.exp(-gate))), 1, 1e-10) @ numpy_fp8(down, 128, 1e-4).T)


def test_reference_matches_numpy():
    layer, x = shared_layer(RAGGED), tokens(RAGGED, 5, "float32").astype("bfloat16").astype("float32")
    weights = {name: array(value) for name, value in float_weights(RAGGED).items()}
    powers = np.exp(array(x) @ weights["router"].T)
    scores = powers / powers.sum(axis=1, keepdims=True)
    expected = numpy_expert(array(x), weights["shared_gate_up"], weights["shared_down"], 1.5)
    for token, row in enumerate(array(x)):
        for expert in np.argsort(-scores[token] - weights["selection_bias"])[: RAGGED.top_k]:
            output = numpy_expert(row[None], weights["gate_up"][expert], weights["down"][expert], 1.5)
            expected[token] += scores[token, expert] * output[0]
    assert relative_error(array(layer(x)), expected) < 1e-3


@pytest.mark.parametrize("fault", ["zeros", "swapped gate and up", "shifted scale"])
def test_the_tolerances_reject(fault):
    x, good = tokens(QWEN, 8), shared_layer(QWEN)
    state = dict(good.state_dict())
    if fault == "zeros":
        state["down_proj_weight"] = paddle.zeros_like(state["down_proj_weight"])
    elif fault == "shifted scale":
        state["down_proj_weight_scale_inv"] = state["down_proj_weight_scale_inv"].roll(1, axis=2)
    else:
        for name in ("up_gate_proj_weight", "up_gate_proj_weight_scale_inv"):
            state[name] = paddle.concat(paddle.split(state[name], 2, axis=1)[::-1], axis=1)
    bad = FusedMoE(QWEN)
    bad.set_state_dict(state)
    with pytest.raises(AssertionError):
        assert_matches(array(bad(x)), array(good(x)))


def test_the_counts_reach_every_plan(kernels):
    def plan(config, count):
        shape = config.top_k, config.num_experts, config.hidden_size, config.intermediate_size
        chosen = kernels.moe_plan(count, *shape, config.shared_intermediate_size, 0, 0, 132)
        return chosen["loop"], chosen["tile_rows"]

    for config in CONFIGS.values():
        assert {plan(config, count) for count in COUNTS} == {("stream", 8), ("fp8_gemm", 64), ("fp8_gemm", 256)}


def test_scratch_follows_the_pairs(kernels):
    pairs, row_bytes = 4096 * 8, 2 * 1024 + 512
    assert kernels.moe_plan(4096, 8, 256, 1024, 512, 0, 0, 0, 132)["scratch_bytes"] < 1.15 * pairs * row_bytes


@pytest.mark.gpu
@pytest.mark.parametrize("count", COUNTS)
@pytest.mark.parametrize("name", CONFIGS)
def test_forward_matches_the_reference(gpu, name, count):
    assert shared_layer(CONFIGS[name], gpu).backend == own_backend(gpu)
    assert_forward_matches(CONFIGS[name], tokens(CONFIGS[name], count), gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 77])
@pytest.mark.parametrize("dtype", ["float16", "float32"])
def test_other_input_types(gpu, dtype, count):
    assert_forward_matches(RAGGED, tokens(RAGGED, count, dtype), gpu)


@pytest.mark.gpu
@pytest.mark.parametrize(
    "config",
    [
        MoEConfig(16, 16, 1, 1),
        MoEConfig(128, 64, 3, 2),
        MoEConfig(64, 32, 384, 8),
        MoEConfig(32, 16, 896, 16),
        MoEConfig(32, 16, 1024, 32, shared_intermediate_size=400),
        MoEConfig(2880, 192, 4, 2),
        MoEConfig(128, 2304, 3, 1, shared_intermediate_size=48),
    ],
    ids=str,
)
def test_unusual_shapes(gpu, config):
    for count in (1, 5, 40):
        assert_forward_matches(config, tokens(config, count), gpu)


@pytest.mark.gpu
@pytest.mark.parametrize("experts", [20, 128, 384])
@pytest.mark.parametrize("router_type", ["bfloat16", "float32"])
def test_routing_many_tokens(gpu, experts, router_type):
    config = MoEConfig(208, 16, experts, 4)
    router = float_weights(config)["router"].astype(router_type)
    same = assert_routes_alike(
        make_layer(config, gpu, router=router), make_layer(config, router=router), tokens(config, 700), gpu
    )
    assert same.mean() > 0.99


@pytest.mark.gpu
@pytest.mark.parametrize("count", [*PATH_COUNTS, 2500])
@pytest.mark.parametrize("pattern", ["one expert", "mostly absent", "wild"])
def test_skewed_and_absent_ids(gpu, pattern, count):
    x, (ids, weights) = tokens(ERNIE, count), random_routing(ERNIE, count)
    ids = ids.numpy()
    if pattern == "one expert":
        ids = np.full_like(ids, 5, np.int32)
    else:
        ids[ids > 2] = -1 if pattern == "mostly absent" else np.resize([8, 1 << 32, -7, (1 << 62) + 1], (ids > 2).sum())
        weights = paddle.where(paddle.to_tensor((ids < 0) | (ids > 2)), paddle.full_like(weights, np.nan), weights)
    ids = paddle.to_tensor(ids)
    y = shared_layer(ERNIE, gpu).experts(*on(gpu, x, ids, weights))
    assert_matches(array(y), array(shared_layer(ERNIE).experts(x, ids, weights)))


@pytest.mark.parametrize("count", [3, 300])
def test_an_id_of_minus_one_adds_nothing(device, count):
    layer, x = shared_layer(QWEN, device), tokens(QWEN, count).to(device)
    ids = np.resize([[0, -1], [-1, -1], [2, 1]], (count, 2))
    weights = paddle.ones([count, 2], "float32")
    y = array(layer.experts(x, *on(device, paddle.to_tensor(ids), weights)))
    first_only = array(layer.experts(x, *on(device, paddle.to_tensor(ids)[:, :1], weights[:, :1])))
    assert not y[1].any() and y[0].any()
    assert_matches(y[:1], first_only[:1])
    assert not array(layer.experts(x, *on(device, paddle.full([count, 2], -1, "int64"), weights))).any()


def test_no_tokens(device):
    layer, x = shared_layer(DEEPSEEK, device), paddle.empty([2, 0, 384], "float16").to(device)
    ids, weights = layer.route(x)
    assert (ids.shape, ids.dtype, weights.shape, weights.dtype) == ([2, 0, 8], paddle.int64, [2, 0, 8], paddle.float32)
    for y in (layer(x), layer.experts(x, ids, weights)):
        assert (y.shape, y.dtype) == (x.shape, x.dtype)
    assert array(layer(tokens(DEEPSEEK, 2).to(device))).any()


def test_leading_axes_and_strides(device):
    layer, wide = shared_layer(ERNIE, device), tokens(QWEN, 12).to(device)
    x = wide[:, 129:385]
    y = layer(x.contiguous())
    assert_same_bits(layer(x), y)
    assert_same_bits(layer(x.T.contiguous().T), y)
    batched = x.contiguous().reshape([3, 4, 256])
    assert_same_bits(layer(batched), y.reshape([3, 4, 256]))
    assert_same_bits(layer(x[0]), layer(x[:1])[0])  # contiguous, but not on 16 bytes
    ids, weights = layer.route(batched)
    assert ids.shape == [3, 4, 3]
    assert_same_bits(
        layer.experts(batched, ids, weights), layer.experts(batched, ids.reshape([12, 3]), weights.reshape([12, 3]))
    )


@pytest.mark.parametrize("count", [4, 8, 300])
@pytest.mark.parametrize("name", ["deepseek", "ragged"])
def test_rubbish_rows_leave_the_others_alone(device, name, count):
    config = CONFIGS[name]
    layer, clean = shared_layer(config, device), array(tokens(config, count))
    dirty = clean.copy()
    dirty[1], dirty[2, ::3] = np.nan, np.inf
    kept = np.r_[0, 3:count]
    expected, actual = (array(layer(tensor(x).to(device)))[kept] for x in (clean, dirty))
    if device == "cpu":  # BLAS sums in an order that depends on the number of rows.
        assert_matches(actual, expected)
    else:
        np.testing.assert_array_equal(actual, expected)
    for ids in layer.route(tensor(dirty).to(device))[0].cpu().numpy():
        assert len(set(ids)) == config.top_k and set(ids) <= set(range(config.num_experts))


@pytest.mark.parametrize("count", PATH_COUNTS)
def test_zero_and_tiny_inputs(device, count):
    x = tensor(np.resize([[0.0], [1e-37]], (count, 1)).repeat(256, axis=1))
    assert np.abs(array(shared_layer(ERNIE, device)(x.to(device)))).max() < 1e-30


@pytest.mark.parametrize("count", PATH_COUNTS)
@pytest.mark.parametrize(("gate", "up", "expected"), [(30, -30, -99.995), (30, 30, 99.995), (-12, 2, -1.4746e-4)])
def test_swiglu_limit(device, count, gate, up, expected):
    config = MoEConfig(128, 128, 2, 1, shared_intermediate_size=128, swiglu_limit=10)
    gate_up, down = np.repeat([gate / 128, up / 128], 128)[:, None].repeat(128, axis=1), np.eye(128)
    weights = (
        tensor(np.zeros((2, 128))),
        tensor([gate_up] * 2),
        tensor([down] * 2),
        tensor([0, 0]),
        tensor(gate_up),
        tensor(down),
    )
    layer = FusedMoE.from_weights(config, *on(device, *weights))
    np.testing.assert_allclose(array(layer(tensor(np.ones((count, 128))).to(device))), 2 * expected, rtol=2**-7)


@pytest.mark.parametrize("count", [2, 77])
def test_the_scaling_factor_spares_the_shared_expert(device, count):
    x = tokens(DEEPSEEK, count, "float32").to(device)
    scaled, plain = (
        shared_layer(DEEPSEEK, device),
        shared_layer(dataclasses.replace(DEEPSEEK, routed_scaling_factor=1), device),
    )
    routed = array(plain.experts(x, *plain.route(x)))
    assert relative_error(array(scaled(x)) - array(plain(x)), 1.5 * routed) < 0.01


def test_routing_corners(device):
    config = MoEConfig(16, 16, 8, 2, "sigmoid", num_groups=2, top_groups=1)
    x = tensor(np.ones((1, 16))).to(device)
    router = tensor(np.repeat([1 / 16, 0], 4)[:, None].repeat(16, axis=1))
    ids, _ = make_layer(config, device, router=router, selection_bias=tensor([-2] * 8)).route(x)
    assert ids.tolist() == [[0, 1]]  # Negative merits still beat a rejected group, and ties go to the lower id.
    silent = make_layer(config, device, router=tensor(np.full((8, 16), -12.5)))
    assert np.isfinite(array(silent.route(x)[1])).all() and np.isfinite(array(silent(x))).all()


@pytest.mark.gpu
@pytest.mark.parametrize("count", COUNTS)
def test_every_run_and_replay_gives_the_same_bits(gpu, count):
    layer, x = shared_layer(RAGGED, gpu), tokens(RAGGED, count).to(gpu)
    other = tokens(RAGGED, count, seed=9).to(gpu)
    first, expected = layer(x), layer(other)
    larger = tokens(RAGGED, 2000).to(gpu)
    paddle.set_device(gpu)
    for y in [layer(x) for _ in range(20)]:
        assert_same_bits(y, first)
    with timing.captured([lambda: layer(x)] * 3) as (graph, outputs):
        layer(larger)
        bystander = paddle.full([1 << 22], 7, "uint8", device=gpu)
        x.copy_(other, True)
        for y in outputs:
            y.fill_(np.nan)
        for _ in range(20):
            graph.replay()
        for y in outputs:
            assert_same_bits(y, expected)
        assert (bystander.cpu().numpy() == 7).all()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 8, 77, 1100])
def test_a_row_does_not_depend_on_the_routing_of_others(gpu, count):
    layer, x, (ids, weights) = shared_layer(QWEN, gpu), tokens(QWEN, count), random_routing(QWEN, count)
    crowded = paddle.tile(ids[-1:], [count, 1])
    spread, together = (layer.experts(*on(gpu, x, choice, weights)) for choice in (ids, crowded))
    assert_same_bits(spread[-1], together[-1])


@pytest.mark.gpu
def test_offsets_past_two_to_the_31(gpu):
    config, period = MoEConfig(7168, 128, 8, 8), 64
    layer, rows = make_layer(config, gpu), tokens(config, period).to(gpu)
    x = paddle.empty([40960 // period, period, 7168], "bfloat16", device=gpu)
    x[:] = rows
    y = layer(x)
    assert_matches(array(y[-1]), array(layer(rows)))
    assert_same_bits(y[-1], y[0])
