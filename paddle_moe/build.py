"""Compiles `custom_ops` for the installed Paddle.

`paddle.utils.cpp_extension` supplies the flags and ninja runs the compilers: Paddle's own driver rebuilds every file,
carries on after an error, and cannot add the `a` to a target.
"""

import importlib.metadata
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

from packaging.requirements import Requirement

from paddle_moe import extension
from paddle_moe.extension import SOURCES
from paddle_moe.requirements import installed_gpus

LEAST_CUDA = (12, 6)
_LEAST = ".".join(map(str, LEAST_CUDA))
TCGEN05_TARGET = "100a"  # the only one for which custom_ops/gemm/sm100/tcgen05 is compiled
BUILD_TOOLS = ("ninja", "nvidia-cutlass==4.2.0.0", "setuptools>=77")  # the `build` extra of pyproject.toml


class BuildError(RuntimeError):
    """The kernels cannot be built; the message says what to do."""


def find_nvcc() -> Path | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    found = (
        shutil.which(f"{home}/bin/nvcc") if home else shutil.which("nvcc") or shutil.which("/usr/local/cuda/bin/nvcc")
    )
    return Path(found) if found else None


def parse_targets(arch_list: str) -> list[str]:
    """Turn a list such as "8.0;9.0 90a" into distinct nvcc targets: ["80", "90a"]."""
    capabilities = set()
    for entry in re.findall(r"[^\s,;]+", arch_list):
        match = re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)a?", entry)
        if not match or int(match[1] + match[2]) < extension.LEAST_CAPABILITY:
            raise BuildError(f"Cannot build for {entry!r}: give compute capabilities from 8.0 on, such as 9.0 or 90a.")
        capabilities.add(int(match[1] + match[2]))
    return [f"{capability}a" if capability >= 90 else str(capability) for capability in sorted(capabilities)]


def choose_targets() -> list[str]:
    """The targets in PADDLE_CUDA_ARCH_LIST, else this machine's GPUs, else Hopper."""
    requested = parse_targets(os.environ.get("PADDLE_CUDA_ARCH_LIST", ""))
    if requested:
        return requested
    gpus = installed_gpus()
    # Ignore an old card, which may only drive the screen.
    usable = [gpu for gpu in gpus if not re.match(r"[0-7]\.", gpu)]
    return parse_targets(" ".join(usable or gpus)) or ["90a"]


def _host_compiler() -> str:
    return os.environ.get("CXX", "g++")


def _nvcc() -> Path:
    if not (nvcc := find_nvcc()):
        raise BuildError(f"nvcc was not found. Install the CUDA toolkit, {_LEAST} or later, or set CUDA_HOME to it.")
    return nvcc


def _check_compilers(targets: list[str]) -> None:
    nvcc = _nvcc()
    release = re.search(r"release (\d+)\.(\d+)", subprocess.check_output([nvcc, "--version"], text=True))
    if not release or (int(release[1]), int(release[2])) < LEAST_CUDA:
        raise BuildError(f"{nvcc} is older than CUDA {_LEAST}. Set CUDA_HOME to a newer toolkit.")
    known = subprocess.check_output([nvcc, "--list-gpu-code"], text=True).split()
    if unknown := [target for target in targets if f"sm_{target.rstrip('a')}" not in known]:
        raise BuildError(
            f"{nvcc} is CUDA {release[1]}.{release[2]}, which cannot build for sm{unknown[0]}. "
            "Set CUDA_HOME to a newer toolkit, or PADDLE_CUDA_ARCH_LIST to other GPUs."
        )
    if not shutil.which(_host_compiler()):
        raise BuildError(f"{_host_compiler()} was not found. Install g++, or set CXX to a C++17 compiler.")


def _is_installed(requirement: Requirement) -> bool:
    try:
        return requirement.specifier.contains(importlib.metadata.version(requirement.name), prereleases=True)
    except importlib.metadata.PackageNotFoundError:
        return False


def _check_build_tools() -> None:
    if missing := [tool for tool in BUILD_TOOLS if not _is_installed(Requirement(tool))]:
        raise BuildError(f"Build tools are missing. Run `python -m pip install {shlex.join(missing)}`.")


def _cuda_home() -> Path:
    """Ask nvcc for its toolkit, since it may be a link or a wrapper script."""
    nvcc = _nvcc()
    plan = subprocess.run([nvcc, "--dryrun", "-E", "-x", "cu", os.devnull], capture_output=True, text=True).stderr
    if not (homes := re.findall(r"#\$ TOP=(.*)", plan)):
        raise BuildError(f"{nvcc} does not work. Set CUDA_HOME to a whole toolkit. It says: {plan.strip()}")
    return Path(homes[0]).resolve()


def _paddle_flags() -> Any:
    from paddle.utils.cpp_extension import CUDAExtension

    with mock.patch.dict(os.environ, CUDA_HOME=str(_cuda_home()), PADDLE_CUDA_ARCH_LIST=""):
        return CUDAExtension(["binding.cc"], extra_compile_args={"cxx": [], "nvcc": []})


def _shared_flags() -> list[str]:
    return ["-std=c++17", "-DNDEBUG", f"-I{SOURCES}"]


