"""A whole language model: a checkpoint in, tokens out."""

import contextlib
import dataclasses
import hashlib
import os
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import paddle
from paddle.distributed.communication.group import Group

from paddle_moe import places
from paddle_moe.checkpoints import CheckpointFiles
from paddle_moe.checkpoints.weights import blaming_settings
from paddle_moe.checks import MAX_PAIRS, check_choice, check_int
from paddle_moe.dispatch import untraced
from paddle_moe.formats import FORMATS
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.linear import LINEAR_FORMATS, Linear
from paddle_moe.layers.updates import Pairs
from paddle_moe.models import prompts as prompting
from paddle_moe.models.assembly import assemble
from paddle_moe.models.blocks import BLOCK_SIZE, blocks_for
from paddle_moe.models.config import decoder_config_of
from paddle_moe.models.job import Completion, Job, JobSettings
from paddle_moe.models.options import Options, options_of_prompts
from paddle_moe.models.prompts import Prompt
from paddle_moe.models.random_weights import RandomWeights
from paddle_moe.models.runner import Limits, Runner
from paddle_moe.models.split import Split
from paddle_moe.models.stored_weights import StoredWeights, end_ids_of
from paddle_moe.models.tokenizer import Tokenizer
from paddle_moe.models.updates import Updater
from paddle_moe.parallel.collectives import check_sums_are_invariant, collective

Source = str | os.PathLike[str]


