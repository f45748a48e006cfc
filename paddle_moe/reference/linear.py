"""A linear layer in any weight format."""

from collections.abc import Callable

import paddle

from paddle_moe.dispatch import Backend
from paddle_moe.formats import Stack, WeightFormat
from paddle_moe.tensors import shaped_like, token_rows


def _product(tokens: paddle.Tensor, weight_format: WeightFormat, matrix: Stack) -> paddle.Tensor:
    values = weight_format.dequantize({name: tensor.unsqueeze(0) for name, tensor in matrix.items()})[0]
    return paddle.matmul(weight_format.round_activations(tokens), values, transpose_y=True)


def linear(
    x: paddle.Tensor,
    weight_format: WeightFormat,
    matrix: Stack,
    bias: paddle.Tensor | None,
    backend: Backend,
    product: Callable[..., paddle.Tensor] = _product,
) -> paddle.Tensor:
    """`matrix` is a stack without its first axis."""
    result = product(token_rows(x), weight_format, matrix)
    return shaped_like(result if bias is None else result + bias, x).astype(x.dtype)
