"""Signed 8-bit weights with a float32 scale for each row. A value is its code times its scale. Activations are bf16."""

import paddle

from paddle_moe.formats.base import Encoding, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.groups import round_to_whole

INT8_MAX = 127.0
_LEAST_AMAX = 1e-30


class Int8(WeightFormat):
    name = "int8"
    encoding = Encoding.INT8

    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec([rows, depth], paddle.int8), "weight_scale": TensorSpec([rows], paddle.float32)}

    def _quantize(self, matrix: paddle.Tensor) -> list[paddle.Tensor]:
        amax = matrix.abs().max(axis=1, keepdim=True).clip(min=_LEAST_AMAX)
        scales = amax / paddle.full_like(amax, INT8_MAX)
        return [round_to_whole(matrix / scales).astype("int8"), scales]

    def dequantize(self, stack: Stack) -> paddle.Tensor:
        return stack["weight"].astype("float32") * stack["weight_scale"].unsqueeze(2)


def product(rows: paddle.Tensor, codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    """Float32 rows times one transposed matrix."""
    return paddle.matmul(rows, codes.astype("float32"), transpose_y=True) * scales.astype("float32")
