"""CUTLASS's tcgen05 GEMMs. They take the other kernels' calls, and weights in the layouts of docs/blackwell.md."""

import math

import paddle

from paddle_moe import extension
from paddle_moe.backends.kernels import KernelBackend
from paddle_moe.config import MoEConfig
from paddle_moe.formats import Encoding, Experts, WeightFormat

FORMATS = ("fp8", "fp8_ue8m0", "nvfp4_w4a4")


class Sm100Backend(KernelBackend):
    def pack(self, config: MoEConfig, weight_format: WeightFormat, experts: Experts) -> Experts:
        if weight_format.encoding == Encoding.FP8:
            return experts
        if weight_format.encoding == Encoding.FP8_UE8M0:
            swizzled = extension.kernels().with_swizzled_scales
            return experts[0], swizzled(experts[1]), experts[2], swizzled(experts[3])
        pack = extension.kernels().pack_nvfp4
        return pack(*experts[:2], 2), experts[2], pack(*experts[3:5], 1), experts[5]

    def unpack(self, config: MoEConfig, weight_format: WeightFormat, buffers: Experts, width: int) -> Experts:
        if weight_format.encoding == Encoding.FP8:
            return buffers
        specs = weight_format.specs(buffers[0].shape[0], config.hidden_size, width)
        if weight_format.encoding == Encoding.FP8_UE8M0:
            gate_up, down = (buffers[i][: math.prod(specs[i].shape)].reshape(specs[i].shape) for i in (1, 3))
            return buffers[0], gate_up, buffers[2], down
        experts: list[paddle.Tensor] = []
        for (packed, multipliers), wanted in ((buffers[:2], specs[:2]), (buffers[2:], specs[3:5])):
            plain = [paddle.empty(*spec, device=packed.place) for spec in wanted]
            extension.kernels().unpack_nvfp4(packed, *plain)
            experts += *plain, multipliers
        return tuple(experts)


SM100 = Sm100Backend(2)
