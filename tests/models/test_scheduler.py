"""The scheduler, driving a pretend device whose tokens depend on every token that the cache holds for them."""

import zlib

import numpy as np
import pytest

from paddle_moe.models.blocks import BLOCK_SIZE
from paddle_moe.models.runner import bucket
from paddle_moe.models.scheduler import Scheduler, Sequence


def next_token(context, seed, draw):
    return zlib.crc32(np.int32([*context, seed, draw]).tobytes()) % 50


def alone(sequence, end):
    tokens = []
    while len(tokens) < sequence.max_draws and tokens[-1:] != [end]:
        tokens.append(next_token([*sequence.prompt, *tokens], sequence.seed, len(tokens)))
    return tokens


def run(sequences, num_blocks, max_batch=8, step_tokens=100, end=None):
    """Like a job, it reads each step's tokens only after it has launched the next. Returns the steps."""
    scheduler, cache = Scheduler(sequences, num_blocks, max_batch, step_tokens), np.zeros((num_blocks, BLOCK_SIZE), int)
    last_ids, steps, finished, earlier, before = {}, [], set(), [], None
    while len(finished) < len(sequences):
        step, drawn = scheduler.plan(), []
        assert step or earlier
        rows = step.rows if step else []
        fed = [[last_ids[row.sequence.slot]] if row.tokens is None else row.tokens for row in rows]
        assert len(rows) <= max_batch and sum(map(len, fed)) <= step_tokens and all(map(len, fed))
        now = [(row.sequence, list(row.sequence.blocks), row.cached, row.draw) for row in rows]
        if step and step.continues:
            assert now == [(*same, cached + 1, draw + 1) for *same, cached, draw in before]
        for row, tokens in zip(rows, fed, strict=True):
            for position, token in enumerate(tokens, row.cached):
                cache[row.sequence.blocks[position // BLOCK_SIZE], position % BLOCK_SIZE] = token
        for row, tokens in zip(rows, fed, strict=True):
            if row.draw is not None:
                context = cache[row.sequence.blocks].ravel()[: row.cached + len(tokens)]
                last_ids[row.sequence.slot] = next_token(context, row.sequence.seed, row.draw)
                drawn.append((row.sequence, last_ids[row.sequence.slot]))
        for sequence, token in earlier:
            if sequence not in finished:
                sequence.generated.append(token)
                if token == end or len(sequence.generated) == sequence.max_draws:
                    finished.add(sequence)
                    scheduler.finish(sequence)
        earlier, before = drawn, now
        steps += [step] * bool(step)
    assert [sequence.generated for sequence in sequences] == [alone(sequence, end) for sequence in sequences]
    assert scheduler.plan() is None and scheduler._pool.num_free == num_blocks
    return steps


def sequences_of(prompts, max_draws):
    return [Sequence(np.int32(prompt), None, max_draws, seed) for seed, prompt in enumerate(prompts)]


def fed_tokens(steps):
    return sum(len(row.tokens) for step in steps for row in step.rows if row.tokens is not None)


@pytest.mark.parametrize("seed", range(40))
def test_any_job_gives_each_sequence_what_it_gets_alone(seed):
    random = np.random.default_rng(seed)
    stems = random.integers(50, size=(3, 200))
    lengths = [1, 2, 63, 64, 65, 127, 128, 129, 200]
    sequences = [
        Sequence(np.int32(random.choice(stems)[: random.choice(lengths)]), None, int(random.choice(lengths)), at)
        for at in range(12)
    ]
    num_blocks = max(sequence.most_blocks for sequence in sequences) + random.choice([0, 1, 4, 100])
    run(sequences, num_blocks, random.choice([1, 3, 16]), random.choice([2, 64, 100, 4096]), random.choice([7, -1]))


def test_a_full_cache_makes_the_newest_sequence_start_again():
    sequences = sequences_of(np.arange(3)[:, None] + np.zeros(10), 200)
    admitted = [sequence for step in run(sequences, 5) for sequence in step.admitted]
    assert admitted.count(sequences[0]) == 1 and admitted.count(sequences[2]) > 1


def test_samples_of_a_prompt_feed_its_full_blocks_once():
    assert fed_tokens(run(sequences_of([np.arange(3 * BLOCK_SIZE + 5)] * 6, 4), 100)) == 3 * BLOCK_SIZE + 6 * 5


def test_only_a_new_block_or_a_new_row_interrupts_decoding():
    steps = run(sequences_of([[1] * 10, [2] * 10], 100), 100)
    assert [index for index, step in enumerate(steps) if not step.continues] == [0, 1, BLOCK_SIZE - 10 + 1]


def test_buckets():
    assert sorted({bucket(size) for size in range(1, 50)}) == [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64]
    assert all(size <= bucket(size) < 1.5 * size for size in range(1, 3000))
