"""bf16 weights and activations."""

import paddle

from paddle_moe import places
from paddle_moe.formats.base import Encoding, Stack, TensorSpec, WeightFormat


class Bf16(WeightFormat):
    name = "bf16"
    encoding = Encoding.BF16

    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        return {"weight": TensorSpec([rows, depth], paddle.bfloat16)}

    def quantize(self, matrices: paddle.Tensor) -> Stack:
        with places.as_default(matrices.place):
            is_bf16, matrices = matrices.dtype == paddle.bfloat16, matrices.detach()
            return {"weight": matrices.clone() if is_bf16 else matrices.astype("bfloat16")}

    def dequantize(self, stack: Stack) -> paddle.Tensor:
        return stack["weight"].astype("float32")
