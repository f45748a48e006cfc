"""Fast Mixture-of-Experts layers and CUDA operators for PaddlePaddle."""

from paddle_moe.requirements import check_paddle

check_paddle()  # before anything imports it

from paddle_moe import ops
from paddle_moe.config import MoEConfig
from paddle_moe.conversion import convert
from paddle_moe.layers.embedding import Embedding
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.latent_attention import LatentAttention
from paddle_moe.layers.linear import FP8Linear, Linear
from paddle_moe.layers.mlp import MLP
from paddle_moe.layers.paged_attention import PagedAttention
from paddle_moe.layers.rms_norm import RMSNorm
from paddle_moe.models.causal_lm import CausalLM
from paddle_moe.models.job import Completion
from paddle_moe.version import VERSION as __version__

__all__ = [
    "MLP",
    "CausalLM",
    "Completion",
    "Embedding",
    "FP8Linear",
    "FusedMoE",
    "LatentAttention",
    "Linear",
    "MoEConfig",
    "PagedAttention",
    "RMSNorm",
    "__version__",
    "convert",
    "ops",
]
