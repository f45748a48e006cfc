"""Narrow experts in large batches, where the combine runs beside down and takes a slab of columns at a time."""

import dataclasses
import functools

import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig, timing
from paddle_moe.formats import FORMATS
from tests.equipment import probes
from tests.equipment.moe_cases import array, assert_matches, float_weights, random_routing, shared_layer, tokens
from tests.equipment.op_checks import assert_same_bits

COUNT, PART = 1999, 500
ROUTED = MoEConfig(2048, 128, 80, 8)
# A wide shared expert makes many pairs out of few weights.
TWO_BLOCKS = MoEConfig(768, 256, 10, 1, shared_intermediate_size=19 * 256 - 16)
CASES = {
    "one block": (ROUTED, "fp8"),
    "two blocks": (TWO_BLOCKS, "fp8"),
    "part of a third block": (MoEConfig(1024, 320, 20, 2, shared_intermediate_size=14 * 384), "fp8_channel"),
    "four blocks": (MoEConfig(1536, 512, 10, 1, shared_intermediate_size=9 * 512, shared_gate=True), "fp8_ue8m0"),
    "biases, which keep the tiled kernel": (dataclasses.replace(TWO_BLOCKS, expert_bias=True), "fp8"),
}


def slab_stages(kernels, config, count, weight_format="fp8", portable=False):
    shape = config.top_k, config.num_experts, config.hidden_size, config.intermediate_size
    encoding = FORMATS[weight_format].encoding
    return kernels.moe_plan(count, *shape, config.shared_intermediate_size, encoding, portable, 132)["slab_stages"]


@functools.cache
def invariant_layer(config, weight_format, device):
    weights = {name: value.to(device) for name, value in float_weights(config).items()}
    return FusedMoE.from_weights(config, **weights, weight_format=weight_format, batch_invariant=True)


def in_parts(function, *tensors):
    parts = [function(*(each[start : start + PART] for each in tensors)) for start in range(0, COUNT, PART)]
    return np.concatenate([array(part) for part in parts])


def test_the_cases_take_slabs_and_their_parts_do_not(kernels):
    assert {slab_stages(kernels, config, COUNT, name) for config, name in CASES.values()} == {2, 3, 4}
    assert {slab_stages(kernels, config, PART, name) for config, name in CASES.values()} == {0}


def test_only_narrow_fp8_experts_whose_slabs_fit_in_l2_take_them(kernels):
    rank = MoEConfig(7168, 256, 256, 8, shared_intermediate_size=256)
    assert [slab_stages(kernels, rank, count) > 0 for count in (400, 430, 5400, 5500)] == [False, True, True, False]
    assert slab_stages(kernels, rank, 2048, "nvfp4") == slab_stages(kernels, rank, 2048, portable=True) == 0
    for change in ({"intermediate_size": 528}, {"hidden_size": 7152}, {"num_experts": 64}):
        assert slab_stages(kernels, dataclasses.replace(rank, **change), 2048) == 0


@pytest.mark.gpu
@pytest.mark.parametrize("case", CASES)
def test_slabs_give_the_bits_of_whole_rows(gpu, case):
    config, weight_format = CASES[case]
    layer, x = invariant_layer(config, weight_format, gpu), tokens(config, COUNT).to(gpu)
    with probes.fenced(gpu):
        plain, fused = array(layer(x)), array(layer(x, residual=x, scale=0.5))
    np.testing.assert_array_equal(plain, in_parts(layer, x))
    np.testing.assert_array_equal(fused, in_parts(lambda part: layer(part, residual=part, scale=0.5), x))
    assert_matches(plain[-8:], array(shared_layer(config, weight_format=weight_format)(x[-8:].cpu())))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["float16", "float32"])
@pytest.mark.parametrize("routing", ["some slots empty", "all slots empty", "one expert"])
def test_slabs_take_any_routing(gpu, routing, dtype):
    ids, weights = random_routing(ROUTED, COUNT)
    chosen = {"some slots empty": np.where(ids.numpy() % 3, ids.numpy(), -1), "all slots empty": -1, "one expert": 7}
    ids = paddle.to_tensor(np.broadcast_to(chosen[routing], ids.shape).copy(), place="cpu")
    layer = invariant_layer(ROUTED, "fp8", gpu)
    arguments = [each.to(gpu) for each in (tokens(ROUTED, COUNT, dtype), ids, weights)]
    with probes.fenced(gpu):
        y = array(layer.experts(*arguments))
    assert np.isfinite(y).all() and y.any() == (routing != "all slots empty")
    np.testing.assert_array_equal(y, in_parts(layer.experts, *arguments))


@pytest.mark.gpu
def test_the_combine_never_reads_the_rows_of_the_call_before(gpu):
    layer = invariant_layer(TWO_BLOCKS, "fp8", gpu)
    batches = [tokens(TWO_BLOCKS, COUNT, seed=seed).to(gpu) for seed in range(4)]
    expected = [in_parts(layer, x) for x in batches]
    paddle.set_device(gpu)
    with timing.captured([functools.partial(layer, x) for x in batches]) as (graph, outputs):
        for _ in range(20):
            graph.replay()
            for y, values in zip(outputs, expected, strict=True):
                np.testing.assert_array_equal(array(y), values)


@pytest.mark.gpu
def test_slabs_finish_when_another_kernel_holds_most_sms(gpu):
    layer, x = invariant_layer(TWO_BLOCKS, "fp8", gpu), tokens(TWO_BLOCKS, COUNT).to(gpu)
    paddle.set_device(gpu)
    expected = layer(x)
    paddle.device.synchronize()
    with probes.sms_held(spared=16):
        y = layer(x)
        paddle.device.current_stream(gpu).synchronize()
    assert_same_bits(y, expected)
