"""`paddle-moe quantize`, and what the formats' own tools make of its checkpoints."""

import itertools
import json
import os
import re
import shutil
import signal
from pathlib import Path

import numpy as np
import paddle
import pytest
import safetensors.paddle
import torch
import transformers

from paddle_moe import FusedMoE, checkpoints
from paddle_moe.cli import main
from tests.equipment.checkpoint_cases import (
    FAMILIES,
    WHOLE_BLOCKS,
    edit_config,
    make_model,
    read_tensors,
    run_tool,
    write_tensors,
)
from tests.equipment.family_cases import MODEL_TYPES, make_family_model, model_class
from tests.equipment.moe_cases import array, assert_matches, relative_error, tokens
from tests.equipment.op_checks import assert_same_bits

# What rounding to 3 and to 1 mantissa bits costs normal values.
ERRORS = {"fp8": 0.0265, "nvfp4": 0.081}
MODELS = {model_type: (model_type, WHOLE_BLOCKS) for model_type in FAMILIES}
# `transformers` takes two scales for two equal halves of these widths.
MODELS["short_blocks"] = ("ernie4_5_moe", {"hidden_size": 192, "moe_intermediate_size": 240})
REFUSED = {"ernie4_5_vl_moe": "each modality", "gpt_oss": "with biases"}
WRITTEN = sorted({*MODEL_TYPES, *MODELS} - {*REFUSED})
STACKED_FAMILIES = ("aria", "granitemoe", "lara_mini", "mistral", "qwen3_vl_moe")


def quantize(source, dest, *options):
    return main(["quantize", str(source), str(dest), *options])


@pytest.fixture
def source(tmp_path):
    make_model("ernie4_5_moe", **WHOLE_BLOCKS).bfloat16().save_pretrained(tmp_path / "source", max_shard_size="300KB")
    return tmp_path / "source"


