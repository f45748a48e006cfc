"""What each model family calls the parts of an MoE layer, in its config and among its tensors."""

from dataclasses import dataclass, field
from typing import Any

from paddle_moe.config import MoEConfig


@dataclass(frozen=True)
class Family:
    keys: dict[str, tuple[str, ...]]  # a MoEConfig field, or "shared_experts", and the config keys that may hold it
    defaults: dict[str, Any] = field(default_factory=dict)  # of those fields, where the family's differ from ours
    fixed: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # config keys, and the only values that we compute
    block: str = "mlp"
    router: str = "gate.weight"
    bias: str | None = None
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked: tuple[str, str] = ("experts.gate_up_proj", "experts.down_proj")  # if all experts are in one tensor


_COMMON_KEYS = {
    "hidden_size": ("hidden_size",),
    "intermediate_size": ("moe_intermediate_size",),
    "top_k": ("num_experts_per_tok",),
    "renormalize": ("norm_topk_prob",),
    "scoring": ("scoring_func",),
    "routed_scaling_factor": ("routed_scaling_factor",),
    "swiglu_limit": ("swiglu_limit",),
}
_COMMON_FIXED: dict[str, tuple[Any, ...]] = {"hidden_act": ("silu", "swish")}
_MIXTRAL_KEYS = {"intermediate_size": ("intermediate_size",), "num_experts": ("num_local_experts", "num_experts")}

FAMILIES = {
    "ernie4_5_moe": Family(
        {"num_experts": ("moe_num_experts",), "top_k": ("moe_k",), "shared_experts": ("moe_num_shared_experts",)},
        fixed={"use_bias": (False,), "moe_gate_act": ("softmax",)},
        bias="moe_statics.e_score_correction_bias",
    ),
    "qwen3_moe": Family({"num_experts": ("num_experts", "num_local_experts")}, {"renormalize": False}),
    "deepseek_v3": Family(
        {
            "num_experts": ("n_routed_experts",),
            "shared_experts": ("n_shared_experts",),
            "num_groups": ("n_group",),
            "top_groups": ("topk_group",),
        },
        {"scoring": "sigmoid", "routed_scaling_factor": 2.5, "num_groups": 8, "top_groups": 4},
        {"topk_method": ("noaux_tc",)},
        bias="gate.e_score_correction_bias",
    ),
    "mixtral": Family(_MIXTRAL_KEYS, block="block_sparse_moe", projections=("w1", "w3", "w2")),
    "granitemoe": Family(
        _MIXTRAL_KEYS,
        block="block_sparse_moe",
        router="router.layer.weight",
        stacked=("input_linear.weight", "output_linear.weight"),
    ),
}


def family_of(settings: dict[str, Any]) -> Family:
    model_type = settings.get("model_type")
    if not isinstance(model_type, str) or model_type not in FAMILIES:
        raise ValueError(f"model_type must be one of {', '.join(FAMILIES)}, not {model_type!r}")
    return FAMILIES[model_type]


def config_of(settings: dict[str, Any]) -> MoEConfig:
    """The MoE layers' config, from the content of a model's config.json."""
    family = family_of(settings)
    for key, accepted in (_COMMON_FIXED | family.fixed).items():
        if settings.get(key) is not None and settings[key] not in accepted:
            raise ValueError(f"{key} must be {' or '.join(map(repr, accepted))}, not {settings[key]!r}")
    values = dict(family.defaults)
    for name, keys in (_COMMON_KEYS | family.keys).items():
        if found := [settings[key] for key in keys if settings.get(key) is not None]:
            values[name] = found[0]
        elif name in ("hidden_size", "intermediate_size", "num_experts", "top_k"):
            raise ValueError(f"{keys[0]} is missing")
    shared_experts = values.pop("shared_experts", 0)
    return MoEConfig(**values, shared_intermediate_size=shared_experts and shared_experts * values["intermediate_size"])
