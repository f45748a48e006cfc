"""Glue that runs other projects' MoE kernels on PyTorch tensors. Call `loading.install` before importing the rest."""

from collections.abc import Callable
from typing import NamedTuple

import torch

Operand = tuple[torch.Tensor, torch.Tensor]  # FP8 codes and their float32 scales


class Weights(NamedTuple):
    gate_up: Operand
    down: Operand


# From the weights, bf16 tokens, int32 top-k ids and float32 top-k weights to the bf16 output.
Experts = Callable[[Weights, torch.Tensor, torch.Tensor, torch.Tensor], torch.Tensor]
