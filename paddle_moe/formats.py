"""Weight formats: how experts are stored, and the arithmetic that the name stands for.

Everything here is the plain layout of a state dict, which is the same on every backend. Matrices are [out, in], and
gate rows come before up rows.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from enum import IntEnum
from typing import Any, NamedTuple

import paddle

from paddle_moe import dispatch, extension, places
from paddle_moe.checks import FP8
from paddle_moe.finite import check_finite
from paddle_moe.reference import fp8, fp8_weights, int8, nvfp4


class TensorSpec(NamedTuple):
    shape: list[int]
    dtype: paddle.dtype


# Paddle saves FP8 as int8, and has few ops for it.
CODE_TYPES = (paddle.uint8, paddle.int8, FP8)

# The tensors of some experts, each with the experts on its first axis, in the order of their format's `names`.
Experts = tuple[paddle.Tensor, ...]


class Encoding(IntEnum):
    """A format's weights, as the kernels number them."""

    FP8 = 0
    FP8_UE8M0 = 1
    BF16 = 2
    INT8 = 3
    NVFP4 = 4


class WeightFormat(ABC):
    """The first half of `names` belongs to gate and up, and the second half, in the same order, to down.

    In every gate-up tensor, the first half of axis 1 is gate's and the second is up's.

    Attributes:
        calibrated: Whether a layer also holds `activation_scales`.
    """

    name: str
    names: tuple[str, ...]
    encoding: Encoding
    calibrated = False

    @abstractmethod
    def _matrix_specs(self, rows: int, depth: int) -> list[TensorSpec]:
        """Of one projection of one expert."""

    @abstractmethod
    def _quantize(self, matrices: paddle.Tensor) -> list[paddle.Tensor]:
        """The tensors of float [matrices, rows, depth]."""

    @abstractmethod
    def _dequantize(self, *tensors: paddle.Tensor) -> paddle.Tensor:
        """The inverse, in float32."""

    def specs(self, count: int, hidden: int, width: int) -> list[TensorSpec]:
        """Of `count` experts that are `width` channels wide."""
        return [
            TensorSpec([count, halves * spec.shape[0], *spec.shape[1:]], spec.dtype)
            for halves, rows, depth in ((2, width, hidden), (1, hidden, width))
            for spec in self._matrix_specs(rows, depth)
        ]

    def quantize(self, gate_up: paddle.Tensor, down: paddle.Tensor) -> Experts:
        """From float [experts, 2 * width, hidden] and [experts, hidden, width]. Gate and up share no scale."""
        with places.as_default(down.place):
            check_finite("The gate and up weights", gate_up)
            check_finite("The down weights", down)
        return self._quantize_experts(gate_up, down)

    def _quantize_experts(self, gate_up: paddle.Tensor, down: paddle.Tensor) -> Experts:
        count, hidden, width = down.shape
        with paddle.no_grad(), places.as_default(down.place):
            tensors = *self._quantize(gate_up.reshape([2 * count, width, hidden])), *self._quantize(down)
            specs = self.specs(count, hidden, width)
            return tuple(tensor.reshape(spec.shape) for tensor, spec in zip(tensors, specs, strict=True))

    def quantize_for_export(self, gate_up: paddle.Tensor, down: paddle.Tensor) -> Experts:
        """The same, within what other engines can load, and unchecked."""
        return self._quantize_experts(gate_up, down)

    def dequantize(self, experts: Experts, index: int) -> tuple[paddle.Tensor, paddle.Tensor]:
        """One expert's float32 gate-up [2 * width, hidden] and down [hidden, width] matrices."""
        if experts[0].dtype == FP8 and not isinstance(experts[0], paddle.Tensor):  # A static graph cannot slice FP8.
            experts = tuple(tensor.astype("bfloat16") if tensor.dtype == FP8 else tensor for tensor in experts)
        tensors, split = [tensor[index : index + 1] for tensor in experts], len(experts) // 2
        halves = [tensor.reshape([2, -1, *tensor.shape[2:]]) for tensor in tensors[:split]]
        return self._dequantize(*halves).flatten(0, 1), self._dequantize(*tensors[split:])[0]

    def check_values(self, state: Mapping[str, paddle.Tensor]) -> None:  # noqa: B027
        """Refuse a state dict of another format whose tensors have the same names, shapes and dtypes."""

    def round_activations(self, rows: paddle.Tensor, scale: paddle.Tensor | None = None) -> paddle.Tensor:
        """Float32 rows as a product sees them. `scale` is that product's entry of `activation_scales`."""
        return fp8.round_to(rows, "bfloat16")


