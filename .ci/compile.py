"""Compiles what CI can neither link nor load: `gpu-bindings` or `other-gpus`."""

import sys
from pathlib import Path

from paddle_moe import build

folder = Path("build") / sys.argv[1]
if sys.argv[1] == "gpu-bindings":
    build.compile_goal("bindings", folder, ["90a"], gpu_wheel=True)
else:
    build.compile_goal("kernels", folder, ["80", "89", "100a", "120a"], gpu_wheel=False)
