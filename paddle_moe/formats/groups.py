"""What the formats with 4-bit fields or power-of-two scales share."""

import paddle
import paddle.nn.functional as F

from paddle_moe.tensors import place_of

GROUP = 32  # values along a row that share a scale in MXFP4 and int4
NIBBLES = [[byte % 16, byte // 16] for byte in range(256)]
_WHOLE = 1.5 * 2**23  # Float32 rounds a sum with this to a whole number, ties to even.
_ROW_SCALES = [2.0**exponent for exponent in range(-100, 128)]


def num_groups(depth: int) -> int:
    return -(-depth // GROUP)


def split_groups(rows: paddle.Tensor) -> paddle.Tensor:
    """Float32 [rows, depth] as [rows, groups, 32], a short last group padded with zeros."""
    depth = rows.shape[1]
    return (F.pad(rows, [0, 0, 0, -depth % GROUP]) if depth % GROUP else rows).reshape([0, num_groups(depth), GROUP])


def join_nibbles(values: paddle.Tensor) -> paddle.Tensor:
    """Float32 [rows, width] as bytes, the even value in the low half."""
    return (values[:, 0::2] + 16 * values[:, 1::2]).astype("uint8")


def round_to_whole(values: paddle.Tensor) -> paddle.Tensor:
    return (values + _WHOLE) - _WHOLE


def sign_bits(values: paddle.Tensor) -> paddle.Tensor:
    """Float32 1 for negative values and -0, else 0."""
    return (values + values.reciprocal() < 0).astype("float32")


def row_powers_of_two(matrix: paddle.Tensor) -> paddle.Tensor:
    """[rows, 1]: the largest power of two that a row's largest magnitude reaches, but no less than 2^-100."""
    powers = paddle.to_tensor(_ROW_SCALES, "float32", place_of(matrix))
    return paddle.gather(powers, paddle.bucketize(matrix.abs().max(axis=1), powers[1:], right=True)).unsqueeze(1)
