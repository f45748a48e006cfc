"""The process in which `runtime.cc` is preloaded. It reads jobs, and writes their results to the given file."""

import contextlib
import ctypes
import json
import sys
import traceback
from pathlib import Path

import paddle
import pytest

from paddle_moe import FusedMoE, Linear, backends, extension
from paddle_moe.backends import self_check
from paddle_moe.backends.cuda import SM100_FORMATS
from tests.equipment import dry_run
from tests.equipment.catalogue import ENTRIES, Dice
from tests.equipment.catalogue.backends import chosen
from tests.equipment.sm100_stand_in import gemm_table

runtime = ctypes.CDLL(dry_run.runtime())
runtime.take_events.restype = ctypes.c_char_p


def events_of(function, *arguments):
    runtime.take_events()
    function(*arguments)
    return [json.loads(line) for line in runtime.take_events().splitlines()]


@contextlib.contextmanager
def cpu_passing_for(name):
    runtime.choose_gpu(list(dry_run.GPUS).index(name))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(extension, "capability", lambda _: dry_run.GPUS[name].capability)
        patch.setattr(extension, "built_targets", lambda: [name.removeprefix("sm")])
        patch.setattr(backends, "_settled", {})
        patch.setattr(self_check, "_faults", dict.fromkeys(SM100_FORMATS))  # There is no result to check.
        for layer in FusedMoE, Linear:
            patch.setattr(layer, "_check_values", lambda *_: None)  # Quantised weights are rubbish here.
        yield


def launch_static(call, tensors):
    with chosen(call.backend, "cpu"):
        function = call.bind("cpu")

        def traced(inputs, filled):
            return function(**inputs), [inputs[name] for name in filled]

        paddle.jit.to_static(traced, full_graph=True, backend=None)(tensors, call.written)


def result_of(job):
    with cpu_passing_for(job.gpu):
        call = ENTRIES[job.name].make(Dice(job.seed, **job.fixed))
        tensors = call.upload("cpu")
        result = {"first": events_of(call.launch, "cpu", tensors)}
        if job.static:
            result["eager"] = events_of(call.launch, "cpu", tensors)
            result["static"] = events_of(launch_static, call, tensors)
    return result


def main(path):
    paddle.set_device("cpu")
    for gpu in dry_run.GPUS.values():
        runtime.add_gpu(*gpu)
    gemm_table()[:] = ctypes.cast(runtime.skip_gemm, ctypes.c_void_p).value
    results = []
    for job in json.load(sys.stdin):
        try:
            results.append(result_of(dry_run.Job(*job)))
        except Exception:
            results.append({"error": traceback.format_exc()})
    Path(path).write_text(json.dumps(results))


if __name__ == "__main__":
    main(sys.argv[1])
