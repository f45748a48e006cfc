"""`from_pretrained` on checkpoints that their formats' own tools wrote, against those tools' results."""

import json
import logging
import shutil
import subprocess
import sys

import huggingface_hub
import numpy as np
import paddle
import pytest
import torch
import transformers

from paddle_moe import FusedMoE, checkpoints, cli, extension
from paddle_moe.formats import FORMATS
from paddle_moe.reference import moe
from tests.equipment.checkpoint_cases import (
    FAMILIES,
    FP8_CONFIG,
    GRANITE,
    MLP,
    ROOT,
    WHOLE_BLOCKS,
    assert_same_state,
    edit_config,
    edit_tensors,
    make_model,
    moe_block,
    read_tensors,
    run_tool,
    save_fp8,
    write_tensors,
)
from tests.equipment.moe_cases import array, relative_error, tensor, tokens
from tests.equipment.op_checks import assert_same_bits


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie")
    make_model("ernie4_5_moe").save_pretrained(folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def shards(folder, of_layer):
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in weight_map.items() if name.startswith(MLP)}
    return [folder / shard for shard in sorted(needed if of_layer else set(weight_map.values()) - needed)]


@pytest.mark.parametrize("original_names", [True, False])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_layers_agree_with_transformers(tmp_path, model_type, original_names):
    model, x = make_model(model_type), torch.randn(2, 20, 128).bfloat16().float()
    model.save_pretrained(tmp_path, save_original_format=original_names)
    expected, layer, inputs = moe_block(model)(x).numpy(), FusedMoE.from_pretrained(tmp_path, 1), tensor(x, "float32")
    unquantized = moe.unquantized(
        inputs, *layer.route(inputs), layer.config, checkpoints.open_layer(tmp_path, 1).float_expert
    )
    assert relative_error(array(unquantized), expected) < 1e-5
    assert layer.weight_format == "bf16" and relative_error(array(layer(inputs)), expected) < 0.01
    # Six roundings to three mantissa bits, each of about 2.6%, reach the output.
    assert relative_error(array(FusedMoE.from_pretrained(tmp_path, 1, "fp8")(inputs)), expected) < 0.08


@pytest.mark.parametrize(
    ("changes", "field", "value"),
    [
        ({"scoring_func": "sigmoid"}, "scoring", "sigmoid"),
        ({"moe_gate_act": "sigmoid"}, "scoring", "sigmoid"),
        ({"norm_topk_prob": False}, "renormalize", False),
        ({"moe_norm_gate_logits": False}, "renormalize", False),
        ({"routed_scaling_factor": 2}, "routed_scaling_factor", 2),
        ({"swiglu_limit": 7.0}, "swiglu_limit", 7.0),
    ],
)
def test_settings_that_change_the_result_are_obeyed(folder, changes, field, value):
    assert getattr(checkpoints.open_layer(folder, 1).config, field) != value
    edit_config(folder, **changes)
    assert getattr(FusedMoE.from_pretrained(folder, 1).config, field) == value


def test_a_bias_that_is_switched_off_is_not_used(folder):
    assert FusedMoE.from_pretrained(folder, 1).state_dict()["gate.e_score_correction_bias"].numpy().all()
    edit_config(folder, moe_use_aux_free=False)
    assert not FusedMoE.from_pretrained(folder, 1).state_dict()["gate.e_score_correction_bias"].numpy().any()


@pytest.fixture(scope="module")
def quantized(tmp_path_factory):
    """Every family, through every tool."""
    root = tmp_path_factory.mktemp("quantized")
    for model_type in FAMILIES:
        make_model(model_type, **WHOLE_BLOCKS).bfloat16().save_pretrained(root / model_type)
    run_tool("quantizers", "quantizers.py", "write", *(root / model_type for model_type in FAMILIES))
    return root


TOOLS = {
    "transformers": ("fp8", ["weight"]),
    "compressed-fp8": ("fp8", ["weight"]),
    "modelopt": ("nvfp4", ["weight", "weight_scale"]),
    "compressed-nvfp4": ("nvfp4", ["weight_packed", "weight_scale"]),
}


