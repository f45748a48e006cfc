"""scripts/perplexity.py and scripts/agreement.py."""

import runpy
import shutil
import sys

import numpy as np
import paddle
import pytest

from paddle_moe import CausalLM
from paddle_moe.formats import FORMATS
from paddle_moe.models.tokenizer import Tokenizer
from tests.equipment import ROOT
from tests.equipment.model_cases import add_tokenizer, folder_of

pytestmark = pytest.mark.cpu_kernels


def run_script(monkeypatch, name, *arguments):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "scripts" / name))["main"]()


def test_the_perplexity_table_ranks_the_formats(tmp_path, monkeypatch, capsys):
    folder, text = shutil.copytree(folder_of("granite"), tmp_path / "model"), tmp_path / "text.txt"
    add_tokenizer(folder)
    text.write_text("".join(map(chr, np.random.default_rng(0).integers(33, 127, 300))))
    run_script(monkeypatch, "perplexity.py", "--model", folder, "--text", text)
    rows = {
        row[1].strip(" `"): row
        for row in (line.split("|") for line in capsys.readouterr().out.splitlines()[-len(FORMATS) :])
    }
    divergences = [float(rows[name][5]) for name in ("bf16", "nvfp4", "nvfp4_w4a4")]
    assert divergences == sorted(divergences) and divergences[0] < divergences[1]
    run_script(monkeypatch, "perplexity.py", "--model", folder, "--text", text, "--as-stored")
    assert capsys.readouterr().out == f"300 tokens: {rows['bf16'][2].strip()}\n"


@pytest.mark.parametrize("name", ["qwen", "ernie"])
def test_the_agreement_check_passes_and_can_fail(device, monkeypatch, name):
    paddle.set_device(device)
    assert run_script(monkeypatch, "agreement.py", folder_of(name), "--tokens", 200) == 0
    load = CausalLM.load_weights
    monkeypatch.setattr(
        CausalLM, "load_weights", lambda model, all: load(model, {k: all[k] for k in all if "v_proj" not in k})
    )
    assert run_script(monkeypatch, "agreement.py", folder_of(name), "--tokens", 200) == 1


@pytest.mark.download
def test_granite_s_next_tokens_are_those_of_transformers():
    script = runpy.run_path(str(ROOT / "scripts/perplexity.py"))
    ids = Tokenizer(script["GRANITE"]).encode(script["PROSE"].read_text())[:500]
    expected, scales = script["run_transformers"](script["GRANITE"], ids)
    assert (
        len(ids) == 500
        and script["agreement"](script["run_ours"](script["GRANITE"], "bf16", ids, scales), expected) >= 0.97
    )
