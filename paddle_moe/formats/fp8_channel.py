"""E4M3 weights with a float32 scale for each row. Activations are `fp8`'s, so it runs on the same FP8 products."""

import paddle

from paddle_moe.formats.base import Encoding, Stack, TensorSpec
from paddle_moe.formats.fp8 import FP8_MAX, Fp8, code_values, to_fp8

_LEAST_AMAX = 1e-30


class Fp8Channel(Fp8):
    name = "fp8_channel"
    encoding = Encoding.FP8_CHANNEL

    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        return super().specs(rows, depth) | {"weight_scale_inv": TensorSpec([rows], paddle.float32)}

    def _quantize(self, matrix: paddle.Tensor) -> list[paddle.Tensor]:
        amax = matrix.abs().max(axis=1, keepdim=True).clip(min=_LEAST_AMAX)
        scales = amax / paddle.full_like(amax, FP8_MAX)
        return [to_fp8(matrix / scales).view("uint8"), scales]

    def dequantize(self, stack: Stack) -> paddle.Tensor:
        return code_values(stack["weight"]) * stack["weight_scale_inv"].unsqueeze(2)
