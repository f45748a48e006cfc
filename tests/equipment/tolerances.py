"""How far a kernel's rows may lie from the reference's, in relative L2 along the last axis.

A sum in another order moves a last bit. That is nearly always all, but now and then it moves a value across a rounding
boundary, by a whole step of its format, and in a narrow row that value can be all that counts. So one bound cannot
serve: the step would let any fault through. A tolerance bounds large errors by how rare they are.
"""

from typing import NamedTuple

import numpy as np


class Tolerance(NamedTuple):
    half: float  # of the rows
    most: float  # all but one row, and one in 8
    nearly_all: float  # all but one row in 32, and all of up to three
    every: float


FLOAT32 = Tolerance(2e-5, 2e-5, 2e-5, 2e-5)
# A step of bf16 is at most 2^-7, and a result is rounded up to four times.
HALF = Tolerance(2**-7, 2**-6, 2**-6, 2**-5)
# A step of e4m3 is at most 2^-3. Hopper keeps about 14 bits in an FP8 sum, which moves about 1 code in 300.
FP8_STEP = Tolerance(0.01, 2**-5, 2**-4, 2**-3)
# A step of e2m1 is at most 2^-1. Its products are summed in float32, which moves about 1 code in 100000.
FP4_STEP = Tolerance(2**-7, 2**-6, 2**-4, 2**-1)
# It may be near 0, where a float32 error of its terms' size is large beside it.
LOG_SUM_EXP = Tolerance(1e-4, 1e-3, 1e-2, 1e-2)


def least_tolerance(actual, expected):
    """The tightest tolerance that `actual` meets. NaN and infinities must be the expected ones."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    special = ~np.isfinite(expected)
    np.testing.assert_array_equal(actual[special], expected[special])
    actual[special] = expected[special] = 0
    norms = np.linalg.norm(expected, axis=-1).ravel()
    errors = np.linalg.norm(actual - expected, axis=-1).ravel() / norms.clip(1e-30)
    largest_first = np.append(-np.sort(-np.where(np.isnan(errors), np.inf, errors)), [0, 0])
    live = np.count_nonzero(norms)  # Rows of zeros must not excuse the others.
    excused = -(-errors.size // 2), 1 + live // 8, (live + 28) // 32, 0
    return Tolerance(*(float(largest_first[count]) for count in excused))


def assert_within(actual, expected, tolerance):
    needed = least_tolerance(actual, expected)
    assert all(np.less_equal(needed, tolerance)), f"the errors need {needed}, which exceeds {tolerance}"
