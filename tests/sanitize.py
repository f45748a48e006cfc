"""Runs every kernel under compute-sanitizer's memcheck and racecheck: python tests/sanitize.py

First both tools must catch a planted fault. Meanwhile a survey runs many calls from the catalogue, and notes their
kernels. A few calls that between them launch all of those are then checked. A kernel that none launches is a failure.
"""

import argparse
import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import paddle

from paddle_moe import extension
from tests.equipment import probes
from tests.equipment.catalogue import ENTRIES, Dice
from tests.equipment.catalogue.rubbish import spoil_some
from tests.equipment.catalogue.survey import DEEP, survey_calls

GPU = paddle.get_device()
NOT_IN_CATALOGUE = "AdvanceKernel|StackKernel"  # Only CausalLM's steps and weight updates launch these.
PLANTED = {"memcheck": "Invalid __global__ write of size 1", "racecheck": "Race reported"}
OPTIONS = {"memcheck": ["--padding=4096", "--report-api-errors=no"], "racecheck": ["--racecheck-num-workers=2"]}


def survey(calls):
    found = []
    for name, seed, fixed in calls:
        call = ENTRIES[name].make(Dice(seed, **fixed))
        call.launch(GPU, call.upload(GPU))
        found.append(probes.take_launches())
    return found


def check(calls, with_rubbish):
    for name, seed, fixed in calls:
        print(f"{name} on Dice({seed}, **{fixed})", flush=True)
        dice = Dice(seed, **fixed)
        call = ENTRIES[name].make(dice)
        with probes.fenced(GPU, guarded=False):
            call.launch(GPU, call.upload(GPU))
            if with_rubbish and "from_weights" not in name:
                call.launch(GPU, call.upload(GPU, **spoil_some(call.tensors, dice.values)))


def plant(tool):
    """The overrun is one byte past an op's own output, in the same set-up as the real calls."""
    call = ENTRIES["per_token_quant"].make(Dice(tokens=5, hidden=200))
    with contextlib.suppress(AssertionError), probes.fenced(GPU, guarded=False):
        codes, _ = call.launch(GPU, call.upload(GPU))
        if tool == "memcheck":
            probes.plant_store(GPU, codes.data_ptr() + 5 * 200)
        else:
            probes.plant_race(GPU, codes.data_ptr())


def in_a_process(function, *arguments, tool=None):
    """The process's output, and what the function returned or else None."""
    sanitizer = ["compute-sanitizer", "--tool", tool, "--error-exitcode=1", "--show-backtrace=no"] if tool else []
    options = OPTIONS.get(tool, [])
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | ({} if tool else {"LD_PRELOAD": str(probes.libraries()[0])})
    with tempfile.NamedTemporaryFile("r") as result:
        command = [*sanitizer, *options, sys.executable, __file__, "--call", function.__name__]
        command += [json.dumps(arguments), result.name]
        done = subprocess.run(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return done.stdout, [json.load(result)] if done.returncode == 0 else []


def library_kernels():
    """Those built for this GPU."""
    target = f"sm_{extension.capability(paddle.zeros([1]))}"
    listing = subprocess.check_output(["cuobjdump", "--list-text", extension.LIBRARY], text=True)
    return set(re.findall(rf"(_Z\w+)\.{target}a?\.", listing))


def cover(calls, launches):
    """The deep calls, and as few others as will reach every entry and launch every kernel."""
    wanted = [{name, *kernels} for (name, _, _), kernels in zip(calls, launches, strict=True)]
    chosen = [call for call in calls if call in DEEP]
    missing = set().union(*wanted).difference(*(wanted[calls.index(call)] for call in chosen))
    while missing:
        best = max(range(len(calls)), key=lambda index: len(wanted[index] & missing))
        chosen.append(calls[best])
        missing -= wanted[best]
    return chosen


def main(jobs, prefixes):
    start, failures = time.monotonic(), 0

    def report(good, text, log=""):
        nonlocal failures
        failures += not good
        print(f"{time.monotonic() - start:5.1f} s  {'ok' if good else 'FAILED'}: {text}", flush=True)
        if not good:
            print(log, flush=True)

    probes.libraries()
    calls = survey_calls(prefixes)
    with ThreadPoolExecutor(jobs + len(PLANTED)) as pool:
        proofs = {tool: pool.submit(in_a_process, plant, tool, tool=tool) for tool in PLANTED}
        parts = [calls[index::jobs] for index in range(jobs)]
        surveys = list(pool.map(lambda part: in_a_process(survey, part), parts))
        for tool, proof in proofs.items():
            log, result = proof.result()
            report(not result and PLANTED[tool] in log, f"{tool} catches a planted fault", log)
        report(all(result for _, result in surveys), f"{len(calls)} calls run", "".join(log for log, _ in surveys))
        if failures:
            return 1
        launches = [kernels for _, (found,) in surveys for kernels in found]
        built = {kernel for kernel in library_kernels() if not re.search(NOT_IN_CATALOGUE, kernel)}
        unused = built - {kernel.split("/")[0] for kernels in launches for kernel in kernels}
        if prefixes == [""]:
            listing = subprocess.check_output(["c++filt"], input="\n".join(sorted(unused)), text=True)
            report(built and not unused, f"they launch {len(built) - len(unused)} of {len(built)} kernels", listing)

        chosen = cover([call for part in parts for call in part], launches)
        shares = {"memcheck": -(-jobs // 3), "racecheck": max(jobs * 2 // 3, 1)}
        runs = {
            tool: [
                pool.submit(in_a_process, check, chosen[index::count], tool == "memcheck", tool=tool)
                for index in range(min(count, len(chosen)))
            ]
            for tool, count in shares.items()
        }
        for tool, futures in runs.items():
            logs = [log for log, result in (future.result() for future in futures) if not result]
            report(not logs, f"{tool} on {len(chosen)} calls", "".join(logs))
    return 1 if failures else 0


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("prefixes", nargs="*", default=[""], help="starts of the catalogue's names")
    parser.add_argument("--jobs", type=int, default=min(len(os.sched_getaffinity(0)), 16))
    parser.add_argument("--call", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if GPU == "cpu":
        parser.error("this needs a GPU")
    if not arguments.call:
        sys.exit(main(arguments.jobs, arguments.prefixes))
    function, values, path = arguments.call
    paddle.set_device("cpu")
    Path(path).write_text(json.dumps(globals()[function](*json.loads(values))))
