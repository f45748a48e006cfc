"""The int8 MoE operators against NumPy, and the converter against Paddle's own quantiser."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import ops
from tests.equipment.moe_cases import relative_error
from tests.equipment.op_checks import (
    assert_inference_matches_eager,
    assert_same_bits,
    input_specs,
    poison_free_memory,
    replayed,
    to_numpy,
    to_paddle,
)

BF16 = ml_dtypes.bfloat16
EXPERTS, HIDDEN, WIDTH, METHOD = 6, 144, 80, "weight_only_int8"


def normal(*shape, dtype=BF16, size=1.0):
    return (np.random.default_rng(sum(shape)).standard_normal(shape) * size).astype(dtype)


def wide(values):
    return (to_numpy(values) if isinstance(values, paddle.Tensor) else values).astype(np.float32)


def on(device, *arrays):
    return [None if array is None else to_paddle(array, device) for array in arrays]


def softmax(logits):
    return np.exp(logits) / np.exp(logits).sum(axis=-1, keepdims=True)


def make_weights(biased=True):
    """In the order of `moe_expert_ffn`'s arguments."""
    generator = np.random.default_rng(0)
    shapes = (EXPERTS, 2 * WIDTH, HIDDEN), (EXPERTS, HIDDEN, WIDTH)
    codes = [generator.integers(-128, 128, shape, np.int8) for shape in shapes]
    scales = [generator.uniform(5e-4, 2e-3, shape[:2]).astype(BF16) for shape in shapes]
    return [*codes, normal(EXPERTS, 2 * WIDTH) if biased else None, *scales]


def numpy_ffn(rows, experts, gate_up, down, bias, gate_up_scale, down_scale):
    both = np.einsum("rk,rnk->rn", wide(rows), wide(gate_up)[experts]) * wide(gate_up_scale)[experts]
    gate, up = np.split(wide((both if bias is None else both + wide(bias)[experts]).astype(BF16)), 2, axis=1)
    hidden = wide((up * gate / (1 + np.exp(-gate))).astype(BF16))
    return np.einsum("rk,rnk->rn", hidden, wide(down)[experts]) * wide(down_scale)[experts]


