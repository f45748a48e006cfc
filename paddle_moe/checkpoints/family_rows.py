"""What each model family calls the parts of an MoE layer, in its config and among its tensors. This is data alone."""

from dataclasses import dataclass, field, replace
from typing import Any

from paddle_moe.activation import OAI_SLOPE

# The names in `transformers`, under which it can also save any family.
USUAL_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")
STACKED = ("experts.gate_up_proj", "experts.down_proj")


@dataclass(frozen=True)
class Family:
    """Tensors' names are relative to the block. Of several, the released checkpoints' comes first.

    Attributes:
        keys: A `MoEConfig` field, or "shared_experts" for their number, and the config keys that may hold it.
        defaults: Of those fields, where the family's differ from ours.
        fixed: Config keys, and the only values that we compute.
        per_layer: Whether a config value may be a list with an entry for each layer.
        variants: A config key and its value, and the fields that then differ.
        block: The block's name in its decoder layer.
        bias: Of the selection bias, if the family has one.
        bias_switch: The config key that can turn that bias off.
        router_bias: Of the bias on the router's logits, if the config has one.
        id_table: Of the table by which a hash layer routes token ids, if the family has such layers.
        hash_layers: How many of its first layers are those, unless the config says.
        projections: Of a routed expert's gate, up and down.
        stacked: Of gate-up and down, if the releases have all experts in one tensor.
        interleaved: Whether gate's and up's rows take turns there. Any biases are named after those tensors.
        shared: Of the shared expert.
        shared_gate: Of its gate, if the config has one.
        shared_beside: Whether it lies beside the block, not in it.
        shared_joined: Of its gate-up and down, if gate and up are one tensor.
        in_out_routers: Routers that are [in, out] whatever the experts' layout is.
        modalities: If tokens of each kind have experts of their own, the fields that differ for each.
        position: A modality's place in the config's lists, in the bias's rows and in the experts' numbering.
    """

    keys: dict[str, tuple[str, ...]]
    defaults: dict[str, Any] = field(default_factory=dict)
    fixed: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    per_layer: bool = False
    variants: dict[tuple[str, str], dict[str, Any]] = field(default_factory=dict)
    block: str = "mlp"
    router: tuple[str, ...] = ("gate.weight", "router.weight")
    bias: tuple[str, ...] = ()
    bias_switch: str | None = None
    router_bias: str = "router.bias"
    id_table: str = ""
    hash_layers: int = 0
    projections: tuple[str, str, str] = USUAL_PROJECTIONS
    stacked: tuple[str, str] | None = None
    interleaved: bool = False
    shared: tuple[str, ...] = ("shared_experts",)
    shared_gate: str = "shared_expert_gate.weight"
    shared_beside: bool = False
    shared_joined: tuple[str, str] | None = None
    in_out_routers: tuple[str, ...] = ()
    modalities: dict[str, dict[str, Any]] = field(default_factory=dict)
    position: int = 0


def like(base: Family, **changes: Any) -> Family:
    """`base` with some fields changed. Dicts are merged."""
    merged = {
        name: getattr(base, name) | value if isinstance(value, dict) else value for name, value in changes.items()
    }
    return replace(base, **merged)


_BIAS = "gate.e_score_correction_bias"
_NUMBERED = ("w1", "w3", "w2")
_SIGMOID = {"scoring": "sigmoid"}
_OWN_WIDTH = {"shared_intermediate_size": ("shared_expert_intermediate_size",)}
_COUNTED = {"shared_experts": ("num_shared_experts",)}
_ALWAYS_RENORMALIZED = {"norm_topk_prob": (True,)}

