"""One layer's attention in a serving engine: RoPE, the cache write and causal attention, for any mix of requests."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import dispatch
from paddle_moe.backends import cpu_attention
from paddle_moe.checks import HALF_TYPES, check_choice, check_int, check_positive, check_tensor
from paddle_moe.layers.linear import Linear
from paddle_moe.layers.rms_norm import RMSNorm
from paddle_moe.ops import attention_core as core


class PagedAttention(paddle.nn.Layer):
    """Causal attention over a paged KV cache that the caller owns. The layer has no parameters.

    `rope_style` pairs values (2i, 2i + 1) ("interleaved") or (i, i + rotary_dim / 2) ("neox") among the first
    `rotary_dim` of a head; None rotates nothing. `layout` says whether a cache is [blocks, block_size, kv_heads,
    head_dim] ("NHD") or [blocks, kv_heads, block_size, head_dim] ("HND"). With `sliding_window`, a token sees that
    many tokens, itself included. With `qk_norm_eps`, each head of q and of k goes through RMSNorm before it rotates.
    With `batch_invariant`, a token's bits depend neither on the other slots nor on how its prompt is cut into steps.
    """

    def __init__(
        self,
        num_heads: int,
        num_kv_heads: int,
        head_dim: int,
        *,
        rope_style: str | None,
        rotary_dim: int | None = None,
        layout: str = "NHD",
        softmax_scale: float | None = None,
        sliding_window: int | None = None,
        qk_norm_eps: float | None = None,
        batch_invariant: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        core.check_heads(num_heads, num_kv_heads, head_dim)
        check_choice("rope_style", rope_style, core.ROPE_STYLES)
        check_choice("layout", layout, core.LAYOUTS)
        check_choice("batch_invariant", batch_invariant, (False, True))
        check_choice("backend", backend, core.BACKENDS)
        if rotary_dim is not None:
            if rope_style is None:
                raise ValueError(f"rotary_dim must be None when rope_style is None, not {rotary_dim!r}")
            check_int("rotary_dim", rotary_dim, 16, head_dim, multiple_of=16)
        if sliding_window is not None:
            check_int("sliding_window", sliding_window, 1, core.LONGEST)
        if qk_norm_eps is not None:
            check_positive("qk_norm_eps", qk_norm_eps)
        self.qk_norm_eps, self.batch_invariant = qk_norm_eps, bool(batch_invariant)
        self.num_heads, self.num_kv_heads, self.head_dim = num_heads, num_kv_heads, head_dim
        self.rope_style, self.rotary_dim = rope_style, rotary_dim or head_dim
        self.softmax_scale = core.check_scale("softmax_scale", softmax_scale, head_dim)
        self.layout, self.sliding_window, self.backend = layout, sliding_window, backend

    @dispatch.traced
    def forward(
        self,
        qkv: Tensor,
        k_cache: Tensor,
        v_cache: Tensor,
        block_tables: Tensor,
        cu_seqlens_q: Tensor,
        seq_lens_decoder: Tensor,
        rotary_embs: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        max_seqlen_q: int | None = None,
        q_norm_weight: Tensor | None = None,
        k_norm_weight: Tensor | None = None,
        sinks: Tensor | None = None,
        *,
        projection: Linear | None = None,
        norm: RMSNorm | None = None,
    ) -> Tensor:
        """Write this step's keys and values to the caches, and return the attention [tokens, heads * head_dim].

        Slot b already holds `seq_lens_decoder`[b] tokens, in the blocks that `block_tables`[b] lists. Its new ones are
        rows `cu_seqlens_q`[b] to `cu_seqlens_q`[b + 1] of `qkv` [tokens, (heads + 2 kv_heads) * head_dim].
        `rotary_embs` is [2, 1, positions, 1, rotary_dim / 2]: cosines, then sines. `max_seqlen_q` promises that no
        slot has more new tokens, which lets a decoding step skip the prefill kernel. The norms' weights are
        float32 [head_dim]. `sinks`, float32 [heads], join each softmax as one more score, whose value is zero.

        With a `projection`, the first argument is that layer's input, and `norm` is passed on to it. A decoding step
        then reads the cache while the projection runs.
        """
        if projection is not None:
            if not isinstance(projection, Linear):
                raise TypeError(f"projection must be a paddle_moe.Linear, not {type(projection).__name__}")
            # Not by a call of the layer, whose hooks could launch kernels between the two.
            qkv = Linear.forward(projection, qkv, norm=norm)
        elif norm is not None:
            raise ValueError("norm must be None when there is no projection")
        heads = (self.num_heads, self.num_kv_heads, self.head_dim)
        check_tensor("qkv", qkv, HALF_TYPES, ["tokens", (self.num_heads + 2 * self.num_kv_heads) * self.head_dim])
        cache = core.KvCache(k_cache, v_cache, block_tables, k_scale, v_scale, self.layout)
        cache.check(("k_cache", "v_cache"), qkv, ["blocks"], self.num_kv_heads, self.head_dim)
        cache.check_table("block_tables", core.check_step(cu_seqlens_q, seq_lens_decoder, max_seqlen_q, qkv))
        core.check_layer_rotary_embs(rotary_embs, self.rope_style, self.rotary_dim, qkv)
        for name, weight in ("q_norm_weight", q_norm_weight), ("k_norm_weight", k_norm_weight):
            core.check_norm_weight(name, weight, "qk_norm_eps", self.qk_norm_eps, self.head_dim, qkv)
        core.check_sinks("sinks", sinks, self.num_heads, qkv)

        tensors = qkv, k_cache, v_cache, block_tables, k_scale, v_scale, rotary_embs, cu_seqlens_q, seq_lens_decoder
        rope = self.rotary_dim, self.rope_style == "neox", self.layout == "HND", float(self.qk_norm_eps or 0)
        softmax = max_seqlen_q or core.LONGEST, self.softmax_scale, (self.sliding_window or 0) - 1
        follows = projection is not None and isinstance(qkv, Tensor)  # A static graph may reorder its ops.
        weights = q_norm_weight, k_norm_weight, sinks
        out = _attend(self.backend, *tensors, *weights, *heads, *rope, *softmax, self.batch_invariant, follows)
        return out[0] if isinstance(out, list) else out  # A static graph also returns the caches.

    def extra_repr(self) -> str:
        names = ("num_heads", "num_kv_heads", "head_dim", "rope_style", "rotary_dim", "layout", "sliding_window")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)


def _attend(backend: str, *args: Any) -> Any:
    if backend == "auto" and cpu_attention.serves(*args):
        return dispatch.without_backward(dispatch.call_reference, cpu_attention.paged_attention, *args)
    return core.run("paged_attention", backend, *args)
