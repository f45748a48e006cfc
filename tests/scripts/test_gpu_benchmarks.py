"""What the GPU benchmarks decide on the host: the runner's bookkeeping, and the layer sweep's counts and figures."""

import importlib
import itertools
import json
import weakref
from types import SimpleNamespace

import pytest
import torch

from tests.equipment import ROOT


@pytest.fixture
def gpu_module(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "scripts")
    return lambda name: importlib.import_module(f"benchmarks.gpu.{name}")


def test_the_runner_outlives_a_failure_and_frees_a_modules_inputs(gpu_module, monkeypatch, tmp_path, capsys):
    runner, harness = gpu_module("runner"), gpu_module("harness")
    make, made = harness.kept(lambda: torch.zeros(1)), []

    def use():
        made.append(weakref.ref(make()))
        return {"us": 1}

    def count_alive():
        return {"us": sum(tensor() is not None for tensor in made)}

    cases = [
        harness.Case("a/use", use, "first"),
        harness.Case("b/alive", count_alive, "first"),
        harness.Case("b/broken", lambda: {}["us"], "first"),
        harness.Case("c/alive", count_alive, "second"),
    ]
    monkeypatch.setattr(runner, "all_cases", lambda: cases)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "H100")
    for name in "share_stream", "release_memory":
        monkeypatch.setattr(harness, name, lambda: None)
    assert runner.run([], tmp_path / "rows.json") == 1
    rows = json.loads((tmp_path / "rows.json").read_text())
    assert {row["name"]: row["us"] for row in rows} == {"a/use": 1, "b/alive": 1, "c/alive": 0}
    assert {row["run"] for row in rows} == {runner.RUN} and "b/broken failed" in capsys.readouterr().out


@pytest.mark.parametrize(("last_us", "step"), [(100, 1), (105, 1), (110, 1), (143, 1.3), (80, 0.8)])
def test_the_sweep_reports_only_the_part_of_a_step_that_the_floor_does_not_explain(gpu_module, last_us, step):
    times = {1: 10, 2: 15, 16: 60, 100: 100, 101: last_us}
    row = gpu_module("layer_sweep").summarise(times, {1: 1, 2: 2, 16: 20, 100: 50, 101: 55})
    assert row["one_more_token"] == step and (step == 1 or row["step_from_tokens"] == 100)
    assert (row["most_times_the_floor"], row["most_at_tokens"]) == (3, 16)


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("weight_format", ["fp8", "nvfp4"])
def test_the_sweep_skips_no_change_of_plan(gpu_module, monkeypatch, weight_format):
    sweep, plan = gpu_module("layer_sweep"), gpu_module("fused_moe").plan
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda: SimpleNamespace(multi_processor_count=132))
    for config in sweep.SHAPES.values():
        counts = sorted(sweep.steps(config, weight_format))
        for count, following in itertools.pairwise(counts):
            start, end = (plan(config, tokens, False, weight_format) for tokens in (count + 1, following))
            assert (start["loop"], start["tile_rows"]) == (end["loop"], end["tile_rows"])
