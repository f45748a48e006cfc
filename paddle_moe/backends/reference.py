"""Plain Paddle ops, on any device."""

import functools

from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import call_reference
from paddle_moe.formats import Experts, WeightFormat
from paddle_moe.reference import moe

route = functools.partial(call_reference, moe.route)
experts = functools.partial(call_reference, moe.experts)
forward = functools.partial(call_reference, moe.forward)
experts_on_rounded = moe.experts_on_rounded


def buffer_names(weight_format: WeightFormat) -> tuple[str, ...]:
    return weight_format.names


def pack(config: MoEConfig, weight_format: WeightFormat, experts: Experts) -> Experts:
    return experts


def unpack(config: MoEConfig, weight_format: WeightFormat, buffers: Experts, width: int) -> Experts:
    return buffers
