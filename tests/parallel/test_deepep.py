"""DeepEP's two layouts, rebuilt in NumPy from its documented behaviour: eight ranks against the whole layer."""

import functools

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig
from tests.equipment.moe_cases import array, assert_matches, own_backend, random_routing, tensor, tokens
from tests.equipment.op_checks import assert_same_bits
from tests.equipment.parallel_cases import SCARCE, constructor_arguments, whole_layer
from tests.equipment.played_ranks import played_groups

RANKS, LOCAL = 8, 2
# Five blocks of hidden leave a ue8m0 word partly used.
CONFIG = MoEConfig(640, 208, RANKS * LOCAL, 3, swiglu_limit=1.5)
NAN_CODE = 0x7F


@functools.cache
def shard(rank, device, config=CONFIG, parallel="expert", weight_format="fp8"):
    arguments = constructor_arguments(config, device, weight_format)
    return FusedMoE.from_weights.__wrapped__(
        FusedMoE, config, **arguments, group=played_groups(RANKS)[rank], parallel=parallel
    )


@functools.cache
def traffic(count, ue8m0):
    """All ranks' tokens as codes and scales, the same as bf16, and their routing. The last rank gets nothing.

    Each block's largest code is 448, so the whole layer quantises the bf16 values to these very codes.
    """
    blocks = array(tokens(CONFIG, count)).reshape(count, -1, 128)
    amax = np.abs(blocks).max(axis=2, keepdims=True)
    codes, exponents = (blocks * (448 / amax)).astype(ml_dtypes.float8_e4m3fn), np.ceil(np.log2(amax / 448))
    x = tensor((codes.astype(np.float32) * 2**exponents).reshape(count, -1))
    scales = (2 ** exponents[..., 0]).astype(np.float32)
    if ue8m0:
        spare = [(0, 0), (0, -scales.shape[1] % 4)]
        scales = np.pad((exponents[..., 0] + 127).astype(np.uint8), spare, constant_values=255).view(np.int32)
    ids, weights = (values.numpy() for values in random_routing(CONFIG, count))
    return codes.view(np.uint8).reshape(count, -1), scales, x, np.where(ids < (RANKS - 1) * LOCAL, ids, -1), weights


def on(device, values):
    return paddle.to_tensor(np.ascontiguousarray(values), place="cpu").to(device)


def assert_equals_whole_layer(total, device, x, ids, weights):
    assert_matches(
        total, array(whole_layer(CONFIG, device).experts(x.to(device), on(device, ids), on(device, weights)))
    )


@pytest.mark.parametrize("kind", ["float32", "column-major", "ue8m0", "bf16"])
def test_normal_mode(device, kind):
    codes, scales, x, ids, weights = traffic(90 if device == "cpu" else 1500, kind == "ue8m0")
    total = np.zeros(x.shape, np.float32)
    for rank in range(RANKS):
        local = ids // LOCAL == rank
        rows = local.any(axis=1)
        recv_scales = (
            on(device, scales[rows].T).T if kind == "column-major" and rows.any() else on(device, scales[rows])
        )
        recv_x = paddle.to_tensor(codes[rows].view(np.int8), place="cpu").view("float8_e4m3fn").to(device), recv_scales
        y = shard(rank, device).deepep_normal(
            tensor(array(x)[rows]).to(device) if kind == "bf16" else recv_x,
            on(device, np.where(local, ids % LOCAL, -1)[rows]),
            on(device, (weights * local)[rows]),
        )
        assert (y.shape, y.dtype) == ([rows.sum(), CONFIG.hidden_size], paddle.bfloat16)
        total[rows] += array(y)
    assert_equals_whole_layer(total, device, x, ids, weights)


def skip_on_portable(device):
    if device != "cpu" and own_backend(device) == "portable":
        pytest.skip("the portable backend has no low-latency layout")


def low_latency_dispatch(device, codes, scales, ids, rank, capacity):
    """Live rows come first, and the rest is NaN. Scales are column-major within an expert."""
    pairs = [np.nonzero(ids == rank * LOCAL + expert) for expert in range(LOCAL)]
    recv_codes = np.full((LOCAL, capacity, codes.shape[1]), NAN_CODE, np.uint8)
    recv_scales = np.full((LOCAL, scales.shape[1], capacity), -1, np.int32).view(scales.dtype)
    for expert, (rows, _) in enumerate(pairs):
        recv_codes[expert, : len(rows)], recv_scales[expert, :, : len(rows)] = codes[rows], scales[rows].T
    recv_x = on(device, recv_codes).view("float8_e4m3fn"), on(device, recv_scales).transpose([0, 2, 1])
    return recv_x, on(device, np.array([len(rows) for rows, _ in pairs], np.int32)), pairs


def add_weighted(total, y, pairs, weights):
    for results, (rows, slots) in zip(array(y), pairs, strict=True):
        total[rows] += weights[rows, slots, None] * results[: len(rows)]


