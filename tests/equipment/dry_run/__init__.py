"""Runs the catalogue's calls through the extension with no GPU, and tells what they would launch.

Tensors stay on the CPU and outputs hold rubbish. `runtime.cc` must be preloaded, so another process does the work.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

from tests.equipment import ROOT
from tests.equipment.catalogue import ENTRIES
from tests.equipment.compiling import shared_library


class Gpu(NamedTuple):
    capability: int
    num_sms: int
    max_shared_bytes: int  # for one block, from the CUDA programming guide


GPUS = {
    "sm80": Gpu(80, 108, 163 << 10),  # A100
    "sm86": Gpu(86, 84, 99 << 10),  # A40
    "sm89": Gpu(89, 142, 99 << 10),  # L40
    "sm90": Gpu(90, 132, 227 << 10),  # H100
    "sm100": Gpu(100, 148, 227 << 10),  # B200
    "sm120": Gpu(120, 170, 99 << 10),  # RTX 5090
}


class Job(NamedTuple):
    """A call of the catalogue on one of GPUS."""

    gpu: str
    name: str
    seed: int
    fixed: dict
    static: bool = False


def runtime():
    return shared_library(Path(__file__).with_name("runtime.cc"))


def jobs_for(calls, gpus):
    """Every GPU runs "auto", which reaches every backend, and Hopper runs "portable" too."""

    def runs(gpu, entry):
        if "low_latency" in entry.name and gpu not in ("sm90", "sm100"):  # The portable backend refuses it.
            return False
        return entry.backend == "auto" or (entry.backend, gpu) == ("portable", "sm90")

    return [Job(gpu, *call) for call in calls for gpu in gpus if runs(gpu, ENTRIES[call[0]])]


def run(jobs):
    """A dict for each job. It has lists of launches and tensor maps, or else the traceback of an "error".

    "first": of the first call, which also makes and packs any layer.
    "eager", "static": of a second call, and of that call under `to_static`, if the job is `static`.
    """
    variables = os.environ | {"LD_PRELOAD": str(runtime()), "CUDA_VISIBLE_DEVICES": ""}
    with tempfile.NamedTemporaryFile("r") as results:
        command = [sys.executable, "-m", f"{__package__}.worker", results.name]
        subprocess.run(command, input=json.dumps(jobs), text=True, cwd=ROOT, env=variables, check=True)
        return json.load(results)
