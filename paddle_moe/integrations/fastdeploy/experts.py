"""Our experts in place of those of a FastDeploy `FusedMoE`. The gate and all communication stay the engine's."""

import threading
from collections.abc import Callable
from typing import Any

import paddle

from paddle_moe import ops
from paddle_moe.checks import dtype_name
from paddle_moe.config import MoEConfig
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.integrations.fastdeploy.engine import Engine, first_reason
from paddle_moe.integrations.fastdeploy.weights import Bf16, BlockFp8, Int8, Nvfp4, Repacked
from paddle_moe.ops.placement import beside_first_tensor

_FP8_METHODS = ("BlockWiseFP8MoEMethod", "DeepGemmFusedMoeMethod")
_REPACKED: dict[tuple[str, str | None], type[Repacked]] = {
    ("CutlassMoEMethod", "w16a16"): Bf16,
    ("CutlassWeightOnlyMoEMethod", "weight_only_int8"): Int8,
    ("ModelOptNvFp4FusedMoE", None): Nvfp4,
}
# Each of these switches makes FastDeploy round as its trainer does, which our kernels do not imitate.
_TRAINER_SWITCHES = (
    "FD_USE_PHI_MOE_TOPK",
    "FD_USE_PHI_MOE_PERMUTE",
    "FD_MOE_PROB_IN_ADVANCE",
    "FD_FP8_QUANT_WITH_POW2SCALE",
)
_micro_batch = threading.local()


def take_over(engine: Engine, layer: Any) -> None:
    """Replace the functions on the engine's method object. The object stays, because the loader checks its type."""
    method = layer.quant_method
    weights = _weights_of(engine, layer)
    if isinstance(weights, str):
        return engine.keeps("experts", weights)
    if isinstance(weights, Nvfp4):
        # For its own kernels the engine would put up's rows first and swizzle the scales. The first is a property.
        as_stored = {"load_up_proj_weight_first": False, "process_weights_after_loading": lambda *_: None}
        method.__class__ = type(type(method).__name__, (type(method),), as_stored)
    if layer.ep_size > 1:
        ours = ExpertParallel(engine, method, weights)
        method.apply_ep_prefill, method.apply_ep_decode = ours.apply_ep_prefill, ours.apply_ep_decode
    else:
        method.apply = TensorParallel(weights)
    engine.hands_over(f"experts ({weights.name})")


def _weights_of(engine: Engine, layer: Any) -> BlockFp8 | Repacked | str:
    """The adapter for this layer's weights, or the reason why we cannot run the layer."""
    method, settings = layer.quant_method, layer.fd_config
    name, numbers = type(method).__name__, getattr(method, "moe_quant_type", None)
    if reason := first_reason(
        (name not in _FP8_METHODS and (name, numbers) not in _REPACKED, f"their method is {name} {numbers or ''}"),
        (dtype_name(layer._dtype) != "bfloat16", f"the model's dtype is {dtype_name(layer._dtype)}"),
        (layer.with_bias, "they have biases"),
        (layer.activation != "swiglu", f"their activation is {layer.activation}"),
        (getattr(layer, "routed_scaling_factor_learnable", False), "each has a learnt scale"),
        (settings.graph_opt_config.graph_opt_level > 0, "graph_opt_level asks for a static graph"),
        *((engine.is_set(switch), f"{switch} is set") for switch in _TRAINER_SWITCHES),
    ):
        return reason.rstrip()
    try:
        config = MoEConfig(layer.hidden_size, layer.moe_intermediate_size, layer.num_local_experts, 1)
        MoEConfig(layer.hidden_size, layer.moe_intermediate_size, layer.num_experts, layer.top_k)
    except ValueError as error:
        return str(error)

    if name in _FP8_METHODS:
        block = list(method.quant_config.weight_block_size)
        return first_reason(
            (block != [BLOCK, BLOCK], f"their scale blocks are {block}"),
            (layer.hidden_size % BLOCK, f"the hidden size is no multiple of {BLOCK}"),
        ) or BlockFp8(getattr(method.quant_config, "deepgemm_scale_ue8m0", False))
    kind = _REPACKED[name, numbers]
    in_two_stages = layer.ep_size > 1 and settings.parallel_config.use_internode_ll_two_stage
    is_cached = getattr(settings.model_config, "enable_cache", False)
    return first_reason(
        (settings.load_config.dynamic_load_weight, f"repacked {kind.name} weights cannot follow a trainer's memory"),
        (settings.eplb_config.enable_eplb, f"repacked {kind.name} experts cannot be rebalanced"),
        (in_two_stages, "the two-stage dispatch sends only FP8"),
        (kind is Nvfp4 and is_cached, "the weight cache holds NVFP4 in the engine's layout"),
        (kind is Nvfp4 and engine.is_set("FD_NVFP4_LOAD_BLOCKSCALE_LEAVE"), "the checkpoint's scales are swizzled"),
        (kind is Nvfp4 and method.quant_config.group_size != 16, "their scale groups are not 16 wide"),
    ) or kind(config)


