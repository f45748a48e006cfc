"""Loading a whole model, and its logits beside those of `transformers`."""

import copy
import dataclasses
import itertools
import shutil

import numpy as np
import paddle
import pytest
import torch

from paddle_moe import CausalLM, Linear, cli
from paddle_moe.checkpoints import CheckpointFiles, read_linear
from paddle_moe.layers.linear import LINEAR_FORMATS
from paddle_moe.models import causal_lm
from tests.equipment.checkpoint_cases import edit_config, read_tensors, write_tensors
from tests.equipment.model_cases import (
    MODELS,
    VOCAB,
    folder_of,
    in_paddle_s_layout,
    load,
    row_errors,
    some_ids,
    their_logits,
    their_model,
)
from tests.equipment.op_checks import assert_same_bits, to_numpy

pytestmark = pytest.mark.cpu_kernels
IDS = some_ids(200)


def is_as_close_as_bf16(name, logits):
    """In the typical token, and in most. A rounding that changes a route spoils a few in either model."""
    exact = their_logits(their_model(name), IDS)
    halved = copy.deepcopy(their_model(name)).bfloat16()
    halved.model.rotary_emb = their_model(name).model.rotary_emb  # Loading in bf16 keeps its frequencies.
    ours, theirs = (np.quantile(row_errors(each, exact), [0.5, 0.8]) for each in (logits, their_logits(halved, IDS)))
    print(f"{name}: our errors {ours}, and those of transformers in bf16 {theirs}")
    return (ours <= 1.5 * theirs).all()


@pytest.mark.parametrize("name", MODELS)
def test_logits_are_as_close_as_those_of_transformers_in_bf16(device, name):
    logits = load(name, device)(IDS)
    assert logits.dtype == paddle.float32 and logits.shape == [len(IDS), VOCAB]
    assert is_as_close_as_bf16(name, logits)


def test_the_references_alone_are_as_close(monkeypatch):
    monkeypatch.setattr("paddle_moe.backends.cpu.is_built", lambda: False)
    assert is_as_close_as_bf16("glm", load("glm")(IDS))


@pytest.mark.parametrize(
    ("name", "fault"),
    [
        ("qwen-options", {"sliding_window": 41}),
        ("ernie", {"rope_style": "neox"}),
        ("granite", {"residual_scale": 0.55}),
        ("granite", {"softmax_scale": None}),
        ("deepseek-v3", {"softmax_scale": None}),
        ("gpt-oss", {"slides": (True, True)}),
    ],
)
def test_the_bound_rejects_a_planted_fault(monkeypatch, name, fault):
    config_of = causal_lm.decoder_config_of
    monkeypatch.setattr(causal_lm, "decoder_config_of", lambda given: dataclasses.replace(config_of(given), **fault))
    assert not is_as_close_as_bf16(name, load(name)(IDS))


@pytest.mark.parametrize(
    ("name", "step_tokens"), [*itertools.product(["ernie", "qwen-options", "glm"], [1, 37]), ("deepseek-v3", 70)]
)
def test_whole_chunked_and_single_tokens_agree(device, name, step_tokens):
    logits = load(name, device, step_tokens=step_tokens)(IDS)
    assert is_as_close_as_bf16(name, logits)
    if device == "cpu" and name != "deepseek-v3":  # whose kernels sum a row in one order
        assert_same_bits(logits, load(name)(IDS))


@pytest.mark.parametrize("tied", [False, True])
def test_ernie_s_two_layouts_give_the_same_bits(device, tmp_path, tied):
    tensors = read_tensors(shutil.copytree(folder_of("ernie"), tmp_path / "pt"))
    if not tied:
        edit_config(tmp_path / "pt", tie_word_embeddings=False)
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)
    write_tensors(tmp_path / "pt", tensors)
    write_tensors(shutil.copytree(tmp_path / "pt", tmp_path / "paddle"), in_paddle_s_layout(tensors))
    assert_same_bits(load(tmp_path / "paddle", device)(IDS), load(tmp_path / "pt", device)(IDS))


@pytest.mark.parametrize("weight_format", LINEAR_FORMATS)
def test_each_format_costs_what_its_numbers_explain(device, weight_format):
    model = load("smooth", device, weight_format, weight_format)
    assert model._settings()["The formats"] == [weight_format]
    least, most = (0.05, 0.45) if "4" in weight_format else (0.02, 0.2) if "fp8" in weight_format else (0, 0.04)
    assert least < np.median(row_errors(model(IDS), their_logits(their_model("smooth"), IDS))) < most


