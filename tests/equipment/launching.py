"""Starts real processes under `paddle.distributed.launch`."""

import os
import subprocess
import sys

import pytest

from tests.conftest import DEFAULT_DEVICE
from tests.equipment import ROOT


def launch_on_gloo(script, count, folder):
    """The script gets `folder`, and leaves a file named failure* there if it fails."""
    if DEFAULT_DEVICE != "cpu":
        pytest.skip("the launcher chooses gloo only where there is no GPU")
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"}
    environment.pop("CUDA_VISIBLE_DEVICES", None)
    launcher = [sys.executable, "-m", "paddle.distributed.launch", "--host", "127.0.0.1"]
    command = [
        *launcher,
        "--nproc_per_node",
        str(count),
        "--log_dir",
        folder / "logs",
        script,
        folder,
    ]
    with subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as run:
        try:
            output = run.communicate(timeout=300)[0]
        finally:
            run.terminate()  # It passes this on to its workers.
    assert run.returncode == 0, "".join(path.read_text() for path in folder.glob("failure*")) or output
