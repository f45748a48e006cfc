"""The dense, gated MLP."""

from typing import Any

import paddle

from paddle_moe.checks import FLOAT_TYPES, check_choice, check_int, check_positive, check_tensor
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE
from paddle_moe.layers.linear import Linear
from paddle_moe.layers.rms_norm import RMSNorm
from paddle_moe.ops.decoder import swiglu


class MLP(paddle.nn.Layer):
    """`down_proj(swiglu(up_gate_proj(x)))`. Its two `Linear` layers hold zeros until `set_state_dict` fills them.

    In `up_gate_proj`, gate's rows come before up's.
    """

    def __init__(
        self,
        hidden_size: int,
        intermediate_size: int,
        weight_format: str = "fp8",
        *,
        bias_attr: bool = False,
        swiglu_limit: float | None = None,
        backend: str = "auto",
        batch_invariant: bool = False,
        _linears: tuple[Linear, Linear] | None = None,
    ) -> None:
        super().__init__()
        check_int("hidden_size", hidden_size, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
        check_int("intermediate_size", intermediate_size, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
        if swiglu_limit is not None:
            check_positive("swiglu_limit", swiglu_limit)
        shapes = (hidden_size, 2 * intermediate_size), (intermediate_size, hidden_size)
        self.up_gate_proj, self.down_proj = _linears or (
            Linear(*shape, weight_format, bias_attr=bias_attr, backend=backend, batch_invariant=batch_invariant)
            for shape in shapes
        )
        self.swiglu_limit = swiglu_limit

    @classmethod
    def from_weights(
        cls,
        gate_up: paddle.Tensor,
        down: paddle.Tensor,
        weight_format: str = "fp8",
        backend: str = "auto",
        *,
        swiglu_limit: float | None = None,
        batch_invariant: bool = False,
    ) -> "MLP":
        """Quantise float matrices [2 * intermediate, hidden] and [hidden, intermediate], on their device."""
        hidden, width = check_tensor("down", down, FLOAT_TYPES, ("hidden", "intermediate"))
        check_tensor("gate_up", gate_up, FLOAT_TYPES, [2 * width, hidden], down)
        first, second = (
            Linear.from_weights(matrix, None, weight_format, backend, batch_invariant=batch_invariant)
            for matrix in (gate_up, down)
        )
        return cls.from_linears(first, second, swiglu_limit=swiglu_limit)

    @classmethod
    def from_linears(cls, up_gate_proj: Linear, down_proj: Linear, *, swiglu_limit: float | None = None) -> "MLP":
        """Use two of our `Linear` layers as they are."""
        for name, layer in ("up_gate_proj", up_gate_proj), ("down_proj", down_proj):
            if not isinstance(layer, Linear):
                raise TypeError(f"{name} must be a paddle_moe.Linear, not {type(layer).__name__}")
        hidden, width = down_proj.out_features, down_proj.in_features
        found = up_gate_proj.in_features, up_gate_proj.out_features
        check_choice("the features of up_gate_proj", found, [(hidden, 2 * width)])
        return cls(hidden, width, swiglu_limit=swiglu_limit, _linears=(up_gate_proj, down_proj))

    def forward(
        self,
        x: paddle.Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: paddle.Tensor | None = None,
        scale: float = 1.0,
        out_dtype: Any = None,
    ) -> paddle.Tensor:
        """`residual + scale * mlp(norm(x))`, with the options of `Linear`."""
        hidden = swiglu(self.up_gate_proj(x, norm=norm), self.swiglu_limit)
        return self.down_proj(hidden, residual=residual, scale=scale, out_dtype=out_dtype)
