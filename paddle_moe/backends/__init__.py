"""One module for each backend, and the function that chooses among them.

A backend has `route`, `experts` and `forward`. They take tokens [..., hidden] and arguments that are already checked.
"""

from types import ModuleType

from paddle_moe.backends import reference, sm90
from paddle_moe.checks import check_choice

BACKENDS: dict[str, ModuleType] = {"reference": reference, "sm90": sm90}


def choose_backend(requested: str, capability: int) -> str:
    """The backend for a device of compute capability `capability`, which is 0 for all but NVIDIA's GPUs."""
    check_choice("backend", requested, ("auto", *BACKENDS))
    if requested == "reference" or (requested == "auto" and capability == 0):
        return "reference"
    if capability != 90:
        device = f"this GPU is sm{capability}" if capability else "the weights are not on an NVIDIA GPU"
        raise ValueError(
            f'The layers\' kernels need a Hopper GPU (sm90), but {device}. backend="reference" runs anywhere.'
        )
    return "sm90"
