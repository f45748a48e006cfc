"""The weight formats: their quantisers against `ml_dtypes`, and the kernels' decoders against the plain layout."""

import ml_dtypes
import numpy as np
import pytest
from moe_cases import array, relative_error, tensor, uneven_normal

from paddle_moe.formats import FORMATS
from paddle_moe.reference import nvfp4

GOLDEN = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.25, -0.5, -1, -1.5, -2, -3, -4, -6]


def e4m3(codes):
    return codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def e2m1(packed):
    nibbles = np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)
    return nibbles.view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def uneven_experts(dtype="float32"):
    generator = np.random.default_rng(0)
    gate_up, down = (uneven_normal(generator, shape, (1, 16)) for shape in ((3, 288, 208), (3, 208, 144)))
    gate_up[:, 144:] *= 10
    gate_up[1, 5], down[2] = 0, 0
    return tensor(gate_up, dtype), tensor(down, dtype)


def test_the_golden_block():
    codes, scales = nvfp4.quantize_rows(tensor([GOLDEN]), tensor([1], "float32"))
    assert (codes.numpy().tobytes().hex(), scales.view("uint8").item()) == ("2042647698badcfe", 0x38)


def test_nvfp4_rows_match_ml_dtypes():
    x = uneven_normal(np.random.default_rng(0), (64, 256), (1, 16)) * np.logspace(-6, 1, 64, dtype="f")[:, None]
    blocks, global_scale = x.reshape(64, 16, 16), np.float32(500)
    scales = (global_scale * (np.abs(blocks).max(2, keepdims=True) / 6)).clip(max=448)
    scales = scales.astype(ml_dtypes.float8_e4m3fn).astype(np.float32)
    factors = np.divide(global_scale, scales, np.zeros_like(scales), where=scales > 0)
    levels = (blocks * factors).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    codes, actual = nvfp4.quantize_rows(tensor(x, "float32"), tensor([global_scale], "float32"))
    np.testing.assert_array_equal(array(actual), scales[..., 0])
    np.testing.assert_array_equal(e2m1(codes.numpy()).view("int32"), levels.reshape(64, 256).view("int32"))
    rounded = nvfp4.round_rows(tensor(x, "float32"), tensor([1 / 500], "float32"))
    assert relative_error(array(rounded), (levels * scales / 500).reshape(64, 256)) < 1e-6


@pytest.mark.parametrize(
    ("name", "bound"), [("fp8", 0.03), ("fp8_ue8m0", 0.03), ("nvfp4", 0.085), ("int8", 0.01), ("bf16", 0.002)]
)
def test_a_round_trip_loses_what_the_format_explains(name, bound):
    weight_format, (gate_up, down) = FORMATS[name], uneven_experts()
    experts = weight_format.quantize(gate_up, down)
    assert [(value.shape, value.dtype) for value in experts] == weight_format.specs(3, 208, 144)
    for index in range(3):
        first, second = map(array, weight_format.dequantize(experts, index))
        for actual, expected in zip(
            [*np.split(first, 2), second], [*gate_up[index].chunk(2), down[index]], strict=True
        ):
            assert relative_error(actual, array(expected)) < bound


def test_nvfp4_tensors_mean_what_modelopt_s_do():
    experts = FORMATS["nvfp4"].quantize(*uneven_experts())
    codes, scales, multipliers = (value[0].numpy() for value in experts[:3])
    expected = e2m1(codes) * e4m3(scales).repeat(16, axis=1) * multipliers.repeat(144)[:, None]
    np.testing.assert_array_equal(array(FORMATS["nvfp4"].dequantize(experts, 0)[0]), expected)
    np.testing.assert_allclose(multipliers, np.abs(array(uneven_experts()[0][0])).reshape(2, -1).max(1) / 2688, 1e-6)


def test_the_scale_search_never_loses_and_gains_a_tenth():
    gate_up, down = uneven_experts()
    searched = FORMATS["nvfp4"].dequantize(FORMATS["nvfp4"].quantize(gate_up, down), 0)[1]
    plain = nvfp4.round_rows(down[0], down[0].abs().max() / 2688)
    errors = [np.linalg.norm(array(values - down[0]).reshape(-1, 16), axis=1) for values in (searched, plain)]
    assert (errors[0] <= errors[1] * 1.0001).all()
    assert np.linalg.norm(errors[0]) < 0.9 * np.linalg.norm(errors[1])


def test_ue8m0_scales_are_the_least_powers_of_two():
    rounded, plain = (FORMATS[name].quantize(*uneven_experts())[1].numpy() for name in ("fp8_ue8m0", "fp8"))
    np.testing.assert_array_equal(rounded, np.exp2(np.ceil(np.log2(plain))))
