"""The choice of a backend, and the check that guards sm100's."""

import warnings

import paddle
import pytest

from paddle_moe import FP8Linear, backends, cli, extension, timing
from paddle_moe.backends import Device, backend_for, choose_backend, self_check
from paddle_moe.backends.cuda import SM100_FORMATS
from paddle_moe.formats import FORMATS
from tests.equipment.moe_cases import array, assert_forward_matches, make_layer, shared_layer, tokens
from tests.equipment.sm100_stand_in import FAULTS, GEMMS, standing_in
from tests.layers.test_fused_moe_formats import SMALL
from tests.ops import test_deep_gemm

BUILT = ["80", "86", "89", "90a", "100a", "103a", "120a", "cpu"]
CPU, OTHER = Device(is_cpu=True), Device()


@pytest.mark.parametrize("name", [*FORMATS, None])
@pytest.mark.parametrize(
    ("device", "backend", "words"),
    [
        *((Device(capability), "portable", f"sm{capability}") for capability in (80, 86, 89, 103, 120)),
        (Device(90), "sm90", "Hopper"),
        (OTHER, "reference", "another maker"),
    ],
)
def test_each_device_gets_its_backend(device, backend, words, name):
    choice = choose_backend("auto", device, name, BUILT, pytest.fail)
    assert choice.backend == backend and words in choice.reason


def test_the_cpu_has_kernels_for_the_layers_if_they_are_built():
    assert {choose_backend("auto", CPU, name, BUILT).backend for name in FORMATS} == {"cpu"}
    assert choose_backend("auto", CPU, None, BUILT).backend == "reference"
    backend, reason = choose_backend("auto", CPU, "fp8", ["90a"])
    assert backend == "reference" and "not built" in reason


def test_sm100_runs_three_formats():
    chosen = {name: choose_backend("auto", Device(100), name, BUILT).backend for name in [*FORMATS, None]}
    assert chosen == dict.fromkeys(chosen, "portable") | dict.fromkeys(["fp8", "fp8_ue8m0", "nvfp4_w4a4"], "sm100")
    faulty = choose_backend("auto", Device(100), "fp8", BUILT, lambda name: f"melt in {name}")
    assert faulty == ("portable", "the sm100 kernels melt in fp8")


@pytest.mark.parametrize(
    ("requested", "capability"),
    [("reference", 75), ("reference", 90), ("portable", 90), ("portable", 100), ("sm100", 100)],
)
def test_a_backend_can_be_asked_for(requested, capability):
    assert choose_backend(requested, Device(capability), "fp8", BUILT).backend == requested


@pytest.mark.parametrize(
    ("arguments", "error", "words"),
    [
        (("auto", Device(75), "fp8", BUILT), RuntimeError, "need sm80 .* is sm75"),
        (("auto", Device(100), "fp8", ["90a"]), RuntimeError, "built for sm90a, .* sm100.*paddle.moe build"),
        (("portable", Device(86), "fp8", []), RuntimeError, "paddle.moe build"),
        (("sm90", Device(89), "fp8", BUILT), ValueError, "needs a Hopper GPU .* not sm89"),
        (("sm100", Device(103), "fp8", BUILT), ValueError, "not sm103"),
        (("sm100", Device(100), "int8", BUILT), ValueError, "runs fp8, .* not int8"),
        (("portable", CPU, "fp8", BUILT), ValueError, "not the CPU"),
        (("portable", OTHER, "fp8", BUILT), ValueError, "another maker"),
        (("cpu", Device(90), "fp8", BUILT), ValueError, "on the CPU, not sm90"),
        (("cpu", CPU, "fp8", []), RuntimeError, "not built"),
        (("auto", Device(90), "fp6", BUILT), ValueError, "weight_format must be"),
        (("fast", CPU, "fp8", BUILT), ValueError, "backend must be"),
    ],
)
def test_refusals(arguments, error, words):
    with pytest.raises(error, match=words):
        choose_backend(*arguments)


