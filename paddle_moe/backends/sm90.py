"""Hopper's kernels. Each function makes one call into the extension."""

import math

import paddle

from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import call_kernel
from paddle_moe.formats import Experts, WeightFormat
from paddle_moe.router import Router


def _rule(config: MoEConfig) -> tuple[int, bool, bool, int, int, float]:
    sigmoid, factor = config.scoring == "sigmoid", float(config.routed_scaling_factor)
    return config.top_k, sigmoid, config.renormalize, config.num_groups, config.top_groups, factor


def _limit(config: MoEConfig) -> float:
    return float(config.swiglu_limit or math.inf)


def _check_format(weight_format: WeightFormat) -> None:
    if weight_format.name != "fp8":
        raise ValueError(f'weight_format {weight_format.name!r} has no kernels. backend="reference" runs it.')


def route(x: paddle.Tensor, config: MoEConfig, router: Router) -> list[paddle.Tensor]:
    return call_kernel("moe_route", x, *router, *_rule(config))


def experts(
    x: paddle.Tensor,
    topk_ids: paddle.Tensor,
    topk_weights: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    routed: Experts,
    activation_scales: paddle.Tensor | None = None,
) -> paddle.Tensor:
    _check_format(weight_format)
    return call_kernel("moe_experts", x, topk_ids, topk_weights, *routed, _limit(config))


def forward(
    x: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    router: Router,
    routed: Experts,
    shared: Experts | None,
    activation_scales: paddle.Tensor | None = None,
) -> paddle.Tensor:
    _check_format(weight_format)
    return call_kernel("moe_forward", x, *router, *routed, *(shared or [None] * 4), *_rule(config), _limit(config))
