"""MXFP4: a value is an e2m1 code times a power of two that 32 values share. Activations are bf16."""

import paddle

from paddle_moe.formats import nvfp4
from paddle_moe.formats.base import Encoding, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.groups import num_groups, split_groups
from paddle_moe.tensors import look_up, place_of

_BIAS = 127
# The smallest exponent that the quantiser uses, and the largest that the GPU's decoder accepts.
_LEAST, _LARGEST = -90, 33
_SCALE_VALUES = [2.0 ** (code - _BIAS) for code in range(255)] + [0.0]
_ROUNDS_UP = 7  # A larger magnitude is nearer to 8 than to e2m1's largest, 6.


def dequantize_rows(codes: paddle.Tensor, exponents: paddle.Tensor) -> paddle.Tensor:
    """Codes [rows, width / 2] times their E8M0 scales."""
    scales = look_up([[value] * 2 for value in _SCALE_VALUES], exponents).flatten(1)
    return nvfp4.dequantize_rows(codes, scales[:, : 2 * codes.shape[1] // nvfp4.BLOCK])


class Mxfp4(WeightFormat):
    """As in gpt-oss's checkpoints, a value is e2m1(weight) * 2^(weight_scale - 127)."""

    name = "mxfp4"
    encoding = Encoding.MXFP4
    packed = ("weight", "weight_scale")

    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        codes, scales = (TensorSpec([rows, columns], paddle.uint8) for columns in (depth // 2, num_groups(depth)))
        return {"weight": codes, "weight_scale": scales}

    def _quantize(self, matrix: paddle.Tensor) -> list[paddle.Tensor]:
        groups = split_groups(matrix)
        powers = paddle.to_tensor(_SCALE_VALUES[_BIAS + _LEAST : -1], "float32", place_of(matrix))
        steps = paddle.bucketize(groups.abs().max(axis=2), powers[:-2] * _ROUNDS_UP)
        scales = paddle.gather(powers, steps.flatten()).reshape([*steps.shape, 1])
        codes = nvfp4.codes_of(nvfp4.round_magnitudes(groups.abs() / scales), groups)
        return [codes[:, : matrix.shape[1] // 2], (steps + (_BIAS + _LEAST)).astype("uint8")]

    def dequantize(self, stack: Stack) -> paddle.Tensor:
        values = dequantize_rows(stack["weight"].flatten(0, 1), stack["weight_scale"].flatten(0, 1))
        return values.reshape([*stack["weight"].shape[:2], -1])

    def check_values(self, name: str, tensor: paddle.Tensor) -> None:
        if name.endswith("weight_scale") and (code := int(tensor.cpu().numpy().max())) > _BIAS + _LARGEST:
            found = "NaN" if code == 255 else f"2^{code - _BIAS}"
            raise ValueError(f"{name} must be finite and at most 2^{_LARGEST}, not {found}")
