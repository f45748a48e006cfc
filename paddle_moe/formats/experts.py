"""Experts in any format: a stack of gate and up matrices, and a stack of down matrices."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import paddle

from paddle_moe.checks import FP8
from paddle_moe.formats.base import Stack, TensorSpec, WeightFormat

_PREFIXES = "up_gate_proj_", "down_proj_"


class Experts(NamedTuple):
    """Tensors, or their specs, with the experts on the first axis.

    Gate and up are two matrices that share no scale. In each tensor, gate has the first half of axis 1. Beside the
    format's tensors, both stacks may have a bf16 "bias" for each row.
    """

    gate_up: dict[str, Any]
    down: dict[str, Any]

    @classmethod
    def among(cls, named: Mapping[str, Any], prefix: str = "") -> "Experts":
        """The inverse of `named`. It leaves other names out."""
        starts = (prefix + own for own in _PREFIXES)
        return cls(*({key.removeprefix(at): named[key] for key in named if key.startswith(at)} for at in starts))

    @classmethod
    def names(cls, weight_format: WeightFormat) -> list[str]:
        """Of the routed experts' tensors in a state dict."""
        return list(cls.specs(weight_format, 0, 0, 0).named())

    @classmethod
    def specs(cls, weight_format: WeightFormat, count: int, hidden: int, width: int, biased: bool = False) -> "Experts":
        def stacked(halves: int, rows: int, depth: int) -> dict[str, TensorSpec]:
            bias = {"bias": TensorSpec([rows], paddle.bfloat16)} if biased else {}
            specs = (weight_format.specs(rows, depth) | bias).items()
            return {name: TensorSpec([count, halves * shape[0], *shape[1:]], dtype) for name, (shape, dtype) in specs}

        return cls(stacked(2, width, hidden), stacked(1, hidden, width))

    @classmethod
    def quantize(cls, weight_format: WeightFormat, gate_up: paddle.Tensor, down: paddle.Tensor) -> "Experts":
        """From floats [experts, 2 * width, hidden] and [experts, hidden, width]."""
        count, hidden, width = down.shape
        halves = weight_format.quantize(gate_up.detach().reshape([2 * count, width, hidden]))
        return cls(_regrouped(halves, count), weight_format.quantize(down))

    def with_biases(self, gate_up: paddle.Tensor, down: paddle.Tensor, width: range) -> "Experts":
        """These are some channels of experts whose whole float biases are given."""
        biases = bias_part(gate_up, False, width), bias_part(down, True, width)
        return Experts(*(stack | {"bias": bias} for stack, bias in zip(self, biases, strict=True)))

    def named(self, prefix: str = "") -> dict[str, Any]:
        """As in a state dict."""
        stacks = zip(_PREFIXES, self, strict=True)
        return {prefix + own + name: value for own, stack in stacks for name, value in stack.items()}

    def map(self, function: Callable[[Any], Any]) -> "Experts":
        return Experts(*({name: function(value) for name, value in stack.items()} for stack in self))

    def dequantize(self, weight_format: WeightFormat, index: int) -> tuple[paddle.Tensor, paddle.Tensor]:
        """One expert's float32 gate-up [2 * width, hidden] and down [hidden, width] matrices."""

        def own(tensor: paddle.Tensor) -> paddle.Tensor:
            traced_fp8 = tensor.dtype == FP8 and not isinstance(tensor, paddle.Tensor)  # which cannot be sliced
            return (tensor.astype("bfloat16") if traced_fp8 else tensor)[index : index + 1]

        gate_up, down = self.map(own)
        return weight_format.dequantize(_regrouped(gate_up, 2)).flatten(0, 1), weight_format.dequantize(down)[0]

    def cut(self, weight_format: WeightFormat, width: range) -> "Experts":
        """A copy of some channels of every expert. It comes before `with_biases`."""
        count = len(self.down["weight"])
        halves = weight_format.cut(_regrouped(self.gate_up, 2 * count), 0, width)
        return Experts(_regrouped(halves, count), weight_format.cut(self.down, 1, width))


def bias_part(bias: paddle.Tensor, is_down: bool, width: range) -> paddle.Tensor:
    """What some channels keep of a stack's whole float biases. Only the first part adds down's."""
    if is_down:
        part = paddle.zeros_like(bias) if width.start else bias.detach()
    else:
        halves = bias.detach().reshape([len(bias), 2, -1])[:, :, width.start : width.stop].contiguous()
        part = halves.reshape([len(bias), -1])
    return part.astype("bfloat16").clone()


def _regrouped(stack: Stack, count: int) -> Stack:
    return {name: tensor.reshape([count, -1, *tensor.shape[2:]]) for name, tensor in stack.items()}