def _names(*suffixes: str) -> tuple[str, ...]:
    return tuple(f"{projection}_{suffix}" for projection in ("up_gate_proj", "down_proj") for suffix in suffixes)


def _quantize(matrices: paddle.Tensor, encoding: Encoding, reference: Callable[..., Any]) -> list[paddle.Tensor]:
    if extension.capability(matrices):
        return dispatch.call_kernel("quantize_weights", matrices, int(encoding))
    return dispatch.call_reference(reference, matrices)


def quantize_fp8(weights: paddle.Tensor) -> list[paddle.Tensor]:
    """The uint8 codes of float [matrices, rows, depth], and a float32 scale for each 128 x 128 block."""
    return _quantize(weights, Encoding.FP8, fp8_weights.quantize)


class Fp8Format(WeightFormat):
    """E4M3 weights in 128 x 128 blocks and activations in 1 x 128 blocks, with float32 scales.

    `weight` is uint8 [experts, out, in], and `weight_scale_inv` float32 [experts, blocks of out, blocks of in]. A value
    is its code times its scale. Gate and up each start a block of their own, whatever their width.
    """

    name = "fp8"
    encoding = Encoding.FP8
    names = _names("weight", "weight_scale_inv")

    def _matrix_specs(self, rows: int, depth: int) -> list[TensorSpec]:
        blocks = [fp8.num_blocks(rows), fp8.num_blocks(depth)]
        return [TensorSpec([rows, depth], paddle.uint8), TensorSpec(blocks, paddle.float32)]

    def _quantize(self, matrices: paddle.Tensor) -> list[paddle.Tensor]:
        return quantize_fp8(matrices)

    def _dequantize(self, *tensors: paddle.Tensor) -> paddle.Tensor:
        return fp8_weights.dequantize(*tensors)

    def round_activations(self, rows: paddle.Tensor, scale: paddle.Tensor | None = None) -> paddle.Tensor:
        blocks = fp8.split_blocks(rows)
        codes, scales = fp8.quantize_blocks(blocks, self._block_range(fp8.block_amax(blocks)))
        return (codes.astype("float32") * scales).flatten(1)[:, : rows.shape[1]]

    def _block_range(self, amax: paddle.Tensor) -> paddle.Tensor:
        return amax


class Fp8Ue8m0Format(Fp8Format):
    """`fp8` with every scale rounded up to a power of two. The weights' scales are still stored as float32."""

    name = "fp8_ue8m0"
    encoding = Encoding.FP8_UE8M0

    def _quantize(self, matrices: paddle.Tensor) -> list[paddle.Tensor]:
        return _quantize(matrices, self.encoding, fp8_weights.quantize_ue8m0)

    def check_values(self, state: Mapping[str, paddle.Tensor]) -> None:
        for name, scales in state.items():
            if name.endswith("scale_inv") and (scales.cpu().numpy().view("uint32") & 0x807FFFFF).any():
                raise ValueError(f'{name} must hold powers of two: the state dict is of "fp8", not of "{self.name}".')

    def _block_range(self, amax: paddle.Tensor) -> paddle.Tensor:
        return fp8_weights.power_of_two_range(amax)


class Bf16Format(WeightFormat):
    """`weight` is bf16 [experts, out, in]. Activations are bf16."""

    name = "bf16"
    encoding = Encoding.BF16
    names = _names("weight")

    def _matrix_specs(self, rows: int, depth: int) -> list[TensorSpec]:
        return [TensorSpec([rows, depth], paddle.bfloat16)]

    def _quantize(self, matrices: paddle.Tensor) -> list[paddle.Tensor]:
        return [matrices.detach().clone() if matrices.dtype == paddle.bfloat16 else matrices.astype("bfloat16")]

    def _dequantize(self, *tensors: paddle.Tensor) -> paddle.Tensor:
        return tensors[0].astype("float32")


