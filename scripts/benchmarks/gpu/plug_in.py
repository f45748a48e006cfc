"""The FastDeploy plug-in's method on tensors laid out as the engine holds them, beside `FusedMoE` on the same weights.

The gate's product is the engine's own work, so the method is handed its logits. `layer_us` is the layer's forward,
which has that product, and `experts_us` is `moe_topk_select` and the layer's `experts` on the same logits.
"""

import dataclasses
import functools
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import paddle
import torch

from benchmarks.gpu.fused_moe import MODELS, rotate_layers
from benchmarks.gpu.harness import Case, Row, as_torch, measure, to_paddle
from paddle_moe import FusedMoE, MoEConfig, ops
from paddle_moe.integrations.fastdeploy.experts import TensorParallel
from paddle_moe.integrations.fastdeploy.weights import PROJECTIONS, Bf16, BlockFp8

QWEN = MODELS["Qwen3-30B-A3B"]
SHAPES = {"Qwen3-30B-A3B": QWEN, "Qwen3-30B-A3B-TP4": dataclasses.replace(QWEN, intermediate_size=192)}


class Gate(SimpleNamespace):
    def __call__(self, x: paddle.Tensor) -> paddle.Tensor:
        return self.logits


def engine_layer(layer: FusedMoE) -> SimpleNamespace:
    config, state = layer.config, layer.state_dict()
    tensors = {name: as_torch(tensor) for name, tensor in state.items() if name.startswith(PROJECTIONS)}
    if layer.weight_format == "bf16":
        tensors = {name: tensor.mT for name, tensor in tensors.items()}
    elif config.intermediate_size % 128:
        # The engine's blocks straddle gate and up. One scale for all makes both layouts mean the same weights.
        scales = tensors["up_gate_proj_weight_scale_inv"]
        scales.fill_(scales[0, 0, 0].item())
        layer.set_state_dict(state)
        tensors["up_gate_proj_weight_scale_inv"] = scales[:, : -(-2 * config.intermediate_size // 128)]
    held = {name: to_paddle(tensor) for name, tensor in tensors.items()}
    held = {name: each.view("float8_e4m3fn") if each.dtype == paddle.uint8 else each for name, each in held.items()}
    rule = {"top_k": config.top_k, "topk_method": "", "gate_correction_bias": None}
    return SimpleNamespace(num_local_experts=config.num_experts, **rule, **held)


def layers_own(layer: FusedMoE, x: paddle.Tensor, logits: paddle.Tensor) -> paddle.Tensor:
    return layer.experts(x, *ops.moe_topk_select(logits, None, layer.config.top_k, True))


def run(config: MoEConfig, name: str, tokens: int) -> Row:
    layers = rotate_layers(config, tokens, whole=True, name=name)
    methods: dict[int, Any] = {}
    calls: dict[str, list[Any]] = {"plug_in": [], "layer": [], "experts": []}
    for layer in layers:
        if id(layer) not in methods:
            weights = BlockFp8(False) if name == "fp8" else Bf16(config)
            methods[id(layer)] = functools.partial(TensorParallel(weights), engine_layer(layer))
        x = to_paddle(torch.randn(tokens, config.hidden_size, device="cuda").bfloat16())
        logits = to_paddle(as_torch(x).float() @ as_torch(layer.state_dict()["gate.weight"]).T)
        calls["plug_in"].append(functools.partial(methods[id(layer)], x, Gate(weight=x, logits=logits)))
        calls["layer"].append(functools.partial(layer.__call__, x))
        calls["experts"].append(functools.partial(layers_own, layer, x, logits))
        calls["plug_in"][-1]()  # The first call repacks.
    expected = as_torch(calls["experts"][0]()).float()

    def check(y: paddle.Tensor) -> None:
        errors = (as_torch(y).float() - expected).norm(dim=1) / expected.norm(dim=1)
        assert errors.median() < 0.01, errors.median()

    rows = {kind: measure(each, check, flush_cache=False) for kind, each in calls.items()}
    return rows["plug_in"] | {"layer_us": rows["layer"]["us"], "experts_us": rows["experts"]["us"]}


def cases() -> Iterator[Case]:
    for name, model in (("fp8", "Qwen3-30B-A3B"), ("bf16", "Qwen3-30B-A3B"), ("fp8", "Qwen3-30B-A3B-TP4")):
        for tokens in (1, 32, 512):
            yield Case(f"plug-in/{name}/{model}/{tokens}", functools.partial(run, SHAPES[model], name, tokens))