@pytest.mark.parametrize(
    ("model_type", "tool"),
    [(family, tool) for family in FAMILIES for tool in TOOLS if not (family == "mixtral" and "compressed" in tool)],
)
def test_quantised_experts_have_the_values_that_their_tool_gives_them(quantized, model_type, tool):
    folder, (name, _) = quantized / model_type / tool, TOOLS[tool]
    stored, expected = checkpoints.open_layer(folder, 1), np.load(folder / "experts.npz")
    experts = stored.routed(FORMATS[name])
    actual = [experts.dequantize(FORMATS[name], index) for index in range(stored.config.num_experts)]
    tolerance = 2**-7 if "compressed" in tool else 1e-6  # compressed-tensors rounds its results to bf16
    for matrices, key in zip(zip(*actual, strict=True), ["gate_up", "down"], strict=True):
        np.testing.assert_allclose(array(paddle.stack(matrices)), expected[key], rtol=tolerance)
    layer, exact = FusedMoE.from_pretrained(folder, 1), FusedMoE.from_pretrained(folder.parent, 1)
    x = tokens(layer.config, 32)
    assert layer.weight_format == name
    # Three matrices, each 9.5% off in NVFP4.
    assert relative_error(array(layer(x)), array(exact(x))) < (0.08 if name == "fp8" else 0.22)