@pytest.mark.parametrize(
    ("ue8m0", "capacity", "expected_rows"),
    [(False, 0, 128), (True, 0, 8), (True, 4, 64), (False, 0, 300), (False, 0, 400)],
)
def test_low_latency_mode(device, ue8m0, capacity, expected_rows):
    """The hints and the capacity that is no multiple of 8 reach every tile height, in one launch and in two."""
    skip_on_portable(device)
    count = 96 if device == "cpu" else 800
    codes, scales, x, ids, weights = traffic(count, ue8m0)
    total = np.zeros(x.shape, np.float32)
    for rank in range(RANKS):
        recv_x, counts, pairs = low_latency_dispatch(device, codes, scales, ids, rank, count // 2 + capacity)
        y = shard(rank, device).deepep_low_latency(recv_x, counts, expected_rows)
        assert (y.shape, y.dtype) == (recv_x[0].shape, paddle.bfloat16)
        add_weighted(total, y, pairs, weights)
    assert_equals_whole_layer(total, device, x, ids, weights)


def test_the_ue8m0_format_keeps_its_own_rounding(device):
    """With float32 scales for SwiGLU's output, the result would be outside the tolerance."""
    skip_on_portable(device)
    codes, scales, x, ids, weights = traffic(96, True)
    layer, local = shard(0, device, weight_format="fp8_ue8m0"), np.where(ids < LOCAL, ids, -1)
    whole = whole_layer(CONFIG, device, "fp8_ue8m0")
    expected = array(whole.experts(x.to(device), on(device, local), on(device, weights)))
    recv_x = on(device, codes).view("float8_e4m3fn"), on(device, scales)
    assert_matches(array(layer.deepep_normal(recv_x, on(device, local), on(device, weights))), expected)
    recv_x, counts, pairs = low_latency_dispatch(device, codes, scales, ids, 0, 48)
    total = np.zeros_like(expected)
    add_weighted(total, layer.deepep_low_latency(recv_x, counts), pairs, weights)
    assert_matches(total, expected)


def test_wild_counts_are_clamped_and_an_engines_own_tensors_serve(device):
    skip_on_portable(device)
    codes, scales, *_ = traffic(96, False)
    recv_x = on(device, codes.reshape(LOCAL, 48, -1)).view("float8_e4m3fn"), on(device, scales.reshape(LOCAL, 48, -1))
    config = MoEConfig(CONFIG.hidden_size, 128, LOCAL, 1)
    tensors = [value for name, value in whole_layer(config, device).state_dict().items() if "proj" in name]
    engine = FusedMoE.from_quantized(config, *tensors)
    wild, tame = (
        engine.deepep_low_latency(recv_x, on(device, np.array(counts, np.int32))) for counts in ([1 << 30, -5], [48, 0])
    )
    assert_same_bits(wild[0], tame[0])
    assert np.abs(array(tame[0])).max(axis=1).min() > 0


def test_refusals():
    codes, scales, x, ids, weights = traffic(96, False)
    pair = on("cpu", codes).view("float8_e4m3fn"), on("cpu", scales)
    routing, layer = (on("cpu", ids), on("cpu", weights)), shard(0, "cpu")
    masked, counts = [part.reshape([LOCAL, 48, -1]) for part in pair], paddle.zeros([LOCAL], "int32")

    @paddle.jit.to_static(full_graph=True)
    def traced(rows):
        return layer.deepep_normal(rows, *routing)

    for call, error, message in [
        (lambda: traced(pair), ValueError, "static graph"),
        (lambda: traced(x), ValueError, "static graph"),
        (lambda: layer.deepep_normal(pair[:1], *routing), TypeError, "must be a pair"),
        (lambda: layer.deepep_normal((x, pair[1]), *routing), TypeError, "codes must be float8_e4m3fn"),
        (
            lambda: layer.deepep_normal((pair[0], pair[1][:, :4]), *routing),
            ValueError,
            r"scales must have shape \[96, 5",
        ),
        (lambda: layer.deepep_normal(pair, routing[0][:5], routing[1]), ValueError, "recv_topk_idx must have shape"),
        (lambda: layer.deepep_normal(pair, routing[0], routing[1][:, :2]), ValueError, "recv_topk_weights must have"),
        (lambda: layer.deepep_low_latency(pair, counts), ValueError, r"must have shape \[2, capacity, 640\]"),
        (lambda: layer.deepep_low_latency(masked, counts[:1]), ValueError, "recv_count must have shape"),
        (lambda: layer.deepep_low_latency(masked, counts, -1), ValueError, "expected_rows must be at least 0"),
        (lambda: shard(0, "cpu", SCARCE, "tensor").deepep_normal(pair, *routing), ValueError, "whole experts"),
        (lambda: shard(0, "cpu", SCARCE).deepep_normal(pair, *routing), ValueError, "multiple of 8 ranks, not 3"),
        (
            lambda: shard(0, "cpu", weight_format="int8").deepep_normal(pair, *routing),
            ValueError,
            "'int8' takes no FP8",
        ),
    ]:
        with pytest.raises(error, match=message):
            call()
