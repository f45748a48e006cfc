"""FastDeploy's three ways of chaining the operators into a layer, against FusedMoE on the same weights."""

import dataclasses
import functools

import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, ops
from paddle_moe.formats import FORMATS
from paddle_moe.ops import deep_gemm
from paddle_moe.reference.quant import RANGE_SWITCH
from tests.equipment.doc_examples import run_examples
from tests.equipment.moe_cases import DEEPSEEK, ERNIE, QWEN, array, assert_matches, float_weights, tensor, tokens
from tests.equipment.op_checks import assert_same_bits, to_numpy, to_paddle

RANKS = 2
every_model = pytest.mark.parametrize("config", [ERNIE, QWEN, DEEPSEEK], ids=["ernie", "qwen", "deepseek"])


@functools.cache
def quantized(config, name):
    weight = float_weights(config)[name]
    codes, scales = FORMATS["fp8"].quantize(weight if weight.ndim == 3 else weight.unsqueeze(0)).values()
    return to_numpy(codes.view("float8_e4m3fn")), to_numpy(scales)


@dataclasses.dataclass
class Engine:
    config: object
    device: str

    def weight(self, name, experts=slice(None)):
        return tuple(to_paddle(values[experts], self.device) for values in quantized(self.config, name))

    def empty(self, *shape):
        return paddle.full(shape, np.nan, "bfloat16").to(self.device)

    def layer(self):
        stored = float_weights(self.config)
        has_shared = self.config.shared_intermediate_size
        return FusedMoE.from_quantized(
            self.config,
            *self.weight("gate_up"),
            *self.weight("down"),
            router=stored["router"].to(self.device),
            selection_bias=stored["selection_bias"].to(self.device),
            shared=[*self.weight("shared_gate_up", 0), *self.weight("shared_down", 0)] if has_shared else None,
        )

    def route(self, x):
        config, stored = self.config, float_weights(self.config)
        logits = to_paddle(array(x) @ array(stored["router"]).T, self.device)
        bias = stored["selection_bias"].to(self.device)
        if config.scoring == "softmax":
            return ops.moe_topk_select(logits, bias, config.top_k, True, False)
        groups, factor = (config.num_groups, config.top_groups), config.routed_scaling_factor
        _, weights, ids = ops.get_moe_scores(logits, *groups, config.top_k, factor, bias, True)
        return ids, weights

    def activate(self, projected):
        """SwiGLU over every row, padding included, then the quantiser."""
        all_rows = to_paddle(np.int32([len(projected)]), self.device)
        hidden = ops.group_swiglu_with_masked(projected.unsqueeze(0), all_rows)[0]
        codes, scales = ops.per_token_quant_padding(hidden, 128)
        return codes, scales[: len(codes)]

    def shared_expert(self, x):
        projected, y = self.empty(len(x), 2 * self.config.shared_intermediate_size), self.empty(*x.shape)
        deep_gemm.gemm_fp8_fp8_bf16_nt(ops.per_token_quant_padding(x, 128), self.weight("shared_gate_up", 0), projected)
        deep_gemm.fp8_gemm_nt(self.activate(projected), self.weight("shared_down", 0), y)
        return y

    def contiguous_experts(self, codes, scales, ids, weights, experts, num_rows=-1):
        gate_up, down = self.weight("gate_up", experts), self.weight("down", experts)
        counts = ops.count_tokens_per_expert_func(ids, len(down[0]))
        rows, row_scales, by_expert, _, _, row_weights, by_token, _, m_indices = ops.ep_moe_expert_dispatch_fp8(
            codes, scales, ids, weights, counts[0], counts[1], num_rows >= 0, num_rows
        )
        projected, results = self.empty(len(rows), 2 * self.config.intermediate_size), self.empty(*rows.shape)
        deep_gemm.m_grouped_fp8_gemm_nt_contiguous((rows, row_scales), gate_up, projected, m_indices)
        deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(self.activate(projected), down, results, m_indices)
        return ops.ep_moe_expert_combine(results, row_weights, by_expert, by_token, None, False, 1.0)

    def masked_experts(self, groups, counts, experts):
        projected, results = self.empty(*groups.shape[:2], 2 * self.config.intermediate_size), self.empty(*groups.shape)
        rows = ops.masked_per_token_quant(groups, counts, 128)
        deep_gemm.m_grouped_fp8_gemm_nt_masked(rows, self.weight("gate_up", experts), projected, counts, 128)
        hidden = ops.fused_mask_swiglu_fp8_quant(projected, counts, 128, use_ue8m0=False)
        deep_gemm.m_grouped_gemm_fp8_fp8_bf16_nt_masked(hidden, self.weight("down", experts), results, counts, 128)
        return results

    def ranks(self):
        local = self.config.num_experts // RANKS
        return [slice(rank * local, (rank + 1) * local) for rank in range(RANKS)]


