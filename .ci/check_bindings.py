"""Checks that the one flavour of the bindings that we build also suits `paddlepaddle-gpu`, which CI cannot install.

That wheel is compiled with PADDLE_WITH_CUDA, which makes Paddle's headers include cuDNN's and cuBLAS's, so the argument
is a folder that has them. Beside that flavour, ours must read no other header of Paddle's, need no other symbol from
it, and give its classes the same sizes and virtual tables.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import paddle

from paddle_moe import build, extension

FOLDER = Path("build/gpu-bindings")
PADDLE_NAME = r"(?:paddle|phi|common)::"


def read_headers(flags: list[str]) -> tuple[set[str], dict[str, str]]:
    """The files of Paddle's that the bindings read, and the layout of each class that those define."""
    sources = "".join(path.read_text() for path in sorted(extension.SOURCES.rglob("*")) if path.suffix in (".cc", ".h"))
    includes = "\n".join(re.findall(r'#include "paddle/.*', sources))
    with tempfile.NamedTemporaryFile("r") as dump:
        command = [*build.binding_compiler(), *flags, "-fsyntax-only", f"-fdump-lang-class={dump.name}"]
        files = subprocess.check_output([*command, "-MD", "-MF", "-", "-xc++", "-"], input=includes, text=True).split()
        classes = re.sub(r"\(0x\w+\)", "", dump.read())  # Those are addresses inside the compiler.
    layouts = re.findall(rf"^((?:Class|Vtable for) {PADDLE_NAME}[^\n]*)\n(.*?)\n\n", classes, re.DOTALL | re.MULTILINE)
    return {file for file in files if file.startswith(str(Path(paddle.__file__).parent))}, dict(layouts)


def needed_symbols(*arguments: str | Path) -> set[str]:
    listing = subprocess.check_output(["nm", "--undefined-only", "--demangle", "-j", *arguments], text=True)
    return {line for line in listing.splitlines() if re.search(PADDLE_NAME, line)}


def main(headers: str) -> None:
    cuda_flavour = ["-UPADDLE_WITH_CUSTOM_DEVICE", "-DPADDLE_WITH_CUDA"]
    cuda_flavour += [f"-I{headers}/include", f"-I{headers}/targets/x86_64-linux/include"]
    (files, layouts), (cuda_files, cuda_layouts) = read_headers([]), read_headers(cuda_flavour)
    os.environ["CXXFLAGS"] = " ".join(["-O0", *cuda_flavour])
    build.compile_goal("bindings", FOLDER, ["90a"])
    symbols = needed_symbols("--dynamic", extension.LIBRARY)
    shared = layouts.keys() & cuda_layouts.keys()
    if not files or "Class phi::DenseTensor" not in shared or "paddle::Tensor::stream() const" not in symbols:
        sys.exit("The output of g++ or nm was not understood.")
    faults = [
        *(f"Only our flavour reads {file}" for file in files - cuda_files),
        *(f"Only our flavour needs {symbol}" for symbol in symbols - needed_symbols(*FOLDER.rglob("*.o"))),
        *(f"{name} differs" for name in shared if layouts[name] != cuda_layouts[name]),
    ]
    if faults:
        sys.exit("\n".join(sorted(faults)))
    print(f"The flavours agree on {len(files)} headers, {len(symbols)} symbols and {len(shared)} layouts.")


if __name__ == "__main__":
    main(*sys.argv[1:])
