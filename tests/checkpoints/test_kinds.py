"""The stored kinds beside block FP8 and NVFP4, as their own tools write them, and scales in other types."""

import json
import shutil

import numpy as np
import paddle
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize

from paddle_moe import FusedMoE, checkpoints
from paddle_moe.formats import FORMATS
from paddle_moe.parallel.shard import MODES
from tests.equipment.checkpoint_cases import (
    FP8_CONFIG,
    MLP,
    assert_same_state,
    edit_config,
    edit_tensors,
    make_model,
    read_tensors,
    run_tool,
    save_fp8,
    write_tensors,
)
from tests.equipment.model_cases import assert_same_weights, load, row_errors, their_logits
from tests.equipment.moe_cases import array, relative_error, tokens
from tests.equipment.op_checks import assert_same_bits
from tests.equipment.parallel_cases import assert_agrees, batch
from tests.equipment.played_ranks import play_well, played_groups

# What each folder holds, and the error that its rounding leaves in a layer's output.
KINDS = {
    "FP8": ("fp8_channel", 0.06),
    "FP8_DYNAMIC": ("fp8_channel", 0.06),
    "modelopt-fp8": ("fp8_channel", 0.06),
    "W8A8": ("int8", 0.02),
    "W8A16": ("int8_group", 0.02),
    "gptq-int8": ("int8_group", 0.02),
    "W4A16": ("int4", 0.25),
    "W4A16_ASYM": ("int4", 0.25),
    "awq": ("int4", 0.25),
    "gptq": ("int4", 0.25),
    "gptq-channel": ("int4", 0.25),
    "MXFP4A16": ("mxfp4", 0.25),
}
PROJECTION = f"{MLP}experts.5.down_proj"


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    folder = tmp_path_factory.mktemp("kinds")
    make_model("qwen3_moe", moe_intermediate_size=256, mlp_only_layers=[0]).bfloat16().save_pretrained(folder)
    run_tool("quantizers", "quantizers.py", "write-others", folder)
    return folder


def edit_quantization(folder, **changes):
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    edit_config(folder, quantization_config=config | changes)


@pytest.mark.parametrize("name", KINDS)
def test_the_weights_have_the_values_that_their_tool_gives_them(source, name):
    stored, expected = checkpoints.open_layer(source / name, 1), np.load(source / name / "experts.npz")
    assert stored.kinds == {KINDS[name][0]}
    tolerance = 2**-7 if name[0].isupper() else 1e-6  # compressed-tensors rounds its results to bf16
    for expert in range(stored.config.num_experts):
        for key, matrix in zip(["gate_up", "down"], stored.float_expert(expert), strict=True):
            np.testing.assert_allclose(array(matrix), expected[key][expert], rtol=tolerance)
    linear = checkpoints.read_linear(checkpoints.CheckpointFiles(source / name), PROJECTION, [128, 256])
    np.testing.assert_allclose(array(linear.decode()), expected["down"][5], rtol=tolerance)


@pytest.mark.parametrize("name", KINDS)
def test_a_layer_loads_in_the_format_that_is_asked_for(source, name):
    layer, exact = FusedMoE.from_pretrained(source / name, 1, "bf16"), FusedMoE.from_pretrained(source, 1)
    x = tokens(layer.config, 32)
    assert relative_error(array(layer(x)), array(exact(x))) < KINDS[name][1]


@pytest.mark.parametrize("name", KINDS)
def test_a_rank_s_slice_is_that_of_the_whole(source, name):
    stored = checkpoints.open_layer(source / name, 1)
    gate_up, down = (array(stack) for stack in stored.routed(FORMATS["bf16"]).named().values())
    part = list(stored.routed(FORMATS["bf16"], range(2, 4), range(128, 256)).named().values())
    np.testing.assert_array_equal(array(part[0]), gate_up[2:4].reshape(2, 2, 2, 128, 128)[:, :, 1].reshape(2, 256, 128))
    np.testing.assert_array_equal(array(part[1]), down[2:4, :, 128:])


