"""Install the package in clean environments outside the checkout, as users do, and run and build it there.

It needs uv, git, g++, nvcc and the Python versions of its cases. The git and clone cases install the last commit.
"""

import argparse
import os
import re
import resource
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parent.parent
# Enough for a library that loads: the module itself, and one kernel.
FEW_SOURCES = ("runtime/binding.cc", "quant/split_bf16.cu")
LOAD = "from paddle_moe import extension; extension.kernels()"


class Case(NamedTuple):
    source: str
    python: str
    setuptools: str  # builds the package from source, and is what Paddle imports


CASES = {
    "wheel": Case("wheel", "3.13", "setuptools"),
    "sdist": Case("sdist", "3.10", "setuptools==79.*"),
    "git": Case("git", "3.12", "setuptools"),
    "clone": Case("clone", "3.11", "setuptools==79.*"),
}


class Environment:
    def __init__(self, folder: Path, case: Case) -> None:
        self.folder, self.bin = folder, folder / "venv/bin"
        (folder / "constraints.txt").write_text(case.setuptools)
        self.variables = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")} | {
            "VIRTUAL_ENV": str(self.bin.parent),
            "UV_BUILD_CONSTRAINT": str(folder / "constraints.txt"),
            "PIP_BUILD_CONSTRAINT": str(folder / "constraints.txt"),
            "PADDLE_CUDA_ARCH_LIST": "9.0",
        }
        self.run(sys.executable, "-m", "uv", "venv", "--quiet", "--no-project", "--python", case.python, "venv")

    def run(self, *command: str | Path, says: str = "", fails: bool = False, **variables: str) -> str:
        """Stop the check unless the command ends as expected, and its output matches `says`."""
        done = subprocess.run(command, cwd=self.folder, env=self.variables | variables, capture_output=True, text=True)
        output = done.stdout + done.stderr
        if bool(done.returncode) != fails or not re.search(says, output, re.DOTALL):
            sys.exit(f"{output}\n{' '.join(map(str, command))} ended with {done.returncode}; expected {says!r}")
        return output

    def install(self, *requirements: str | Path) -> None:
        self.run(sys.executable, "-m", "uv", "pip", "install", "--python", self.bin / "python", *requirements)

    def refusal(self, subcommand: str, says: str, **variables: str) -> str:
        """The command must fail with one message and no traceback."""
        output = self.run(self.bin / "paddle-moe", subcommand, says=f"paddle-moe: .*{says}", fails=True, **variables)
        if "Traceback" in output:
            sys.exit(output)
        return output

    @property
    def package(self) -> Path:
        return next(self.folder.glob("venv/lib/*/site-packages/paddle_moe"))


def keep_few_sources(sources: Path) -> None:
    for path in [*sources.rglob("*.cc"), *sources.rglob("*.cu")]:
        if str(path.relative_to(sources)) not in FEW_SOURCES and path.parent.name != "cpu":
            path.unlink()


def check_files(package: Path) -> None:
    tracked = subprocess.check_output(["git", "ls-files", "paddle_moe", "custom_ops"], cwd=ROOT, text=True).split()
    if missing := [name for name in tracked if not (package / name.removeprefix("paddle_moe/")).exists()]:
        sys.exit(f"The installed package lacks {missing}")


def cpu_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def install_with_pip(environment: Environment, case: Case, full_build: bool) -> None:
    if case.source == "git":
        environment.install(f"git+{ROOT.as_uri()}")
    else:  # uv builds the wheel from the sdist.
        only = ["--sdist"] if case.source == "sdist" else []
        environment.run(sys.executable, "-m", "uv", "build", *only, "--out-dir", "dist", ROOT)
        environment.install(*environment.folder.glob("dist/*.tar.gz" if only else "dist/*.whl"))
    check_files(environment.package)
    environment.refusal("demo", "needs PaddlePaddle.*pip install")
    environment.install("paddlepaddle>=3.3", case.setuptools)
    environment.run(environment.bin / "python", "-c", LOAD, says="not built. Run `paddle-moe build`", fails=True)
    environment.refusal("build", "nvcc was not found", CUDA_HOME=str(environment.folder))
    advice = environment.refusal("build", "pip install")
    environment.install(*re.findall(r"pip install (.*)`", advice)[0].replace("'", "").split())
    if not full_build:
        keep_few_sources(environment.package / "custom_ops")
    start = cpu_seconds()
    environment.run(environment.bin / "paddle-moe", "build", says=r"\[1/\d+\].*Built the kernels for sm90a")
    if full_build:
        print(f"The build for Hopper took {cpu_seconds() - start:.0f} s of CPU time.")


def install_from_clone(environment: Environment, case: Case, full_build: bool) -> None:
    environment.run("git", "clone", ROOT, "clone")
    if not full_build:
        keep_few_sources(environment.folder / "clone/custom_ops")
    environment.install("pip", "paddlepaddle>=3.3", case.setuptools)
    environment.run(environment.bin / "python", "clone/setup_ops.py", "install", says="Built the kernels for sm90a")
    shutil.rmtree(environment.folder / "clone")


def check(folder: Path, case: Case, full_build: bool) -> None:
    environment = Environment(folder, case)
    (install_from_clone if case.source == "clone" else install_with_pip)(environment, case, full_build)
    python = environment.bin / "python"
    environment.run(python, "-c", LOAD)
    # Hidden GPUs, since only Hopper's kernels are built, and perhaps only a few of them.
    environment.run(environment.bin / "paddle-moe", "demo", says="backend: cpu.*from FP8", CUDA_VISIBLE_DEVICES="")
    (environment.package / "custom_ops" / FEW_SOURCES[0]).unlink()  # as after an upgrade
    environment.run(python, "-c", LOAD, says="another revision.*paddle-moe build", fails=True)
    versions = "import platform, setuptools; print(platform.python_version(), setuptools.__version__)"
    print(
        "{}: passed with Python {} and setuptools {}".format(
            case.source, *environment.run(python, "-c", versions).split()
        ),
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES), help="(default: all)")
    parser.add_argument("--python", help="a version or interpreter to use in place of each case's own")
    parser.add_argument("--full-build", action="store_true", help="compile every kernel, not just two files")
    parser.add_argument("--folder", type=Path, help="a new folder to work in; with the same one, ccache can help")
    args = parser.parse_args()
    for name in args.cases:
        case = CASES[name]._replace(python=args.python or CASES[name].python)
        folder = args.folder.resolve() if args.folder else Path(tempfile.mkdtemp(prefix="paddle-moe-install-"))
        folder.mkdir(parents=True, exist_ok=not args.folder)
        try:
            check(folder, case, args.full_build)
        finally:
            shutil.rmtree(folder)


if __name__ == "__main__":
    main()
