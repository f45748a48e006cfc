"""Follows the README and the docs: runs their Python blocks and commands, and checks their links and indexes."""

import argparse
import contextlib
import operator
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from types import SimpleNamespace

import paddle
import pytest
import torch

import paddle_moe
from paddle_moe import checkpoints, cli, ops, requirements
from tests.equipment import ROOT
from tests.equipment.checkpoint_cases import GRANITE, make_model
from tests.equipment.doc_examples import PAGES, blocks, run_examples
from tests.equipment.model_cases import add_tokenizer
from tests.equipment.played_ranks import play_well, played_groups
from tests.test_conversion import Qwen3MoeSparseMoeBlock

pytestmark = pytest.mark.cpu_kernels
PARALLEL = "docs/parallelism.md"
# These are for a machine with a GPU, so they are only parsed.
FOR_A_GPU = re.compile(
    r"paddlepaddle-gpu|gpu_check|-m gpu|sanitize|fastdeploy|paddle-moe bench|agreement|"
    r"benchmark.py (?!--(cpu|report|check))"
)
# These install or compile. Each is parsed here, and the file beside it runs it, with the text beside that.
RUN_ELSEWHERE = {
    "scripts/demo.sh": (".ci/run", "scripts/demo.sh"),
    "scripts/test.sh": (".ci/run", "scripts/test.sh -q"),
    "source build/venv/bin/activate": (".ci/run", "source build/venv/bin/activate"),
    "python scripts/check_install.py": (".ci/run", "python scripts/check_install.py"),
    "python setup_ops.py install": ("scripts/check_install.py", '"clone/setup_ops.py", "install"'),
    "python -m pip install .[build]": ("scripts/check_install.py", "environment.install("),
    "paddle-moe build": ("scripts/check_install.py", '"paddle-moe", "build"'),
}


@pytest.fixture(scope="module")
def tiny_granite(tmp_path_factory):
    """It has the real one's hidden size, and the layer and the token ids that the examples use."""
    folder, sizes = (
        tmp_path_factory.mktemp("granite"),
        {"hidden_size": 1024, "num_hidden_layers": 13, "vocab_size": 1100},
    )
    small = {"intermediate_size": 16, "num_local_experts": 3, "num_experts_per_tok": 2, "initializer_range": 0.02}
    heads = {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 64, "eos_token_id": None}
    make_model("granitemoe", **sizes, **small, **heads).to(torch.bfloat16).save_pretrained(folder)
    add_tokenizer(folder)
    return folder


@pytest.fixture
def in_a_clone(tiny_granite, tmp_path, monkeypatch):
    """The working folder has copies of the files that commands rewrite, and a folder that hides Granite's hub id."""
    for name in "docs", "scripts":
        shutil.copytree(ROOT / name, tmp_path / name)
    shutil.copy(ROOT / "README.md", tmp_path)
    (tmp_path / "scripts/prose.txt").write_text((ROOT / "scripts/prose.txt").read_text()[:40])
    (tmp_path / GRANITE).parent.mkdir()
    (tmp_path / GRANITE).symlink_to(tiny_granite)
    monkeypatch.chdir(tmp_path)


def commands(page):
    """Every line of the shell blocks, and the commands that the text quotes."""
    text = re.sub(r"```.*?```", "", (ROOT / page).read_text(), flags=re.DOTALL)
    quoted = re.findall(r"`((?:python |source |scripts/\w+\.sh -|paddle-moe \w+ -)[^`]+)`", text)
    lines = [line for code in blocks(page, "bash") for line in code.replace("\\\n", " ").splitlines()]
    return [re.sub(r"\s+#.*", "", line) for line in lines if line] + quoted


def is_run_here(command):
    return not FOR_A_GPU.search(command) and " ".join(shlex.split(command)) not in RUN_ELSEWHERE


@pytest.mark.parametrize("page", PAGES)
def test_every_block_is_of_a_kind_that_is_tested(page):
    assert {language for language, _ in blocks(page)} <= {"python", "bash"}


def check_examples(page):
    names = run_examples(page, model=paddle.nn.Sequential(Qwen3MoeSparseMoeBlock("cpu")))
    assert any(isinstance(value, paddle.Tensor | paddle_moe.FusedMoE) for value in names.values())
    assert all(paddle.isfinite(names[name].astype("float32")).all() for name in {"y", "out", "logits"} & names.keys())


@pytest.mark.parametrize(
    "page", [page for page in PAGES if blocks(page, "python") and page not in (PARALLEL, "README_CN.md")]
)
def test_python_blocks_run(in_a_clone, page):
    check_examples(page)


@pytest.mark.download
def test_the_readme_runs_with_the_real_granite(capsys):
    check_examples("README.md")
    assert "blue" in capsys.readouterr().out


def test_the_chinese_readme_has_the_same_code_and_no_figures():
    assert blocks("README_CN.md", "python") == blocks("README.md", "python")
    assert commands("README_CN.md") == commands("README.md")
    assert not re.search(r"\d ?(x|倍|ms|us)\b", (ROOT / "README_CN.md").read_text())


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


def assert_parses(monkeypatch, words):
    parse = argparse.ArgumentParser.parse_args

    def parse_and_stop(*args):
        parse(*args)
        raise Parsed

    with monkeypatch.context() as patch, pytest.raises(Parsed):
        patch.setattr(argparse.ArgumentParser, "parse_args", parse_and_stop)
        start(monkeypatch, words)