@pytest.mark.parametrize("tokens", [0, 1, 300])
@pytest.mark.parametrize("mode", ["softmax", "bias", "scores", "groups"])
def test_dispatch(device, mode, tokens):
    x, logits = normal(tokens, HIDDEN), normal(tokens, EXPERTS, dtype=np.float32) - 5
    bias = normal(EXPERTS, dtype=np.float32, size=0.2) if mode == "bias" else None
    scores = logits if mode == "scores" else softmax(logits)
    ids = np.argsort(-scores - (0 if bias is None else bias))[:, :2]
    if mode == "groups":
        scores = softmax(logits.reshape(tokens, 2, 3)).reshape(logits.shape)
        ids = logits.reshape(tokens, 2, 3).argmax(axis=2) + np.array([0, 3])
    outputs = ops.moe_expert_dispatch(*on(device, x, logits, bias), None, 2, mode == "groups", METHOD, mode == "scores")
    order = np.argsort(ids.ravel(), kind="stable")
    assert_same_bits(outputs[0], x[order // 2])
    np.testing.assert_allclose(to_numpy(outputs[3]), np.take_along_axis(scores, ids, 1), 1e-5)
    expected = (
        np.bincount(ids.ravel(), minlength=EXPERTS).cumsum(),
        order.argsort().reshape(tokens, 2).T,
        ids,
        ids.ravel()[order],
    )
    for index, value in zip((1, 2, 4, 5), expected, strict=True):
        assert_same_bits(outputs[index], np.ascontiguousarray(value, np.int32))


@pytest.mark.parametrize(("biased", "index_type"), [(True, np.int32), (False, np.int64)])
def test_ffn(device, biased, index_type):
    counts, weights = [1, 0, 150, 64, 9, 0], make_weights(biased)
    rows = normal(sum(counts), HIDDEN)
    given = to_paddle(rows, device)
    poison_free_memory(device)
    output = ops.moe_expert_ffn(given, *on(device, np.cumsum(counts, dtype=index_type), *weights), layout="plain")
    assert (
        relative_error(wide(output), numpy_ffn(rows, np.repeat(range(EXPERTS), counts), *weights), axis=1).max() < 0.006
    )
    assert_same_bits(given, rows)


@pytest.mark.gpu
def test_ends_that_do_not_ascend_stay_in_bounds(gpu):
    rows, weights = normal(500, HIDDEN), make_weights()
    ops.moe_expert_ffn(*on(gpu, rows, np.int32([1 << 30, -9, 500, 0, 499, 3]), *weights), layout="plain")
    output = ops.moe_expert_ffn(*on(gpu, rows, np.int32([900] * 6), *weights), layout="plain")
    assert relative_error(wide(output), numpy_ffn(rows, np.zeros(500, int), *weights)) < 0.006


@pytest.mark.parametrize(("dtype", "biased", "normalize"), [(BF16, True, True), (np.float16, False, False)])
def test_reduce(device, dtype, biased, normalize):
    generator = np.random.default_rng(0)
    rows, bias = normal(60, 1032, dtype=dtype), normal(EXPERTS, 1032, dtype=dtype) if biased else None
    places, ids = (
        generator.permutation(60).reshape(3, 20).astype(np.int32),
        generator.integers(0, EXPERTS, (20, 3), np.int32),
    )
    weights = generator.random((20, 3), np.float32)
    weights[4] = 0
    terms = wide(rows)[places.T] + (wide(bias)[ids] if biased else 0)
    expected = (
        2.5 * np.einsum("tj,tjh->th", weights, terms) / (weights.sum(1, keepdims=True).clip(1e-30) if normalize else 1)
    )
    output = ops.moe_expert_reduce(*on(device, rows, weights, places, ids, bias), normalize, 2.5)
    assert to_numpy(output).dtype == dtype
    np.testing.assert_allclose(wide(output), expected, rtol=2**-8, atol=1e-5)


def fused(x, router, gate_up, down, bias, gate_up_scale, down_scale, down_bias):
    return ops.fused_expert_moe(
        x, router, gate_up, down, bias, gate_up_scale, down_bias, down_scale, METHOD, 2, True, False, layout="plain"
    )


def fused_inputs(*shape):
    return [
        normal(*shape, HIDDEN),
        normal(HIDDEN, EXPERTS, dtype=np.float32, size=0.1),
        *make_weights(),
        normal(EXPERTS, HIDDEN, size=0.1),
    ]


@pytest.mark.parametrize("shape", [(0,), (3, 25)])
def test_fused_expert_moe(device, shape):
    x, router, *weights, down_bias = inputs = fused_inputs(*shape)
    rows = x.reshape(-1, HIDDEN)
    scores = softmax(wide(rows) @ router)
    ids = np.argsort(-scores)[:, :2]
    chosen = np.take_along_axis(scores, ids, 1)
    terms = [chosen[:, [j]] * (numpy_ffn(rows, ids[:, j], *weights) + wide(down_bias)[ids[:, j]]) for j in range(2)]
    output = fused(*on(device, *inputs))
    assert output.shape == list(x.shape)
    assert relative_error(wide(output).reshape(rows.shape), sum(terms) / chosen.sum(1, keepdims=True)) < 0.006


def three_steps(x, logits, *weights):
    rows, ends, places, scores, ids, _ = ops.moe_expert_dispatch(x, logits, None, None, 2)
    return [
        ops.moe_expert_reduce(ops.moe_expert_ffn(rows, ends, *weights, layout="plain"), scores, places, ids),
        rows,
        ends,
        places,
        ids,
    ]


@pytest.mark.gpu
def test_a_graph_follows_new_routing(gpu):
    logits = normal(90, EXPERTS, dtype=np.float32)
    other, x, first, *weights = on(gpu, -logits, normal(90, HIDDEN), logits, *make_weights())
    expected = three_steps(x, other, *weights)[0]
    assert_same_bits(
        replayed(gpu, lambda: three_steps(x, first, *weights), lambda: first.copy_(other, True))[0], expected
    )


def test_static_graphs(kernels, monkeypatch):
    inputs = on("cpu", *fused_inputs(7))
    static = paddle.jit.to_static(fused, input_specs(inputs, [0] + [None] * 7), full_graph=True, backend=None)
    assert_same_bits(static(*inputs), fused(*inputs))
    inputs = on("cpu", normal(7, HIDDEN), normal(7, EXPERTS, dtype=np.float32), *make_weights())
    assert_inference_matches_eager(three_steps, inputs, [0, 0] + [None] * 5, monkeypatch)


def test_bad_arguments_are_refused():
    x, logits, ends, *weights = on(
        "cpu", normal(4, HIDDEN), normal(4, EXPERTS, dtype=np.float32), np.int32([4] * 6), *make_weights()
    )
    for call, error, words in [
        (lambda: ops.moe_expert_dispatch(x, logits[:3], None, None, 2), ValueError, "gating_output"),
        (lambda: ops.moe_expert_dispatch(x, logits, None, None, 4, True), ValueError, "group_moe"),
        (lambda: ops.moe_expert_dispatch(x, logits, None, logits[0], 2), ValueError, "w4a8_in_scale"),
        (lambda: ops.moe_expert_ffn(x, ends, *weights, None, "w4a8"), ValueError, "quant_method"),
        (lambda: ops.moe_expert_ffn(x, ends, *weights[:4], None), TypeError, "down_proj_scale"),
        (lambda: ops.moe_expert_ffn(x, ends[:5], *weights), ValueError, "tokens_expert_prefix_sum"),
        (lambda: ops.moe_expert_ffn(x, ends, *weights), ValueError, "layout must say"),
        (lambda: ops.moe_expert_ffn(x, ends, *weights, layout="sm90"), ValueError, "layout must be"),
        (lambda: ops.moe_expert_ffn(x, ends, *weights, activation="swigluoai"), ValueError, "activation"),
        (lambda: ops.moe_expert_ffn(x, ends, *weights, x, None, METHOD, False), ValueError, "down_proj_in_scale"),
        (lambda: ops.plain_int8_weight(weights[0][0], "sm80"), ValueError, "multiple of 64"),
    ]:
        with pytest.raises(error, match=words):
            call()


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        ("sm80", {"arch": 80}),
        ("sm80", {"arch": 90}),
        ("sm70", {"arch": 70}),
        ("llm.int8", {"arch": 80, "algo": "llm.int8"}),
    ],
)
def test_paddle_s_layouts_convert(layout, options):
    codes = np.random.default_rng(0).integers(-127, 128, (64, 192), np.int8)
    codes[:, 5] = 127  # Every scale is then 1.
    packed, _ = paddle.nn.quant.weight_quantize(to_paddle(codes.T.astype(np.float16, order="C")), **options)
    assert_same_bits(ops.plain_int8_weight(packed, layout), codes)

    def with_paddle_s_ops(weight):  # as on a GPU
        return ops.plain_int8_weight(weight, layout)

    assert_same_bits(paddle.jit.to_static(with_paddle_s_ops, full_graph=True, backend=None)(packed), codes)
    assert_same_bits(ops.plain_int8_weight(to_paddle(codes.T.reshape(64, 192)), "metax"), codes)


