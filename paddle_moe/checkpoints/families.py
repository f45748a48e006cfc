"""What each model family calls the parts of an MoE layer, in its config and among its tensors."""

import json
import re
from dataclasses import dataclass, field, replace
from typing import Any

from paddle_moe.checks import check_choice, check_int
from paddle_moe.config import MoEConfig


@dataclass(frozen=True)
class Family:
    keys: dict[str, tuple[str, ...]]  # a MoEConfig field, or "shared_experts", and the config keys that may hold it
    defaults: dict[str, Any] = field(default_factory=dict)  # of those fields, where the family's differ from ours
    fixed: dict[str, tuple[Any, ...]] = field(default_factory=dict)  # config keys, and the only values that we compute
    # The names in the family's released checkpoints. `transformers` can also save any family under its own names.
    block: str = "mlp"
    router: str = "gate.weight"
    bias: str | None = None
    projections: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")
    stacked: tuple[str, str] | None = None  # gate-up and down, if each holds all experts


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
# What a null may stand for. `transformers` takes a null norm_topk_prob for false, and a missing one for the default.
_SWITCHED_OFF = {"renormalize": False, "routed_scaling_factor": 1.0}
_MIXTRAL_KEYS = {"intermediate_size": ("intermediate_size",), "num_experts": ("num_local_experts", "num_experts")}

FAMILIES = {
    "ernie4_5_moe": Family(
        {
            "num_experts": ("moe_num_experts",),
            "top_k": ("moe_k",),
            "shared_experts": ("moe_num_shared_experts",),
            "scoring": ("scoring_func", "moe_gate_act"),
            "renormalize": ("moe_norm_gate_logits", "norm_topk_prob"),
        },
        fixed={"use_bias": (False,), "moe_group_experts": (False,), "moe_norm_min": (1e-12,)},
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
        if settings.get(key) is not None:
            check_choice(key, settings[key], accepted)
    values, spelling = dict(family.defaults), {}
    for name, keys in (_COMMON_KEYS | family.keys).items():
        found = {key: settings[key] for key in keys if settings.get(key) is not None}
        if found:
            spelling[name], values[name] = next(iter(found.items()))
            if any(value != values[name] for value in list(found.values())[1:]):
                raise ValueError(f"these keys mean the same, so they must agree: {found}")
        elif name in ("hidden_size", "intermediate_size", "num_experts", "top_k"):
            raise ValueError(f"{keys[0]} is missing")
        elif name in _SWITCHED_OFF and (nulls := [key for key in keys if key in settings]):
            default, off = values.get(name, getattr(MoEConfig, name)), _SWITCHED_OFF[name]
            if default != off:
                raise ValueError(
                    f"{nulls[0]} is null, which may mean {json.dumps(off)} or the default, {json.dumps(default)}: "
                    "write one of them"
                )
    try:
        shared_experts = values.pop("shared_experts", 0)
        check_int("shared_experts", shared_experts, 0)
        config = MoEConfig(**values)
        return replace(config, shared_intermediate_size=shared_experts * config.intermediate_size)
    except (TypeError, ValueError) as error:  # Name the user's key, not our field.
        raise ValueError(re.sub(r"\w+", lambda word: spelling.get(word[0], word[0]), str(error))) from error


def uses_bias(settings: dict[str, Any]) -> bool:
    used = settings.get("moe_use_aux_free")
    check_choice("moe_use_aux_free", used, (True, False, None))
    return used is not False and family_of(settings).bias is not None
