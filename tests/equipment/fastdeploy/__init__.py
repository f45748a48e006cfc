"""Ways to run the plug-in: under a stand-in of our own, and under FastDeploy itself on a CPU."""

import re

from tests.equipment import ROOT


def entry_point():
    """As pyproject.toml declares it, so that the tests need no installed package."""
    table = r'\[project\.entry-points\."fastdeploy\.model_register_plugins"\]\npaddle_moe = "(.*)"'
    return re.search(table, (ROOT / "pyproject.toml").read_text())[1]
