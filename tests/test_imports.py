"""Each part of the package imports only the parts before it."""

import ast

import pytest

from tests.equipment import ROOT

ORDER = [
    *("version", "requirements", "places", "checks", "tensors", "activation", "config", "extension", "copies"),
    *("router", "build", "timing", "roofline", "dispatch", "formats", "reference", "backends", "ops", "checkpoints"),
    *("parallel", "layers", "conversion", "models", "integrations", "__init__", "commands", "cli", "__main__"),
]
PACKAGE = ROOT / "paddle_moe"


def imported_parts(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, (ast.Import, ast.ImportFrom)):
            start = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            for package, part, *_ in (f"{start}{alias.name}.".split(".") for alias in node.names):
                if package == "paddle_moe":
                    yield part if part in ORDER else "__init__"


@pytest.mark.parametrize("part", sorted({path.relative_to(PACKAGE).parts[0] for path in PACKAGE.rglob("*.py")}))
def test_a_part_imports_nothing_that_comes_after_it(part):
    later = ORDER[ORDER.index(part.removesuffix(".py")) + 1 :]
    paths = (PACKAGE / part).rglob("*.py") if (PACKAGE / part).is_dir() else [PACKAGE / part]
    assert [(path.name, name) for path in paths for name in imported_parts(path) if name in later] == []
