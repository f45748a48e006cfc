"""The NVFP4 operators against NumPy and `ml_dtypes`, stage by stage."""

from types import SimpleNamespace

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import ops
from tests.equipment.moe_cases import relative_error
from tests.equipment.op_checks import (
    as_list,
    assert_inference_matches_eager,
    assert_same_bits,
    input_specs,
    poison_free_memory,
    replayed,
    to_numpy,
    to_paddle,
)

BF16, E4M3, E2M1 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
GLOBAL_SCALES = np.float32([300, 900, 50, 2000, 500])


def normal(*shape, dtype=BF16, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def quantize(rows, global_scale):
    """Codes, linear scales, and the values that they stand for times the global scale."""
    blocks = rows.astype(np.float32).reshape(len(rows), rows.shape[1] // 16, 16)
    scales = (global_scale * (np.abs(blocks).max(2, keepdims=True) / 6)).clip(max=448).astype(E4M3)
    wide = scales.astype(np.float32)
    levels = (blocks * np.divide(global_scale, wide, np.zeros_like(wide), where=wide > 0)).clip(-6, 6).astype(E2M1)
    nibbles = levels.view(np.uint8).reshape(rows.shape)
    return (
        nibbles[:, 0::2] | nibbles[:, 1::2] << 4,
        scales[..., 0],
        (levels.astype(np.float32) * wide).reshape(rows.shape),
    )


def swizzle(scales):
    rows, columns = -(-len(scales) // 128) * 128, -(-scales.shape[1] // 4) * 4
    r, c = np.indices(scales.shape)
    flat = np.zeros(rows * columns, E4M3)
    flat[(r // 128 * (columns // 4) + c // 4) * 512 + r % 32 * 16 + r % 128 // 32 * 4 + c % 4] = scales
    return flat.reshape(rows, columns)


def draw_ids(tokens, top_k=2):
    """Expert 3 has no rows, and some choices have no expert."""
    return np.random.default_rng(1).choice([0, 0, 0, 1, 2, 4, -1], (tokens, top_k)).astype(np.int32)


def prepare(ids, experts=5):
    return ops.prepare_moe_input(ids, None, None, None, None, None, experts, 48, 80)


def quantize_weights(weights, global_scales):
    """`global_scales` [experts, parts] belong to equal runs of rows."""
    parts = [
        quantize(matrix, scales.repeat(len(matrix) // len(scales))[:, None, None])
        for matrix, scales in zip(weights, global_scales, strict=True)
    ]
    values = (
        np.stack([part[2] for part in parts])
        / global_scales.repeat(weights.shape[1] // global_scales.shape[1], 1)[..., None]
    )
    return np.stack([part[0] for part in parts]), np.stack([swizzle(part[1]) for part in parts]), values


@pytest.mark.parametrize("dtype", [BF16, np.float16])
@pytest.mark.parametrize("shape", [(1, 16), (3, 43, 80), (256, 2112), (0, 64)])
def test_scaled_fp4_quant(device, shape, dtype):
    x = normal(*shape, dtype=dtype)
    rows = x.reshape(-1, shape[-1])
    rows[1::7] *= dtype(1e-4)
    rows[2::7] *= dtype(20)
    poison_free_memory(device)
    codes, scales = ops.scaled_fp4_quant(to_paddle(x, device), to_paddle(np.float32([500]), device))
    expected = quantize(rows, np.float32(500))
    assert_same_bits(codes, expected[0])
    assert_same_bits(scales, swizzle(expected[1]))


@pytest.mark.parametrize(
    ("tokens", "top_k", "experts"), [(0, 2, 5), (1, 1, 1), (77, 3, 5), (5000, 8, 300), (40, 32, 1024)]
)
def test_prepare_moe_input(device, tokens, top_k, experts):
    ids = np.random.default_rng(0).integers(-1, experts + 1, (tokens, top_k), np.int32)
    keys = np.where(ids < 0, experts, ids).ravel()
    counts, order = np.bincount(keys, minlength=experts + 1)[:experts], np.argsort(keys, kind="stable")
    expected = [
        np.r_[0, counts.cumsum()],
        np.stack(np.broadcast_arrays(counts, 96, 80), 1),
        np.stack(np.broadcast_arrays(counts, 80, 48), 1),
        order // top_k,
        np.where(keys < experts, order.argsort(), -1),
        np.r_[0, (-(-counts // 128) * 128).cumsum()],
    ]
    given = [to_paddle(np.full(value.shape, -5, np.int32), device) for value in expected]
    returned = ops.prepare_moe_input(to_paddle(ids, device), *given[:5], experts, 48, 80, given[5])
    for actual, value in zip(returned + given, expected * 2, strict=True):
        assert_same_bits(actual, value.astype(np.int32))


@pytest.mark.parametrize(("dtype", "width"), [(np.float32, 4), (BF16, 7), (E4M3, 4112), (np.uint8, 33)])
def test_shuffle_rows(device, dtype, width):
    x, sources = np.abs(normal(5, width, dtype=np.float32) * 9).astype(dtype), np.int32([4, 0, 4, -1, 5, 2])
    expected = x[sources % 5]
    expected[3:5] = 0
    assert_same_bits(ops.shuffle_rows(to_paddle(x, device), to_paddle(sources, device), (6, width)), expected)


@pytest.mark.parametrize("gathered", [False, True])
def test_scaled_fp4_experts_quant(device, gathered):
    x = normal(200, 80)
    offsets, _, _, sources, _, scale_offsets = prepare(to_paddle(draw_ids(200), device))
    rows = x[to_numpy(sources)]
    poison_free_memory(device)
    codes, scales = map(
        to_numpy,
        ops.scaled_fp4_experts_quant(
            to_paddle(x if gathered else rows, device),
            to_paddle(GLOBAL_SCALES, device),
            offsets,
            scale_offsets,
            2,
            sources if gathered else None,
        ),
    )
    parts = [
        quantize(part, scale) for part, scale in zip(np.split(rows, to_numpy(offsets)[1:]), GLOBAL_SCALES, strict=False)
    ]
    expected = np.vstack([swizzle(part[1]) for part in parts])
    assert_same_bits(codes[: to_numpy(offsets)[-1]], np.vstack([part[0] for part in parts]))
    assert_same_bits(scales, np.pad(expected.view(np.uint8), [(0, 1152 - len(expected)), (0, 0)]).view(E4M3))


@pytest.mark.parametrize(
    ("columns", "depth", "parts", "dtype"),
    [(8, 16, 1, "bfloat16"), (200, 80, 2, "float16"), (256, 1024, 2, "bfloat16")],
)
def test_cutlass_fp4_group_mm(device, columns, depth, parts, dtype):
    offsets, _, _, _, _, scale_offsets = prepare(to_paddle(draw_ids(200), device))
    weight_scales = np.float32([[400, 100], [30, 600], [500, 500], [9, 9], [250, 40]])[:, :parts]
    x, (codes, scales, weights) = normal(400, depth), quantize_weights(normal(5, columns, depth, seed=3), weight_scales)
    a, a_scales = ops.scaled_fp4_experts_quant(
        to_paddle(x, device), to_paddle(GLOBAL_SCALES, device), offsets, scale_offsets, 2
    )
    alphas = 1 / (GLOBAL_SCALES[:, None] * weight_scales)
    b, b_scales, alphas = (
        to_paddle(value, device) for value in (codes, scales, alphas if parts == 2 else alphas[:, 0])
    )
    groups = zip(np.split(x, to_numpy(offsets)[1:]), GLOBAL_SCALES, weights, strict=False)
    expected = np.vstack([quantize(rows, scale)[2] / scale @ matrix.T for rows, scale, matrix in groups])
    for entries in (5, 6):
        params = {"expert_offsets": offsets[:entries], "blockscale_offsets": scale_offsets[:entries]}
        output = ops.cutlass_fp4_group_mm(a, b, a_scales, b_scales, alphas, dtype, device, params)
        assert (output.shape, output.dtype) == ([400, columns], getattr(paddle, dtype))
        assert relative_error(to_numpy(output)[: len(expected)].astype(np.float32), expected, axis=1).max() < 2**-8


def moe_case(tokens, top_k=2, dtype=BF16):
    """The arguments of `cutlass_moe_fp4`, and its result."""
    first_scales, second_scales = (
        np.float32([[4000, 2000]] * 5) * np.float32([[1], [0.5], [0.7], [1], [0.2]]),
        GLOBAL_SCALES[::-1, None] * 2,
    )
    *first, gate_up = quantize_weights(normal(5, 96, 80, seed=3) * BF16(0.1), first_scales)
    *second, down = quantize_weights(normal(5, 80, 48, seed=4) * BF16(0.1), second_scales)
    x, ids, weights = (
        normal(tokens, 80, dtype=dtype),
        draw_ids(tokens, top_k),
        np.abs(normal(tokens, top_k, dtype=np.float32)),
    )
    expected = np.zeros((tokens, 80), np.float32)

    def product(rows, scale, matrix):
        return (quantize(rows, scale)[2] @ matrix.T / scale).astype(dtype).astype(np.float32)

    for expert, scale in enumerate(GLOBAL_SCALES):
        rows, slots = np.nonzero(ids == expert)
        gate, up = np.split(product(x[rows], scale, gate_up[expert]), 2, axis=1)
        output = product((up * gate / (1 + np.exp(-gate))).astype(dtype), scale / 2, down[expert])
        np.add.at(expected, rows, weights[rows, slots, None] * output)
    alphas = 1 / (GLOBAL_SCALES[:, None] * first_scales), 1 / (GLOBAL_SCALES / 2 * second_scales[:, 0])
    return [x, GLOBAL_SCALES, *first, alphas[0], GLOBAL_SCALES / 2, *second, alphas[1], weights, ids], expected


@pytest.mark.parametrize(("tokens", "dtype"), [(0, BF16), (1, BF16), (150, BF16), (150, np.float16)])
def test_cutlass_moe_fp4(device, tokens, dtype):
    arguments, expected = moe_case(tokens, dtype=dtype)
    poison_free_memory(device)
    output = to_numpy(ops.cutlass_moe_fp4(*(to_paddle(value, device) for value in arguments)))
    assert (output.shape, output.dtype) == (expected.shape, dtype)
    assert relative_error(output.astype(np.float32), expected) < 0.01


def test_router_weights_on_the_input():
    (x, *rest, weights, ids), _ = moe_case(20, top_k=1)
    scaled = (x.astype(np.float32) * weights).astype(BF16)
    expected = ops.cutlass_moe_fp4(*map(to_paddle, (scaled, *rest, np.ones_like(weights), ids)))
    assert_same_bits(ops.cutlass_moe_fp4(*map(to_paddle, (x, *rest, weights, ids)), None, True), expected)


@pytest.mark.gpu
def test_a_graph_follows_new_ids(gpu):
    arguments = [to_paddle(value, gpu) for value in moe_case(150)[0]]
    ids = to_paddle(draw_ids(150)[::-1].copy(), gpu)
    expected = ops.cutlass_moe_fp4(*arguments[:-1], ids)
    (actual,) = replayed(gpu, lambda: ops.cutlass_moe_fp4(*arguments), lambda: arguments[-1].copy_(ids, True))
    assert_same_bits(actual, expected)


def test_bad_arguments_are_refused():
    good = [to_paddle(value) for value in moe_case(4)[0]]
    for index, value, error, words in [
        (0, good[0].astype("float32"), TypeError, "a must be bfloat16"),
        (1, good[1][:4], ValueError, "a1_gscale"),
        (3, good[3].view("uint8")[:, :96, :5], ValueError, r"w1_blockscale must have shape \[5, 128, 8\]"),
        (4, good[4][:, :1], ValueError, "w1_alphas"),
        (6, good[2], ValueError, "w2_fp4"),
        (10, good[10][:3], ValueError, "topk_ids"),
    ]:
        with pytest.raises(error, match=words):
            ops.cutlass_moe_fp4(*good[:index], value, *good[index + 1 :])
    with pytest.raises(ValueError, match="one expert for each token"):
        ops.cutlass_moe_fp4(*good, None, True)
    with pytest.raises(ValueError, match=r"params\.num_experts must be 5"):
        ops.cutlass_moe_fp4(*good, SimpleNamespace(num_experts=6))
    codes, scales = ops.scaled_fp4_quant(good[0], good[1][:1])
    with pytest.raises(ValueError, match="device must be None or 'cpu'"):
        ops.cutlass_fp4_group_mm(codes, good[2], scales, *good[3:5], "bfloat16", "gpu:0", {})
    with pytest.raises(ValueError, match="multiple of 16"):
        ops.scaled_fp4_quant(good[0][:, :24], good[1][:1])


def test_static_graphs(kernels, monkeypatch):
    def run(a, g1, w1, s1, alpha1, g2, w2, s2, alpha2, weights, ids):
        return ops.cutlass_moe_fp4(a, g1, w1, s1, alpha1, g2, w2, s2, alpha2, weights, ids)

    def stages(x, scales, ids):
        sorted_pairs = prepare(ids)
        offsets, _, _, sources, _, scale_offsets = sorted_pairs
        quantized = ops.scaled_fp4_experts_quant(x, scales, offsets, scale_offsets, 2, sources)
        return [*sorted_pairs, *quantized, ops.shuffle_rows(x, sources, (sources.shape[0], 80))]

    inputs = [to_paddle(value.view(np.uint8) if value.dtype == E4M3 else value) for value in moe_case(9)[0]]
    open_axes = [0, *[None] * 8, 0, 0]
    static = paddle.jit.to_static(run, input_specs(inputs, open_axes), full_graph=True, backend=None)
    assert_same_bits(as_list(static(*inputs))[0], run(*inputs))
    assert_inference_matches_eager(run, inputs, open_axes, monkeypatch)
    monkeypatch.undo()
    assert_inference_matches_eager(stages, [inputs[0], inputs[1], inputs[-1]], [0, None, 0], monkeypatch)


@pytest.mark.parametrize("rows", [1, 40])
def test_sums_are_scaled_before_they_narrow_to_fp16(device, rows):
    """Ones times codes of 6 with a block scale of 448 and a global scale of 1e-4."""
    one, zero = (to_paddle(np.array([value]), device) for value in (np.float32(2688), np.int32(0)))
    a, a_scales = ops.scaled_fp4_quant(to_paddle(np.ones((rows, 256), np.float16), device), one)
    weights = np.full((1, 128, 128), 0x77, np.uint8), np.full((1, 128, 16), 448, E4M3), np.float32([1e-4 / 2688])
    b, b_scales, alphas = (to_paddle(value, device) for value in weights)
    params = {"expert_offsets": zero, "blockscale_offsets": zero}
    output = ops.cutlass_fp4_group_mm(a, b, a_scales, b_scales, alphas, "float16", device, params)
    np.testing.assert_allclose(to_numpy(output), 256 * 6 * 448 * 1e-4, rtol=2**-10)
