"""What a sampling step does with logits besides drawing from them."""

import math

import paddle

from paddle_moe.tensors import indices_along


def token_logprobs(logits: paddle.Tensor, ids: paddle.Tensor) -> paddle.Tensor:
    if logits.shape[0] == 0:
        return paddle.empty([0], "float32")
    shifted, ids = logits.astype("float32"), ids.reshape([-1, 1]).astype("int64")
    shifted = shifted - shifted.max(axis=1, keepdim=True)
    inside = paddle.minimum(ids.clip(min=0), paddle.shape(logits)[1].astype("int64") - 1)
    # On a CPU, the last bit of a float32 `exp` depends on an entry's place in the batch.
    total = paddle.exp(shifted.astype("float64")).sum(axis=1, keepdim=True)
    logprobs = shifted.take_along_axis(inside, axis=1, broadcast=False) - paddle.log(total).astype("float32")
    return paddle.where(inside == ids, logprobs, paddle.full_like(logprobs, math.nan)).flatten()


def apply_penalties(
    logits: paddle.Tensor,
    counts: paddle.Tensor,
    repetition: paddle.Tensor,
    presence: paddle.Tensor,
    frequency: paddle.Tensor,
    slots: paddle.Tensor | None,
) -> paddle.Tensor:
    if logits.shape[0] == 0:
        return paddle.empty_like(logits, "float32")
    slots = indices_along(logits, 0) if slots is None else slots.flatten().astype("int64")
    inside = paddle.minimum(slots.clip(min=0), paddle.shape(counts)[0].astype("int64") - 1)
    counts = (paddle.gather(counts, inside) * (inside == slots).astype("int32").unsqueeze(1)).astype("float32")
    repetition, presence, frequency = (each.reshape([-1, 1]) for each in (repetition, presence, frequency))
    logits = logits.astype("float32")
    logits = paddle.where(counts != 0, paddle.where(logits > 0, logits / repetition, logits * repetition), logits)
    return paddle.where(counts > 0, logits - (frequency * counts + presence), logits)


def advance_step(
    drawn: paddle.Tensor,
    slots: paddle.Tensor,
    last_ids: paddle.Tensor,
    lengths: paddle.Tensor,
    offsets: paddle.Tensor,
    counts: paddle.Tensor | None,
) -> list[paddle.Tensor]:
    """Record each row's token in its slot, and move the row one token on, in place. A slot of -1 marks padding.

    It is eager only, and works on the host.
    """
    slot_of = slots.numpy()
    is_live = (slot_of >= 0) & (slot_of < len(last_ids))
    live_slots, ids, recorded = slot_of[is_live], drawn.numpy()[is_live, 0], last_ids.numpy()
    recorded[live_slots] = ids
    for target, values in (last_ids, recorded), *((each, each.numpy() + is_live) for each in (lengths, offsets)):
        target.copy_(paddle.to_tensor(values), True)
    if counts is not None:
        for slot, token in zip(live_slots.tolist(), ids.tolist(), strict=True):
            if 0 <= token < counts.shape[1]:
                counts[slot, token] = max(counts[slot, token].cpu().item(), 0) + 1
    return []
