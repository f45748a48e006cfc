"""What expert parallelism sends: a message is one token, for one rank that holds some of its experts. Eager only."""

import enum
import functools
from typing import NamedTuple

import paddle

from paddle_moe.formats import Encoding
from paddle_moe.formats.fp8 import BLOCK, Fp8, Fp8Ue8m0, num_blocks
from paddle_moe.tensors import token_rows

_CACHE_LINE = 128


class Payload(enum.IntEnum):
    BF16, FP8, FP8_UE8M0 = range(3)

    @classmethod
    def of(cls, inputs: Encoding) -> "Payload":
        """For experts whose products take `inputs`."""
        return {Encoding.FP8: cls.FP8, Encoding.FP8_UE8M0: cls.FP8_UE8M0}.get(inputs, cls.BF16)


class MessageLayout(NamedTuple):
    """Byte offsets in a message, which starts with the token's values. FP8 fills whole blocks; scales are float32."""

    payload: Payload
    scales: int
    ids: int  # int32: the receiver's own numbers for the token's experts, and -1 for other ranks'
    weights: int  # float32
    bytes: int

    def split(self, messages: paddle.Tensor) -> list[paddle.Tensor]:
        """Views of the values, scales (if any), ids and weights in uint8 [messages, bytes].

        `messages` starts where its memory does: `view` to a wider type misplaces a slice.
        """
        fields = [("int32", self.ids, self.weights), ("float32", self.weights, 2 * self.weights - self.ids)]
        if self.payload == Payload.BF16:
            fields = [("bfloat16", 0, self.scales), *fields]
        else:
            fields = [("float8_e4m3fn", 0, self.scales), ("float32", self.scales, self.ids), *fields]
        views = [(messages.view(dtype), start, stop) for dtype, start, stop in fields]
        return [view[:, start // view.element_size() : stop // view.element_size()] for view, start, stop in views]


@functools.cache
def message_layout(payload: Payload, hidden: int, choices: int) -> MessageLayout:
    blocks = 0 if payload == Payload.BF16 else num_blocks(hidden)
    scales = blocks * BLOCK or 2 * hidden
    ids = scales + 4 * blocks
    end = ids + 8 * choices
    return MessageLayout(payload, scales, ids, ids + 4 * choices, end + -end % _CACHE_LINE)


def deal(count: int, num_ranks: int, rank: int) -> range:
    """One rank's contiguous share of `count` items. If they do not divide evenly, the first ranks get one more."""
    each, spare = divmod(count, num_ranks)
    return range(rank * each + min(rank, spare), (rank + 1) * each + min(rank + 1, spare))


def _payload_bytes(x: paddle.Tensor, payload: Payload) -> list[paddle.Tensor]:
    if payload == Payload.BF16:
        return [x.astype("bfloat16").contiguous().view("uint8")]
    parts = (Fp8() if payload == Payload.FP8 else Fp8Ue8m0()).quantize_activations(token_rows(x))
    return [part.view("uint8").flatten(1) for part in parts]


def pack_messages(
    x: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    layout: MessageLayout,
    num_experts: int,
    num_ranks: int,
    capacity: int,
) -> list[paddle.Tensor]:
    """Each rank's messages in turn, their counts, and the place of each token's message for each rank (or -1).

    A rank gets `capacity` messages; with 0, those that it needs but at least one. Spare ones name no expert.
    """
    num_tokens = x.shape[0]
    # One more token, which chooses nothing, fills the spare messages.
    x, ids, weights = (
        paddle.concat([tensor, paddle.full([1, tensor.shape[1]], fill, tensor.dtype)])
        for tensor, fill in ((x, 0), (ids, -1), (weights, 0))
    )
    payload = _payload_bytes(x, layout.payload)
    padding = paddle.zeros([num_tokens + 1, layout.bytes - layout.ids - 8 * ids.shape[1]], "uint8")
    messages, places = [], []
    counts: list[int] = []
    for rank in range(num_ranks):
        experts = deal(num_experts, num_ranks, rank)
        local = (ids >= experts.start) & (ids < experts.stop)
        local_ids = paddle.where(local, ids - experts.start, paddle.full_like(ids, -1)).astype("int32")
        local_weights = paddle.where(local, weights, paddle.zeros_like(weights))
        goes = local.any(axis=1).astype("int64")
        places.append(goes * (goes.cumsum() + sum(counts)) - 1)
        chosen = paddle.nonzero(goes).flatten().tolist()
        counts.append(capacity or max(len(chosen), 1))
        rows = paddle.to_tensor(chosen + [num_tokens] * (counts[-1] - len(chosen)), "int64")
        whole = paddle.concat([*payload, local_ids.view("uint8"), local_weights.view("uint8"), padding], axis=1)
        messages.append(paddle.gather(whole, rows))
    all_places = paddle.stack(places, axis=1).astype("int32")
    return [paddle.concat(messages), paddle.to_tensor(counts, "int32"), all_places[:num_tokens]]


def add_replies(
    replies: paddle.Tensor, places: paddle.Tensor, addend: paddle.Tensor | None, x: paddle.Tensor
) -> paddle.Tensor:
    """The float32 sum of each token's replies in the order of their ranks, and then of its addend, shaped like `x`."""
    total = paddle.zeros([places.shape[0], replies.shape[1]], "float32")
    rows = replies.astype("float32")
    for place in paddle.unstack(places, axis=1) if places.shape[0] else ():
        total += paddle.where(place.unsqueeze(1) >= 0, paddle.gather(rows, place.clip(min=0)), paddle.zeros_like(total))
    return (total if addend is None else total + addend.astype("float32")).astype(x.dtype).reshape(x.shape)
