"""Chooses the backend for a device and a weight format. `calls` has the operations that every backend provides."""

from collections.abc import Callable, Collection
from typing import NamedTuple

import paddle

from paddle_moe import extension, places
from paddle_moe.backends import cpu, self_check
from paddle_moe.backends.cuda import SM100_FORMATS
from paddle_moe.checks import check_choice
from paddle_moe.dispatch import Backend
from paddle_moe.formats import FORMATS

_NEEDS = {
    "cpu": "weights on the CPU",
    "sm90": "a Hopper GPU (sm90)",
    "sm100": "a Blackwell GPU (sm100)",
    "portable": "an NVIDIA GPU",
}


class Device(NamedTuple):
    capability: int = 0  # of an NVIDIA GPU
    is_cpu: bool = False

    def __str__(self) -> str:
        return f"sm{self.capability}" if self.capability else "the CPU" if self.is_cpu else "another maker's device"


class Choice(NamedTuple):
    backend: Backend
    reason: str


def choose_backend(
    requested: str,
    device: Device,
    weight_format: str | None,
    built: Collection[str],
    sm100_fault: Callable[[str], str | None] = lambda _: None,
) -> Choice:
    """The backend for `weight_format` (None for attention) on `device`, given what was `built`: nvcc's targets, "cpu".

    `sm100_fault` says what is wrong with a format's sm100 kernels, if anything. It is asked only if they would be used.
    """
    check_choice("backend", requested, ("auto", *(backend.value for backend in Backend)))
    check_choice("weight_format", weight_format, (*FORMATS, None))
    if requested == "reference":
        return Choice(Backend(requested), "it was asked for")
    suits = {"auto": True, "cpu": device.is_cpu, "portable": device.capability > 0}
    if not suits.get(requested, requested == str(device)):
        raise ValueError(f'The {requested} backend needs {_NEEDS[requested]}, not {device}. Use backend="auto".')
    if device.is_cpu and weight_format:
        if "cpu" in built:
            return Choice(Backend.CPU, "the CPU kernels are built")
        if requested == "cpu":
            raise RuntimeError(cpu.NOT_BUILT)
        return Choice(Backend.REFERENCE, cpu.NOT_BUILT)
    if device.is_cpu and "cpu" in built:
        return Choice(Backend.REFERENCE, "Paddle's own ops, but PagedAttention has a CPU kernel for bf16")
    if not device.capability:
        return Choice(Backend.REFERENCE, f"Paddle's own ops run on {device}")
    extension.check_served(device.capability, built)
    if requested == "portable":
        return Choice(Backend(requested), "it was asked for")
    if device.capability == 90:
        return Choice(Backend.SM90, "it uses Hopper's TMA and WGMMA")
    if device.capability != 100:
        return Choice(Backend.PORTABLE, f"{device} has no kernels of its own")
    if weight_format not in SM100_FORMATS:
        if requested == "sm100":
            raise ValueError(f"The sm100 backend runs {', '.join(SM100_FORMATS)}, not {weight_format or 'attention'}.")
        return Choice(Backend.PORTABLE, f"sm100 has no kernels of its own for {weight_format or 'attention'}")
    if fault := sm100_fault(weight_format):
        return Choice(Backend.PORTABLE, f"the sm100 kernels {fault}")
    return Choice(Backend.SM100, "its tcgen05 kernels agree with the portable ones on this GPU")


def choice_for(requested: str, tensor: paddle.Tensor, weight_format: str | None = None) -> Choice:
    """`choose_backend` for the device of `tensor`. On sm100, the first call for a format checks its kernels."""
    # The reference must also work on a GPU without built kernels, so do not ask them for the capability.
    capability = 0 if requested == "reference" else extension.capability(tensor)
    device = Device(capability, not capability and places.place_of(tensor).is_cpu_place())
    built = extension.built_targets() if capability else ["cpu"] if device.is_cpu and cpu.is_built() else []
    return choose_backend(requested, device, weight_format, built, lambda name: self_check.fault(name, tensor))


_settled: dict[tuple[str, int, str | None], Backend] = {}


def backend_for(requested: str, tensor: paddle.Tensor, weight_format: str | None = None) -> Backend:
    """The backend that `choice_for` gives, quickly enough for an operator to ask on every call."""
    key = requested, 0 if requested == "reference" else extension.capability(tensor), weight_format
    if isinstance(requested, str) and key in _settled:
        return _settled[key]
    backend = choice_for(requested, tensor, weight_format).backend
    if key[1] and not self_check.is_pending(key[1], weight_format):
        _settled[key] = backend
    return backend
