"""Glue that runs other projects' kernels on PyTorch tensors. Call `loading.install` before importing the rest.

A module that runs expert layers has `prepare(stacks)`, which gives the weights in the peer's layout, and
`variants(config, weight_format, tokens)`, which gives its ways to run them, by name.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from paddle_moe import MoEConfig

Operand = tuple[torch.Tensor, torch.Tensor]  # FP8 codes and their float32 scales
Stack = dict[str, torch.Tensor]  # "weight", "weight_scale" and so on, with the experts on the first axis


class Stacks(NamedTuple):
    """A layer's routed experts, as its state dict has them."""

    config: MoEConfig
    weight_format: str
    gate_up: Stack
    down: Stack


class Unsuited(Exception):
    """A variant declines the shape, as when its tiles do not fit in shared memory."""


class Weights(NamedTuple):
    gate_up: Operand
    down: Operand


def fp8_weights(stacks: Stacks) -> Weights:
    operands = (stack.values() for stack in (stacks.gate_up, stacks.down))
    return Weights(*((codes.view(torch.float8_e4m3fn), scales) for codes, scales in operands))


def with_one_global_scale(stacks: Stacks) -> tuple[Stack, Stack]:
    """The peers give NVFP4's gate and up one scale. SwiGLU is linear in up, so down's scale can make up for it."""
    if "weight_scale_2" not in stacks.gate_up:
        return stacks.gate_up, stacks.down
    gate, up = stacks.gate_up["weight_scale_2"].unbind(1)
    down = stacks.down["weight_scale_2"].flatten() * up / gate
    return stacks.gate_up | {"weight_scale_2": gate.contiguous()}, stacks.down | {"weight_scale_2": down}


# From the prepared weights, bf16 tokens, int32 top-k ids and float32 top-k weights to the bf16 output.
Experts = Callable[[Any, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
