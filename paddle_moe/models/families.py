"""How each family's decoder differs from the plain one. `checkpoints.families` describes their MoE layers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

Settings = dict[str, Any]

# Config keys that change the result, and their plain values. A family that does not read one refuses other values.
PLAIN: Settings = {
    "attention_bias": False,
    "attention_multiplier": None,
    "attn_logit_softcapping": None,
    "clip_qkv": None,
    "compression_ratio": 1.0,
    "dual_chunk_attention_config": None,
    "embedding_multiplier": 1.0,
    "final_logit_softcapping": None,
    "is_causal": True,
    "logits_scaling": 1.0,
    "mlp_bias": False,
    "partial_rotary_factor": 1.0,
    "per_layer_config": None,
    "residual_multiplier": 1.0,
    "rope_3d": False,
    "sliding_window": None,
    "use_qk_norm": False,
    "use_rmsnorm": True,
}


@dataclass(frozen=True)
class DecoderFamily:
    """
    Attributes:
        defaults: The config keys that the family reads, and what `transformers` takes when they are missing.
        always: Where the family differs from `PLAIN` and has no key for it.
        has_experts: Whether the layer with an index is an MoE one.
        slides: Whether the layer with an index has the sliding window, unless `layer_types` says. None if all do.
        rope: The parameters of RoPE if the config has none.
        is_latent: Whether its attention is multi-head latent attention.
        output_bias: Whether `attention_bias` covers the output projection too.
    """

    defaults: Settings
    always: Settings = field(default_factory=dict)
    has_experts: Callable[[Settings, int], bool] = lambda settings, index: True
    slides: Callable[[int], bool] | None = None
    rope: Settings = field(default_factory=dict)
    rope_style: str = "neox"
    is_latent: bool = False
    has_sinks: bool = False
    output_bias: bool = True


def _ernie_has_experts(settings: Settings, index: int) -> bool:
    last = settings["moe_layer_end_index"]
    is_inside = settings["moe_layer_start_index"] <= index and (last == -1 or index <= last)
    return is_inside and (index + 1) % settings["moe_layer_interval"] == 0


def _defaults(eps: float, theta: float, length: int, kv_heads: int | None, **others: Any) -> Settings:
    common = {"rms_norm_eps": eps, "rope_theta": theta, "max_position_embeddings": length}
    return common | {"num_key_value_heads": kv_heads, "tie_word_embeddings": False} | others


def _after_the_dense_layers(settings: Settings, index: int) -> bool:
    return index >= settings["first_k_dense_replace"]


def _deepseek(length: int, dense_layers: int, **others: Any) -> DecoderFamily:
    return DecoderFamily(
        _defaults(1e-6, 1e4, length, None, attention_bias=False, q_lora_rank=1536, first_k_dense_replace=dense_layers)
        | others,
        always={"kv_lora_rank": 512, "qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128}
        | {"moe_layer_freq": 1},
        has_experts=_after_the_dense_layers,
        rope_style="interleaved",
        is_latent=True,
    )


DECODER_FAMILIES = {
    "deepseek_v2": _deepseek(2048, 0),
    **dict.fromkeys(("deepseek_v3", "kimi_k2"), _deepseek(4096, 3, rope_interleave=True)),
    "ernie4_5_moe": DecoderFamily(
        _defaults(1e-5, 5e5, 131072, 4, tie_word_embeddings=True)
        | {"moe_layer_start_index": 1, "moe_layer_end_index": -1, "moe_layer_interval": 1},
        has_experts=_ernie_has_experts,
        rope_style="interleaved",
    ),
    "qwen3_moe": DecoderFamily(
        _defaults(1e-6, 1e4, 32768, 4, attention_bias=False, use_sliding_window=False, sliding_window=4096)
        | {"decoder_sparse_step": 1, "mlp_only_layers": None},
        always={"use_qk_norm": True},
        has_experts=lambda settings, index: (
            index not in (settings["mlp_only_layers"] or ()) and (index + 1) % settings["decoder_sparse_step"] == 0
        ),
    ),
    "glm4_moe": DecoderFamily(
        _defaults(1e-5, 1e4, 131072, 8, attention_bias=False, use_qk_norm=False, partial_rotary_factor=0.5)
        | {"first_k_dense_replace": 1},
        has_experts=_after_the_dense_layers,
        output_bias=False,
    ),
    "gpt_oss": DecoderFamily(
        _defaults(1e-5, 1.5e5, 131072, 8, attention_bias=True, head_dim=64, sliding_window=128),
        slides=lambda index: index % 2 == 0,
        rope={"rope_type": "yarn", "factor": 32.0, "truncate": False, "original_max_position_embeddings": 4096},
        has_sinks=True,
    ),
    "mixtral": DecoderFamily(_defaults(1e-5, 1e6, 131072, 8, sliding_window=None)),
    "granitemoe": DecoderFamily(
        _defaults(1e-6, 1e4, 2048, None, attention_bias=False)
        | dict.fromkeys(("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"), 1.0)
    ),
}
