"""Finds a model's family, and reads its config as that family does."""

import json
import re
from dataclasses import replace
from typing import Any

from paddle_moe.checkpoints.family_rows import FAMILIES, LACKING, Family, like
from paddle_moe.checks import check_choice, check_int
from paddle_moe.config import MoEConfig

_INNER_CONFIGS = ("thinker_config", "text_config", "llm_config", "language_config")
# What a null may mean. `transformers` reads a null norm_topk_prob as false, but a missing one as the default.
_SWITCHED_OFF = {"renormalize": False, "routed_scaling_factor": 1.0}


def nested_settings(settings: dict[str, Any]) -> list[dict[str, Any]]:
    """A model's config, followed by the nested configs down to that of its language model."""
    inner = next((settings[key] for key in _INNER_CONFIGS if isinstance(settings.get(key), dict)), None)
    return [settings, *(nested_settings(inner) if inner else [])]


def family_of(settings: dict[str, Any], modality: str = "text") -> Family:
    """`modality` chooses among the sets of experts, in a family that has one for each kind of token."""
    family = _row(settings)
    for (key, value), changes in family.variants.items():
        if nested_settings(settings)[-1].get(key) == value:
            family = like(family, **changes)
    check_choice("modality", modality, list(family.modalities) or ["text"])
    return replace(family, **family.modalities.get(modality, {}))


def _row(settings: dict[str, Any]) -> Family:
    for config in nested_settings(settings):
        model_type = str(config.get("model_type")).removesuffix("_text")
        if model_type in FAMILIES:
            return FAMILIES[model_type]
        for need, model_types in LACKING.items():
            if model_type in model_types:
                raise ValueError(
                    f"{model_type} needs {need}, which FusedMoE lacks. model_type must be one of {', '.join(FAMILIES)}"
                )
    raise ValueError(f"model_type must be one of {', '.join(FAMILIES)}, not {settings.get('model_type')!r}")


def config_of(settings: dict[str, Any], modality: str = "text") -> MoEConfig:
    """The MoE layers' config, from the content of a model's config.json."""
    family, language = family_of(settings, modality), nested_settings(settings)[-1]
    for key, accepted in family.fixed.items():
        if language.get(key) is not None:
            check_choice(key, language[key], accepted)
    values, spelling = _fields(family, language)
    try:
        shared_experts = values.pop("shared_experts", 0)
        check_int("shared_experts", shared_experts, 0)
        config = MoEConfig(**values)
        if not shared_experts:
            return config
        # All modalities have the same shared experts, which are as wide as the first one's routed experts.
        width = config_of(settings).intermediate_size if family.position else config.intermediate_size
        return replace(config, shared_intermediate_size=shared_experts * width)
    except (TypeError, ValueError) as error:  # Name the user's key, not our field.
        raise ValueError(re.sub(r"\w+", lambda word: spelling.get(word[0], word[0]), str(error))) from error


def hash_vocab_size(settings: dict[str, Any], index: int) -> int:
    """That field of the config of decoder layer `index`. The list of layers' types outranks their count."""
    family, language = family_of(settings), nested_settings(settings)[-1]
    if not family.id_table:
        return 0
    types, count = language.get("mlp_layer_types"), language.get("num_hash_layers")
    if types is None:
        count = family.hash_layers if count is None else count
        check_int("num_hash_layers", count, 0)
        is_hash = index < count
    elif isinstance(types, list) and all(each in ("hash_moe", "moe") for each in types):
        is_hash = types[index : index + 1] == ["hash_moe"]
    else:
        raise ValueError(f"mlp_layer_types must be a list of 'hash_moe' and 'moe', not {types!r}")
    if not is_hash:
        return 0
    if (size := language.get("vocab_size")) is None:
        raise ValueError("vocab_size is missing")
    check_int("vocab_size", size, 1)
    return size


def _fields(family: Family, settings: dict[str, Any]) -> tuple[dict[str, Any], dict[str, str]]:
    """The fields' values, and the keys that they came from."""
    values, spelling = dict(family.defaults), {}
    for name, keys in family.keys.items():
        found = {key: _entry(family, settings[key]) for key in keys if settings.get(key) is not None}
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
    return values, spelling


def _entry(family: Family, value: Any) -> Any:
    """The list's entry for this modality, or the one that all layers share. `MoEConfig` refuses any other list."""
    if isinstance(value, list) and value:
        if len(value) == len(family.modalities):
            return value[family.position]
        if family.per_layer and value.count(value[0]) == len(value):
            return value[0]
    return value


def uses_bias(settings: dict[str, Any]) -> bool:
    family = family_of(settings)
    if not family.bias_switch:
        return bool(family.bias)
    used = nested_settings(settings)[-1].get(family.bias_switch)
    check_choice(family.bias_switch, used, (True, False, None))
    return used is not False
