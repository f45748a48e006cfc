"""Block quantisation to FP8 (e4m3) and SwiGLU, in the kernels' order of operations."""

import paddle
import paddle.nn.functional as F

BLOCK = 128
FP8_MAX = 448.0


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
    # Dividing by a Python number would multiply by its reciprocal.
    return to_fp8(blocks * FP8_MAX / amax), amax / paddle.full_like(amax, FP8_MAX)


def block_amax(blocks: paddle.Tensor) -> paddle.Tensor:
    return blocks.abs().max(axis=-1, keepdim=True).clip(min=1e-10)


def swiglu(gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    return up * gate / (1 + paddle.exp(-gate))
