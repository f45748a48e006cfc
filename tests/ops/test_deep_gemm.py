"""`ops.deep_gemm` and `FP8Linear`, against float64 products of the dequantised operands."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import FP8Linear, backends, ops, timing
from paddle_moe.ops import deep_gemm
from tests.equipment.moe_cases import array, relative_error, tensor
from tests.equipment.op_checks import assert_same_bits

# Rounding to bf16 alone errs by up to 2^-8 in each value; the tensor cores' FP8 sums add far less.
ROW_TOLERANCE = 2**-8


@pytest.fixture(params=["cpu", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("auto", "portable"))])
def device(request, monkeypatch):
    """On a GPU, each test runs on the backend that it gets, and on the one that other GPUs get."""
    if request.param == "portable":
        choose = backends.choose_backend
        monkeypatch.setattr(backends, "_settled", {})
        monkeypatch.setattr(
            backends,
            "choose_backend",
            lambda asked, on, *rest: choose("portable" if on.capability else asked, on, *rest),
        )
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


def operand(shape, block_rows, seed, packed=False):
    """Codes, scales and their float64 values, with a scale of its own for every block."""
    generator = np.random.default_rng(seed)
    codes = (generator.standard_normal(shape) * 100).clip(-448, 448).astype(ml_dtypes.float8_e4m3fn)
    blocks = [*shape[:-2], -(-shape[-2] // block_rows), -(-shape[-1] // 128)]
    exponents = generator.integers(117, 121, blocks)
    scales = (2.0 ** (exponents - 127) * (1 if packed else generator.uniform(1, 2, blocks))).astype(np.float32)
    values = codes.astype(np.float64) * scales.repeat(block_rows, -2).repeat(128, -1)[..., : shape[-2], : shape[-1]]
    if packed:
        spare = [(0, 0)] * (len(shape) - 1) + [(0, -blocks[-1] % 4)]
        repeated = exponents.repeat(block_rows, -2)[..., : shape[-2], :].astype(np.uint8)
        scales = np.pad(repeated, spare, constant_values=255).view(np.int32)
    return codes.view(np.uint8), scales, values


def to_device(codes, scales, device, column_major=False):
    stored = paddle.to_tensor(np.ascontiguousarray(scales.swapaxes(-1, -2) if column_major else scales)).to(device)
    return paddle.to_tensor(codes).to(device).view("float8_e4m3fn"), stored.mT if column_major else stored


def poisoned(shape, device):
    return paddle.full(shape, np.nan, "bfloat16").to(device)


def assert_rows_close(actual, expected):
    assert actual.shape == expected.shape
    assert (relative_error(actual, expected, axis=-1) < ROW_TOLERANCE).all()


SCALE_FORMS = pytest.mark.parametrize(
    ("packed", "column_major"), [(False, False), (False, True), (True, True), (True, False)]
)


@SCALE_FORMS
@pytest.mark.parametrize(
    ("rows", "columns", "depth"),
    [
        (1, 64, 256),
        (3, 520, 1424),
        (20, 136, 2064),
        (200, 2184, 4240),
        (127, 256, 1024),
        (200, 264, 400),
        (2200, 2312, 144),
        (40, 4232, 1552),
        (70, 520, 4240),
        (130, 72, 2192),
        (130, 4360, 1424),
        (2250, 4360, 400),
    ],
)
def test_dense(device, rows, columns, depth, packed, column_major):
    *a, a_values = operand((rows, depth), 1, 0, packed)
    *b, b_values = operand((columns, depth), 128, 1, packed)
    out = poisoned([rows, columns], device)
    assert (
        deep_gemm.gemm_fp8_fp8_bf16_nt(to_device(*a, device, column_major), to_device(*b, device, column_major), out)
        is None
    )
    assert_rows_close(array(out), a_values @ b_values.T)


def test_the_tolerance_rejects_a_shifted_scale():
    codes, scales, a_values = operand((4, 512), 1, 0)
    *b, b_values = operand((64, 512), 128, 1)
    out = poisoned([4, 64], "cpu")
    deep_gemm.fp8_gemm_nt(to_device(codes, np.roll(scales, 1, axis=1), "cpu"), to_device(*b, "cpu"), out)
    with pytest.raises(AssertionError):
        assert_rows_close(array(out), a_values @ b_values.T)


@pytest.mark.parametrize(("columns", "depth"), [(136, 256), (136, 2048), (18440, 128)])
@pytest.mark.parametrize("addend_type", ["float32", "bfloat16"])
def test_dense_with_an_addend(device, columns, depth, addend_type):
    (*a, a_values), (*b, b_values) = operand((70, depth), 1, 0), operand((columns, depth), 128, 1)
    c = tensor(np.random.default_rng(2).standard_normal((70, columns)) * 10, addend_type).to(device)
    expected, out = (
        a_values @ b_values.T + array(c),
        c if addend_type == "bfloat16" else poisoned([70, columns], device),
    )
    deep_gemm.fp8_gemm_nt(to_device(*a, device), to_device(*b, device), out, c, disable_ue8m0_cast=True)
    assert_rows_close(array(out), expected)


@pytest.mark.parametrize("rows", [0, 1, 3, 5, 127])
def test_dense_takes_padded_scales(device, rows):
    x, (*b, b_values) = tensor(np.random.default_rng(0).standard_normal((rows, 256))), operand((64, 256), 128, 1)
    codes, scales = ops.per_token_quant(x, 128)
    expected = array(codes) * array(scales).repeat(128, axis=1) @ b_values.T if rows else np.zeros((0, 64))
    out = poisoned([rows, 64], device)
    deep_gemm.fp8_gemm_nt(ops.per_token_quant_padding(x.to(device), 128), to_device(*b, device), out)
    assert_rows_close(array(out), expected)


@SCALE_FORMS
@pytest.mark.parametrize("tail", [0, 3, 77])
def test_contiguous(device, packed, column_major, tail):
    counts = {3: 130, 0: 1, 1: 128, -1: 200, 4: 64, 2: 2300, 9: 5}
    segments = [np.r_[[group] * count, [-1] * (-count % 128)] for group, count in counts.items()]
    groups = np.concatenate([*segments, [1] * (tail // 2), [-1] * (tail - tail // 2)]).astype(np.int32)
    live = (groups >= 0) & (groups < 5)
    codes, scales, a_values = operand((len(groups), 640), 1, 0, packed)
    codes[~live] = 0x7F
    *b, b_values = operand((5, 264, 640), 128, 1, packed)
    out = poisoned([len(groups), 264], device)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
        to_device(codes, scales, device, column_major),
        to_device(*b, device, column_major),
        out,
        paddle.to_tensor(groups).to(device),
    )
    for group in range(5):
        assert_rows_close(array(out)[groups == group], a_values[groups == group] @ b_values[group].T)


def test_a_row_in_another_group_s_tile_gives_nan(device):
    groups = np.repeat(np.int32([0, 1, 2, 3, -1, 2]), [64, 192, 64, 192, 28, 100])
    (*a, a_values), (*b, b_values) = operand((640, 256), 1, 0), operand((4, 256, 256), 128, 1)
    out = paddle.zeros([640, 256], "bfloat16").to(device)
    indices = paddle.to_tensor(groups).to(device)
    deep_gemm.m_grouped_fp8_gemm_nt_contiguous(to_device(*a, device), to_device(*b, device), out, indices)
    at_home = groups == groups[::128].repeat(128)
    assert np.isnan(array(out)[~at_home & (groups >= 0)]).all()
    right = at_home & (groups >= 0)
    assert_rows_close(array(out)[right], np.einsum("rk,rnk->rn", a_values[right], b_values[groups[right]]))


@SCALE_FORMS
@pytest.mark.parametrize(("capacity", "expected_m"), [(3, 128), (150, 1), (150, 128)])
def test_masked(device, packed, column_major, capacity, expected_m):
    counts = np.array([1, 0, capacity, 70, 1000, -5], np.int32)
    live = np.arange(capacity) < counts[:, None]
    codes, scales, a_values = operand((6, capacity, 640), 1, 0, packed)
    codes[~live] = 0x7F
    *b, b_values = operand((6, 264, 640), 128, 1, packed)
    out = poisoned([6, capacity, 264], device)
    deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_masked(
        to_device(codes, scales, device, column_major),
        to_device(*b, device, column_major),
        out,
        paddle.to_tensor(counts).to(device),
        expected_m,
    )
    assert_rows_close(array(out)[live], (a_values @ b_values.swapaxes(1, 2))[live])
    assert np.isnan(array(out)[~live]).all()


@pytest.mark.gpu
@pytest.mark.parametrize("expected_m", [1, 128, 200, 3000])
def test_masked_with_several_tiles_for_each_block(gpu, expected_m):
    counts = np.array([2100, 0, 100, 300], np.int32)
    live = np.arange(2100) < counts[:, None]
    (*a, a_values), (*b, b_values) = operand((4, 2100, 256), 1, 0), operand((4, 3336, 256), 128, 1)
    out = poisoned([4, 2100, 3336], gpu)
    deep_gemm.m_grouped_fp8_gemm_nt_masked(
        to_device(*a, gpu), to_device(*b, gpu), out, paddle.to_tensor(counts).to(gpu), expected_m
    )
    actual = array(out)
    for group, count in enumerate(counts):
        assert_rows_close(actual[group, :count], a_values[group, :count] @ b_values[group].T)
    assert np.isnan(actual[~live]).all()


@pytest.mark.gpu
def test_masked_follows_new_counts_in_a_graph_past_two_to_the_31(gpu):
    paddle.set_device(gpu)
    groups, capacity, width = 520, 4096, 1024
    (codes, scales, a_values), (*b, b_values) = operand((2, width), 1, 0), operand((width, width), 128, 1)
    a = paddle.empty([groups, capacity, width], "uint8"), paddle.empty([groups, capacity, 8], "float32")
    weights = paddle.empty([groups, width, width], "uint8"), paddle.empty([groups, 8, 8], "float32")
    for target, values in zip([*a, *weights], [codes, scales, *b], strict=True):
        target[-1, : len(values)] = paddle.to_tensor(values)
    counts, out = paddle.zeros([groups], "int32"), paddle.empty([groups, capacity, width], "bfloat16")
    operands = [(pair[0].view("float8_e4m3fn"), pair[1]) for pair in (a, weights)]
    with timing.captured([lambda: deep_gemm.m_grouped_fp8_gemm_nt_masked(*operands, out, counts, 2)]) as (graph, _):
        graph.replay()
        counts[-1] = 2
        graph.replay()
        assert_rows_close(array(out[-1, :2]), a_values @ b_values.T)


def test_bad_operands_are_refused():
    a, b = to_device(*operand((4, 256), 1, 0)[:2], "cpu"), to_device(*operand((64, 256), 128, 1)[:2], "cpu")
    out = poisoned([4, 64], "cpu")
    for arguments, error, words in [
        ((a[0], b, out), TypeError, "a must be a pair"),
        ((a, (b[0], a[1]), out), ValueError, r"b's scales must have shape \[1, 2\]"),
        (((a[0], a[1].T), b, out), ValueError, "a's scales must have shape"),
        ((a, b, out.astype("float32")), TypeError, "output must be bfloat16"),
        ((a, b, poisoned([64, 4], "cpu").T), ValueError, "contiguous"),
        ((a, b, out, None, (1, 1, 128)), ValueError, "recipe"),
    ]:
        with pytest.raises(error, match=words):
            deep_gemm.fp8_gemm_nt(*arguments)


@pytest.mark.parametrize("full_graph", [False, True])
def test_products_under_to_static(full_graph):
    a, b = to_device(*operand((2, 5, 256), 1, 0)[:2], "cpu"), to_device(*operand((2, 64, 256), 128, 1, True)[:2], "cpu")

    def products(a, a_scale, b, b_scale, rows, matrix, counts, indices):
        outs = [paddle.zeros(shape, "bfloat16") for shape in ([2, 5, 64], [5, 64], [5, 64])]
        deep_gemm.m_grouped_fp8_gemm_nt_masked((a, a_scale), (b, b_scale), outs[0], counts, 4)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((rows, a_scale[0]), (b, b_scale), outs[1], indices)
        deep_gemm.fp8_gemm_nt((rows, a_scale[0]), (matrix, b_scale[0]), outs[2])
        return outs

    arguments = (
        *a,
        *b,
        a[0][0].clone(),
        b[0][0].clone(),
        paddle.to_tensor([3, 5], "int32"),
        paddle.to_tensor([1, 1, 1, -1, -1], "int32"),
    )
    static = paddle.jit.to_static(products, full_graph=full_graph, backend=None)(*arguments)
    for actual, expected in zip(static, products(*arguments), strict=True):
        assert array(expected).any()
        assert_same_bits(actual, expected)


def test_static_graphs_infer_the_kernels_outputs(kernels):
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        x, out = paddle.static.data("x", [-1, 3, 256], "float16"), paddle.static.data("out", [-1, 64], "bfloat16")
        codes, scales = paddle.static.data("codes", [64, 256], "uint8"), paddle.static.data("scales", [1, 2], "float32")
        (y,) = paddle._C_ops._run_custom_op(
            "paddle_moe_linear", x, [codes, scales], None, None, None, 0, 64, 0.0, 1.0, False, False, 0
        )
        (filled,) = paddle._C_ops._run_custom_op(
            "paddle_moe_fp8_gemm", codes, scales, codes, scales, None, None, out, 1, 0
        )
        assert (y.shape, y.dtype, filled.shape, filled.dtype) == ([-1, 3, 64], x.dtype, out.shape, out.dtype)


def make_linear(in_features, out_features, bias=True):
    return paddle.nn.Linear(in_features, out_features, bias_attr=bias and paddle.nn.initializer.Normal())


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize(
    ("shape", "bias"), [((2, 3, 1040), True), ((300, 400), True), ((400,), False), ((0, 400), True)]
)
def test_linear(device, dtype, shape, bias):
    linear, x = make_linear(shape[-1], 264, bias), tensor(np.random.default_rng(0).standard_normal(shape), dtype)
    exact, expected = array(linear(x.astype("float32"))), FP8Linear.from_linear(linear)(x)
    y = FP8Linear.from_linear(linear.to(device))(x.to(device))
    assert (y.shape, y.dtype) == ([*shape[:-1], 264], x.dtype)
    assert_rows_close(array(y), array(expected))
    assert relative_error(array(y), exact) < 0.045  # two roundings of about 2.6% each


def test_linear_is_saved_loaded_and_spared_from_casts(device, tmp_path):
    source, x = FP8Linear.from_linear(make_linear(256, 64)).to(device), tensor(np.ones((2, 256))).to(device)
    paddle.save(paddle.nn.Sequential(source).state_dict(), str(tmp_path / "saved"))
    model = paddle.nn.Sequential(FP8Linear(256, 64)).to(device, "bfloat16")
    model.set_state_dict(paddle.load(str(tmp_path / "saved")))
    assert_same_bits(model(x), source(x))
    with pytest.raises(ValueError, match="weight_scale_inv"):
        source.set_state_dict(make_linear(256, 64).state_dict())
    with pytest.raises(ValueError, match=r"x must have shape \[..., 256\]"):
        source(x[:, :128])


@pytest.mark.parametrize("full_graph", [False, True])
def test_linear_under_to_static(full_graph):
    model, x = paddle.nn.Sequential(FP8Linear.from_linear(make_linear(144, 64))), tensor(np.ones((2, 144)), "float32")
    expected = model(x)
    assert_same_bits(paddle.jit.to_static(model, full_graph=full_graph, backend=None)(x), expected)