class CausalLM(paddle.nn.Layer):
    """A language model of one of the families in docs/generation.md, for inference. `from_pretrained` makes one.

    With `parallel`, every rank of `group` makes the same calls with the same arguments, and gets the same results.

    Attributes:
        config: Its `DecoderConfig`.
        decoder: Its layers.
        tokenizer: What turns text into ids and back. It is loaded on first use.
        max_length: The most tokens of a prompt and its answer together.
        end_token_ids: The end tokens of its configs and its tokenizer.
    """

    @collective
    def __init__(
        self,
        source: Source,
        weight_format: str | None = None,
        dense_format: str | None = None,
        max_length: int | None = None,
        batch_invariant: bool = False,
        *,
        group: Group | None = None,
        parallel: str | None = None,
        tokenizer: Source | None = None,
        max_batch: int = 256,
        step_tokens: int = 8192,
        cache_tokens: int | None = None,
        cuda_graphs: bool | None = None,
        on_progress: Callable[[int, int], None] | None = None,
        _weights: type[StoredWeights | RandomWeights] = StoredWeights,
    ) -> None:
        super().__init__()
        check_choice("weight_format", weight_format, (None, *FORMATS))
        check_choice("dense_format", dense_format, (None, *LINEAR_FORMATS))
        check_choice("cuda_graphs", cuda_graphs, (None, True, False))
        check_choice("batch_invariant", batch_invariant, (False, True))
        files = CheckpointFiles(source)
        with blaming_settings(files):
            self.config = config = decoder_config_of(files.settings)
        self.max_length = config.rope.max_length if max_length is None else max_length
        check_int("max_length", self.max_length, 2, config.rope.max_length)
        check_int("max_batch", max_batch, 1, 4096)
        check_int("step_tokens", step_tokens, 1, MAX_PAIRS // (4 * config.moe.top_k))
        if cache_tokens is not None:
            check_int("cache_tokens", cache_tokens, 1)
        self._split = Split.of(config, group, parallel)
        if batch_invariant:
            check_sums_are_invariant(self._split.group)
        graphs = parallel is None if cuda_graphs is None else cuda_graphs
        self._limits = Limits(self.max_length, max_batch, step_tokens, cache_tokens, graphs, bool(batch_invariant))
        self.tokenizer = Tokenizer(files.source if tokenizer is None else os.path.expanduser(tokenizer))
        if tokenizer is not None:
            self.tokenizer.require()
        self.end_token_ids = end_ids_of(files) | self.tokenizer.end_ids()
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            weights = _weights(files, config, self._split, weight_format, dense_format)
            self.decoder = assemble(weights, config, self._split, on_progress)
        if batch_invariant:
            self.decoder.make_batch_invariant()
        self._updater = Updater(files.settings, config, weights.parts)
        self._turn = _Turn()
        self.eval()

    @classmethod
    def from_pretrained(
        cls,
        source: Source,
        weight_format: str | None = None,
        dense_format: str | None = None,
        max_length: int | None = None,
        batch_invariant: bool = False,
        group: Group | None = None,
        parallel: str | None = None,
        **options: Any,
    ) -> "CausalLM":
        """Load a checkpoint onto the default device, a layer at a time. No code of the checkpoint is run.

        Args:
            source: A folder, or a model id on the Hugging Face hub.
            weight_format: Of the experts. By default they stay as they are stored.
            dense_format: The same for attention's projections, dense MLPs and the head.
            max_length: Of a prompt and its answer together. By default it is the config's.
            batch_invariant: Whether a request gets the same tokens and log-probabilities alone and in any batch.
            parallel: "tensor" or "expert", for how the ranks of `group` divide the experts.
            **options: `tokenizer` (another source for it), `max_batch` (sequences that run at once), `step_tokens`
                (tokens in a step), `cache_tokens` (a fixed size for the KV cache), `cuda_graphs` (by default on, unless
                the model is split) and `on_progress` (called with the layers loaded, and their number).
        """
        settings = weight_format, dense_format, max_length, batch_invariant
        return cls(source, *settings, group=group, parallel=parallel, **options)

    @classmethod
    def from_config(cls, source: Source, *args: Any, **options: Any) -> "CausalLM":
        """The same with random weights, from config.json alone: for timing, or to be filled by `load_weights`."""
        return cls.from_pretrained(source, *args, **options, _weights=RandomWeights)

    def encode(self, prompt: Prompt, chat_options: Mapping[str, Any] | None = None) -> list[int]:
        """The ids that `generate` makes of one prompt."""
        prompting.check_chat_options(chat_options, [prompt])
        return self._encode("the prompt", prompt, chat_options).tolist()

    def forward(self, token_ids: Sequence[int] | np.ndarray | paddle.Tensor) -> paddle.Tensor:
        """The float32 logits [tokens, vocab] of one sequence. Row i predicts the token after `token_ids[i]`."""
        return _forward(self, token_ids)

    def generate(
        self,
        prompts: Prompt | Iterable[Prompt],
        max_tokens: int | Sequence[int] = 256,
        temperature: float | Sequence[float] = 0.7,
        top_p: float | Sequence[float] = 0.9,
        top_k: int | Sequence[int] = 0,
        seed: int | Sequence[int | None] | None = None,
        logprobs: bool = False,
        *,
        min_p: float | Sequence[float] = 0.0,
        repetition_penalty: float | Sequence[float] = 1.0,
        presence_penalty: float | Sequence[float] = 0.0,
        frequency_penalty: float | Sequence[float] = 0.0,
        n: int = 1,
        stop: str | Iterable[str] | None = None,
        stop_token_ids: Iterable[int] | None = None,
        ignore_eos: bool = False,
        chat_options: Mapping[str, Any] | None = None,
        on_text: Callable[[int, str], None] | None = None,
        on_finish: Callable[[Completion], None] | None = None,
    ) -> list[Completion]:
        """`n` completions of each prompt, in the prompts' order. Everything is checked before any work.

        The limits, the penalties and `seed` are each one value, or a list with one for each prompt.

        Args:
            prompts: Each is a string, a list of chat messages or a list of token ids. One may be given by itself.
            temperature: 0 takes the most likely token.
            seed: With it, a prompt's draws depend on nothing else. Without it they follow `paddle.seed`.
            stop: Strings that end an answer, and that its text leaves out.
            stop_token_ids: End tokens, besides the checkpoint's own.
            ignore_eos: Whether to run on past the checkpoint's own end tokens.
            chat_options: For the chat template, such as `{"enable_thinking": False}`.
            on_text: Called with a completion's place in the result, and each new piece of its text.
            on_finish: Called with each completion as soon as it ends.
        """
        check_int("n", n, 1)
        for name, flag in ("logprobs", logprobs), ("ignore_eos", ignore_eos):
            if not isinstance(flag, bool):
                raise TypeError(f"{name} must be True or False, not {flag!r}")
        given = prompting.as_prompts(prompts)
        prompting.check_chat_options(chat_options, given)
        options = options_of_prompts(
            len(given),
            max_tokens=max_tokens,
            temperature=temperature,
            top_p=top_p,
            top_k=top_k,
            min_p=min_p,
            seed=seed,
            repetition_penalty=repetition_penalty,
            presence_penalty=presence_penalty,
            frequency_penalty=frequency_penalty,
        )
        stops, end_ids = self._endings(stop, stop_token_ids, ignore_eos)
        if on_text:
            self.tokenizer.require()
        settings = JobSettings(self.tokenizer, end_ids, stops, logprobs, on_text, on_finish)
        ids = [self._encode(f"prompt {index}", prompt, chat_options) for index, prompt in enumerate(given)]
        self._check_same_on_all_ranks(ids, options, n, logprobs, stops, sorted(end_ids))
        if not ids:
            return []
        job = Job(ids, self._seeded(options), n, self.max_length, settings)
        needs = np.array([sequence.most_blocks for sequence in job.sequences])
        largest = int(needs.argmax())
        with self._running() as runner:
            # With a spare block each, which lets all of them in at once.
            wanted = int(np.sort(needs + 1)[-self._limits.max_batch :].sum())
            if (size := runner.reserve(int(needs[largest]), wanted)) < needs[largest]:
                tokens = len(ids[largest // n]) + job.sequences[largest].max_draws
                raise ValueError(
                    f"prompt {largest // n} and its max_tokens come to {tokens} tokens, but the KV cache has room for "
                    f"{size * BLOCK_SIZE}"
                )
            return job.run(runner, self._limits.max_batch, self._limits.step_tokens)

    def load_weights(self, pairs: Pairs) -> None:
        """Quantise float tensors, under the checkpoint's names, into the model's own memory.

        They may come in any order and over several calls. A wrong name, shape or value raises before any write.
        """
        with self._taking_turn():
            self._updater.write(self.decoder, pairs)

    def release_cache(self) -> None:
        """Give back the memory of the KV cache and the graphs. The next call makes them again."""
        with self._taking_turn():
            if self._turn.runner:
                self._turn.runner.release()

    def _encode(self, name: str, prompt: Prompt, chat_options: Mapping[str, Any] | None) -> np.ndarray:
        ids = prompting.encode(name, prompt, self.tokenizer, self.config.vocab_size, dict(chat_options or {}))
        if len(ids) >= self.max_length:
            raise ValueError(f"{name} has {len(ids)} tokens, but max_length is {self.max_length}, with the answer")
        return ids

    def _endings(self, stop: Any, stop_token_ids: Any, ignore_eos: bool) -> tuple[list[str], set[int]]:
        stops = (
            [] if stop is None else list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        )
        if not all(isinstance(text, str) and text for text in stops):
            raise ValueError(f"stop must be one or more strings that are not empty, not {stop!r}")
        end_ids = set() if ignore_eos else set(self.end_token_ids)
        listed = list(stop_token_ids) if isinstance(stop_token_ids, Iterable) else stop_token_ids
        if listed not in (None, []):
            end_ids.update(prompting.as_ids("stop_token_ids", listed, self.config.vocab_size).tolist())
        return stops, end_ids | self.tokenizer.special_ids(stops) if stops else end_ids

    def _seeded(self, options: list[Options]) -> list[Options]:
        if all(own.seed is not None for own in options):
            return options
        with places.as_default(paddle.CPUPlace()):
            high, low = self._split.everyones(paddle.randint(0, 2**31 - 1, [2], "int64").tolist())[0]
        first = (high << 31 | low) << 32
        return [
            dataclasses.replace(own, seed=first + at) if own.seed is None else own for at, own in enumerate(options)
        ]

    def _check_same_on_all_ranks(self, ids: list[np.ndarray], *settings: Any) -> None:
        """Ranks that took different steps would wait for each other for ever."""
        if self._split.group is not None:
            digest = hashlib.sha256(repr([list(map(len, ids)), *settings]).encode() + b"".join(map(bytes, ids)))
            if len(set(self._split.everyones(digest.hexdigest()))) > 1:
                raise ValueError("All ranks must pass the same prompts and options")

    @contextlib.contextmanager
    def _taking_turn(self) -> Iterator[None]:
        turn, place = self._turn, self.decoder.embedding.weight.place
        with turn.lock, places.as_default(place), paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            if turn.is_taken:
                raise RuntimeError("The model is generating, so a callback cannot use it")
            try:
                turn.is_taken = True
                yield
            finally:
                turn.is_taken = False

    @contextlib.contextmanager
    def _running(self) -> Iterator[Runner]:
        with self._taking_turn():
            self._updater.forget_pieces()
            self._turn.runner = self._turn.runner or Runner(self.decoder, self.config, self._split, self._limits)
            self._turn.runner.start_call()
            yield self._turn.runner

    def _settings(self) -> dict[str, Any]:
        """All that ranks must agree on."""
        formats = {layer.weight_format for layer in self.sublayers() if isinstance(layer, Linear | FusedMoE)}
        agreed = {"parallel": self._split.parallel, "The config": self.config, "The formats": sorted(formats)}
        return agreed | self._limits._asdict()

    def _apply(self, func: Callable[..., Any], device: Any, *args: Any) -> None:
        if device is not None:
            self.release_cache()
            self._turn.runner = None
        super()._apply(func, device, *args)


class _Turn:
    """One call at a time uses the runner. A copy of the model starts without one."""

    def __init__(self) -> None:
        self.lock, self.is_taken = threading.RLock(), False
        self.runner: Runner | None = None

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Turn, ()


@untraced
def _forward(model: CausalLM, token_ids: Any) -> paddle.Tensor:
    ids = prompting.as_ids("token_ids", token_ids, model.config.vocab_size)
    check_int("the number of token_ids", len(ids), 1, model.max_length)
    model._check_same_on_all_ranks([ids])
    with model._running() as runner:
        if (room := BLOCK_SIZE * runner.reserve(blocks_for(len(ids)), blocks_for(len(ids)))) < len(ids):
            raise ValueError(f"token_ids has {len(ids)} tokens, but the KV cache has room for {room}")
        return runner.logits(ids)
