"""The counter-based random numbers that the sampling kernels use. 32-bit words are held in int64 tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import paddle

Words = Any  # an int64 tensor or array


def _constant(value: int, like: Words) -> Any:
    return value if isinstance(like, np.ndarray) else paddle.full([], value, "int64")


def _bits(value: Words, lowest: int, count: int) -> Words:
    return (value >> _constant(lowest, value)) & _constant((1 << count) - 1, value)


def philox4x32(counter: Sequence[Words], seed: Words) -> list[Words]:
    """Philox4x32-10: four random words from four counter words and a 64-bit key."""
    words = list(counter)
    key_low, key_high = _bits(seed, 0, 32), _bits(seed, 32, 32)
    for _ in range(10):
        first, second = words[0] * _constant(0xD2511F53, seed), words[2] * _constant(0xCD9E8D57, seed)
        words = [
            _bits(second, 32, 32) ^ words[1] ^ key_low,
            _bits(second, 0, 32),
            _bits(first, 32, 32) ^ words[3] ^ key_high,
            _bits(first, 0, 32),
        ]
        key_low = _bits(key_low + _constant(0x9E3779B9, seed), 0, 32)
        key_high = _bits(key_high + _constant(0xBB67AE85, seed), 0, 32)
    return words


def uniforms(count: int, seeds: paddle.Tensor, offsets: paddle.Tensor, streams: paddle.Tensor) -> paddle.Tensor:
    """[rows, count] float64 numbers in [0, 1), of 24 bits each, from three int64 tensors [rows, 1]."""
    # These are hundreds of tiny ops, each of which takes Paddle ten times as long as NumPy.
    if in_numpy := isinstance(seeds, paddle.Tensor) and seeds.place.is_cpu_place():
        seeds, offsets, streams = seeds.numpy(), offsets.numpy(), streams.numpy()
    words = [_bits(offsets, 0, 32), _bits(offsets, 32, 32), streams, streams ^ streams]
    drawn: list[Words] = []
    while len(drawn) < count:
        words = philox4x32(words, seeds)  # Each block of four is the next one's counter.
        drawn += words
    joined = paddle.to_tensor(np.hstack(drawn[:count])) if in_numpy else paddle.concat(drawn[:count], axis=1)
    return _bits(joined, 8, 24).astype("float64") * 2.0**-24
