"""Refuses weights that are NaN or infinite, which quantising or choosing experts would hide."""

import paddle

from paddle_moe import extension, places


def check_finite(name: str, values: paddle.Tensor) -> None:
    if extension.is_built() and extension.capability(values):
        is_finite = not extension.kernels().has_non_finite(values).numpy()[0]
    else:
        with places.as_default(values.place):
            is_finite = bool(paddle.isfinite(values).all())
    if not is_finite:
        raise ValueError(f"{name} must be finite, not NaN or infinite")
