"""One layer's multi-head latent attention (DeepSeek-V2 and V3, Kimi-K2) in a serving engine."""

import paddle
from paddle import Tensor

from paddle_moe.checks import HALF_TYPES, check_choice, check_int, check_positive, check_tensor
from paddle_moe.dispatch import traced
from paddle_moe.ops import attention_core as core
from paddle_moe.ops.attention_latent import check_latent_cache
from paddle_moe.reference.latent import HEAD_DIM, LATENT_DIM, PLAIN_DIM, ROPE_DIM, ROW_DIM


class LatentAttention(paddle.nn.Layer):
    """Causal attention over a paged cache of latent rows that the caller owns. The layer has no parameters.

    A row is a latent vector of 512 values, and a key of 64 that rotates and that all heads share. With `kv_norm_eps`,
    the latent vector goes through RMSNorm first. `rope_style` and `batch_invariant` are as in `PagedAttention`.
    """

    def __init__(
        self,
        num_heads: int,
        *,
        rope_style: str | None,
        softmax_scale: float | None = None,
        kv_norm_eps: float | None = None,
        batch_invariant: bool = False,
        backend: str = "auto",
    ) -> None:
        super().__init__()
        check_int("num_heads", num_heads, 1, 1024)
        check_choice("rope_style", rope_style, core.ROPE_STYLES)
        check_choice("batch_invariant", batch_invariant, (False, True))
        check_choice("backend", backend, core.BACKENDS)
        if kv_norm_eps is not None:
            check_positive("kv_norm_eps", kv_norm_eps)
        self.num_heads, self.rope_style, self.kv_norm_eps = num_heads, rope_style, kv_norm_eps
        self.softmax_scale = core.check_scale("softmax_scale", softmax_scale, HEAD_DIM)
        self.batch_invariant, self.backend = bool(batch_invariant), backend

    @traced
    def forward(
        self,
        q: Tensor,
        kv: Tensor,
        kv_cache: Tensor,
        block_tables: Tensor,
        cu_seqlens_q: Tensor,
        seq_lens_decoder: Tensor,
        rotary_embs: Tensor | None,
        kv_b_weight: Tensor,
        kv_norm_weight: Tensor | None = None,
        max_seqlen_q: int | None = None,
    ) -> Tensor:
        """Write this step's rows `kv` [tokens, 576] to the cache, and return the attention [tokens, heads * 128].

        Each head of `q` [tokens, heads * 192] ends in its 64 values that rotate. `kv_cache` is [blocks, block_size, 1,
        576]. `kv_b_weight` [heads * 256, 512] is as checkpoints store it: for each head, the rows that make its key
        from a latent vector, and then those that make its value. `kv_norm_weight` is float32 [512]. The other
        arguments are `PagedAttention`'s.
        """
        tokens, _ = check_tensor("q", q, HALF_TYPES, ["tokens", self.num_heads * HEAD_DIM])
        check_tensor("kv", kv, [q.dtype], [tokens, ROW_DIM], q)
        num_slots = core.check_step(cu_seqlens_q, seq_lens_decoder, max_seqlen_q, q)
        check_latent_cache(("kv_cache", "block_tables"), kv_cache, block_tables, 1, num_slots, q)
        core.check_layer_rotary_embs(rotary_embs, self.rope_style, ROPE_DIM, q)
        check_tensor("kv_b_weight", kv_b_weight, [q.dtype], [self.num_heads * 2 * PLAIN_DIM, LATENT_DIM], q)
        core.check_norm_weight("kv_norm_weight", kv_norm_weight, "kv_norm_eps", self.kv_norm_eps, LATENT_DIM, q)

        step = q, kv, kv_cache, block_tables, cu_seqlens_q, seq_lens_decoder, rotary_embs, kv_b_weight, kv_norm_weight
        rope = self.num_heads, self.rope_style == "neox", float(self.kv_norm_eps or 0)
        softmax = max_seqlen_q or core.LONGEST, self.softmax_scale, self.batch_invariant
        out = core.run("latent_attention", self.backend, *step, *rope, *softmax)
        return out[0] if isinstance(out, list) else out  # A static graph also returns the cache.

    def extra_repr(self) -> str:
        return f"num_heads={self.num_heads}, rope_style={self.rope_style!r}"
