"""Paddle aborts the process if two libraries register one name, so ours must differ from everyone's."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
from paddle.sysconfig import get_include, get_lib

from paddle_moe import extension, ops

RIVAL = """
#include "paddle/phi/api/ext/op_meta_info.h"
std::vector<paddle::Tensor> Same(const paddle::Tensor& x) { return {x}; }
#define REGISTER(name) PD_BUILD_OP(name).Inputs({"x"}).Outputs({"y"}).SetKernelFn(PD_KERNEL(Same));
"""
LOAD = """
import sys
from paddle.utils.cpp_extension import load_op_meta_info_and_register_op
for library in sys.argv[1:]:
    print(*load_op_meta_info_and_register_op(library))
"""


def loaded_names(*libraries):
    return subprocess.check_output([sys.executable, "-c", LOAD, *libraries], text=True).split()


@pytest.mark.skipif(not extension.is_built(), reason="the kernels are not built")
def test_the_kernels_load_beside_a_library_with_the_upstream_names(tmp_path):
    names = [prefix + name for name in ops.__all__ for prefix in ("", "static_op_")]
    source, rival = tmp_path / "rival.cc", tmp_path / "rival.so"
    source.write_text(RIVAL + "".join(f"REGISTER({name})\n" for name in names))
    paddle_library = Path(get_lib()).parent / "base" / "libpaddle.so"
    flags = ["-std=c++17", "-shared", "-fPIC", "-w", f"-I{get_include()}", f"-I{get_include()}/third_party"]
    subprocess.run(["g++", *flags, source, paddle_library, "-o", rival], check=True)
    for order in (rival, extension.LIBRARY), (extension.LIBRARY, rival):
        loaded = set(loaded_names(*order))
        assert set(names) < loaded and all(re.match("paddle_moe_", name) for name in loaded - set(names))
