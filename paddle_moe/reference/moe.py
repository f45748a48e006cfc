"""The MoE layer. Gate, up, their activation and the down product are each rounded to bf16; sums are float32.

A bias is added to a rounded product, which is then rounded again.
The cpu backend passes faster functions for the steps that are arguments.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import paddle
import paddle.nn.functional as F

from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import Backend
from paddle_moe.formats import Experts, WeightFormat
from paddle_moe.reference import routing
from paddle_moe.reference.decoder import Fusion, epilogue, in_16_bits, prologue
from paddle_moe.reference.gemm import dequantize_rows, groups_of_rows
from paddle_moe.router import Router, join_terms
from paddle_moe.tensors import exact_rows, indices_along, length_of, round_to, shaped_like, token_rows

Step = Callable[..., Any]


@dataclasses.dataclass(eq=False)
class LoadedExperts:
    """Experts in the layout of their backend, with all that it needs to run them."""

    config: MoEConfig
    weight_format: WeightFormat
    backend: Backend
    routed: Experts
    shared: Experts | None = None
    activation_scales: paddle.Tensor | None = None
    batch_invariant: bool = False
    # By kernel, the arguments that are the same in every call.
    kernel_arguments: dict[str, tuple[Any, ...]] = dataclasses.field(default_factory=dict, init=False)


def _logits(tokens: paddle.Tensor, router: Router) -> paddle.Tensor:
    logits = paddle.matmul(tokens, join_terms(router.terms), transpose_y=True)
    return logits if router.logit_bias is None else logits + router.logit_bias


def _choose(tokens: paddle.Tensor, config: MoEConfig, router: Router) -> list[paddle.Tensor]:
    """The ids, their weights and all the logits."""
    logits = _logits(tokens, router)
    own = logits[:, : config.num_experts] if logits.shape[1] > config.num_experts else logits
    rule = config.top_k, config.scoring, config.renormalize, config.num_groups, config.top_groups
    return [*routing.route(own, router.bias, *rule, config.routed_scaling_factor, config.group_scoring), logits]


def _product(
    inputs: paddle.Tensor, matrix: paddle.Tensor, biases: paddle.Tensor | None, index: int | None, dtype: str
) -> paddle.Tensor:
    sums = paddle.matmul(inputs, matrix, transpose_y=True)
    return sums if biases is None else round_to(sums, dtype) + biases.astype("float32")[index]


def _weighted_sum(
    inputs: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor, num_experts: int, expert: Step
) -> paddle.Tensor:
    slots = ids.shape[-1]
    ids, weights = ids.flatten(), weights.flatten()
    tokens, terms = [], []
    for index in range(num_experts):
        pairs = paddle.nonzero(ids == index).flatten()
        if pairs.shape[0] != 0:
            tokens.append(pairs // slots)
            terms.append(expert(paddle.gather(inputs, tokens[-1]), index) * paddle.gather(weights, pairs).unsqueeze(1))
    total = paddle.zeros_like(inputs)
    return paddle.index_add(total, paddle.concat(tokens), 0, paddle.concat(terms)) if terms else total


def _sums(
    tokens: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    loaded: LoadedExperts,
    experts: Experts,
    rounded: bool = False,
) -> paddle.Tensor:
    """The weighted sums of `experts` on float32 rows. `rounded` rows are already quantised for the first GEMM."""
    weight_format, scales = loaded.weight_format, loaded.activation_scales
    token_scale, hidden_scale = (None, None) if scales is None else paddle.split(scales, 2)

    def expert(inputs: paddle.Tensor, index: int) -> paddle.Tensor:
        gate_up, down = experts.dequantize(weight_format, index)
        gate, up = paddle.split(_product(inputs, gate_up, experts.gate_up.get("bias"), index, "bfloat16"), 2, axis=1)
        hidden = weight_format.round_activations(loaded.config.activation.apply(gate, up, "bfloat16"), hidden_scale)
        return round_to(_product(hidden, down, experts.down.get("bias"), index, "bfloat16"), "bfloat16")

    inputs = tokens if rounded else weight_format.round_activations(tokens, token_scale)
    return _weighted_sum(inputs, ids, weights, experts.down["weight"].shape[0], expert)


def _score_type(backend: Backend) -> str:
    """On a CPU, the last bit of a float32 exponential depends on the row's place in the batch."""
    return "float64" if backend is Backend.CPU else "float32"


def _shared_gates(logits: paddle.Tensor, backend: Backend) -> paddle.Tensor:
    return F.sigmoid(logits[:, -1:].astype(_score_type(backend))).astype("float32")


