"""The experts on an engine's own FP8 tensors, against float64 products of the dequantised weights."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig, ops
from tests.equipment.moe_cases import relative_error
from tests.equipment.op_checks import assert_same_bits, replayed, to_numpy, to_paddle
from tests.ops.test_deep_gemm import operand, to_device

EXPERTS, HIDDEN = 4, 256
# The oracle rounds both products' inputs to FP8 too, but a bf16 rounding before that can move a code by a step.
BOUND = 0.05
LAYOUTS = pytest.mark.parametrize(
    ("width", "packed"), [(128, False), (64, False), (192, False), (320, False), (80, False), (128, True), (192, True)]
)


def engine_weights(device, width, packed=False, seed=0):
    """A scale block of gate and up straddles the two unless the width fills whole blocks."""
    shapes = (EXPERTS, 2 * width, HIDDEN), (EXPERTS, HIDDEN, width)
    operands = [operand(shape, 128, seed + index, packed) for index, shape in enumerate(shapes)]
    tensors = [tensor for *stored, _ in operands for tensor in to_device(*stored, device, column_major=packed)]
    return tensors, [*(values for *_, values in operands), packed]


def in_fp8(rows, ue8m0):
    blocks = np.split(rows.astype(np.float64), range(128, rows.shape[-1], 128), axis=-1)
    scales = [abs(block).max(axis=-1, keepdims=True) / 448 for block in blocks]
    scales = [2 ** np.ceil(np.log2(scale)) if ue8m0 else scale for scale in scales]
    codes = [(block / scale).astype(ml_dtypes.float8_e4m3fn) for block, scale in zip(blocks, scales, strict=True)]
    return np.concatenate([code.astype(np.float64) * scale for code, scale in zip(codes, scales, strict=True)], -1)


def every_expert(x, gate_up, down, ue8m0):
    """[experts, tokens, hidden]"""
    both = (in_fp8(x, ue8m0) @ gate_up.swapaxes(1, 2)).astype(ml_dtypes.bfloat16).astype(np.float64)
    gate, up = np.split(both, 2, axis=2)
    return in_fp8((gate / (1 + np.exp(-gate)) * up).astype(ml_dtypes.bfloat16), ue8m0) @ down.swapaxes(1, 2)


def routed_tokens(count):
    rng = np.random.default_rng(count)
    ids = np.argsort(rng.random((count, EXPERTS + 1)))[:, :3] - 1
    x = (rng.standard_normal((count, HIDDEN)) / 16).astype(ml_dtypes.bfloat16)
    return x, ids, rng.uniform(0.2, 1, ids.shape).astype(np.float32)


def weighted_sum(x, ids, weights, matrices):
    terms = every_expert(x, *matrices)[ids, np.arange(len(x))[:, None]]
    return np.einsum("tk,tkh->th", weights * (ids >= 0), terms)


def assert_rows_close(actual, expected):
    assert relative_error(actual.astype(np.float64), expected, axis=-1).max() < BOUND


@LAYOUTS
@pytest.mark.parametrize(
    ("count", "quantized"), [(1, False), (3, False), (40, False), (90, False), (150, False), (40, True)]
)
def test_any_width_and_either_kind_of_scale(device, width, packed, count, quantized):
    (tensors, matrices), (x, ids, weights) = engine_weights(device, width, packed), routed_tokens(count)
    tokens = ops.per_token_quant(to_paddle(x, device), 128, packed) if quantized else to_paddle(x, device)
    choices = to_paddle(ids.astype(np.int32 if quantized else np.int64), device), to_paddle(weights, device)
    assert_rows_close(to_numpy(ops.fp8_experts(tokens, *choices, *tensors)), weighted_sum(x, ids, weights, matrices))


def test_the_bound_rejects_scales_that_start_anew_at_up():
    (gate_up, scale, *down), matrices = engine_weights("cpu", 192)
    x, ids, weights = routed_tokens(20)
    anew = to_numpy(scale)[:, [0, 1, 1, 2]].repeat(128, 1).repeat(128, 2)
    matrices[0] = to_numpy(gate_up).astype(np.float64) * np.concatenate([anew[:, :192], anew[:, 256:448]], axis=1)
    actual = to_numpy(ops.fp8_experts(*map(to_paddle, (x, ids, weights)), gate_up, scale, *down))
    with pytest.raises(AssertionError):
        assert_rows_close(actual, weighted_sum(x, ids, weights, matrices))


@LAYOUTS
def test_masked(device, width, packed):
    (tensors, matrices), counts = engine_weights(device, width, packed), np.int32([5, 0, 12, 1])
    x, live = routed_tokens(EXPERTS * 12)[0].reshape(EXPERTS, 12, HIDDEN), np.arange(12) < counts[:, None]
    given = to_paddle(counts, device)
    rows = ops.masked_per_token_quant(to_paddle(x, device), given, 128, packed)
    assert_rows_close(to_numpy(ops.fp8_masked_experts(rows, given, *tensors))[live], every_expert(x, *matrices)[live])


def test_whole_blocks_give_the_layer_s_bits(device):
    tensors, inputs = engine_weights(device, 128)[0], [to_paddle(value, device) for value in routed_tokens(9)]
    layer = FusedMoE.from_quantized(MoEConfig(HIDDEN, 128, EXPERTS, 3), *tensors)
    assert_same_bits(ops.fp8_experts(*inputs, *tensors), layer.experts(*inputs))


@pytest.mark.parametrize("width", [128, 192])
def test_a_call_follows_memory_that_the_engine_swaps(device, width):
    (tensors, _), (trained, matrices) = (engine_weights(device, width, seed=seed) for seed in (0, 7))
    inputs = [to_paddle(value, device) for value in routed_tokens(9)]
    ops.fp8_experts(*inputs, *tensors)
    for tensor in tensors:
        tensor._clear_data()
    with pytest.raises(ValueError, match="gate_up must hold weights"):
        ops.fp8_experts(*inputs, *tensors)
    for old, new in zip(tensors, trained, strict=True):
        new._share_buffer_to(old)
    assert_rows_close(to_numpy(ops.fp8_experts(*inputs, *tensors)), weighted_sum(*routed_tokens(9), matrices))


@pytest.mark.gpu
@LAYOUTS
def test_a_graph_follows_weights_written_in_place(gpu, width, packed):
    (tensors, _), (trained, matrices) = (engine_weights(gpu, width, packed, seed) for seed in (0, 7))
    inputs = [to_paddle(value, gpu) for value in routed_tokens(9)]

    def update():
        for old, new in zip(tensors, trained, strict=True):
            old, new = (each if each.is_contiguous() else each.mT for each in (old, new))
            old.copy_(new, True)

    (actual,) = replayed(gpu, lambda: ops.fp8_experts(*inputs, *tensors), update)
    assert_rows_close(actual, weighted_sum(*routed_tokens(9), matrices))


def test_to_static_runs_it_between_graphs():
    inputs, tensors = list(map(to_paddle, routed_tokens(5))), engine_weights("cpu", 192)[0]

    def experts(x, ids, weights):
        return ops.fp8_experts(x, ids, weights, *tensors)

    assert_same_bits(paddle.jit.to_static(experts, full_graph=False, backend=None)(*inputs), experts(*inputs))
