"""Every public op and layer, as a function from dice to a valid call. Generic tests run over this table."""

import pytest

from tests.equipment.catalogue import (  # noqa: F401
    attention,
    decoder,
    deep_gemm,
    experts,
    int8,
    layers,
    logits,
    nvfp4,
    permute,
    quant,
    routing,
    sampling,
)
from tests.equipment.catalogue.backends import ORACLE
from tests.equipment.catalogue.calls import ENTRIES, Call, Dice

__all__ = ["ENTRIES", "ORACLE", "Call", "Dice"]


def names(device, keep=lambda entry: True):
    return [name for name, entry in ENTRIES.items() if device in entry.devices and keep(entry)]


def everywhere(keep=lambda entry: True):
    """Runs a test for each entry's `name` on each `device`."""
    cases = [("cpu", name) for name in names("cpu", keep)]
    cases += [pytest.param("gpu", name, marks=pytest.mark.gpu) for name in names("gpu", keep)]
    return pytest.mark.parametrize(("device", "name"), cases, indirect=["device"])


def on_the_cpu(keep=lambda entry: True):
    return pytest.mark.parametrize("name", names("cpu", keep))


def on_the_gpu(keep=lambda entry: True):
    return pytest.mark.parametrize("name", [pytest.param(name, marks=pytest.mark.gpu) for name in names("gpu", keep)])
