"""Log-probabilities and penalties."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.calls import BF16, FEW, SOME, Call, entry, op
from tests.equipment.tolerances import FLOAT32


def _logits(dice):
    vocab = dice.pick("vocab", range(20, 300), range(300, 5000), range(33000, 34000))
    batch = dice.pick("tokens", FEW, *[SOME] * (vocab < 5000))
    return dice.normal(batch, vocab, dtype=dice.pick("dtype", BF16, np.float16, np.float32))


@entry("token_logprobs")
def _logprobs(dice):
    logits = _logits(dice)
    ids = dice.values.integers(logits.shape[1], size=len(logits)).astype(dice.index_type())

    def bind(device):
        return lambda **tensors: ops.token_logprobs(**tensors).unsqueeze(1)  # Tolerances are on rows.

    return Call(bind, {"logits": logits, "ids": ids}, {0: FLOAT32}, by_row=("logits", "ids"))


@entry("apply_penalties")
def _penalties(dice):
    (batch, vocab), by_slot = (logits := _logits(dice)).shape, dice.flag("gathered")
    counts = dice.values.integers(-1, 4, (3 if by_slot else batch, vocab), np.int32)
    penalties = {"repetition": dice.positive(batch), "presence": dice.normal(batch), "frequency": dice.normal(batch)}
    slots = dice.values.integers(-1, 4, batch, np.int32) if by_slot else None
    tensors = {"logits": logits, "counts": counts, **penalties, "slots": slots}
    return Call(op(ops.apply_penalties), tensors, by_row=("logits", *penalties, "slots" if by_slot else "counts"))
