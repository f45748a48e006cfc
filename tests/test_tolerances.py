"""Each tolerance of the catalogue rejects planted faults, and accepts what its number format explains."""

import numpy as np
import pytest

from tests.equipment.catalogue import ENTRIES, ORACLE, Dice, on_the_cpu
from tests.equipment.tolerances import FLOAT32, FP4_STEP, FP8_STEP, HALF, LOG_SUM_EXP, assert_within

# The errors that must show in every row, in every second row, in a call's only row, and in one row of many.
FAULTS = {
    "FLOAT32": (FLOAT32, [1e-4, 1e-4, 1e-4, 1e-4]),
    "HALF": (HALF, [0.01, 0.02, 0.02, 0.04]),
    "FP8_STEP": (FP8_STEP, [0.015, 0.04, 0.07, 0.13]),
    "FP4_STEP": (FP4_STEP, [0.01, 0.02, 0.07, 0.51]),
    "LOG_SUM_EXP": (LOG_SUM_EXP, [2e-4, 2e-3, 0.02, 0.02]),
}


def scaled(rows, which, factor):
    wrong = rows.copy()
    wrong[which] *= factor
    return wrong


@pytest.mark.parametrize("name", FAULTS)
def test_small_faults_are_rejected(name):
    (tolerance, errors), rows = FAULTS[name], Dice().normal(64, 16)
    plans = (rows, np.s_[:]), (rows, np.s_[::2]), (rows[:1], 0), (rows, 7)
    for (expected, which), error in zip(plans, errors, strict=True):
        assert_within(expected, expected, tolerance)
        with pytest.raises(AssertionError, match="exceeds"):
            assert_within(scaled(expected, which, 1 - error), expected, tolerance)


@pytest.mark.parametrize("count", [1, 2, 3, 4, 5, 40])
@pytest.mark.parametrize("name", ["FP8_STEP", "FP4_STEP"])
def test_every_second_row_a_step_off_is_rejected_however_few_rows_are_live(name, count):
    rows = np.pad(Dice().normal(count, 16), [(0, 200), (0, 0)])
    with pytest.raises(AssertionError, match="exceeds"):
        assert_within(scaled(rows, np.s_[::2], 0.88), rows, FAULTS[name][0])


@pytest.mark.parametrize(("tolerance", "step"), [(FP8_STEP, 0.12), (FP4_STEP, 0.49)])
def test_a_rare_step_is_accepted(tolerance, step):
    rows = Dice().normal(8, 16)
    assert_within(scaled(rows, 3, 1 - step), rows, tolerance)


@pytest.mark.parametrize("rubbish", [np.nan, np.inf])
def test_one_value_that_is_not_finite_is_rejected(rubbish):
    rows = Dice().normal(64, 16)
    for pair in (scaled(rows, (5, 5), rubbish), rows), (rows, scaled(rows, (5, 5), rubbish)):
        with pytest.raises(AssertionError):
            assert_within(*pair, FP4_STEP)


@on_the_cpu(lambda entry: entry.example().tolerances)
def test_every_entry_rejects_a_fault_in_every_second_row(name):
    call = ENTRIES[name].make(Dice(2, tokens=8, experts=4, with_live_rows=False))
    expected = call.run(ORACLE)
    for index in call.tolerances:
        rows = expected[index].astype(np.float32).reshape(-1, expected[index].shape[-1])
        live = np.flatnonzero((np.isfinite(rows) & (rows != 0)).any(axis=1))
        wrong = scaled(rows, live[::2], 0.88).reshape(expected[index].shape).astype(expected[index].dtype)
        with pytest.raises(AssertionError, match="exceeds"):
            call.assert_close([*expected[:index], wrong, *expected[index + 1 :]], expected)
