"""Reads a checkpoint's quantization_config: which encodings its matrices may have, or why we cannot compute them."""

import re
from collections.abc import Callable, Collection
from typing import Any

import paddle

from paddle_moe.checkpoints import encodings, integers, weight_only
from paddle_moe.checkpoints.encodings import KNOWN, Encoding
from paddle_moe.checkpoints.families import nested_settings
from paddle_moe.checks import FP8, check_int
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.formats.groups import GROUP

Settings = dict[str, Any]


def _refusal(what: str) -> ValueError:
    return ValueError(f"quantization_config has {what}, but weights must be {KNOWN}")


def _require(config: Settings, key: str, accepted: Collection[Any]) -> None:
    if config.get(key) and config[key] not in accepted:
        raise _refusal(f"{key} {config[key]!r}")


def _object(name: str, value: Any) -> Settings:
    if not isinstance(value or {}, dict):
        raise ValueError(f"{name} must be an object, not {value!r}")
    return value or {}


def _group_size(config: Settings) -> int | None:
    size = config.get("group_size", config.get("q_group_size", BLOCK))
    if size is None or size == -1:
        return None
    check_int("group_size", size, 1)
    return size


def _awq(config: Settings) -> list[Encoding]:
    for key in ("bits", "w_bit"):
        _require(config, key, (4,))
    for key in ("version", "format"):
        _require(config, key, ("gemm", "GEMM"))
    return integers.awq(_group_size(config))


def _gptq(config: Settings) -> list[Encoding]:
    _require(config, "bits", (4, 8))
    _require(config, "is_marlin_format", ())
    for key in ("checkpoint_format", "format"):
        _require(config, key, ("gptq", "gptq_v2"))
    group = _group_size(config)
    if config.get("desc_act") and group and not config.get("static_groups"):
        raise _refusal("reordered GPTQ (desc_act)")
    is_v2 = (config.get("checkpoint_format") or config.get("format")) == "gptq_v2"
    return integers.gptq(config.get("bits") or 4, group, is_v2)


def _compressed_tensors(config: Settings) -> list[Encoding]:
    found = []
    for scheme in _object("config_groups", config.get("config_groups")).values():
        weights = _object("weights", _object("each of config_groups", scheme).get("weights"))
        activations = _object("input_activations", scheme.get("input_activations"))
        bits, strategy = weights.get("num_bits", 8), weights.get("strategy")
        if not weights:
            continue
        if weights.get("type", "int") != "int":
            if bits not in (4, 8) or (bits == 8 and strategy == "group"):
                raise _refusal(f"{weights['type']} weights of {bits} bits by {strategy}, such as MXFP8 or MXFP6")
            _require(weights, "block_structure", ([BLOCK, BLOCK], f"{BLOCK}x{BLOCK}"))
            continue
        if bits not in (4, 8) or (activations and bits != 8):
            raise _refusal(f"W{bits}A{activations.get('num_bits', 16)}")
        if weights.get("actorder") in (True, "group", "dynamic"):
            raise _refusal("reordered GPTQ (actorder)")
        group = _group_size({"group_size": weights.get("group_size")})
        found.append(integers.compressed(bits, group, weights.get("symmetric", True)))
    return found


def _modelopt(config: Settings) -> list[Encoding]:
    if re.search("INT4|W4A8|MXFP", str(config.get("quant_algo"))):
        raise _refusal(f"quant_algo {config['quant_algo']!r}")
    return []


def _fastdeploy(config: Settings) -> list[Encoding]:
    """FastDeploy has keys of its own in place of quant_method."""
    kinds = ("block_wise_fp8", *weight_only.BITS)
    _require(config, "moe_quant_type", kinds)
    if isinstance(config.get("quantization"), str):  # ModelOpt may have an object here.
        _require(config, "quantization", (*kinds, "mix_quant", "kvcache"))
    named = [config.get(key) for key in ("quantization", "moe_quant_type", "image_moe_quant_type", "dense_quant_type")]
    found = [each for name, bits in weight_only.BITS.items() if name in named for each in weight_only.encodings(bits)]
    if found and not config.get("is_permuted", True):
        raise _refusal("WINT4 or WINT8 without is_permuted")
    return found


# For each quant_method, a function that returns the encodings which only its config can describe.
_METHODS: dict[str, Callable[[Settings], list[Encoding]]] = {
    "fp8": lambda config: [],
    "w8a8_int8": lambda config: [],
    "modelopt": _modelopt,
    "modelopt_fp4": _modelopt,
    "compressed-tensors": _compressed_tensors,
    "awq": _awq,
    "gptq": _gptq,
    "mxfp4": lambda config: [encodings.mxfp4("blocks", "scales", GROUP // 2)],
}


def quantization_of(settings: Settings) -> Settings:
    """The quantization_config, from a multimodal model's outer config or from its language model's."""
    found = (_object("quantization_config", config.get("quantization_config")) for config in nested_settings(settings))
    return next(filter(None, found), {})


def encodings_of(settings: Settings) -> list[Encoding]:
    """The encodings that a checkpoint with this config may hold. If two fit the same tensors, the first wins."""
    config = quantization_of(settings)
    _require(config, "quant_method", list(_METHODS))
    _require(config, "scale_fmt", ("float", "ue8m0"))
    _require(config, "weight_block_size", ([BLOCK, BLOCK],))
    _require(config, "transform_config", ())  # rotations of the activations
    has_blocks, is_ue8m0 = bool(config.get("weight_block_size")), config.get("scale_fmt") == "ue8m0"
    _require(config, "activation_scheme", ("dynamic",) if has_blocks else ("dynamic", "static"))
    found = [
        encodings.FLOATS,
        encodings.MODELOPT_NVFP4,
        encodings.COMPRESSED_NVFP4,
        encodings.block_fp8("quant_weight", "weight_scale", is_ue8m0),
        *(encodings.block_fp8("weight", scales, is_ue8m0) for scales in ("weight_scale_inv", "weight_scale", "scale")),
        *encodings.by_channel(FP8, "weight_scale"),
        # WINT8 may have the names and shapes of plain int8, so only the config tells them apart.
        *(_fastdeploy(config) or encodings.by_channel(paddle.int8, "weight_scale")),
        *_METHODS[config.get("quant_method") or "fp8"](config),
        encodings.mxfp4("weight_packed", "weight_scale"),
    ]
    # If the names alone identify the encoding, a rank need not open the files that hold other ranks' experts.
    if not has_blocks:
        found += encodings.by_channel(FP8, "weight_scale_inv")
    if "fp4" in (config.get("expert_dtype"), nested_settings(settings)[-1].get("expert_dtype")):
        found += [encodings.mxfp4("weight", scales) for scales in ("weight_scale_inv", "scale")]
    return found
