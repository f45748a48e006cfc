"""Decoding on the latent cache of multi-head latent attention, under FlashMLA's names."""

from paddle import Tensor

from paddle_moe.checks import HALF_TYPES, check_choice, check_tensor
from paddle_moe.dispatch import traced
from paddle_moe.ops import attention_core as core
from paddle_moe.reference.latent import LATENT_DIM, ROW_DIM


def get_mla_metadata(*args: object, **options: object) -> tuple[None, None]:
    """The `tile_scheduler_metadata` and `num_splits` to pass on. Each call divides its own work, so both are None."""
    return None, None


def check_latent_cache(
    names: tuple[str, str], cache: Tensor, table: Tensor, heads: int | str, slots: int, q: Tensor
) -> int:
    """Check a cache and its block table, given their names. Returns the cache's heads."""
    shape = check_tensor(names[0], cache, [q.dtype], ["blocks", "block_size", heads, ROW_DIM], q)
    core.KvCache(cache, cache, table).check_table(names[1], slots)
    return shape[2]


@traced
def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: None = None,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    *,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> tuple[Tensor, Tensor]:
    """Attend `q` [batch, queries, heads, 576] to the first `cache_seqlens` rows of a paged cache.

    `k_cache` is [blocks, block_size, kv_heads, 576]. A row is a key, and its first `head_dim_v` = 512 values are the
    value. Returns `out` [batch, queries, heads, 512] and the float32 log-sum-exp [batch, heads, queries].
    """
    core.refuse(tile_scheduler_metadata=tile_scheduler_metadata is not None, num_splits=num_splits is not None)
    core.refuse(is_fp8_kvcache=is_fp8_kvcache, indices=indices is not None)
    batch, _, heads, _ = check_tensor("q", q, HALF_TYPES, ["batch", "queries", "heads", ROW_DIM])
    kv_heads = check_latent_cache(("k_cache", "block_table"), k_cache, block_table, "kv_heads", batch, q)
    core.check_groups(heads, kv_heads)
    core.check_indices("cache_seqlens", cache_seqlens, batch, q)
    check_choice("head_dim_v", head_dim_v, [LATENT_DIM])
    core.check_sinks("attn_sink", attn_sink, heads, q)
    options = core.check_scale("softmax_scale", softmax_scale, ROW_DIM), bool(causal), bool(batch_invariant)
    out, lse = core.run("latent_decode", backend, q, k_cache, block_table, cache_seqlens, attn_sink, *options)
    return out, lse
