"""What expert parallelism sends: a message is one token, for one rank that holds some of its experts."""

import enum
import functools
from typing import NamedTuple

import paddle

from paddle_moe.reference.fp8 import BLOCK, num_blocks

_CACHE_LINE = 128


class Payload(enum.IntEnum):
    BF16, FP8, FP8_UE8M0 = range(3)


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
