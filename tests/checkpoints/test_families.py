"""Every family's block, against `transformers` on a checkpoint that it wrote."""

import json
import re
import shutil

import numpy as np
import paddle
import pytest
import torch
import transformers
from transformers.integrations.finegrained_fp8 import Fp8Dequantize
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from paddle_moe import FusedMoE, checkpoints, cli
from paddle_moe.checkpoints.families import config_of, hash_vocab_size
from paddle_moe.checkpoints.family_rows import FAMILIES, LACKING, STACKED
from paddle_moe.models.families import DECODER_FAMILIES
from paddle_moe.parallel.shard import MODES
from paddle_moe.reference import moe
from tests.equipment import ROOT
from tests.equipment.checkpoint_cases import (
    FP8_CONFIG,
    assert_same_state,
    edit_config,
    make_model,
    read_tensors,
    write_tensors,
)
from tests.equipment.family_cases import (
    ALIASES,
    HIDDEN,
    MODEL_TYPES,
    RENORMALIZE,
    ROUTING,
    make_family_model,
    moe_output,
)
from tests.equipment.moe_cases import array, relative_error, tensor
from tests.equipment.op_checks import to_paddle
from tests.equipment.played_ranks import play_well, played_groups


def assert_agrees(stored, x, expected):
    layer, inputs = FusedMoE._from_stored(stored, "bf16", "auto"), tensor(x, "float32")
    weights = stored.float_expert, stored.expert_biases(), stored.shared_gate()
    unquantized = moe.unquantized(inputs, *layer.route(inputs), layer.config, *weights)
    assert relative_error(array(unquantized), expected) < 1e-5
    assert relative_error(array(layer(inputs)), expected) < 0.01


def random_tokens():
    return torch.randn(2, 20, HIDDEN).bfloat16().float()


@pytest.mark.parametrize("model_type", MODEL_TYPES)
def test_a_block_agrees_with_transformers(tmp_path, model_type):
    model, x = make_family_model(model_type), random_tokens()
    for name, is_original in [("released", True), ("own", False)]:
        model.save_pretrained(tmp_path / name, save_original_format=is_original)
    assert_agrees(checkpoints.open_layer(tmp_path / "released", 1), x, moe_output(model, x))
    assert_same_state(*(FusedMoE.from_pretrained(tmp_path / name, 1) for name in ("released", "own")))


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_missing_key_takes_the_default_of_transformers(model_type):
    settings = transformers.AutoConfig.for_model(ALIASES.get(model_type, model_type)).get_text_config().to_dict()
    sizes = {"n_routed_experts": 64, "num_experts_per_tok": 2, "moe_intermediate_size": 128}
    settings |= {key: size for key, size in sizes.items() if key in settings} | {"model_type": model_type}
    optional = {*ROUTING, *RENORMALIZE, "shared_intermediate_size", "expert_selection_fn"}
    assert config_of({key: value for key, value in settings.items() if key not in optional}) == config_of(settings)


@pytest.mark.parametrize("is_original", [True, False])
def test_ernie_vl_s_image_tokens_have_experts_of_their_own(tmp_path, is_original):
    model, x = make_family_model("ernie4_5_vl_moe"), random_tokens()
    model.save_pretrained(tmp_path, save_original_format=is_original)
    expected = moe_output(model, x, moe_mm_token_type_ids=torch.ones(x.shape[:2]))
    assert_agrees(checkpoints.open_layer(tmp_path, 1, "vision"), x, expected)
    assert relative_error(array(FusedMoE.from_pretrained(tmp_path, 1, modality="vision")(tensor(x))), expected) < 0.01
    # The releases' config is flat, and has a list for the counts too.
    flat = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, **flat | {"model_type": "ernie4_5_moe_vl", "text_config": None, "moe_num_experts": [8, 8]})
    assert_agrees(checkpoints.open_layer(tmp_path, 1, "vision"), x, expected)
    assert_agrees(checkpoints.open_layer(tmp_path, 1), x, moe_output(model, x))


def test_a_modality_that_the_model_lacks_is_refused(tmp_path):
    make_model("ernie4_5_moe").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="modality must be 'text', not 'vision'"):
        FusedMoE.from_pretrained(tmp_path, 1, modality="vision")


@pytest.mark.parametrize("width", [64, 128, 144], ids=["square gate-up", "square down", "neither"])
def test_qwen3_vl_s_released_stacks_are_transposed_and_always_renormalised(tmp_path, width):
    model, x = make_model("qwen3_moe", moe_intermediate_size=width, norm_topk_prob=True), random_tokens()
    model.save_pretrained(tmp_path, save_original_format=False)
    tensors = {name: value.mT if value.ndim == 3 else value for name, value in read_tensors(tmp_path).items()}
    write_tensors(tmp_path, {name.replace("model.", "model.language_model."): value for name, value in tensors.items()})
    inner = {key: value for key, value in model.config.to_dict().items() if key not in ("norm_topk_prob", "model_type")}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl_moe", "text_config": inner}))
    assert_agrees(checkpoints.open_layer(tmp_path, 1), x, moe_output(model, x))


