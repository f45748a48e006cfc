"""Weight formats: how experts are stored, and the arithmetic that the name stands for."""

from typing import NamedTuple

import paddle

from paddle_moe import dispatch
from paddle_moe.checks import FP8
from paddle_moe.reference import fp8, fp8_weights


class TensorSpec(NamedTuple):
    shape: list[int]
    dtype: paddle.dtype


# Paddle saves FP8 as int8, and has few ops for it.
CODE_TYPES = (paddle.uint8, paddle.int8, FP8)

# The tensors of some experts, each with the experts on its first axis, in the order of their format's `names`.
Experts = tuple[paddle.Tensor, ...]


def quantize_fp8(weights: paddle.Tensor) -> list[paddle.Tensor]:
    """The uint8 codes of float [matrices, rows, depth], and a float32 scale for each 128 x 128 block."""
    with paddle.no_grad():
        return dispatch.run("quantize_weights", fp8_weights.quantize, weights)


class Fp8Format:
    """E4M3 weights in 128 x 128 blocks and activations in 1 x 128 blocks, with float32 scales.

    Gate and up each start a block of their own, whatever their width.
    """

    name = "fp8"
    names = ("up_gate_proj_weight", "up_gate_proj_weight_scale_inv", "down_proj_weight", "down_proj_weight_scale_inv")

    def specs(self, count: int, hidden: int, width: int) -> list[TensorSpec]:
        hidden_blocks, width_blocks = fp8.num_blocks(hidden), fp8.num_blocks(width)
        return [
            TensorSpec([count, 2 * width, hidden], paddle.uint8),
            TensorSpec([count, 2 * width_blocks, hidden_blocks], paddle.float32),
            TensorSpec([count, hidden, width], paddle.uint8),
            TensorSpec([count, hidden_blocks, width_blocks], paddle.float32),
        ]

    def quantize(self, gate_up: paddle.Tensor, down: paddle.Tensor) -> Experts:
        count, hidden, width = down.shape
        codes, scales = quantize_fp8(gate_up.reshape([2 * count, width, hidden]))
        return codes.reshape(gate_up.shape), scales.reshape([count, -1, scales.shape[2]]), *quantize_fp8(down)

    def dequantize(self, experts: Experts, index: int) -> tuple[paddle.Tensor, paddle.Tensor]:
        """One expert's float32 gate-up [2 * width, hidden] and down [hidden, width] matrices."""
        gate_up, gate_up_scale, down, down_scale = (tensor[index : index + 1] for tensor in experts)
        _, hidden, width = down.shape
        halves = gate_up.reshape([2, width, hidden]), gate_up_scale.reshape([2, -1, fp8.num_blocks(hidden)])
        return fp8_weights.dequantize(*halves).reshape([2 * width, hidden]), fp8_weights.dequantize(down, down_scale)[0]

    def round_activations(self, rows: paddle.Tensor) -> paddle.Tensor:
        """Float32 rows as a product sees them."""
        blocks = fp8.split_blocks(rows)
        codes, scales = fp8.quantize_blocks(blocks, fp8.block_amax(blocks))
        return (codes.astype("float32") * scales).flatten(1)[:, : rows.shape[1]]


WeightFormat = Fp8Format
FORMATS = {weight_format.name: weight_format for weight_format in [Fp8Format()]}
