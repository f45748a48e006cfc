"""The least time that a layer can take: its bytes at the memory's rate, or its arithmetic at the tensor cores'."""

from typing import NamedTuple

import paddle

from paddle_moe import extension
from paddle_moe.config import MoEConfig

_HOPPER_FP8_FLOPS_PER_SM_CYCLE = 8192


class Work(NamedTuple):
    bytes: float
    flops: float


class Limits(NamedTuple):
    bytes_per_us: float
    flops_per_us: float

    def floor_us(self, work: Work) -> tuple[float, str]:
        return max((work.bytes / self.bytes_per_us, "memory"), (work.flops / self.flops_per_us, "arithmetic"))


def layer_work(config: MoEConfig, tokens: int, touched_experts: float, whole: bool, weight_bytes: float = 1) -> Work:
    """The work of `experts`, or of the `whole` forward. Used weights, the input and the output each move once."""
    hidden, shared = config.hidden_size, config.shared_intermediate_size if whole else 0
    router = config.num_experts * hidden if whole else 0
    weights = weight_bytes * 3 * hidden * (touched_experts * config.intermediate_size + shared)
    products = 3 * hidden * (config.top_k * config.intermediate_size + shared)
    # The router is 16-bit, so its bytes and its arithmetic count twice.
    return Work(weights + 2 * router + 4 * tokens * hidden, 2 * tokens * (products + 2 * router))


def device_limits(tensor: paddle.Tensor) -> Limits:
    """The nominal peaks of the GPU that holds `tensor`, from its clocks. Power limits keep a real card below them."""
    sms, sm_khz, memory_khz, bus_bits = extension.kernels().device_rates(tensor)
    return Limits(2 * memory_khz * bus_bits / 8e3, sms * sm_khz * _HOPPER_FP8_FLOPS_PER_SM_CYCLE / 1e3)
