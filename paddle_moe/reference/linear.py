"""A linear layer in any weight format."""

from collections.abc import Callable
from typing import NamedTuple

import paddle

from paddle_moe.dispatch import Backend
from paddle_moe.formats import WeightFormat
from paddle_moe.reference.decoder import Fusion, epilogue, in_16_bits, prologue


class LoadedMatrix(NamedTuple):
    """A matrix in the layout of its backend. On a GPU, it and the bias have a multiple of 8 rows."""

    weight_format: WeightFormat
    backend: Backend
    tensors: list[paddle.Tensor]
    bias: paddle.Tensor | None
    out_features: int
    batch_invariant: bool = False


def _product(tokens: paddle.Tensor, matrix: LoadedMatrix) -> paddle.Tensor:
    kind = matrix.weight_format
    stack = {name: tensor.unsqueeze(0) for name, tensor in zip(kind.tensor_names, matrix.tensors, strict=True)}
    return paddle.matmul(kind.round_activations(tokens), kind.dequantize(stack)[0], transpose_y=True)


def linear(
    x: paddle.Tensor,
    matrix: LoadedMatrix,
    fusion: Fusion,
    product: Callable[..., paddle.Tensor] = _product,
    prologue: Callable[..., paddle.Tensor] = prologue,
    epilogue: Callable[..., paddle.Tensor] = epilogue,
) -> paddle.Tensor:
    return epilogue(product(in_16_bits(prologue(x, fusion), x), matrix), matrix.bias, x, fusion)
