"""Operators under the names that FastDeploy, DeepGEMM and FlashAttention give them."""

from paddle_moe.ops.attention import (
    cache_kv_with_rope,
    flash_attention,
    flash_attn_unpadded,
    flash_attn_varlen_func,
    flash_attn_with_kvcache,
)
from paddle_moe.ops.attention_latent import flash_mla_with_kvcache
from paddle_moe.ops.attention_latent import get_mla_metadata as get_mla_metadata
from paddle_moe.ops.decoder import embedding, rms_norm, swiglu
from paddle_moe.ops.experts import fp8_experts, fp8_masked_experts
from paddle_moe.ops.int8 import fused_expert_moe, moe_expert_dispatch, moe_expert_ffn, moe_expert_reduce
from paddle_moe.ops.int8_layouts import plain_int8_weight
from paddle_moe.ops.logits import apply_penalties, token_logprobs
from paddle_moe.ops.nvfp4 import (
    cutlass_fp4_group_mm,
    cutlass_moe_fp4,
    prepare_moe_input,
    scaled_fp4_experts_quant,
    scaled_fp4_quant,
    shuffle_rows,
)
from paddle_moe.ops.permute import (
    count_tokens_per_expert_func,
    depermute_prefill_combine,
    ep_moe_expert_combine,
    ep_moe_expert_dispatch_fp8,
    prefill_permute_to_masked_gemm,
)
from paddle_moe.ops.quant import (
    fused_mask_swiglu_fp8_quant,
    fused_swiglu_fp8_quant,
    group_swiglu_with_masked,
    masked_per_token_quant,
    per_token_quant,
    per_token_quant_padding,
)
from paddle_moe.ops.routing import get_moe_scores, moe_topk_select, noaux_tc
from paddle_moe.ops.sampling import (
    min_p_sampling,
    rejection_top_p_sampling,
    sample_from_logits,
    top_k_renorm_probs,
    top_k_top_p_sampling,
)

__all__ = [
    "apply_penalties",
    "cache_kv_with_rope",
    "count_tokens_per_expert_func",
    "cutlass_fp4_group_mm",
    "cutlass_moe_fp4",
    "depermute_prefill_combine",
    "embedding",
    "ep_moe_expert_combine",
    "ep_moe_expert_dispatch_fp8",
    "flash_attention",
    "flash_attn_unpadded",
    "flash_attn_varlen_func",
    "flash_attn_with_kvcache",
    "flash_mla_with_kvcache",
    "fp8_experts",
    "fp8_masked_experts",
    "fused_expert_moe",
    "fused_mask_swiglu_fp8_quant",
    "fused_swiglu_fp8_quant",
    "get_moe_scores",
    "group_swiglu_with_masked",
    "masked_per_token_quant",
    "min_p_sampling",
    "moe_expert_dispatch",
    "moe_expert_ffn",
    "moe_expert_reduce",
    "moe_topk_select",
    "noaux_tc",
    "per_token_quant",
    "per_token_quant_padding",
    "plain_int8_weight",
    "prefill_permute_to_masked_gemm",
    "prepare_moe_input",
    "rejection_top_p_sampling",
    "rms_norm",
    "sample_from_logits",
    "scaled_fp4_experts_quant",
    "scaled_fp4_quant",
    "shuffle_rows",
    "swiglu",
    "token_logprobs",
    "top_k_renorm_probs",
    "top_k_top_p_sampling",
]
from paddle_moe.ops import deep_gemm as deep_gemm
