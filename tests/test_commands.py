"""The `paddle-moe` command, the build, and the messages about a wrong installation."""

import json
import re
import subprocess

import paddle
import pytest

from paddle_moe import build, cli, extension, requirements


def test_demo(device, capsys):
    paddle.set_device(device)
    assert cli.main(["demo", "--tokens", "16"]) == 0
    printed = capsys.readouterr().out
    assert f"backend: {'reference' if device == 'cpu' else 'sm90'}" in printed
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


def test_each_target_is_built_once_with_its_suffix(monkeypatch):
    monkeypatch.setattr(build, "installed_gpus", lambda: ["9.0", "9.0", "8.6"])
    monkeypatch.delenv("PADDLE_CUDA_ARCH_LIST", raising=False)
    assert build.choose_targets() == ["86", "90a"]
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "9.0;90a, 12.0 sm_80")
    assert build.choose_targets() == ["80", "90a", "120a"]
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "7.5")
    with pytest.raises(build.BuildError, match=r"'7\.5'"):
        build.choose_targets()


def test_a_build_stops_at_an_error_and_redoes_only_what_changed(kernels, monkeypatch, tmp_path, capfd):
    source = tmp_path / "with space" / "family" / "kernel.cu"
    source.parent.mkdir(parents=True)
    source.write_text('#include "family/value.h"\n__global__ void Fill(int* out) { *out = kValue; }\n')
    monkeypatch.setattr(build, "SOURCES", source.parents[1])
    monkeypatch.setenv("PADDLE_CUDA_ARCH_LIST", "9.0")

    def compile_with(header):
        if header:
            source.with_name("value.h").write_text(header)
        build.compile_goal("family/kernel.cu.o", tmp_path / "build", ["90a"], gpu_wheel=False)
        return capfd.readouterr().out

    assert "kernel.cu.o" in compile_with("constexpr int kValue = 1;")
    assert (tmp_path / "build/build.ninja").read_text().count("code=sm_") == 1
    assert "no work to do" in compile_with(None)
    with pytest.raises(build.BuildError, match="did not compile"):
        compile_with("not C++")


def test_a_missing_or_old_nvcc_is_named(monkeypatch, tmp_path):
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    with pytest.raises(build.BuildError, match="nvcc was not found"):
        build.build(tmp_path)
    monkeypatch.setattr(subprocess, "check_output", lambda *_, **__: "Cuda compilation tools, release 12.4, V12.4.131")
    with pytest.raises(build.BuildError, match=r"older than CUDA 12\.6"):
        build._cuda_home(tmp_path)


def test_a_missing_or_stale_build_says_what_to_run(monkeypatch, tmp_path):
    monkeypatch.setattr(extension, "LIBRARY", tmp_path / "_kernels.so")
    monkeypatch.setattr(extension, "MANIFEST", tmp_path / "_kernels.json")
    with pytest.raises(RuntimeError, match=r"not built.*paddle-moe build"):
        extension.kernels.__wrapped__()
    extension.LIBRARY.touch()
    extension.MANIFEST.write_text(json.dumps({"built_for": "paddlepaddle 3.0.0", "targets": ["90a"]}))
    with pytest.raises(RuntimeError, match=r"built for paddlepaddle 3\.0\.0.*paddle-moe build"):
        extension.kernels.__wrapped__()


def test_an_old_paddle_gets_the_install_command(monkeypatch):
    monkeypatch.setattr(paddle, "__version__", "2.6.2")
    with pytest.raises(ImportError, match=r"not 2\.6\.2.*pip install paddlepaddle-gpu"):
        requirements.check_paddle()


def test_cpu_paddle_beside_a_gpu_gets_the_install_command(monkeypatch):
    monkeypatch.setattr(paddle, "is_compiled_with_cuda", lambda: False)
    monkeypatch.setattr(paddle.device, "get_all_custom_device_type", list)
    monkeypatch.setattr(requirements, "installed_gpus", lambda: ["9.0"])
    with pytest.warns(UserWarning, match="pip install paddlepaddle-gpu"):
        requirements.check_paddle()
