"""The embedding, RMSNorm and SwiGLU, against NumPy in float64."""

import numpy as np
import paddle
import pytest

from paddle_moe import ops
from tests.equipment.op_checks import (
    NUMPY_TYPES,
    assert_inference_matches_eager,
    assert_same_bits,
    assert_static_matches_eager,
    to_numpy,
    to_paddle,
)

every_dtype = pytest.mark.parametrize("dtype", [NUMPY_TYPES["bfloat16"], np.float16, np.float32])


def normal(*shape, dtype=np.float32, seed=0):
    return (3 * np.random.default_rng(seed).standard_normal(shape)).astype(dtype)


def assert_rounded_once(actual, exact, dtype):
    """Half a step of `dtype`, and a little for the float32 arithmetic."""
    half_step = {np.float32: 0, np.float16: 2**-11}.get(dtype, 2**-8)
    assert to_numpy(actual).dtype == dtype
    np.testing.assert_allclose(to_numpy(actual).astype(np.float64), exact, half_step + 2e-6, 1e-7)


@every_dtype
def test_embedding(device, dtype):
    weight, ids = normal(7, 1040, dtype=dtype), np.array([[6, 0, -1], [7, 2**32 + 1, 3]])
    expected = np.zeros((2, 3, 1040), dtype)
    expected[[0, 0, 1], [0, 1, 2]] = weight[[6, 0, 3]].astype(np.float32) * np.float32(12.3)
    assert_same_bits(ops.embedding(to_paddle(ids, device), to_paddle(weight, device), 12.3), expected)


@every_dtype
@pytest.mark.parametrize("shape", [(48,), (2, 3, 2064)])
def test_rms_norm(device, dtype, shape):
    def exact(values):
        values = values.astype(np.float64)
        return values / np.sqrt((values**2).mean(-1, keepdims=True) + 0.5) * weight

    x, residual, weight = normal(*shape, dtype=dtype), normal(*shape, dtype=dtype, seed=1), normal(shape[-1], seed=2)
    given = to_paddle(x, device), to_paddle(weight, device), 0.5
    assert_rounded_once(ops.rms_norm(*given), exact(x), dtype)
    y, total = ops.rms_norm(*given, to_paddle(residual, device))
    assert_same_bits(total, x + residual)
    assert_rounded_once(y, exact(x + residual), dtype)


@every_dtype
@pytest.mark.parametrize("limit", [None, 1.5])
def test_swiglu(device, dtype, limit):
    x = normal(2, 3, 96, dtype=dtype)
    gate, up = np.split(x.astype(np.float64), 2, axis=-1)
    gate, up = (gate, up) if limit is None else (gate.clip(None, limit), up.clip(-limit, limit))
    assert_rounded_once(ops.swiglu(to_paddle(x, device), limit), up * gate / (1 + np.exp(-gate)), dtype)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda x: ops.rms_norm(x, x[0], 0), "eps"),
        (lambda x: ops.rms_norm(x[:, :24], x[0, :24], 1e-6), "the last axis of x must be a multiple of 16"),
        (lambda x: ops.swiglu(x[:, :16]), "the last axis of x must be a multiple of 32"),
        (lambda x: ops.swiglu(x, -1), "limit"),
        (lambda x: ops.embedding(paddle.arange(2), x, float("inf")), "scale"),
    ],
)
def test_a_wrong_option_is_named(call, named):
    with pytest.raises(ValueError, match=named):
        call(paddle.ones([2, 32]))


def three_ops(ids, table, weight):
    x = ops.embedding(ids, table, 2.0)
    return [x, *ops.rms_norm(x, weight, 1e-6, x), ops.swiglu(x)]


def inputs():
    return [paddle.arange(5), to_paddle(normal(4, 32, dtype=NUMPY_TYPES["bfloat16"])), to_paddle(normal(32))]


def test_to_static():
    assert_static_matches_eager(three_ops, inputs(), [0, None, None])


def test_static_graphs_infer_the_kernels_outputs(kernels, monkeypatch):
    assert_inference_matches_eager(three_ops, inputs(), [0, None, None], monkeypatch)
