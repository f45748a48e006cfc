"""No folder of the kernels includes one that depends on it. test_imports.py holds the package to the same."""

import graphlib
import re

import pytest

from tests.equipment import ROOT


def check_order(root):
    """The members of each folder, its files and its folders, must have an order in which none includes a later one."""
    graph = {}
    for path in root.rglob("*.*"):
        names = re.findall(r'^#include "(.+?)"', path.read_text(), re.MULTILINE)
        for header in (file for name in names for file in (root / name, path.parent / name) if file.is_file()):
            shared = next(folder for folder in path.parents if folder in header.parents)
            user, used = ((shared / file.relative_to(shared).parts[0]).relative_to(root) for file in (path, header))
            graph.setdefault(str(user), set()).add(str(used))
    assert graph
    graphlib.TopologicalSorter(graph).prepare()


def test_the_kernels_folders_have_an_order():
    check_order(ROOT / "custom_ops")


def test_two_folders_that_include_each_other_are_found(tmp_path):
    for folder, other in ("gemm/one", "gemm/two"), ("gemm/two", "gemm/one"):
        (tmp_path / folder).mkdir(parents=True)
        (tmp_path / folder / "kernel.cu").write_text(f'#include "{other}/kernel.h"')
        (tmp_path / folder / "kernel.h").touch()
    with pytest.raises(graphlib.CycleError):
        check_order(tmp_path)