def binding_compiler() -> list[str]:
    """The command for files that include Paddle. It is the same for every wheel of Paddle's.

    With PADDLE_WITH_CUDA, Paddle's headers would include cuDNN's, which no toolkit has. The flavour for device plug-ins
    declares all that the bindings use, and `.ci/check_bindings.py` checks that the two agree on it.
    """
    paddle_flags = _paddle_flags()
    return [
        *(_host_compiler(), *_shared_flags(), "-O1", "-fPIC", "-fvisibility=hidden"),
        *(*paddle_flags.extra_compile_args["cxx"], "-DPADDLE_WITH_CUSTOM_DEVICE"),
        *(f"-I{folder}" for folder in paddle_flags.include_dirs),
        *shlex.split(os.environ.get("CXXFLAGS", "")),
    ]


def _ninja_file(targets: list[str]) -> str:
    cuda, paddle_flags = _cuda_home(), _paddle_flags()
    cutlass = importlib.metadata.distribution("nvidia-cutlass").locate_file("cutlass_library/source/include")
    cache = ["ccache"] if shutil.which("ccache") else []
    cxx = _host_compiler()
    device = [
        *(*cache, str(_nvcc()), *_shared_flags(), "-O3", "--expt-relaxed-constexpr", "-isystem", str(cutlass)),
        "-Xcompiler=-fPIC,-fvisibility=hidden",
    ]

    def for_targets(*chosen: str) -> list[str]:
        codes = (f"-gencode=arch=compute_{target},code=sm_{target}" for target in chosen)
        return [*device, *codes, *shlex.split(os.environ.get("NVCCFLAGS", ""))]

    host = [*cache, *binding_compiler()]
    libraries = [
        *(f"-L{folder}" for folder in [*paddle_flags.library_dirs, cuda / "lib"]),
        *(f"-Wl,-rpath,{folder}" for folder in [*paddle_flags.runtime_library_dirs, cuda / "lib"]),
        *paddle_flags.extra_link_args,
    ]

    def escaped(text: object) -> str:
        return re.sub(r"([$ :])", r"$\1", str(text))

    lines = []
    commands = {"cu": for_targets(*targets), "cc": host}
    if TCGEN05_TARGET in targets:
        commands["tcgen05"] = for_targets(TCGEN05_TARGET)
    for rule, command in commands.items():
        lines += [f"rule {rule}", f"  command = {escaped(shlex.join(command))} -MD -MF $out.d -c $in -o $out"]
        lines += ["  depfile = $out.d", "  deps = gcc", "  description = $out"]
    lines += ["rule link", f"  command = {cxx} -shared -s $in {escaped(shlex.join(libraries))} -o $out"]
    lines += ["  description = $out"]
    objects: dict[str, list[str]] = {"cu": [], "cc": []}
    for rule, names in objects.items():
        for source in sorted(SOURCES.rglob(f"*.{rule}")):
            if source.parent.name == "cpu":  # pip compiles those, without CUDA
                continue
            if (own_rule := "tcgen05" if source.parent.name == "tcgen05" else rule) in commands:
                names.append(f"{source.relative_to(SOURCES)}.o")
                lines.append(f"build {names[-1]}: {own_rule} {escaped(source)}")
    lines.append(f"build kernels: phony {' '.join(objects['cu'])}")
    lines.append(f"build bindings: phony {' '.join(objects['cc'])}")
    lines.append(f"build {extension.LIBRARY.name}: link {' '.join(objects['cu'] + objects['cc'])}")
    return "\n".join(lines) + "\n"


def compile_goal(goal: str, folder: Path, targets: list[str]) -> None:
    """Bring one ninja goal in `folder` up to date: the library's file name, "kernels", "bindings" or an object file."""
    _check_compilers(targets)
    _check_build_tools()
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "build.ninja").write_text(_ninja_file(targets))
    jobs = os.environ.get("MAX_JOBS", str(len(os.sched_getaffinity(0))))
    # `python -m ninja` misses its program if the package comes from another environment, as in scripts/test.sh.
    ninja = next(file.locate() for file in importlib.metadata.files("ninja") or () if file.name == "ninja")
    if subprocess.run([ninja, "-C", folder, "-j", jobs, goal]).returncode:
        raise BuildError("The kernels did not compile; the compiler's message is above.")


def build(folder: Path | None = None) -> list[str]:
    """Build the kernels, install them in the package, and return the targets.

    The object files stay in `folder`. Without one, only a checkout keeps them.
    """
    if folder is None and not extension.IS_CHECKOUT:
        with tempfile.TemporaryDirectory(prefix="paddle-moe-") as scratch:
            return build(Path(scratch))
    if not os.access(extension.LIBRARY.parent, os.W_OK):
        raise BuildError(
            f"The kernels go into {extension.LIBRARY.parent}, which you cannot write to. "
            "Run this as its owner, or install paddle_moe in a virtual environment."
        )
    folder, targets = folder or SOURCES.parent / "build" / "kernels", choose_targets()
    manifest = {"built_for": extension.environment(), "sources": extension.sources_digest(), "targets": targets}
    compile_goal(extension.LIBRARY.name, folder, targets)
    extension.MANIFEST.unlink(missing_ok=True)  # An interrupted copy must not count as a build.
    extension.LIBRARY.unlink(missing_ok=True)  # Writing into the old file would crash processes that have it loaded.
    shutil.copy(folder / extension.LIBRARY.name, extension.LIBRARY)
    extension.MANIFEST.write_text(json.dumps(manifest))
    return targets
