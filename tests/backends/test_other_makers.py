"""Another maker's device, such as MetaX's: every layer and op runs its reference there, without the extension."""

import sys

import numpy as np
import paddle
import pytest

from paddle_moe import MoEConfig, backends, cli, extension
from paddle_moe.formats import FORMATS
from tests.equipment.moe_cases import array, assert_matches, make_layer, tokens
from tests.layers import test_paged_attention
from tests.layers.test_fused_moe_formats import SMALL
from tests.ops import (
    test_attention,
    test_deep_gemm,
    test_int8,
    test_nvfp4,
    test_permute,
    test_quant,
    test_routing,
    test_sampling,
)

# Kernels, as Paddle's statistics name them, whose sources MetaX's plug-in builds (backends/metax_gpu in
# PaddleCustomDevice), and views. Look there before adding one.
PLUG_IN_KERNELS = """
    abs arg_max argsort assign assign_out_ bitwise_and bitwise_not bitwise_or bitwise_right_shift bitwise_xor cast clip
    concat cumsum elementwise_add elementwise_div elementwise_floordiv elementwise_min elementwise_mod elementwise_mul
    elementwise_sub empty equal exp expand_as_v2 expand_v2 fill_any_like fill_constant flatten_contiguous_range floor
    gather gather_nd gaussian_random greater_equal greater_than index_add index_elementwise_get index_put index_select
    isfinite_v2 less_equal less_than log matmul_v2 not_equal pad put_along_axis randint range reciprocal reduce_all
    reduce_any reduce_max reduce_mean reduce_sum repeat_interleave reshape scale scatter searchsorted
    set_value_with_tensor shape64 sigmoid sign slice split split_with_num square squeeze2 stack strided_slice
    take_along_axis tile top_k_v2 transpose2 unbind uniform_random unsqueeze2 unstack view_dtype where where_index
"""


def layers(device):
    grouped = MoEConfig(32, 16, 8, 2, "sigmoid", True, 4, 2, 2.5, swiglu_limit=1.0)
    for config, name in [*((SMALL, name) for name in FORMATS), (grouped, "fp8")]:
        layer, x = (
            make_layer(config, device, weight_format=name),
            tokens(config, 5),
        )
        y = layer(x.to(device))
        assert layer.backend == "reference" and y._place_str == x.to(device)._place_str
        assert_matches(array(y), array(make_layer(config, weight_format=name)(x)))


def products(device):
    test_deep_gemm.test_linear(device, "bfloat16", (3, 400), True)
    test_deep_gemm.test_dense(device, 3, 136, 272, False, True)
    test_deep_gemm.test_masked(device, True, True, 3, 128)


def quantisation(device):
    test_quant.test_a_worked_example(device)
    test_quant.test_padded_scales_are_column_major_and_end_in_zeros(device, 5, True)
    test_quant.test_rubbish_stays_in_its_block(device, False)
    test_quant.test_swiglu_of_extreme_gates(device)


def routing(device):
    test_routing.test_moe_topk_select(device, 20, 6, True, True)
    test_routing.test_get_moe_scores(device, 32, 4, 2, 4)
    test_permute.test_count_tokens(device, 300, 5)
    test_permute.test_dispatch_skips_wild_and_repeated_ids(device)
    test_permute.test_combine_skips_rows_that_do_not_exist(device)


def sorted_rows(device):
    test_nvfp4.test_cutlass_moe_fp4(device, 9, np.float16)
    test_int8.test_fused_expert_moe(device, (3, 25))


def attention(device):
    test_attention.test_kvcache_appends_and_rotates(
        np.random.default_rng(0), device, "auto", 3, True, True, "float32", None
    )
    test_paged_attention.test_new_prompts_later_chunks_decoding_and_idle_slots_in_one_step(device, "auto", "neox", True)


def sampling(device):
    test_sampling.test_seed_and_paddle_seed_repeat_their_draws(device)
    test_sampling.test_top_k_renorm_edges(device)
    test_sampling.test_min_p_edges(device)


every_family = pytest.mark.parametrize(
    "family", [layers, products, quantisation, routing, sorted_rows, attention, sampling]
)


@pytest.fixture
def no_extension(gpu, monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "LIBRARY", tmp_path / "_kernels.so")
    monkeypatch.setattr(extension, "kernels", extension.kernels.__wrapped__)
    monkeypatch.setattr(extension, "_capabilities", {})
    monkeypatch.setattr(backends, "_settled", {})
    monkeypatch.delitem(sys.modules, "paddle_moe._kernels")
    return gpu


@pytest.fixture
def plug_in(no_extension):
    if not paddle.zeros([1]).to(no_extension).place.is_custom_place():
        with pytest.raises(RuntimeError, match=r"paddle.moe build"):
            make_layer(SMALL, no_extension)
        pytest.skip("Paddle knows that this GPU is NVIDIA's, so it never falls back to the reference")
    return no_extension


@pytest.mark.gpu
@every_family
def test_on_a_plug_in_s_device(plug_in, family):
    family(plug_in)


@pytest.mark.gpu
def test_info_on_a_plug_in_s_device(plug_in, capsys):
    paddle.set_device(plug_in)
    assert cli.main(["info"]) == 0
    assert (
        capsys.readouterr().out.count("reference (Paddle's own ops run on another maker's device)") == len(FORMATS) + 1
    )


@every_family
def test_the_references_keep_to_kernels_that_plug_ins_have(family):
    paddle.base.core.clear_low_precision_op_list()
    paddle.set_flags({"FLAGS_low_precision_op_list": 3})
    try:
        family("cpu")
    finally:
        paddle.set_flags({"FLAGS_low_precision_op_list": 0})
    used = set(paddle.base.core.get_low_precision_op_list())
    assert used and used - set(PLUG_IN_KERNELS.split()) == set()
