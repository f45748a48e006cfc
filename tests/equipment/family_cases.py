"""A small `transformers` model of each family that we read, with no MoE weight or setting left at its default."""

import torch
import transformers

from paddle_moe.checkpoints.family_rows import FAMILIES

# The names of released checkpoints that `transformers` knows by another.
ALIASES = {"kimi_k2": "deepseek_v3", "ernie4_5_moe_vl": "ernie4_5_vl_moe"}
# Multimodal models that have no row, and their language models.
WRAPPERS = {"kimi_k25": "deepseek_v3", "mistral3": "mistral4", "internvl": "qwen3_moe"}
MODEL_TYPES = sorted({*FAMILIES, *WRAPPERS} - {*ALIASES})
HIDDEN = 128

# Each is set wherever a config has it.
LANGUAGE = {
    "vocab_size": 32, "hidden_size": HIDDEN, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0, "initializer_range": 0.1,
    "q_lora_rank": 128, "kv_lora_rank": 128, "index_n_heads": 2, "linear_num_heads": 2, "mamba_n_heads": 4,
    "first_k_dense_replace": 1, "num_dense_layers": 1, "num_nextn_predict_layers": 0, "moe_intermediate_size": 128,
    "num_experts": 8, "num_local_experts": 8, "n_routed_experts": 8, "moe_num_experts": 8,
    "num_experts_per_tok": 3, "num_experts_per_token": 3, "moe_k": 3, "moe_topk": 3,
    "n_shared_experts": 3, "num_shared_experts": 3, "moe_num_shared_experts": 3,
    "shared_experts_intermediate_size": 128, "shared_intermediate_size": 384, "shared_expert_intermediate_size": 384,
}  # fmt: skip
ROUTING = {
    "n_group": 4, "num_expert_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7, "route_scale": 1.7,
    "router_scaling_factor": 1.7, "moe_routed_scaling_factor": 1.7, "swiglu_limit": 1.0,
}  # fmt: skip
RENORMALIZE = ("norm_topk_prob", "moe_renormalize")
_ENCODER = {
    "depth": 1, "num_hidden_layers": 1, "encoder_layers": 1, "hidden_size": 64, "intermediate_size": 64, "d_model": 80,
    "encoder_ffn_dim": 64, "num_heads": 2, "num_attention_heads": 2, "num_key_value_heads": 2, "mlp_dim": 64,
    "out_hidden_size": HIDDEN, "output_dim": HIDDEN, "vocab_size": 32, "downsample_hidden_size": 16,
    "projection_intermediate_size": 64, "deepstack_visual_indexes": [0], "downsample_channels": [64, 64],
    "per_layer_config": {}, "adapter_in_dim": 64, "adapter_input_size": 64, "adapter_output_size": HIDDEN,
    "adapter_out_dim": HIDDEN,
}  # fmt: skip
_OWN = {
    "cohere2_moe": {"num_shared_experts": 0, "expert_selection_fn": "sigmoid", "norm_topk_prob": True},
    "deepseek_v2": {"norm_topk_prob": False},
    "deepseek_v4": {"mlp_layer_types": ["hash_moe", "moe"], "n_shared_experts": 1, "norm_topk_prob": True,
                    "o_groups": 2, "o_lora_rank": 16, "layer_types": ["sliding_attention"] * 2},
    "ernie4_5_vl_moe_text": {"moe_intermediate_size": [256, 128], "head_dim": 128, "num_attention_heads": 1,
                             "num_key_value_heads": 1},
    "flint": {"mlp_only_layers": [0]},
    "glm4v_moe_text": {"head_dim": 128},
    "hunyuan_v1_moe": {"head_dim": 64, "moe_topk": [3, 3]},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
}  # fmt: skip


def _shrunk(config, is_language):
    """The settings that make a config small, those inside it included."""
    saved = config.to_dict()
    changes = {key: value for key, value in (LANGUAGE if is_language else _ENCODER).items() if key in saved}
    if is_language:
        if "mlp_layer_types" in saved:
            changes["mlp_layer_types"] = ["dense", "sparse"]
        changes |= {key: value for key, value in ROUTING.items() if key in saved}
        changes |= {key: not saved[key] for key in RENORMALIZE if key in saved}
    for key, inner in vars(config).items():
        if isinstance(inner, transformers.PreTrainedConfig):
            changes[key] = {"model_type": inner.model_type} | _shrunk(inner, key == "text_config")
    return changes | _OWN.get(config.model_type, {})


def make_family_model(model_type, **changes):
    """Its weights are float32, but hold bf16 values. Layer 1 is an MoE layer."""
    torch.manual_seed(0)
    inner = {"text_config": {"model_type": WRAPPERS[model_type]}} if model_type in WRAPPERS else {}
    usual = transformers.AutoConfig.for_model(model_type, **inner)
    settings = _shrunk(usual, usual.get_text_config() is usual) | changes
    if model_type == "qwen3_omni_moe":
        settings = {"thinker_config": settings["thinker_config"], "enable_audio_output": False}
    config = transformers.AutoConfig.for_model(model_type, **settings)
    model = model_class(config)._from_config(config).eval().requires_grad_(False)
    for block in moe_modules(model, 1):
        for name, value in block.state_dict().items():
            value.normal_(std=0.03 if "bias" in name else 0.1)
    for name, table in model.state_dict().items():
        if name.endswith("tid2eid"):
            table.copy_(torch.rand(len(table), config.n_routed_experts).argsort()[:, : table.shape[1]])
    for value in model.state_dict().values():
        value.copy_(value.bfloat16() if value.is_floating_point() else value)
    return model


def model_class(config):
    if config.get_text_config() is config and type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    if type(config) in transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING:
        return transformers.MODEL_FOR_MULTIMODAL_LM_MAPPING[type(config)]
    return transformers.MODEL_FOR_PRETRAINING_MAPPING[type(config)]


def moe_modules(model, index):
    """A layer's block, and the shared expert that Granite has beside it."""
    name = next(name for name, _ in model.named_modules() if f"layers.{index}." in name and name.endswith(".experts"))
    layer = model.get_submodule(name.partition(f"layers.{index}.")[0] + f"layers.{index}")
    names = ("mlp", "block_sparse_moe", "feed_forward", "shared_mlp")
    return [getattr(layer, name) for name in names if getattr(layer, name, None) is not None]


def moe_output(model, x, **options):
    outputs = (module(x, **options) for module in moe_modules(model, 1))
    return sum(output[0] if isinstance(output, tuple) else output for output in outputs).reshape(x.shape).numpy()