def route(
    x: paddle.Tensor, config: MoEConfig, router: Router, backend: Backend, choose: Step = _choose
) -> list[paddle.Tensor]:
    return [shaped_like(tensor, x) for tensor in choose(exact_rows(x), config, router)[:2]]


def _without_padding(ids: paddle.Tensor, live_rows: paddle.Tensor | None) -> paddle.Tensor:
    """`ids` with -1 in the rows from `live_rows` on."""
    if live_rows is None:
        return ids
    is_live = (indices_along(ids, 0) < live_rows.astype("int64")).astype("int64")
    return (ids + 1) * (is_live if ids.ndim == 1 else is_live.unsqueeze(1)) - 1


def hash_route(
    x: paddle.Tensor,
    token_ids: paddle.Tensor,
    live_rows: paddle.Tensor | None,
    config: MoEConfig,
    router: Router,
    table: paddle.Tensor,
    backend: Backend,
    logits: Step = _logits,
) -> list[paddle.Tensor]:
    own = logits(exact_rows(x), router)[:, : config.num_experts].astype(_score_type(backend))
    token_ids = _without_padding(token_ids.flatten().astype("int64"), live_rows)
    rule = config.scoring, config.renormalize, config.routed_scaling_factor
    return [shaped_like(tensor, x) for tensor in routing.hash_route(own, table, token_ids, *rule)]


def experts(
    x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor, loaded: LoadedExperts, sums: Step = _sums
) -> paddle.Tensor:
    return shaped_like(sums(token_rows(x), ids, weights, loaded, loaded.routed), x).astype(x.dtype)


def forward(
    x: paddle.Tensor,
    router: Router,
    loaded: LoadedExperts,
    fusion: Fusion,
    choose: Step = _choose,
    sums: Step = _sums,
    prologue: Step = prologue,
    epilogue: Step = epilogue,
) -> paddle.Tensor:
    rows = prologue(x, fusion)
    tokens, (ids, weights, logits) = in_16_bits(rows, x), choose(rows, loaded.config, router)
    ids = _without_padding(ids, fusion.live_rows)
    fusion.record(ids)
    total = sums(tokens, ids, weights, loaded, loaded.routed)
    if loaded.shared is not None:
        shape = [length_of(tokens, 0), 1]
        gates = _shared_gates(logits, loaded.backend) if loaded.config.shared_gate else paddle.ones(shape, "float32")
        total += sums(tokens, paddle.zeros(shape, "int64"), gates, loaded, loaded.shared)
    return epilogue(total, None, x, fusion)


def quantized_experts(
    codes: paddle.Tensor,
    scales: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    loaded: LoadedExperts,
    expected_rows: int,
    sums: Step = _sums,
) -> paddle.Tensor:
    if 0 in codes.shape:
        return paddle.empty([0, loaded.config.hidden_size], "bfloat16")
    inputs = dequantize_rows(codes.contiguous(), scales)[:, : loaded.config.hidden_size]
    return sums(inputs, ids, weights, loaded, loaded.routed, rounded=True).astype("bfloat16")


def masked_experts(
    codes: paddle.Tensor,
    scales: paddle.Tensor,
    counts: paddle.Tensor,
    loaded: LoadedExperts,
    expected_rows: int,
    sums: Step = _sums,
) -> paddle.Tensor:
    ids = groups_of_rows(codes, counts).unsqueeze(1)
    rows = quantized_experts(codes, scales, ids, paddle.ones_like(ids, "float32"), loaded, expected_rows, sums)
    return rows.reshape(codes.shape)


def unquantized(
    x: paddle.Tensor,
    topk_ids: paddle.Tensor,
    topk_weights: paddle.Tensor,
    config: MoEConfig,
    matrices: Callable[[int | None], tuple[paddle.Tensor, paddle.Tensor]],
    biases: tuple[paddle.Tensor, paddle.Tensor] | None = None,
    shared_gate: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """The layer in float32. `matrices(index)` gives an expert's gate-up and down, and for None the shared one's."""

    def expert(inputs: paddle.Tensor, index: int | None) -> paddle.Tensor:
        gate_up, down = matrices(index)
        first, second = biases if biases and index is not None else (None, None)
        gate, up = paddle.split(_product(inputs, gate_up, first, index, "float32"), 2, axis=1)
        return _product(config.activation.apply(gate, up), down, second, index, "float32")

    tokens = token_rows(x)
    total = _weighted_sum(tokens, topk_ids, topk_weights, config.num_experts, expert)
    if config.shared_intermediate_size:
        gates = 1 if shared_gate is None else F.sigmoid(exact_rows(x) @ shared_gate.astype("float32").T)
        total += expert(tokens, None) * gates
    return shaped_like(total, x)
