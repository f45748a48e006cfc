"""Random weights for a config, quick to make at any size."""

import fnmatch
import json
import math
import re

import numpy as np
import paddle

from paddle_moe import copies, places
from paddle_moe.checkpoints import CheckpointFiles
from paddle_moe.formats import FORMATS, Formats
from paddle_moe.layers import moe_sources
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.linear import Linear
from paddle_moe.models.config import DecoderConfig
from paddle_moe.models.parts import Layout, Parts, Piece, Product
from paddle_moe.models.split import Split
from paddle_moe.parallel.shard import Shard

# Matrices are cut from a repeated pool. Its length is 8 times a prime, so their rows are aligned and all differ.
_POOL = 8 * 262139
# Layers add little to the hidden states. Those of different tokens stay independent, so routing stays uniform.
_BRANCH_SIZE = 0.25
_LOGIT_SIZE = 2.0
_EXCLUSIONS = ("modules_to_not_convert", "ignored_layers", "ignore", "exclude_modules")


class RandomWeights:
    """Every layer has memory and a router of its own. Formats are those that `quantization_config` implies."""

    def __init__(
        self,
        files: CheckpointFiles,
        config: DecoderConfig,
        split: Split,
        weight_format: str | None,
        dense_format: str | None,
    ) -> None:
        self.parts, self._config, self._split = Parts(config, split, Layout()), config, split
        self._quantization = files.settings.get("quantization_config") or {}
        self._weight_format, self._dense_format = weight_format or self._configured_format(), dense_format
        self._generator = np.random.default_rng(0)
        self._pools: dict[float, paddle.Tensor] = {}
        self._experts: list[paddle.Tensor] = []

    def vector(self, name: str, size: int) -> paddle.Tensor:
        return paddle.ones([size], "float32")

    def embedding(self) -> paddle.Tensor:
        return self._normal([self._config.vocab_size, self._config.hidden_size], 1 / self._config.embedding_scale)

    def head(self) -> Linear:
        weight = self._matrices(self.parts.head.shape, _LOGIT_SIZE / self._config.logits_scale)
        return Linear.from_weights(weight, weight_format=self._dense_format or "bf16")

    def linear(self, product: Product) -> Linear:
        name = product.pieces[0].name
        weight = self._matrices(product.shape, _BRANCH_SIZE if name.endswith(("o_proj", "down_proj")) else 1)
        bias = paddle.zeros([len(weight)], "float32") if product.has_bias and product.keeps_bias else None
        weight_format = self._dense_format or ("bf16" if self._is_excluded(name) else self._configured_format())
        return Linear.from_weights(weight, bias, weight_format)

    def matrix(self, piece: Piece) -> paddle.Tensor:
        return copies.join_rows([self._matrices((len(piece.rows), len(piece.columns)))])

    def moe(self, index: int) -> FusedMoE:
        config, count = self._config.moe, self._config.moe.num_experts
        self._experts = self._experts or self._mlps([count], config.intermediate_size)
        shared = self._mlps([], config.shared_intermediate_size) if config.shared_intermediate_size else [None, None]
        scales = paddle.full([2], 16 / 2688, "float32") if FORMATS[self._weight_format].calibrated else None
        shard, router = (
            Shard.of(config, self._split.group, self._split.parallel),
            self._matrices((count, config.hidden_size)),
        )
        matrices = dict(
            zip(("gate_up", "down", "shared_gate_up", "shared_down"), [*self._experts, *shared], strict=True)
        )
        biases, routing = dict.fromkeys(["gate_up_bias", "down_bias"]), {"router": router, "selection_bias": None}
        if config.expert_bias:
            biases = dict(zip(biases, (paddle.zeros(each.shape[:2], "float32") for each in self._experts), strict=True))
        if config.router_bias:
            routing["router_bias"] = paddle.zeros([count], "float32")
        state = moe_sources.from_floats(shard, Formats.named(self._weight_format), matrices, biases, routing, scales)
        return FusedMoE(config, self._weight_format, _state=state, _shard=shard)

    def finish_layer(self, index: int) -> None:
        """No file is open."""

    def _mlps(self, count: list[int], width: int) -> list[paddle.Tensor]:
        hidden = self._config.hidden_size
        return [self._matrices((*count, 2 * width, hidden)), self._matrices((*count, hidden, width), _BRANCH_SIZE)]

    def _matrices(self, shape: tuple[int, ...], gain: float = 1) -> paddle.Tensor:
        return self._normal(list(shape), gain / math.sqrt(shape[-1]))

    def _normal(self, shape: list[int], deviation: float) -> paddle.Tensor:
        if deviation not in self._pools:
            values = self._generator.standard_normal(_POOL, np.float32) * np.float32(deviation)
            bits = (values.view(np.uint32) >> 16).astype(np.uint16)  # which Paddle takes for bf16
            self._pools[deviation] = places.moved(paddle.to_tensor(bits, place="cpu"), places.default_place())
        start, size = 8 * int(self._generator.integers(_POOL // 8)), math.prod(shape)
        repeated = copies.stack([self._pools[deviation]] * -(-(start + size) // _POOL))
        return repeated.flatten()[start : start + size].reshape(shape)

    def _configured_format(self) -> str:
        if not self._quantization:
            return "bf16"
        if self._quantization.get("quant_method") == "fp8":
            return "fp8_ue8m0" if self._quantization.get("scale_fmt") == "ue8m0" else "fp8"
        if self._quantization.get("quant_method") == "mxfp4":
            return "mxfp4"
        if "nvfp4" in json.dumps(self._quantization).lower():
            return "nvfp4"
        raise ValueError("This quantization_config does not show the formats by itself: name both of them")

    def _is_excluded(self, name: str) -> bool:
        patterns = (pattern for key in _EXCLUSIONS for pattern in self._quantization.get(key) or ())
        return any(
            re.match(pattern[3:], name) if pattern.startswith("re:") else fnmatch.fnmatch(f"{name}.", f"*{pattern}.*")
            for pattern in patterns
        )