def test_with_sm100_turned_off_the_choice_is_made_once(monkeypatch):
    reads = []
    monkeypatch.setenv(self_check.SWITCH, "1")
    monkeypatch.setattr(backends, "_settled", {})
    monkeypatch.setattr(self_check, "_faults", {})
    monkeypatch.setattr(extension, "capability", lambda _: 100)
    monkeypatch.setattr(extension, "built_targets", lambda: reads.append(1) or BUILT)
    assert [backend_for("auto", paddle.zeros([1]), "fp8") for _ in range(3)] == ["portable"] * 3
    assert len(reads) == 1


@pytest.fixture
def controls(gpu):
    with standing_in() as controls:
        yield controls


@pytest.mark.gpu
def test_the_check_reaches_every_gemm_once_and_before_forward(gpu, controls, monkeypatch):
    x = tokens(SMALL, 20).to(gpu)
    first = paddle.rand([3])
    paddle.seed(0)
    with warnings.catch_warnings():
        warnings.simplefilter("error", RuntimeWarning)
        layers = [make_layer(SMALL, gpu, weight_format=name) for name in SM100_FORMATS]
    assert {layer.backend for layer in layers} == {"sm100"} and controls.launched() == GEMMS
    assert paddle.rand([3]).tolist() == first.tolist()
    monkeypatch.setattr(self_check, "_find_fault", pytest.fail)
    assert all(array(layer(x)).any() for layer in [*layers, make_layer(SMALL, gpu)])


@pytest.mark.gpu
@pytest.mark.parametrize("fault", FAULTS[1:])
@pytest.mark.parametrize("name", SM100_FORMATS)
def test_faulty_kernels_are_replaced_with_a_warning(gpu, controls, name, fault):
    controls.fault = FAULTS.index(fault)
    with pytest.warns(
        RuntimeWarning, match=f"portable backend for {name}, .* {'failed' if 'launch' in fault else 'differ'}"
    ):
        assert make_layer(SMALL, gpu, weight_format=name).backend == "portable"
    shared_layer.cache_clear()
    try:
        assert_forward_matches(SMALL, tokens(SMALL, 300), gpu, name)
    finally:
        shared_layer.cache_clear()


@pytest.mark.gpu
def test_the_operators_and_fp8_linear_are_guarded_too(gpu, controls):
    controls.fault = FAULTS.index("shifts scales")
    with pytest.warns(RuntimeWarning, match="differ"):
        test_deep_gemm.test_dense(gpu, 200, 264, 400, True, True)
    with pytest.warns(RuntimeWarning, match="differ"):
        assert FP8Linear(128, 128).to(gpu).backend == "portable"


@pytest.mark.gpu
def test_a_capture_puts_the_check_off(gpu, controls):
    paddle.set_device(gpu)
    probe = paddle.zeros([1])
    with timing.captured([lambda: backend_for("auto", probe.clone(), "fp8")]) as (_, chosen):
        assert chosen == ["portable"] and not controls.launched()
    assert backend_for("auto", probe, "fp8") == "sm100"


@pytest.mark.gpu
def test_the_switch_keeps_the_kernels_from_running(gpu, controls, monkeypatch):
    monkeypatch.setenv(self_check.SWITCH, "1")
    layer = make_layer(SMALL, gpu)
    assert array(layer(tokens(SMALL, 300).to(gpu))).any()
    assert layer.backend == "portable" and not controls.launched()


@pytest.mark.gpu
def test_info_gives_each_choice_with_its_reason(gpu, controls, capsys):
    paddle.set_device(gpu)
    assert cli.main(["info"]) == 0
    lines = {line.split()[0]: line.split(maxsplit=1)[-1] for line in capsys.readouterr().out.splitlines()}
    assert lines["nvfp4_w4a4"].startswith("sm100") and "agree with the portable" in lines["nvfp4_w4a4"]
    assert lines["int8"].startswith("portable") and "no kernels of its own for int8" in lines["int8"]
