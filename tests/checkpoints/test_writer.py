"""`paddle-moe quantize`, and what the formats' own tools make of its checkpoints."""

import json
import os
import signal

import numpy as np
import paddle
import pytest
import safetensors.paddle
import torch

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
from tests.equipment.moe_cases import array, assert_matches, relative_error, tokens
from tests.equipment.op_checks import assert_same_bits

# What rounding to 3 and to 1 mantissa bits costs normal values.
ERRORS = {"fp8": 0.0265, "nvfp4": 0.081}


def quantize(source, dest, *options):
    return main(["quantize", str(source), str(dest), *options])


@pytest.fixture
def source(tmp_path):
    make_model("ernie4_5_moe").bfloat16().save_pretrained(tmp_path / "source", max_shard_size="300KB")
    return tmp_path / "source"


@pytest.fixture(scope="module")
def read_back(tmp_path_factory):
    paddle.set_device("cpu")
    root = tmp_path_factory.mktemp("written")
    for model_type in FAMILIES:
        model = make_model(model_type, **WHOLE_BLOCKS).bfloat16()
        model.save_pretrained(root / model_type, save_original_format=model_type != "mixtral")
        for name in ERRORS:
            assert quantize(root / model_type, root / f"{model_type}-{name}", "--format", name) == 0
    run_tool("quantizers", "quantizers.py", "read", *root.glob("*-*"))
    return root


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize("model_type", FAMILIES)
def test_transformers_and_compressed_tensors_read_it_back(read_back, model_type, name):
    folder = read_back / f"{model_type}-{name}"
    theirs, ours = np.load(folder / "experts.npz"), checkpoints.open_layer(folder, 1)
    exact = checkpoints.open_layer(read_back / model_type, 1)
    for expert in (0, ours.config.num_experts - 1):
        for key, stored, original in zip(theirs, ours.float_expert(expert), exact.float_expert(expert), strict=True):
            np.testing.assert_allclose(theirs[key][expert], array(stored), rtol=1e-6 if name == "fp8" else 2**-7)
            assert relative_error(theirs[key][expert], array(original)) == pytest.approx(ERRORS[name], rel=0.05)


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
        assert "experts." in key or (written[key].dtype == value.dtype and torch.equal(written[key], value))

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


def test_nothing_is_overwritten_unasked(source, tmp_path, capsys):
    dest, notes = tmp_path / "dest", tmp_path / "notes"
    dest.mkdir()
    assert quantize(source, dest) == 0
    notes.mkdir()
    (notes / "config.json").write_text("precious")
    for arguments, words in [
        ([source, dest, "--format", "nvfp4"], "pass --overwrite"),
        ([source, source, "--overwrite"], "holds the source"),
        ([source, tmp_path, "--overwrite"], "holds the source"),
        ([source, notes, "--overwrite"], "is not a checkpoint"),
        ([dest, tmp_path / "twice"], "is already quantised"),
    ]:
        assert quantize(*arguments) == 1 and words in capsys.readouterr().err
    assert FusedMoE.from_pretrained(dest, 1).weight_format == "fp8" and (notes / "config.json").exists()
    assert quantize(source, dest, "--format", "nvfp4", "--overwrite") == 0
    assert FusedMoE.from_pretrained(dest, 1).weight_format == "nvfp4"
    assert set(tmp_path.iterdir()) == {source, dest, notes}


def fill_the_disk():
    raise safetensors.SafetensorError("No space left on device")


@pytest.mark.parametrize(
    ("event", "outcome"),
    [
        (fill_the_disk, None),
        (lambda: signal.default_int_handler(signal.SIGINT, None), KeyboardInterrupt),
        (lambda: os.kill(os.getpid(), signal.SIGTERM), SystemExit),
    ],
)
def test_an_interrupted_run_leaves_the_old_checkpoint(source, tmp_path, monkeypatch, event, outcome):
    dest, save = tmp_path / "dest", safetensors.paddle.save_file
    assert quantize(source, dest) == 0
    before = {path: path.read_bytes() for path in dest.iterdir()}
    monkeypatch.setattr(safetensors.paddle, "save_file", lambda *arguments: (save(*arguments), event()))
    if outcome:
        with pytest.raises(outcome):
            quantize(source, dest, "--format", "nvfp4", "--overwrite")
    else:
        assert quantize(source, dest, "--format", "nvfp4", "--overwrite") == 1
    assert set(tmp_path.iterdir()) == {source, dest}
    assert {path: path.read_bytes() for path in dest.iterdir()} == before


def poison(folder):
    tensors = read_tensors(folder)
    tensors["model.layers.1.mlp.experts.7.up_proj.weight"][3, 5] = float("nan")
    write_tensors(folder, tensors)


def transpose(folder):
    write_tensors(folder, {name: value.t() for name, value in read_tensors(folder).items()})


@pytest.mark.parametrize("name", ERRORS)
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (poison, "experts.7 holds NaN"),
        (transpose, "has Paddle's layout"),
        (lambda folder: max(folder.glob("*.safetensors")).unlink(), "has no model-0"),
        (lambda folder: edit_config(folder, hidden_act="gelu"), "hidden_act must be"),
    ],
)
def test_a_bad_source_leaves_nothing(source, tmp_path, capsys, damage, words, name):
    damage(source)
    assert quantize(source, tmp_path / "dest", "--format", name) == 1 and words in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [source]
