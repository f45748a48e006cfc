"""The MoE layer. Gate, up, their SwiGLU and the down product are each rounded to bf16; sums are float32."""

import functools
from collections.abc import Callable

import paddle

from paddle_moe.config import MoEConfig
from paddle_moe.formats import Experts, WeightFormat
from paddle_moe.reference import routing
from paddle_moe.reference.fp8 import round_to, swiglu
from paddle_moe.reference.tensors import length_of
from paddle_moe.router import Router, join_terms


def exact_rows(x: paddle.Tensor) -> paddle.Tensor:
    """[..., hidden] as float32 [tokens, hidden], which is what the router sees."""
    return (x.flatten(0, -2) if x.ndim > 1 else x.unsqueeze(0)).astype("float32")


def token_rows(x: paddle.Tensor) -> paddle.Tensor:
    """The same with 16-bit values, which is what the experts see."""
    return round_to(exact_rows(x), "bfloat16") if x.dtype == paddle.float32 else exact_rows(x)


def shaped_like(rows: paddle.Tensor, x: paddle.Tensor) -> paddle.Tensor:
    """[tokens, any] with the leading axes of `x`."""
    leading = [length_of(x, axis) for axis in range(x.ndim - 1)]
    return rows.reshape([*leading, rows.shape[1]])


def choose(logits: paddle.Tensor, config: MoEConfig, bias: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    rule = config.top_k, config.scoring, config.renormalize, config.num_groups, config.top_groups
    return routing.route(logits, bias, *rule, config.routed_scaling_factor)


def _choose(x: paddle.Tensor, config: MoEConfig, router: Router) -> tuple[paddle.Tensor, paddle.Tensor]:
    return choose(paddle.matmul(exact_rows(x), join_terms(router.terms), transpose_y=True), config, router.bias)


def _gate_and_up(inputs: paddle.Tensor, gate_up: paddle.Tensor, limit: float | None) -> list[paddle.Tensor]:
    gate, up = paddle.split(paddle.matmul(inputs, gate_up, transpose_y=True), 2, axis=1)
    return [gate, up] if limit is None else [gate.clip(max=limit), up.clip(-limit, limit)]


def apply_expert(
    config: MoEConfig,
    weight_format: WeightFormat,
    scale: paddle.Tensor | None,
    weights: Experts,
    inputs: paddle.Tensor,
    index: int,
) -> paddle.Tensor:
    gate_up, down = weight_format.dequantize(weights, index)
    gate, up = (round_to(half, "bfloat16") for half in _gate_and_up(inputs, gate_up, config.swiglu_limit))
    hidden = weight_format.round_activations(round_to(swiglu(gate, up), "bfloat16"), scale)
    return round_to(paddle.matmul(hidden, down, transpose_y=True), "bfloat16")


def _each_scale(activation_scales: paddle.Tensor | None) -> list[paddle.Tensor | None]:
    return [None, None] if activation_scales is None else paddle.split(activation_scales, 2)


def routed_sum(
    inputs: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    num_experts: int,
    expert: Callable[[paddle.Tensor, int], paddle.Tensor],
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


def experts_on_rounded(
    inputs: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    routed: Experts,
    hidden_scale: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """The float32 sums for rows that are already what the first product sees."""
    expert = functools.partial(apply_expert, config, weight_format, hidden_scale, routed)
    return routed_sum(inputs, ids, weights, config.num_experts, expert)


def unquantized(
    x: paddle.Tensor,
    topk_ids: paddle.Tensor,
    topk_weights: paddle.Tensor,
    config: MoEConfig,
    matrices: Callable[[int | None], tuple[paddle.Tensor, paddle.Tensor]],
) -> paddle.Tensor:
    """The layer in float32. `matrices(index)` gives an expert's gate-up and down, and for None the shared one's."""

    def expert(inputs: paddle.Tensor, index: int | None) -> paddle.Tensor:
        gate_up, down = matrices(index)
        return paddle.matmul(swiglu(*_gate_and_up(inputs, gate_up, config.swiglu_limit)), down, transpose_y=True)

    tokens = token_rows(x)
    total = routed_sum(tokens, topk_ids, topk_weights, config.num_experts, expert)
    return shaped_like(total + expert(tokens, None) if config.shared_intermediate_size else total, x)


def route(x: paddle.Tensor, config: MoEConfig, router: Router) -> list[paddle.Tensor]:
    return [shaped_like(chosen, x) for chosen in _choose(x, config, router)]


def experts(
    x: paddle.Tensor,
    topk_ids: paddle.Tensor,
    topk_weights: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    routed: Experts,
    activation_scales: paddle.Tensor | None = None,
) -> paddle.Tensor:
    token_scale, hidden_scale = _each_scale(activation_scales)
    inputs = weight_format.round_activations(token_rows(x), token_scale)
    total = experts_on_rounded(inputs, topk_ids, topk_weights, config, weight_format, routed, hidden_scale)
    return shaped_like(total, x).astype(x.dtype)


def forward(
    x: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    router: Router,
    routed: Experts,
    shared: Experts | None,
    activation_scales: paddle.Tensor | None = None,
) -> paddle.Tensor:
    tokens, (token_scale, hidden_scale) = token_rows(x), _each_scale(activation_scales)
    inputs = weight_format.round_activations(tokens, token_scale)
    total = experts_on_rounded(inputs, *_choose(x, config, router), config, weight_format, routed, hidden_scale)
    if shared is not None:
        total = total + apply_expert(config, weight_format, hidden_scale, shared, inputs, 0)
    return shaped_like(total, x).astype(x.dtype)
