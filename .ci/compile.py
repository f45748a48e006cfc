"""Compiles the kernels for the GPUs other than Hopper, and reads sm100's machine code."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

from paddle_moe import build, extension

# tcgen05.mma as machine code, by the start of a source's name. Only block-scaled forms read scales from tensor memory.
_OPERANDS = r" gdesc\[\w+\], gdesc\[\w+\], tmem\[\w+\], tmem\[\w+\], idesc\[\w+\], "
MMAS = {
    "blockwise": rf"UTCQMMA{_OPERANDS}!?UP",
    "mxfp8": rf"UTCQMMA{_OPERANDS}tmem",
    "nvfp4": rf"UTCOMMA\.4X{_OPERANDS}tmem",
}


def disassemble(path: Path) -> str:
    cuobjdump, nvdisasm = (
        next(file for file in importlib.metadata.files(f"nvidia-cuda-{tool}") or () if file.name == tool).locate()
        for tool in ("cuobjdump", "nvdisasm")
    )
    command = [cuobjdump, "-sass", "-arch", f"sm_{build.TCGEN05_TARGET}", path]
    return subprocess.check_output(command, text=True, env=os.environ | {"NVDISASM_PATH": str(Path(nvdisasm).parent)})


def check_sm100(folder: Path) -> None:
    for source in sorted(extension.SOURCES.glob("gemm/sm100/**/*.cu")):
        name = source.relative_to(extension.SOURCES)
        code = disassemble(folder / f"{name}.o")
        if "__global__" in source.read_text() and "Function :" not in code:
            sys.exit(f"{name} has no code for sm100")
        if spills := re.findall(r"\b(?:STL|LDL)\b.*;", code):
            sys.exit(f"{name} spills registers: {spills[0]}")
        if source.parent.name == "tcgen05":
            if not (found := re.findall(MMAS[source.stem.partition("_")[0]], code)):
                sys.exit(f"{name} lacks its tcgen05 MMA")
            print(f"{name}: {len(found)} {found[0].split()[0]}, no spills")


folder = Path("build/other-gpus")
build.compile_goal("kernels", folder, ["80", "89", build.TCGEN05_TARGET, "120a"])
check_sm100(folder)
