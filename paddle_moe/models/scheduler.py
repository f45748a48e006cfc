"""Decides which tokens go through the model in each step. It runs one step ahead of the tokens that it has seen."""

from collections import deque
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from paddle_moe.models.blocks import BLOCK_SIZE, BlockPool, blocks_for
from paddle_moe.models.options import Options


class Sequence:
    """One sample of one prompt.

    Attributes:
        generated: The tokens that the host has seen.
        draws: How many tokens it will have once the steps that were planned have run.
        cached: How many of its tokens the cache will hold by then.
        context: The tokens that it had when it was admitted, which the host feeds. Later ones stay on the device.
        slot: Where the device keeps its last token and its penalty counts, or None unless it runs.
    """

    def __init__(self, prompt: np.ndarray, options: Options, max_draws: int, seed: int) -> None:
        self.prompt, self.options, self.max_draws, self.seed = prompt, options, max_draws, seed
        self.generated: list[int] = []
        self.draws = self.cached = 0
        self.context = prompt
        self.blocks: list[int] = []
        self.slot: int | None = None

    @property
    def most_blocks(self) -> int:
        return blocks_for(len(self.prompt) + self.max_draws - 1)  # The last token is never fed.


class Row(NamedTuple):
    """A sequence's part in a step."""

    sequence: Sequence
    cached: int  # tokens before it
    tokens: np.ndarray | None  # None stands for the token that it drew last
    draw: int | None  # which of its draws follows, if its context is complete


class Step(NamedTuple):
    rows: list[Row]
    admitted: list[Sequence]
    only_decodes: bool
    continues: bool  # whether it repeats the previous step's rows and blocks, one token later


class Scheduler:
    """First come, first served. When the cache is full, the newest sequence is preempted and recomputed later."""

    def __init__(self, sequences: Iterable[Sequence], num_blocks: int, max_batch: int, step_tokens: int) -> None:
        self._waiting, self._pool, self._step_tokens = deque(sequences), BlockPool(num_blocks), step_tokens
        self._running: list[Sequence] = []
        self._free_slots = list(range(min(max_batch, step_tokens)))[::-1]
        self._is_steady = False

    def plan(self) -> Step | None:
        """The next step, which must be launched before the next call. None if nothing can run yet, or ever."""
        for sequence in [each for each in self._running if each.draws == each.max_draws]:
            self._retire(sequence)
        self._grow()
        rows, admitted, budget = [], [], self._step_tokens
        # Only the last sequence can still be in prefill, so the budget has a token for each.
        for sequence in self._running:
            rows.append(self._feed(sequence, budget))
            budget -= sequence.cached - rows[-1].cached
        while budget and (newcomer := self._admit()):
            admitted.append(newcomer)
            rows.append(self._feed(newcomer, budget))
            budget -= newcomer.cached - rows[-1].cached
        only_decodes = all(row.tokens is None for row in rows)
        step = Step(rows, admitted, only_decodes, only_decodes and self._is_steady)
        self._is_steady = only_decodes
        return step if rows else None

    def finish(self, sequence: Sequence) -> None:
        """Plan no more for a sequence. Its blocks are free at once, since the device runs the steps in order."""
        if sequence.slot is not None:
            self._retire(sequence)
        elif sequence.draws < sequence.max_draws:  # It was preempted while its last token was still being computed.
            self._waiting.remove(sequence)

    def _retire(self, sequence: Sequence) -> None:
        assert sequence.slot is not None
        self._running.remove(sequence)
        self._pool.release(sequence.blocks)
        self._free_slots.append(sequence.slot)
        sequence.blocks, sequence.slot, self._is_steady = [], None, False

    def _grow(self) -> None:
        for sequence in [each for each in self._running if each.cached == BLOCK_SIZE * len(each.blocks)]:
            while sequence.slot is not None and not self._pool.num_free:
                self._waiting.appendleft(self._running[-1])
                self._retire(self._running[-1])
            if sequence.slot is not None:
                sequence.blocks += self._pool.take(1)
                self._is_steady = False

    def _admit(self) -> Sequence | None:
        if not self._waiting or not self._free_slots:
            return None
        sequence = self._waiting[0]
        if len(sequence.generated) < sequence.draws:
            return None
        context = np.append(sequence.prompt, np.array(sequence.generated, np.int32))
        shared = self._pool.find(context[:-1])  # The last token must be fed, for its logits.
        needed = blocks_for(len(context)) - len(shared)
        # Without room for the others to grow, it would soon be preempted again.
        growing = sum(len(each.blocks) < each.most_blocks for each in self._running)
        if needed + growing > self._pool.num_free:
            return None
        self._pool.hold(shared)
        sequence.context, sequence.cached = context, BLOCK_SIZE * len(shared)
        sequence.blocks, sequence.slot = shared + self._pool.take(needed), self._free_slots.pop()
        self._running.append(self._waiting.popleft())
        return sequence

    def _feed(self, sequence: Sequence, budget: int) -> Row:
        start, tokens = sequence.cached, None
        if start < len(sequence.context):
            tokens = sequence.context[start : start + budget]
            sequence.cached += len(tokens)
            # Later rows of this step may share them too: a layer writes all its keys before it reads any.
            self._pool.publish(sequence.blocks, sequence.context[: sequence.cached], start)
            if sequence.cached < len(sequence.context):
                return Row(sequence, start, tokens, None)
        else:
            sequence.cached += 1
        sequence.draws += 1
        return Row(sequence, start, tokens, sequence.draws - 1)