class Int8Format(WeightFormat):
    """Signed 8-bit weights with a scale for each output channel. Activations are bf16.

    `weight` is int8 [experts, out, in], and `weight_scale` float32 [experts, out]. A value is its code times its scale.
    """

    name = "int8"
    encoding = Encoding.INT8
    names = _names("weight", "weight_scale")

    def _matrix_specs(self, rows: int, depth: int) -> list[TensorSpec]:
        return [TensorSpec([rows, depth], paddle.int8), TensorSpec([rows], paddle.float32)]

    def _quantize(self, matrices: paddle.Tensor) -> list[paddle.Tensor]:
        return _quantize(matrices, self.encoding, int8.quantize_weights)

    def _dequantize(self, *tensors: paddle.Tensor) -> paddle.Tensor:
        codes, scales = tensors
        return codes.astype("float32") * scales.unsqueeze(2)


class Nvfp4Format(WeightFormat):
    """4-bit weights with an e4m3 scale for every 16 along `in`. Activations are bf16.

    A value is e2m1(code) * e4m3(weight_scale) * weight_scale_2, as in ModelOpt's checkpoints:

    - `weight`: uint8 [experts, out, in / 2]; the even element is a byte's low half.
    - `weight_scale`: e4m3 as uint8 [experts, out, in / 16], not swizzled.
    - `weight_scale_2`: float32 [experts, 2] for gate and up, and [experts, 1] for down. It is amax / 2688, the
      reciprocal of compressed-tensors' `weight_global_scale`.
    """

    name = "nvfp4"
    encoding = Encoding.NVFP4
    names = _names("weight", "weight_scale", "weight_scale_2")

    def _matrix_specs(self, rows: int, depth: int) -> list[TensorSpec]:
        codes, scales = (TensorSpec([rows, depth // size], paddle.uint8) for size in (2, nvfp4.BLOCK))
        return [codes, scales, TensorSpec([1], paddle.float32)]

    def _quantize(self, matrices: paddle.Tensor) -> list[paddle.Tensor]:
        return _quantize(matrices, self.encoding, nvfp4.quantize_weights)

    def check_values(self, state: Mapping[str, paddle.Tensor]) -> None:
        for name, scales in state.items():
            if name.endswith("weight_scale") and ((scales.cpu().numpy() & 0x7F) == 0x7F).any():
                raise ValueError(f"{name} must be finite, but has a NaN")

    def quantize_for_export(self, gate_up: paddle.Tensor, down: paddle.Tensor) -> Experts:
        """vLLM and SGLang apply gate's global scale to up too, so the two share one."""
        codes, scales, multipliers = self._quantize(gate_up)
        *down_tensors, down_multipliers = self._quantize(down)
        return (
            codes,
            scales,
            multipliers.reshape([-1, 1]).tile([1, 2]),
            *down_tensors,
            down_multipliers.reshape([-1, 1]),
        )

    def _dequantize(self, *tensors: paddle.Tensor) -> paddle.Tensor:
        codes, scales, multipliers = tensors
        values = nvfp4.dequantize_rows(codes.flatten(0, 1), fp8_weights.code_values(scales.flatten(0, 1)))
        return values.reshape([*codes.shape[:2], -1]) * multipliers.unsqueeze(2)


class Nvfp4W4a4Format(Nvfp4Format):
    """`nvfp4` whose activations are rounded to NVFP4 too.

    Beside its experts a layer holds `activation_scales`, float32 [2]: amax / 2688 (ModelOpt's `input_scale`) of the
    tokens and of the SwiGLU's output. They serve all experts, the shared one too, so each is the largest of theirs.
    """

    name = "nvfp4_w4a4"
    calibrated = True

    def round_activations(self, rows: paddle.Tensor, scale: paddle.Tensor | None = None) -> paddle.Tensor:
        return nvfp4.round_rows(rows, scale)


FORMATS: dict[str, WeightFormat] = {
    kind.name: kind
    for kind in (Fp8Format(), Fp8Ue8m0Format(), Nvfp4Format(), Nvfp4W4a4Format(), Int8Format(), Bf16Format())
}
