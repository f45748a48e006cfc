"""`PagedAttention` in place of FastDeploy's append attention. Both keep the cache in the same layout."""

from typing import Any

import paddle

from paddle_moe import ops
from paddle_moe.checks import HALF_TYPES, MAX_EXPERTS
from paddle_moe.integrations.fastdeploy.engine import Engine, first_reason
from paddle_moe.layers.paged_attention import PagedAttention
from paddle_moe.ops.attention_core import HEAD_DIMS


def take_over(engine: Engine, backend: Any) -> None:
    config = backend.fd_config
    model = config.model_config
    window, layer_types = getattr(model, "window_size", 0), getattr(model, "layer_types", None) or ()
    if reason := first_reason(
        (backend.head_dim not in HEAD_DIMS, f"heads have {backend.head_dim} values"),
        (backend.block_size % 16, f"cache blocks have {backend.block_size} tokens"),
        (config.scheduler_config.max_num_seqs > MAX_EXPERTS, f"max_num_seqs is above {MAX_EXPERTS}"),
        (not backend.causal, "the model is not causal"),
        (window or "sliding_attention" in layer_types, "the model has sliding windows"),
        (backend.rope_3d, "the model has three-dimensional positions"),
        (backend.speculative_method is not None, "speculative decoding is on"),
        (backend.pd_disaggregation_mode not in (None, "None"), "prefill and decode are disaggregated"),
        (config.graph_opt_config.graph_opt_level > 0, "graph_opt_level asks for a static graph"),
    ):
        return engine.keeps("attention", reason)
    backend.forward_mixed = Attention(engine, backend)


def _obstacle(layer: Any, qkv: paddle.Tensor, meta: Any) -> str | None:
    norms = getattr(layer, "use_qk_norm", False) and not getattr(layer, "qk_norm_before_rope", False)
    rescaling = layer.qkv_bias, layer.qkv_scale, layer.linear_shift, layer.linear_smooth
    return first_reason(
        (qkv.dtype not in HALF_TYPES, "activations are neither bf16 nor fp16"),
        (getattr(layer, "cache_quant_type_str", "none") != "none", "the cache is quantised"),
        (getattr(layer, "sinks", None) is not None, "the model has attention sinks"),
        (norms, "the model normalises queries and keys after RoPE"),
        (layer.out_scale > 0 or any(each is not None for each in rescaling), "attention also shifts or scales"),
        (meta.attn_mask is not None or meta.attn_mask_offsets is not None, "a step has a mask of its own"),
        (meta.rotary_embs is None or getattr(meta, "rope_already_applied", False), "the model applies RoPE itself"),
    )


class Attention:
    """The engine plans a step's kernels in its first layer, so that layer decides who runs the whole step."""

    def __init__(self, engine: Engine, backend: Any) -> None:
        self._engine, self._engines_own = engine, backend.forward_mixed
        self._heads = backend.num_heads, backend.kv_num_heads, backend.head_dim
        self._graphs_only_decode = not backend.fd_config.graph_opt_config.cudagraph_only_prefill
        self._layers: dict[int, PagedAttention] = {}

    def __call__(
        self, q: Any, k: Any, v: Any, qkv: paddle.Tensor, compressed_kv: Any, k_pe: Any, layer: Any, forward_meta: Any
    ) -> paddle.Tensor:
        meta, index = forward_meta, layer.layer_id
        if index == 0:
            self._start_step(layer, qkv, meta)
        if (offsets := meta.paddle_moe_offsets) is None:
            return self._engines_own(q, k, v, qkv, compressed_kv, k_pe, layer, meta)
        if index not in self._layers:
            self._layers[index] = self._make_layer(layer, qkv, meta)
        slots = offsets.shape[0] - 1
        return self._layers[index](
            *(qkv, meta.caches[2 * index], meta.caches[2 * index + 1]),
            *(meta.block_tables[:slots], offsets, meta.seq_lens_decoder[:slots], meta.rotary_embs),
            max_seqlen_q=1 if meta.step_use_cudagraph and self._graphs_only_decode else None,
        )

    def _start_step(self, layer: Any, qkv: paddle.Tensor, meta: Any) -> None:
        meta.paddle_moe_offsets = None
        if reason := _obstacle(layer, qkv, meta):
            return self._engine.keeps("attention", reason)
        self._engine.hands_over("attention")
        # A graph is replayed for fewer requests than it was captured with. The engine then leaves stale entries at the
        # end of `cu_seqlens_q`, but marks the spare tokens with slot -1. So count each slot's tokens, as for experts.
        slot_of_token, slots = meta.batch_id_per_token.reshape([-1, 1]), max(meta.seq_lens_this_time.shape[0], 1)
        meta.paddle_moe_offsets = ops.prepare_moe_input(slot_of_token, None, None, None, None, None, slots, 1, 1)[0]

    def _make_layer(self, layer: Any, qkv: paddle.Tensor, meta: Any) -> PagedAttention:
        if reason := _obstacle(layer, qkv, meta):
            raise ValueError(
                f"paddle_moe can run this model's first attention layer but not layer {layer.layer_id}: {reason}. "
                "Take paddle_moe out of FD_PLUGINS."
            )
        # A table as wide as a head lists each angle twice.
        rotary_dim = min(2 * meta.rotary_embs.shape[-1], self._heads[2])
        style = "neox" if layer.use_neox_rotary_style else "interleaved"
        return PagedAttention(*self._heads, rope_style=style, rotary_dim=rotary_dim, layout="HND")
