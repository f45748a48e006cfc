"""The host side of every GPU backend, which a dry run reaches without a GPU."""

import collections
import importlib.metadata
import json
import math
import re
import subprocess

import pytest

from paddle_moe import extension
from tests.equipment import dry_run
from tests.equipment.catalogue import names
from tests.equipment.catalogue.survey import survey_calls

pytestmark = pytest.mark.skipif(not extension.is_built(), reason="the kernels are not built")
every_gpu = pytest.mark.parametrize("gpu", dry_run.GPUS)
MOST_BLOCKS, MOST_THREADS, LARGEST_CLUSTER = (2**31 - 1, 65535, 65535), 1024, 16


def results_of(jobs):
    results = dry_run.run(jobs)
    for job, result in zip(jobs, results, strict=True):
        assert "error" not in result, f"{job}\n{result['error']}"
    return list(zip(jobs, results, strict=True))


@pytest.fixture(scope="module")
def launches():
    """By GPU, pairs of a job and one of its launches."""
    found = collections.defaultdict(list)
    for job, result in results_of(dry_run.jobs_for(survey_calls(seeds=2), dry_run.GPUS)):
        found[job.gpu] += [(job, event) for event in result["first"] if "kernel" in event]
    return found


@pytest.fixture(scope="module")
def static_shared_bytes():
    """By kernel, the most that it declares for any of the built targets."""
    if not (packages := list(importlib.metadata.distributions(name="nvidia-cuda-cuobjdump"))):
        pytest.skip("reading the library needs nvidia-cuda-cuobjdump")
    tool = next(file for file in packages[0].files if file.name == "cuobjdump").locate()
    listing, sizes = subprocess.check_output([tool, "-res-usage", extension.LIBRARY], text=True), {}
    for target, part in re.findall(r"arch = sm_(\d+)(.*?)(?=arch = |\Z)", listing, re.DOTALL):
        reserved = 1024 if int(target) >= 90 else 0  # These count the system's share, and a block's limit does not.
        for kernel, size in re.findall(r"Function (\w+):\s.*SHARED:(\d+)", part):
            sizes[kernel] = max(sizes.get(kernel, 0), int(size) - reserved)
    return sizes


def overflows(launches, static_shared_bytes, gpu):
    limit = dry_run.GPUS[gpu].max_shared_bytes
    return [(job, each) for job, each in launches if each["shared_bytes"] + static_shared_bytes[each["kernel"]] > limit]


@every_gpu
def test_every_launch_fits_the_shared_memory(launches, static_shared_bytes, gpu):
    assert launches[gpu] and overflows(launches[gpu], static_shared_bytes, gpu)[:1] == []


def test_hopper_s_kernels_would_not_fit_another_gpu(launches, static_shared_bytes):
    assert overflows(launches["sm90"], static_shared_bytes, "sm80")


@every_gpu
def test_every_launch_has_a_shape_that_the_gpu_takes(launches, gpu):
    has_clusters = dry_run.GPUS[gpu].capability >= 90
    for job, launch in launches[gpu]:
        assert all(0 < size <= most for size, most in zip(launch["grid"], MOST_BLOCKS, strict=True)), (job, launch)
        assert 0 < math.prod(launch["block"]) <= MOST_THREADS, (job, launch)
        assert launch["cluster"] <= (LARGEST_CLUSTER if has_clusters else 1), (job, launch)
        assert launch["grid"][0] % launch["cluster"] == 0 and launch["dependent"] == has_clusters, (job, launch)


def test_static_graphs_launch_what_eager_calls_do():
    # These refuse a whole graph. The type is fixed since Paddle's CPU kernels lack float16.
    eager_only = "parallel|deepep|^fp8_(masked_)?experts"
    traceable = names("gpu", lambda entry: entry.only_kernels and not re.search(eager_only, entry.name))
    jobs = dry_run.jobs_for([(name, 0, {"dtype": "bfloat16"}) for name in traceable], ["sm89", "sm90", "sm100"])
    for job, result in results_of([job._replace(static=True) for job in jobs]):
        # A graph may reorder ops that do not depend on each other.
        eager, static = (sorted(map(json.dumps, result[mode])) for mode in ("eager", "static"))
        assert eager and static == eager, job
