"""Launches the scheduler's steps. On a GPU it never waits: a step's tokens are read after the next is under way."""

import functools
from typing import NamedTuple

import numpy as np
import paddle

from paddle_moe import copies, dispatch, extension, ops, places
from paddle_moe.models import cache
from paddle_moe.models.blocks import blocks_for
from paddle_moe.models.config import DecoderConfig
from paddle_moe.models.decoder import Batch, Decoder
from paddle_moe.models.graphs import Graphs
from paddle_moe.models.inputs import Shape, StepInputs, Tensors
from paddle_moe.models.scheduler import Sequence, Step
from paddle_moe.models.split import Split
from paddle_moe.models.transfers import BlockingTransfers, Download, PinnedTransfers
from paddle_moe.reference.logits import advance_step
from paddle_moe.reference.nvfp4 import gather_rows

# The least size of the cache, so that small jobs never grow it, which would discard the graphs.
_LEAST_BLOCKS = blocks_for(16384)
_LEAST_GROWTH = 1.25


class Limits(NamedTuple):
    max_length: int
    max_batch: int
    step_tokens: int
    cache_tokens: int | None
    cuda_graphs: bool
    batch_invariant: bool


class Extras(NamedTuple):
    """What a job needs in each step besides its tokens."""

    logprobs: bool = False
    penalties: bool = False


def bucket(size: int) -> int:
    """The least power of two, or 1.5 times one, that is at least `size`."""
    power = 1 << (size - 1).bit_length()
    return power * 3 // 4 if power * 3 // 4 >= size else power


def _current_stream(anchor: paddle.Tensor) -> int | None:
    if not extension.capability(anchor):
        return None
    return paddle.device.current_stream(places.named(anchor.place)).stream_base.raw_stream


