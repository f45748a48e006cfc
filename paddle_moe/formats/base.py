"""What a weight format says about a stack of [out, in] matrices, in the plain layout that state dicts have."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import paddle

from paddle_moe import dispatch
from paddle_moe.checks import FP8
from paddle_moe.tensors import round_to

# Paddle saves FP8 as int8, and has few ops for it.
CODE_TYPES = (paddle.uint8, paddle.int8, FP8)

# A format's tensors by name. The first axis of each counts the matrices, and "weight" holds the codes.
Stack = dict[str, paddle.Tensor]


class TensorSpec(NamedTuple):
    shape: list[int]
    dtype: paddle.dtype


class Encoding(IntEnum):
    """Number formats. The values match those of the kernels' enum."""

    FP8 = 0
    FP8_UE8M0 = 1
    BF16 = 2
    INT8 = 3
    NVFP4 = 4
    MXFP4 = 5
    INT4 = 6
    FP8_CHANNEL = 7
    BF12 = 8


class WeightFormat(ABC):
    """A format is one subclass, and one entry of `FORMATS`.

    Attributes:
        encoding: Of the weights.
        input_encoding: Of the rows that they multiply.
        packed: The tensors that a GPU backend packs into one, which takes the name "weight".
    """

    name: str
    encoding: Encoding
    input_encoding = Encoding.BF16
    packed: tuple[str, ...] = ("weight",)

    def __init__(self) -> None:
        self.tensor_names = tuple(self.specs(0, 0))

    @abstractmethod
    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        """The tensors of one matrix, in the order in which kernels take them."""

    def _quantize(self, matrix: paddle.Tensor) -> Sequence[paddle.Tensor]:
        """Those tensors for a float32 matrix, in any shapes: the reference of the `quantize_weights` kernel."""
        raise NotImplementedError

    @abstractmethod
    def dequantize(self, stack: Stack) -> paddle.Tensor:
        """Float32 [matrices, rows, depth]."""

    def quantize(self, matrices: paddle.Tensor) -> Stack:
        """Quantise finite floats [matrices, rows, depth]."""
        count, rows, depth = matrices.shape
        tensors = dispatch.run("quantize_weights", self._quantize_each, matrices.detach(), int(self.encoding))
        specs = zip(self.specs(rows, depth).items(), tensors, strict=True)
        return {name: tensor.reshape([count, *spec.shape]) for (name, spec), tensor in specs}

    def _quantize_each(self, matrices: paddle.Tensor, encoding: int) -> list[paddle.Tensor]:
        each = [self._quantize(matrix.astype("float32")) for matrix in matrices]  # to bound the float32 copies
        return [paddle.concat(tensors) for tensors in zip(*each, strict=True)]

    def check_values(self, name: str, tensor: paddle.Tensor) -> None:  # noqa: B027
        """Refuse a tensor that has the right shape and dtype but cannot be this format's. `name` may have a prefix."""

    def round_activations(self, rows: paddle.Tensor, scale: paddle.Tensor | None = None) -> paddle.Tensor:
        """Round float32 rows as this format does before a GEMM. `scale` is that GEMM's entry of `activation_scales`."""
        return round_to(rows, "bfloat16")

    @property
    def calibrated(self) -> bool:
        """Whether a layer also holds `activation_scales`."""
        return self.input_encoding == Encoding.NVFP4

    def ordered(self, stack: Stack) -> list[paddle.Tensor]:
        """The tensors of a plain or a packed stack, as kernels take them."""
        return [stack[name] for name in self.tensor_names if name in stack]

    def cut(self, stack: Stack, axis: int, part: range) -> Stack:
        """Copies of some rows (axis 0) or columns (axis 1) of every matrix. `part` starts on a scale's block."""
        none, starts, stops = (self._specs_up_to(axis, end) for end in (0, part.start, part.stop))
        kept = dict(stack)
        for name, spec in none.items():
            if 0 in spec.shape:
                at = spec.shape.index(0)
                kept[name] = paddle.slice(stack[name], [at + 1], [starts[name].shape[at]], [stops[name].shape[at]])
        return {name: tensor.contiguous().clone() for name, tensor in kept.items()}

    def has_scales_across(self, axis: int) -> bool:
        """Whether a scale spans all rows (axis 0) or columns (axis 1), so that a part cannot be quantised alone."""
        return any(0 not in spec.shape for spec in self._specs_up_to(axis, 0).values())

    def _specs_up_to(self, axis: int, end: int) -> dict[str, TensorSpec]:
        return self.specs(1024, end) if axis else self.specs(end, 1024)
