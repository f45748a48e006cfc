"""The options of `generate` that each prompt may have its own value of."""

import dataclasses
import hashlib
import math
from numbers import Real
from typing import Any

import numpy as np

from paddle_moe.checks import check_int, check_positive

MAX_INT64 = (1 << 63) - 1
_MAX_FLOAT32 = float(np.finfo(np.float32).max)


@dataclasses.dataclass(frozen=True)
class Options:
    max_tokens: int
    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    seed: int | None

    def __post_init__(self) -> None:
        check_int("max_tokens", self.max_tokens, 1)
        _check_number("temperature", self.temperature, 0)
        _check_number("top_p", self.top_p, 0, 1)
        check_int("top_k", self.top_k, -1, MAX_INT64)  # Engines write no limit as 0 or as -1.
        _check_number("min_p", self.min_p, 0, 1)
        _check_number("repetition_penalty", self.repetition_penalty)
        check_positive("repetition_penalty", self.repetition_penalty)
        _check_number("presence_penalty", self.presence_penalty)
        _check_number("frequency_penalty", self.frequency_penalty)
        if self.seed is not None:
            check_int("seed", self.seed, 0)

    @property
    def has_penalties(self) -> bool:
        return (self.repetition_penalty, self.presence_penalty, self.frequency_penalty) != (1, 0, 0)


NAMES = tuple(field.name for field in dataclasses.fields(Options))


def options_of_prompts(count: int, **given: Any) -> list[Options]:
    """Each value is one for all `count` prompts, or a list with one for each."""
    given = {name: value.tolist() if hasattr(value, "tolist") else value for name, value in given.items()}
    lists = {name: value for name, value in given.items() if isinstance(value, list | tuple | range)}
    if not lists:
        return [Options(**given)] * count
    for name, values in lists.items():
        if len(values) != count:
            raise ValueError(f"{name} must be one value, or one for each of the {count} prompts, not {len(values)}")
    options = []
    for index in range(count):
        try:
            options.append(Options(**given | {name: values[index] for name, values in lists.items()}))
        except (TypeError, ValueError) as error:
            raise type(error)(f"For prompt {index}, {error}") from None
    return options


def sampler_seed(seed: int, prompt: np.ndarray, sample: int) -> int:
    """Different prompts and samples draw independently, even under one seed."""
    digest = hashlib.blake2b(f"{seed} {sample} ".encode() + prompt.tobytes(), digest_size=8).digest()
    return int.from_bytes(digest, "little") & MAX_INT64


def _check_number(name: str, value: float, least: float = -math.inf, most: float = math.inf) -> None:
    if not isinstance(value, Real) or isinstance(value, bool):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not abs(value) <= _MAX_FLOAT32:  # also NaN
        raise ValueError(f"{name} must be finite in float32, not {value}")
    if not least <= value <= most:
        accepted = f"at least {least}" if most == math.inf else f"from {least} to {most}"
        raise ValueError(f"{name} must be {accepted}, not {value}")