@every_model
def test_without_expert_parallelism(device, config):
    engine, x = Engine(config, device), tokens(config, 37).to(device)
    y = array(engine.contiguous_experts(*ops.per_token_quant(x, 128), *engine.route(x), slice(None)))
    if config.shared_intermediate_size:
        y += array(engine.shared_expert(x))
    assert_matches(y, array(engine.layer()(x)))


@every_model
def test_prefill_with_expert_parallelism(device, config):
    engine, x = Engine(config, device), tokens(config, 150).to(device)
    routing = engine.route(x)
    codes, scales, ids, weights = map(to_numpy, (*ops.per_token_quant(x, 128), *routing))
    y = np.zeros(x.shape, np.float32)
    for experts in engine.ranks():
        # What DeepEP delivers: each token once, with local ids, and the padded counts on the host.
        local = (ids >= experts.start) & (ids < experts.stop)
        arriving = local.any(axis=1)
        sent = codes, scales, np.where(local, ids - experts.start, -1), weights * local
        num_rows = int((-(-np.bincount(ids[local]) // 128) * 128).sum())
        received = [to_paddle(values[arriving], device) for values in sent]
        y[arriving] += array(engine.contiguous_experts(*received, experts, num_rows))
    assert_matches(y, array(engine.layer().experts(x, *routing)))


@every_model
def test_decode_with_expert_parallelism(device, config):
    engine, x, capacity = Engine(config, device), tokens(config, 11).to(device), 12
    routing = engine.route(x)
    ids, weights = map(to_numpy, routing)
    y = np.zeros(x.shape, np.float32)
    for experts in engine.ranks():
        # DeepEP's low-latency layout: each expert's rows come first, and stale memory after them.
        pairs = [np.nonzero(ids == expert) for expert in range(experts.start, experts.stop)]
        groups = np.full((len(pairs), capacity, config.hidden_size), np.nan, np.float32)
        for group, (senders, _) in zip(groups, pairs, strict=True):
            group[: len(senders)] = array(x)[senders]
        counts = to_paddle(np.int32([len(senders) for senders, _ in pairs]), device)
        results = array(engine.masked_experts(tensor(groups).to(device), counts, experts))
        for rows, (senders, slots) in zip(results, pairs, strict=True):
            y[senders] += weights[senders, slots, None] * rows[: len(senders)]
    assert_matches(y, array(engine.layer().experts(x, *routing)))


def test_the_range_switch_leaves_the_layer_alone(device, monkeypatch):
    layer, x = Engine(ERNIE, device).layer(), tokens(ERNIE, 5).to(device)
    expected = layer(x)
    monkeypatch.setenv(RANGE_SWITCH, "1")
    assert_same_bits(layer(x), expected)


def test_the_migration_example_agrees_with_the_layer(device):
    paddle.set_device(device)
    names = run_examples("docs/migrating-from-fastdeploy.md")
    assert np.abs(array(names["y"])).mean() > 0.01
    assert_matches(array(names["y"]), array(names["fused_y"]))
    assert_matches(array(names["y"]), array(names["experts_y"]))


def test_the_operators_example_has_the_shapes_it_gives():
    names = run_examples("docs/operators.md")
    assert [names[name].shape for name in ("codes", "scales", "ids", "weights")] == [[4, 256], [4, 2], [4, 6], [4, 6]]