@pytest.mark.parametrize("name", [name for name in KINDS if KINDS[name][0] not in FORMATS])
def test_a_kind_that_no_layer_holds_is_not_requantised_unasked(source, name):
    with pytest.raises(
        ValueError, match=f"has routed experts in {KINDS[name][0]}, which no layer holds.*Pass weight_format"
    ):
        FusedMoE.from_pretrained(source / name, 1)


@pytest.mark.parametrize("name", [name for name in KINDS if KINDS[name][0] in FORMATS])
def test_a_layer_keeps_the_stored_tensors(source, name):
    layer, matrix = FusedMoE.from_pretrained(source / name, 1), checkpoints.open_layer(source / name, 1).matrices(5)[2]
    assert layer.weight_format == KINDS[name][0]
    for key, stored in zip(FORMATS[layer.weight_format].tensor_names, matrix.tensors, strict=True):
        assert_same_bits(layer.state_dict()[f"down_proj_{key}"][5].reshape(stored.shape), stored)
    x, widened = tokens(layer.config, 32), FusedMoE.from_pretrained(source / name, 1, "bf16")
    assert relative_error(array(layer(x)), array(widened(x))) < (0.06 if "fp8" in layer.weight_format else 0.01)


@pytest.mark.parametrize("name", KINDS)
def test_a_whole_model_has_the_logits_of_its_tool_s_values(source, tmp_path, device, name):
    is_kept = KINDS[name][0] in FORMATS
    kind, model = KINDS[name][0] if is_kept else "bf16", load(source / name, device, None if is_kept else "bf16")
    dense, sparse = model.decoder.layers
    parts = dense.qkv_proj, dense.o_proj, dense.mlp.up_gate_proj, dense.mlp.down_proj, sparse.mlp
    assert {part.weight_format for part in parts} == {kind}
    values = {f"{stem}.weight": torch.tensor(value) for stem, value in np.load(source / name / "values.npz").items()}
    shutil.copy(source / "config.json", tmp_path)
    write_tensors(tmp_path, read_tensors(source) | values)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).requires_grad_(False)
    ids = list(range(1, 32))
    # FP8 rounds the activations too.
    assert np.median(row_errors(model(ids), their_logits(theirs, ids))) < (0.12 if "fp8" in kind else 0.02)


@pytest.mark.parametrize("parallel", MODES)
@pytest.mark.parametrize("name", ["FP8", "W4A16_ASYM", "awq", "gptq-channel", "MXFP4A16"])
def test_ranks_keep_their_parts_in_the_stored_kind(source, name, parallel):
    groups, whole = played_groups(2), FusedMoE.from_pretrained(source / name, 1)
    layers = play_well(
        groups, lambda rank: FusedMoE.from_pretrained(source / name, 1, group=groups[rank], parallel=parallel)
    )
    inputs = [batch(whole.config, parallel, rank, counts=[9, 4]) for rank in range(2)]
    for layer, x, y in zip(layers, inputs, play_well(groups, lambda rank: layers[rank](inputs[rank])), strict=True):
        assert layer.weight_format == KINDS[name][0]
        assert_agrees(y, whole(x))


def test_gptq_s_biases_of_zeros_change_nothing(source, tmp_path):
    folder, tensors = shutil.copytree(source / "gptq", tmp_path / "model"), read_tensors(source / "gptq")
    scales = {name: value for name, value in tensors.items() if name.endswith(".scales")}
    tensors |= {name.replace("scales", "bias"): torch.zeros_like(value[0]) for name, value in scales.items()}
    write_tensors(folder, tensors)
    assert_same_weights(load(folder), load(source / "gptq"))
    for stem in PROJECTION, "model.layers.0.self_attn.o_proj":
        write_tensors(folder, tensors | {f"{stem}.bias": torch.eye(128)[7].half()})
        with pytest.raises(ValueError, match=f"{stem}.bias has no place"):
            load(folder)


