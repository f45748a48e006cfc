"""Checks that the installed Paddle can run this package, and says what to install if it cannot."""

import importlib.util
import re
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from typing import NoReturn

LEAST_PADDLE = (3, 3)
INSTALL_GPU_PADDLE = (
    "python -m pip install paddlepaddle-gpu==3.3.1 -i https://www.paddlepaddle.org.cn/packages/stable/cu126/"
)
_HOW_TO_INSTALL = (
    f"For an NVIDIA GPU, run `{INSTALL_GPU_PADDLE}` (cu129 for CUDA 12.9). "
    'For the CPU alone, run `python -m pip install "paddlepaddle>=3.3"`.'
)


def installed_gpus() -> list[str]:
    """The compute capability of each NVIDIA GPU in this machine, such as "9.0", whether or not Paddle can use it."""
    if not shutil.which("nvidia-smi"):
        return []
    query = subprocess.run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"], capture_output=True)
    return query.stdout.decode().split() if query.returncode == 0 else []


def _refuse(message: str) -> NoReturn:
    # The command imports the package before any of its own code runs, so it cannot catch the error itself.
    if Path(sys.argv[0]).name == "paddle-moe" or (sys.argv[0] == "-m" and "paddle_moe" in sys.orig_argv):
        sys.exit(f"paddle-moe: {message}")
    raise ImportError(message)


def check_paddle() -> None:
    if importlib.util.find_spec("paddle") is None:
        _refuse(f"paddle_moe needs PaddlePaddle. {_HOW_TO_INSTALL}")
    # Paddle says this whenever it is imported, though only its own build tools would use ccache.
    warnings.filterwarnings("ignore", "No ccache found")
    import paddle

    if not hasattr(paddle, "is_compiled_with_cuda"):  # Uninstalling one build of two leaves an empty folder.
        _refuse(f"`import paddle` gives {paddle!r}, which is not PaddlePaddle: remove it. {_HOW_TO_INSTALL}")
    version = tuple(int(number) for number in re.findall(r"\d+", paddle.__version__)[:2])
    if (0, 0) < version < LEAST_PADDLE:  # Development builds are 0.0.0.
        _refuse(f"paddle_moe needs Paddle 3.3 or later, not {paddle.__version__}. {_HOW_TO_INSTALL}")
    if not paddle.is_compiled_with_cuda() and not paddle.device.get_all_custom_device_type() and installed_gpus():
        warnings.warn(
            "This machine has an NVIDIA GPU, but its Paddle is the CPU build, so paddle_moe will be slow. "
            f"Run `python -m pip uninstall paddlepaddle` and `{INSTALL_GPU_PADDLE}` (cu129 for CUDA 12.9).",
            stacklevel=2,
        )
