"""Our scale layouts, element by element, against CUTLASS's own layout functions evaluated on the host."""

import numpy as np
import paddle
import pytest

from paddle_moe import ops
from paddle_moe.backends.cuda import SM100_FORMATS
from paddle_moe.formats import FORMATS, nvfp4
from tests.equipment.moe_cases import array, make_layer, tensor, tokens
from tests.equipment.sm100_stand_in import scale_offsets, standing_in
from tests.layers.test_fused_moe_formats import UNEVEN


def as_bytes(values):
    return values.cpu().clone().view("uint8").numpy()


def per_value(scales, rows, depth, block):
    return scales.repeat(block[0], -2).repeat(block[1], -1)[..., :rows, :depth]


@pytest.mark.parametrize(("rows", "depth"), [(1, 16), (300, 400), (256, 1024)])
def test_the_nvfp4_operators_scales(kernels, device, rows, depth):
    generator = np.random.default_rng(0)
    x = tensor(
        generator.standard_normal((rows, depth))
        * per_value(2 ** generator.uniform(-6, 2, (rows, depth)), rows, depth, (1, 16))
    )
    global_scale = tensor([100], "float32")
    _, swizzled = ops.scaled_fp4_quant(x.to(device), global_scale.to(device))
    linear = as_bytes(nvfp4.quantize_rows(x, global_scale)[1])
    found = as_bytes(swizzled).ravel()[scale_offsets("Nvfp4", rows, depth)]
    np.testing.assert_array_equal(found, per_value(linear, rows, depth, (1, 16)))


def test_plain_fp8_scales_are_cutlass_s_blockwise_ones(kernels):
    indices = np.arange(np.prod(FORMATS["fp8"].specs(300, 400)["weight_scale_inv"].shape)).reshape(3, 4)
    np.testing.assert_array_equal(scale_offsets("Blockwise", 300, 400), per_value(indices, 300, 400, (128, 128)))


@pytest.mark.gpu
def test_packed_ue8m0_scales(gpu, kernels):
    exponents = np.random.default_rng(0).integers(100, 130, (2, 3, 4))
    packed = kernels.with_swizzled_scales(tensor(2.0 ** (exponents - 127), "float32").to(gpu))
    swizzled = as_bytes(packed)[-exponents.size * 512 :].reshape(2, -1)
    np.testing.assert_array_equal(
        swizzled[:, scale_offsets("MxFp8", 300, 400)], per_value(exponents, 300, 400, (128, 128))
    )


@pytest.mark.gpu
def test_packed_nvfp4_weights(gpu, kernels):
    codes, scales = (np.random.default_rng(0).integers(1, 127, (6, 144, width), np.uint8) for width in (200, 25))
    plain = (paddle.to_tensor(values.reshape(3, 288, -1)).to(gpu) for values in (codes, scales))
    packed_codes, swizzled = np.split(as_bytes(kernels.pack_nvfp4(*plain, 2)).reshape(6, -1), [256 * 256], axis=1)
    np.testing.assert_array_equal(packed_codes.reshape(6, 256, 256), np.pad(codes, [(0, 0), (0, 112), (0, 56)]))
    padded = np.pad(scales, [(0, 0), (0, 112), (0, 7)])
    np.testing.assert_array_equal(swizzled[:, scale_offsets("Nvfp4", 256, 512)], per_value(padded, 256, 512, (1, 16)))


@pytest.mark.gpu
@pytest.mark.parametrize("name", SM100_FORMATS)
def test_the_layouts_that_the_gpu_describes(gpu, name):
    with standing_in() as controls:
        layer = make_layer(UNEVEN, gpu, weight_format=name, backend="sm100")
        controls.compares_layouts = True
        assert array(layer(tokens(UNEVEN, 300).to(gpu))).any()
        weights = 3 * UNEVEN.hidden_size * (6 * UNEVEN.intermediate_size + UNEVEN.shared_intermediate_size)
        assert controls.offsets_compared > weights and controls.offsets_wrong == 0
