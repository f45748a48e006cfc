"""Set the clone up for the demo or the tests, in build/venv, and then run that Python with any further arguments.

The environment sees the packages of the Python that runs this, so it uses a Paddle that is there. It installs only
into itself. A step is redone only when what it depends on has changed.
"""

import argparse
import fcntl
import hashlib
import importlib.util
import itertools
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
VENV = ROOT / "build" / "venv"
PYTHON = VENV / "bin" / "python"
# The tests need only the CPU build. PyPI's brings its own NCCL and cuDNN, which would load in the place of Paddle's.
TORCH, TORCH_INDEX = "torch==2.13.0+cpu", "https://download.pytorch.org/whl/cpu"
BUILD_SETTINGS = ("PADDLE_CUDA_ARCH_LIST", "CUDA_HOME", "CXX", "CXXFLAGS", "NVCCFLAGS")
PIP_INSTALL = ("-m", "pip", "install", "--quiet", "--no-user", "--disable-pip-version-check", "--no-warn-conflicts")


def say(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def run(*arguments: str | Path, python: str | Path = "") -> None:
    """Standard output is left to the command that the user asked for."""
    if code := subprocess.run([python or PYTHON, *arguments], cwd=ROOT, stdout=sys.stderr).returncode:
        sys.exit(code)


def ask(code: str) -> str:
    """What `code` prints in the environment."""
    done = subprocess.run([PYTHON, "-c", code], cwd=ROOT, capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr.strip().rpartition("\n")[2])  # such as what to do about a Paddle that is too old
    return done.stdout.strip()


def has(module: str) -> bool:
    """A folder that an uninstalled package has left behind does not count."""
    return ask(f"import importlib.util as u; print(bool((spec := u.find_spec({module!r})) and spec.origin))") == "True"


class Step:
    """Remembers the state of `inputs()`, files or text, at the time when it was last done."""

    def __init__(self, name: str, inputs: Callable[[], list[Path | str]]) -> None:
        self.stamp, self.inputs = VENV / f"{name}.done", inputs

    def _digest(self) -> str:
        contents = [each.read_bytes() if isinstance(each, Path) and each.is_file() else each for each in self.inputs()]
        return hashlib.sha256(repr(contents).encode()).hexdigest()

    def is_done(self) -> bool:
        return self.stamp.exists() and self.stamp.read_text() == self._digest()

    def mark_done(self) -> None:
        self.stamp.write_text(self._digest())


def make_environment() -> None:
    if Path(sys.prefix).resolve() == VENV.resolve():
        return
    sites = list(itertools.dropwhile(lambda folder: not folder.endswith(("site-packages", "dist-packages")), sys.path))
    paddle = importlib.util.find_spec("paddle")
    installed = f"{paddle.origin} {os.path.getmtime(paddle.origin)}" if paddle and paddle.origin else "no Paddle"
    step = Step("environment", lambda: [sys.executable, sys.version, str(ROOT), installed, *sites])
    if not step.is_done():
        say(f"Making an environment in {VENV}")
        run("-m", "venv", "--clear", VENV, python=sys.executable)
        # Its own packages come first, then the clone, and then the packages that were there.
        # Plain paths, since pip can hide only those from a package's build.
        (next(VENV.glob("lib/*/site-packages")) / "borrowed.pth").write_text("\n".join([str(ROOT), *sites]) + "\n")
        step.mark_done()


def install_torch() -> None:
    """From pip's own sources if they have it, as an offline machine's must."""
    say("Installing PyTorch's CPU build")
    if subprocess.run([PYTHON, *PIP_INSTALL, TORCH], capture_output=True).returncode:
        run(*PIP_INSTALL, TORCH, "--extra-index-url", TORCH_INDEX)


def install(extras: list[str]) -> None:
    """This also compiles the CPU kernels."""

    def inputs() -> list[Path | str]:
        project = (ROOT / "pyproject.toml").read_text()
        sources = [ROOT / name for name in re.findall(r'"([\w/]+\.(?:cc|h))"', project)]
        return [project, *sources, *map(str, [shutil.which("g++"), *ROOT.glob("paddle_moe/_cpu.*")])]

    steps = [Step(f"install-{name}", inputs) for name in ("package", *extras)]
    if all(step.is_done() for step in steps):
        return
    if "dev" in extras and not has("torch"):
        install_torch()
    extras = extras if has("paddle") else [*extras, "cpu"]
    say("Installing what paddle_moe needs" + ", and Paddle's CPU build" * ("cpu" in extras))
    run(*PIP_INSTALL, "--editable", f".[{','.join(extras)}]" if extras else ".")
    for step in steps:
        step.mark_done()


def build_kernels(for_tests: bool) -> None:
    """The tests can use the kernels without a GPU. The demo cannot, and so does not wait for them."""
    if not for_tests and not shutil.which("nvidia-smi"):
        return

    def inputs() -> list[Path | str]:
        settings = [os.environ.get(name, "") for name in BUILD_SETTINGS]
        sources = [*sorted(ROOT.glob("custom_ops/**/*")), ROOT / "paddle_moe" / "build.py"]
        return [*settings, *sources, *sorted(ROOT.glob("paddle_moe/_kernels.json"))]

    step = Step("kernels", inputs)
    if step.is_done():
        return
    facts = ask("from paddle_moe import build; import paddle; print(paddle.get_device(), bool(build.find_nvcc()))")
    device, has_nvcc = facts.split()[-2:]
    # On an NVIDIA GPU there is no way round, and the build says what it lacks.
    if device.startswith("gpu") or (has_nvcc == "True" and (for_tests or device != "cpu")):
        install(["build"])
        say("Compiling the GPU kernels")
        run("-m", "paddle_moe", "build")
        step.mark_done()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("purpose", choices=["demo", "tests"])
    parser.add_argument("arguments", nargs=argparse.REMAINDER, help="for Python, such as -m pytest")
    args = parser.parse_args()
    VENV.parent.mkdir(exist_ok=True)
    with VENV.with_suffix(".lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        make_environment()
        install(["build", "dev"] if args.purpose == "tests" else [])
        build_kernels(args.purpose == "tests")
    if args.arguments:
        os.execv(PYTHON, [str(PYTHON), *args.arguments])


if __name__ == "__main__":
    main()
