"""Signed 8-bit weights with one float32 scale for each row."""

import paddle

INT8_MAX = 127.0
_LEAST_AMAX = 1e-30
_WHOLE = 1.5 * 2**23  # Float32 rounds a sum with this to a whole number, ties to even.


def quantize_weights(weights: paddle.Tensor) -> list[paddle.Tensor]:
    """The int8 codes of [matrices, rows, depth], and their scales [matrices, rows]."""
    codes, scales = [], []
    for matrix in weights:  # One at a time, to bound the float32 copies.
        values = matrix.astype("float32").unsqueeze(0)
        amax = values.abs().max(axis=2).clip(min=_LEAST_AMAX)
        scales.append(amax / paddle.full_like(amax, INT8_MAX))
        codes.append(((values / scales[-1].unsqueeze(2) + _WHOLE) - _WHOLE).astype("int8"))
    return [paddle.concat(codes), paddle.concat(scales)]


def product(rows: paddle.Tensor, codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    """Float32 rows times one transposed matrix."""
    return paddle.matmul(rows, codes.astype("float32"), transpose_y=True) * scales.astype("float32")