def test_int8_is_kept_bit_for_bit(source):
    layer, tensors = FusedMoE.from_pretrained(source / "W8A8", 1), read_tensors(source / "W8A8")
    state, scales = layer.state_dict(), tensors[f"{PROJECTION}.weight_scale"].float()
    assert layer.weight_format == "int8"
    np.testing.assert_array_equal(state["down_proj_weight"].numpy()[5], tensors[f"{PROJECTION}.weight"])
    np.testing.assert_array_equal(state["down_proj_weight_scale"].numpy()[5], scales[:, 0])


def test_packed_int8_with_a_scale_for_each_channel_is_kept_too(source, tmp_path):
    folder, tensors = shutil.copytree(source / "W8A8", tmp_path / "model"), {}
    for name, value in read_tensors(folder).items():
        is_codes = value.dtype == torch.int8
        tensors[name + "_packed" * is_codes] = (value.view(torch.uint8) ^ 128).view(torch.int32) if is_codes else value
    write_tensors(folder, tensors)
    assert_same_state(FusedMoE.from_pretrained(folder, 1), FusedMoE.from_pretrained(source / "W8A8", 1))


def test_gptq_s_second_version_stores_its_zero_points_as_they_are(source, tmp_path):
    folder = shutil.copytree(source / "gptq", tmp_path / "model")
    tensors = {name: value for name, value in read_tensors(folder).items() if not name.endswith("g_idx")}
    write_tensors(folder, {name: value + 0x11111111 if "qzeros" in name else value for name, value in tensors.items()})
    edit_quantization(folder, checkpoint_format="gptq_v2")
    assert_same_state(*(FusedMoE.from_pretrained(path, 1, "bf16") for path in (folder, source / "gptq")))


def save_random(folder, parts, **settings):
    """A Qwen3 whose experts have the tensors that `parts` makes for a shape. Returns one matrix's."""
    make_model("qwen3_moe", moe_intermediate_size=256).save_pretrained(folder)
    tensors = read_tensors(folder)
    for name in [name for name in tensors if "experts." in name]:
        made = parts(*tensors.pop(name).shape)
        tensors |= {name.removesuffix("weight") + suffix: value for suffix, value in made.items()}
    write_tensors(folder, tensors)
    edit_config(folder, **settings)
    return {suffix: tensors[f"{PROJECTION}.{suffix}"] for suffix in made}


def random_bytes(rows, columns):
    return torch.randint(256, (rows, columns), dtype=torch.uint8)


def exponents(rows, columns):
    return torch.randint(118, 124, (rows, columns), dtype=torch.uint8).view(torch.float8_e8m0fnu)


