import numpy as np
import paddle
import pytest

from paddle_moe import extension

DEFAULT_DEVICE = paddle.get_device()


@pytest.fixture(autouse=True)
def start_on_the_cpu():
    """Inputs and references are made on the CPU; tests move tensors with `.to(device)`."""
    paddle.set_device("cpu")
    paddle.seed(0)


@pytest.fixture(autouse=True)
def cpu_layers_are_the_oracle(request, monkeypatch):
    """So `backend="auto"` gives them the reference, except in tests of the CPU kernels."""
    if not request.node.get_closest_marker("cpu_kernels"):
        monkeypatch.setattr("paddle_moe.backends.cpu.is_built", lambda: False)


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the tests marked `long`, and more cases of the others")


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def long(request):
    return request.config.getoption("--long")


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("needs --long")
    if item.get_closest_marker("gpu") and DEFAULT_DEVICE == "cpu":
        pytest.skip("no GPU")


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def device(request):
    return "cpu" if request.param == "cpu" else request.getfixturevalue("gpu")


@pytest.fixture
def gpu():
    """The GPU's name. Tests that take it also carry the mark `gpu`."""
    assert extension.capability(paddle.zeros([1]).to(DEFAULT_DEVICE)), "the kernels do not serve the default device"
    return DEFAULT_DEVICE


@pytest.fixture
def kernels():
    """The extension, for checks of registration that need no GPU."""
    if not extension.is_built():
        pytest.skip("the kernels are not built")
    return extension.kernels()
