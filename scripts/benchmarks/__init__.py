"""The parts of scripts/benchmark.py."""

import sys
from collections.abc import Iterable, Sequence
from fnmatch import fnmatch


def choose(names: Iterable[str], prefixes: Sequence[str]) -> list[str]:
    """The cases that start with any of `prefixes`, or all if there is none."""
    chosen = [name for name in names if any(fnmatch(name, f"{prefix}*") for prefix in prefixes or [""])]
    return chosen or sys.exit(f"No case starts with any of {prefixes}.")