def fp8_codes(rows, columns):
    return (64 * torch.randn(rows, columns)).to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("parts", "kind", "settings"),
    [
        (
            lambda rows, columns: {
                "weight": random_bytes(rows, columns // 2).view(torch.int8),
                "scale": exponents(rows, columns // 32),
            },
            "mxfp4",
            {"expert_dtype": "fp4", "quantization_config": FP8_CONFIG | {"scale_fmt": "ue8m0"}},
        ),
        (
            lambda rows, columns: {"weight": fp8_codes(rows, columns), "weight_scale_inv": torch.rand([]) / 512},
            "fp8_channel",
            {"quantization_config": {"quant_method": "fp8", "activation_scheme": "static"}},
        ),
    ],
)
def test_the_kinds_of_transformers_fp8_method_have_its_values(tmp_path, device, parts, kind, settings):
    codes, scales = save_random(tmp_path, parts, **settings).values()
    paddle.set_device(device)
    down = checkpoints.open_layer(tmp_path, 1).matrices(5)[2]
    assert down.kind == kind
    expected = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
    np.testing.assert_array_equal(array(down.decode()), expected)


def test_int4_that_only_the_language_model_s_config_describes(tmp_path, device):
    """As in Kimi-K2.5."""

    def parts(rows, columns):
        words = random_bytes(rows, columns // 2).view(torch.int32)
        return {"weight_packed": words, "weight_scale": (torch.rand(rows, columns // 32) / 64).bfloat16()}

    scheme = {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 32, "symmetric": True}}
    quantization = {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}
    words, scales = save_random(tmp_path, parts, quantization_config=quantization).values()
    config = tmp_path / "config.json"
    config.write_text(json.dumps({"model_type": "kimi_k25", "text_config": json.loads(config.read_text())}))
    levels = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    expected = (levels * scales.float().repeat_interleave(32, 1)).bfloat16().float()
    paddle.set_device(device)
    state = FusedMoE.from_pretrained(tmp_path, 1, "bf16").state_dict()
    np.testing.assert_array_equal(array(state["down_proj_weight"])[5], expected)


@pytest.mark.parametrize(("group", "kind"), [(32, "int4"), (64, "int4"), (16, "int4_group")])
def test_int4_s_bf16_scales_stay_exact_beyond_the_range_of_fp16(tmp_path, group, kind):
    def parts(rows, columns):
        scales = torch.randn(rows, columns // group) * 2.0 ** torch.randint(-40, 20, (rows, 1))
        return {"weight_packed": random_bytes(rows, columns // 2).view(torch.int32), "weight_scale": scales.bfloat16()}

    scheme = {"weights": {"type": "int", "num_bits": 4, "strategy": "group", "group_size": group}}
    quantization = {"quant_method": "compressed-tensors", "config_groups": {"group_0": scheme}}
    words, scales = save_random(tmp_path, parts, quantization_config=quantization).values()
    down = checkpoints.open_layer(tmp_path, 1).matrices(5)[2]
    levels = (words[..., None] >> torch.arange(0, 32, 4) & 15).flatten(1) - 8
    assert down.kind == kind
    np.testing.assert_array_equal(array(down.decode()), levels * scales.float().repeat_interleave(group, 1))


def test_routed_and_shared_experts_each_keep_their_kind(tmp_path):
    quantized = save_fp8(tmp_path / "fp8", "deepseek_v3", lambda shape: torch.rand(shape) + 1)
    mixed = shutil.copytree(tmp_path / "fp8", tmp_path / "mixed")
    tensors = {name: value for name, value in quantized.items() if not ("shared" in name and "scale" in name)}
    write_tensors(mixed, {name: value.bfloat16() if "shared" in name else value for name, value in tensors.items()})
    layer, plain = FusedMoE.from_pretrained(mixed, 1), FusedMoE.from_pretrained(tmp_path / "fp8", 1).state_dict()
    assert (layer.weight_format, layer.shared_format) == ("fp8", "bf16")
    assert_same_bits(layer.state_dict()["down_proj_weight"], plain["down_proj_weight"])
    expected = tensors[f"{MLP}shared_experts.down_proj.weight"].float()
    np.testing.assert_array_equal(array(layer.state_dict()["shared_experts.down_proj_weight"]), expected)
    assert FusedMoE.from_pretrained(mixed, 1, "int8").shared_format == "int8"
    assert FusedMoE.from_pretrained(mixed, 1, shared_format="bf12").weight_format == "fp8"
    write_tensors(
        mixed,
        {
            name: value.bfloat16() if name == f"{PROJECTION}.weight" else value
            for name, value in quantized.items()
            if name != f"{PROJECTION}.weight_scale_inv"
        },
    )
    with pytest.raises(ValueError, match=r"has routed experts in bf16 and in fp8.*Pass weight_format"):
        FusedMoE.from_pretrained(mixed, 1)


@pytest.mark.parametrize(
    "convert",
    [
        torch.Tensor.half,
        torch.Tensor.double,
        lambda scales: scales.to(torch.float8_e4m3fn),
        lambda scales: scales.to(torch.float8_e8m0fnu),
        lambda scales: scales.to(torch.float8_e8m0fnu).view(torch.uint8),
    ],
)
def test_block_scales_of_any_type_give_the_same_layer(tmp_path, device, convert):
    tensors = save_fp8(tmp_path, "qwen3_moe", lambda shape: 2.0 ** torch.randint(0, 4, shape))
    expected = FusedMoE.from_pretrained(tmp_path, 1)
    write_tensors(tmp_path, {name: convert(value) if "scale" in name else value for name, value in tensors.items()})
    paddle.set_device(device)
    assert_same_state(FusedMoE.from_pretrained(tmp_path, 1), expected)


def test_nvfp4_s_block_scales_may_be_floats_that_e4m3_holds(tmp_path):
    def parts(rows, columns):
        scales = fp8_codes(rows, columns // 16).float().abs()
        return {"weight": random_bytes(rows, columns // 2), "weight_scale": scales, "weight_scale_2": torch.rand([])}

    scales = save_random(tmp_path, parts)["weight_scale"]
    stored = FusedMoE.from_pretrained(tmp_path, 1).state_dict()["down_proj_weight_scale"].numpy()[5]
    np.testing.assert_array_equal(stored, scales.to(torch.float8_e4m3fn).view(torch.uint8))
    edit_tensors(tmp_path, {"experts.5.down_proj.weight_scale": scales * 1.01})
    with pytest.raises(ValueError, match=r"down_proj\.weight_scale has block scales that e4m3 does not hold"):
        FusedMoE.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("W4A8", {}, "W4A8"),
        ("MXFP8A16", {}, "MXFP8"),
        ("W4A16", {"config_groups": {"0": {"weights": {"num_bits": 4, "actorder": "group"}}}}, "reordered GPTQ"),
        ("W4A16", {"config_groups": {"0": {"weights": {"num_bits": 3}}}}, "W3A16"),
        ("gptq", {"desc_act": True}, "reordered GPTQ"),
        ("gptq", {"bits": 3}, "bits 3"),
        ("gptq", {"checkpoint_format": "marlin"}, "marlin"),
        ("awq", {"version": "gemv"}, "gemv"),
        ("modelopt-fp8", {"quant_algo": "W4A8_AWQ"}, "W4A8_AWQ"),
        ("W8A8", {"quant_method": None, "quantization": "wint2"}, "wint2"),
    ],
)
def test_other_kinds_are_refused_by_name(source, tmp_path, name, changes, words):
    folder = shutil.copytree(source / name, tmp_path / "model")
    edit_quantization(folder, **changes)
    with pytest.raises(ValueError, match=f"config.json: quantization_config has .*{words}.*weights must be floats, "):
        FusedMoE.from_pretrained(folder, 1, "bf16")


@pytest.mark.parametrize(
    ("name", "part", "change", "words"),
    [
        ("gptq", "g_idx", lambda indices: indices.flip(0), "g_idx reorders the inputs"),
        ("awq", "scales", lambda scales: scales * float("inf"), "qweight must be finite"),
        ("awq", "qzeros", lambda zeros: None, "experts.5 holds .*, but experts must be"),
        ("MXFP4A16", "weight_scale", lambda scales: scales | 255, "weight_scale has scales that are not powers of two"),
        ("FP8_DYNAMIC", "weight_scale", lambda scales: scales[:64], r"weight_scale has shape \[64, 1\]"),
    ],
)
def test_damaged_tensors_name_the_cause(source, tmp_path, name, part, change, words):
    folder = shutil.copytree(source / name, tmp_path / "model")
    edit_tensors(folder, {f"experts.5.down_proj.{part}": change(read_tensors(folder)[f"{PROJECTION}.{part}"])})
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(folder, 1, "bf16")
