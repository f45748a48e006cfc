"""Operators under the names that FastDeploy, DeepGEMM and FlashAttention give them."""

from paddle_moe.ops.sampling import (
    min_p_sampling,
    rejection_top_p_sampling,
    sample_from_logits,
    top_k_renorm_probs,
    top_k_top_p_sampling,
)

__all__ = [
    "min_p_sampling",
    "rejection_top_p_sampling",
    "sample_from_logits",
    "top_k_renorm_probs",
    "top_k_top_p_sampling",
]
