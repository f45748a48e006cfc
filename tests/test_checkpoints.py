"""`from_pretrained` on checkpoints that `transformers` wrote, against its own MoE blocks."""

import json
import shutil

import numpy as np
import paddle
import pytest
import torch
import transformers
from moe_cases import array, assert_same_bits, relative_error, tensor
from safetensors.torch import load_file, save_file

from paddle_moe import FusedMoE, checkpoints
from paddle_moe.formats import FORMATS
from paddle_moe.reference import moe

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMALL = {
    "vocab_size": 32, "hidden_size": 128, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0,
}  # fmt: skip
FAMILIES = {
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 144, "moe_num_shared_experts": 2},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 144, "norm_topk_prob": False},
    "deepseek_v3": {
        "n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 144,
        "first_k_dense_replace": 1, "q_lora_rank": 16, "kv_lora_rank": 16,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 3},
}  # fmt: skip


def save_model(model_type, folder, **options):
    """Returns the MoE block of layer 1."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SMALL, **FAMILIES[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    layer = model.model.layers[1]
    block = layer.block_sparse_moe if model_type == "granitemoe" else layer.mlp
    for name, value in block.state_dict().items():
        value.normal_(std=0.03 if "correction_bias" in name else 0.1)
    model.save_pretrained(folder, **options)
    return block


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ernie")
    save_model("ernie4_5_moe", folder, max_shard_size="300KB")
    return folder


@pytest.fixture
def folder(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "model")


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def shards(folder, of_layer):
    weight_map = json.loads((folder / "model.safetensors.index.json").read_text())["weight_map"]
    needed = {shard for name, shard in weight_map.items() if name.startswith("model.layers.1.mlp.")}
    return [folder / shard for shard in sorted(needed if of_layer else set(weight_map.values()) - needed)]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_layers_agree_with_transformers(tmp_path, model_type):
    block = save_model(model_type, tmp_path)
    x = torch.randn(2, 20, 128).bfloat16().float()
    with torch.no_grad():
        expected = block(x).numpy()
    layer, inputs = FusedMoE.from_pretrained(tmp_path, 1, weight_format="fp8"), tensor(x, "float32")
    unquantized = moe.unquantized(
        inputs, *layer.route(inputs), layer.config, checkpoints.open_layer(tmp_path, 1).float_expert
    )
    assert relative_error(array(unquantized), expected) < 1e-5
    # Six roundings to three mantissa bits, each of about 2.6%, reach the output.
    assert relative_error(array(layer(inputs)), expected) < 0.08


@pytest.mark.parametrize("scale_type", [torch.float32, torch.bfloat16])
def test_fp8_checkpoints_are_kept_bit_for_bit(tmp_path, device, scale_type):
    save_model("qwen3_moe", tmp_path)
    tensors = load_file(tmp_path / "model.safetensors")
    for name in [name for name in tensors if ".experts." in name]:
        tensors[name] = (tensors[name] * 500).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = (torch.rand([-(-size // 128) for size in tensors[name].shape]) / 500).to(
            scale_type
        )
    save_file(tensors, tmp_path / "model.safetensors")
    edit_config(tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [128, 128]})
    paddle.set_device(device)
    state = FusedMoE.from_pretrained(tmp_path, 1).state_dict()
    for ours, theirs in [("up_gate_proj", ["gate_proj", "up_proj"]), ("down_proj", ["down_proj"])]:
        names = [f"model.layers.1.mlp.experts.5.{projection}.weight" for projection in theirs]
        codes = torch.cat([tensors[name].view(torch.uint8) for name in names])
        np.testing.assert_array_equal(state[f"{ours}_weight"].cpu().numpy()[5], codes)
        scales = torch.cat([tensors[name + "_scale_inv"].float() for name in names])
        np.testing.assert_array_equal(state[f"{ours}_weight_scale_inv"].cpu().numpy()[5], scales)


def test_only_the_layer_s_shards_are_read(saved, folder, device):
    expected = FusedMoE.from_pretrained(saved, 1, weight_format="fp8").state_dict()
    assert shards(folder, of_layer=False)
    for shard in shards(folder, of_layer=False):
        shard.unlink()
    (folder / "config.json").write_text((saved / "config.json").read_text(), "utf-8-sig", newline="\r\n")
    paddle.set_device(device)
    layer = FusedMoE.from_pretrained(str(folder), 1, weight_format="fp8")
    shutil.rmtree(folder)
    assert layer.backend == ("reference" if device == "cpu" else "sm90")
    for name, value in layer.state_dict().items():
        assert_same_bits(value, expected[name])


@pytest.mark.parametrize("width", [range(128), range(128, 144)])
def test_a_part_of_a_layer_equals_that_part_of_the_whole(saved, width):
    stored, fp8 = checkpoints.open_layer(saved, 1), FORMATS["fp8"]
    gate_up, down = (matrix.numpy() for matrix in fp8.dequantize(stored.routed(fp8), 3))
    part = fp8.dequantize(stored.routed(fp8, range(2, 5), width), 1)
    np.testing.assert_array_equal(part[0].numpy(), gate_up[[*width, *(144 + row for row in width)]])
    np.testing.assert_array_equal(part[1].numpy(), down[:, width])


def test_nothing_is_quantised_unasked(saved):
    assert FusedMoE.from_pretrained(saved, 1).weight_format == "bf16"


@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda folder: shards(folder, True)[0].unlink(), "has no model-0"),
        (
            lambda folder: (shard := shards(folder, True)[0]).write_bytes(shard.read_bytes()[:-9]),
            "model-0.* is truncated",
        ),
        (
            lambda folder: shards(folder, True)[0].write_text("version https://git-lfs.github.com/spec/v1\n"),
            "git lfs pull",
        ),
        (lambda folder: (folder / "config.json").unlink(), "has no config.json"),
        (lambda folder: (folder / "config.json").write_text("{,"), "config.json is not valid JSON"),
        (lambda folder: edit_config(folder, moe_intermediate_size=128), r"shape \[144, 128\], but config.json implies"),
        (lambda folder: edit_config(folder, hidden_act="gelu"), "config.json: hidden_act must be"),
        (lambda folder: edit_config(folder, moe_k=None), "config.json: moe_k is missing"),
        (lambda folder: edit_config(folder, model_type="llama"), "config.json: model_type must be one of"),
        (lambda folder: edit_config(folder, quantization_config={"quant_method": "awq"}), "config.json: .*awq"),
        (shutil.rmtree, "neither a folder nor a model"),
    ],
)
def test_damaged_checkpoints_name_the_cause(folder, damage, words):
    damage(folder)
    with pytest.raises((ValueError, FileNotFoundError), match=words):
        FusedMoE.from_pretrained(folder, 1, weight_format="fp8")


@pytest.mark.parametrize("index", [0, 2])
def test_a_dense_or_absent_layer_is_refused(saved, index):
    with pytest.raises(ValueError, match=f"layer {index} is dense or does not exist"):
        FusedMoE.from_pretrained(saved, index, weight_format="fp8")


PROSE = (
    "The harbour town woke slowly in winter. Before dawn the baker lit her ovens, and the smell of bread drifted down "
    "the narrow streets to the quay, where the fishermen were already checking their nets by lamplight. Nobody spoke "
    "much at that hour. The boats went out one after another, and by the time the children walked to school they were "
    "only specks against a grey horizon. In the afternoon the wind usually turned, bringing rain from the west, and "
    "the shopkeepers pulled in their signs. An old teacher who had retired there kept a record of the weather for "
    "forty years. He wrote down the temperature, the direction of the wind and the height of the tide, and he noticed "
    "that the storms were arriving earlier than they had when he was young. At first the council ignored his letters. "
    "Then, one November, the sea came over the wall and flooded the market square, and people began to ask what else "
    "his notebooks might tell them. Engineers came from the city, measured the wall, and proposed raising it by a "
    "metre. The work took three summers and cost far more than anyone had expected, but when the next great storm "
    "arrived the streets stayed dry, and the baker opened her shop at the usual time."
)


@pytest.mark.download
def test_granite_s_fp8_errors():
    """Real weights and activations. The expected medians come from a simulation of the format in PyTorch."""
    model = transformers.AutoModelForCausalLM.from_pretrained(GRANITE, dtype=torch.float32).eval()
    expected, seen = {0: 0.026, 12: 0.052, 23: 0.020}, {}
    for index in expected:
        model.model.layers[index].block_sparse_moe.register_forward_hook(
            lambda _, inputs, output, index=index: seen.update({index: (inputs[0][0].numpy(), output[0].numpy())})
        )
    with torch.no_grad():
        model(transformers.AutoTokenizer.from_pretrained(GRANITE)(PROSE, return_tensors="pt").input_ids[:, :256])
    for index, (x, y) in seen.items():
        actual = array(FusedMoE.from_pretrained(GRANITE, index, weight_format="fp8")(tensor(x, "float32")))
        assert np.median(relative_error(actual, y, axis=1)) == pytest.approx(expected[index], rel=0.15)
