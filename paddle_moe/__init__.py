"""Fast Mixture-of-Experts layers and CUDA operators for PaddlePaddle."""

from paddle_moe.requirements import check_paddle

check_paddle()  # before anything imports it

from paddle_moe import ops
from paddle_moe.config import MoEConfig
from paddle_moe.conversion import convert
from paddle_moe.layers.fp8_linear import FP8Linear
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.paged_attention import PagedAttention
from paddle_moe.version import VERSION as __version__

__all__ = ["FP8Linear", "FusedMoE", "MoEConfig", "PagedAttention", "__version__", "convert", "ops"]