def files_under(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def read_back(tmp_path_factory):
    paddle.set_device("cpu")
    root = tmp_path_factory.mktemp("written")
    for name in WRITTEN:
        model = make_model(MODELS[name][0], **MODELS[name][1]) if name in MODELS else make_family_model(name)
        model.bfloat16().save_pretrained(root / name, save_original_format=name != "mixtral")
        for weight_format in ERRORS if name in FAMILIES else ["fp8"]:
            assert quantize(root / name, root / f"{name}-{weight_format}", "--format", weight_format) == 0
    run_tool("quantizers", "quantizers.py", "read", *root.glob("*-*"))
    return root


def restored_logits(source, dest):
    """Of the source's model, with each weight replaced by what our own reader makes of the quantised one."""
    config, files = transformers.AutoConfig.from_pretrained(source), checkpoints.CheckpointFiles(dest)
    model = model_class(config).from_pretrained(source, dtype=torch.float32).requires_grad_(False)

    def put(weight, values):
        weight.copy_(torch.tensor(array(values)))

    for name, module in model.named_modules():
        if name.endswith(".experts"):
            stored = checkpoints.open_layer(dest, int(name.split(".")[-3]))
            for index in range(stored.config.num_experts):
                gate_up, down = stored.float_expert(index)
                put(module.gate_up_proj[index], gate_up), put(module.down_proj[index], down)
        elif re.search(r"\.shared_(experts?|mlp)$", name):
            matrices = checkpoints.open_layer(dest, int(name.split(".")[-3])).matrices(None)
            for linear, matrix in zip([module.gate_proj, module.up_proj, module.down_proj], matrices, strict=True):
                put(linear.weight, matrix.decode())
        elif isinstance(module, torch.nn.Linear) and f"{name}.weight_scale_inv" in files.names:
            put(module.weight, checkpoints.read_linear(files, name, module.weight.shape).decode())
    return getattr(model, "thinker", model)(input_ids=torch.arange(1, 32)[None], use_cache=False).logits[0].numpy()


@pytest.mark.parametrize("name", [f"{name}-nvfp4" for name in FAMILIES] + [f"{name}-fp8" for name in WRITTEN])
def test_transformers_gives_the_right_logits_or_refuses(read_back, name):
    folder, (source, weight_format) = read_back / name, name.split("-")
    if weight_format == "nvfp4" or source.startswith(STACKED_FAMILIES):
        assert "none, since transformers" in (folder / "refusal.txt").read_text()
    elif source == "unlimited_ocr" and (folder / "refusal.txt").exists():  # It cannot dequantise beside this tower.
        assert "qkv_proj" in (folder / "refusal.txt").read_text()
    else:
        assert relative_error(np.load(folder / "logits.npy"), restored_logits(read_back / source, folder)) < 1e-4


@pytest.mark.parametrize("name", WRITTEN)
def test_every_family_s_layer_loads_again(read_back, name):
    ours, exact = (FusedMoE.from_pretrained(read_back / folder, 1) for folder in (f"{name}-fp8", name))
    x = tokens(ours.config, 16)
    assert ours.weight_format == "fp8" and relative_error(array(ours(x)), array(exact(x))) < 0.08


@pytest.mark.parametrize("weight_format", ERRORS)
@pytest.mark.parametrize("name", FAMILIES)
def test_the_experts_have_the_values_that_the_formats_tools_give_them(read_back, name, weight_format):
    folder = read_back / f"{name}-{weight_format}"
    ours, exact = checkpoints.open_layer(folder, 1), checkpoints.open_layer(read_back / name, 1)
    for expert in (0, ours.config.num_experts - 1):
        matrices = zip(["gate_up", "down"], ours.float_expert(expert), exact.float_expert(expert), strict=True)
        for key, stored, original in matrices:
            assert relative_error(array(stored), array(original)) == pytest.approx(ERRORS[weight_format], rel=0.05)
            if (name, weight_format) != ("granitemoe", "fp8"):
                theirs = np.load(folder / "experts.npz")[key][expert]
                np.testing.assert_allclose(theirs, array(stored), rtol=1e-6 if weight_format == "fp8" else 2**-7)


def save_and_quantize(tmp_path, model_type, **changes):
    model = make_model(model_type, **changes) if model_type in FAMILIES else make_family_model(model_type)
    model.bfloat16().save_pretrained(tmp_path / "source")
    assert quantize(tmp_path / "source", tmp_path / "dest") == 0
    return read_tensors(tmp_path / "dest"), json.loads((tmp_path / "dest/config.json").read_text())


@pytest.mark.parametrize("model_type", ["ernie4_5_moe", "glm4_moe", "qwen3_moe"])
def test_fastdeploy_finds_scales_for_every_projection(tmp_path, device, model_type):
    """Its loader takes `torch_dtype` for the Hugging Face layout, and version 2.4 obeys no list of exclusions."""
    paddle.set_device(device)
    written, config = save_and_quantize(tmp_path, model_type, **WHOLE_BLOCKS)
    assert config["torch_dtype"] == "bfloat16" and "dtype" not in config
    floats = {name for name, value in written.items() if value.ndim == 2 and value.dtype == torch.bfloat16}
    assert {name.split(".")[-2] for name in floats} <= {"embed_tokens", "lm_head", "gate", "moe_statics"}
    assert not any("proj" in name for name in config["quantization_config"]["modules_to_not_convert"])
    name, files = "model.layers.0.self_attn.k_proj", checkpoints.CheckpointFiles(tmp_path / "dest")
    exact = read_tensors(tmp_path / "source")[f"{name}.weight"].float().numpy()
    matrix = checkpoints.read_linear(files, name, exact.shape).load()
    assert matrix.kind == "fp8"
    assert relative_error(array(matrix.decode()), exact) == pytest.approx(ERRORS["fp8"], rel=0.05)


def test_a_hash_layer_keeps_its_table(tmp_path):
    save_and_quantize(tmp_path, "deepseek_v4")
    ours, exact = (FusedMoE.from_pretrained(tmp_path / folder, 0) for folder in ("dest", "source"))
    assert_same_bits(ours.state_dict()["gate.tid2eid"], exact.state_dict()["gate.tid2eid"])
    x, ids = tokens(ours.config, 32), paddle.arange(32)
    assert ours.weight_format == "fp8"
    assert relative_error(array(ours(x, token_ids=ids)), array(exact(x, token_ids=ids))) < 0.08


def test_fastdeploy_refuses_latent_attention(tmp_path):
    """It would drop kv_b_proj's scales. Its loader raises for a config with both of these keys."""
    written, config = save_and_quantize(tmp_path, "deepseek_v3")
    name = "model.layers.1.self_attn.kv_b_proj"
    assert config["torch_dtype"] == config["dtype"] == "bfloat16"
    assert written[f"{name}.weight"].dtype == torch.bfloat16
    assert name in config["quantization_config"]["modules_to_not_convert"]


def test_granite_s_experts_are_written_one_by_one_as_sglang_reads_them(tmp_path):
    written, _ = save_and_quantize(tmp_path, "granitemoe", intermediate_size=144)
    prefix = "model.layers.1.block_sparse_moe."
    experts = {f"experts.{index}.{name}_proj" for index in range(8) for name in ("gate", "up", "down")}
    expected = {f"{prefix}{name}.{part}" for name in experts for part in ("weight", "weight_scale_inv")}
    assert {name for name in written if name.startswith(prefix)} == expected | {f"{prefix}router.layer.weight"}


@pytest.mark.parametrize("weight_format", ERRORS)
def test_granite_s_shared_expert_keeps_its_joined_matrix(tmp_path, weight_format):
    make_family_model("granitemoehybrid").bfloat16().save_pretrained(tmp_path / "source")
    assert quantize(tmp_path / "source", tmp_path / "dest", "--format", weight_format) == 0
    assert any(".1.shared_mlp.input_linear.weight_scale" in name for name in read_tensors(tmp_path / "dest"))
    ours, exact = (checkpoints.open_layer(tmp_path / name, 1).float_expert(None) for name in ("dest", "source"))
    for pair in zip(ours, exact, strict=True):
        assert relative_error(*map(array, pair)) == pytest.approx(ERRORS[weight_format], rel=0.05)


@pytest.mark.parametrize("model_type", REFUSED)
def test_a_family_that_is_not_written_is_refused(tmp_path, capsys, model_type):
    make_family_model(model_type).save_pretrained(tmp_path / "source")
    assert quantize(tmp_path / "source", tmp_path / "dest") == 1 and REFUSED[model_type] in capsys.readouterr().err


def test_short_blocks_have_one_scale_with_all_that_engines_join_to_them(tmp_path, device):
    paddle.set_device(device)
    written, _ = save_and_quantize(tmp_path, "qwen3_moe", num_key_value_heads=1)
    for module, names in [("self_attn", ["q", "k", "v"]), ("mlp.experts.2", ["gate", "up"])]:
        scales = [written[f"model.layers.1.{module}.{name}_proj.weight_scale_inv"].flatten() for name in names]
        assert len(torch.cat(scales).unique()) == 1


@pytest.mark.parametrize("name", ERRORS)
def test_a_checkpoint_is_whole_and_loads(source, tmp_path, capsys, device, name):
    (source / "tokenizer.json").write_text("{}")
    (source / "pytorch_model.bin").write_text("stale weights")
    dest = tmp_path / "new" / "dest"
    paddle.set_device(device)
    assert quantize(source, dest, "--format", name) == 0
    reported = float(capsys.readouterr().out.split("layer 1: ")[1].split("%")[0]) / 100
    assert reported == pytest.approx(ERRORS[name], rel=0.05)
    assert list(dest.parent.iterdir()) == [dest] and not (dest / "pytorch_model.bin").exists()
    assert (dest / "tokenizer.json").read_text() == "{}"
    assert {path.stat().st_mode for path in dest.iterdir()} == {(source / "tokenizer.json").stat().st_mode}
    written, index = read_tensors(dest), json.loads((dest / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == written.keys()
    assert index["metadata"]["total_size"] == sum(value.nbytes for value in written.values())
    for key, value in read_tensors(source).items():
        if "experts." not in key and (name == "nvfp4" or "_proj" not in key):
            assert written[key].dtype == value.dtype and torch.equal(written[key], value)

    layer = FusedMoE.from_pretrained(dest, 1)
    paddle.set_device("cpu")
    direct = FusedMoE.from_pretrained(source, 1, name)
    x = tokens(layer.config, 40)
    assert layer.weight_format == name
    assert_matches(array(layer(x.to(device))), array(FusedMoE.from_pretrained(dest, 1)(x)))
    assert_same_bits(layer.state_dict()["down_proj_weight"], direct.state_dict()["down_proj_weight"])
    if name == "nvfp4":
        gate, up = layer.state_dict()["up_gate_proj_weight_scale_2"].cpu().numpy().T
        np.testing.assert_array_equal(gate, up)


def test_everything_but_other_weights_is_copied(source, tmp_path, capsys):
    copied = ["README.md", "USE_POLICY.md", "LICENCE", "MODEL_LICENSE", "additional_chat_templates/tool_use.jinja"]
    dropped = ["pytorch_model.bin.index.json", "checkpoint-500/optimizer.pt", "checkpoint-500/state.json", ".git/HEAD"]
    for name in copied + dropped:
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    for options in ([], ["--overwrite"]):  # The second run has the first one's output inside its source.
        assert quantize(source, source / "fp8", *options) == 0
        assert [(source / "fp8" / name).read_text() for name in copied] == copied
        assert not any((source / "fp8" / name).exists() for name in [*dropped, "fp8"])
    assert "'checkpoint-500', 'fp8', 'pytorch_model.bin.index.json'" in capsys.readouterr().out


def test_a_model_s_own_scales_are_no_sign_of_quantisation(source, tmp_path):
    name = "model.layers.0.self_attn.logit_scale"
    write_tensors(source, read_tensors(source) | {name: torch.tensor([0.5])})
    assert quantize(source, tmp_path / "dest") == 0
    assert read_tensors(tmp_path / "dest")[name] == 0.5


def test_overwrite_replaces_only_what_quantize_wrote(source, tmp_path, capsys):
    dest = tmp_path / "dest"
    (source / "old.txt").write_text("of the first run only")
    assert quantize(source, dest) == 0
    (source / "old.txt").unlink()
    (dest / ".git").mkdir()
    for name in (".git/HEAD", "notes.txt"):
        (dest / name).write_text("precious")
    assert quantize(source, dest, "--format", "nvfp4") == 1 and "pass --overwrite" in capsys.readouterr().err
    assert quantize(source, dest, "--format", "nvfp4", "--overwrite") == 0
    assert quantize(source, tmp_path / "fresh", "--format", "nvfp4") == 0
    assert files_under(dest) == files_under(tmp_path / "fresh") | {
        Path(name): b"precious" for name in (".git/HEAD", "notes.txt")
    }
    assert quantize(dest, tmp_path / "twice") == 1 and "is already quantised" in capsys.readouterr().err


def retrain(source, dest):
    shard = max(dest.glob("*.safetensors"))
    shard.write_bytes(shard.read_bytes()[:-2] + b"!!")


def write_a_card_in_both(source, dest):
    for folder in (source, dest):
        (folder / "README.md").write_text(folder.name)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (retrain, "has changed since quantize wrote it"),
        (write_a_card_in_both, "README.md was not written by quantize"),
        (lambda _, dest: (dest / "model.safetensors").write_text("another model"), "was not written by quantize"),
        (lambda _, dest: (dest / "quantize-manifest.json").write_text("[]"), "has no quantize-manifest.json"),
    ],
)
def test_overwrite_refuses_to_lose_later_work(source, tmp_path, capsys, change, words):
    assert quantize(source, tmp_path / "dest") == 0
    change(source, tmp_path / "dest")
    before = files_under(tmp_path)
    assert quantize(source, tmp_path / "dest", "--overwrite") == 1 and words in capsys.readouterr().err
    assert files_under(tmp_path) == before


def test_overwrite_refuses_other_folders(source, tmp_path, capsys):
    other, links = shutil.copytree(source, tmp_path / "other"), tmp_path / "links"
    shutil.copytree(source, links, copy_function=os.symlink)
    before = files_under(tmp_path)
    for pair in [
        (source, other),
        (source, source),
        (source, tmp_path),
        (links, source),
        (source, other / "config.json"),
    ]:
        assert quantize(*pair, "--overwrite") == 1 and "name a new or empty folder" in capsys.readouterr().err
    assert files_under(tmp_path) == before


def test_the_working_directory_stays_usable(source, tmp_path, monkeypatch):
    (tmp_path / "dest").mkdir()
    monkeypatch.chdir(tmp_path / "dest")
    for weight_format in ERRORS:
        assert quantize(source, ".", "--format", weight_format, "--overwrite") == 0
        assert FusedMoE.from_pretrained(".", 1).weight_format == weight_format


@pytest.fixture
def on_hangup():
    before = signal.getsignal(signal.SIGHUP)
    yield lambda handler: signal.signal(signal.SIGHUP, handler)
    signal.signal(signal.SIGHUP, before)


def fill_the_disk():
    raise safetensors.SafetensorError("No space left on device")


@pytest.mark.parametrize(
    ("event", "outcome"),
    [
        (fill_the_disk, 1),
        (lambda: signal.default_int_handler(signal.SIGINT, None), 130),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit),
        (lambda: os.kill(os.getpid(), signal.SIGHUP), SystemExit),
    ],
)
def test_an_interrupted_run_leaves_the_old_checkpoint(source, tmp_path, monkeypatch, on_hangup, event, outcome):
    on_hangup(signal.SIG_DFL)
    dest, save = tmp_path / "dest", safetensors.paddle.save_file
    assert quantize(source, dest) == 0
    before = {path: path.read_bytes() for path in dest.iterdir()}
    monkeypatch.setattr(safetensors.paddle, "save_file", lambda *arguments: (save(*arguments), event()))
    if outcome is SystemExit:
        with pytest.raises(outcome):
            quantize(source, dest, "--format", "nvfp4", "--overwrite")
    else:
        assert quantize(source, dest, "--format", "nvfp4", "--overwrite") == outcome
    assert set(tmp_path.iterdir()) == {source, dest}
    assert {path: path.read_bytes() for path in dest.iterdir()} == before


