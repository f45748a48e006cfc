"""The `paddle-moe` command."""

import re

import paddle
import pytest

from paddle_moe import cli
from paddle_moe.backends import cpu
from tests.equipment.moe_cases import own_backend


@pytest.mark.cpu_kernels
def test_demo(device, capsys):
    paddle.set_device(device)
    assert cli.main(["demo", "--tokens", "16"]) == 0
    printed = capsys.readouterr().out
    on_cpu = "cpu" if cpu.is_built() else "reference (slow: "
    assert f"backend: {on_cpu if device == 'cpu' else own_backend(device)}" in printed
    assert 3 < float(re.search(r"error: +([\d.]+)%", printed)[1]) < 8


def test_info(device, capsys):
    paddle.set_device(device)
    assert cli.main(["info"]) == 0
    assert f"device:   {device}" in capsys.readouterr().out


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
