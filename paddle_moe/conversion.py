"""Replaces the MoE blocks of a PaddleFormers model, and gives it new weights."""

import functools
from typing import Any, NamedTuple

import paddle

from paddle_moe import places
from paddle_moe.checkpoints import StoredLayer
from paddle_moe.checks import FLOAT_TYPES, check_choice
from paddle_moe.dispatch import Backend
from paddle_moe.formats import FORMATS
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.quantized import QuantizedLayer
from paddle_moe.layers.state import State, overwrite
from paddle_moe.layers.updates import Given, Pairs, Use, WeightNames, here, write_moe
from paddle_moe.router import join_terms


class FusedMoEWithLogits(FusedMoE):
    """Like Qwen3's block, returns the router's float32 logits [tokens, experts] after the output."""

    def forward(  # type: ignore[override]
        self, x: paddle.Tensor, capacity: int | None = None
    ) -> tuple[paddle.Tensor, paddle.Tensor]:
        y = super().forward(x, capacity)
        with places.as_default(places.place_of(x)):
            tokens = x.reshape([-1, self.config.hidden_size]).astype("float32")
            return y, paddle.matmul(tokens, self.router_weight, transpose_y=True)

    def _pack(self, state: State, backend: Backend) -> State:
        return super()._pack(state, backend) | {"router_weight": state["gate.weight"].clone()}


class _Kind(NamedTuple):
    model_type: str
    # The config keys that the class reads. It ignores any others, such as DeepSeek's `scoring_func`, and so must we.
    keys: str
    replacement: type[FusedMoE] = FusedMoE


_COMMON_KEYS = "hidden_size moe_intermediate_size hidden_act"
_KINDS = {
    "Ernie4_5_MoeSparseMoeBlock": _Kind(
        "ernie4_5_moe",
        "moe_num_experts moe_k moe_num_shared_experts scoring_func moe_norm_gate_logits moe_use_aux_free "
        "moe_group_experts use_bias",
    ),
    "Qwen3MoeSparseMoeBlock": _Kind("qwen3_moe", "num_experts num_experts_per_tok norm_topk_prob", FusedMoEWithLogits),
    "DeepseekV3MoE": _Kind(
        "deepseek_v3",
        "n_routed_experts num_experts_per_tok n_shared_experts n_group topk_group norm_topk_prob routed_scaling_factor",
    ),
}
_PARALLEL_SIZES = ("tensor_model_parallel_size", "expert_model_parallel_size", "moe_world_size")


class _BlockWeights:
    """A block in memory, read like a checkpoint."""

    in_out = True

    def __init__(self, name: str, block: paddle.nn.Layer, kind: _Kind) -> None:
        self.source, self._tensors = name, block.state_dict()
        self.names = self._tensors.keys()
        self.settings: dict[str, Any] = {"model_type": kind.model_type}
        keys = f"{_COMMON_KEYS} {kind.keys}".split()
        self.settings |= {key: getattr(block.config, key) for key in keys if hasattr(block.config, key)}

    def names_under(self, prefix: str) -> list[str]:
        return [name for name in self.names if name.startswith(prefix)]

    def where(self, name: str | None = None) -> str:
        return self.source if name else f"{self.source}.config"

    def read(self, name: str) -> paddle.Tensor:
        return self._tensors[name].detach()

    def release(self) -> None:
        """The block keeps its tensors until it is replaced."""


