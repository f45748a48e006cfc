"""The shape of a whole model, from its config.json."""

from dataclasses import dataclass

from paddle_moe.checkpoints.families import config_of
from paddle_moe.checks import check_choice, check_int, check_positive
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE, MoEConfig
from paddle_moe.models.families import DECODER_FAMILIES, PLAIN, DecoderFamily, Settings
from paddle_moe.models.rope import Rope, rope_of, score_growth
from paddle_moe.ops.attention_core import HEAD_DIMS
from paddle_moe.reference.latent import HEAD_DIM, ROPE_DIM

# Ids pass through float32 in the references.
MAX_VOCAB = 1 << 24
# The epsilon of latent attention's two inner norms, which do not follow `rms_norm_eps`.
LATENT_NORM_EPS = 1e-6
_SWITCHES = ("attention_bias", "rope_interleave", "tie_word_embeddings", "use_qk_norm", "use_sliding_window")
_FACTORS = ("rms_norm_eps", "embedding_multiplier", "residual_multiplier", "logits_scaling")
_LEAST = {
    "num_hidden_layers": 1,
    "num_attention_heads": 1,
    "max_position_embeddings": 1,
    "decoder_sparse_step": 1,
    "first_k_dense_replace": 0,
    "moe_layer_start_index": 0,
    "moe_layer_end_index": -1,
    "moe_layer_interval": 1,
}


@dataclass(frozen=True)
class DecoderConfig:
    """
    Attributes:
        has_experts: For each layer, whether it is an MoE one. The others have an MLP that is `dense_width` wide.
        is_latent: Whether attention is `LatentAttention`. It then has one KV head, and `head_dim` is that of a query.
        query_rank: With latent attention, the width that queries pass through, if any.
        slides: For each layer, whether it has the `sliding_window`.
        softmax_scale: None for `head_dim ** -0.5`.
        logits_scale: Multiplies the logits.
    """

    moe: MoEConfig
    vocab_size: int
    has_experts: tuple[bool, ...]
    dense_width: int
    num_heads: int
    num_kv_heads: int
    head_dim: int
    is_latent: bool
    query_rank: int | None
    rope: Rope
    rope_style: str
    sliding_window: int | None
    slides: tuple[bool, ...]
    has_sinks: bool
    softmax_scale: float | None
    qkv_bias: bool
    output_bias: bool
    qk_norm: bool
    norm_eps: float
    tied_head: bool
    embedding_scale: float
    residual_scale: float
    logits_scale: float

    @property
    def hidden_size(self) -> int:
        return self.moe.hidden_size


