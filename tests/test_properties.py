"""Every op and layer on drawn shapes, strides, counts and ids, with guard bytes round all that it allocates."""

import zlib

import hypothesis
import pytest
from hypothesis import strategies

from paddle_moe import ops
from tests.equipment import probes
from tests.equipment.catalogue import ENTRIES, ORACLE, Dice, everywhere, names
from tests.equipment.catalogue.rubbish import LAYOUTS, laid_out, spoil_some
from tests.equipment.op_checks import assert_same_bits

pytestmark = pytest.mark.cpu_kernels
LONG_CASES = 2000


def for_drawn_dice(name, count, check):
    @hypothesis.seed(zlib.crc32(name.encode()))
    @hypothesis.settings(
        max_examples=count,
        deadline=None,
        database=None,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(strategies.data(), strategies.integers(0, 2**32))
    def run(data, values):
        dice = Dice(values=values, choose=lambda options: data.draw(strategies.sampled_from(options)))
        try:
            check(dice)
        except Exception:
            hypothesis.note(f"To repeat: Dice(values={values}, **{dice.picked})")
            raise

    run()


def test_the_catalogue_has_every_op():
    listed = {name.split("-")[0] for name in ENTRIES}
    aliases = {"fused_swiglu_fp8_quant"}
    # `to_static` leaves globals such as $resume_1@fp8_gemm_nt in the modules that it traces.
    products = {name for name in vars(ops.deep_gemm) if "fp8_gemm_nt" in name and name.isidentifier()}
    assert {*ops.__all__, *products} - aliases <= listed


@everywhere()
def test_any_shape_and_layout_gives_the_reference_s_result(device, name, long):
    def check(dice):
        call = ENTRIES[name].make(dice)
        layouts = {key: dice.pick(f"layout of {key}", *LAYOUTS) for key in call.tensors if key not in call.written}
        with probes.fenced(device):
            tensors = {key: laid_out(value, layouts.get(key, "plain"), device) for key, value in call.tensors.items()}
            actual = call.download(call.launch(device, tensors))
        call.assert_close(actual, call.run(ORACLE))
        for key in layouts:
            assert_same_bits(tensors[key], call.tensors[key])

    # Hypothesis starts with the simplest case.
    for_drawn_dice(name, -(-LONG_CASES // len(names("gpu"))) + 1 if long else 3, check)


@everywhere(lambda entry: "from_weights" not in entry.name)
def test_rubbish_values_stay_inside_the_tensors(device, name, long):
    for seed in range(8 if long else 1):
        dice = Dice(seed)
        call = ENTRIES[name].make(dice)
        expected = call.run(device)
        with probes.fenced(device):
            for _ in range(3 if long else 2):
                outputs = call.launch(device, call.upload(device, **spoil_some(call.tensors, dice.values)))
                assert [tuple(output.shape) for output in outputs] == [output.shape for output in expected]
        for pair in zip(call.run(device), expected, strict=True):
            assert_same_bits(*pair)


@pytest.mark.gpu
@pytest.mark.parametrize("offset", [-1, 1000])
def test_the_guard_bytes_catch_a_planted_overrun(gpu, offset):
    call = ENTRIES["per_token_quant"].make(Dice(tokens=5, hidden=200))
    with pytest.raises(AssertionError, match=r"^1 guard bytes"), probes.fenced(gpu):
        codes, _ = call.launch(gpu, call.upload(gpu))
        probes.plant_store(gpu, codes.data_ptr() + 999)
        probes.plant_store(gpu, codes.data_ptr() + offset)
