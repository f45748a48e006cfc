"""Which code runs a call of the catalogue."""

import contextlib
import threading

import paddle
import pytest

from paddle_moe import backends, extension
from paddle_moe.backends import self_check
from paddle_moe.backends.cuda import SM100_FORMATS
from tests.equipment.sm100_stand_in import standing_in

ORACLE = paddle.CPUPlace()  # As a device, it is the CPU with the reference for a backend.
GPU_BACKENDS = ("auto", "portable")
FP8_BACKENDS = (*GPU_BACKENDS, "sm100")
_patching = threading.RLock()


@contextlib.contextmanager
def chosen(backend, device):
    """Has "auto" choose `backend`, since not every op takes one. Any GPU can stand in for sm100."""
    backend = "reference" if device is ORACLE else backend
    if backend == "auto":
        yield
        return
    with _patching, pytest.MonkeyPatch.context() as patch, contextlib.ExitStack() as stack:
        if backend != "sm100":
            choose = backends.choose_backend
            patch.setattr(backends, "_settled", {})
            patch.setattr(backends, "choose_backend", lambda _, on, *rest: choose(_wanted(backend, on), on, *rest))
        elif extension.capability(paddle.empty([1], "uint8", device=device)) != 100:
            stack.enter_context(standing_in())
            self_check._faults.update(dict.fromkeys(SM100_FORMATS))
        yield


def _wanted(backend, device):
    return "auto" if backend == "portable" and not device.capability else backend
