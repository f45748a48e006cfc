"""Print what the catalogue's calls launch on each GPU, without one. Two such logs can be compared with diff."""

import argparse
import subprocess
import sys

from tests.equipment import dry_run
from tests.equipment.catalogue.survey import SEEDS, survey_calls


def describe(event, with_names):
    if "tensor_map" in event:
        return "tensor map " + " ".join(f"{key}={value}" for key, value in event["tensor_map"].items())
    sizes = " ".join(f"{key}={value}" for key, value in event.items() if key != "kernel")
    return f"{sizes} {event['kernel']}" if with_names else sizes


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.equipment.dry_run", description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="starts of the catalogue's names")
    parser.add_argument("--gpus", nargs="+", choices=dry_run.GPUS, default=list(dry_run.GPUS), help="(default: all)")
    parser.add_argument("--seeds", type=int, default=SEEDS, help=f"drawn calls of each entry (default: {SEEDS})")
    parser.add_argument("--no-names", action="store_true", help="leave out the kernels' names")
    args = parser.parse_args()
    calls = sorted(survey_calls(args.prefixes, args.seeds), key=str)
    if not (jobs := dry_run.jobs_for(calls, args.gpus)):
        parser.error(f"no entry for those GPUs starts with any of {args.prefixes}")
    lines, results = [], dry_run.run(jobs)
    for job, result in zip(jobs, results, strict=True):
        lines.append(f"{job.gpu} {job.name} on Dice({job.seed}, **{job.fixed})")
        lines += [f"  {describe(event, not args.no_names)}" for event in result.get("first", [])]
        lines += result.get("error", "").splitlines()
    subprocess.run(["c++filt"], input="\n".join(lines) + "\n", text=True, check=True)
    return any("error" in result for result in results)


if __name__ == "__main__":
    sys.exit(main())
