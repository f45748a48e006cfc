"""The Mixture-of-Experts layer."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any

import paddle
from paddle.distributed.communication.group import Group

from paddle_moe import checkpoints, places
from paddle_moe.backends import calls
from paddle_moe.checks import INDEX_TYPES, MAX_PAIRS, MAX_TOP_K, check_choice, check_int, check_tensor
from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import untraced, without_backward
from paddle_moe.formats import FORMATS, Formats
from paddle_moe.layers import moe_sources
from paddle_moe.layers.fusion import fused_call, fusion_of
from paddle_moe.layers.moe_weights import MoeWeights
from paddle_moe.layers.rms_norm import RMSNorm
from paddle_moe.layers.state import State
from paddle_moe.layers.watch import Watch
from paddle_moe.parallel import deepep, modes
from paddle_moe.parallel import local as on_rank
from paddle_moe.parallel.collectives import collective
from paddle_moe.parallel.local import LocalWeights
from paddle_moe.parallel.shard import Shard
from paddle_moe.reference.decoder import Fusion

_NO_ROUTER = "This layer was made without a router, so it can only run `experts`."


class FusedMoE(MoeWeights):
    """A router, its experts and an optional shared expert, for inference.

    `FusedMoE(config)` holds zeros on the default device until `set_state_dict` fills it. The other constructors put
    the layer where its weights are.

    With `parallel`, each rank of `group` (by default, every process) holds only its part, and all of them make the
    layer and call it together. Under "expert" a rank has some of the experts and its own tokens. Under "tensor" it has
    a slice of every expert, and all ranks have the same tokens.

    With `batch_invariant`, a token gets the same bits alone and in any batch.

    Attributes:
        config: The layer's `MoEConfig`.
        weight_format: The name of the arithmetic, which is the same on every backend.
        shared_format: That of the shared expert: by default the same. In another, it takes launches of its own.
        backend: What runs it on its present device: "sm90", "sm100", "portable", "cpu" or "reference".
        shard: The part that this process holds.
    """

    @collective
    def __init__(
        self,
        config: MoEConfig,
        weight_format: str = "fp8",
        backend: str = "auto",
        *,
        group: Group | None = None,
        parallel: str | None = None,
        batch_invariant: bool = False,
        shared_format: str | None = None,
        _state: State | None = None,
        _shard: Shard | None = None,
        _in_place: bool = False,
    ) -> None:
        super().__init__(
            _shard or Shard.of(config, group, parallel),
            weight_format,
            shared_format,
            backend,
            batch_invariant,
            _state,
            _in_place,
        )
        self._slots = config.top_k + -(-config.shared_intermediate_size // config.intermediate_size)

    @classmethod
    @collective
    def from_weights(
        cls,
        config: MoEConfig,
        router: paddle.Tensor | None,
        gate_up: paddle.Tensor,
        down: paddle.Tensor,
        selection_bias: paddle.Tensor | None = None,
        shared_gate_up: paddle.Tensor | None = None,
        shared_down: paddle.Tensor | None = None,
        activation_scales: paddle.Tensor | None = None,
        weight_format: str = "fp8",
        backend: str = "auto",
        *,
        group: Group | None = None,
        parallel: str | None = None,
        batch_invariant: bool = False,
        shared_format: str | None = None,
        router_bias: paddle.Tensor | None = None,
        gate_up_bias: paddle.Tensor | None = None,
        down_bias: paddle.Tensor | None = None,
        shared_gate: paddle.Tensor | None = None,
        expert_table: paddle.Tensor | None = None,
    ) -> "FusedMoE":
        """Quantise float weights. Matrices are [out, in], and gate rows come before up rows.

        Args:
            router: [experts, hidden], or None for a layer that only runs `experts`.
            gate_up: [experts, 2 * intermediate, hidden].
            down: [experts, hidden, intermediate].
            selection_bias: [experts] or [1, experts], added to the scores for the choice only.
            shared_gate_up: [2 * shared_intermediate, hidden].
            shared_down: [hidden, shared_intermediate].
            activation_scales: For "nvfp4_w4a4" only: amax / 2688 of the tokens and of the SwiGLU's output, as [2] or
                as [experts, 2], of which the largest are kept.
            router_bias: [experts], added to the logits, if the config has `router_bias`.
            gate_up_bias: [experts, 2 * intermediate], if the config has `expert_bias`.
            down_bias: [experts, hidden], likewise.
            shared_gate: [1, hidden], if the config has `shared_gate`.
            expert_table: Int32 or int64 [hash_vocab_size, top_k], each token id's experts, for a hash layer.
        """
        shard, formats = Shard.of(config, group, parallel), Formats.named(weight_format, shared_format)
        matrices = {"gate_up": gate_up, "down": down, "shared_gate_up": shared_gate_up, "shared_down": shared_down}
        biases = {"gate_up_bias": gate_up_bias, "down_bias": down_bias}
        routing = {
            "router": router,
            "selection_bias": selection_bias,
            "router_bias": router_bias,
            "shared_gate": shared_gate,
            "expert_table": expert_table,
        }
        state = moe_sources.from_floats(shard, formats, matrices, biases, routing, activation_scales)
        return cls(
            config,
            weight_format,
            backend,
            batch_invariant=batch_invariant,
            shared_format=shared_format,
            _state=state,
            _shard=shard,
        )

    @classmethod
    def from_quantized(
        cls,
        config: MoEConfig,
        gate_up: paddle.Tensor,
        gate_up_scale: paddle.Tensor,
        down: paddle.Tensor,
        down_scale: paddle.Tensor,
        router: paddle.Tensor | None = None,
        selection_bias: paddle.Tensor | None = None,
        shared: Sequence[paddle.Tensor] | None = None,
        backend: str = "auto",
        *,
        batch_invariant: bool = False,
    ) -> "FusedMoE":
        """Use an engine's block-FP8 tensors where they are, without a copy.

        Args:
            gate_up: FP8 (or its bytes) [experts, 2 * intermediate, hidden], gate rows first.
            gate_up_scale: [experts, 2 * intermediate / 128, blocks of hidden]; a weight is its code times its scale.
            down: [experts, hidden, intermediate].
            down_scale: [experts, blocks of hidden, intermediate / 128].
            router: Float [experts, hidden]. Without it the layer only runs `experts`.
            selection_bias: [experts] or [1, experts].
            shared: The same four tensors for the shared expert, without the first axis.
        """
        routed = gate_up, gate_up_scale, down, down_scale
        state, own = moe_sources.from_engine(Shard.of(config), routed, shared, router, selection_bias)
        layer = cls(config, "fp8", backend, batch_invariant=batch_invariant, _state=state, _in_place=True)
        layer._watches += [Watch(name, tensor, None) for name, tensor in own.items()]
        return layer

    @classmethod
    @collective
    def from_pretrained(
        cls,
        source: str | os.PathLike[str],
        layer: int,
        weight_format: str | None = None,
        backend: str = "auto",
        *,
        group: Group | None = None,
        parallel: str | None = None,
        batch_invariant: bool = False,
        shared_format: str | None = None,
        modality: str = "text",
    ) -> "FusedMoE":
        """Load one MoE layer of a checkpoint onto the default device, reading only that layer's tensors.

        Args:
            source: A folder, or a model id on the Hugging Face hub.
            layer: The index of the decoder layer.
            weight_format: By default the checkpoint's own, so that nothing loses precision unasked.
            shared_format: By default `weight_format` if that is given, and else the shared expert's own.
            modality: "vision" for the experts that ERNIE-4.5-VL has for image tokens.
        """
        for name, given in {"weight_format": weight_format, "shared_format": shared_format}.items():
            check_choice(name, given, [*FORMATS, None])  # before any download
        stored = checkpoints.open_layer(source, layer, modality)
        shard = Shard.of(stored.config, group, parallel)
        return cls._from_stored(
            stored, weight_format, backend, shard, batch_invariant=batch_invariant, shared_format=shared_format
        )

    @classmethod
    def _from_stored(
        cls,
        stored: checkpoints.StoredLayer,
        weight_format: str | None,
        backend: str,
        shard: Shard | None = None,
        *,
        batch_invariant: bool = False,
        shared_format: str | None = None,
    ) -> "FusedMoE":
        shard = shard or Shard.of(stored.config)
        routed, shared = weight_format or stored.weight_format, shared_format or weight_format or stored.shared_format
        state = moe_sources.from_checkpoint(shard, Formats.named(routed, shared), stored)
        return cls(
            stored.config,
            routed,
            backend,
            batch_invariant=batch_invariant,
            shared_format=shared,
            _state=state,
            _shard=shard,
        )

    def forward(
        self,
        x: paddle.Tensor,
        capacity: int | None = None,
        *,
        token_ids: paddle.Tensor | None = None,
        norm: RMSNorm | None = None,
        residual: paddle.Tensor | None = None,
        scale: float = 1.0,
        live_rows: paddle.Tensor | None = None,
        return_experts: bool = False,
    ) -> Any:
        """`residual + scale * moe(norm(x))` for `x` [..., hidden] in bf16, fp16 or float32, in its shape and dtype.

        Args:
            capacity: Under expert parallelism it bounds every rank's tokens, so that the host need not wait for
                counts. All ranks pass the same value.
            token_ids: For a hash layer only: int32 or int64 [...] or [tokens], each row's id in the vocabulary. A row
                whose id is outside it takes no routed expert.
            live_rows: Int32 [1] on the device. Later rows are padding, whose outputs are unspecified.
            return_experts: Whether to return a pair: the result, and the ids of the experts that it used, as `route`
                gives them.
        """
        return _forward(self, x, capacity, token_ids, norm, residual, scale, live_rows, return_experts)

    def route(self, x: paddle.Tensor, *, token_ids: paddle.Tensor | None = None) -> tuple[paddle.Tensor, paddle.Tensor]:
        """The chosen experts (int64) and their weights (float32), each [..., top_k] and best first.

        The weights include `routed_scaling_factor`. A hash layer needs `token_ids`, as `forward` does, and keeps
        its table's order.
        """
        ids, weights = _route(self, x, token_ids)
        return ids, weights

    def experts(
        self, x: paddle.Tensor, topk_ids: paddle.Tensor, topk_weights: paddle.Tensor, capacity: int | None = None
    ) -> paddle.Tensor:
        """The weighted sum of the given routed experts, without the shared one.

        `topk_ids` (int32 or int64) and `topk_weights` (float32) are [..., choices] or [tokens, choices]. An id of -1,
        or any other that names no expert, adds nothing.
        """
        return _experts(self, x, topk_ids, topk_weights, capacity)

    def deepep_normal(
        self, recv_x: deepep.Quantized | paddle.Tensor, recv_topk_idx: paddle.Tensor, recv_topk_weights: paddle.Tensor
    ) -> paddle.Tensor:
        """This rank's weighted sums for what DeepEP's `dispatch` returned, as bf16 [rows, hidden] for its `combine`.

        `recv_x` is FP8 [rows, hidden] with its float32 or packed ue8m0 scales, or bf16 alone. Ids are local, or -1.
        """
        return _deepep(deepep.normal, self, recv_x, recv_topk_idx, recv_topk_weights)

    def deepep_low_latency(
        self, recv_x: deepep.Quantized, recv_count: paddle.Tensor, expected_rows: int = 128
    ) -> paddle.Tensor:
        """This rank's experts on what DeepEP's `low_latency_dispatch` returned, as bf16 for its `low_latency_combine`.

        `recv_x` is FP8 [experts, capacity, hidden] with its scales. Rows from `recv_count[expert]` on are not read,
        and are undefined in the result. `expected_rows`, the usual count, is a hint and never a bound.
        """
        return _deepep(deepep.low_latency, self, recv_x, recv_count, expected_rows)

    def extra_repr(self) -> str:
        shared = f", shared_format={self.shared_format!r}" if self.shared_format != self.weight_format else ""
        return f"{self.config}, weight_format={self.weight_format!r}{shared}, backend={self.backend!r}"

    def _settings(self) -> dict[str, Any]:
        return modes.settings(self._operands()) | {"shared_format": self.shared_format}


@untraced
def _forward(
    layer: FusedMoE,
    x: paddle.Tensor,
    capacity: Any,
    token_ids: Any,
    norm: Any,
    residual: Any,
    scale: Any,
    live_rows: Any,
    return_experts: Any,
) -> Any:
    local = _routing_operands(layer, x, token_ids, MAX_PAIRS // layer._slots)
    fusion = fusion_of(x, layer.config.hidden_size, norm, residual, scale, live_rows=live_rows)
    if not return_experts:
        return _run(x, token_ids, fusion, local, capacity)
    check_choice("return_experts", return_experts, (False, True))
    if not isinstance(x, paddle.Tensor):
        raise ValueError("return_experts needs an eager call: use to_static(full_graph=False), or call `route`.")
    with places.as_default(x.place):
        chosen = paddle.empty([*x.shape[:-1], layer.config.top_k], "int64")
    return _run(x, token_ids, fusion._replace(chosen=chosen), local, capacity), chosen


def _routing_operands(layer: FusedMoE, x: paddle.Tensor, token_ids: Any, most_tokens: int) -> LocalWeights:
    """The weights for a call that routes, once its arguments are checked."""
    tokens = layer._count_rows(x, layer.config.hidden_size, most_tokens)
    if (local := layer._operands(x)).router is None:
        raise ValueError(_NO_ROUTER)
    if not layer.config.hash_vocab_size:
        if token_ids is not None:
            raise ValueError("token_ids must be None, as hash_vocab_size is 0: this layer chooses its experts by score")
    elif token_ids is None:
        raise ValueError("token_ids must be given, as this is a hash layer, which looks up its experts by token id")
    else:
        is_flat = len(check_tensor("token_ids", token_ids, INDEX_TYPES)) == 1
        check_tensor("token_ids", token_ids, INDEX_TYPES, [tokens] if is_flat else x.shape[:-1], x)
    return local


def _run(x: paddle.Tensor, token_ids: Any, fusion: Fusion, local: LocalWeights, capacity: Any) -> paddle.Tensor:
    if local.shard.parallel or capacity is not None or token_ids is not None:
        return fused_call(functools.partial(without_backward, modes.forward), x, fusion, token_ids, local, capacity)
    if local.shared_alone:
        return fused_call(on_rank.forward, x, fusion, local)
    return fused_call(calls.forward, x, fusion, local.router, local.experts)


@untraced
def _route(layer: FusedMoE, x: paddle.Tensor, token_ids: Any) -> list[paddle.Tensor]:
    return on_rank.route(x, _routing_operands(layer, x, token_ids, MAX_PAIRS // layer.config.top_k), token_ids)


@untraced
def _experts(
    layer: FusedMoE, x: paddle.Tensor, topk_ids: paddle.Tensor, topk_weights: paddle.Tensor, capacity: int | None
) -> paddle.Tensor:
    shape = check_tensor("topk_ids", topk_ids, INDEX_TYPES, beside=layer._anchor())
    choices = shape[-1] if shape else 0
    check_int("the last axis of topk_ids", choices, 1, MAX_TOP_K)
    tokens = layer._count_rows(x, layer.config.hidden_size, MAX_PAIRS // choices)
    check_tensor("topk_ids", topk_ids, INDEX_TYPES, [tokens, choices] if len(shape) == 2 else [*x.shape[:-1], choices])
    check_tensor("topk_weights", topk_weights, (paddle.float32,), shape, x)
    if (local := layer._operands(x)).shard.parallel or capacity is not None:
        return without_backward(modes.experts, x, topk_ids, topk_weights, local, capacity)
    return calls.experts(x, topk_ids, topk_weights, local.experts)


@untraced
def _deepep(method: Callable[..., paddle.Tensor], layer: FusedMoE, *received: Any) -> paddle.Tensor:
    return method(layer._operands(), *received)
