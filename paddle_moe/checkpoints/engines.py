"""Writes a quantised checkpoint's config so that other programs either read the weights correctly or refuse them."""

import re
from typing import Any

from paddle_moe.checkpoints.block import LANGUAGE_LAYER
from paddle_moe.checkpoints.families import family_of
from paddle_moe.formats import nvfp4
from paddle_moe.formats.fp8 import BLOCK

# FastDeploy 2.4 assumes that every projection of an FP8 checkpoint is FP8, so these families get them all quantised.
# It drops the scales of latent attention's kv_b_proj, so it cannot load DeepSeek-style models.
_FASTDEPLOY_FAMILIES = ("ernie4_5_moe", "glm4_moe", "qwen3_moe")
_PROJECTION = re.compile(r".*\.(?:(self_attn\.)[qkv]_proj|(mlp\.)(?:gate|up)_proj|self_attn\.o_proj|mlp\.down_proj)")


def _suits_fastdeploy(settings: dict[str, Any], weight_format: str) -> bool:
    return weight_format == "fp8" and settings["model_type"] in _FASTDEPLOY_FAMILIES


def projections_to_quantize(settings: dict[str, Any], weight_format: str, linears: list[str]) -> list[list[str]]:
    """Those among `linears` that must be quantised beside the experts, in the groups that engines join."""
    groups: dict[str, list[str]] = {}
    if _suits_fastdeploy(settings, weight_format):
        for match in filter(None, map(_PROJECTION.fullmatch, linears)):
            groups.setdefault(match[0][: match.end(match.lastindex or 0)], []).append(match[0])
    return list(groups.values())


def quantized_settings(settings: dict[str, Any], weight_format: str, untouched: list[str]) -> dict[str, Any]:
    """The content of config.json. `untouched` names the linear layers that are still floats."""
    # A vision tower's layers are named whole, since `transformers` may split their matrices under new names.
    layers = (re.match(r".*\b(layers|blocks)\.\d+", name) for name in untouched if not LANGUAGE_LAYER.match(f"{name}."))
    untouched = sorted({*untouched, *(layer[0] for layer in layers if layer)})
    written = settings | {"quantization_config": _quantization_config(weight_format, untouched)}
    # FastDeploy recognises the Hugging Face layout by `torch_dtype`, and refuses a config that has both keys.
    dtype = written.pop("dtype", None) or settings.get("torch_dtype") or "bfloat16"
    written["torch_dtype"] = dtype
    if not _suits_fastdeploy(settings, weight_format):
        written["dtype"] = dtype
    # `transformers` looks for its weights under this key, and raises an error that quotes it if it is no file name.
    if weight_format == "nvfp4":
        written["transformers_weights"] = "none, since transformers ignores the global scales of NVFP4 experts"
    elif family_of(settings).stacked:
        written["transformers_weights"] = "none, since transformers does not find this family's quantised experts"
    else:
        written.pop("transformers_weights", None)
    return written


def _quantization_config(weight_format: str, untouched: list[str]) -> dict[str, Any]:
    if weight_format == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": untouched,
            "ignored_layers": untouched,  # the name that vLLM and SGLang knew first
        }
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": nvfp4.BLOCK, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | {"scale_dtype": "float8_e4m3fn"}}},
        "ignore": untouched,
    }
