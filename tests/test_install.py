"""The build, and the messages about a wrong installation. scripts/check_install.py installs the package itself."""

import json
import os
import re
import subprocess
import sys
from types import SimpleNamespace

import paddle
import pytest

from paddle_moe import build, cli, extension, requirements


def test_each_target_is_built_once_with_its_suffix(monkeypatch):
    monkeypatch.setattr(build, "installed_gpus", lambda: ["9.0", "9.0", "8.6", "7.5"])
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
        build.compile_goal("family/kernel.cu.o", tmp_path / "build", ["90a"])
        return capfd.readouterr().out

    assert "kernel.cu.o" in compile_with("constexpr int kValue = 1;")
    assert (tmp_path / "build/build.ninja").read_text().count("code=sm_") == 1
    assert "no work to do" in compile_with(None)
    with pytest.raises(build.BuildError, match="did not compile"):
        compile_with("not C++")


def fake_nvcc(home, release, codes="sm_80 sm_90"):
    nvcc = home / "bin/nvcc"
    nvcc.parent.mkdir()
    nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release {release}, V{release}.1' {codes}\n")
    nvcc.chmod(0o755)


@pytest.mark.parametrize(
    ("release", "variables", "words"),
    [
        (None, {}, "nvcc was not found.*CUDA_HOME"),
        ("12.4", {}, r"older than CUDA 12\.6.*CUDA_HOME"),
        ("12.6", {"PADDLE_CUDA_ARCH_LIST": "9.0 10.0"}, r"CUDA 12\.6, which cannot build for sm100a.*CUDA_HOME"),
        ("12.6", {"CXX": "no-such-compiler"}, r"no-such-compiler was not found. Install g\+\+"),
        ("12.6", {"CXX": "sh"}, "does not work.*CUDA_HOME"),
    ],
)
def test_a_missing_or_unfit_compiler_is_named(monkeypatch, tmp_path, capsys, release, variables, words):
    monkeypatch.setattr(build, "BUILD_TOOLS", ())
    for name, value in ({"CUDA_HOME": str(tmp_path), "PADDLE_CUDA_ARCH_LIST": "9.0"} | variables).items():
        monkeypatch.setenv(name, value)
    if release:
        fake_nvcc(tmp_path, release)
    assert cli.main(["build", "--folder", str(tmp_path)]) == 1
    assert re.fullmatch(f"paddle-moe: .*{words}.*\n", capsys.readouterr().err)


def test_missing_build_tools_get_the_install_command(monkeypatch):
    extra = re.search(r"^build = (.*)", (extension.SOURCES.parent / "pyproject.toml").read_text(), re.MULTILINE)
    assert tuple(json.loads(extra[1])) == build.BUILD_TOOLS
    monkeypatch.setattr(build, "BUILD_TOOLS", ("pytest", "not-installed", "numpy<1"))
    with pytest.raises(build.BuildError, match="pip install not-installed 'numpy<1'`"):
        build._check_build_tools()


def test_a_package_that_cannot_be_written_is_refused_before_the_build(monkeypatch, tmp_path):
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(build.BuildError, match=r"cannot write to.*virtual environment"):
        build.build(tmp_path)


@pytest.fixture
def installed(monkeypatch, tmp_path):
    """Writes the manifest of a library that is an empty file, in a package that pip installed."""
    monkeypatch.setattr(extension, "LIBRARY", tmp_path / "_kernels.so")
    monkeypatch.setattr(extension, "MANIFEST", tmp_path / "_kernels.json")
    monkeypatch.setattr(extension, "IS_CHECKOUT", False)
    extension.LIBRARY.touch()
    manifest = {"built_for": extension.environment(), "sources": extension.sources_digest(), "targets": ["90a"]}
    return lambda **changes: extension.MANIFEST.write_text(json.dumps(manifest | changes))


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (None, "not built"),
        ({"built_for": "paddle_moe 0.0.1, paddlepaddle 3.0.0"}, r"built for paddle_moe 0\.0\.1, paddlepaddle 3\.0\.0"),
        ({"sources": "0"}, "another revision"),
        ({}, "cannot be loaded"),
    ],
)
def test_a_missing_stale_or_broken_build_says_what_to_run(installed, changes, words):
    if changes is not None:
        installed(**changes)
    with pytest.raises(RuntimeError, match=f"{words}.*Run `.*paddle.moe build`"):
        extension.kernels.__wrapped__()


@pytest.mark.parametrize(("owner", "name"), [(paddle, "__version__"), (extension, "VERSION")])
def test_a_build_is_tied_to_both_versions(installed, monkeypatch, owner, name):
    installed()
    monkeypatch.setattr(owner, name, "9.9.9")
    with pytest.raises(RuntimeError, match=r"but this is .*9\.9\.9"):
        extension.kernels.__wrapped__()


@pytest.mark.parametrize(
    ("found", "words"),
    [(89, "built for sm90a, but .* is sm89. Run"), (75, "sm80 or later, but .* is sm75"), (0, "driver is older")],
)
def test_a_gpu_that_the_build_cannot_serve_is_named(installed, monkeypatch, found, words):
    installed()
    monkeypatch.setattr(type(paddle.empty([1]).place), "is_gpu_place", lambda _: True)
    monkeypatch.setattr(extension, "kernels", lambda: SimpleNamespace(compute_capability=lambda _: found))
    with pytest.raises(RuntimeError, match=words):
        extension._ask_cuda(paddle.CPUPlace())


@pytest.mark.parametrize("stray_folder", [False, True])
def test_the_command_without_paddle_prints_one_line(tmp_path, stray_folder):
    if stray_folder:
        (tmp_path / "paddle").mkdir()
    command = [sys.executable, "-S", "-m", "paddle_moe", "demo"]  # -S hides every installed package.
    variables = {"PYTHONPATH": str(extension.SOURCES.parent)}
    done = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)
    assert done.returncode == 1
    assert re.fullmatch("paddle-moe: .*PaddlePaddle.*pip install paddlepaddle-gpu.*\n", done.stderr)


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
