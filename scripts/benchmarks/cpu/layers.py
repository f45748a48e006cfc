"""The layers, and a real one beside the block of `transformers` that it replaces."""

import functools
from typing import Any

import paddle

from benchmarks.cpu import attention
from benchmarks.cpu.work import (
    EXPERT_FLOPS,
    EXPERTS,
    HIDDEN,
    TOP_K,
    WIDTH,
    Cases,
    Work,
    at_both_sizes,
    bytes_of,
    choices,
    int32,
    normal,
    touched_share,
    work,
)
from paddle_moe import FP8Linear, FusedMoE, MoEConfig, checkpoints, ops
from paddle_moe.formats import FORMATS, Experts

GRANITE, GRANITE_LAYER, GRANITE_TOKENS = "ibm-granite/granite-3.1-1b-a400m-instruct", 12, (1, 8, 128, 2048)
PEER = "transformers"
GRANITE_KINDS = (PEER, *FORMATS)


def _quantized(config: MoEConfig, weights: list[paddle.Tensor], name: str, backend: str = "auto") -> FusedMoE:
    scales = paddle.to_tensor([0.002, 0.004]) if FORMATS[name].calibrated else None
    router, gate_up, down = weights
    options: dict[str, Any] = {"activation_scales": scales, "weight_format": name, "backend": backend}
    return FusedMoE.from_weights(config, router, gate_up, down, **options)


@functools.cache
def _random_layer(name: str = "fp8", backend: str = "auto") -> FusedMoE:
    shapes = [EXPERTS, HIDDEN], [EXPERTS, 2 * WIDTH, HIDDEN], [EXPERTS, HIDDEN, WIDTH]
    weights = [normal(*shape, deviation=shape[-1] ** -0.5) for shape in shapes]
    return _quantized(MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K), weights, name, backend)


def _expert_bytes(layer: FusedMoE) -> int:
    return bytes_of([layer.state_dict()[name] for name in Experts.names(FORMATS[layer.weight_format])])


def _forward(layer: FusedMoE, x: paddle.Tensor) -> Work:
    config = layer.config
    router = config.num_experts * config.hidden_size
    weights = _expert_bytes(layer) * touched_share(layer.route(x)[0], config.num_experts) + 2 * router
    flops = 2 * len(x) * (router + 3 * config.top_k * config.hidden_size * config.intermediate_size)
    return work(layer, x, flops=flops, extra_bytes=weights)


def _random_forward(name: str, backend: str, tokens: int) -> Work:
    return _forward(_random_layer(name, backend), normal(tokens, HIDDEN))


def _route(tokens: int) -> Work:
    router = EXPERTS * HIDDEN
    return work(_random_layer().route, normal(tokens, HIDDEN), flops=2 * tokens * router, extra_bytes=2 * router)


def _experts(method: str, tokens: int) -> Work:
    layer, (ids, weights), x = _random_layer(), choices(tokens), normal(tokens, HIDDEN)
    rows = tuple(ops.per_token_quant(x, 128)) if method == "deepep_normal" else x
    touched = _expert_bytes(layer) * touched_share(ids)
    return work(getattr(layer, method), rows, ids, weights, flops=tokens * TOP_K * EXPERT_FLOPS, extra_bytes=touched)


def _low_latency(tokens: int) -> Work:
    layer, rows = _random_layer(), -(-tokens * TOP_K // EXPERTS)
    counts = int32([rows] * EXPERTS)
    received = tuple(ops.masked_per_token_quant(normal(EXPERTS, rows, HIDDEN), counts, 128))
    flops = EXPERTS * rows * EXPERT_FLOPS
    return work(layer.deepep_low_latency, received, counts, flops=flops, extra_bytes=_expert_bytes(layer))


def _linear(tokens: int) -> Work:
    layer = FP8Linear.from_linear(paddle.nn.Linear(HIDDEN, 3 * HIDDEN))
    return work(layer, normal(tokens, HIDDEN), flops=6 * tokens * HIDDEN**2, extra_bytes=3 * HIDDEN**2)


@functools.cache
def _granite_weights() -> tuple[MoEConfig, list[paddle.Tensor]]:
    stored = checkpoints.open_layer(GRANITE, GRANITE_LAYER)
    return stored.config, [stored.router(), *stored.routed(FORMATS["bf16"]).named().values()]


@functools.lru_cache(1)
def _granite_layer(name: str) -> FusedMoE:
    return _quantized(*_granite_weights(), name)


@functools.cache
def _granite_block() -> Any:
    import torch
    from transformers import AutoConfig
    from transformers.models.granitemoe.modeling_granitemoe import GraniteMoeMoE

    # Its other implementation, "grouped_mm", is no faster on a CPU.
    block = GraniteMoeMoE(AutoConfig.from_pretrained(GRANITE, experts_implementation="eager")).requires_grad_(False)
    values = (torch.from_numpy(weight.astype("float32").numpy()) for weight in _granite_weights()[1])
    block.load_state_dict(
        dict(zip(("router.weight", "experts.gate_up_proj", "experts.down_proj"), values, strict=True))
    )
    return block


def _granite(kind: str, tokens: int) -> Work:
    import torch

    x = torch.randn(1, tokens, 1024, generator=torch.Generator().manual_seed(0)).bfloat16().float()
    peer = torch.inference_mode()(functools.partial(_granite_block(), x))
    if kind == PEER:
        return Work(peer, 0, 0)
    ours = _forward(_granite_layer(kind), paddle.to_tensor(x[0].numpy()))
    expected = peer()[0]
    error = (torch.from_numpy(ours.call().numpy()) - expected).norm() / expected.norm()
    assert error < (0.3 if kind.removesuffix("_w4a4") in ("nvfp4", "mxfp4", "int4") else 0.1), (
        f"{kind} differs from {PEER} by {error:.1%}"
    )
    return ours


def cases() -> Cases:
    granite = {
        f"granite/{kind}/{tokens}": functools.partial(_granite, kind, tokens)
        for kind in GRANITE_KINDS
        for tokens in GRANITE_TOKENS
    }
    makers: dict[str, Any] = {f"FusedMoE, {name}": functools.partial(_random_forward, name, "auto") for name in FORMATS}
    makers |= {
        f"FusedMoE, {name}, reference": functools.partial(_random_forward, name, "reference")
        for name in ("fp8", "nvfp4")
    }
    makers |= {
        "FusedMoE.route": _route,
        "FusedMoE.experts": functools.partial(_experts, "experts"),
        "FusedMoE.deepep_normal": functools.partial(_experts, "deepep_normal"),
        "FusedMoE.deepep_low_latency": _low_latency,
        "FP8Linear": _linear,
        "PagedAttention": attention.paged_attention,
        "LatentAttention": attention.latent_attention,
    }
    return {**granite, **at_both_sizes("layers", makers)}
