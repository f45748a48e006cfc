"""A config's keys are obeyed or refused by name."""

import json

import numpy as np
import pytest
import transformers
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from paddle_moe.models.config import decoder_config_of
from paddle_moe.models.families import DECODER_FAMILIES
from tests.equipment.family_cases import ALIASES
from tests.equipment.model_cases import MODELS, YARN, folder_of, their_model


def settings_of(name):
    return json.loads((folder_of(name) / "config.json").read_text())


def test_every_family_has_a_test_model():
    assert {model_type for model_type, _ in MODELS.values()} == set(DECODER_FAMILIES) - set(ALIASES)


@pytest.mark.parametrize("model_type", DECODER_FAMILIES)
def test_missing_keys_mean_what_they_do_in_transformers(model_type):
    defaults = DECODER_FAMILIES[model_type].defaults
    given = {} if "head_dim" in defaults else {"head_dim": 128}
    given |= {"num_experts_per_tok": 6, "moe_intermediate_size": 1408} if model_type == "deepseek_v2" else {}
    settings = transformers.AutoConfig.for_model(ALIASES.get(model_type, model_type), **given).to_dict()
    settings["model_type"] = model_type
    bare = {key: value for key, value in settings.items() if key not in (*defaults, "rope_parameters", "layer_types")}
    assert decoder_config_of(bare) == decoder_config_of(settings)


@pytest.mark.parametrize(
    "rope",
    [
        YARN,
        YARN | {"attention_factor": 0.9, "beta_fast": 4, "beta_slow": 2, "truncate": False},
        YARN | {"mscale": 0.7, "mscale_all_dim": 1.3, "partial_rotary_factor": 0.25},
        {"rope_type": "yarn", "factor": 2.0, "rope_theta": 1e6},
        {"rope_type": "linear", "factor": 3.0, "rope_theta": 1e4},
    ],
)
def test_scaled_rope_is_that_of_transformers(rope):
    theirs = transformers.AutoConfig.for_model("glm4_moe", head_dim=128, rope_parameters=dict(rope))
    frequencies, magnitude = ROPE_INIT_FUNCTIONS[rope["rope_type"]](theirs)
    ours = decoder_config_of(theirs.to_dict()).rope
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=2e-6)
    assert ours.magnitude == pytest.approx(magnitude)


def test_rope_may_be_written_as_before_version_5():
    newer, scaling = settings_of("qwen-options"), {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64}
    older = newer | {"rope_parameters": None, "rope_theta": 1000, "rope_scaling": scaling}
    added = newer | {"rope_parameters": {"rope_type": "default", "rope_theta": 1000}, "rope_scaling": scaling}
    assert decoder_config_of(older) == decoder_config_of(added) == decoder_config_of(newer)


def test_yarn_s_trained_length_may_stand_beside_its_parameters():
    settings = settings_of("qwen-options") | {"original_max_position_embeddings": 16}
    ours = decoder_config_of(settings).rope
    frequencies, _ = ROPE_INIT_FUNCTIONS["yarn"](transformers.Qwen3MoeConfig.from_dict(settings))
    np.testing.assert_allclose(ours.frequencies, frequencies, rtol=2e-6)


def test_yarn_lengthens_the_context():
    assert decoder_config_of(settings_of("qwen-options") | {"max_position_embeddings": 64}).rope.max_length == 256


@pytest.mark.parametrize(
    ("model_type", "changes"),
    [
        ("ernie4_5_moe", {"moe_layer_start_index": 2, "moe_layer_end_index": 5, "moe_layer_interval": 2}),
        ("qwen3_moe", {"decoder_sparse_step": 2, "mlp_only_layers": [3]}),
        ("glm4_moe", {"first_k_dense_replace": 3}),
    ],
)
def test_the_dense_layers_are_those_of_transformers(model_type, changes):
    name = next(name for name, (kind, _) in MODELS.items() if kind == model_type)
    config = type(their_model(name).config).from_dict(settings_of(name) | changes | {"num_hidden_layers": 8})
    layers = transformers.AutoModelForCausalLM.from_config(config).model.layers
    assert decoder_config_of(config.to_dict()).has_experts == tuple(hasattr(each.mlp, "experts") for each in layers)


@pytest.mark.parametrize(
    ("name", "changes", "named"),
    [
        ("qwen", {"model_type": "deepseek_v32"}, "model_type"),
        ("deepseek-v3", {"kv_lora_rank": 256}, "kv_lora_rank"),
        ("deepseek-v3", {"num_key_value_heads": 2}, "num_key_value_heads"),
        ("deepseek-v3", {"moe_layer_freq": 2}, "moe_layer_freq"),
        ("deepseek-v2", {"attention_bias": True}, "attention_bias"),
        ("gpt-oss", {"layer_types": ["full_attention"]}, "layer_types"),
        ("qwen", {"hidden_act": "gelu"}, "hidden_act"),
        ("qwen", {"head_dim": 96}, "head_dim"),
        ("qwen", {"num_key_value_heads": 3}, "num_attention_heads"),
        ("qwen", {"vocab_size": None}, "vocab_size"),
        ("qwen", {"rms_norm_eps": "1e-6"}, "rms_norm_eps"),
        ("qwen", {"use_qk_norm": False}, "use_qk_norm"),
        ("qwen", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("qwen", {"dual_chunk_attention_config": {"chunk_size": 8}}, "dual_chunk_attention_config"),
        ("qwen", {"layer_types": ["full_attention", "sliding_attention"]}, "layer_types"),
        ("qwen", {"rope_scaling": {"rope_type": "dynamic", "factor": 2}}, "rope_type"),
        ("qwen", {"rope_scaling": {"mrope_section": [16, 24, 24]}}, "mrope_section"),
        ("qwen", {"rope_scaling": {"rope_type": "linear"}}, "factor"),
        ("ernie", {"use_bias": True}, "use_bias"),
        ("ernie", {"sliding_window": 16}, "sliding_window"),
        ("ernie", {"compression_ratio": 2.0}, "compression_ratio"),
        ("ernie", {"moe_layer_start_index": [1, 1]}, "moe_layer_start_index"),
        ("mixtral", {"logits_scaling": 2}, "logits_scaling"),
        ("mixtral", {"use_sliding_window": False}, "use_sliding_window"),
        ("mixtral", {"is_causal": False}, "is_causal"),
        ("mixtral", {"per_layer_config": {"1": {"sliding_window": 8}}}, "per_layer_config"),
    ],
)
def test_what_cannot_be_obeyed_is_named(name, changes, named):
    with pytest.raises((TypeError, ValueError), match=named):
        decoder_config_of(settings_of(name) | changes)
