import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import ops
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


def routed_ids(tokens, top_k, local_experts, all_experts):
    ids = np.argsort(np.random.default_rng(0).random((tokens, all_experts)), axis=1)[:, :top_k]
    return np.where(ids < local_experts, ids, -1)


def counted(ids, experts):
    counts = np.bincount(ids[(ids >= 0) & (ids < experts)], minlength=experts)
    padded = -(-counts // 128) * 128
    return np.int32([counts, padded, padded.cumsum()])


def dispatch_inputs(ids, experts, hidden=256, ue8m0=False):
    rng = np.random.default_rng(1)
    codes = rng.integers(0, 256, (len(ids), hidden), np.uint8).view(ml_dtypes.float8_e4m3fn)
    scales = rng.random((len(ids), -(-hidden // (512 if ue8m0 else 128))), np.float32)
    return [
        codes,
        scales.view(np.int32) if ue8m0 else scales,
        ids,
        rng.random(ids.shape, np.float32),
        *counted(ids, experts)[:2],
    ]


def dispatched(codes, scales, ids, weights, counts, padded, num_rows):
    """The nine outputs, one pair at a time."""
    experts, tokens = len(counts), len(ids)
    rows, row_scales = (
        np.zeros((num_rows, codes.shape[1]), codes.dtype),
        np.zeros((num_rows, scales.shape[1]), scales.dtype),
    )
    row_weights, row_experts = np.zeros(num_rows, np.float32), np.full(num_rows, -1, np.int32)
    by_expert, by_token = np.full((experts, tokens), -1, np.int32), np.full((tokens, experts), -1, np.int32)
    next_rows = padded.cumsum() - padded
    limits = np.minimum(next_rows + padded, num_rows)
    for (token, k), expert in np.ndenumerate(ids):
        if not 0 <= expert < experts or by_token[token, expert] >= 0:
            continue
        by_token[token, expert] = expert
        if (row := next_rows[expert]) < limits[expert]:
            next_rows[expert] += 1
            rows[row], row_scales[row], row_weights[row] = codes[token], scales[token], weights[token, k]
            by_expert[expert, token], row_experts[row] = row, expert
    ends, padded_ends = counts.cumsum(dtype=np.int64), padded.cumsum(dtype=np.int64)
    return [rows, row_scales, by_expert, ends, padded_ends, row_weights, by_token, counts, row_experts]


def assert_dispatched(outputs, inputs, num_rows):
    outputs = [to_numpy(x) if isinstance(x, paddle.Tensor) else x for x in outputs]
    expected = dispatched(*inputs, num_rows)
    defined = {0: expected[8] >= 0, 1: np.arange(num_rows) < expected[4][-1]}
    for index, (actual, wanted) in enumerate(zip(outputs, expected, strict=True)):
        assert_same_bits(actual[defined.get(index, ...)], wanted[defined.get(index, ...)])


def check_dispatch(device, inputs, num_rows=None):
    on_device = [to_paddle(x, device) for x in inputs]
    poison_free_memory(device)
    outputs = ops.ep_moe_expert_dispatch_fp8(*on_device, num_rows is not None, -1 if num_rows is None else num_rows)
    num_rows = inputs[2].size + 127 * len(inputs[4]) if num_rows is None else num_rows
    assert_dispatched(outputs, inputs, num_rows)
    assert all(x.is_contiguous() for x in outputs[2:] if x.size)
    assert num_rows == 0 or outputs[1].strides == [1, num_rows + -num_rows % 4]


@pytest.mark.parametrize(("tokens", "experts"), [(0, 4), (1, 1), (300, 5), (2048, 1024), (2049, 40), (70000, 7)])
def test_count_tokens(device, tokens, experts):
    ids = np.random.default_rng(0).integers(-2, experts + 2, (tokens, 8))
    ids[:1, :2] = 2**32, -(2**32)
    assert_same_bits(ops.count_tokens_per_expert_func(to_paddle(ids, device), experts), counted(ids, experts)[:2])
    assert_same_bits(ops.count_tokens_per_expert_func(to_paddle(ids, device), experts, True), counted(ids, experts))


@pytest.mark.parametrize(("use_in_ep", "ue8m0"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    ("tokens", "top_k", "local", "experts", "hidden"),
    [
        (0, 2, 3, 3, 128),
        (1, 1, 1, 1, 128),
        (5, 2, 3, 3, 640),
        (128, 8, 32, 32, 7168),
        (129, 6, 7, 20, 1152),
        (700, 32, 40, 50, 128),
        (300, 8, 1024, 1024, 128),
        (9000, 2, 100, 400, 128),
        (33000, 1, 2, 9, 128),
    ],
)
def test_dispatch(device, tokens, top_k, local, experts, hidden, use_in_ep, ue8m0):
    inputs = dispatch_inputs(routed_ids(tokens, top_k, local, experts), local, hidden, ue8m0)
    check_dispatch(device, inputs, int(inputs[5].sum()) if use_in_ep else None)


@pytest.mark.parametrize("ue8m0", [False, True])
def test_dispatch_obeys_the_strides_of_scales(device, ue8m0):
    inputs = dispatch_inputs(routed_ids(6, 2, 4, 4), 4, 1024, ue8m0)
    codes, _, *routing = (to_paddle(x, device) for x in inputs)
    column_major = to_paddle(np.pad(inputs[1].T, [(0, 0), (0, 2)]).copy(), device).T[:6]
    assert column_major.strides == [1, 8]
    outputs = ops.ep_moe_expert_dispatch_fp8(codes.reshape([2, 3, 1024]), column_major, *routing, True, 512)
    assert_dispatched(outputs, inputs, 512)


def test_dispatch_finds_late_tokens_among_skipped_ones(device):
    ids = np.full((1000, 2), -1)
    check_dispatch(device, dispatch_inputs(ids, 2), 0)
    ids[999, 1] = 1
    check_dispatch(device, dispatch_inputs(ids, 2), 128)


def test_dispatch_skips_wild_and_repeated_ids(device):
    ids = routed_ids(300, 4, 6, 6)
    ids[::7, 0], ids[::5, 1], ids[::3, 3] = 6, 2**32 + 1, ids[::3, 2]
    check_dispatch(device, dispatch_inputs(ids, 6))


@pytest.mark.parametrize(
    ("counts", "padded", "num_rows"),
    [([10, 500, 0], [128, 128, 128], 384), ([300] * 3, [384] * 3, 450), ([2**31 - 1] * 3, [2**31 - 1] * 3, 256)],
)
def test_dispatch_drops_what_wrong_counts_leave_no_room_for(device, counts, padded, num_rows):
    inputs = dispatch_inputs(routed_ids(300, 2, 3, 3), 3)
    check_dispatch(device, [*inputs[:4], np.int32(counts), np.int32(padded)], num_rows)


def combine_inputs(tokens, top_k, local, experts, hidden, dtype="bfloat16"):
    inputs = dispatch_inputs(routed_ids(tokens, top_k, local, experts), local)
    _, _, by_expert, _, _, weights, by_token, _, row_experts = dispatched(*inputs, inputs[5].sum())
    rows = np.full((len(weights), hidden), np.nan, NUMPY_TYPES[dtype])
    rows[row_experts >= 0] = np.random.default_rng(2).normal(size=((row_experts >= 0).sum(), hidden))
    return [rows, weights, by_expert, by_token]


def combined(rows, weights, by_expert, bias=None):
    total = np.zeros((by_expert.shape[1], rows.shape[1]), np.float32)
    for expert, indices in enumerate(by_expert):
        present = (indices >= 0) & (indices < len(rows))
        terms = weights[indices[present], None] * rows[indices[present]].astype(np.float32)
        total[present] += terms if bias is None else terms + bias[expert].astype(np.float32)
    return total.astype(rows.dtype)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("with_bias", [False, True])
@pytest.mark.parametrize(
    "shape",
    [
        (0, 2, 3, 3, 8),
        (1, 1, 1, 1, 8),
        (19, 8, 8, 64, 7168),
        (33, 7, 9, 9, 2888),
        (9, 32, 70, 70, 264),
        (2500, 3, 4, 8, 1032),
    ],
)
def test_combine(device, shape, with_bias, dtype):
    inputs = combine_inputs(*shape, dtype)
    bias = np.random.default_rng(3).normal(size=(shape[2], shape[4])).astype(NUMPY_TYPES[dtype]) if with_bias else None
    on_device = [x if x is None else to_paddle(x, device) for x in [*inputs, bias]]
    poison_free_memory(device)
    assert_same_bits(ops.ep_moe_expert_combine(*on_device, False, 1.0), combined(*inputs[:3], bias))


def test_combine_skips_rows_that_do_not_exist(device):
    rows, weights, by_expert, by_token = combine_inputs(4, 2, 2, 2, 16)
    by_expert[0, :3] = len(rows), 2**31 - 1, -7
    for kept in (len(rows), 0):
        output = ops.ep_moe_expert_combine(
            *(to_paddle(x, device) for x in (rows[:kept], weights[:kept], by_expert, by_token))
        )
        assert_same_bits(output, combined(rows[:kept], weights, by_expert))


def count_and_dispatch(codes, scales, ids, weights):
    counts = ops.count_tokens_per_expert_func(ids, 5)
    return ops.ep_moe_expert_dispatch_fp8(codes, scales, ids, weights, counts[0], counts[1], False, -1)


@pytest.mark.gpu
def test_a_graph_follows_its_ids(gpu):
    inputs = dispatch_inputs(routed_ids(200, 2, 5, 8), 5)
    codes, scales, ids, weights = (to_paddle(x, gpu) for x in inputs[:4])
    captured_ids = to_paddle(inputs[2][::-1].copy(), gpu)
    outputs = replayed(
        gpu, lambda: count_and_dispatch(codes, scales, captured_ids, weights), lambda: captured_ids.copy_(ids, True)
    )
    assert_dispatched(outputs, inputs, 400 + 127 * 5)


@pytest.mark.gpu
def test_the_registered_dispatch_returns_row_major_scales(gpu):
    inputs = dispatch_inputs(routed_ids(9, 2, 3, 3), 3)
    outputs = paddle._C_ops._run_custom_op("paddle_moe_dispatch_fp8", *(to_paddle(x, gpu) for x in inputs), 384)
    assert outputs[1].is_contiguous()
    assert_dispatched(outputs, inputs, 384)


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(gpu):
    tokens, hidden = 2**18 + 128, 8192
    last = dispatch_inputs(np.zeros((1, 1), np.int64), 1, hidden)[0]
    codes = paddle.empty([tokens, hidden], "uint8", device=gpu)
    codes[-1:] = to_paddle(last.view(np.uint8), gpu)
    scales, weights = (paddle.full([tokens, width], 0.5, "float32", device=gpu) for width in (hidden // 128, 1))
    ids = paddle.full([tokens, 1], 0, "int64", device=gpu)
    counts = ops.count_tokens_per_expert_func(ids, 1)
    outputs = ops.ep_moe_expert_dispatch_fp8(
        codes.view("float8_e4m3fn"), scales, ids, weights, counts[0], counts[1], True, tokens
    )
    assert_same_bits(outputs[0][-1:], last)

    row = np.random.default_rng(0).normal(size=(1, hidden)).astype(ml_dtypes.bfloat16)
    rows = paddle.empty([tokens, hidden], "bfloat16", device=gpu)
    rows[-1:] = to_paddle(row, gpu)
    output = ops.ep_moe_expert_combine(rows, outputs[5], outputs[2], outputs[6])
    assert_same_bits(output[-1:], (row.astype(np.float32) / 2).astype(row.dtype))


def traceable_calls():
    inputs = dispatch_inputs(routed_ids(7, 2, 5, 8), 5)
    inputs[0] = np.nan_to_num(inputs[0].astype(np.float32)).astype(inputs[0].dtype)
    combining = [*combine_inputs(7, 2, 5, 8, 16), np.ones((5, 16), ml_dtypes.bfloat16)]

    def count(ids):
        return [ops.count_tokens_per_expert_func(ids, 5), ops.count_tokens_per_expert_func(ids, 5, True)]

    def in_ep(codes, scales, ids, weights, counts, padded):
        return ops.ep_moe_expert_dispatch_fp8(codes, scales, ids, weights, counts, padded, True, 640)

    def combine(rows, weights, by_expert, by_token, bias):
        return [ops.ep_moe_expert_combine(rows, weights, by_expert, by_token, b, False, 1.0) for b in (None, bias)]

    return {
        "count": (count, [to_paddle(inputs[2])], [0]),
        "dispatch": (count_and_dispatch, [to_paddle(x) for x in inputs[:4]], [0] * 4),
        "dispatch in EP": (in_ep, [to_paddle(x) for x in inputs], [0] * 4 + [None] * 2),
        "combine": (combine, [to_paddle(x) for x in combining], [0, 0, 1, 0, None]),
    }


@pytest.mark.parametrize("name", ["count", "dispatch", "dispatch in EP", "combine"])
def test_to_static(name):
    assert_static_matches_eager(*traceable_calls()[name])


@pytest.mark.parametrize(
    ("name", "open_shapes"),
    [
        ("count", [[2, 5], [3, 5]]),
        ("dispatch", [[-1, 256], [-1, 2], [5, -1], [5], [5], [-1], [-1, 5], [5], [-1]]),
        ("dispatch in EP", [[640, 256], [640, 2], [5, -1], [5], [5], [640], [-1, 5], [5], [640]]),
        ("combine", [[-1, 16]] * 2),
    ],
)
def test_registered_inference(kernels, name, open_shapes, monkeypatch):
    assert assert_inference_matches_eager(*traceable_calls()[name], monkeypatch) == open_shapes


@pytest.mark.parametrize(
    ("position", "spoil", "error", "message"),
    [
        (0, lambda x: x[:, :200], ValueError, "input's width must be a multiple of 128"),
        (0, lambda x: x[0], ValueError, "input must have shape"),
        (1, lambda x: x.astype("int32"), ValueError, r"scale must have shape \[7, 1\]"),
        (2, lambda x: x.astype("int32"), TypeError, "topk_ids must be int64"),
        (3, lambda x: x[:6], ValueError, r"topk_weights must have shape \[7, 2\]"),
        (5, lambda x: x[:4], ValueError, "num_experts_per_rank_padded_tensor must have shape"),
        (7, lambda x: -1, ValueError, "token_nums_this_rank_padded must be from 0"),
    ],
)
def test_bad_dispatch_arguments(position, spoil, error, message):
    arguments = [*traceable_calls()["dispatch in EP"][1], True, 640]
    arguments[position] = spoil(arguments[position])
    with pytest.raises(error, match=message):
        ops.ep_moe_expert_dispatch_fp8(*arguments)


@pytest.mark.parametrize(
    ("position", "spoil", "error", "message"),
    [
        (0, lambda x: x[:, :12], ValueError, "ffn_out's width must be a multiple of 8"),
        (1, lambda x: x[1:], ValueError, "expert_scales_float must have shape"),
        (3, lambda x: x.T, ValueError, "top_k_indices must have shape"),
        (4, lambda x: x.astype("float16"), TypeError, "down_proj_bias must be bfloat16"),
        (5, lambda x: True, ValueError, "norm_topk_prob must be False"),
        (6, lambda x: 2.5, ValueError, "routed_scaling_factor must be 1.0"),
    ],
)
def test_bad_combine_arguments(position, spoil, error, message):
    arguments = [*traceable_calls()["combine"][1], False, 1.0]
    arguments[position] = spoil(arguments[position])
    with pytest.raises(error, match=message):
        ops.ep_moe_expert_combine(*arguments)


def test_a_number_of_rows_that_would_not_be_used_is_refused():
    inputs = [to_paddle(x) for x in dispatch_inputs(np.int64([[0, 1]]), 2)]
    with pytest.raises(ValueError, match="Without use_in_ep, token_nums_this_rank_padded must be -1 or 0 or 256"):
        ops.ep_moe_expert_dispatch_fp8(*inputs, False, 512)


@pytest.mark.parametrize(("dtype", "columns"), [(ml_dtypes.float8_e4m3fn, 2), (ml_dtypes.bfloat16, 0)])
@pytest.mark.parametrize("capacity", [37, 256])
def test_into_the_masked_layout(device, dtype, columns, capacity):
    """With 37 rows every expert overflows. Tokens without a local expert come early, and one names an expert twice."""
    rng = np.random.default_rng(0)
    x, scale = rng.standard_normal((200, 256)).astype(dtype), rng.random((200, columns), np.float32)
    ids = np.argsort(rng.random((200, 6)))[:, :2] - 1
    ids[0], ids[1] = -1, 2
    outputs = ops.prefill_permute_to_masked_gemm(*(to_paddle(each, device) for each in (x, scale, ids)), 3, capacity)
    rows, scales, pair_rows, counts = map(to_numpy, outputs)
    expected_rows = np.full(ids.shape, -1, np.int32)
    for expert in range(3):
        tokens = np.flatnonzero((ids == expert).any(axis=1))[:capacity]
        assert counts[expert].tolist() == [len(tokens)]
        assert_same_bits(rows[expert, : len(tokens)], x[tokens])
        assert_same_bits(scales[expert, : len(tokens)], scale[tokens])
        for row, token in enumerate(tokens):
            expected_rows[token, ids[token] == expert] = expert * capacity + row
    assert_same_bits(pair_rows, expected_rows)
    assert not columns or outputs[1].strides == [columns * capacity, 1, capacity]


def test_out_of_the_masked_layout(device):
    rng = np.random.default_rng(0)
    rows, weights = rng.standard_normal((3, 10, 136)).astype(ml_dtypes.bfloat16), rng.random((20, 4), np.float32)
    pair_rows = rng.integers(-10, 25, (20, 4), np.int32).clip(-1)
    pair_rows[3], rows[2, 5:] = -1, np.nan
    terms = np.where(pair_rows[..., None] >= 0, rows.reshape(30, 136)[pair_rows].astype(np.float64), 0)
    actual = ops.depermute_prefill_combine(*(to_paddle(each, device) for each in (rows, pair_rows, weights)), 20)
    np.testing.assert_allclose(to_numpy(actual).astype(np.float64), (terms * weights[..., None]).sum(1), 2**-8, 1e-6)
