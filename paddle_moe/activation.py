"""What joins an expert's gate and up products."""

import enum
import math
from typing import NamedTuple

import paddle

from paddle_moe.tensors import round_to


def swiglu(gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    return up * gate / (1 + paddle.exp(-gate))


class ActivationKind(enum.IntEnum):
    """As the kernels number them."""

    SWIGLU = 0


_FUNCTIONS = {ActivationKind.SWIGLU: swiglu}


class Activation(NamedTuple):
    kind: ActivationKind = ActivationKind.SWIGLU
    limit: float = math.inf  # caps gate from above, and up on both sides

    def apply(self, gate: paddle.Tensor, up: paddle.Tensor, dtype: str = "float32") -> paddle.Tensor:
        """The reference, on float32 values. It rounds its inputs and its result to `dtype`."""
        if self.limit < math.inf:
            gate, up = gate.clip(max=self.limit), up.clip(-self.limit, self.limit)
        return round_to(_FUNCTIONS[self.kind](round_to(gate, dtype), round_to(up, dtype)), dtype)