_PLAIN = Family(
    {
        "hidden_size": ("hidden_size",),
        "intermediate_size": ("moe_intermediate_size",),
        "num_experts": ("num_experts", "num_local_experts"),
        "top_k": ("num_experts_per_tok",),
        "renormalize": ("norm_topk_prob",),
        "scoring": ("scoring_func",),
        "routed_scaling_factor": ("routed_scaling_factor",),
        "swiglu_limit": ("swiglu_limit",),
    },
    fixed={"hidden_act": ("silu", "swish")},
)
# These have no dense MLP, so the experts' width has the plain key.
_ALL_MOE = like(_PLAIN, keys={"intermediate_size": ("intermediate_size",)})
_MIXTRAL = like(
    _ALL_MOE,
    keys={"num_experts": ("num_local_experts", "num_experts")},
    block="block_sparse_moe",
    projections=_NUMBERED,
)
_OLMOE = like(_ALL_MOE, defaults={"renormalize": False})
_GRANITE = like(
    _MIXTRAL,
    keys={"shared_intermediate_size": ("shared_intermediate_size",)},
    router=("router.layer.weight", "router.weight"),
    projections=USUAL_PROJECTIONS,
    stacked=("input_linear.weight", "output_linear.weight"),
    shared=("shared_mlp",),
    shared_beside=True,
    shared_joined=("input_linear", "output_linear"),
)
_ERNIE = like(
    _PLAIN,
    keys={
        "num_experts": ("moe_num_experts",),
        "top_k": ("moe_k",),
        "shared_experts": ("moe_num_shared_experts",),
        "scoring": ("scoring_func", "moe_gate_act"),
        "renormalize": ("moe_norm_gate_logits", "norm_topk_prob"),
    },
    fixed={"use_bias": (False,), "moe_group_experts": (False,), "moe_norm_min": (1e-12,)},
    bias=("moe_statics.e_score_correction_bias", "gate.moe_statics.e_score_correction_bias"),
    bias_switch="moe_use_aux_free",
)
_ERNIE_VL = like(
    _ERNIE,
    in_out_routers=("gate.weight", "gate.weight_1"),
    modalities={
        name: {
            "position": position,
            "router": (router, f"{name}_moe.gate.weight"),
            "bias": (_ERNIE.bias[0], f"{name}_moe.{_ERNIE.bias[1]}"),
            "stacked": (f"{name}_moe.{STACKED[0]}", f"{name}_moe.{STACKED[1]}"),
        }
        for position, (name, router) in enumerate([("text", "gate.weight"), ("vision", "gate.weight_1")])
    },
)
_DEEPSEEK_KEYS = {"num_experts": ("n_routed_experts",), "shared_experts": ("n_shared_experts",)}
_GROUP_KEYS = {"num_groups": ("n_group",), "top_groups": ("topk_group",)}
# Its implementations disagree on renormalising.
_DEEPSEEK_V2 = like(
    _PLAIN,
    keys=_DEEPSEEK_KEYS,
    defaults={"renormalize": False},
    fixed={"topk_method": ("greedy", "group_limited_greedy"), "norm_topk_prob": (False,)},
    variants={("topk_method", "group_limited_greedy"): {"keys": _GROUP_KEYS, "defaults": {"group_scoring": "best"}}},
)
_GLM = like(
    _PLAIN, keys=_DEEPSEEK_KEYS | _GROUP_KEYS, defaults=_SIGMOID, fixed={"topk_method": ("noaux_tc",)}, bias=(_BIAS,)
)
_SCALED = like(_GLM, defaults={"routed_scaling_factor": 2.5})
_DEEPSEEK_V3 = like(_SCALED, defaults={"num_groups": 8, "top_groups": 4})
_SINGULAR_SHARED = like(_PLAIN, keys=_OWN_WIDTH, shared=("shared_expert",))
_GATED_SHARED = like(_SINGULAR_SHARED, defaults={"shared_gate": True})

