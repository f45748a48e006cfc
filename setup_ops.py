"""Compile the CUDA kernels and install them with the Python package.

    python setup_ops.py install    copies the package into this Python
    python setup_ops.py develop    makes this Python use the checkout

A Paddle that is already installed is kept; without one, the CPU build is installed.
"""

import argparse
import importlib.util
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parent


def run_python(*arguments: str) -> None:
    if code := subprocess.run([sys.executable, *arguments], cwd=ROOT).returncode:
        sys.exit(code)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("mode", choices=["install", "develop"])
    parser.add_argument("--extras", nargs="+", default=[], help="further extras of pyproject.toml, such as dev")
    args = parser.parse_args()

    def develop(*extras: str) -> None:
        run_python("-m", "pip", "install", "--editable", f".[{','.join(extras)}]" if extras else ".")

    # Both modes build in the checkout, which is what Python imports when it is started there.
    develop(*args.extras, *([] if importlib.util.find_spec("paddle") else ["cpu"]))
    importlib.invalidate_caches()
    try:
        from paddle_moe.build import find_nvcc
    except ImportError as error:
        sys.exit(str(error))
    if nvcc := find_nvcc():
        develop("build")
        run_python("-m", "paddle_moe", "build")
    if args.mode == "install":
        run_python("-m", "pip", "install", ".")
    if not nvcc:
        print("nvcc was not found, so only the CPU path is installed. For a GPU, set CUDA_HOME and run this again.")


if __name__ == "__main__":
    main()
