"""RMSNorm, as a layer of its own or as the fused `norm` of another layer."""

import paddle

from paddle_moe.checks import check_int, check_positive
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE
from paddle_moe.dispatch import untraced
from paddle_moe.formats import TensorSpec
from paddle_moe.layers.plain import PlainLayer
from paddle_moe.layers.state import State
from paddle_moe.ops.decoder import rms_norm


class RMSNorm(PlainLayer):
    """`x / sqrt(mean(x ** 2) + eps) * weight` along the last axis. The float32 `weight` starts as ones."""

    def __init__(self, hidden_size: int, eps: float = 1e-6, *, _state: State | None = None) -> None:
        check_int("hidden_size", hidden_size, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
        check_positive("eps", eps)
        spec = TensorSpec([hidden_size], paddle.float32)
        super().__init__(spec, _state or {"weight": paddle.ones(*spec)})
        self.hidden_size, self.eps = hidden_size, float(eps)

    def forward(
        self, x: paddle.Tensor, residual: paddle.Tensor | None = None
    ) -> paddle.Tensor | tuple[paddle.Tensor, paddle.Tensor]:
        """As `ops.rms_norm`: with a `residual`, the norm of the sum and the sum."""
        return _forward(self, x, residual)

    def extra_repr(self) -> str:
        return f"hidden_size={self.hidden_size}, eps={self.eps}"


@untraced
def _forward(layer: RMSNorm, x: paddle.Tensor, residual: paddle.Tensor | None) -> paddle.Tensor:
    return rms_norm(x, layer._operands(x)["weight"], layer.eps, residual)
