"""The angles of rotary position embeddings, plain or stretched to a longer context."""

import functools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from paddle_moe.checks import check_choice, check_int, check_positive

_EVERY_KIND = ("rope_type", "type", "rope_theta", "partial_rotary_factor")
_YARN = "original_max_position_embeddings attention_factor mscale mscale_all_dim beta_fast beta_slow truncate"
_KEYS = {"default": (), "linear": ("factor",), "yarn": ("factor", *_YARN.split())}


@dataclass(frozen=True)
class Rope:
    """Pair i of a head turns by `position * frequencies[i]`, and grows by `magnitude`."""

    frequencies: tuple[float, ...]
    magnitude: float
    max_length: int

    @property
    def rotary_dim(self) -> int:
        return 2 * len(self.frequencies)

    def table(self, length: int) -> np.ndarray:
        """`PagedAttention`'s `rotary_embs`. The angles are rounded to float32, as they were in training."""
        angles = np.outer(np.arange(length, dtype=np.float32), np.array(self.frequencies, np.float32))
        return (np.stack([np.cos(angles), np.sin(angles)]) * np.float32(self.magnitude))[:, None, :, None]


def rope_of(parameters: dict[str, Any], head_dim: int, max_length: int) -> Rope:
    """From a config's `rope_parameters`, which hold `rope_theta` and `partial_rotary_factor`."""
    given = {key: value for key, value in parameters.items() if value is not None}
    kind = given.get("rope_type", given.get("type", "default"))
    check_choice("rope_type", kind, tuple(_KEYS))
    if unknown := sorted(given.keys() - {*_EVERY_KIND, *_KEYS[kind]}):
        raise ValueError(f"RoPE of type {kind!r} has no parameter {unknown[0]}")
    for key in given.keys() - {"rope_type", "type", "truncate", "mscale", "mscale_all_dim"}:
        check_positive(key, given[key])
    rotary_dim = int(head_dim * given["partial_rotary_factor"])
    check_int("head_dim * partial_rotary_factor", rotary_dim, 16, head_dim, multiple_of=16)
    frequencies = given["rope_theta"] ** -(np.arange(0, rotary_dim, 2) / rotary_dim)
    if kind == "yarn":
        return _yarn(frequencies, given, max_length)
    if kind == "linear":
        check_positive("factor", given.get("factor"))
        frequencies /= given["factor"]
    return Rope(tuple(frequencies.tolist()), 1.0, max_length)


def score_growth(parameters: dict[str, Any]) -> float:
    """What DeepSeek's attention multiplies its scores by, given parameters that `rope_of` has accepted."""
    if not parameters.get("mscale_all_dim"):
        return 1.0
    check_positive("factor", parameters.get("factor"))
    return _growth(parameters["factor"], parameters["mscale_all_dim"]) ** 2


def _growth(factor: float, weight: float) -> float:
    return 1 + 0.1 * weight * math.log(max(factor, 1))


def _yarn(frequencies: np.ndarray, given: dict[str, Any], max_length: int) -> Rope:
    """YaRN: pairs that completed many turns within the trained length keep their frequency, and the rest slow down."""
    pairs, trained = len(frequencies), given.get("original_max_position_embeddings", max_length)
    factor = given.get("factor", max_length / trained)
    first, last = (
        pairs * math.log(trained / (2 * math.pi * turns), given["rope_theta"])
        for turns in (given.get("beta_fast", 32), given.get("beta_slow", 1))
    )
    if given.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    slowed = ((np.arange(pairs) - first) / (last - first or 0.001)).clip(0, 1)
    growth = functools.partial(_growth, factor)
    is_weighted = given.get("mscale") and given.get("mscale_all_dim")
    magnitude = growth(given["mscale"]) / growth(given["mscale_all_dim"]) if is_weighted else growth(1)
    frequencies = frequencies * (1 - slowed + slowed / factor)
    longest = max(max_length, int(trained * factor))
    return Rope(tuple(frequencies.tolist()), given.get("attention_factor", magnitude), longest)
