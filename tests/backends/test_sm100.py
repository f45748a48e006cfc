"""The sm100 backend, mostly by the other backends' own tests. Other GPUs run it with a stand-in for CUTLASS's GEMMs."""

import contextlib

import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig, extension, ops
from paddle_moe.backends import backend_for
from paddle_moe.backends.cuda import SM100_FORMATS
from tests.equipment import moe_cases, parallel_cases
from tests.equipment.moe_cases import array, assert_forward_matches, relative_error, tensor, tokens
from tests.equipment.op_checks import assert_same_bits, poison_free_memory, replayed, to_numpy, to_paddle
from tests.equipment.sm100_stand_in import standing_in
from tests.layers import test_fused_moe_formats
from tests.layers.test_fused_moe_formats import SMALL
from tests.ops import test_deep_gemm, test_nvfp4
from tests.ops.test_nvfp4 import GLOBAL_SCALES, draw_ids, normal, prepare, quantize_weights
from tests.parallel import test_deepep, test_parallel

pytestmark = pytest.mark.gpu
every_format = pytest.mark.parametrize("name", SM100_FORMATS)


def forget_layers():
    for cached in (moe_cases.shared_layer, parallel_cases.whole_layer, test_deepep.shard, test_parallel.ranks_of):
        cached.cache_clear()


@pytest.fixture(scope="module")
def lasting():
    """The stand-in stays for the whole module, so that each format is checked once."""
    forget_layers()
    with contextlib.ExitStack() as stack:
        yield stack
    forget_layers()


@pytest.fixture
def gpu(gpu, lasting):
    probe = paddle.zeros([1]).to(gpu)
    if extension.capability(probe) != 100:
        lasting.enter_context(standing_in())
    assert {backend_for("auto", probe, name) for name in SM100_FORMATS} == {"sm100"}
    poison_free_memory(gpu)
    return gpu


@pytest.fixture
def device(gpu):
    return gpu


test_dense = test_deep_gemm.test_dense
test_dense_with_an_addend = test_deep_gemm.test_dense_with_an_addend
test_dense_takes_padded_scales = test_deep_gemm.test_dense_takes_padded_scales
test_contiguous = test_deep_gemm.test_contiguous
test_masked = test_deep_gemm.test_masked
test_masked_past_two_to_the_31 = test_deep_gemm.test_masked_follows_new_counts_in_a_graph_past_two_to_the_31
test_linear = test_deep_gemm.test_linear
test_deepep_normal = test_deepep.test_normal_mode
test_deepep_low_latency = test_deepep.test_low_latency_mode
test_deepep_in_ue8m0 = test_deepep.test_the_ue8m0_format_keeps_its_own_rounding
test_cutlass_moe_fp4 = test_nvfp4.test_cutlass_moe_fp4


@every_format
@pytest.mark.parametrize(
    "test",
    [
        test_fused_moe_formats.test_forward_matches_the_reference,
        test_fused_moe_formats.test_unusual_shapes,
        test_fused_moe_formats.test_absent_ids_and_rubbish_rows,
        test_fused_moe_formats.test_swiglu_limit,
        test_fused_moe_formats.test_replays_repeat_and_follow_new_weights,
    ],
)
def test_the_layer(gpu, test, name):
    test(gpu, name, "sm100")


@every_format
def test_state_dicts_and_moves(gpu, tmp_path, name):
    test_fused_moe_formats.test_the_state_dict_is_plain_and_loads_through_a_parent(gpu, tmp_path, name, "sm100")
    test_fused_moe_formats.test_a_move_repacks(gpu, name)


@every_format
@pytest.mark.parametrize("parallel", ["expert", "tensor"])
def test_parallel_layers(gpu, request, parallel, name):
    test_parallel.test_every_format(request, parallel, name, "sm100")


@every_format
def test_a_row_has_the_same_bits_anywhere_in_long_runs(gpu, name):
    config = MoEConfig(144, 48, 2, 1, shared_intermediate_size=48)
    layer, x = moe_cases.shared_layer(config, gpu, weight_format=name, backend="sm100"), tokens(config, 50)
    assert_forward_matches(config, x, gpu, name, "sm100")
    many = array(layer(tensor(np.tile(array(x), (100, 1))).to(gpu)))
    np.testing.assert_array_equal(many, np.tile(array(layer(x.to(gpu))), (100, 1)))


@every_format
def test_many_experts_without_rows(gpu, name):
    config = MoEConfig(32, 16, 300, 3)
    assert_forward_matches(config, tokens(config, 60), gpu, name, "sm100")