@pytest.mark.parametrize("tool", TOOLS)
def test_stored_codes_and_scales_are_kept_bit_for_bit(quantized, tool):
    folder = quantized / "qwen3_moe" / tool
    layer, tensors = FusedMoE.from_pretrained(folder, 1), read_tensors(folder)
    for ours, theirs in [("up_gate_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])]:
        for our_part, part in zip(["weight", "weight_scale"], TOOLS[tool][1], strict=False):
            expected = torch.cat([tensors[f"{MLP}experts.5.{name}.{part}"].view(torch.uint8) for name in theirs])
            np.testing.assert_array_equal(layer.state_dict()[f"{ours}_{our_part}"].numpy()[5], expected)


@pytest.mark.parametrize(
    ("tool", "part", "power"), [("modelopt", "input_scale", 1), ("compressed-nvfp4", "input_global_scale", -1)]
)
def test_calibrated_activations_take_the_widest_range(quantized, monkeypatch, tool, part, power):
    folder = quantized / "ernie4_5_moe" / tool
    scales = {name: value.item() ** power for name, value in read_tensors(folder).items() if name.endswith(part)}
    widest = [
        max(value for name, value in scales.items() if name.startswith(MLP) and ("down_proj" in name) == is_down)
        for is_down in (False, True)
    ]
    layer = FusedMoE.from_pretrained(folder, 1, "nvfp4_w4a4")
    np.testing.assert_allclose(layer.state_dict()["activation_scales"].numpy(), widest, rtol=1e-6)
    assert_same_bits(layer.up_gate_proj_weight, FusedMoE.from_pretrained(folder, 1).up_gate_proj_weight)
    monkeypatch.setattr(extension, "capability", lambda _: 100)
    assert checkpoints.open_layer(folder, 1).weight_format == "nvfp4_w4a4"


def test_an_unquantised_shared_expert_is_not_quantised_unasked(quantized, tmp_path):
    folder = shutil.copytree(quantized / "ernie4_5_moe/modelopt", tmp_path / "model")
    floats = {name: value for name, value in read_tensors(quantized / "ernie4_5_moe").items() if "shared" in name}
    write_tensors(
        folder, {name: value for name, value in read_tensors(folder).items() if "shared" not in name} | floats
    )
    layer = FusedMoE.from_pretrained(folder, 1)
    assert (layer.weight_format, layer.shared_format) == ("nvfp4", "bf16")
    state = layer.state_dict()
    expected = floats[MLP + "shared_experts.down_proj.weight"].float()
    np.testing.assert_array_equal(array(state["shared_experts.down_proj_weight"]), expected)
    assert FusedMoE.from_pretrained(folder, 1, "nvfp4_w4a4", shared_format="bf16").weight_format == "nvfp4_w4a4"


@pytest.mark.parametrize("value", [0.0, -1.0, float("nan")])
def test_a_senseless_global_scale_is_refused(quantized, tmp_path, value):
    folder = shutil.copytree(quantized / "qwen3_moe/compressed-nvfp4", tmp_path / "model")
    edit_tensors(folder, {"experts.2.up_proj.weight_global_scale": torch.tensor([value])})
    with pytest.raises(ValueError, match=r"experts\.2\.up_proj\.weight_global_scale must be positive"):
        FusedMoE.from_pretrained(folder, 1)


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16])
def test_fp8_with_ragged_blocks_is_kept_bit_for_bit(tmp_path, device, scale_type):
    tensors = save_fp8(tmp_path, "qwen3_moe", lambda shape: torch.rand(shape, dtype=scale_type))
    paddle.set_device(device)
    state = FusedMoE.from_pretrained(tmp_path, 1).state_dict()
    for ours, theirs in [("up_gate_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])]:
        names = [f"{MLP}experts.5.{projection}.weight" for projection in theirs]
        codes = torch.cat([tensors[name].view(torch.uint8) for name in names])
        np.testing.assert_array_equal(state[f"{ours}_weight"].cpu().numpy()[5], codes)
        scales = torch.cat([tensors[name + "_scale_inv"].float() for name in names])
        np.testing.assert_array_equal(state[f"{ours}_weight_scale_inv"].cpu().numpy()[5], scales)


@pytest.mark.parametrize("value", [float("nan"), float("-inf")])
@pytest.mark.parametrize("weight_format", ["nvfp4", "int8", "fp8", "bf16"])
def test_a_weight_that_is_not_finite_is_refused(folder, device, weight_format, value):
    weight = torch.zeros(144, 128)
    weight[3, 5] = value
    edit_tensors(folder, {"experts.7.up_proj.weight": weight})
    paddle.set_device(device)
    with pytest.raises(ValueError, match=r"model\.safetensors: .*experts\.7\.up_proj\.weight must be finite"):
        FusedMoE.from_pretrained(folder, 1, weight_format)


@pytest.mark.parametrize(("part", "value"), [("weight", "nan"), ("weight", "-nan"), ("weight_scale_inv", "inf")])
def test_stored_fp8_that_is_not_finite_is_refused(tmp_path, device, part, value):
    tensor = save_fp8(tmp_path, "qwen3_moe")[f"{MLP}experts.2.down_proj.{part}"]
    tensor[0, 1] = float(value)
    edit_tensors(tmp_path, {f"experts.2.down_proj.{part}": tensor})
    paddle.set_device(device)
    with pytest.raises(ValueError, match=r"experts\.2\.down_proj\.weight must be finite"):
        FusedMoE.from_pretrained(tmp_path, 1)


def test_a_linear_weight_is_read_as_it_is_stored(quantized):
    name, folder = "model.layers.1.self_attn.o_proj", quantized / "qwen3_moe"
    exact = read_tensors(folder)[f"{name}.weight"].float().numpy()
    for tool, kind, error in [(".", "bf16", 1e-9), ("transformers", "fp8", 0.03), ("modelopt", "nvfp4", 0.1)]:
        files, stored = checkpoints.CheckpointFiles(folder / tool), read_tensors(folder / tool)[f"{name}.weight"]
        matrix = checkpoints.read_linear(files, name, exact.shape)
        assert matrix.kind == kind and matrix.tensors[0].numpy().tobytes() == stored.view(torch.uint8).numpy().tobytes()
        assert relative_error(array(matrix.decode()), exact) < error
        np.testing.assert_array_equal(array(matrix.cut(1, range(64)).decode()), array(matrix.decode())[:, :64])


def test_a_linear_weight_that_cannot_be_read_names_the_cause(folder):
    name = "model.layers.0.mlp.up_proj"
    write_tensors(folder, read_tensors(folder) | {f"{name}.bias": torch.ones(256), f"{name}.lora_A": torch.ones(2)})
    files = checkpoints.CheckpointFiles(folder)
    for other, shape, words in [
        (name, [256, 128], "up_proj.lora_A has no place"),
        (name.replace("up", "gate"), [128, 256], r"has shape \[256, 128\], but the config implies"),
        (name.replace("up", "side"), [256, 128], "has no tensor .*side_proj.weight"),
    ]:
        with pytest.raises(ValueError, match=words):
            checkpoints.read_linear(files, other, shape)


def test_no_copy_leaves_a_mapped_file_to_a_background_thread(saved, tmp_path, monkeypatch):
    """On a GPU, a copy that does not block has its source freed by a thread that then deadlocks on the GIL."""
    to, calls = paddle.Tensor.to, []

    def recorded(tensor, *arguments, **options):
        if sys._getframe(1).f_globals["__name__"].startswith("paddle_moe"):
            calls.append(options.get("blocking"))
        return to(tensor, *arguments, **options)

    monkeypatch.setattr(paddle.Tensor, "to", recorded)
    FusedMoE.from_pretrained(saved, 1)
    assert cli.main(["quantize", str(saved), str(tmp_path / "fp8")]) == 0
    assert calls and all(calls)


def test_power_of_two_scales_are_kept_or_made(tmp_path):
    save_fp8(tmp_path, "qwen3_moe")
    made, plain = (FusedMoE.from_pretrained(tmp_path, 1, name) for name in ("fp8_ue8m0", "fp8"))
    x = tokens(made.config, 16)
    assert (np.frexp(made.down_proj_weight_scale_inv.numpy())[0] == 0.5).all()
    assert relative_error(array(made(x)), array(plain(x))) < 0.12
    edit_config(tmp_path, quantization_config=FP8_CONFIG | {"scale_fmt": "ue8m0"})
    with pytest.raises(ValueError, match="not powers of two"):
        FusedMoE.from_pretrained(tmp_path, 1)
    save_fp8(tmp_path, "qwen3_moe", lambda shape: 2.0 ** torch.randint(-3, 3, shape))
    plain = FusedMoE.from_pretrained(tmp_path, 1)
    edit_config(tmp_path, quantization_config=FP8_CONFIG | {"scale_fmt": "ue8m0"})
    assert FusedMoE.from_pretrained(tmp_path, 1).weight_format == "fp8_ue8m0"
    for name in FORMATS["fp8"].name, None:
        assert_same_state(FusedMoE.from_pretrained(tmp_path, 1, name), plain)


def as_fastdeploy_stores_it(tensors, code_type):
    renamed = {}
    for name, value in tensors.items():
        if "experts." in name and ".up_proj." not in name:
            if ".gate_proj." in name:
                value = torch.cat([value, tensors[name.replace("gate_proj", "up_proj")]])
            name = name.replace("gate_proj", "up_gate_proj").removesuffix("_inv")
            if name.endswith(".weight"):
                name, value = name.replace(".weight", ".quant_weight"), value.view(code_type)
        if name.startswith(MLP) and ".up_proj." not in name:
            renamed[name.replace("model.", "ernie.")] = value if "bias" in name else value.T
    return renamed


@pytest.mark.parametrize("code_type", [torch.int8, torch.float8_e4m3fn])
def test_ernie_s_paddle_fp8_equals_the_same_in_hugging_face_layout(tmp_path, device, code_type):
    tensors = save_fp8(tmp_path, "ernie4_5_moe", hidden_size=384, **WHOLE_BLOCKS)
    expected = FusedMoE.from_pretrained(tmp_path, 1)
    part = checkpoints.open_layer(tmp_path, 1).routed(FORMATS["fp8"], range(1, 3), range(128, 256)).named().values()
    write_tensors(tmp_path, as_fastdeploy_stores_it(tensors, code_type))
    edit_config(tmp_path, is_quantized=True, quantization_config={"moe_quant_type": "block_wise_fp8"})
    paddle.set_device(device)
    assert_same_state(FusedMoE.from_pretrained(tmp_path, 1), expected)
    actual = checkpoints.open_layer(tmp_path, 1).routed(FORMATS["fp8"], range(1, 3), range(128, 256)).named().values()
    for pair in zip(actual, part, strict=True):
        assert_same_bits(*pair)


def test_a_scale_block_that_straddles_gate_and_up_is_refused(tmp_path):
    write_tensors(tmp_path, as_fastdeploy_stores_it(save_fp8(tmp_path, "ernie4_5_moe"), torch.int8))
    with pytest.raises(ValueError, match="joins gate and up, so their width must be a multiple of 128, not 144"):
        FusedMoE.from_pretrained(tmp_path, 1)


@pytest.mark.parametrize("width", [range(128), range(128, 144)])
def test_a_part_of_a_layer_equals_that_part_of_the_whole(saved, width):
    stored, fp8 = checkpoints.open_layer(saved, 1), FORMATS["fp8"]
    gate_up, down = (matrix.numpy() for matrix in stored.routed(fp8).dequantize(fp8, 3))
    part = stored.routed(fp8, range(2, 5), width).dequantize(fp8, 1)
    np.testing.assert_array_equal(part[0].numpy(), gate_up[[*width, *(144 + row for row in width)]])
    np.testing.assert_array_equal(part[1].numpy(), down[:, width])
    with pytest.raises(ValueError, match="width must hold whole blocks of 128"):
        stored.routed(fp8, width=range(16, 144))
    with pytest.raises(ValueError, match=r"experts must be a range within range\(8\)"):
        stored.routed(fp8, range(4, 9))


def test_only_the_layer_s_shards_are_read(saved, folder, device):
    expected = FusedMoE.from_pretrained(saved, 1, weight_format="fp8")
    assert shards(folder, of_layer=False)
    for shard in shards(folder, of_layer=False):
        shard.unlink()
    (folder / "config.json").write_text((saved / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    paddle.set_device(device)
    layer = FusedMoE.from_pretrained(str(folder), 1, weight_format="fp8")
    shutil.rmtree(folder)
    assert (layer.backend == "reference") == (device == "cpu")
    assert_same_state(layer, expected)


def test_only_the_layer_s_shards_are_downloaded(saved, monkeypatch):
    revisions = {}

    def download(_, name, revision):
        if not (saved / name).exists():
            raise huggingface_hub.errors.EntryNotFoundError(name)
        revisions[name] = revision
        return saved / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    FusedMoE.from_pretrained("someone/model", 1)
    names = ["model.safetensors.index.json", *(shard.name for shard in shards(saved, of_layer=True))]
    assert revisions == {"config.json": None} | dict.fromkeys(names, saved.name)


@pytest.mark.parametrize(("root", "client", "shown"), [("INFO", 0, False), ("DEBUG", 0, True), ("INFO", "INFO", True)])
def test_downloads_log_their_requests_only_if_asked(saved, monkeypatch, caplog, root, client, shown):
    logger = logging.getLogger("httpx")

    def download(_, name, revision):
        logger.info("request")
        logger.warning("trouble")
        return saved / name

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    caplog.set_level(client, "httpx")
    caplog.set_level(root)
    checkpoints.CheckpointFiles("someone/model")
    logger.info("the user's own")
    assert caplog.messages == ["request"] * shown + ["trouble", "the user's own"]


MEASURE_MEMORY = """
import re, sys
from pathlib import Path
from paddle_moe import FusedMoE
def kilobytes(key):
    return int(re.search(key + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1])
import paddle
paddle.set_device("cpu")
FusedMoE.from_pretrained(sys.argv[1], 1)  # pages in the code
before = kilobytes("VmRSS")
layer = FusedMoE.from_pretrained(sys.argv[2], 1)
print(1024 * (kilobytes("VmHWM") - before))
"""


def test_loading_takes_less_than_twice_the_layer_s_memory(saved, folder):
    """Mapped pages of the file count too."""
    shapes = {"experts.gate_up_proj": [32, 1024, 1024], "experts.down_proj": [32, 1024, 512], "gate.weight": [32, 1024]}
    tensors = {MLP + name: torch.ones(shape, dtype=torch.bfloat16) for name, shape in shapes.items()}
    write_tensors(folder, tensors)
    edit_config(
        folder,
        model_type="qwen3_moe",
        hidden_size=1024,
        moe_intermediate_size=512,
        num_experts=32,
        num_experts_per_tok=2,
    )
    peak = int(subprocess.check_output([sys.executable, "-c", MEASURE_MEMORY, saved, folder], cwd=ROOT))
    assert 0.9 < peak / sum(value.nbytes for value in tensors.values()) < 2


def point_index_outside(folder):
    path = folder / "model.safetensors.index.json"
    path.write_text(path.read_text().replace('"model-0', '"../model-0'))


def leave_only_pickles(folder):
    for path in folder.glob("model*"):
        path.rename(folder / path.name.replace("model", "pytorch_model").replace("safetensors", "bin"))


DAMAGE = {
    "has no model-0": lambda folder: shards(folder, True)[0].unlink(),
    "model-0.* is truncated": lambda folder: (shard := shards(folder, True)[0]).write_bytes(shard.read_bytes()[:-9]),
    "git lfs pull": lambda folder: shards(folder, True)[0].write_text("version https://git-lfs.github.com/spec/v1\n"),
    "has no tensor .*, though model.safetensors.index.json says so": lambda folder: shutil.copy(
        shards(folder, False)[0], shards(folder, True)[0]
    ),
    "must have a weight_map": lambda folder: (folder / "model.safetensors.index.json").write_text("{}"),
    "outside the checkpoint": point_index_outside,
    "Pickled weights .* are never read": leave_only_pickles,
    "has no config.json": lambda folder: (folder / "config.json").unlink(),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text("{,"),
    "neither a folder nor a model": shutil.rmtree,
}


@pytest.mark.parametrize("words", DAMAGE)
def test_damaged_files_name_the_cause(folder, words):
    DAMAGE[words](folder)
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        FusedMoE.from_pretrained(folder, 1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"moe_intermediate_size": 128}, r"model-0.*gate_proj.weight has shape \[144, 128\], but the config implies"),
        ({"moe_num_experts": 7}, "experts.7.down_proj.weight has no place"),
        ({"moe_num_experts": 9}, "experts.8 is missing"),
        ({"moe_num_shared_experts": 0}, "shared_experts.down_proj.weight has no place"),
        ({"moe_num_shared_experts": "2"}, "config.json: moe_num_shared_experts must be an int"),
        ({"moe_num_experts": [8, 8]}, "config.json: moe_num_experts must be an int"),
        ({"moe_k": None}, "config.json: moe_k is missing"),
        ({"norm_topk_prob": None}, "config.json: norm_topk_prob is null, which may mean false or the default, true"),
        ({"routed_scaling_factor": float("nan")}, "config.json: routed_scaling_factor must be positive and finite"),
        ({"hidden_act": "gelu"}, "config.json: hidden_act must be"),
        ({"scoring_func": "tanh"}, "config.json: scoring_func must be"),
        ({"scoring_func": "sigmoid", "moe_gate_act": "softmax"}, "config.json: .* must agree"),
        ({"moe_group_experts": True}, "config.json: moe_group_experts must be False"),
        ({"model_type": "llama"}, "config.json: model_type must be one of"),
        ({"quantization_config": {"quant_method": "hqq"}}, "config.json: .*hqq"),
        ({"quantization_config": {"moe_quant_type": "w4a8"}}, "config.json: .*w4a8"),
        ({"quantization_config": FP8_CONFIG | {"activation_scheme": "static"}}, "config.json: .*static"),
        ({"quantization_config": FP8_CONFIG | {"weight_block_size": [1, 32]}}, "config.json: .*weight_block_size"),
    ],
)
def test_a_config_that_cannot_be_obeyed_names_the_cause(folder, changes, words):
    edit_config(folder, **changes)
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(folder, 1)


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"experts.3.up_proj.weight": None}, "experts.3 holds down_proj.weight, gate_proj.weight, but"),
        ({"experts.3.up_proj.pre_quant_scale": torch.ones(128)}, "pre_quant_scale has no place"),
        ({"experts.3.up_proj.weight": torch.ones(144, 128).to(torch.float8_e4m3fn)}, "not float8_e4m3fn"),
        ({"experts.3.up_proj.weight": torch.ones(144, 128).to(torch.float8_e4m3fnuz)}, "is F8_E4M3FNUZ"),
        ({"moe_statics.e_score_correction_bias": None}, "has no tensor .*e_score_correction_bias"),
    ],
)
def test_tensors_that_cannot_be_used_name_the_cause(folder, changes, words):
    edit_tensors(folder, changes)
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(folder, 1)