def engine_experts(device, method, arch=80):
    """Three experts as FastDeploy holds them, and the same in the order of `numpy_ffn`'s arguments."""
    matrices = [normal(3, depth, rows, size=depth**-0.5) for depth, rows in ((128, 2 * 64), (64, 128))]
    if method == METHOD:
        pairs = [[paddle.nn.quant.weight_quantize(to_paddle(m), arch=arch) for m in stack] for stack in matrices]
        codes, scales = ([np.stack([to_numpy(pair[i]) for pair in stack]) for stack in pairs] for i in (0, 1))
        held = [*codes, *(scale.astype(BF16) for scale in scales)]
    else:
        held = [*matrices, None, None]
    return on(device, *held), [*(m.swapaxes(1, 2) for m in matrices), None, *[np.ones((3, 128), np.float32)] * 2]


@pytest.mark.parametrize(("arch", "layout"), [(80, "sm80"), (70, "sm70")])
def test_weights_straight_from_weight_quantize(device, arch, layout):
    (gate_up, down, gate_up_scale, down_scale), exact = engine_experts(device, METHOD, arch)
    x, router = normal(9, 128), normal(128, 3, dtype=np.float32)
    arguments = *on(device, x, router), gate_up, down, None, gate_up_scale, None, down_scale, METHOD, 1, True
    expected = numpy_ffn(x, (wide(x) @ router).argmax(axis=1), *exact)
    assert relative_error(wide(ops.fused_expert_moe(*arguments, layout=layout)), expected, axis=1).max() < 0.03
    with pytest.raises(ValueError, match="layout must say"):
        ops.fused_expert_moe(*arguments)


@pytest.mark.parametrize("method", [METHOD, "w16a16"])
@pytest.mark.parametrize(("count", "low_latency"), [(11, False), (14, True), (15, False), (16, False), (16, True)])
def test_the_calls_of_fastdeploy_s_cuda_backend(device, method, count, low_latency):
    (gate_up, down, *scales), exact = engine_experts(device, method)
    counts, rows = np.int64([4, 0, 2]), normal(3, 5, 128)
    live = np.arange(5) < counts[:, None]
    rows[~live] = np.nan
    inputs = on(device, rows, counts) if low_latency else on(device, rows[live], counts.cumsum())
    tensors = *inputs, gate_up, down, *[None] * (1 + (count > 14)), *scales, *[None] * (2 + (count > 15))
    output = wide(ops.moe_expert_ffn(*(*tensors, method, low_latency, -1, 128, "swiglu")[:count]))
    expected = numpy_ffn(rows[live], np.repeat(range(3), counts), *exact)
    errors = relative_error(output[live] if low_latency else output, expected, axis=1)
    assert errors.max() < (0.03 if method == METHOD else 0.006)
