"""The weight formats: their quantisers against `ml_dtypes`, and the kernels' decoders against the plain layout."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig
from paddle_moe.formats import FORMATS, Experts, nvfp4
from tests.equipment.moe_cases import array, relative_error, tensor, uneven_normal
from tests.equipment.op_checks import assert_same_bits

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
    experts = Experts.quantize(weight_format, gate_up, down)
    assert experts.map(lambda value: (value.shape, value.dtype)) == Experts.specs(weight_format, 3, 208, 144)
    for index in range(3):
        first, second = map(array, experts.dequantize(weight_format, index))
        for actual, expected in zip(
            [*np.split(first, 2), second], [*gate_up[index].chunk(2), down[index]], strict=True
        ):
            assert relative_error(actual, array(expected)) < bound


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("axis", [0, 1])
def test_a_cut_stack_has_the_values_of_that_part(name, axis):
    weight_format, part = FORMATS[name], range(128, (288, 208)[axis])
    stack = weight_format.quantize(uneven_experts()[0])
    whole, cut = (array(weight_format.dequantize(each)) for each in (stack, weight_format.cut(stack, axis, part)))
    np.testing.assert_array_equal(cut, whole.take(part, axis + 1))


def test_nvfp4_tensors_mean_what_modelopt_s_do():
    experts = Experts.quantize(FORMATS["nvfp4"], *uneven_experts())
    codes, scales, multipliers = (value[0].numpy() for value in experts.gate_up.values())
    expected = e2m1(codes) * e4m3(scales).repeat(16, axis=1) * multipliers.repeat(144)[:, None]
    np.testing.assert_array_equal(array(experts.dequantize(FORMATS["nvfp4"], 0)[0]), expected)
    np.testing.assert_allclose(multipliers, np.abs(array(uneven_experts()[0][0])).reshape(2, -1).max(1) / 2688, 1e-6)


def test_the_scale_search_never_loses_and_gains_a_tenth():
    _, down = uneven_experts()
    searched = FORMATS["nvfp4"].dequantize(FORMATS["nvfp4"].quantize(down))[0]
    plain = nvfp4.round_rows(down[0], down[0].abs().max() / 2688)
    errors = [np.linalg.norm(array(values - down[0]).reshape(-1, 16), axis=1) for values in (searched, plain)]
    assert (errors[0] <= errors[1] * 1.0001).all()
    assert np.linalg.norm(errors[0]) < 0.9 * np.linalg.norm(errors[1])


def test_ue8m0_scales_are_the_least_powers_of_two():
    down = uneven_experts()[1][:2]
    rounded, plain = (FORMATS[name].quantize(down)["weight_scale_inv"].numpy() for name in ("fp8_ue8m0", "fp8"))
    np.testing.assert_array_equal(rounded, np.exp2(np.ceil(np.log2(plain))))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", ["fp8", "fp8_ue8m0", "nvfp4", "int8"])
def test_weights_are_quantised_as_on_the_cpu(gpu, name, dtype):
    weights = uneven_experts(dtype)
    actual = Experts.quantize(FORMATS[name], *(value.to(gpu) for value in weights)).named()
    for key, expected in Experts.quantize(FORMATS[name], *weights).named().items():
        assert_same_bits(actual[key], expected)


def layer_with_down(name, down, device, backend):
    """One expert whose SwiGLU gives 16 for each input of 1 and 0 for each 0, so that one-hot tokens read `down` out."""
    weight_format, config = FORMATS[name], MoEConfig(256, 256, 1, 1)
    layer = FusedMoE.from_weights(
        config,
        None,
        tensor([np.vstack([np.eye(256) * 32, np.eye(256) / 2])]),
        tensor(np.zeros((1, 256, 256))),
        weight_format=name,
    )
    state = layer.state_dict() | dict(
        zip(Experts.names(weight_format)[-len(down) :], map(paddle.to_tensor, down), strict=True)
    )
    layer = FusedMoE(config, name, backend, _state={key: value.to(device) for key, value in state.items()})
    for key, value in layer.state_dict().items():
        assert_same_bits(value, state[key])
    return layer


def read_down(layer, device, rows):
    x = tensor(np.eye(256)[rows], "float32")
    routing = paddle.zeros([len(x), 1], "int32"), paddle.full([len(x), 1], 1 / 16, "float32")
    return array(layer.experts(*(value.to(device) for value in (x, *routing)))).T


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize("name", ["nvfp4", "int8"])
def test_every_code_and_scale_decodes_exactly(gpu, name, backend):
    rows, columns = np.ogrid[:256, :256]
    if name == "int8":
        expected = (rows + columns).astype(np.int8)
        down = expected[None], np.ones((1, 256), np.float32)
    else:
        # Each block holds all sixteen codes, and every scale meets every code in every place of a block.
        nibbles = ((columns + columns // 16) % 16 + 0 * rows).astype(np.uint8)
        codes, scales = nibbles[:, 0::2] | nibbles[:, 1::2] << 4, (rows + 0 * columns[:, :16]).astype(np.uint8)
        scales[scales % 128 == 127] = 0  # NaN
        expected = e2m1(codes) * e4m3(scales).repeat(16, axis=1)
        down = codes[None], scales[None], np.ones((1, 1), np.float32)
    layer = layer_with_down(name, down, gpu, backend)
    for chosen in [np.s_[:], *(np.s_[first::32] for first in range(32))]:  # the tiled loop, and then `stream`
        np.testing.assert_array_equal(read_down(layer, gpu, chosen), expected[:, chosen])