@pytest.mark.parametrize("name", ["ernie", "qwen-options"])
def test_a_quantised_checkpoint_is_kept_as_it_is_stored(device, tmp_path, name):
    assert cli.main(["quantize", str(folder_of(name)), str(tmp_path / "fp8")]) == 0
    model, tensors = load(tmp_path / "fp8", device), read_tensors(tmp_path / "fp8")
    assert model.decoder.head.weight_format == "bf16" and model.decoder.layers[1].mlp.weight_format == "fp8"
    layer = model.decoder.layers[0]
    for linear, names in (
        (layer.qkv_proj, ["self_attn.q", "self_attn.k", "self_attn.v"]),
        (layer.mlp.up_gate_proj, ["mlp.gate", "mlp.up"]),
    ):
        for suffix in "weight", "weight_scale_inv":
            joined = torch.cat([tensors[f"model.layers.0.{part}_proj.{suffix}"].view(torch.uint8) for part in names])
            assert to_numpy(linear.state_dict()[suffix]).tobytes() == joined.numpy().tobytes()
    assert np.median(row_errors(model(IDS), their_logits(their_model(name), IDS))) < 0.2


@pytest.mark.parametrize("name", ["deepseek-v3", "gpt-oss"])
def test_latent_attention_and_sinks_generate_from_the_logits_of_transformers(device, name):
    for each in load(name, device).generate([IDS[:70], IDS[3:8], IDS[:1]], 12, 1.0, seed=0, logprobs=True):
        logits = their_logits(their_model(name), each.prompt_token_ids + each.token_ids)
        expected = logits.log_softmax(1)[len(each.prompt_token_ids) - 1 : -1][range(12), each.token_ids]
        assert np.median(abs(np.array(each.logprobs) - expected.numpy())) < 0.01