class TensorParallel:
    """Takes the arguments of the engine's `apply` in every release, by position or by name."""

    def __init__(self, weights: BlockFp8 | Repacked) -> None:
        self._weights = weights

    def __call__(
        self,
        layer: Any,
        x: paddle.Tensor,
        gate: Any,
        topk_ids_hookfunc: Callable[..., None] | None = None,
        shared_experts: Any = None,
        fc1_latent_proj: Any = None,
        fc2_latent_proj: Any = None,
    ) -> paddle.Tensor:
        """As in the engine, the layer reduces over ranks, and the model adds its shared experts."""
        if x.shape[0] == 0:
            return x
        ids, weights = _choose(layer, _logits(gate, x))
        if topk_ids_hookfunc is not None:
            topk_ids_hookfunc(topk_ids=ids)
        sums = self._weights.experts(layer, _through(fc1_latent_proj, x), ids, weights, _usual_rows(layer, x))
        return _through(fc2_latent_proj, sums)


class ExpertParallel:
    """The experts between the engine's DeepEP dispatch and its combine."""

    def __init__(self, engine: Engine, engines_own: Any, weights: BlockFp8 | Repacked) -> None:
        self._engine, self._engines_own, self._weights = engine, engines_own, weights

    def apply_ep_prefill(
        self,
        layer: Any,
        x: paddle.Tensor,
        gate: Any,
        topk_ids_hookfunc: Callable[..., None] | None = None,
        shared_experts: Any = None,
        fc1_latent_proj: Any = None,
        fc2_latent_proj: Any = None,
    ) -> paddle.Tensor:
        runner = self._engines_own.ep_prefill_runner
        ids, weights = runner.moe_select(layer, _logits(gate, x))
        if topk_ids_hookfunc is not None:
            topk_ids_hookfunc(topk_ids=ids)
        rows, scales = self._weights.for_dispatch(_through(fc1_latent_proj, x))
        received, local_ids, local_weights, counts, handle, _ = self._communicate(
            runner, lambda event: runner.dispatch(rows, ids, weights, x_scale_tensor=scales, previous_event=event)
        )
        # DeepEP gives no counts when it is told the most rows that may come.
        usual_rows = max(sum(counts) // len(counts), 1) if counts else _usual_rows(layer, x)
        sums = self._weights.experts(layer, received, local_ids, local_weights, usual_rows)
        shared = None if shared_experts is None else shared_experts(x)
        out, _ = self._communicate(runner, lambda event: runner.combine(sums, handle, local_weights, event))
        _micro_batch.out = out  # It may belong to the communication stream, which must not reuse it before it is read.
        return _finish(out, fc2_latent_proj, shared)

    def apply_ep_decode(
        self,
        layer: Any,
        x: paddle.Tensor,
        gate: Any,
        topk_ids_hookfunc: Callable[..., None] | None = None,
        shared_experts: Any = None,
        fc1_latent_proj: Any = None,
        fc2_latent_proj: Any = None,
    ) -> paddle.Tensor:
        runner = self._engines_own.ep_decoder_runner
        ids, weights = runner.moe_select(layer, _logits(gate, x))
        if topk_ids_hookfunc is not None:
            topk_ids_hookfunc(topk_ids=ids)
        options = self._weights.low_latency_options
        received, counts, handle = runner.dispatch(_through(fc1_latent_proj, x), ids, weights, **options)
        rows = self._weights.masked_experts(layer, received, counts, _usual_rows(layer, x))
        shared = None if shared_experts is None else shared_experts(x)
        return _finish(runner.combine(rows, ids, weights, handle), fc2_latent_proj, shared)

    def _communicate(self, runner: Any, exchange: Callable[[Any], Any]) -> Any:
        """Runs a dispatch or a combine, whose last result is an event, and gives the other micro-batch its turn.

        An exchange that waits for counts would stall the host, so then the turn comes first.
        """
        event = self._engine.module("model_executor.layers.moe.ep").deep_ep.Buffer.capture()
        give_turn = self._engine.module("worker.tbo").let_another_thread_run
        waits_for_counts = getattr(runner, "num_worst_tokens", 0) <= 0
        if waits_for_counts:
            give_turn()
        results = exchange(event)
        if not waits_for_counts:
            give_turn()
        if runner.ep_engine.async_finish:
            results[-1].current_stream_wait()
        return results


def _as(dtype: paddle.dtype, x: paddle.Tensor) -> paddle.Tensor:
    return x if x.dtype == dtype else beside_first_tensor(paddle.cast)(x, dtype)


def _logits(gate: Any, x: paddle.Tensor) -> paddle.Tensor:
    return _as(paddle.float32, gate(_as(gate.weight.dtype, x)))


def _choose(layer: Any, logits: paddle.Tensor) -> list[paddle.Tensor]:
    if layer.topk_method != "noaux_tc":
        return ops.moe_topk_select(logits, layer.gate_correction_bias, layer.top_k, True)
    rule = layer.n_group, layer.topk_group, layer.top_k, layer.routed_scaling_factor
    _, weights, ids = ops.get_moe_scores(logits, *rule, layer.gate_correction_bias, layer.renormalize)
    return [ids, weights]


def _usual_rows(layer: Any, x: paddle.Tensor) -> int:
    """The usual number of rows for one expert, if every rank has as many tokens as this one."""
    return max(x.shape[0] * layer.top_k // layer.num_local_experts, 1)


def _through(projection: Any, x: paddle.Tensor) -> paddle.Tensor:
    return x if projection is None else projection(x)


def _finish(routed: paddle.Tensor, projection: Any, shared: paddle.Tensor | None) -> paddle.Tensor:
    routed = _through(projection, routed)
    return routed if shared is None else beside_first_tensor(paddle.add)(routed, shared)
