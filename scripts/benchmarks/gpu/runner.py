"""Checks and times cases on the GPU, and merges the results into a JSON file."""

import dataclasses
import importlib
import json
import pkgutil
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path

import torch

from benchmarks import choose, gpu
from benchmarks.gpu import harness

# It marks the rows of this process, so that the report can tell which peers were timed beside ours.
RUN = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def all_cases() -> Iterator[harness.Case]:
    for module in pkgutil.iter_modules(gpu.__path__):
        for case in getattr(importlib.import_module(f"{gpu.__name__}.{module.name}"), "cases", list)():
            yield dataclasses.replace(case, module=module.name)


def run(prefixes: Sequence[str], out: Path | None) -> int:
    if not torch.cuda.is_available():
        sys.exit(
            "The GPU benchmarks need a GPU and a CUDA build of PyTorch. `paddle-moe bench` times a layer without it."
        )
    cases = {case.name: case for case in all_cases()}
    rows = {row["name"]: row for row in json.loads(out.read_text())} if out and out.exists() else {}
    harness.share_stream()
    failures, last_module, last_family = 0, "", ""
    # These come from the H100's limits and from Hopper's plans.
    left_out = () if "H100" in torch.cuda.get_device_name() else ("floor_us", "scratch_mb")
    for case in map(cases.__getitem__, choose(cases, prefixes)):
        family = case.name.partition("/")[0]
        if case.module != last_module:
            harness.drop_inputs()
        elif family != last_family:  # One module's families share their weights.
            harness.release_memory()
        last_module, last_family = case.module, family
        torch.manual_seed(0)
        try:
            figures = {key: value for key, value in case.run().items() if key not in left_out}
        except AssertionError:
            failures += 1
            rows.pop(case.name, None)
            print(f"{case.name} gave a wrong result:\n{traceback.format_exc(limit=-1)}")
        except (MemoryError, torch.OutOfMemoryError):
            print(f"{case.name} does not fit in this GPU's memory")
        except Exception:  # A peer that cannot run here must not cost the cases after it.
            failures += 1
            print(f"{case.name} failed:\n{traceback.format_exc(limit=-3)}")
        else:
            rows[case.name] = {"name": case.name, **figures, "run": RUN}
            print(case.name, *figures.values(), flush=True)
        if out:
            out.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")
    return 1 if failures else 0
