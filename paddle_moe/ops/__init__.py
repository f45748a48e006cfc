"""Operators under the names that FastDeploy, DeepGEMM and FlashAttention give them."""

from paddle_moe.ops.attention import (
    cache_kv_with_rope,
    flash_attention,
    flash_attn_unpadded,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from paddle_moe.ops.sampling import (
    min_p_sampling,
    rejection_top_p_sampling,
    sample_from_logits,
    top_k_renorm_probs,
    top_k_top_p_sampling,
)

__all__ = [
    "cache_kv_with_rope",
    "flash_attention",
    "flash_attn_unpadded",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "min_p_sampling",
    "rejection_top_p_sampling",
    "sample_from_logits",
    "top_k_renorm_probs",
    "top_k_top_p_sampling",
]
