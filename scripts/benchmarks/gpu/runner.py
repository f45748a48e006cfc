"""Checks and times cases on the GPU, and merges the results into a JSON file."""

import importlib
import json
import pkgutil
import sys
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import choose, gpu
from benchmarks.gpu import harness


def all_cases() -> Iterator[harness.Case]:
    for module in pkgutil.iter_modules(gpu.__path__):
        yield from getattr(importlib.import_module(f"{gpu.__name__}.{module.name}"), "cases", list)()


def run(prefixes: Sequence[str], out: Path | None) -> int:
    if not torch.cuda.is_available():
        sys.exit(
            "The GPU benchmarks need a GPU and a CUDA build of PyTorch. `paddle-moe bench` times a layer without it."
        )
    cases = {case.name: case for case in all_cases()}
    rows = {row["name"]: row for row in json.loads(out.read_text())} if out and out.exists() else {}
    harness.share_stream()
    failures, last_family = 0, ""
    # These come from the H100's limits and from Hopper's plans.
    left_out = () if "H100" in torch.cuda.get_device_name() else ("floor_us", "scratch_mb")
    for case in map(cases.__getitem__, choose(cases, prefixes)):
        if (family := case.name.partition("/")[0]) != last_family:
            harness.release_memory()
            last_family = family
        torch.manual_seed(0)
        try:
            rows[case.name] = {
                "name": case.name,
                **{key: value for key, value in case.run().items() if key not in left_out},
            }
        except AssertionError:
            failures += 1
            rows.pop(case.name, None)
            print(f"{case.name} gave a wrong result:\n{traceback.format_exc(limit=-1)}")
        except (MemoryError, torch.OutOfMemoryError):
            print(f"{case.name} does not fit in this GPU's memory")
        else:
            print(*rows[case.name].values(), flush=True)
        if out:
            out.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")
    return 1 if failures else 0
