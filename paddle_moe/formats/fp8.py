"""E4M3 weights in 128 x 128 blocks and activations in 1 x 128 blocks, in the kernels' order of operations.

A value is its code times its block's float32 scale.
"""

import paddle
import paddle.nn.functional as F

from paddle_moe.formats.base import Encoding, Stack, TensorSpec, WeightFormat
from paddle_moe.tensors import look_up, place_of

BLOCK = 128
FP8_MAX = 448.0
_POWERS_OF_TWO = [2.0**exponent for exponent in range(-33, 121)]
_LEAST_WEIGHT_AMAX = 1e-4
_MAGNITUDES = [code / 512 if code < 8 else (8 + code % 8) * 2.0 ** (code // 8 - 10) for code in range(127)] + [0.0]
_CODE_VALUES = _MAGNITUDES + [-magnitude for magnitude in _MAGNITUDES]
_CODE_DIVISORS = ([1.0] * 127 + [0.0]) * 2


def num_blocks(width: int) -> int:
    return -(-width // BLOCK)


def to_fp8(values: paddle.Tensor) -> paddle.Tensor:
    # Paddle's own cast turns values just above the range into NaN.
    return values.clip(-FP8_MAX, FP8_MAX).astype("float8_e4m3fn")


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


def code_values(codes: paddle.Tensor) -> paddle.Tensor:
    """The bytes of e4m3 codes as float32."""
    if isinstance(codes, paddle.Tensor):
        return codes.view("float8_e4m3fn").astype("float32")
    codes = codes.astype("uint8")
    # A static graph has no views, and a saved one cannot hold a NaN constant: NaN's codes give 0 / 0.
    return look_up(_CODE_VALUES, codes) / look_up(_CODE_DIVISORS, codes)


def dequantize(codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    count, rows, depth = codes.shape
    values = code_values(codes) if codes.dtype in (paddle.uint8, paddle.int8) else codes
    # Paddle broadcasts quickly only along the last axis.
    row_scales = scales.unsqueeze(2).tile([1, 1, BLOCK, 1]).flatten(1, 2)[:, :rows].reshape([count * rows, -1, 1])
    return (split_blocks(values.flatten(0, 1)) * row_scales).reshape([count, rows, -1])[:, :, :depth]


def product(rows: paddle.Tensor, codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    """Float32 rows times one transposed matrix."""
    return paddle.matmul(rows, dequantize(codes.unsqueeze(0), scales.unsqueeze(0))[0], transpose_y=True)


class Fp8(WeightFormat):
    name = "fp8"
    encoding = input_encoding = Encoding.FP8
    packed = ()

    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        scales = TensorSpec([num_blocks(rows), num_blocks(depth)], paddle.float32)
        return {"weight": TensorSpec([rows, depth], paddle.uint8), "weight_scale_inv": scales}

    def _quantize(self, matrix: paddle.Tensor) -> list[paddle.Tensor]:
        rows, depth = matrix.shape
        if rows % BLOCK or depth % BLOCK:
            matrix = F.pad(matrix, [0, -rows % BLOCK, 0, -depth % BLOCK])
        blocks = matrix.reshape([num_blocks(rows), BLOCK, num_blocks(depth), BLOCK])
        amax = blocks.abs().max(axis=3, keepdim=True).max(axis=1, keepdim=True).clip(min=_LEAST_WEIGHT_AMAX)
        amax, limit = self._block_range(amax), paddle.full_like(amax, FP8_MAX)
        return [to_fp8((blocks * (limit / amax)).reshape(matrix.shape)[:rows, :depth]).view("uint8"), amax / limit]

    def dequantize(self, stack: Stack) -> paddle.Tensor:
        return dequantize(stack["weight"], stack["weight_scale_inv"])

    def quantize_activations(self, rows: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
        """Codes [rows, blocks, 128] and scales [rows, blocks, 1]."""
        blocks = split_blocks(rows)
        return quantize_blocks(blocks, self._block_range(block_amax(blocks)))

    def round_activations(self, rows: paddle.Tensor, scale: paddle.Tensor | None = None) -> paddle.Tensor:
        codes, scales = self.quantize_activations(rows)
        return (codes.astype("float32") * scales).flatten(1)[:, : rows.shape[1]]

    def _block_range(self, amax: paddle.Tensor) -> paddle.Tensor:
        return amax


class Fp8Ue8m0(Fp8):
    """`fp8` with every scale rounded up to a power of two. The weights' scales are still stored as float32."""

    name = "fp8_ue8m0"
    encoding = input_encoding = Encoding.FP8_UE8M0

    def check_values(self, name: str, tensor: paddle.Tensor) -> None:
        if name.endswith("scale_inv") and (tensor.cpu().numpy().view("uint32") & 0x807FFFFF).any():
            raise ValueError(f'{name} must hold powers of two: the state dict is for "fp8", not for "{self.name}".')

    def _block_range(self, amax: paddle.Tensor) -> paddle.Tensor:
        return ue8m0_scales(amax)[0] * FP8_MAX
