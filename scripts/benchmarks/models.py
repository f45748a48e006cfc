"""The configs of the whole models that are timed and checked at full size."""

from typing import Any

QWEN = "Qwen3-30B-A3B"
MODELS: dict[str, dict[str, Any]] = {
    QWEN: {
        "model_type": "qwen3_moe", "vocab_size": 151936, "hidden_size": 2048, "num_hidden_layers": 48,
        "num_attention_heads": 32, "num_key_value_heads": 4, "head_dim": 128, "max_position_embeddings": 40960,
        "rope_theta": 1e6, "moe_intermediate_size": 768, "num_experts": 128, "num_experts_per_tok": 8,
        "norm_topk_prob": True,
    },
    "ERNIE-4.5-21B-A3B": {
        "model_type": "ernie4_5_moe", "vocab_size": 103424, "hidden_size": 2560, "num_hidden_layers": 28,
        "num_attention_heads": 20, "num_key_value_heads": 4, "head_dim": 128, "intermediate_size": 12288,
        "moe_intermediate_size": 1536, "moe_num_experts": 64, "moe_k": 6, "moe_num_shared_experts": 2,
    },
}  # fmt: skip
