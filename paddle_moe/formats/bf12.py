"""bf16 with a 4-bit exponent, and a power-of-two scale for each row. Activations are bf16.

A weight keeps all its bits unless it is more than 2^14 times smaller than its row's largest. It then becomes a
subnormal, and is rounded.
"""

import paddle

from paddle_moe.formats.base import Encoding, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.groups import NIBBLES, join_nibbles, round_to_whole, row_powers_of_two, sign_bits
from paddle_moe.tensors import look_up, place_of, round_to

_RUN = 16  # values in 24 bytes
_STEPS = [2.0 ** (max(exponent, 1) - 22) for exponent in range(16)]
# By exponent, sign and fraction.
_VALUES = [
    sign * (fraction + 128 * (exponent > 0)) * step
    for exponent, step in enumerate(_STEPS)
    for sign in (1.0, -1.0)
    for fraction in range(128)
]


class Bf12(WeightFormat):
    """A value is its code, which is less than 2, times `weight_scale`. The exponent's bias is 15.

    A run of 16 codes is 16 bytes that each hold a sign and a fraction, and then 8 bytes of exponents.
    """

    name = "bf12"
    encoding = Encoding.BF12

    def specs(self, rows: int, depth: int) -> dict[str, TensorSpec]:
        codes = TensorSpec([rows, depth * 3 // 2], paddle.uint8)
        return {"weight": codes, "weight_scale": TensorSpec([rows], paddle.float32)}

    def _quantize(self, matrix: paddle.Tensor) -> list[paddle.Tensor]:
        matrix = round_to(matrix, "bfloat16")
        scales, steps = row_powers_of_two(matrix), paddle.to_tensor(_STEPS[1:], "float32", place_of(matrix))
        magnitudes = (matrix.abs() / scales).reshape([-1, _RUN])
        binades = paddle.bucketize(magnitudes, steps[1:] * 128, right=True)
        counts = round_to_whole(magnitudes / paddle.gather(steps, binades.flatten()).reshape([-1, _RUN]))
        is_normal = (counts >= 128).astype("float32")
        fractions = counts + 128 * (sign_bits(matrix).reshape([-1, _RUN]) - is_normal)
        exponents = join_nibbles(binades.astype("float32") + is_normal)
        return [paddle.concat([fractions.astype("uint8"), exponents], axis=1), scales]

    def dequantize(self, stack: Stack) -> paddle.Tensor:
        runs = stack["weight"].reshape([-1, _RUN * 3 // 2])
        codes = look_up(NIBBLES, runs[:, _RUN:]).flatten(1) * 256 + runs[:, :_RUN].astype("float32")
        return look_up(_VALUES, codes).reshape([*stack["weight"].shape[:2], -1]) * stack["weight_scale"].unsqueeze(2)