class Runner:
    """Holds what outlasts a job: the cache, the inputs' buffer and the graphs. Its device must be the default one."""

    def __init__(self, decoder: Decoder, config: DecoderConfig, split: Split, limits: Limits) -> None:
        self._decoder, self._config, self._split, self._limits = decoder, config, split, limits
        self._rotary_embs = anchor = paddle.to_tensor(config.rope.table(limits.max_length))
        self._most_rows = bucket(min(limits.max_batch, limits.step_tokens))
        most_tokens, widest = max(limits.step_tokens, self._most_rows), bucket(blocks_for(limits.max_length))
        self._inputs = StepInputs(Shape(self._most_rows, most_tokens, widest))
        has_kernels = extension.capability(anchor)
        self._transfers = PinnedTransfers() if has_kernels else BlockingTransfers()
        self._graphs = Graphs(anchor.place) if has_kernels and limits.cuda_graphs else None
        self._caches: cache.Caches = []
        self._counts: paddle.Tensor | None = None
        self._shape, self._views = Shape(0, 0, 0), Tensors()  # of the last step
        self._weights = [layer._buffers for layer in decoder.sublayers() if layer._buffers]
        self._addresses: list[int] = []
        self._knows_addresses, self._stream = False, _current_stream(anchor)

    @property
    def num_blocks(self) -> int:
        return len(self._caches[0][0]) if self._caches else 0

    def reserve(self, least: int, wanted: int) -> int:
        """Grow the cache to `wanted` blocks, or as many as fit, and return its size. If `least` do not fit, keep it."""
        if self._limits.cache_tokens is not None:
            size = blocks_for(self._limits.cache_tokens)
        elif wanted <= self.num_blocks:
            size = self.num_blocks
        else:
            size = min(max(bucket(wanted), _LEAST_BLOCKS), *self._split.everyones(self._fitting_blocks()))
            if least <= self.num_blocks and size < min(wanted, self.num_blocks * _LEAST_GROWTH):
                size = self.num_blocks
        if least <= size != self.num_blocks:
            self.release()
            self._caches = cache.allocate(self._config, size, len(self._split.kv_heads))
        return size

    def release(self) -> None:
        if self._graphs is not None:
            self._graphs.clear()
        self._caches, self._counts = [], None
        cache.release_unused_memory(self._rotary_embs)

    def start_call(self) -> None:
        self._knows_addresses = False
        if (stream := _current_stream(self._rotary_embs)) != self._stream:
            # A graph replays on the stream that captured it, and the last call's spare step may still be running there.
            places.synchronize(self._rotary_embs.place)
            if self._graphs is not None:
                self._graphs.clear()
            self._stream = stream

    def launch(self, step: Step, extras: Extras) -> list[Download]:
        """Each row's token and, if asked, its log-probability. Read them before the step after the next is launched."""
        graphs = self._graphs if step.only_decodes else None
        if extras.penalties:
            self._start_counting(step.admitted)
        if not step.continues:
            rows, width = len(step.rows), max(len(row.sequence.blocks) for row in step.rows)
            tokens = sum(1 if row.tokens is None else len(row.tokens) for row in step.rows)
            self._shape = Shape(rows, tokens, width) if graphs is None else Shape(*map(bucket, (rows, rows, width)))
            arrays = self._inputs.arrays(step.rows, self._shape)
            self._transfers.upload(*self._inputs.pack(arrays))
            if graphs is None:
                self._views = self._inputs.views(arrays)
        if graphs is None:
            # Never 1 with a prompt among the rows: that kernel may read a shared block while another row writes it.
            longest = max(1 if row.tokens is None else max(len(row.tokens), 2) for row in step.rows)
            outputs = self._step(self._shape, self._views, longest, extras, is_padded=False)
        else:
            self.capture(self._shape, extras)
            outputs = graphs.replay((self._shape, extras))
        return [self._transfers.download(output) for output in outputs]

    def capture(self, shape: Shape, extras: Extras) -> None:
        """Capture the graph of a decoding step, unless it exists."""
        if self._graphs is None:
            return
        if not self._knows_addresses:  # Some loaders point a layer at new memory, which its graphs cannot follow.
            addresses = [tensor.data_ptr() for buffers in self._weights for tensor in buffers.values()]
            if addresses != self._addresses:
                self._graphs.clear()
            self._addresses, self._knows_addresses = addresses, True
        if (shape, extras) not in self._graphs:
            views = self._inputs.views(self._inputs.arrays([], shape))
            self._graphs.capture((shape, extras), functools.partial(self._step, shape, views, 1, extras, True))

    def logits(self, ids: np.ndarray) -> paddle.Tensor:
        """The logits of every token of one sequence, which has the cache to itself."""
        if len(ids) <= (step := self._limits.step_tokens):
            return self._feed(ids, 0)
        logits = paddle.empty([len(ids), self._config.vocab_size], "float32")
        for start in range(0, len(ids), step):
            copies.write_rows(logits, start, self._feed(ids[start : start + step], start))
        return logits

    def _feed(self, ids: np.ndarray, start: int) -> paddle.Tensor:
        arrays = ids, np.arange(blocks_for(start + len(ids)))[None], np.array([0, len(ids)]), np.array([start])
        tokens, table, offsets, cached = (paddle.to_tensor(array.astype(np.int32)) for array in arrays)
        return self._decoder(tokens, self._caches, Batch(table, offsets, cached, self._rotary_embs, len(ids)))

    def _step(self, shape: Shape, given: Tensors, longest: int, extras: Extras, is_padded: bool) -> list[paddle.Tensor]:
        ids = dispatch.run("gather_rows", gather_rows, given["tokens"], given["sources"]).flatten()
        table, offsets, cached = given["block_tables"], given["query_offsets"], given["cached"]
        batch = Batch(table, offsets, cached, self._rotary_embs, longest, given["live_rows"] if is_padded else None)
        kept_rows = given["last_rows"] if shape.tokens > shape.rows else None
        logits = penalized = self._decoder(ids, self._caches, batch, kept_rows)
        counts = self._counts if extras.penalties else None
        if counts is not None:
            penalties = (given[f"{name}_penalty"] for name in ("repetition", "presence", "frequency"))
            penalized = ops.apply_penalties(logits, counts, *penalties, slots=given["slots"])
        limits = (given[name] for name in ("temperature", "top_k", "top_p", "min_p"))
        drawn = ops.sample_from_logits(
            penalized,
            *limits,
            seeds=given["seeds"],
            offsets=given["draws"],
            batch_invariant=self._limits.batch_invariant,
        )
        state = given["slots"], self._inputs.last_ids, given["cached"], given["draws"], counts
        dispatch.run("advance_step", advance_step, drawn, *state)
        return [drawn, ops.token_logprobs(logits, drawn)] if extras.logprobs else [drawn]

    def _start_counting(self, admitted: list[Sequence]) -> None:
        vocab = self._config.vocab_size
        if self._counts is None:
            self._counts = paddle.zeros([self._most_rows, vocab], "int32")
        for sequence in admitted:
            counts = np.zeros(vocab, np.int32)
            counts[sequence.prompt] = -1
            tokens, times = np.unique(np.array(sequence.generated, np.int32), return_counts=True)
            counts[tokens] = times
            self._transfers.upload(counts, self._counts[sequence.slot])

    def _fitting_blocks(self) -> int:
        config, moe = self._config, self._config.moe
        each = cache.block_bytes(config, len(self._split.kv_heads))
        # A token's 16-bit activations in the widest part of a layer, and a row's 32-bit tensors over the vocabulary.
        experts = (moe.top_k + 1) * (moe.hidden_size + moe.intermediate_size) + 2 * moe.shared_intermediate_size
        heads = len(self._split.heads) * (8 if config.is_latent else 4) * config.head_dim
        width = 4 * moe.hidden_size + heads + max(experts, 3 * config.dense_width)
        working = 2 * (2 * self._limits.step_tokens * width) + 8 * (4 * self._most_rows * config.vocab_size)
        return cache.available_bytes(self._rotary_embs, self.num_blocks * each, working) // each
