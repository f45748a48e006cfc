"""Check and time the benchmarks on the GPU, or on one CPU core, and write the tables in the docs from the results."""

import argparse
import os
import sys
from pathlib import Path


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", help="starts of case names, with * as a wildcard (default: all)")
    job = parser.add_mutually_exclusive_group()
    job.add_argument("--out", type=Path, help="the GPU's results file; other cases' rows in it are kept")
    job.add_argument("--cpu", action="store_true", help="time on one core, into docs/benchmarks/cpu.json and cpu.md")
    job.add_argument("--report", action="store_true", help="write the GPU's tables and plots from docs/benchmarks")
    job.add_argument("--check", action="store_true", help="check that the tables and plots match the results")
    job.add_argument("--fetch-peers", type=Path, metavar="FOLDER", help="download the peers into a new or empty folder")
    args = parser.parse_args()
    if args.prefixes and (args.report or args.check or args.fetch_peers):
        parser.error("--report, --check and --fetch-peers time nothing, so they take no prefixes")
    return args


def main() -> int:
    """Each job imports its own libraries, since only the GPU's needs a CUDA build of PyTorch."""
    args = parse()
    if args.fetch_peers:
        from benchmarks import fetch_peers

        fetch_peers.fetch_all(args.fetch_peers)
    elif args.report or args.check:
        from benchmarks import report

        report.update(args.check)
        if args.check:
            from benchmarks.cpu import runner as cpu

            cpu.check_tables()
    elif args.cpu:
        os.environ.update(OMP_NUM_THREADS="1", MKL_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1")  # before they load
        from benchmarks.cpu import runner as cpu

        cpu.run(args.prefixes)
    else:
        from benchmarks.gpu import runner as gpu

        return gpu.run(args.prefixes, args.out)
    return 0


if __name__ == "__main__":
    sys.exit(main())
