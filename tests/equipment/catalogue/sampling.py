"""The samplers and the filters."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.calls import BF16, FEW, SOME, Call, entry, op
from tests.equipment.tolerances import FLOAT32


def _logits(dice):
    vocab = dice.pick("vocab", range(1, 300), range(300, 5000), range(33000, 34000))
    batch = dice.pick("tokens", FEW, *[SOME, range(140, 150)] * (vocab < 5000))
    return dice.normal(batch, vocab, size=dice.pick("spread", 3.0, 0.1, 0.0))


def _probs(dice):
    weights = np.exp(_logits(dice))
    return weights / weights.sum(axis=1, keepdims=True)


def _top_k(dice, rows):
    return dice.values.choice([0, 1, 7, 50, rows.shape[1] // 2], len(rows))


def _limits(dice, rows):
    return {
        # Not round numbers, on which a flat row's running sum would land.
        "top_p": dice.values.uniform(0, 1.1, len(rows)).astype(np.float32),
        "top_k": _top_k(dice, rows) if dice.flag("with_top_k") else None,
        "seeds": dice.values.integers(1 << 62, size=len(rows)),
        "offsets": dice.values.integers(1000, size=len(rows)),
    }


def _by_row(bind, tensors, **options):
    call = Call(bind, tensors, **options)
    call.by_row = tuple(call.tensors)
    return call


@entry("rejection_top_p_sampling", "top_k_top_p_sampling")
def _sample(dice, name):
    probs = _probs(dice)
    tensors = {"probs" if name.startswith("rejection") else "x": probs} | _limits(dice, probs)
    return _by_row(op(getattr(ops, name)), tensors, near_ties=True)


@entry("sample_from_logits")
def _sample_logits(dice):
    logits = _logits(dice).astype(dice.pick("dtype", BF16, np.float16, np.float32))
    min_p = dice.positive(len(logits), size=0.05) if dice.flag("with_min_p") else None
    tensors = {"logits": logits, "temperature": dice.positive(len(logits)), "min_p": min_p} | _limits(dice, logits)
    return _by_row(op(ops.sample_from_logits), tensors, near_ties=True)


@entry("top_k_renorm_probs")
def _renormalize(dice):
    probs = _probs(dice)
    return _by_row(op(ops.top_k_renorm_probs), {"probs": probs, "top_k": _top_k(dice, probs)}, tolerances={0: FLOAT32})


@entry("min_p_sampling")
def _filter(dice):
    probs = _probs(dice)
    return _by_row(op(ops.min_p_sampling), {"probs": probs, "min_p": dice.positive(len(probs), size=0.5)})
