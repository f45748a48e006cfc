"""NVFP4: a value is an e2m1 code, times an e4m3 scale that 16 values share, over a global scale.

The order of operations is the kernels', so that both give the same bits.
"""

import paddle

from paddle_moe.formats.base import Encoding, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.fp8 import FP8_MAX, code_values, to_fp8
from paddle_moe.formats.groups import join_nibbles, sign_bits
from paddle_moe.tensors import look_up

BLOCK = 16
FP4_MAX = 6.0
LEAST_MULTIPLIER = 1e-30
_MAGNITUDES = [0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0]
_VALUES = _MAGNITUDES + [-magnitude for magnitude in _MAGNITUDES]
_BYTE_VALUES = [[_VALUES[byte % 16], _VALUES[byte // 16]] for byte in range(256)]
_LARGEST_SCALE_CODE = 0x7E
# The scales that the weight quantiser tries, in e4m3 steps from amax / 6. Further ones almost never win.
_SEARCH_STEPS = (0, -2, -1, 1, 2, 3, 4, 5, 6)
# Values searched at once. With more, the temporaries leave the cache and the allocator maps fresh pages for each.
_SEARCH_SLAB = 1 << 18


def _blocks(rows: paddle.Tensor) -> paddle.Tensor:
    return rows.astype("float32").reshape([0, rows.shape[1] // BLOCK, BLOCK])


def round_magnitudes(magnitudes: paddle.Tensor) -> paddle.Tensor:
    """To the nearest e2m1 value, ties to even: float32 rounds a sum with 2^23 steps to whole steps."""
    magnitudes = magnitudes.clip(max=FP4_MAX)
    steps = (magnitudes * 0.5).floor().clip(0.5, 2.0) * 2.0**23
    return (magnitudes + steps) - steps


def _amax_scales(magnitudes: paddle.Tensor, global_scale: paddle.Tensor) -> paddle.Tensor:
    amax = magnitudes.max(axis=2, keepdim=True)
    return to_fp8(global_scale * (amax / paddle.full_like(amax, FP4_MAX)))


def _levels(magnitudes: paddle.Tensor, scales: paddle.Tensor, global_scale: paddle.Tensor) -> paddle.Tensor:
    return round_magnitudes(magnitudes * paddle.where(scales > 0, global_scale / scales, paddle.zeros_like(scales)))


def codes_of(levels: paddle.Tensor, blocks: paddle.Tensor) -> paddle.Tensor:
    """uint8 [rows, width / 2] for e2m1 magnitudes, with the signs of `blocks`."""
    magnitudes = paddle.minimum(paddle.minimum(2 * levels, levels + 2), levels * 0.5 + 4)
    return join_nibbles((magnitudes + 8 * sign_bits(blocks)).flatten(1))


def quantize_rows(rows: paddle.Tensor, global_scale: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """uint8 codes [rows, width / 2] and e4m3 scales [rows, width / 16]. `global_scale` is [1] or [rows]."""
    blocks, global_scale = _blocks(rows), global_scale.reshape([-1, 1, 1])
    scales = _amax_scales(blocks.abs(), global_scale).astype("float32")
    return codes_of(_levels(blocks.abs(), scales, global_scale), blocks), to_fp8(scales.squeeze(2))


def dequantize_rows(codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    """Codes [rows, width / 2] times their float32 block scales."""
    values = look_up(_BYTE_VALUES, codes).reshape([0, scales.shape[1], BLOCK])
    return (values * scales.unsqueeze(2)).flatten(1)


def product(rows: paddle.Tensor, codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    """Float32 rows times one transposed matrix, without its global scale. The block scales are uint8 or float32."""
    scales = code_values(scales) if scales.dtype == paddle.uint8 else scales
    return paddle.matmul(rows, dequantize_rows(codes, scales), transpose_y=True)


def round_rows(rows: paddle.Tensor, multiplier: paddle.Tensor) -> paddle.Tensor:
    """Float32 rows after a trip through NVFP4 with the global scale 1 / `multiplier`."""
    blocks, multiplier = _blocks(rows), multiplier.clip(min=LEAST_MULTIPLIER)
    scales = _amax_scales(blocks.abs(), multiplier.reciprocal()).astype("float32")
    return (blocks.sign() * _levels(blocks.abs(), scales, multiplier.reciprocal()) * scales * multiplier).flatten(1)


def _search_scales(magnitudes: paddle.Tensor, global_scale: paddle.Tensor) -> paddle.Tensor:
    """The code of the scale that leaves each block the least squared error; the first tried wins a tie."""
    first_try = _amax_scales(magnitudes, global_scale).view("uint8").astype("int32")
    targets, best, least = magnitudes * global_scale, first_try, None
    for step in _SEARCH_STEPS:
        codes = (first_try + step).clip(0, _LARGEST_SCALE_CODE)
        scales = code_values(codes.astype("uint8"))
        errors = (_levels(magnitudes, scales, global_scale) * scales - targets).square()
        first, *others = paddle.unbind(errors.transpose([2, 0, 1]))
        error = sum(others, first).unsqueeze(2)  # in order
        if least is not None:
            best, error = paddle.where(error < least, codes, best), paddle.minimum(error, least)
        least = error
    return best.astype("uint8")


class Nvfp4(WeightFormat):
    """As in ModelOpt's checkpoints, a value is e2m1(weight) * e4m3(weight_scale) * weight_scale_2.

    The even code is a byte's low half, and block scales are not swizzled. `weight_scale_2` is amax / 2688, the
    reciprocal of compressed-tensors' `weight_global_scale`. Activations are bf16.
    """

    name = "nvfp4"
    encoding = Encoding.NVFP4
    packed = ("weight", "weight_scale")

    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        codes, scales = (TensorSpec([rows, depth // size], paddle.uint8) for size in (2, BLOCK))
        return {"weight": codes, "weight_scale": scales, "weight_scale_2": TensorSpec([1], paddle.float32)}

    def _quantize(self, matrix: paddle.Tensor) -> list[paddle.Tensor]:
        blocks = _blocks(matrix)
        magnitudes = blocks.abs()
        amax = magnitudes.max().reshape([1])
        limit = paddle.full_like(amax, FP4_MAX * FP8_MAX)
        amax = paddle.where(amax > LEAST_MULTIPLIER, amax, limit)
        rows = max(1, _SEARCH_SLAB // matrix.shape[1])
        slabs = (magnitudes[start : start + rows] for start in range(0, matrix.shape[0], rows))
        scales = paddle.concat([_search_scales(slab, limit / amax) for slab in slabs])
        return [codes_of(_levels(magnitudes, code_values(scales), limit / amax), blocks), scales, amax / limit]

    def dequantize(self, stack: Stack) -> paddle.Tensor:
        values = dequantize_rows(stack["weight"].flatten(0, 1), code_values(stack["weight_scale"].flatten(0, 1)))
        return values.reshape([*stack["weight"].shape[:2], -1]) * stack["weight_scale_2"].unsqueeze(2)

    def check_values(self, name: str, tensor: paddle.Tensor) -> None:
        if name.endswith("weight_scale") and ((tensor.cpu().numpy() & 0x7F) == 0x7F).any():
            raise ValueError(f"{name} must be finite, not NaN")


class Nvfp4W4a4(Nvfp4):
    """`nvfp4` whose activations are rounded to NVFP4 too.

    Beside its experts a layer holds `activation_scales`, float32 [2]: amax / 2688 (ModelOpt's `input_scale`) of the
    tokens and of the SwiGLU's output. They serve all experts, the shared one too, so each is the largest of theirs.
    """

    name = "nvfp4_w4a4"
    input_encoding = Encoding.NVFP4

    def round_activations(self, rows: paddle.Tensor, scale: paddle.Tensor | None = None) -> paddle.Tensor:
        return round_rows(rows, scale)
