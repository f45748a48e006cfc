"""Log-probabilities and penalties. A value for each row is a tensor [batch] or [batch, 1], or one number for all."""

import paddle

from paddle_moe import dispatch
from paddle_moe.checks import FLOAT_TYPES, INDEX_TYPES, check_tensor
from paddle_moe.ops.sampling import _check_per_row, _check_rows, _limit
from paddle_moe.reference import logits as reference


@dispatch.traced
def token_logprobs(logits: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor:
    """The float32 log-softmax [batch] of `logits` [batch, vocab] at each row's id. An id outside the row gives NaN."""
    _check_rows("logits", logits, FLOAT_TYPES)
    check_tensor("ids", ids, INDEX_TYPES)
    _check_per_row("ids", ids, ids.dtype, logits)
    return dispatch.run("token_logprobs", reference.token_logprobs, logits, ids)


@dispatch.traced
def apply_penalties(
    logits: paddle.Tensor,
    counts: paddle.Tensor,
    repetition: paddle.Tensor | float = 1.0,
    presence: paddle.Tensor | float = 0.0,
    frequency: paddle.Tensor | float = 0.0,
    slots: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """Float32 `logits` [batch, vocab] in which tokens that a row has seen are less likely.

    `counts` is int32 [batch, vocab]: how often a row has generated each token, or -1 if only its prompt has it. A seen
    token's logit is divided by `repetition` if positive, and multiplied otherwise. A generated token then loses
    `presence + frequency * count`. With int32 `slots`, row i has row `slots[i]` of `counts`, or zeros if there is none.
    """
    _check_rows("logits", logits, FLOAT_TYPES)
    batch, vocab = logits.shape
    num_slots, _ = check_tensor("counts", counts, [paddle.int32], [batch if slots is None else "slots", vocab], logits)
    if slots is not None:
        _check_per_row("slots", slots, paddle.int32, logits)
        if num_slots == 0:
            raise ValueError("counts must have at least one row when slots is given")
    penalties = [
        _limit("repetition", repetition, logits),
        _limit("presence", presence, logits),
        _limit("frequency", frequency, logits),
    ]
    return dispatch.run("apply_penalties", reference.apply_penalties, logits, counts, *penalties, slots)
