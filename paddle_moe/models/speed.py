"""Times a whole model through `generate`, by the wall clock."""

import contextlib
import functools
import itertools
import statistics
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import paddle

from paddle_moe import ops, places
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.models.blocks import BLOCK_SIZE, blocks_for
from paddle_moe.models.causal_lm import CausalLM
from paddle_moe.models.inputs import Shape
from paddle_moe.models.job import Completion
from paddle_moe.models.runner import Extras, bucket
from paddle_moe.models.transfers import Download

FEW_TOKENS, MANY_TOKENS = 16, 144
LEAST_CONTEXT = (FEW_TOKENS + MANY_TOKENS) // 2 + 1
_LEAST_WAIT = 50e-6  # Reading a step that has already ended takes less.
_SAMPLING: dict[str, Any] = {"temperature": 0.7, "top_p": 0.9, "seed": 0, "ignore_eos": True}
_ENOUGH_SECONDS = 0.7  # A short measurement is repeated for this long, and its median counts.


def random_prompts(model: CausalLM, lengths: list[int]) -> list[list[int]]:
    generator = np.random.default_rng(0)
    return [generator.integers(model.config.vocab_size, size=length).tolist() for length in lengths]


def timed_generate(model: CausalLM, prompts: list[list[int]], max_tokens: Any) -> tuple[float, list[Completion]]:
    places.synchronize(model.decoder.embedding.weight.place)
    start = time.perf_counter()
    completions = model.generate(prompts, max_tokens, **_SAMPLING)
    return time.perf_counter() - start, completions


def warm_up(model: CausalLM, batch: int, shortest: int, longest: int) -> None:
    """Make the cache and the graphs for up to `batch` sequences of these lengths, as a first job would."""
    for _ in range(8):  # until every staging buffer has been pinned
        model.generate([[0]], 2, **_SAMPLING)
    widths = {bucket(width) for width in range(blocks_for(shortest + 1), blocks_for(longest - 1) + 1)}
    with model._running() as runner:
        runner.reserve(1, batch * (blocks_for(longest) + 1))
        for rows in {bucket(count) for count in range(1, batch + 1)}:
            for width in widths:
                runner.capture(Shape(rows, rows, width), Extras())


def decode_step(model: CausalLM, batch: int, context: int = 1024) -> tuple[float, list[Completion]]:
    """The seconds of a step, from the time for 144 tokens less that for 16. Between those, `context` is the mean."""
    length = context - (FEW_TOKENS + MANY_TOKENS) // 2
    prompts, steps, spent = random_prompts(model, [length] * batch), [], 0.0
    warm_up(model, batch, length, length + MANY_TOKENS)
    with model._running() as runner:  # If the sequences did not all fit at once, they would be timed as one slow batch.
        if (fitting := runner.num_blocks // blocks_for(length + MANY_TOKENS - 1)) < batch:
            raise MemoryError(f"The KV cache has room for a batch of {fitting} at a context of {context}, not {batch}")
    # The first prompts of a size grow the allocator's pool, which must count in neither time.
    timed_generate(model, prompts[: -(-2 * model._limits.step_tokens // length)], 1)
    while spent < _ENOUGH_SECONDS:
        (few, _), (many, completions) = (timed_generate(model, prompts, count) for count in (FEW_TOKENS, MANY_TOKENS))
        steps.append((many - few) / (MANY_TOKENS - FEW_TOKENS))
        spent += few + many
    return statistics.median(steps), completions


def prefill(model: CausalLM, length: int) -> float:
    """The seconds for one prompt and one token."""
    prompts, times = random_prompts(model, [length]), list[float]()
    timed_generate(model, prompts, 1)
    while sum(times) < _ENOUGH_SECONDS / 2 or len(times) < 3:
        times.append(timed_generate(model, prompts, 1)[0])
    return statistics.median(times)


def busy_share(
    model: CausalLM, prompts: list[list[int]], max_tokens: list[int]
) -> tuple[float, float, list[Completion]]:
    """A job's seconds, and a lower bound on the share of them in which the GPU had work.

    If the host has to wait for one step after it has launched the next, the GPU has been busy since its last wait.
    """
    with model._running() as runner:
        launch, waits = runner.launch, list[tuple[float, float]]()

    def timed(download: Download) -> np.ndarray:
        start, values = time.perf_counter(), download()
        waits.append((start, time.perf_counter()))
        return values

    vars(runner)["launch"] = lambda *args: [functools.partial(timed, download) for download in launch(*args)]
    try:
        seconds, completions = timed_generate(model, prompts, max_tokens)
    finally:
        del vars(runner)["launch"]
    busy = sum(end - last for (_, last), (start, end) in itertools.pairwise(waits) if end - start > _LEAST_WAIT)
    return seconds, busy / seconds, completions


def touched_experts(model: CausalLM, completions: list[Completion]) -> float:
    """How many experts of a layer the completions' last tokens choose together, on average.

    Graphs show nothing of their routing, so this feeds the ends of the completions again, in one step.
    """
    count, chosen = len(completions), list[paddle.Tensor]()
    length = min(BLOCK_SIZE, model._limits.step_tokens // count)
    with _noting_choices(model, chosen):
        model.generate([each.token_ids[-length:] for each in completions], 1, **_SAMPLING)
    return statistics.mean(len(np.unique(ids.numpy().reshape(count, -1, ids.shape[1])[:, -1])) for ids in chosen)


@contextlib.contextmanager
def _noting_choices(model: CausalLM, chosen: list[paddle.Tensor]) -> Iterator[None]:
    with contextlib.ExitStack() as hooks:
        for layer in model.decoder.layers:
            if isinstance(layer.mlp, FusedMoE):

                def note(moe: FusedMoE, inputs: tuple[paddle.Tensor, ...], norm: Any = layer.mlp_norm) -> None:
                    chosen.append(moe.route(ops.rms_norm(inputs[0], norm.weight, norm.eps))[0])

                hooks.callback(layer.mlp.register_forward_pre_hook(note).remove)
        yield