def check_pip(arguments):
    # pip reads its options in order, so it refuses a wrong one before it comes to the help.
    subprocess.run([sys.executable, "-m", "pip", *arguments, "--help"], check=True, capture_output=True)
    project = (ROOT / "pyproject.toml").read_text()
    for extras in re.findall(r"\[([\w,]+)\]", " ".join(arguments)):
        assert all(f"\n{extra} = [" in project for extra in extras.split(","))


@contextlib.contextmanager
def as_a_new_process(monkeypatch, words):
    """A script finds the modules beside it, and may set variables."""
    with monkeypatch.context() as patch:
        patch.setattr(sys, "argv", words)
        patch.setattr(os, "environ", dict(os.environ))
        patch.syspath_prepend(os.path.abspath(os.path.dirname(words[0])))
        for name in [name for name in sys.modules if name.startswith(("benchmarks", "perplexity"))]:
            patch.delitem(sys.modules, name)
        threads = torch.get_num_threads()
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            for name in [name for name in sys.modules if name.startswith(("benchmarks", "perplexity"))]:
                del sys.modules[name]


def start(monkeypatch, words):
    """Runs a command of ours in this process, which saves importing Paddle again, and returns its exit status."""
    match words:
        case ["paddle-moe", *arguments] | ["python", "-m", "paddle_moe", *arguments]:
            return cli.main(arguments)
        case ["python", "-m", module, *arguments]:
            program, run = module, runpy.run_module
        case ["python", script, *arguments] if script.endswith(".py"):
            program, run = script, runpy.run_path
        case _:
            pytest.fail(f"no test knows the command {words[0]}")
    with as_a_new_process(monkeypatch, [program, *arguments]):
        try:
            run(program, run_name="__main__")
        except SystemExit as stop:
            return stop.code or 0
    return 0


def check_syntax(monkeypatch, words):
    while "=" in words[0]:
        name = words.pop(0).split("=")[0]
        assert any(name in path.read_text() for path in ROOT.glob("[ps]*/**/*.py")), f"nothing reads {name}"
    match words:
        case ["python", "-m", "pip", *arguments]:
            check_pip(arguments)
        case ["source", *_] | ["python", "-m", "fastdeploy.entrypoints.openai.api_server", *_]:
            pass  # Their parsers are not ours.
        case [script, *arguments] if script.endswith(".sh"):  # With `echo` for Python, it prints what it would run.
            printed = subprocess.check_output([script, *arguments], env=os.environ | {"PYTHON": "echo"}, text=True)
            assert re.search(r"-m (paddle_moe|pytest)", printed)
            for line in re.findall(r"-m paddle_moe.*|^scripts/.*", printed, re.MULTILINE):
                check_syntax(monkeypatch, ["python", *line.split()])
        case _:
            assert_parses(monkeypatch, words)


@pytest.mark.parametrize("page", [page for page in PAGES if any(map(is_run_here, commands(page)))])
def test_commands_run(in_a_clone, monkeypatch, capsys, page):
    for command in filter(is_run_here, commands(page)):
        if command.startswith("echo "):
            subprocess.run(command, shell=True, check=True)
        elif "dry_run" not in command:
            assert start(monkeypatch, shlex.split(command)) == 0, f"{command}: {capsys.readouterr().err}"


def test_the_dry_run_s_command_prints_launches(kernels):
    (command,) = [command for command in commands("docs/testing.md") if "dry_run" in command]
    printed = subprocess.check_output([sys.executable, *shlex.split(command)[1:]], cwd=ROOT, text=True)
    assert "Kernel" in printed


@pytest.mark.parametrize(
    "command", sorted({each for page in PAGES for each in commands(page) if not is_run_here(each)})
)
def test_the_other_commands_are_accepted(monkeypatch, command):
    monkeypatch.chdir(ROOT)
    check_syntax(monkeypatch, shlex.split(command))
    if not FOR_A_GPU.search(command):
        runner, text = RUN_ELSEWHERE[" ".join(shlex.split(command))]
        assert text in (ROOT / runner).read_text()


@pytest.mark.parametrize(
    "command", ["paddle-moe demo --size 3", "python setup_ops.py setup", "python -m pip install --gpu ."]
)
def test_a_wrong_command_would_be_noticed(monkeypatch, command):
    monkeypatch.chdir(ROOT)
    with pytest.raises((SystemExit, subprocess.CalledProcessError, pytest.fail.Exception)):
        check_syntax(monkeypatch, command.split())


@pytest.mark.parametrize("page", [*PAGES, "CHANGELOG.md"])
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", (ROOT / page).read_text()):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            anchors = [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in headings]
            assert anchor in anchors, f"{target}#{anchor}"


def test_the_readme_lists_every_page_and_gives_the_messages_command():
    readme = (ROOT / "README.md").read_text()
    assert [page for page in PAGES if page.count("/") == 1 and f"({page})" not in readme] == []
    assert requirements.INSTALL_GPU_PADDLE in readme


def test_the_index_links_every_public_name_to_a_page_that_has_it():
    index = dict(re.findall(r"\[`([\w.]+)`\]\(([\w.-]+)", (ROOT / "docs/api.md").read_text()))
    public = {*paddle_moe.__all__, *ops.__all__} - {"__version__", "ops"}
    assert public - index.keys() == set()
    assert all(hasattr(paddle_moe, name) or operator.attrgetter(name)(ops) for name in index)
    pages = {name.rpartition(".")[2]: (ROOT / "docs" / page).read_text() for name, page in index.items()}
    assert [name for name, text in pages.items() if name not in text] == []


def test_the_cpu_benchmarks_have_every_op():
    page = (ROOT / "docs/benchmarks/cpu.md").read_text()
    names = {getattr(ops, name).__name__ for name in ops.__all__}  # An alias has its original's.
    assert [name for name in names if f"`{name}`" not in page] == []
