"""Check and time benchmark cases on the GPU, and merge the results into a JSON file."""

import argparse
import importlib
import json
import pkgutil
import sys
import traceback
from collections.abc import Iterator
from fnmatch import fnmatch
from pathlib import Path

import benchmarks
import torch
from benchmarks import harness


def all_cases() -> Iterator[harness.Case]:
    for module in pkgutil.iter_modules(benchmarks.__path__):
        if module.name != "harness":
            yield from importlib.import_module(f"benchmarks.{module.name}").cases()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="starts of case names, with * as a wildcard")
    parser.add_argument("--out", type=Path, help="the results file; other cases' rows in it are kept")
    args = parser.parse_args()
    chosen = [case for case in all_cases() if any(fnmatch(case.name, f"{prefix}*") for prefix in args.prefixes)]
    if not chosen:
        parser.error(f"no case starts with any of {args.prefixes}")
    rows = {row["name"]: row for row in json.loads(args.out.read_text())} if args.out and args.out.exists() else {}
    harness.share_stream()
    failures = 0
    # These come from the H100's limits and from Hopper's plans.
    left_out = () if "H100" in torch.cuda.get_device_name() else ("floor_us", "scratch_mb")
    for case in chosen:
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
        if args.out:
            args.out.write_text("[\n" + ",\n".join(map(json.dumps, rows.values())) + "\n]\n")
    return 1 if failures else 0


if __name__ == "__main__":
    sys.exit(main())
