"""The embedding, RMSNorm and the gated activation. Arithmetic is float32."""

from typing import NamedTuple

import paddle

from paddle_moe.activation import Activation, ActivationKind
from paddle_moe.tensors import exact_rows, length_of, shaped_like, token_rows


def embedding(ids: paddle.Tensor, weight: paddle.Tensor, scale: float) -> paddle.Tensor:
    flat = ids.flatten().astype("int64")
    inside = flat.clip(0, weight.shape[0] - 1)
    # On a CPU, Paddle cannot gather fp16.
    rows = paddle.gather(weight.astype("float32") if weight.dtype == paddle.float16 else weight, inside)
    rows = rows.astype("float32") * paddle.full([1], scale, "float32")
    rows = paddle.where((inside == flat).unsqueeze(1), rows, paddle.zeros_like(rows))
    return rows.reshape([*(length_of(ids, axis) for axis in range(ids.ndim)), weight.shape[1]]).astype(weight.dtype)


def normalize(values: paddle.Tensor, weight: paddle.Tensor, eps: float) -> paddle.Tensor:
    """RMSNorm of float32 `values` along their last axis, not yet rounded."""
    # On a CPU, the last bit of a float32 `rsqrt` depends on a row's place in the batch.
    mean_squares = (values.square().mean(axis=-1, keepdim=True) + eps).astype("float64")
    return values * paddle.rsqrt(mean_squares).astype("float32") * weight


def rms_norm(
    x: paddle.Tensor, weight: paddle.Tensor, residual: paddle.Tensor | None, eps: float
) -> list[paddle.Tensor]:
    if residual is not None:
        x = (x.astype("float32") + residual.astype("float32")).astype(x.dtype)
    y = normalize(x.astype("float32"), weight, eps).astype(x.dtype)
    return [y, paddle.empty([0], x.dtype) if residual is None else x]


def swiglu(x: paddle.Tensor, kind: int, limit: float) -> paddle.Tensor:
    width, values = x.shape[-1] // 2, x.astype("float32")
    activation = Activation(ActivationKind(kind), limit)
    return activation.apply(values[..., :width], values[..., width:], x.dtype).astype(x.dtype)


class Fusion(NamedTuple):
    """The steps before and after a GEMM that are fused into its kernels."""

    norm_weight: paddle.Tensor | None = None
    eps: float = 0.0
    residual: paddle.Tensor | None = None
    scale: float = 1.0
    float32_out: bool = False
    live_rows: paddle.Tensor | None = None  # int32 [1]: later rows take no routed expert
    chosen: paddle.Tensor | None = None  # int64 [..., top_k], which an eager call fills with the experts' ids

    def finish(self, y: paddle.Tensor, dtype: paddle.dtype) -> paddle.Tensor:
        """`residual + scale * y` for a float32 `y`, rounded once."""
        y = y if self.scale == 1 else y * self.scale
        y = y if self.residual is None else y + self.residual.astype("float32")
        return y if self.float32_out else y.astype(dtype)

    def record(self, ids: paddle.Tensor) -> None:
        if self.chosen is not None and self.chosen.size:
            self.chosen.copy_(ids.reshape(self.chosen.shape), False)


NO_FUSION = Fusion()


def prologue(x: paddle.Tensor, fusion: Fusion) -> paddle.Tensor:
    """Float32 [tokens, hidden], after the norm."""
    return exact_rows(x if fusion.norm_weight is None else rms_norm(x, fusion.norm_weight, None, fusion.eps)[0])


def epilogue(rows: paddle.Tensor, bias: paddle.Tensor | None, x: paddle.Tensor, fusion: Fusion) -> paddle.Tensor:
    """A layer's result for `x`, from its float32 products."""
    return fusion.finish(shaped_like(rows if bias is None else rows + bias, x), x.dtype)


def in_16_bits(rows: paddle.Tensor, x: paddle.Tensor) -> paddle.Tensor:
    """The prologue's rows, rounded to 16 bits as the GEMMs receive them."""
    return token_rows(rows) if x.dtype == paddle.float32 else rows
