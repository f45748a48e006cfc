"""Runs the Python blocks of the README and the docs, and gives their commands to the real parsers."""

import argparse
import os
import re
import runpy
import shlex
import subprocess
import sys
from types import SimpleNamespace

import paddle
import pytest

from paddle_moe import FusedMoE, checkpoints, cli, ops, requirements
from tests.equipment import ROOT
from tests.equipment.checkpoint_cases import GRANITE, make_model
from tests.equipment.doc_examples import PAGES, blocks, run_examples
from tests.equipment.played_ranks import play_well, played_groups
from tests.test_conversion import Qwen3MoeSparseMoeBlock

pytestmark = pytest.mark.cpu_kernels
PARALLEL = "docs/parallelism.md"
QUICK_COMMANDS = (["demo"], ["info"])  # The others need a GPU, a download or minutes.


def needs(page):
    return [pytest.mark.download] * any(GRANITE in code for code in blocks(page, "python"))


def commands(page):
    """Every line of the shell blocks, and the commands that the text quotes."""
    text = (ROOT / page).read_text()
    quoted = re.findall(r"`((?:python |paddle-moe \w+ -)[^`]+)`", re.sub(r"```.*?```", "", text, flags=re.DOTALL))
    lines = [line for code in blocks(page, "bash") for line in code.replace("\\\n", " ").splitlines()]
    return [*filter(None, lines), *quoted]


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_of_a_kind_that_is_tested(page):
    assert {language for language, _ in blocks(page)} <= {"python", "bash"}


@pytest.mark.parametrize(
    "page", [pytest.param(page, marks=needs(page)) for page in PAGES if blocks(page, "python") and page != PARALLEL]
)
def test_python_blocks_run(page):
    names = run_examples(page, model=paddle.nn.Sequential(Qwen3MoeSparseMoeBlock("cpu")))
    tensors = [value for value in names.values() if isinstance(value, paddle.Tensor)]
    assert tensors or any(isinstance(value, FusedMoE) for value in names.values())
    assert all(paddle.isfinite(names[name].astype("float32")).all() for name in {"y", "out"} & names.keys())


def test_the_parallel_blocks_run_on_two_played_ranks(monkeypatch, tmp_path):
    """With a small model in DeepSeek-V3's place, and a stand-in for DeepEP that returns its layouts."""
    make_model("deepseek_v3", num_hidden_layers=4).save_pretrained(tmp_path)
    open_layer, groups = checkpoints.open_layer, played_groups(2)
    monkeypatch.setattr(checkpoints, "open_layer", lambda _, *others: open_layer(tmp_path, *others))
    monkeypatch.setattr(paddle.distributed, "init_parallel_env", lambda: None)
    monkeypatch.setattr(paddle.distributed, "is_initialized", lambda: True)
    rows, counts = paddle.randn([8, 2, 128]).astype("bfloat16"), paddle.full([8], 2, "int32")
    routing = paddle.zeros([2, 4], "int64"), paddle.ones([2, 4])
    buffer = SimpleNamespace(
        dispatch=lambda _: (ops.per_token_quant(rows[0], 128), *routing, None, None, None),
        low_latency_dispatch=lambda _: (ops.masked_per_token_quant(rows, counts, 128), counts, None, None, None),
        combine=lambda y, handle: (y, None, None),
        low_latency_combine=lambda y, ids, weights, handle: (y, None, None),
    )

    def run(rank):
        paddle.seed(rank)  # A rank that has to wait starts again.
        monkeypatch.setattr(paddle.distributed, "get_group", lambda: groups[rank])
        return run_examples(PARALLEL, buffer=buffer, topk_ids=routing[0], topk_weights=routing[1])["y"].shape

    assert play_well(groups, run) == [[8, 2, 128]] * 2


class Parsed(BaseException):
    pass


def assert_parses(monkeypatch, start):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args):
        parse(*args)
        raise Parsed

    with monkeypatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        patch.setattr(os, "environ", dict(os.environ))  # A script may set variables.
        start()


def check_pip(arguments):
    # pip reads its options in order, so it refuses a wrong one before it comes to the help.
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--help"], check=True, capture_output=True)
    project = (ROOT / "pyproject.toml").read_text()
    for extras in re.findall(r"\[([\w,]+)\]", " ".join(arguments)):
        assert all(f"\n{extra} = [" in project for extra in extras.split(","))


def check_command(monkeypatch, words):
    while "=" in words[0]:
        name = words.pop(0).split("=")[0]
        if name.startswith("PADDLE_"):
            assert any(name in path.read_text() for path in ROOT.glob("[ps]*/**/*.py")), f"nothing reads {name}"
    match words:
        case ["paddle-moe", *arguments] | ["python", "-m", "paddle_moe", *arguments]:
            assert_parses(monkeypatch, lambda: cli.main(arguments))
            assert arguments not in QUICK_COMMANDS or cli.main(arguments) == 0
        case ["pip", *arguments] | ["python", "-m", "pip", *arguments]:
            check_pip(arguments)
        case ["python", "-m", module, *arguments]:
            monkeypatch.setattr(sys, "argv", [module, *arguments])
            assert_parses(monkeypatch, lambda: runpy.run_module(module, run_name="__main__"))
        case ["python", script, *_] if script.endswith(".py"):
            monkeypatch.setattr(sys, "argv", words[1:])
            monkeypatch.syspath_prepend((ROOT / script).parent)
            assert_parses(monkeypatch, lambda: runpy.run_path(str(ROOT / script), run_name="__main__"))
        case [script, *arguments] if script.endswith(".sh"):  # With `echo` for Python, it prints what it would run.
            variables = os.environ | {"PYTHON": "echo"}
            printed = subprocess.check_output([ROOT / script, *arguments], cwd=ROOT, env=variables, text=True)
            assert re.search(r"-m (paddle_moe|pytest)", printed)
            for line in re.findall(r"-m paddle_moe.*|^scripts/.*", printed, re.MULTILINE):
                check_command(monkeypatch, ["python", *line.split()])
        case _:
            pytest.fail(f"no test knows the command {words[0]}")


@pytest.mark.parametrize("command", sorted({command for page in PAGES for command in commands(page)}))
def test_commands_are_accepted(monkeypatch, command):
    check_command(monkeypatch, shlex.split(command, comments=True))


@pytest.mark.parametrize("command", ["paddle-moe demo --size 3", "python setup_ops.py setup", "pip install --gpu ."])
def test_a_wrong_command_would_be_noticed(monkeypatch, command):
    with pytest.raises((SystemExit, subprocess.CalledProcessError)):
        check_command(monkeypatch, command.split())


@pytest.mark.parametrize("page", PAGES)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]


def test_the_readme_lists_every_page_and_gives_the_messages_command():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if page.count("/") == 1 and f"({page})" not in readme] == []
    assert requirements.INSTALL_GPU_PADDLE in readme


def test_the_cpu_benchmarks_have_every_op():
    page = (ROOT / "docs/benchmarks/cpu.md").read_text()
    names = {getattr(ops, name).__name__ for name in ops.__all__}  # An alias has its original's.
    assert [name for name in names if f"`{name}`" not in page] == []