def test_bad_arguments_are_refused(saved):
    for index in (0, 2):
        with pytest.raises(ValueError, match=f"layer {index} is dense or does not exist. The MoE layers are 1"):
            FusedMoE.from_pretrained(saved, index)
    with pytest.raises(NotADirectoryError, match="give the folder"):
        FusedMoE.from_pretrained(saved / "config.json", 1)
    with pytest.raises(ValueError, match="has no activation scales"):
        FusedMoE.from_pretrained(saved, 1, "nvfp4_w4a4")


@pytest.mark.download
def test_granite_s_errors():
    """Real weights and activations. The expected medians come from a simulation of the format in PyTorch."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).eval()
    expected, seen = {0: 0.026, 12: 0.052, 23: 0.020}, {}
    for index in expected:
        model.model.layers[index].block_sparse_moe.register_forward_hook(
            lambda _, inputs, output, index=index: seen.update({index: (inputs[0][0].numpy(), output[0].numpy())})
        )
    with torch.no_grad():
        prose = (ROOT / "scripts/prose.txt").read_text()
        model(transformers.AutoTokenizer.from_pretrained(GRANITE)(prose, return_tensors="pt").input_ids[:, :256])
    for index, (x, y) in seen.items():
        actual = array(FusedMoE.from_pretrained(GRANITE, index, weight_format="fp8")(tensor(x, "float32")))
        assert np.median(relative_error(actual, y, axis=1)) == pytest.approx(expected[index], rel=0.15)
    # Without the search for each block's scale, this is 13.6%.
    actual = array(FusedMoE.from_pretrained(GRANITE, 12, weight_format="nvfp4")(tensor(seen[12][0], "float32")))
    assert np.median(relative_error(actual, seen[12][1], axis=1)) < 0.119
