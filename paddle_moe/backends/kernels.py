"""The CUDA kernels: Hopper's, or the portable ones. Running a layer makes one call into the extension."""

import math
from dataclasses import dataclass
from typing import Any

import paddle

from paddle_moe import extension
from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import call_kernel
from paddle_moe.formats import Encoding, Experts, WeightFormat
from paddle_moe.reference.fp8 import BLOCK
from paddle_moe.router import Router


def _rule(config: MoEConfig) -> tuple[int, bool, bool, int, int, float]:
    sigmoid, factor = config.scoring == "sigmoid", float(config.routed_scaling_factor)
    return config.top_k, sigmoid, config.renormalize, config.num_groups, config.top_groups, factor


def swiglu_cap(config: MoEConfig) -> float:
    return float(config.swiglu_limit or math.inf)


def _with_scales(experts: Experts) -> tuple[paddle.Tensor | None, ...]:
    return experts if len(experts) == 4 else (experts[0], None, experts[1], None)


def _halves(items: tuple[Any, ...]) -> list[tuple[Any, ...]]:
    return [items[: len(items) // 2], items[len(items) // 2 :]]


def _packed_together(weight_format: WeightFormat) -> int:
    """How many of a projection's first tensors become one: the codes, and NVFP4's block scales."""
    return {Encoding.BF16: 1, Encoding.INT8: 1, Encoding.NVFP4: 2}.get(weight_format.encoding, 0)


@dataclass(frozen=True)
class KernelBackend:
    number: int  # `Backend` in custom_ops/sm100/sm100.h

    def buffer_names(self, weight_format: WeightFormat) -> tuple[str, ...]:
        count = max(_packed_together(weight_format), 1)
        return tuple(name for names in _halves(weight_format.names) for name in (names[0], *names[count:]))

    def pack(self, config: MoEConfig, weight_format: WeightFormat, experts: Experts) -> Experts:
        if not (count := _packed_together(weight_format)):
            return experts
        # The kernels cut a shared expert into slices as wide as a routed one, in whole blocks.
        slice_width = config.intermediate_size + -config.intermediate_size % BLOCK
        width, hidden = experts[0].shape[1] // 2, config.hidden_size
        width += -width % slice_width
        packed: list[paddle.Tensor] = []
        for tensors, shape in zip(_halves(experts), [(True, 2 * width, hidden), (False, hidden, width)], strict=True):
            packed += (
                extension.kernels().pack_weights(tensors[:count], weight_format.encoding, *shape),
                *tensors[count:],
            )
        return tuple(packed)

    def unpack(self, config: MoEConfig, weight_format: WeightFormat, buffers: Experts, width: int) -> Experts:
        if not (count := _packed_together(weight_format)):
            return buffers
        specs = tuple(weight_format.specs(buffers[0].shape[0], config.hidden_size, width))
        experts: list[paddle.Tensor] = []
        for (units, *scales), wanted, gated in zip(_halves(buffers), _halves(specs), (True, False), strict=True):
            plain = [paddle.empty(*spec, device=units.place) for spec in wanted[:count]]
            extension.kernels().unpack_weights(units, plain, weight_format.encoding, gated)
            experts += *plain, *scales
        return tuple(experts)

    def route(self, x: paddle.Tensor, config: MoEConfig, router: Router) -> list[paddle.Tensor]:
        return call_kernel("moe_route", x, *router, *_rule(config), self is not SM90)

    def experts(
        self,
        x: paddle.Tensor,
        topk_ids: paddle.Tensor,
        topk_weights: paddle.Tensor,
        config: MoEConfig,
        weight_format: WeightFormat,
        routed: Experts,
        activation_scales: paddle.Tensor | None = None,
    ) -> paddle.Tensor:
        options = int(weight_format.encoding), config.intermediate_size, swiglu_cap(config), self.number
        return call_kernel("moe_experts", x, topk_ids, topk_weights, *_with_scales(routed), activation_scales, *options)

    def forward(
        self,
        x: paddle.Tensor,
        config: MoEConfig,
        weight_format: WeightFormat,
        router: Router,
        routed: Experts,
        shared: Experts | None,
        activation_scales: paddle.Tensor | None = None,
    ) -> paddle.Tensor:
        tensors = *_with_scales(routed), *(_with_scales(shared) if shared else [None] * 4), activation_scales
        widths = config.intermediate_size, config.shared_intermediate_size
        options = *_rule(config), int(weight_format.encoding), *widths, swiglu_cap(config), self.number
        return call_kernel("moe_forward", x, *router, *tensors, *options)


SM90, PORTABLE = KernelBackend(0), KernelBackend(1)
