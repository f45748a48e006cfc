"""The `paddle-moe` command."""

import itertools
import os
import re
import shutil
import subprocess
import sys

import paddle
import pytest

from paddle_moe import FusedMoE, cli
from paddle_moe.backends import cpu
from paddle_moe.formats import FORMATS
from tests.equipment import ROOT
from tests.equipment.moe_cases import own_backend


@pytest.mark.cpu_kernels
def test_demo(device, capsys):
    paddle.set_device(device)
    assert cli.main(["demo", "--tokens", "16"]) == 0
    printed = capsys.readouterr().out
    on_cpu = "cpu" if cpu.is_built() else "reference (slow: "
    assert f"backend: {on_cpu if device == 'cpu' else own_backend(device)}" in printed
    of_kernels, of_format = map(float, re.findall(r"([\d.]+)% from", printed))
    assert of_kernels < 1 and 3 < of_format < 8


@pytest.mark.cpu_kernels
def test_the_demo_tells_a_kernel_s_fault_from_the_format_s_error(monkeypatch, capsys):
    forward = FusedMoE.forward
    monkeypatch.setattr(FusedMoE, "forward", lambda layer, x, **ids: forward(layer, x, **ids) * next(factors))
    factors = itertools.chain([1.0], itertools.repeat(1.25))  # The first call is the reference's.
    assert cli.main(["demo", "--tokens", "16"]) == 0
    of_kernels, of_format = map(float, re.findall(r"([\d.]+)% from", capsys.readouterr().out))
    assert 24 < of_kernels < 26 and 3 < of_format < 8


def test_a_command_is_quiet_without_ccache_and_logs_no_request(tmp_path):
    for tool in "cat", "grep", "which":  # Paddle runs these when it is imported.
        if found := shutil.which(tool):
            (tmp_path / tool).symlink_to(found)
    code = "from paddle_moe import cli; cli.main(['info']); import logging; logging.getLogger('httpx').info('GET')"
    variables = os.environ | {"PATH": str(tmp_path)}
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, env=variables, capture_output=True, text=True)
    assert "backends:" in done.stdout and not re.search("ccache found|GET", done.stderr)


def test_info(device, capsys):
    paddle.set_device(device)
    assert cli.main(["info"]) == 0
    printed = capsys.readouterr().out
    assert f"device:   {device}" in printed
    assert re.findall(r"^  (\w+) +\w+ +\(", printed, re.MULTILINE) == [*FORMATS, "attention"]


@pytest.mark.gpu
def test_bench(gpu, capsys):
    paddle.set_device(gpu)
    assert cli.main(["bench", "--shape", "1024", "512", "32", "8", "--tokens", "3", "600"]) == 0
    assert len(re.findall("memory|arithmetic", capsys.readouterr().out)) == 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["demo", "--model", "/no/such/folder"], "neither a folder"),
        (["bench", "--shape", "64", "64", "4", "2"], "NVIDIA GPU"),
    ],
)
def test_errors_are_one_line(capsys, arguments, words):
    assert cli.main(arguments) == 1
    assert re.fullmatch(f"paddle-moe: .*{words}.*\n", capsys.readouterr().err)
