"""Quantises float matrices into the tensors that other engines load."""

from collections.abc import Sequence

import paddle

from paddle_moe.checkpoints.matrix import Matrix, grid
from paddle_moe.checks import FP8
from paddle_moe.formats import FORMATS
from paddle_moe.formats.fp8 import BLOCK, FP8_MAX, to_fp8

WRITTEN_FORMATS = ("fp8", "nvfp4")

_LEAST_AMAX = 1e-4


def quantize_expert(weight_format: str, gate: Matrix, up: Matrix, down: Matrix) -> list[Matrix]:
    if weight_format == "fp8":
        return quantize_joined([gate, up]) + quantize_joined([down])
    # vLLM and SGLang apply gate's global scale to up too, so the two are quantised as one matrix.
    width, gate_up = gate.shape[0], paddle.concat([gate.decode(), up.decode()])
    both = Matrix(gate.name, "nvfp4", (2 * width, gate.shape[1]), _quantized("nvfp4", gate_up))
    halves = [both.cut(0, range(start, start + width)) for start in (0, width)]
    return [*halves, down._replace(kind="nvfp4", tensors=_quantized("nvfp4", down.decode()))]


def _quantized(weight_format: str, matrix: paddle.Tensor) -> tuple[paddle.Tensor, ...]:
    stack = FORMATS[weight_format].quantize(matrix.unsqueeze(0))
    return tuple(tensor.reshape([tensor.shape[1], -1]) for tensor in stack.values())


def quantize_joined(matrices: Sequence[Matrix]) -> list[Matrix]:
    """Block FP8 for matrices that an engine may join into one."""
    if all(size % BLOCK == 0 for matrix in matrices for size in matrix.shape):
        pairs = [list(_quantized("fp8", matrix.tensors[0])) for matrix in matrices]
    else:
        # Engines disagree on which weights the scales of short blocks cover, so all blocks get the same one.
        weights = [matrix.decode() for matrix in matrices]
        scale = max(_LEAST_AMAX, *(weight.abs().max().item() for weight in weights)) / FP8_MAX
        pairs = [
            [
                to_fp8(weight / scale).view("uint8"),
                paddle.full(grid(matrix.shape, (BLOCK, BLOCK)), scale, "float32", device=weight.place),
            ]
            for matrix, weight in zip(matrices, weights, strict=True)
        ]
    return [matrix._replace(kind="fp8", tensors=tuple(pair)) for matrix, pair in zip(matrices, pairs, strict=True)]


def joined(gate: Matrix, up: Matrix) -> Matrix:
    """Join two matrices by their rows. In NVFP4 they must have the same global scale."""
    codes, scales = (paddle.concat([gate.tensors[at], up.tensors[at]]) for at in range(2))
    return gate._replace(shape=(2 * gate.shape[0], gate.shape[1]), tensors=(codes, scales, *gate.tensors[2:]))


def named_tensors(name: str, matrix: Matrix) -> dict[str, paddle.Tensor]:
    """On the CPU, and named as in `transformers`' block FP8 or in compressed-tensors' NVFP4."""
    codes, scales, *overall = (tensor.contiguous().cpu() for tensor in matrix.tensors)
    if matrix.kind == "fp8":
        return {f"{name}.weight": codes.view(FP8), f"{name}.weight_scale_inv": scales}
    return {
        f"{name}.weight_packed": codes,
        f"{name}.weight_scale": scales.view(FP8),
        f"{name}.weight_global_scale": overall[0].reciprocal().reshape([1]),
    }