# The families by model_type. A multimodal model without an entry uses that of its language model.
FAMILIES = {
    "afmoe": like(
        _PLAIN,
        keys=_COUNTED | {"routed_scaling_factor": ("route_scale",), "scoring": ("score_func",)},
        defaults=_SIGMOID,
        fixed={"route_norm": (True,), "n_group": (1,)},
        router=("router.gate.weight",),
        bias=("expert_bias",),
    ),
    "aria": like(
        _ALL_MOE,
        keys={
            "num_experts": ("moe_num_experts",),
            "top_k": ("moe_topk",),
            "shared_experts": ("moe_num_shared_experts",),
        },
        router=("router.weight",),
        stacked=("experts.fc1.weight", "experts.fc2.weight"),
    ),
    "axk2": _SCALED,
    "beam": like(_DEEPSEEK_V3, keys={"num_experts": ("num_experts",)}),
    "cohere2_moe": like(
        _ALL_MOE, keys={"scoring": ("expert_selection_fn",)}, fixed=_ALWAYS_RENORMALIZED | {"num_shared_experts": (0,)}
    ),
    "deepseek_ocr2": _DEEPSEEK_V2,
    "deepseek_v2": _DEEPSEEK_V2,
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v32": _DEEPSEEK_V3,
    "deepseek_v4": like(
        _PLAIN,
        keys=_DEEPSEEK_KEYS,
        defaults={"scoring": "sqrtsoftplus", "routed_scaling_factor": 1.5, "swiglu_limit": 10.0, "shared_experts": 1},
        fixed=_ALWAYS_RENORMALIZED | {"n_shared_experts": (1,), "topk_method": ("noaux_tc",)},
        block="ffn",
        bias=("gate.bias", _BIAS),
        id_table="gate.tid2eid",
        hash_layers=3,
        projections=_NUMBERED,
    ),
    "dots1": like(_GLM, defaults={"renormalize": False}),
    "dots3_note": _GLM,
    "ernie4_5_moe": _ERNIE,
    "ernie4_5_moe_vl": _ERNIE_VL,
    "ernie4_5_vl_moe": _ERNIE_VL,
    "exaone_moe": like(
        _SCALED, keys=_COUNTED | {"num_experts": ("num_experts",)}, bias=("e_score_correction_bias", _BIAS)
    ),
    "flex_olmo": _OLMOE,
    "flint": like(_SINGULAR_SHARED, defaults=_SIGMOID),
    "glm4_moe": _GLM,
    "glm4_moe_lite": like(_GLM, defaults={"routed_scaling_factor": 1.8}),
    "glm4v_moe": _GLM,
    "glm5_next": like(_SCALED, defaults={"swiglu_limit": 10.0}),
    "glm_moe_dsa": _SCALED,
    "gpt_oss": like(
        _ALL_MOE,
        keys={"num_experts": ("num_local_experts",), "top_k": ("num_experts_per_tok", "experts_per_token")},
        defaults={"hidden_act": "swiglu_oai", "swiglu_limit": 7.0, "router_bias": True, "expert_bias": True},
        fixed=_ALWAYS_RENORMALIZED | {"swiglu_alpha": (OAI_SLOPE,)},
        router=("router.weight",),
        stacked=STACKED,
        interleaved=True,
    ),
    "granitemoe": _GRANITE,
    "granitemoe_swa": _GRANITE,
    "granitemoehybrid": like(_GRANITE, defaults={"shared_intermediate_size": 1024}),
    "granitemoeshared": _GRANITE,
    "hunyuan_v1_moe": like(
        _ALL_MOE,
        keys={"top_k": ("moe_topk",), "shared_experts": ("num_shared_expert",)},
        defaults={"shared_experts": 1},
        fixed=_ALWAYS_RENORMALIZED,
        per_layer=True,
        router=("gate.wg.weight",),
        shared=("shared_mlp",),
    ),
    "hy_v3": like(
        _PLAIN,
        keys=_COUNTED | {"routed_scaling_factor": ("router_scaling_factor",)},
        defaults=_SIGMOID | {"routed_scaling_factor": 2.826},
        router=("router.gate.weight", "gate.weight"),
        bias=("expert_bias", "e_score_correction_bias"),
        shared=("shared_mlp", "shared_experts"),
    ),
    "jamba": like(_OLMOE, block="feed_forward", router=("router.weight",)),
    "kimi_k2": _DEEPSEEK_V3,
    "kimi_linear": like(
        _GLM,
        keys=_COUNTED
        | {
            "num_experts": ("num_experts",),
            "top_k": ("num_experts_per_token",),
            "renormalize": ("moe_renormalize",),
            "scoring": ("moe_router_activation_func",),
            "num_groups": ("num_expert_group",),
        },
        defaults={"routed_scaling_factor": 2.446},
        block="block_sparse_moe",
        projections=_NUMBERED,
    ),
    "laguna": like(
        _PLAIN,
        keys=_OWN_WIDTH | {"routed_scaling_factor": ("moe_routed_scaling_factor",)},
        defaults=_SIGMOID,
        fixed={"moe_router_logit_softcapping": (0.0, 0), "moe_apply_router_weight_on_input": (False,)},
        bias=("experts.e_score_correction_bias", _BIAS),
        shared=("shared_expert", "shared_experts"),
    ),
    "lara_mini": like(_SINGULAR_SHARED, stacked=STACKED),
    "lfm2_moe": like(
        _PLAIN,
        defaults=_SIGMOID,
        block="feed_forward",
        bias=("expert_bias",),
        bias_switch="use_expert_bias",
        projections=_NUMBERED,
    ),
    "mellum": _PLAIN,
    "mimo_v2_flash": _GLM,
    "minicpm5_moe": like(_GLM, defaults={"routed_scaling_factor": 3.66}),
    "minimax": _MIXTRAL,
    "minimax_m2": like(_MIXTRAL, defaults=_SIGMOID, bias=("e_score_correction_bias",), bias_switch="use_routing_bias"),
    "mistral4": like(_PLAIN, keys=_DEEPSEEK_KEYS | _GROUP_KEYS, stacked=STACKED),
    "mixtral": _MIXTRAL,
    "olmoe": _OLMOE,
    "qwen2_moe": like(_GATED_SHARED, defaults={"renormalize": False}),
    "qwen3_5_moe": like(_GATED_SHARED, fixed=_ALWAYS_RENORMALIZED),
    "qwen3_moe": like(_PLAIN, defaults={"renormalize": False}),
    "qwen3_next": _GATED_SHARED,
    "qwen3_omni_moe": _PLAIN,
    "qwen3_vl_moe": like(_PLAIN, fixed=_ALWAYS_RENORMALIZED, stacked=STACKED),
    "qwen4_exp": _GATED_SHARED,
    "qwen4_moe": _GATED_SHARED,
    "solar_open": _GLM,
    "unlimited_ocr": _DEEPSEEK_V2,
}

# Families that cannot be loaded, under the feature that `FusedMoE` would need for them.
LACKING = {
    "another activation": ("gemma4", "minimax_m3", "minimax_m3_vl"),
    "other limits in its SwiGLU": ("bailing_hybrid", "hy_v4", "hy_v4_vl", "step3p5", "step3p7"),
    "the router's weights on the experts' inputs": ("llama4",),
    "experts without a gate": ("nemotron_h",),
    "another routing rule": ("kolibri1", "kolibri1_1", "longcat_flash", "phimoe"),
}
