"""Unsigned 4-bit weights with a scale and a zero point for every 32 values. Activations are bf16."""

import paddle

from paddle_moe.formats.base import Encoding, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.groups import NIBBLES, join_nibbles, num_groups, round_to_whole, row_powers_of_two, split_groups
from paddle_moe.tensors import look_up, round_to

_TOP = 15
_LEAST_STEP = 2.0**-14  # fp16 holds every bf16 value from this size up exactly.


def scaled_levels(codes: paddle.Tensor, scales: paddle.Tensor, zero_points: paddle.Tensor) -> paddle.Tensor:
    """(code - zero point) * scale in float32, for codes [rows, width / 2]."""
    levels = split_groups(look_up(NIBBLES, codes).flatten(1)) - zero_points.astype("float32").unsqueeze(2)
    return (levels * scales.astype("float32").unsqueeze(2)).flatten(1)[:, : 2 * codes.shape[1]]


class Int4(WeightFormat):
    """A value is (weight - weight_zero_point) * weight_scale * weight_scale_2.

    The last is for each row, and lets the fp16 `weight_scale` hold a checkpoint's bf16 scales exactly too. Tensor cores
    multiply bf16, so products see `weight_scale`, and then its product with the level, rounded to that.
    """

    name = "int4"
    encoding = Encoding.INT4
    packed = ("weight", "weight_scale", "weight_zero_point")

    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        return {
            "weight": TensorSpec([rows, depth // 2], paddle.uint8),
            "weight_scale": TensorSpec([rows, num_groups(depth)], paddle.float16),
            "weight_scale_2": TensorSpec([rows], paddle.float32),
            "weight_zero_point": TensorSpec([rows, num_groups(depth)], paddle.uint8),
        }

    def _quantize(self, matrix: paddle.Tensor) -> list[paddle.Tensor]:
        """Sixteen levels span a group's values and zero."""
        groups, row_scales = split_groups(matrix), row_powers_of_two(matrix).unsqueeze(2)
        below, above = ((groups * sign).max(axis=2, keepdim=True).clip(min=0) for sign in (-1, 1))
        steps = (above / row_scales + below / row_scales) / paddle.full_like(above, _TOP)
        steps = round_to(steps.clip(min=_LEAST_STEP), "bfloat16")
        scales = steps * row_scales
        zero_points = round_to_whole(below / scales).clip(max=_TOP)
        codes = (round_to_whole(groups / scales) + zero_points).clip(0, _TOP).flatten(1)[:, : matrix.shape[1]]
        return [join_nibbles(codes), steps.astype("float16"), row_scales, zero_points.astype("uint8")]

    def dequantize(self, stack: Stack) -> paddle.Tensor:
        tensors = (
            stack["weight"],
            round_to(stack["weight_scale"].astype("float32"), "bfloat16"),
            stack["weight_zero_point"],
        )
        values = round_to(scaled_levels(*(tensor.flatten(0, 1) for tensor in tensors)), "bfloat16")
        return values.reshape([*stack["weight"].shape[:2], -1]) * stack["weight_scale_2"].unsqueeze(2)

    def check_values(self, name: str, tensor: paddle.Tensor) -> None:
        if name.endswith("weight_zero_point") and (largest := tensor.cpu().numpy().max()) > _TOP:
            raise ValueError(f"{name} must be at most {_TOP}, not {largest}")