def test_deepseek_v2_ranks_a_group_by_its_best_score(tmp_path):
    model, x = make_family_model("deepseek_v2", topk_method="group_limited_greedy"), random_tokens()
    model.save_pretrained(tmp_path)
    stored = checkpoints.open_layer(tmp_path, 1)
    assert (stored.config.num_groups, stored.config.group_scoring) == (4, "best")
    assert_agrees(stored, x, moe_output(model, x))


def hash_case(folder, is_original=True, **changes):
    """Saves a DeepSeek-V4, and returns its first block, tokens and their ids."""
    model = make_family_model("deepseek_v4", **changes)
    model.save_pretrained(folder, save_original_format=is_original)
    return model.model.layers[0].mlp, random_tokens(), torch.randint(32, (2, 20))


@pytest.mark.parametrize(("scoring", "is_original"), [("sqrtsoftplus", True), ("sigmoid", False)])
def test_deepseek_v4_s_hash_layer_agrees_with_transformers(tmp_path, device, scoring, is_original):
    block, x, ids = hash_case(tmp_path, is_original, scoring_func=scoring)
    inputs, token_ids = tensor(x, "float32").to(device), to_paddle(ids.numpy(), device)
    paddle.set_device(device)
    layer = FusedMoE.from_pretrained(tmp_path, 0)
    chosen, weights = (value.cpu().numpy().reshape(40, 3) for value in layer.route(inputs, token_ids=token_ids))
    _, their_weights, their_chosen = block.gate(x, ids)
    np.testing.assert_array_equal(chosen, their_chosen)
    np.testing.assert_allclose(weights, their_weights, rtol=2e-5)
    assert relative_error(array(layer(inputs, token_ids=token_ids)), block(x, ids).numpy()) < 0.01


def test_the_demo_runs_a_hash_layer(tmp_path, capsys):
    hash_case(tmp_path)
    assert cli.main(["demo", "--model", str(tmp_path), "--tokens", "8"]) == 0
    assert "0.00% from the kernels" in capsys.readouterr().out


@pytest.mark.parametrize("parallel", MODES)
def test_ranks_load_a_hash_layer(tmp_path, parallel):
    (block, x, ids), groups = hash_case(tmp_path, moe_intermediate_size=192), played_groups(2)

    def run(rank):
        layer = FusedMoE.from_pretrained(tmp_path, 0, group=groups[rank], parallel=parallel)
        return layer(tensor(x, "float32"), token_ids=to_paddle(ids.numpy()))

    assert max(relative_error(array(y), block(x, ids).numpy()) for y in play_well(groups, run)) < 0.01


def test_the_releases_count_their_hash_layers(tmp_path):
    hash_case(tmp_path)
    edit_config(tmp_path, mlp_layer_types=None, num_hash_layers=1)
    assert [checkpoints.open_layer(tmp_path, index).config.hash_vocab_size for index in range(2)] == [32, 0]
    types = transformers.AutoConfig.for_model("deepseek_v4").mlp_layer_types
    sizes = [hash_vocab_size({"model_type": "deepseek_v4", "vocab_size": 32}, index) for index in range(len(types))]
    assert sizes == [32 * (each == "hash_moe") for each in types]


@pytest.mark.parametrize(
    ("index", "changes", "entry", "words"),
    [
        (0, {"mlp_layer_types": None, "num_hash_layers": 0}, 0, r"gate\.tid2eid has no place"),
        (1, {"mlp_layer_types": None, "num_hash_layers": 2}, 0, r"no tensor .*1\.ffn\.gate\.tid2eid"),
        (0, {"mlp_layer_types": ["hash", "moe"]}, 0, "config.json: mlp_layer_types must be"),
        (0, {"vocab_size": 33}, 0, r"tid2eid has shape \[32, 3\], but the config implies \[33, 3\]"),
        (0, {}, 8, r"safetensors: .*tid2eid must name experts from 0 to 7, not 8"),
    ],
)
def test_a_table_that_contradicts_the_config_is_refused(tmp_path, index, changes, entry, words):
    hash_case(tmp_path)
    tensors = read_tensors(tmp_path)
    next(value for name, value in tensors.items() if name.endswith("tid2eid"))[5, 1] = entry
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(tmp_path, index)


