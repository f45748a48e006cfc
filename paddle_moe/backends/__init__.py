"""The backends, and the function that chooses among them.

A backend has `route`, `experts` and `forward`. They take tokens [..., hidden], arguments that are already checked, and
the experts as its `pack` leaves them, under its `buffer_names`. `unpack` gives the plain layout back.
"""

from typing import Any

import paddle

from paddle_moe import extension
from paddle_moe.backends import cpu, reference
from paddle_moe.backends.kernels import KernelBackend
from paddle_moe.checks import check_choice

BACKENDS: dict[str, Any] = {
    "reference": reference,
    "cpu": cpu,
    "sm90": KernelBackend(portable=False),
    "portable": KernelBackend(portable=True),
}


def choose_backend(requested: str, capability: int) -> str:
    """The backend for a device of compute capability `capability`, which is 0 for all but NVIDIA's GPUs."""
    check_choice("backend", requested, ("auto", *BACKENDS))
    if requested == "reference" or (requested == "auto" and capability == 0):
        return "reference"
    chosen = requested if requested != "auto" else "sm90" if capability == 90 else "portable"
    if capability < 80 or (chosen == "sm90" and capability != 90):
        needed = "a Hopper GPU (sm90)" if chosen == "sm90" else "a GPU from sm80 on"
        device = f"this GPU is sm{capability}" if capability else "the weights are not on an NVIDIA GPU"
        raise ValueError(f'The {chosen} backend needs {needed}, but {device}. backend="reference" runs anywhere.')
    return chosen


def backend_for(requested: str, tensor: paddle.Tensor) -> str:
    """The backend of a layer whose weights are where `tensor` is."""
    if requested in ("auto", "cpu") and tensor.place.is_cpu_place() and cpu.is_built():
        return "cpu"
    if requested != "cpu":
        return choose_backend(requested, extension.capability(tensor))
    if tensor.place.is_cpu_place():
        raise RuntimeError(cpu.NOT_BUILT)
    raise ValueError(f"The cpu backend needs weights on the CPU, not on {tensor.place}.")