def test_a_run_under_nohup_outlives_its_terminal(source, tmp_path, monkeypatch, on_hangup):
    on_hangup(signal.SIG_IGN)
    save = safetensors.paddle.save_file
    monkeypatch.setattr(
        safetensors.paddle, "save_file", lambda *arguments: (save(*arguments), os.kill(os.getpid(), signal.SIGHUP))
    )
    assert quantize(source, tmp_path / "dest") == 0


@pytest.mark.parametrize("moves", [1, 7, 12])
def test_an_interrupted_swap_is_undone(source, tmp_path, monkeypatch, moves):
    assert quantize(source, tmp_path / "dest") == 0
    before, rename, count = files_under(tmp_path), Path.rename, itertools.count(1)

    def interrupted(path, target):
        rename(path, target)
        if next(count) == moves:
            raise KeyboardInterrupt

    monkeypatch.setattr(Path, "rename", interrupted)
    assert quantize(source, tmp_path / "dest", "--format", "nvfp4", "--overwrite") == 130
    assert files_under(tmp_path) == before


def poison(folder, name="mlp.experts.7.up_proj", value=float("nan")):
    tensors = read_tensors(folder)
    tensors[f"model.layers.1.{name}.weight"][3, 5] = value
    write_tensors(folder, tensors)


def test_a_projection_that_is_not_finite_is_refused(source, tmp_path, capsys):
    poison(source, "self_attn.v_proj", float("inf"))
    assert quantize(source, tmp_path / "dest") == 1 and "v_proj.weight must be finite" in capsys.readouterr().err


def transpose(folder):
    write_tensors(folder, {name: value.t() for name, value in read_tensors(folder).items()})


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (poison, "experts.7.up_proj.weight must be finite"),
        (lambda folder: poison(folder, "mlp.shared_experts.down_proj", float("-inf")), "must be finite"),
        (lambda folder: poison(folder, "mlp.gate"), "gate.weight must be finite"),
        (transpose, "has Paddle's layout"),
        (lambda folder: max(folder.glob("*.safetensors")).unlink(), "has no model-0"),
        (lambda folder: edit_config(folder, hidden_act="gelu"), "hidden_act must be"),
    ],
)
def test_a_bad_source_leaves_nothing(source, tmp_path, capsys, damage, words, name):
    damage(source)
    assert quantize(source, tmp_path / "dest", "--format", name) == 1 and words in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