def test_gpt_oss_s_blocks_are_kept_and_have_the_values_of_transformers(tmp_path):
    model, x = make_family_model("gpt_oss"), random_tokens()
    model.save_pretrained(tmp_path)
    tensors = read_tensors(tmp_path)
    for name in [name for name in tensors if name.endswith(STACKED)]:
        count, depth, rows = tensors.pop(name).shape
        blocks = tensors[f"{name}_blocks"] = torch.randint(256, (count, rows, depth // 32, 16), dtype=torch.uint8)
        scales = tensors[f"{name}_scales"] = torch.randint(120, 123, (count, rows, depth // 32), dtype=torch.uint8)
        model.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))
    write_tensors(tmp_path, tensors)
    edit_config(tmp_path, quantization_config={"quant_method": "mxfp4"})
    layer, ups = (
        FusedMoE.from_pretrained(tmp_path, 1),
        tensors["model.layers.1.mlp.experts.gate_up_proj_blocks"][:, 1::2],
    )
    assert layer.weight_format == "mxfp4"
    assert (layer.state_dict()["up_gate_proj_weight"].numpy()[:, 256:] == ups.flatten(2).numpy()).all()
    assert relative_error(array(layer(tensor(x, "float32"))), moe_output(model, x)) < 0.01
    assert_agrees(checkpoints.open_layer(tmp_path, 1), x, moe_output(model, x))


def test_deepseek_v4_s_release_keeps_its_mxfp4_experts_and_its_fp8_shared_one(tmp_path):
    make_family_model("deepseek_v4").save_pretrained(tmp_path / "floats")
    tensors, values = read_tensors(tmp_path / "floats"), {}
    for name in [name for name in tensors if "experts." in name]:
        rows, depth = tensors[name].shape
        if "shared" in name:
            codes, cells = (4 * torch.randn(rows, depth)).to(torch.float8_e4m3fn), (rows // 128, depth // 128)
        else:
            codes, cells = torch.randint(-128, 128, (rows, depth // 2), dtype=torch.int8), (rows, depth // 32)
        scales = torch.randint(120, 123, cells, dtype=torch.uint8).view(torch.float8_e8m0fnu)
        values[name] = Fp8Dequantize(None)._dequantize_one(codes, scales, torch.float32)
        tensors |= {name: codes, name.replace("weight", "scale"): scales}
    write_tensors(tmp_path / "floats", read_tensors(tmp_path / "floats") | values)
    folder = shutil.copytree(tmp_path / "floats", tmp_path / "released")
    write_tensors(folder, {name.removeprefix("model."): value for name, value in tensors.items()})
    edit_config(folder, expert_dtype="fp4", quantization_config=FP8_CONFIG | {"scale_fmt": "ue8m0"})
    layer = FusedMoE.from_pretrained(folder, 1)
    assert (layer.weight_format, layer.shared_format) == ("mxfp4", "fp8_ue8m0")
    assert_same_state(*(FusedMoE.from_pretrained(path, 1, "bf16") for path in (folder, tmp_path / "floats")))


@pytest.mark.parametrize("parallel", MODES)
@pytest.mark.parametrize(
    ("model_type", "key"), [("gpt_oss", "intermediate_size"), ("qwen3_next", "moe_intermediate_size")]
)
def test_ranks_load_their_parts_of_biases_and_gates(tmp_path, model_type, key, parallel):
    model, x = make_family_model(model_type, **{key: 192}), random_tokens()
    model.save_pretrained(tmp_path)
    groups = played_groups(2)

    def run(rank):
        return FusedMoE.from_pretrained(tmp_path, 1, group=groups[rank], parallel=parallel)(tensor(x, "float32"))

    assert max(relative_error(array(y), moe_output(model, x)) for y in play_well(groups, run)) < 0.01


def test_kimi_k2_is_read_as_deepseek_v3(tmp_path):
    model, x = make_family_model("deepseek_v3"), random_tokens()
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="kimi_k2")
    assert_agrees(checkpoints.open_layer(tmp_path, 1), x, moe_output(model, x))


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("granitemoehybrid", {"shared_intermediate_size": 0}, r"shared_mlp\.input_linear\.weight has no place"),
        ("deepseek_v2", {"topk_method": "noaux_tc"}, "topk_method must be 'greedy'"),
        ("gpt_oss", {"swiglu_alpha": 1.0}, "swiglu_alpha must be 1.702"),
        ("qwen3_next", {"model_type": "flint"}, r"shared_expert_gate\.weight has no place"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob must be False"),
        ("hunyuan_v1_moe", {"moe_topk": [2, 3]}, "moe_topk must be an int"),
        ("laguna", {"moe_router_logit_softcapping": 30.0}, "moe_router_logit_softcapping must be"),
        ("olmoe", {"model_type": "nemotron_h"}, "nemotron_h needs experts without a gate.* one of afmoe, "),
        ("olmoe", {"model_type": "llava", "text_config": {"model_type": "llama4_text"}}, "llama4 needs"),
    ],
)
def test_a_look_alike_is_refused(tmp_path, model_type, changes, words):
    make_family_model(model_type).save_pretrained(tmp_path)
    edit_config(tmp_path, **changes)
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(tmp_path, 1)


def test_the_docs_name_every_family():
    page = (ROOT / "docs/checkpoints.md").read_text()
    lacking = [model_type for model_types in LACKING.values() for model_type in model_types]
    assert [model_type for model_type in [*FAMILIES, *lacking] if f"`{model_type}`" not in page] == []


def test_the_docs_say_which_families_load_as_whole_models():
    table = (ROOT / "docs/checkpoints.md").read_text().partition("| Whole model |")[2].partition("\n\n")[0]
    rows = (line.split(" | ") for line in table.splitlines()[2:])
    whole = "".join(model_types if answer == "Yes" else answer for _, model_types, answer, *_ in rows)
    assert set(re.findall(r"`(\w+)`", whole)) == set(DECODER_FAMILIES)