def decoder_config_of(given: Settings) -> DecoderConfig:
    """Obey every key that changes the result, or refuse it by name."""
    check_choice("model_type", given.get("model_type"), tuple(DECODER_FAMILIES))
    family, moe = DECODER_FAMILIES[given["model_type"]], config_of(given)
    settings = _completed(given, family)
    num_heads = settings["num_attention_heads"]
    num_kv_heads, head_dim = _latent_heads(settings) if family.is_latent else _heads(settings, moe.hidden_size)
    rope_parameters = _rope_parameters(settings, family)
    rope = rope_of(rope_parameters, ROPE_DIM if family.is_latent else head_dim, settings["max_position_embeddings"])
    has_experts = tuple(family.has_experts(settings, index) for index in range(settings["num_hidden_layers"]))
    if not all(has_experts):
        check_int("intermediate_size", settings.get("intermediate_size", 0), WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
    window, uses_window = settings["sliding_window"], settings.get("use_sliding_window")
    if "use_sliding_window" in family.defaults:
        window = window if uses_window else None
    elif window is not None:  # `transformers` would use the window all the same.
        check_choice("use_sliding_window", uses_window, (True, None))
    if window is not None:
        check_int("sliding_window", window, 1)
    if settings["attention_multiplier"] is not None:
        check_positive("attention_multiplier", settings["attention_multiplier"])
    scale = head_dim**-0.5 * score_growth(rope_parameters) if family.is_latent else settings["attention_multiplier"]
    undoes_interleaving = "rope_interleave" in family.defaults and not settings["rope_interleave"]
    return DecoderConfig(
        moe=moe,
        vocab_size=settings["vocab_size"],
        has_experts=has_experts,
        dense_width=0 if all(has_experts) else settings["intermediate_size"],
        num_heads=num_heads,
        num_kv_heads=num_kv_heads,
        head_dim=head_dim,
        is_latent=family.is_latent,
        query_rank=settings["q_lora_rank"] if family.is_latent else None,
        rope=rope,
        rope_style="neox" if undoes_interleaving else family.rope_style,
        sliding_window=window,
        slides=_sliding_layers(settings, family, window is not None),
        has_sinks=family.has_sinks,
        softmax_scale=scale,
        qkv_bias=bool(settings["attention_bias"]),
        output_bias=bool(settings["attention_bias"]) and family.output_bias,
        qk_norm=bool(settings["use_qk_norm"]),
        norm_eps=settings["rms_norm_eps"],
        tied_head=bool(settings["tie_word_embeddings"]),
        embedding_scale=float(settings["embedding_multiplier"]),
        residual_scale=float(settings["residual_multiplier"]),
        logits_scale=1 / settings["logits_scaling"],
    )


def _heads(settings: Settings, hidden_size: int) -> tuple[int, int]:
    """The number of KV heads, and their size."""
    num_heads = settings["num_attention_heads"]
    num_kv_heads = settings["num_key_value_heads"] or num_heads
    check_int("num_key_value_heads", num_kv_heads, 1)
    check_int("num_attention_heads", num_heads, num_kv_heads, multiple_of=num_kv_heads)
    head_dim = settings.get("head_dim") or hidden_size // num_heads
    check_choice("head_dim", head_dim, HEAD_DIMS)
    return num_kv_heads, head_dim


def _latent_heads(settings: Settings) -> tuple[int, int]:
    check_choice("num_key_value_heads", settings["num_key_value_heads"], (None, settings["num_attention_heads"]))
    if settings["q_lora_rank"] is not None:
        check_int("q_lora_rank", settings["q_lora_rank"], WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
    else:  # The fused input projection cannot have a bias for the latent part alone.
        check_choice("attention_bias", settings["attention_bias"], (False, None))
    return 1, HEAD_DIM


def _sliding_layers(settings: Settings, family: DecoderFamily, has_window: bool) -> tuple[bool, ...]:
    count, kinds = settings["num_hidden_layers"], settings.get("layer_types") or ()
    allowed = ["sliding_attention"] * has_window + ["full_attention"] * bool(family.slides or not has_window)
    for kind in kinds:
        check_choice("each of layer_types", kind, allowed)
    if family.slides is None or not has_window:
        return (has_window,) * count
    if kinds and len(kinds) != count:
        raise ValueError(f"layer_types must list all {count} layers, not {len(kinds)}")
    return tuple(kind == "sliding_attention" for kind in kinds) or tuple(map(family.slides, range(count)))


def _completed(given: Settings, family: DecoderFamily) -> Settings:
    """The settings with their defaults, and checked one by one."""
    fixed = {key: value for key, value in (PLAIN | family.always).items() if key not in family.defaults}
    for key, value in fixed.items():
        if given.get(key) is not None:
            check_choice(key, given[key], [value])
    settings = family.defaults | given | fixed
    for key in "vocab_size", "num_hidden_layers", "num_attention_heads":
        if key not in settings:
            raise ValueError(f"{key} is missing")
    check_int("vocab_size", settings["vocab_size"], 1, MAX_VOCAB)
    for key, least in _LEAST.items():
        check_int(key, settings.get(key, least), least)
    for key in _SWITCHES:
        check_choice(key, settings.get(key), (True, False, None))
    for key in _FACTORS:
        check_positive(key, settings[key])
    return settings


def _rope_parameters(settings: Settings, family: DecoderFamily) -> Settings:
    """RoPE's parameters. Before version 5, `transformers` kept some at the top level and the rest in rope_scaling."""
    key = "rope_scaling" if settings.get("rope_scaling") else "rope_parameters"
    if not isinstance(given := settings.get(key) or family.rope, dict):
        raise ValueError(f"{key} must be an object, not {given!r}")
    parameters = {name: settings[name] for name in ("rope_theta", "partial_rotary_factor")}
    # Where a user has added rope_scaling to a newer config, the base is still in rope_parameters.
    if key == "rope_scaling" and isinstance(newer := settings.get("rope_parameters"), dict):
        parameters |= {name: newer[name] for name in parameters if name in newer}
    parameters |= given
    trained = "original_max_position_embeddings"
    if parameters.get("rope_type", parameters.get("type")) == "yarn" and settings.get(trained) is not None:
        parameters[trained] = settings[trained]  # In `transformers` too, the outer one counts.
    for name in "rope_theta", "partial_rotary_factor":
        check_positive(name, parameters[name])
    if "partial_rotary_factor" not in family.defaults:
        check_choice("partial_rotary_factor", parameters["partial_rotary_factor"], [1.0])
    return parameters
