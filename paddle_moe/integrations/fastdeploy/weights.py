"""The experts of one FastDeploy layer, in each format that it may hold them in."""

from abc import ABC, abstractmethod
from typing import Any

import paddle

from paddle_moe import extension, ops, places
from paddle_moe.config import MoEConfig
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.moe_weights import ACTIVATION_SCALES, BIAS, ROUTER
from paddle_moe.reference.gemm import groups_of_rows

PROJECTIONS = ("up_gate_proj", "down_proj")
State = dict[str, paddle.Tensor]


class BlockFp8:
    """Reads the layer's parameters anew on each call, since loading and weight updates replace them."""

    name = "block FP8"

    def __init__(self, ue8m0: bool) -> None:
        self._ue8m0 = ue8m0
        self.low_latency_options = {"use_fp8": True} | ({"use_ue8m0": True} if ue8m0 else {})

    def for_dispatch(self, x: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor | None]:
        """The rows that travel to other ranks, and their scales."""
        codes, scales = ops.per_token_quant(x, BLOCK, self._ue8m0)
        return codes, scales

    def experts(self, layer: Any, x: Any, ids: paddle.Tensor, weights: paddle.Tensor, usual_rows: int) -> paddle.Tensor:
        return ops.fp8_experts(x, ids, weights, *self._tensors(layer), usual_rows)

    def masked_experts(self, layer: Any, x: Any, counts: paddle.Tensor, usual_rows: int) -> paddle.Tensor:
        return ops.fp8_masked_experts(x, counts, *self._tensors(layer), usual_rows)

    def _tensors(self, layer: Any) -> tuple[Any, Any, Any, Any]:
        gate_up = layer.up_gate_proj_weight, layer.up_gate_proj_weight_scale_inv
        return *gate_up, layer.down_proj_weight, layer.down_proj_weight_scale_inv


class Repacked(ABC):
    """The first call moves the weights into a `FusedMoE`, whose kernels read another layout, and frees the engine's."""

    name: str
    _freed: tuple[str, ...] = ("weight",)

    def __init__(self, config: MoEConfig) -> None:
        self.low_latency_options = {"use_fp8": False}
        self._config = config
        self._packed: FusedMoE | None = None

    @abstractmethod
    def _read(self, layer: Any) -> tuple[str, State]:
        """The weight format, and the experts' part of a state dict."""

    def for_dispatch(self, x: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor | None]:
        return x, None

    def experts(self, layer: Any, x: Any, ids: paddle.Tensor, weights: paddle.Tensor, usual_rows: int) -> paddle.Tensor:
        return self.packed(layer).experts(x, ids, weights)

    def masked_experts(self, layer: Any, x: Any, counts: paddle.Tensor, usual_rows: int) -> paddle.Tensor:
        with places.as_default(x.place):
            ids = groups_of_rows(x, counts).unsqueeze(1)
            weights = paddle.ones(ids.shape, "float32")
        return self.packed(layer).experts(x, ids, weights)

    def packed(self, layer: Any) -> FusedMoE:
        # The parameters have memory again only if the engine has loaded new weights.
        if self._packed is None or layer.down_proj_weight._is_initialized():
            config = self._config
            with places.as_default(layer.down_proj_weight.place), paddle.no_grad():
                weight_format, state = self._read(layer)
                # FastDeploy's gate does the routing.
                state[ROUTER] = paddle.zeros([config.num_experts, config.hidden_size], "float32")
                state[BIAS] = paddle.zeros([config.num_experts], "float32")
                packed = self._packed or FusedMoE(config, weight_format)
                packed.set_state_dict(state)
            self._packed = packed
            for name in PROJECTIONS:
                for part in self._freed:
                    getattr(layer, f"{name}_{part}")._clear_data()
        return self._packed


class Bf16(Repacked):
    name = "bf16"

    def _read(self, layer: Any) -> tuple[str, State]:
        return "bf16", {f"{name}_weight": getattr(layer, f"{name}_weight").mT.contiguous() for name in PROJECTIONS}


class Int8(Repacked):
    name = "int8"

    def _read(self, layer: Any) -> tuple[str, State]:
        state = {}
        for name in PROJECTIONS:
            state[f"{name}_weight"] = ops.plain_int8_weight(getattr(layer, f"{name}_weight"), "sm80")
            state[f"{name}_weight_scale"] = getattr(layer, f"{name}_weight_scale").astype("float32")
        return "int8", state


class Nvfp4(Repacked):
    """Needs the checkpoint's own layout, which the engine would rearrange after loading."""

    name = "NVFP4"
    _freed = ("weight", "weight_scale")

    def _read(self, layer: Any) -> tuple[str, State]:
        state = {}
        for name in PROJECTIONS:
            state[f"{name}_weight"] = getattr(layer, f"{name}_weight")
            state[f"{name}_weight_scale"] = getattr(layer, f"{name}_weight_scale").view("uint8")
            state[f"{name}_weight_scale_2"] = getattr(layer, f"{name}_weight_scale_2").reshape([0, -1])
        # Only Blackwell multiplies 4-bit activations. Elsewhere rounding them would cost accuracy and gain nothing.
        if extension.capability(layer.down_proj_weight) != 100:
            return "nvfp4", state
        state[ACTIVATION_SCALES] = paddle.stack([getattr(layer, f"{name}_input_scale").max() for name in PROJECTIONS])
        return "nvfp4_w4a4", state
