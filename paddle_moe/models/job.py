"""One call of `generate`: runs the steps, and turns the tokens that they draw into completions."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import numpy as np

from paddle_moe.models.options import Options, sampler_seed
from paddle_moe.models.runner import Extras, Runner
from paddle_moe.models.scheduler import Scheduler, Sequence, Step
from paddle_moe.models.text_stream import TextStream, text_of
from paddle_moe.models.tokenizer import Tokenizer
from paddle_moe.models.transfers import Download


@dataclasses.dataclass
class Completion:
    """One answer to one prompt.

    Attributes:
        index: The prompt's place among the prompts.
        sample: Which of that prompt's `n` answers it is.
        prompt_token_ids: The prompt as the model saw it.
        token_ids: All that the model generated, with the end token or the tokens of a stop string.
        logprobs: If asked for, the log-probability of each of those, before temperature, penalties and limits.
        finish_reason: "stop" after an end token or a stop string, and "length" at `max_tokens` or `max_length`.
    """

    index: int
    sample: int
    prompt_token_ids: list[int] = dataclasses.field(repr=False)
    token_ids: list[int]
    logprobs: list[float] | None
    finish_reason: str
    _text: Callable[[], str | None] = dataclasses.field(repr=False, compare=False)

    @functools.cached_property
    def text(self) -> str | None:
        """Without the end token or the stop string. It is decoded on first use, and is None without a tokenizer."""
        return self._text()


@dataclasses.dataclass(frozen=True)
class JobSettings:
    """What holds for all of a job's prompts."""

    tokenizer: Tokenizer
    end_ids: Collection[int]
    stops: list[str]
    logprobs: bool
    on_text: Callable[[int, str], None] | None
    on_finish: Callable[[Completion], None] | None


class _Answer(Sequence):
    def __init__(self, position: int, prompt: np.ndarray, options: Options, max_draws: int, seed: int) -> None:
        super().__init__(prompt, options, max_draws, seed)
        self.position = position
        self.logprobs: list[float] = []
        self.stream: TextStream | None = None


class Job:
    """
    Attributes:
        sequences: Each prompt's `n` samples in turn.
    """

    def __init__(
        self, prompts: list[np.ndarray], options: list[Options], n: int, max_length: int, settings: JobSettings
    ) -> None:
        self._n, self._settings, self.sequences = n, settings, list[_Answer]()
        for prompt, own in zip(prompts, options, strict=True):
            assert own.seed is not None
            max_draws = min(own.max_tokens, max_length - len(prompt))
            for sample in range(n):
                seed = sampler_seed(own.seed, prompt, sample)
                self.sequences.append(_Answer(len(self.sequences), prompt, own, max_draws, seed))
        self._extras = Extras(settings.logprobs, any(own.has_penalties for own in options))
        self._completions: dict[int, Completion] = {}

    def run(self, runner: Runner, max_batch: int, step_tokens: int) -> list[Completion]:
        scheduler = Scheduler(self.sequences, runner.num_blocks, max_batch, step_tokens)
        earlier = None
        while len(self._completions) < len(self.sequences):
            step = scheduler.plan()
            assert step or earlier, "a sequence does not fit the cache"
            launched = (step, runner.launch(step, self._extras)) if step else None
            if earlier:
                self._accept(*earlier, scheduler)
            earlier = launched
        return [self._completions[position] for position in range(len(self.sequences))]

    def _accept(self, step: Step, downloads: list[Download], scheduler: Scheduler) -> None:
        settings, (tokens, *logprobs) = self._settings, (download().tolist() for download in downloads)
        for index, row in enumerate(step.rows):
            answer, token = row.sequence, tokens[index]
            assert isinstance(answer, _Answer)
            if row.draw is None or answer.position in self._completions:  # It ended after this step was planned.
                continue
            answer.generated.append(token)
            if logprobs:
                answer.logprobs.append(logprobs[0][index])
            is_end, is_last = token in settings.end_ids, len(answer.generated) == answer.max_draws
            is_stopped = self._stream(answer, None if is_end else token, is_end or is_last)
            if is_end or is_stopped or is_last:
                scheduler.finish(answer)
                self._complete(answer, "stop" if is_end or is_stopped else "length", is_end)

    def _stream(self, answer: _Answer, token: int | None, is_last: bool) -> bool:
        """Follow the text if anything needs it, and say whether a stop string has come."""
        settings = self._settings
        if not settings.stops and not settings.on_text:
            return False
        stream = answer.stream = answer.stream or TextStream(settings.tokenizer, settings.stops, int(answer.prompt[-1]))
        if token is not None:
            stream.push(token)
        if is_last or stream.is_stopped:
            stream.close()
        if settings.on_text and (piece := stream.take()):
            settings.on_text(answer.position, piece)
        return stream.is_stopped

    def _complete(self, answer: _Answer, reason: str, is_end: bool) -> None:
        settings, ids = self._settings, answer.generated
        known = answer.stream.text if answer.stream else None
        text = functools.partial(_text_of, known, settings.tokenizer, int(answer.prompt[-1]), ids[: len(ids) - is_end])
        logprobs = answer.logprobs if settings.logprobs else None
        completion = Completion(*divmod(answer.position, self._n), answer.prompt.tolist(), ids, logprobs, reason, text)
        self._completions[answer.position] = completion
        if settings.on_finish:
            settings.on_finish(completion)


def _text_of(known: str | None, tokenizer: Tokenizer, prompt_end: int, ids: list[int]) -> str | None:
    return text_of(tokenizer, prompt_end, ids) if known is None and tokenizer.exists else known
