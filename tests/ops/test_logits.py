"""Log-probabilities against SciPy, and penalties against `transformers` and their definition."""

import numpy as np
import paddle
import pytest
import torch
import transformers
from scipy.special import log_softmax

from paddle_moe import ops
from tests.equipment.op_checks import (
    assert_inference_matches_eager,
    assert_same_bits,
    assert_static_matches_eager,
    to_numpy,
    to_paddle,
)


def logits_of(rows, vocab):
    return 4 * np.random.default_rng(0).standard_normal((rows, vocab), np.float32)


@pytest.mark.parametrize("vocab", [1, 1023, 151936])
def test_logprobs(device, vocab):
    logits = logits_of(5, vocab) + np.float32([[0], [1000], [-1000], [0], [0]])
    logits[0, 1::2] = -np.inf
    ids = np.array([[0], [vocab - 1], [logits[2].argmax()], [-1], [vocab]])
    expected = [*log_softmax(logits.astype(np.float64), axis=1)[range(3), ids[:3, 0]], np.nan, np.nan]
    actual = ops.token_logprobs(to_paddle(logits, device), to_paddle(ids, device))
    np.testing.assert_allclose(to_numpy(actual), expected, 1e-6, 1e-6)


def test_the_repetition_penalty_is_that_of_transformers(device):
    logits, seen, counts = logits_of(2, 3000), np.array([[5, 9, 5, 2999], [0, 1, 2, 3]]), np.zeros((2, 3000), np.int32)
    counts[[[0], [1]], seen] = [2, -1, 2, 1]
    expected = transformers.RepetitionPenaltyLogitsProcessor(1.25)(torch.tensor(seen), torch.tensor(logits))
    assert_same_bits(ops.apply_penalties(to_paddle(logits, device), to_paddle(counts, device), 1.25), expected.numpy())


def test_a_worked_example(device):
    logits, counts = np.float32([[4, 4, -4, 4]] * 3), np.int32([[0, 0, 0, 0], [0, -1, 1, 3]])
    tensors = (to_paddle(array, device) for array in (logits, counts))
    actual = ops.apply_penalties(*tensors, 2, 0.5, 0.25, to_paddle(np.int32([1, 0, -1]), device))
    assert_same_bits(actual, np.float32([[4, 2, -8.75, 0.75], *logits[1:]]))


def both_ops(logits, counts, slots):
    penalized = ops.apply_penalties(logits, counts, 1.5, 0.5, 0.25, slots)
    return [penalized, ops.token_logprobs(penalized, slots)]


def inputs():
    return [to_paddle(logits_of(3, 9)), paddle.ones([2, 9], "int32"), paddle.to_tensor([1, 0, 4], "int32")]


def test_to_static():
    assert_static_matches_eager(both_ops, inputs(), [0, None, 0])


def test_static_graphs_infer_the_kernels_outputs(kernels, monkeypatch):
    assert_inference_matches_eager(both_ops, inputs(), [0, None, 0], monkeypatch)
