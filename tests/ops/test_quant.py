import sys

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import ops, timing
from paddle_moe.reference.quant import RANGE_SWITCH
from tests.equipment.op_checks import (
    NUMPY_TYPES,
    assert_inference_matches_eager,
    assert_same_bits,
    assert_static_matches_eager,
    poison_free_memory,
    replayed,
    to_numpy,
    to_paddle,
)

both_scales = pytest.mark.parametrize("ue8m0", [False, True])
both_dtypes = pytest.mark.parametrize("dtype", ["bfloat16", "float16"])


def activations(shape, dtype="bfloat16", spread=6):
    """Normal values, each block of 128 with a magnitude of its own."""
    rng = np.random.default_rng(0)
    magnitudes = 2 ** rng.uniform(-spread, spread, (*shape[:-1], -(-shape[-1] // 128)))
    return (rng.normal(size=shape) * magnitudes.repeat(128, -1)[..., : shape[-1]]).astype(NUMPY_TYPES[dtype])


def quantized(rows, ue8m0, amax_factor=1):
    num_rows, width = rows.shape
    blocks = np.pad(rows.astype(np.float32), [(0, 0), (0, -width % 128)]).reshape(num_rows, -(-width // 128), 128)
    amax = np.maximum(np.abs(blocks).max(-1, keepdims=True), np.float32(1e-10)) * np.float32(amax_factor)
    if ue8m0:
        exponents = np.ceil(np.log2(np.maximum(amax / np.float32(448), 1e-10).astype(np.float64)))
        values = (blocks / 2**exponents).astype(np.float32)
        scales = np.pad((exponents[..., 0] + 127).astype(np.uint8), [(0, 0), (0, -blocks.shape[1] % 4)]).view("<i4")
    else:
        with np.errstate(over="ignore"):
            values, scales = blocks * np.float32(448) / amax, amax[..., 0] / np.float32(448)
    codes = values.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    return codes.reshape(num_rows, blocks.shape[1] * 128)[:, :width], scales


def masked(shape, counts, dtype="bfloat16", spread=6):
    """An input whose other rows are NaN, and which of its rows are live."""
    x = activations(shape, dtype, spread)
    live = np.arange(shape[1]) < np.array(counts)[:, None]
    x[~live] = np.nan
    return x, live


def assert_quantized(outputs, rows, ue8m0, live=..., amax_factor=1):
    for actual, expected in zip(outputs, quantized(rows, ue8m0, amax_factor), strict=True):
        assert_same_bits((to_numpy(actual) if isinstance(actual, paddle.Tensor) else actual)[live], expected)


def test_a_worked_example(device):
    x = np.zeros((1, 256), ml_dtypes.bfloat16)
    x[0, :3] = 1, -0.5, 0.30078125
    codes, scales = ops.per_token_quant(to_paddle(x, device), 128)
    assert to_numpy(codes)[0, :4].tobytes().hex() == "7ef67000"
    np.testing.assert_allclose(to_numpy(scales), [[1 / 448, 1e-10 / 448]], rtol=1e-7)
    codes, scales = ops.per_token_quant(input=to_paddle(x, device), block_size=128, use_ue8m0=True)
    assert to_numpy(codes)[0, :4].tobytes().hex() == "78f06a00"
    assert list(to_numpy(scales).tobytes()) == [119, 94, 0, 0]


@both_scales
@both_dtypes
@pytest.mark.parametrize("shape", [(1, 128), (5, 448), (3, 500), (7, 1), (2, 643), (33, 768), (9, 7168), (0, 256)])
def test_per_token_quant(device, shape, dtype, ue8m0):
    x = activations(shape, dtype)
    on_device = to_paddle(x, device)
    poison_free_memory(device)
    codes, scales = ops.per_token_quant(on_device, 128, ue8m0)
    assert_quantized([codes, scales], x, ue8m0)
    assert len(x) == 0 or (codes.is_contiguous() and scales.is_contiguous())


@both_scales
@both_dtypes
@pytest.mark.parametrize("amax_factor", [1, 7])
def test_every_finite_value_as_a_blocks_largest(device, amax_factor, dtype, ue8m0, monkeypatch):
    monkeypatch.setenv(RANGE_SWITCH, str(amax_factor - 1))
    infinity = np.array(np.inf, NUMPY_TYPES[dtype]).view(np.uint16)
    overflowing = 3 * 128 if (dtype, amax_factor) == ("bfloat16", 7) else 0
    largest = np.arange(infinity - overflowing, dtype=np.uint16)[:, None]
    rng = np.random.default_rng(0)
    bits = (largest - rng.integers(0, infinity // 16, (len(largest), 128))).clip(0).astype(np.uint16)
    bits[:, 77:78] = largest
    x = (bits | rng.integers(0, 2, bits.shape, np.uint16) << 15).view(NUMPY_TYPES[dtype])
    assert_quantized(ops.per_token_quant(to_paddle(x, device), 128, ue8m0), x, ue8m0, amax_factor=amax_factor)


@both_scales
@pytest.mark.parametrize("tokens", [0, 1, 3, 4, 5, 127])
def test_padded_scales_are_column_major_and_end_in_zeros(device, tokens, ue8m0):
    x = activations((tokens, 768))
    on_device = to_paddle(x, device)
    poison_free_memory(device)
    codes, scales = ops.per_token_quant_padding(on_device, 128, ue8m0)
    expected_codes, expected_scales = quantized(x, ue8m0)
    assert_same_bits(codes, expected_codes)
    assert_same_bits(scales, np.pad(expected_scales, [(0, -tokens % 4), (0, 0)]))
    assert tokens == 0 or scales.strides == [1, scales.shape[0]]


# Light loads for some of the kernel's blocks and for all of them, and heavy ones that go in tiles of 8 rows.
MASKED_CASES = [
    ((3, 6, 640), [6, 0, 3]),
    ((1, 5, 128), [5]),
    ((33, 27, 1664), [27, 8, 27] * 11),
    ((700, 13, 640), [13, 0, 9, 8] * 175),
    ((4, 7, 1536), [-3, 100, 0, 1]),
    ((2, 4, 256), [0, 0]),
    ((2, 0, 256), [0, 0]),
    ((100, 3, 128), [0] * 70 + [1, 2, 3] * 10),
    ((1024, 3, 128), [3, 0, 1, 2] * 256),
]


@both_scales
@pytest.mark.parametrize(("shape", "counts"), MASKED_CASES)
def test_masked_per_token_quant(device, shape, counts, ue8m0):
    x, live = masked(shape, counts)
    inputs = to_paddle(x, device), to_paddle(np.int32(counts), device)
    poison_free_memory(device)
    codes, scales = ops.masked_per_token_quant(*inputs, 128, ue8m0)
    assert_quantized([codes, scales], x[live], ue8m0, live)
    pitch = shape[1] + (-shape[1] % 4 if ue8m0 else 0)
    assert shape[1] == 0 or scales.strides == [scales.shape[2] * pitch, 1, pitch]


@pytest.mark.gpu
def test_more_tiles_than_the_blocks_list_at_once(gpu):
    counts = np.random.default_rng(0).integers(3000, 5001, 90)
    live = np.arange(5000) < counts[:, None]
    rows, chosen = activations((997, 128)), np.arange(live.size).reshape(live.shape) % 997
    outputs = ops.masked_per_token_quant(to_paddle(rows[chosen], gpu), to_paddle(counts, gpu), 128)
    for actual, expected in zip(outputs, quantized(rows, False), strict=True):
        assert_same_bits(to_numpy(actual)[live], expected[chosen[live]])


@both_dtypes
@pytest.mark.parametrize("count_type", [np.int32, np.int64])
@pytest.mark.parametrize("width", [8, 4104, 20488])
def test_masked_swiglu(device, width, count_type, dtype):
    counts = [40, 0, 17]
    x, live = masked((3, 40, 2 * width), counts, dtype, spread=2)
    actual = to_numpy(ops.group_swiglu_with_masked(to_paddle(x, device), to_paddle(count_type(counts), device)))[live]
    gate, up = np.split(x[live].astype(np.float32), 2, axis=1)
    expected = (up * gate / (1 + np.exp(-gate))).astype(x.dtype)
    assert actual.dtype == x.dtype
    # A few float32 ulps carry a value over a rounding boundary, and fp16 has 8 times as many of those.
    steps = np.abs(actual.view(np.int16).astype(int) - expected.view(np.int16))
    assert steps.max() <= 1
    assert steps.mean() <= (1e-4 if dtype == "bfloat16" else 8e-4)


def test_swiglu_of_extreme_gates(device):
    x = np.array([[[-1e4, -100, 0, 100, 1e4, -0.0, 30, -3e38] + [2] * 8]], ml_dtypes.bfloat16)
    x[0, 0, 15] = 0.5
    actual = to_numpy(ops.group_swiglu_with_masked(to_paddle(x, device), to_paddle(np.int32([1]), device)))
    np.testing.assert_array_equal(actual.astype(np.float32)[0, 0], [0, 0, 0, 200, 2 * float(x[0, 0, 4]), 0, 60, 0])


@both_scales
@both_dtypes
@pytest.mark.parametrize(("shape", "counts"), MASKED_CASES[:8])
def test_fused_and_unfused_agree_bit_for_bit(device, shape, counts, dtype, ue8m0):
    x, live = masked((*shape[:2], 2 * shape[2]), counts, dtype, spread=3)
    x, counts = to_paddle(x, device), to_paddle(np.int32(counts), device)
    fused = ops.fused_swiglu_fp8_quant(x, counts, 128, use_ue8m0=ue8m0)
    unfused = ops.masked_per_token_quant(ops.group_swiglu_with_masked(x, counts), counts, 128, ue8m0)
    for actual, expected in zip(fused, unfused, strict=True):
        assert actual.strides == expected.strides
        assert_same_bits(to_numpy(actual)[live], to_numpy(expected)[live])


@both_scales
def test_the_range_switch_is_read_on_every_call(device, ue8m0, monkeypatch):
    x, live = masked((1, 4, 512), [4], spread=2)
    groups, counts = to_paddle(x, device), to_paddle(np.int32([4]), device)
    activated = to_numpy(ops.group_swiglu_with_masked(groups, counts))[0]
    for setting, factor in (("1", 7), ("0", 1), ("-20", 7), ("", 1)):
        monkeypatch.setenv(RANGE_SWITCH, setting)
        assert_quantized(ops.per_token_quant(groups[0], 128, ue8m0), x[0], ue8m0, amax_factor=factor)
        assert_quantized(ops.masked_per_token_quant(groups, counts, 128, ue8m0), x[0], ue8m0, live, factor)
        assert_quantized(ops.fused_mask_swiglu_fp8_quant(groups, counts, 128, ue8m0), activated, ue8m0, live, factor)


@both_scales
def test_rubbish_stays_in_its_block(device, ue8m0):
    x = activations((3, 512))
    dirty = x.copy()
    dirty[1, 130], dirty[1, 131] = np.nan, np.inf
    codes, _ = ops.per_token_quant(to_paddle(dirty, device), 128, ue8m0)
    clean = np.ones(x.shape, bool)
    clean[1, 128:256] = False
    assert_same_bits(to_numpy(codes)[clean], quantized(x, ue8m0)[0][clean])


def test_views_are_read_like_copies(device):
    x = activations((256, 512))
    whole = to_paddle(x, device)
    assert_quantized(ops.per_token_quant(whole[:4, 128:384], 128), x[:4, 128:384], False)
    assert_quantized(ops.per_token_quant(whole.T, 128), x.T, False)
    assert_quantized(
        ops.per_token_quant(whole.flatten()[1:257].reshape([2, 128]), 128), x[0, 1:257].reshape(2, 128), False
    )


@pytest.mark.gpu
def test_a_graph_follows_its_counts(gpu):
    x, live = masked((3, 8, 256), [8, 2, 5])
    groups, counts = to_paddle(x, gpu), to_paddle(np.int32([1, 1, 0]), gpu)
    outputs = replayed(
        gpu,
        lambda: ops.masked_per_token_quant(groups, counts, 128),
        lambda: counts.copy_(to_paddle(np.int32([8, 2, 5]), gpu), True),
    )
    assert_quantized(outputs, x[live], False, live)


@pytest.mark.gpu
@pytest.mark.parametrize("width", [256, 40960])
def test_counts_that_the_previous_kernel_writes(gpu, width):
    x, live = masked((3, 40, width), [33, 0, 40])
    groups, ids = to_paddle(x, gpu), to_paddle(np.ones((80_000, 1), np.int64), gpu)
    later = to_paddle(np.int64([0] * 33 + [2] * 40 + [-1] * 79_927)[:, None], gpu)

    def count_and_quantize():
        return ops.masked_per_token_quant(groups, ops.count_tokens_per_expert_func(ids, 3)[0], 128)

    paddle.set_device(gpu)
    # In a graph the quantiser starts before the counting ends, and finds the counts of the previous replay.
    with timing.captured([count_and_quantize]) as (graph, outputs):
        graph.replay()
        ids.copy_(later, True)
        graph.replay()
        assert_quantized(outputs[0], x[live], False, live)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(gpu):
    rows = activations((2, 8192), spread=2)
    x = paddle.empty([130, 4096, 8192], "bfloat16", device=gpu)
    x[129, :2] = to_paddle(rows, gpu)
    counts = to_paddle(np.int32([0] * 129 + [2]), gpu)
    activated = to_numpy(ops.group_swiglu_with_masked(to_paddle(rows[None], gpu), counts[129:]))[0]
    assert_same_bits(ops.group_swiglu_with_masked(x, counts)[129, :2], activated)
    assert_quantized([y[129, :2] for y in ops.fused_mask_swiglu_fp8_quant(x, counts, 128)], activated, False)
    assert_quantized([y[129, :2] for y in ops.masked_per_token_quant(x, counts, 128)], rows, False)
    assert_quantized([y[-4096:-4094] for y in ops.per_token_quant(x.reshape([-1, 8192]), 128)], rows, False)


def traceable_calls():
    rows, groups = to_paddle(activations((5, 640))), to_paddle(activations((2, 5, 1280), spread=2))
    counts = to_paddle(np.int32([5, 2]))
    short_rows = to_paddle(activations((5, 200)))

    def dense(x):
        return ops.per_token_quant(x, 128) + ops.per_token_quant(x, 128, True)

    def padded(x):
        return ops.per_token_quant_padding(x, 128) + ops.per_token_quant_padding(x, 128, True)

    def grouped(x, counts):
        plain, fused = ops.masked_per_token_quant(x, counts, 128), ops.fused_mask_swiglu_fp8_quant(x, counts, 128, True)
        return [*plain, *fused, ops.group_swiglu_with_masked(x, counts)]

    return {
        "dense": (dense, [short_rows], [0]),
        "padded": (padded, [rows], [0]),
        "grouped": (grouped, [groups, counts], [1, None]),
    }


@pytest.mark.parametrize("name", ["dense", "padded", "grouped"])
def test_to_static(name):
    assert_static_matches_eager(*traceable_calls()[name])


@pytest.mark.parametrize(("name", "open_axis"), [("dense", 0), ("padded", 0), ("grouped", 1)])
def test_registered_inference(kernels, name, open_axis, monkeypatch):
    for shape in assert_inference_matches_eager(*traceable_calls()[name], monkeypatch):
        assert [size == -1 for size in shape] == [axis == open_axis for axis in range(len(shape))]


@pytest.mark.gpu
@both_scales
def test_registered_ops_return_row_major_scales(gpu, ue8m0):
    x, live = masked((2, 5, 640), [5, 2])
    inputs = to_paddle(x, gpu), to_paddle(np.int32([5, 2]), gpu)
    codes, scales = paddle._C_ops._run_custom_op("paddle_moe_masked_quant", *inputs, False, ue8m0)
    assert scales.is_contiguous()
    assert_quantized([codes, scales], x[live], ue8m0, live)


def zeros(*shape, dtype="bfloat16"):
    return paddle.zeros(shape, dtype)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: ops.per_token_quant(zeros(2, 128), 64), ValueError, "block_size must be 128, not 64"),
        (lambda: ops.per_token_quant(zeros(2, 128, dtype="float32"), 128), TypeError, "input must be bfloat16 or"),
        (lambda: ops.per_token_quant(zeros(128), 128), ValueError, "input must have shape"),
        (lambda: ops.per_token_quant_padding(zeros(2, 448), 128), ValueError, "multiple of 128, not 448"),
        (lambda: ops.masked_per_token_quant(zeros(2, 1, 128), zeros(3, dtype="int32"), 128), ValueError, "recv_expert"),
        (lambda: ops.group_swiglu_with_masked(zeros(2, 1, 24), zeros(2, dtype="int32")), ValueError, "multiple of 16"),
        (lambda: ops.group_swiglu_with_masked(zeros(2, 1, 16), [1, 1]), TypeError, "token_nums_per_expert"),
        (lambda: ops.fused_swiglu_fp8_quant(zeros(2, 1, 384), zeros(2, dtype="int32"), 128), ValueError, "of 256"),
    ],
)
@pytest.mark.parametrize("with_kernels", [False, True])
def test_bad_arguments(call, error, message, with_kernels, request, monkeypatch):
    # Once the kernels are loaded, the checks try a quicker way first.
    if with_kernels:
        request.getfixturevalue("kernels")
    else:
        monkeypatch.delitem(sys.modules, "paddle_moe._kernels", raising=False)
    with pytest.raises(error, match=message):
        call()


def test_backward_fails_instead_of_skipping_the_op():
    x = zeros(1, 1, 16)
    x.stop_gradient = False
    output = ops.group_swiglu_with_masked(x, paddle.ones([1], "int32"))
    with pytest.raises(Exception, match="no gradients"):
        output.astype("float32").sum().backward()


@pytest.mark.gpu
def test_counts_on_another_device(gpu):
    with pytest.raises(ValueError, match="recv_expert_count is on"):
        ops.masked_per_token_quant(zeros(2, 1, 128).to(gpu), zeros(2, dtype="int32"), 128)
