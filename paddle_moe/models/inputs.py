"""A step's inputs, laid end to end so that one copy takes them to the device."""

import math
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe.models.scheduler import Row

Arrays = dict[str, np.ndarray]
Tensors = dict[str, paddle.Tensor]

_ALIGNMENT = 4  # in words; the kernels would copy a tensor that is not aligned to 16 bytes
_FLOAT_OPTIONS = ("temperature", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")


class Shape(NamedTuple):
    """A step's sizes, including the padding."""

    rows: int
    tokens: int
    width: int  # of the block table


def _words(array: np.ndarray) -> int:
    return _aligned(array.nbytes // 4)


def _aligned(words: int) -> int:
    return words + -words % _ALIGNMENT


class StepInputs:
    """One int32 buffer on the device. It starts with each slot's last token, which only the device writes.

    A step's `sources` say where in this buffer each of its tokens is: in a slot, or among the `ids` that came from the
    host. So a step can be launched before the host knows what the one before it drew.
    """

    def __init__(self, largest: Shape) -> None:
        self._start = _aligned(largest.rows)
        size = self._start + sum(map(_words, self.arrays([], largest).values()))
        self._buffer = paddle.zeros([size], "int32")
        self.last_ids = self._buffer[: largest.rows]
        # View the whole buffer, since Paddle misplaces a view of a slice as a dtype of another size.
        self._as_type = {name: self._buffer.view(name) for name in ("float32", "int64")} | {"int32": self._buffer}

    def arrays(self, rows: list[Row], shape: Shape) -> Arrays:
        """Padding rows have no tokens, no slot and a temperature of 0."""

        def column(values: list, dtype: type, padding: int = 0) -> np.ndarray:
            return np.array(values + [padding] * (shape.rows - len(rows)), dtype)

        counts = column([1 if row.tokens is None else len(row.tokens) for row in rows], np.int32)
        offsets = np.concatenate([[0], np.cumsum(counts)]).astype(np.int32)
        ids, sources = np.zeros(shape.tokens, np.int32), np.full(shape.tokens, -1, np.int32)
        table = np.full((shape.rows, shape.width), -1, np.int32)
        for row, start, entries in zip(rows, offsets.tolist(), table, strict=False):
            entries[: len(row.sequence.blocks)] = row.sequence.blocks
            if row.tokens is None:
                assert row.sequence.slot is not None
                sources[start] = row.sequence.slot
            else:
                stop = start + len(row.tokens)
                ids[start:stop], sources[start:stop] = row.tokens, self._start + np.arange(start, stop)
        options = [row.sequence.options for row in rows]
        return {
            "ids": ids,  # first, where `sources` expects them
            "sources": sources,
            "block_tables": table,
            "query_offsets": offsets,
            "cached": column([row.cached for row in rows], np.int32),
            "last_rows": offsets[1:] - 1,
            "live_rows": np.array([len(rows)], np.int32),
            "slots": column([-1 if row.draw is None else row.sequence.slot for row in rows], np.int32, -1),
            "seeds": column([row.sequence.seed for row in rows], np.int64),
            "draws": column([row.draw or 0 for row in rows], np.int64),
            "top_k": column([each.top_k for each in options], np.int64),
            **{name: column([getattr(each, name) for each in options], np.float32) for name in _FLOAT_OPTIONS},
        }

    def pack(self, arrays: Arrays) -> tuple[np.ndarray, paddle.Tensor]:
        """The words to upload, and where they go."""
        words, start = np.zeros(sum(map(_words, arrays.values())), np.int32), 0
        for array in arrays.values():
            words[start : start + array.nbytes // 4] = array.ravel().view(np.int32)
            start += _words(array)
        return words, self._buffer[self._start : self._start + len(words)]

    def views(self, arrays: Arrays) -> Tensors:
        """Where `pack` puts arrays of these shapes. `tokens` is what `sources` indexes."""
        views, start = {"tokens": self._buffer[: self._start + len(arrays["ids"])].unsqueeze(1)}, self._start
        for name, array in arrays.items():
            first = start * 4 // array.itemsize
            view = self._as_type[array.dtype.name][first : first + math.prod(array.shape)]
            views[name] = view if array.ndim == 1 else view.reshape(array.shape)
            start += _words(array)
        return views
