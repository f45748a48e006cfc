"""Every family's block, against `transformers` on a checkpoint that it wrote."""

import json

import pytest
import torch
import transformers

from paddle_moe import FusedMoE, checkpoints
from paddle_moe.checkpoints.families import config_of
from paddle_moe.checkpoints.family_rows import FAMILIES, LACKING
from paddle_moe.reference import moe
from tests.checkpoints.test_loading import assert_same_state
from tests.equipment import ROOT
from tests.equipment.checkpoint_cases import edit_config, make_model, read_tensors, write_tensors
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


def assert_agrees(stored, x, expected):
    layer, inputs = FusedMoE._from_stored(stored, "bf16", "auto"), tensor(x, "float32")
    unquantized = moe.unquantized(inputs, *layer.route(inputs), layer.config, stored.float_expert)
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
    # The releases' config is flat, and has a list for the counts too.
    flat = json.loads((tmp_path / "config.json").read_text())["text_config"]
    edit_config(tmp_path, **flat | {"model_type": "ernie4_5_moe_vl", "text_config": None, "moe_num_experts": [8, 8]})
    assert_agrees(checkpoints.open_layer(tmp_path, 1, "vision"), x, expected)
    assert_agrees(checkpoints.open_layer(tmp_path, 1), x, moe_output(model, x))


def test_a_modality_that_the_model_lacks_is_refused(tmp_path):
    make_model("ernie4_5_moe").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="modality must be 'text', not 'vision'"):
        checkpoints.open_layer(tmp_path, 1, "vision")


@pytest.mark.parametrize("width", [64, 128, 144], ids=["square gate-up", "square down", "neither"])
def test_qwen3_vl_s_released_stacks_are_transposed_and_always_renormalised(tmp_path, width):
    model, x = make_model("qwen3_moe", moe_intermediate_size=width, norm_topk_prob=True), random_tokens()
    model.save_pretrained(tmp_path, save_original_format=False)
    tensors = {name: value.mT if value.ndim == 3 else value for name, value in read_tensors(tmp_path).items()}
    write_tensors(tmp_path, {name.replace("model.", "model.language_model."): value for name, value in tensors.items()})
    inner = {key: value for key, value in model.config.to_dict().items() if key not in ("norm_topk_prob", "model_type")}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "qwen3_vl_moe", "text_config": inner}))
    assert_agrees(checkpoints.open_layer(tmp_path, 1), x, moe_output(model, x))


def test_kimi_k2_is_read_as_deepseek_v3(tmp_path):
    model, x = make_family_model("deepseek_v3"), random_tokens()
    model.save_pretrained(tmp_path)
    edit_config(tmp_path, model_type="kimi_k2")
    assert_agrees(checkpoints.open_layer(tmp_path, 1), x, moe_output(model, x))


@pytest.mark.parametrize(
    ("model_type", "changes", "words"),
    [
        ("granitemoehybrid", {"shared_intermediate_size": 0}, r"shared_mlp\.input_linear\.weight has no place"),
        ("deepseek_v2", {"topk_method": "group_limited_greedy"}, "topk_method must be 'greedy'"),
        ("deepseek_v2", {"norm_topk_prob": True}, "norm_topk_prob must be False"),
        ("hunyuan_v1_moe", {"moe_topk": [2, 3]}, "moe_topk must be an int"),
        ("laguna", {"moe_router_logit_softcapping": 30.0}, "moe_router_logit_softcapping must be"),
        ("olmoe", {"model_type": "qwen3_next"}, "qwen3_next needs a gate on the shared expert.* one of afmoe, "),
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
