"""The activation that combines an expert's gate and up projections."""

import enum
import math
from typing import NamedTuple

import paddle

from paddle_moe.tensors import round_to

OAI_SLOPE = 1.702


def swiglu(gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    return up * gate / (1 + paddle.exp(-gate))


def swiglu_oai(gate: paddle.Tensor, up: paddle.Tensor) -> paddle.Tensor:
    """The activation of gpt-oss."""
    return (up + 1) * gate / (1 + paddle.exp(gate * -OAI_SLOPE))


class ActivationKind(enum.IntEnum):
    """The values match those of the kernels' enum."""

    SWIGLU = 0
    SWIGLU_OAI = 1


_FUNCTIONS = {ActivationKind.SWIGLU: swiglu, ActivationKind.SWIGLU_OAI: swiglu_oai}


class Activation(NamedTuple):
    kind: ActivationKind = ActivationKind.SWIGLU
    limit: float = math.inf  # caps gate from above, and up on both sides

    def apply(self, gate: paddle.Tensor, up: paddle.Tensor, dtype: str = "float32") -> paddle.Tensor:
        """The reference, on float32 values. It rounds its inputs and its result to `dtype`."""
        if self.limit < math.inf:
            gate, up = gate.clip(max=self.limit), up.clip(-self.limit, self.limit)
        return round_to(_FUNCTIONS[self.kind](round_to(gate, dtype), round_to(up, dtype)), dtype)
