"""Block quantisation to FP8 (e4m3) and SwiGLU, in the kernels' order of operations."""

import paddle
import paddle.nn.functional as F

from paddle_moe.reference.tensors import place_of

BLOCK = 128
FP8_MAX = 448.0
_POWERS_OF_TWO = [2.0**exponent for exponent in range(-33, 121)]


def num_blocks(width: int) -> int:
    return -(-width // BLOCK)


def to_fp8(values: paddle.Tensor) -> paddle.Tensor:
    # Paddle's own cast turns values just above the range into NaN.
    return values.clip(-FP8_MAX, FP8_MAX).astype("float8_e4m3fn")


def round_to(values: paddle.Tensor, dtype: paddle.dtype | str) -> paddle.Tensor:
    return values.astype(dtype).astype("float32")


def split_blocks(rows: paddle.Tensor) -> paddle.Tensor:
    """[rows, width] as float32 [rows, blocks, 128], a short last block padded with zeros."""
    width = rows.shape[1]
    rows = rows.astype("float32")
    if width % BLOCK:
        rows = F.pad(rows, [0, 0, 0, -width % BLOCK])
    return rows.reshape([0, num_blocks(width), BLOCK])


def quantize_blocks(blocks: paddle.Tensor, amax: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The FP8 codes and float32 scales of activation blocks whose largest magnitudes are `amax`."""
    # With a Python number, a product would lose the sign of zero and a division would multiply by the reciprocal.
    limit = paddle.full_like(amax, FP8_MAX)
    return to_fp8(blocks * limit / amax), amax / limit


def ue8m0_scales(amax: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The least powers of two that are at least `amax` / 448 and 1e-10, and their biased exponents as int64."""
    # Looked up, since `log2` and `pow` need not be exact. 448 * 2^119 is the last bound that float32 holds.
    powers = paddle.to_tensor(_POWERS_OF_TWO, "float32", place_of(amax))
    steps = paddle.bucketize(amax, powers[:-1] * FP8_MAX)
    return powers[steps], steps + (127 - 33)


def block_amax(blocks: paddle.Tensor) -> paddle.Tensor:
    return blocks.abs().max(axis=-1, keepdim=True).clip(min=1e-10)


def swiglu(gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    return up * gate / (1 + paddle.exp(-gate))
