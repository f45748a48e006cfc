"""The weight formats: their quantisers against `ml_dtypes`, and the kernels' decoders against the plain layout."""

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig
from paddle_moe.backends import cpu
from paddle_moe.formats import FORMATS, Experts, nvfp4
from tests.equipment.moe_cases import array, relative_error, tensor, uneven_normal
from tests.equipment.op_checks import assert_same_bits

GOLDEN = [0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 6, -0.25, -0.5, -1, -1.5, -2, -3, -4, -6]


def e4m3(codes):
    return codes.view(ml_dtypes.float8_e4m3fn).astype(np.float32)


def nibbles_of(packed):
    return np.stack([packed & 15, packed >> 4], axis=-1).reshape(*packed.shape[:-1], -1)


def e2m1(packed):
    return nibbles_of(packed).view(ml_dtypes.float4_e2m1fn).astype(np.float32)


def bf12(codes):
    runs = codes.reshape(len(codes), -1, 24)
    fractions, exponents = runs[..., :16].astype(np.uint16), nibbles_of(runs[..., 16:]).astype(np.uint16)
    bits = (fractions & 128) << 8 | exponents << 7 | fractions & 127
    return (bits.view(ml_dtypes.bfloat16).astype(np.float32) * np.float32(2**112)).reshape(len(codes), -1)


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
    ("name", "bound"),
    [
        ("fp8", 0.03),
        ("fp8_ue8m0", 0.03),
        ("fp8_channel", 0.03),
        ("nvfp4", 0.085),
        ("mxfp4", 0.125),
        ("int4", 0.095),
        ("int8", 0.01),
        ("bf12", 0.002),
        ("bf16", 0.002),
    ],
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


def test_mxfp4_matches_ml_dtypes():
    x = array(uneven_experts()[0][0, :, :192])
    codes, exponents = (value[0].numpy() for value in FORMATS["mxfp4"].quantize(tensor([x], "float32")).values())
    groups = x.reshape(288, 6, 32)
    scales = np.exp2(np.ceil(np.log2(np.abs(groups).max(2, keepdims=True) / 7)))
    np.testing.assert_array_equal(exponents.view(ml_dtypes.float8_e8m0fnu).astype(np.float32), scales[..., 0])
    levels = (groups / scales).clip(-6, 6).astype(ml_dtypes.float4_e2m1fn).astype(np.float32)
    np.testing.assert_array_equal(e2m1(codes), levels.reshape(288, 192))


def test_bf12_keeps_bf16_down_to_14_binades_under_the_largest_of_a_row():
    every = np.arange(1 << 16, dtype=np.uint16).view(ml_dtypes.bfloat16).astype(np.float32)
    row = every[np.abs(every) < 2**-3]
    x = np.stack([row, row * 2**40])
    stack = FORMATS["bf12"].quantize(tensor([x]))
    codes, scales = (value[0].numpy() for value in stack.values())
    assert scales.tolist() == [2**-4, 2**36]
    steps = scales[:, None] * np.float32(2**-21)
    expected = np.where(np.abs(x) >= 128 * steps, x, np.rint(x / steps) * steps)
    for actual in array(FORMATS["bf12"].dequantize(stack))[0], bf12(codes) * scales[:, None]:
        np.testing.assert_array_equal(actual.view("int32"), expected.view("int32"))


@pytest.mark.parametrize(
    ("name", "key", "value", "words"),
    [
        ("mxfp4", "weight_scale", 255, "finite.* not NaN"),
        ("mxfp4", "weight_scale", 161, r"at most 2\^33, not 2\^34"),
        ("int4", "weight_zero_point", 16, "at most 15"),
    ],
)
def test_fields_that_a_decoder_does_not_take_are_refused(name, key, value, words):
    layer = FusedMoE(MoEConfig(32, 16, 1, 1), name)
    state = layer.state_dict()
    with pytest.raises(ValueError, match=f"down_proj_{key} must be .*{words}"):
        layer.set_state_dict(state | {f"down_proj_{key}": paddle.full([1, 32, 1], value, "uint8")})


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("nvfp4_w4a4", "bf16")])
def test_weights_are_quantised_as_on_the_cpu(gpu, name, dtype):
    weights = [*uneven_experts(dtype)]
    weights[1] = tensor(array(weights[1]) * np.exp2(-np.random.default_rng(0).integers(0, 30, weights[1].shape)), dtype)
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


def every_code(name):
    """The tensors of a [256, 256] matrix in which codes and scales meet in every place, and its values."""
    rows, columns = np.ogrid[:256, :256]
    generator, ones = np.random.default_rng(0), np.ones(256, np.float32)
    if name == "int8":
        return [(rows + columns).astype(np.int8), ones], (rows + columns).astype(np.int8)
    if name == "bf12":
        codes = generator.integers(0, 256, (256, 384), np.uint8)
        return [codes, ones / 4], bf12(codes) / 4
    nibbles = ((columns + columns // 16) % 16 + 0 * rows).astype(np.uint8)
    codes = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    if name == "mxfp4":
        scales = ((rows + 17 * columns[:, :8]) % 120 + 41).astype(np.uint8)
        return [codes, scales], e2m1(codes) * np.exp2(scales - 127.0).repeat(32, axis=1)
    if name == "int4":
        scales = generator.integers(0, 0x7C00, (256, 8), np.uint16).view(np.float16) * generator.choice(
            [-1, 1], (256, 8)
        ).astype(np.float16)
        scales[0, :2], zeros = (65504, 2**-24), generator.integers(0, 16, (256, 8), np.uint8)
        levels = nibbles - zeros.repeat(32, axis=1).astype(np.float32)
        expected = levels * scales.astype(ml_dtypes.bfloat16).astype(np.float32).repeat(32, axis=1)
        return [codes, scales, ones * 2, zeros], expected.astype(ml_dtypes.bfloat16).astype(np.float32) * 2
    scales = (rows + 0 * columns[:, :16]).astype(np.uint8)
    scales[scales % 128 == 127] = 0  # NaN
    return [codes, scales, ones[:1]], e2m1(codes) * e4m3(scales).repeat(16, axis=1)


@pytest.mark.parametrize(
    "backend",
    [
        "reference",
        pytest.param("cpu", marks=pytest.mark.cpu_kernels),
        *(pytest.param(name, marks=pytest.mark.gpu) for name in ("auto", "portable")),
    ],
)
@pytest.mark.parametrize("name", ["nvfp4", "mxfp4", "int4", "int8", "bf12"])
def test_every_code_and_scale_decodes_exactly(request, name, backend):
    if backend == "cpu" and not cpu.is_built():
        pytest.skip("the CPU kernels are not built")
    device = "cpu" if backend in ("reference", "cpu") else request.getfixturevalue("gpu")
    down, expected = every_code(name)
    layer = layer_with_down(name, [each[None] for each in down], device, backend)
    few = [np.s_[first::32] for first in range(32 * (device != "cpu"))]
    for chosen in [np.s_[:], *few]:  # the tiled loop, and then `stream`
        np.testing.assert_array_equal(read_down(layer, device, chosen), expected[:, chosen])
