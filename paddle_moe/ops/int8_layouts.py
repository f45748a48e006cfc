"""The layouts in which `paddle.nn.quant.weight_quantize` leaves int8 weights."""

from typing import Any

import numpy as np
import paddle

from paddle_moe.checks import check_choice, check_int, check_tensor
from paddle_moe.ops.placement import beside_first_tensor

LAYOUTS = ("plain", "sm80", "sm70", "metax", "llm.int8")


def plain_int8_weight(weight: paddle.Tensor, layout: str) -> paddle.Tensor:
    """Int8 matrices from `paddle.nn.quant.weight_quantize`, which labels one [N, K], as plain signed [..., N, K].

    Nothing records their layout, so `layout` names what made them: "sm80" (`arch` 75 or later), "sm70", "metax", or
    "llm.int8" (that `algo`, which is already "plain").
    """
    shape = check_tensor("weight", weight, (paddle.int8,))
    if len(shape) not in (2, 3):
        raise ValueError(f"weight must have shape [N, K] or [experts, N, K], not {list(shape)}")
    check_choice("layout", layout, LAYOUTS)
    if layout in ("sm80", "sm70"):
        check_int("weight's rows", shape[-2], 16, multiple_of=16)
        check_int("weight's width", shape[-1], 64, multiple_of=64)
    return weight if layout in ("plain", "llm.int8") or 0 in shape else _rearrange(weight, layout)


@beside_first_tensor
def _rearrange(weight: paddle.Tensor, layout: str) -> paddle.Tensor:
    if isinstance(weight, paddle.Tensor) and weight.place.is_cpu_place():  # There NumPy moves bytes far faster.
        return paddle.to_tensor(_plain(weight.numpy(), layout, np.int8(-128)))
    plain = _plain(weight, layout, paddle.full([1], -128, "int8"))
    return plain.contiguous() if isinstance(plain, paddle.Tensor) else plain


def _plain(stored: Any, layout: str, top_bit: Any) -> Any:
    """For a Paddle tensor or a NumPy array."""
    rows, depth = stored.shape[-2:]

    def swapped(values: Any, first: int, second: int, run: int = 1) -> Any:
        return values.reshape([-1, first, second, run]).transpose([0, 2, 1, 3])

    values = stored if layout == "metax" else stored ^ top_bit  # The others are stored unsigned, plus 128.
    if layout == "sm80":  # Two rows take turns every 64 values, and within 16 the pairs of each half do.
        values = swapped(swapped(values, 8, 2), depth // 64, 2, 64)
    else:
        values = swapped(swapped(values, 2, 2) if layout == "sm70" else values, depth, rows)
    return values.reshape(stored.shape)
