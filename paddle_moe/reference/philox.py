"""The counter-based random numbers that the sampling kernels use. 32-bit words are held in int64 tensors."""

from collections.abc import Sequence

import paddle


def _constant(value: int) -> paddle.Tensor:
    return paddle.full([], value, "int64")


def _bits(value: paddle.Tensor, lowest: int, count: int) -> paddle.Tensor:
    return paddle.bitwise_right_shift(value, _constant(lowest)) & _constant((1 << count) - 1)


def philox4x32(counter: Sequence[paddle.Tensor], seed: paddle.Tensor) -> list[paddle.Tensor]:
    """Philox4x32-10: four random words from four counter words and a 64-bit key."""
    words = list(counter)
    key_low, key_high = _bits(seed, 0, 32), _bits(seed, 32, 32)
    for _ in range(10):
        first, second = words[0] * _constant(0xD2511F53), words[2] * _constant(0xCD9E8D57)
        words = [
            _bits(second, 32, 32) ^ words[1] ^ key_low,
            _bits(second, 0, 32),
            _bits(first, 32, 32) ^ words[3] ^ key_high,
            _bits(first, 0, 32),
        ]
        key_low = _bits(key_low + _constant(0x9E3779B9), 0, 32)
        key_high = _bits(key_high + _constant(0xBB67AE85), 0, 32)
    return words


def uniforms(count: int, seeds: paddle.Tensor, offsets: paddle.Tensor, streams: paddle.Tensor) -> paddle.Tensor:
    """[rows, count] float64 numbers in [0, 1), of 24 bits each, from three int64 tensors [rows, 1]."""
    words = [_bits(offsets, 0, 32), _bits(offsets, 32, 32), streams, paddle.zeros_like(streams)]
    drawn: list[paddle.Tensor] = []
    while len(drawn) < count:
        words = philox4x32(words, seeds)  # Each block of four is the next one's counter.
        drawn += words
    return _bits(paddle.concat(drawn[:count], axis=1), 8, 24).astype("float64") * 2.0**-24
