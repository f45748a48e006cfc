"""A matrix in its checkpoint's number format, in one layout whichever tool wrote it."""

import math
from collections.abc import Callable
from typing import NamedTuple

import paddle

from paddle_moe import places
from paddle_moe.backends.finite import check_finite, largest_magnitude
from paddle_moe.formats import fp8, int4, mxfp4, nvfp4
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.formats.groups import GROUP, NIBBLES
from paddle_moe.tensors import look_up

# The rows and columns of weights that one entry of a tensor covers. None stands for all of them.
Cell = tuple[int | None, int | None]

_GROUP = -1  # in a cell: as many columns as the tensor's shape implies
_EXPONENT_VALUES = [2.0 ** (exponent - 127) for exponent in range(255)] + [math.nan]


class Kind(NamedTuple):
    """A stored number format. One that is named like a weight format has the same tensors, so they load unchanged."""

    cells: tuple[Cell, ...]  # of each tensor
    decode: Callable[..., paddle.Tensor]
    e4m3: int | None = None  # which tensor holds e4m3 codes, as uint8


def exponent_values(exponents: paddle.Tensor) -> paddle.Tensor:
    """uint8 E8M0 codes as float32."""
    with places.as_default(exponents.place):
        return look_up(_EXPONENT_VALUES, exponents)


def _grouped(codes: paddle.Tensor, scales: paddle.Tensor, zeros: paddle.Tensor) -> paddle.Tensor:
    levels = codes.astype("float32").reshape([*scales.shape, -1]) - zeros.astype("float32").unsqueeze(2)
    return (levels * scales.unsqueeze(2)).flatten(1)


_FP8 = Kind(((1, 1), (BLOCK, BLOCK)), lambda codes, scales: fp8.dequantize(codes[None], scales[None])[0], 0)

KINDS = {
    "bf16": Kind(((1, 1),), lambda weight: weight.astype("float32")),  # fp16 and float32 too, in their own dtypes
    "fp8": _FP8,
    "fp8_ue8m0": _FP8,
    "nvfp4": Kind(
        ((1, 2), (1, nvfp4.BLOCK), (None, None)),
        lambda codes, scales, overall: nvfp4.dequantize_rows(codes, fp8.code_values(scales)) * overall,
        1,
    ),
    "int8": Kind(((1, 1), (1, None)), lambda codes, scales: codes.astype("float32") * scales),
    "fp8_channel": Kind(((1, 1), (1, None)), lambda codes, scales: fp8.code_values(codes) * scales, 0),
    # Four-bit codes have the even element in a byte's low half. MXFP4's scales are E8M0 codes.
    "mxfp4": Kind(((1, 2), (1, GROUP)), mxfp4.dequantize_rows),
    "int4": Kind(
        ((1, 2), (1, GROUP), (1, None), (1, GROUP)),
        lambda codes, scales, of_rows, zeros: int4.scaled_levels(codes, scales, zeros) * of_rows,
    ),
    # Unsigned codes, scales and uint8 zero points, in groups whose size divides 128.
    "int4_group": Kind(
        ((1, 2), (1, _GROUP), (1, _GROUP)), lambda codes, *others: _grouped(look_up(NIBBLES, codes), *others)
    ),
    "int8_group": Kind(((1, 1), (1, _GROUP), (1, _GROUP)), _grouped),
}


def grid(shape: tuple[int, int], cell: Cell) -> list[int]:
    """The shape of a tensor whose entries cover a matrix."""
    return [math.ceil(size / step) if step else 1 for size, step in zip(shape, cell, strict=True)]


class Matrix(NamedTuple):
    """[out, in]. Each tensor has two axes: the codes come first, and scales are float32 unless a format says otherwise.

    Attributes:
        name: Its file and name, for an error message.
        kind: A key of `KINDS`.
    """

    name: str
    kind: str
    shape: tuple[int, int]
    tensors: tuple[paddle.Tensor, ...]

    def cut(self, axis: int, part: range) -> "Matrix":
        """Some rows (axis 0) or columns (axis 1), as views. They must start where the scales' blocks do."""
        tensors = []
        for tensor, cell in zip(self.tensors, KINDS[self.kind].cells, strict=True):
            if step := self.shape[1] // tensor.shape[1] if cell[axis] == _GROUP else cell[axis]:
                if part.start % step:
                    raise ValueError(
                        f"{self.name} has scales for blocks of {step}, so it cannot be cut at {part.start}"
                    )
                entries = slice(part.start // step, math.ceil(part.stop / step))
                tensor = tensor[:, entries] if axis else tensor[entries]
            tensors.append(tensor)
        shape = (self.shape[0], len(part)) if axis else (len(part), self.shape[1])
        return self._replace(shape=shape, tensors=tuple(tensors))

    def load(self, place: paddle.base.core.Place | None = None) -> "Matrix":
        """The same on `place` or the default device, checked to be finite. On the CPU it may be a view of its file."""
        place = place or places.default_place()
        with places.as_default(self.tensors[0].place):
            stored = [tensor.contiguous() for tensor in self.tensors]
        if (codes := KINDS[self.kind].e4m3) is not None and largest_magnitude(stored[codes]) == 0x7F:
            raise ValueError(f"{self.name} must be finite, but has a NaN")
        with places.as_default(place):
            tensors = tuple(places.moved(tensor, place) for tensor in stored)
            for tensor in tensors:
                if tensor.is_floating_point():
                    check_finite(self.name, tensor)
        return self._replace(tensors=tensors)

    def decode(self) -> paddle.Tensor:
        """Its values in float32."""
        with places.as_default(self.tensors[0].place):
            return KINDS[self.kind].decode(*(tensor.contiguous() for tensor in self.tensors))
