"""scripts/generate.py and scripts/perplexity.py, against `transformers`."""

import runpy
import sys

import numpy as np
import paddle
import pytest
import tokenizers
import torch

from paddle_moe.checkpoints import CheckpointFiles
from paddle_moe.formats import FORMATS
from tests.equipment import ROOT
from tests.equipment.checkpoint_cases import GRANITE, make_model
from tests.equipment.moe_cases import array, relative_error

sys.path.insert(0, str(ROOT / "scripts"))
import generate
import perplexity

MULTIPLIERS = {"embedding_multiplier": 9, "residual_multiplier": 0.5, "attention_multiplier": 0.05, "logits_scaling": 2}


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """A folder with a Granite whose words are w0 to w31, and the model."""
    folder = tmp_path_factory.mktemp("granite")
    model = make_model("granitemoe", num_key_value_heads=1, **MULTIPLIERS)
    model.save_pretrained(folder)
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{at}": at for at in range(32)}, "w1"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder, model


def run_script(monkeypatch, name, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    runpy.run_path(str(ROOT / "scripts" / name), run_name="__main__")


def test_a_prompt_and_then_single_tokens_give_transformers_logits(small, device):
    (folder, model), ids = small, np.random.default_rng(0).integers(1, 32, 70).tolist()
    paddle.set_device(device)
    ours = generate.Granite(CheckpointFiles(folder), None, len(ids))
    steps = [ours(ids[:60])] + [ours([ids[at]], at) for at in range(60, 70)]
    errors = relative_error(array(ours.logits(paddle.concat(steps))), model(torch.tensor([ids])).logits[0].numpy(), 1)
    # Rounding to bf16 costs under 1%, except in the few tokens whose routing it changes.
    assert np.median(errors[:60]) < 0.01 and np.median(errors[60:]) < 0.01


def test_greedy_text_is_that_of_transformers(small, device, monkeypatch, capsys):
    folder, model = small
    tokenizer = generate.load_tokenizer(CheckpointFiles(folder))
    prompt = tokenizer.encode(generate.CHAT.format("w5 w9 w20")).ids
    expected = model.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)[0, len(prompt) :].tolist()
    paddle.set_device(device)
    run_script(monkeypatch, "generate.py", "w5 w9 w20", "--model", folder, "--temperature", 0, "--max-tokens", 6)
    assert len(set(expected)) > 2 and capsys.readouterr().out == tokenizer.decode(expected) + "\n"


def test_another_model_is_refused(small, tmp_path):
    make_model("mixtral").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="this example runs granitemoe"):
        generate.Granite(CheckpointFiles(tmp_path), None, 8)


def test_the_perplexity_table_ranks_the_formats(small, tmp_path, monkeypatch, capsys):
    text = tmp_path / "text.txt"
    text.write_text(" ".join(f"w{word}" for word in np.random.default_rng(0).integers(1, 32, 200)))
    run_script(monkeypatch, "perplexity.py", "--model", small[0], "--text", text)
    rows = [line.split("|") for line in capsys.readouterr().out.splitlines()[-len(FORMATS) :]]
    divergence = {row[1].strip(" `"): float(row[5]) for row in rows}
    assert divergence["bf16"] < divergence["fp8"] < divergence["nvfp4"] < divergence["nvfp4_w4a4"]


@pytest.mark.download
def test_granite_s_next_tokens_are_those_of_transformers():
    files = CheckpointFiles(GRANITE)
    ids = generate.load_tokenizer(files).encode(perplexity.PROSE.read_text()).ids[:500]
    expected, scales = perplexity.run_transformers(GRANITE, ids)
    assert len(ids) == 500 and perplexity.agreement(perplexity.run_ours(files, "bf16", ids, scales), expected) >= 0.97