def test_gpt_oss_s_config_alone_gives_the_formats_of_its_release(device, tmp_path):
    folder = shutil.copytree(folder_of("gpt-oss"), tmp_path / "model")
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    edit_config(folder, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": kept})
    paddle.set_device(device)
    model = CausalLM.from_config(folder)
    layer = model.decoder.layers[0]
    assert (layer.mlp.weight_format, layer.qkv_proj.weight_format) == ("mxfp4", "bf16")
    assert np.isfinite(model(IDS[:9]).numpy()).all()


def test_deepseek_in_fp8_keeps_its_codes_but_for_the_up_projection(device, tmp_path):
    folder = shutil.copytree(folder_of("deepseek-neox"), tmp_path / "model")
    store_projections(folder, "fp8", names=("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "kv_b_proj"))
    model = load(folder, device)
    layer = model.decoder.layers[0]
    assert layer.qkv_proj.weight_format == layer.q_b_proj.weight_format == "fp8"
    assert layer.kv_b_proj.weight.dtype == paddle.bfloat16
    assert np.median(row_errors(model(IDS), their_logits(their_model("deepseek-neox"), IDS))) < 0.1


def store_projections(folder, weight_format, shared_scale=False, names=("q_proj", "k_proj", "v_proj")):
    """Replace some of the first layer's attention with codes and scales."""
    tensors = read_tensors(folder)
    for name in (f"model.layers.0.self_attn.{name}" for name in names):
        weight = tensors[f"{name}.weight"].float().numpy()
        weight[0, 0] = 1 if shared_scale else weight[0, 0]
        for suffix, value in Linear.from_weights(paddle.to_tensor(weight), None, weight_format).state_dict().items():
            value = torch.from_numpy(value.numpy())
            is_e4m3 = suffix == ("weight" if weight_format == "fp8" else "weight_scale")
            tensors[f"{name}.{suffix}"] = value.view(torch.float8_e4m3fn) if is_e4m3 else value
    write_tensors(folder, tensors)


@pytest.mark.parametrize(("shared_scale", "kept"), [(True, "nvfp4"), (False, "bf16")])
def test_projections_that_no_one_matrix_can_hold_are_widened(tmp_path, shared_scale, kept):
    folder = shutil.copytree(folder_of("smooth"), tmp_path / "model")
    store_projections(folder, "nvfp4", shared_scale)
    files, linear = CheckpointFiles(folder), load(folder).decoder.layers[0].qkv_proj
    names = {
        f"model.layers.0.self_attn.{letter}_proj": rows for letter, rows in zip("qkv", (256, 128, 128), strict=True)
    }
    expected = paddle.concat([read_linear(files, name, [rows, 128]).decode() for name, rows in names.items()])
    assert linear.weight_format == kept
    np.testing.assert_allclose(linear(paddle.eye(128)).T, expected, rtol=2**-8)


@pytest.mark.parametrize(
    ("changes", "removed", "named"),
    [
        ({"attention_bias": False}, "", r"self_attn.k_proj.bias has no place"),
        ({"use_qk_norm": False}, "", r"k_norm.weight has no place"),
        ({"first_k_dense_replace": 0}, "", "layer 0 has no router"),
        ({"num_key_value_heads": 1}, "", r"k_proj.weight has shape"),
        ({"vocab_size": 200}, "", r"lm_head.weight has shape"),
        ({"eos_token_id": "</s>"}, "", "eos_token_id"),
        ({"rope_parameters": {"rope_type": "llama3"}}, "", r"config.json: rope_type"),
        ({}, "model.norm.weight", r"no tensor model.norm.weight"),
        ({}, "lm_head.weight", r"no tensor lm_head.weight"),
    ],
)
def test_a_checkpoint_that_contradicts_its_config_is_refused(tmp_path, changes, removed, named):
    folder = shutil.copytree(folder_of("glm"), tmp_path / "model")
    edit_config(folder, **changes)
    write_tensors(folder, {name: value for name, value in read_tensors(folder).items() if name != removed})
    with pytest.raises(ValueError, match=named):
        load(folder)


@pytest.mark.parametrize(
    "options",
    [
        {"weight_format": "fp4"},
        {"dense_format": "nvfp4_w4a4"},
        {"max_length": 513},
        {"batch_invariant": "yes"},
        {"max_batch": 0},
        {"step_tokens": 0},
        {"cache_tokens": 0},
        {"parallel": "pipeline"},
    ],
)
def test_a_wrong_option_is_named(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        load("smooth", **options)


@pytest.mark.parametrize("ids", [[], [[1, 2]], [1.0], [True], "text", [VOCAB], [-1], [0] * 513])
def test_wrong_ids_are_refused(ids):
    with pytest.raises((TypeError, ValueError), match="token_ids"):
        load("smooth")(ids)


def test_a_model_keeps_nothing_of_its_files(tmp_path):
    progress, folder = [], shutil.copytree(folder_of("granite"), tmp_path / "model")
    model = load(folder, on_progress=lambda *counts: progress.append(counts))
    assert progress == [(0, 2), (1, 2), (2, 2)]
    with open("/proc/self/maps") as mappings:
        assert str(folder) not in mappings.read()
    assert_same_bits(model(IDS), load("granite")(IDS))


def test_paddle_s_global_settings_and_casts_change_nothing(device):
    expected = load("glm", device)(IDS[:20])
    paddle.set_default_dtype("bfloat16")
    try:
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            assert_same_bits(copy.deepcopy(load("glm", device).to(dtype="float16"))(IDS[:20]), expected)
    finally:
        paddle.set_default_dtype("float32")


def test_a_state_dict_fills_a_model_made_from_the_config(device, tmp_path):
    model = load("ernie", device, "int8", "fp8")
    paddle.save(model.state_dict(), str(tmp_path / "saved"))
    shutil.copy(folder_of("ernie") / "config.json", tmp_path)
    paddle.set_device(device)
    other = CausalLM.from_config(tmp_path, "int8", "fp8")
    assert np.isfinite(other(IDS).numpy()).all()
    other.set_state_dict(paddle.load(str(tmp_path / "saved")))
    assert_same_bits(other(IDS), model(IDS))


@pytest.mark.gpu
def test_a_model_moves_to_the_cpu_and_back(gpu):
    model = load("smooth", gpu)
    before = model.generate([IDS[:9]], 20, seed=0)
    assert_same_bits(model.to("cpu")(IDS), load("smooth")(IDS))
    assert model.to(gpu).generate([IDS[:9]], 20, seed=0) == before