@every_format
def test_nan_stays_nan_and_no_expert_gives_zeros(gpu, name):
    layer, x = moe_cases.shared_layer(SMALL, gpu, weight_format=name), array(tokens(SMALL, 20))
    x[3, 17] = np.nan
    ids, weights = (paddle.full([20, 2], 1, dtype).to(gpu) for dtype in ("int64", "float32"))
    y = array(layer.experts(tensor(x).to(gpu), ids, weights))
    np.testing.assert_array_equal(np.isnan(y).all(axis=1), np.arange(20) == 3)
    assert not array(layer.experts(tensor(x).to(gpu), -ids, weights)).any()


@pytest.mark.parametrize("name", ["nvfp4", "int8", "bf16"])
def test_other_formats_take_the_portable_backend(gpu, name):
    assert moe_cases.shared_layer(SMALL, gpu, weight_format=name).backend == "portable"


def test_ue8m0_scales_that_are_no_powers_of_two_are_refused(gpu):
    layer, x = moe_cases.make_layer(SMALL, gpu, weight_format="fp8_ue8m0"), tokens(SMALL, 20).to(gpu)
    before = layer(x)
    with pytest.raises(ValueError, match="powers of two"):
        layer.set_state_dict(moe_cases.shared_layer(SMALL).state_dict())
    assert_same_bits(layer(x), before)
    paddle.set_device(gpu)
    assert not array(FusedMoE(SMALL, "fp8_ue8m0")(x)).any()


@pytest.mark.parametrize(
    ("columns", "depth", "parts", "dtype"),
    [
        (8, 64, 1, "bfloat16"),
        (200, 320, 1, "float16"),
        (512, 192, 2, "bfloat16"),
        (200, 64, 2, "bfloat16"),
        (8, 80, 1, "float16"),
    ],
)
def test_cutlass_fp4_group_mm(gpu, columns, depth, parts, dtype):
    test_nvfp4.test_cutlass_fp4_group_mm(gpu, columns, depth, parts, dtype)


def test_wild_offsets_harm_no_other_expert(gpu):
    offsets, _, _, _, _, scale_offsets = prepare(to_paddle(draw_ids(200), gpu))
    a, a_scales = ops.scaled_fp4_experts_quant(
        to_paddle(normal(400, 64), gpu), to_paddle(GLOBAL_SCALES, gpu), offsets, scale_offsets, 2
    )
    b, b_scales, _ = quantize_weights(normal(5, 8, 64), np.full((5, 1), 500, np.float32))
    b, b_scales, alphas = (to_paddle(value, gpu) for value in (b, b_scales, 1 / GLOBAL_SCALES))

    def product(starts, scale_starts):
        params = {"expert_offsets": to_paddle(starts, gpu), "blockscale_offsets": to_paddle(scale_starts, gpu)}
        return to_numpy(ops.cutlass_fp4_group_mm(a, b, a_scales, b_scales, alphas, "bfloat16", gpu, params))

    starts, scale_starts = to_numpy(offsets).copy(), to_numpy(scale_offsets).copy()
    expected = product(starts, scale_starts)[: starts[2]].astype(np.float32)
    starts[4:], scale_starts[2:5] = [2**31 - 1, -7], [-5, 2**31 - 1, 77]
    assert expected.any()
    np.testing.assert_array_equal(product(starts, scale_starts)[: starts[2]].astype(np.float32), expected)


def test_a_graph_of_the_nvfp4_operators_follows_new_ids(gpu):
    def weights(rows, depth, scales):
        return *quantize_weights(normal(5, rows, depth), scales)[:2], 1 / (400 * scales)

    scales, gates = np.full(5, 400, np.float32), np.float32([[500, 200]] * 5)
    first, (*second, alphas) = weights(256, 192, gates), weights(192, 128, gates[:, :1])
    routing = np.abs(normal(150, 2, dtype=np.float32)), draw_ids(150)
    values = [normal(150, 192), scales, *first[:2], first[2] / 8, scales, *second, alphas[:, 0], *routing]
    arguments, ids = [to_paddle(value, gpu) for value in values], draw_ids(150)[::-1].copy()
    expected = to_numpy(ops.cutlass_moe_fp4(*map(to_paddle, [*values[:-1], ids]))).astype(np.float32)
    (actual,) = replayed(
        gpu, lambda: ops.cutlass_moe_fp4(*arguments), lambda: arguments[-1].copy_(to_paddle(ids, gpu), True)
    )
    assert relative_error(actual.astype(np.float32), expected) < 0.01