class _WeightLoader:
    """A converted model's `load_weights`, which takes the names and shapes that the model had before conversion."""

    def __init__(self, model: paddle.nn.Layer, settings_by_block: dict[str, dict[str, Any]]) -> None:
        self._model, self._settings_by_block = model, settings_by_block

    def __call__(self, pairs: Pairs) -> None:
        """Write float tensors into the model's own memory. A wrong name, shape or value raises before any write."""
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            for path, given in self._names.by_layer(pairs).items():
                layer = self._model.get_sublayer(path)
                if path in self._settings_by_block:
                    _write_block(layer, given)
                    continue
                for use, _, tensor in given:
                    with places.as_default((target := getattr(layer, use.detail)).place):
                        overwrite(target.detach(), here(tensor).contiguous())

    @functools.cached_property
    def _names(self) -> WeightNames:
        names = WeightNames(in_out=True)
        for path, layer in self._model.named_sublayers(include_self=True, remove_duplicate=False):
            if path in self._settings_by_block:
                names.add_moe(f"{path}.", path, self._settings_by_block[path], layer.config)
            elif not isinstance(layer, QuantizedLayer):
                for key, tensor in (layer._parameters | layer._buffers).items():
                    if tensor is not None and tensor.dtype in FLOAT_TYPES:
                        names.add(f"{path}.{key}".removeprefix("."), tensor.shape, Use(path, "plain", key))
        return names


def _write_block(layer: FusedMoE, given: Given) -> None:
    layer._load_writes()
    with places.as_default(place := layer._anchor().place):
        try:
            write_moe(layer, given)
        finally:
            if isinstance(layer, FusedMoEWithLogits):
                overwrite(layer.router_weight, join_terms(layer._buffers["router_terms"]))
            places.synchronize(place)  # Kernels read their weights without waiting for earlier kernels.


def _open_block(name: str, block: paddle.nn.Layer) -> StoredLayer:
    for key in _PARALLEL_SIZES:
        if (size := getattr(block.config, key, None) or 1) > 1:
            raise ValueError(f"{name} is split over devices ({key} is {size}), but convert needs whole blocks")
    if not all(weight._is_initialized() for weight in block.parameters()):
        raise ValueError(f"{name} has no weights yet: load them before convert")
    weights = _BlockWeights(name, block, _KINDS[type(block).__name__])
    stored = StoredLayer(weights, "", block.parameters()[0].place)
    stored.router()  # Reading checks the types, shapes and values.
    for expert in stored.block.experts:
        stored.matrices(expert)
    return stored


def convert(model: paddle.nn.Layer, weight_format: str = "fp8", backend: str = "auto") -> dict[str, FusedMoE]:
    """Replace the MoE blocks of a PaddleFormers ERNIE-4.5, Qwen3-MoE or DeepSeek-V3 model, in place, for inference.

    Every block is checked before any is replaced. Each new layer is on the device of the block that it replaces.
    The model gains `load_weights(pairs)`, which takes float tensors of its former state dict.

    Returns:
        The new layers, by their names in `model`.
    """
    if not isinstance(model, paddle.nn.Layer):
        raise TypeError(f"model must be a paddle.nn.Layer, not {type(model).__name__}")
    check_choice("weight_format", weight_format, [name for name, kind in FORMATS.items() if not kind.calibrated])
    if getattr(model, "is_fleet", False) or type(model).__module__.startswith("paddlefleet"):
        raise ValueError(
            f"{type(model).__name__} is a PaddleFleet model, which convert does not know. "
            "For Qwen3-MoE, build Qwen3MoeForCausalLMDeprecated instead."
        )
    pending = [
        (name, _KINDS[type(layer).__name__].replacement, _open_block(name, layer))
        for name, layer in model.named_sublayers()
        if type(layer).__name__ in _KINDS
    ]
    if not pending:
        converted = any(isinstance(layer, FusedMoE) for layer in model.sublayers())
        cause = "is already converted" if converted else f"holds no {' or '.join(_KINDS)}"
        raise ValueError(f"There is nothing to convert: {type(model).__name__} {cause}.")
    replaced, settings = {}, {name: stored.settings for name, _, stored in pending}
    while pending:  # Popping frees each old block before the next new one is made.
        name, replacement, stored = pending.pop(0)
        layer = replaced[name] = replacement._from_stored(stored, weight_format, backend)
        layer.training = model.training
        model.set_sublayer(name, layer)
    model.load_weights = _WeightLoader(model, settings)
    return replaced
