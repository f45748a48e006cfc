"""Forward attention under the names that Paddle, FlashAttention and FastDeploy give it.

Query head h reads KV head h // (heads / kv_heads). A query that sees no key gives zeros. Masks align as in the
original: at the top left under Paddle's names, and at the bottom right under FlashAttention's.
docs/attention.md describes the keywords of our own: `backend`, `layout`, the scales, `sinks` and `batch_invariant`.
"""

from collections.abc import Sequence

import paddle
from paddle import Tensor
from paddle.base.framework import _global_flags

from paddle_moe import places
from paddle_moe.checks import HALF_TYPES, check_choice, check_int, check_tensor
from paddle_moe.dispatch import traced
from paddle_moe.ops import attention_core as core
from paddle_moe.reference.attention import TOP_LEFT


def _paddle_window(causal: bool) -> tuple[int, int]:
    return (TOP_LEFT, 0) if causal else (-1, -1)


def _paddle_uses_flash_attention_3() -> bool:
    """Only a build with CUDA has the flag, and only `flash_attention` heeds it."""
    flags = _global_flags()
    chosen = flags.is_public("FLAGS_flash_attn_version") and flags["FLAGS_flash_attn_version"] == 3
    return chosen and not flags["FLAGS_cudnn_deterministic"]


@traced
def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    *,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    softmax_scale: float | None = None,
    backend: str = "auto",
) -> tuple[Tensor, None]:
    """Attend `query` [batch, queries, heads, head_dim] to `key` and `value` [batch, keys, kv_heads, head_dim].

    Returns (out, None), with `out` shaped like `query` but as wide as `value`.
    """
    core.refuse(dropout=dropout and training, return_softmax=return_softmax)
    batch, _, heads, head_dim = check_tensor("query", query, HALF_TYPES, ["batch", "queries", "heads", "head_dim"])
    check_tensor("key", key, [query.dtype])
    cache = core.KvCache(key, value)
    core.check_heads(
        heads, cache.check(("key", "value"), query, [batch], "kv_heads", head_dim), head_dim, core.VALUE_DIMS
    )
    scale = core.check_scale("softmax_scale", softmax_scale, head_dim)
    window = (-1, 0) if causal and _paddle_uses_flash_attention_3() else _paddle_window(causal)
    return core.attend(query, cache, scale, window, backend)[0], None


def _attend_packed(
    names: Sequence[str],
    q: Tensor,
    cache: core.KvCache,
    cu_seqlens: tuple[Tensor, Tensor],
    max_seqlen_q: int,
    scale: float | None,
    window: tuple[int, int],
    with_lse: bool,
    backend: str,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """`names` are those of q, k, v and the scale in the caller's signature."""
    _, heads, head_dim = check_tensor(names[0], q, HALF_TYPES, ["tokens", "heads", "head_dim"])
    num_sequences = core.check_offsets("cu_seqlens_q", cu_seqlens[0], None, q)
    core.check_offsets("cu_seqlens_k", cu_seqlens[1], num_sequences, q)
    blocks = [] if cache.table is None else ["blocks"]
    core.check_heads(heads, cache.check(names[1:3], q, blocks, "kv_heads", head_dim), head_dim, core.VALUE_DIMS)
    if cache.table is not None:
        cache.check_table("block_table", num_sequences)
    core.check_sinks("sinks", sinks, heads, q)
    # Paddle's callers often pass a tensor. Reading it would stall the host, and the kernels can do without it.
    if isinstance(max_seqlen_q, (Tensor, paddle.pir.Value)):
        max_seqlen_q = core.LONGEST
    check_int("max_seqlen_q", max_seqlen_q, 0, core.LONGEST)
    return core.attend(
        *(q, cache, core.check_scale(names[3], scale, head_dim), window, backend),
        query_offsets=cu_seqlens[0],
        key_offsets=cu_seqlens[1],
        max_queries=max_seqlen_q,
        with_lse=with_lse,
        sinks=sinks,
        batch_invariant=batch_invariant,
    )


@traced
def flash_attn_unpadded(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    scale: float,
    dropout: float = 0.0,
    causal: bool = False,
    return_softmax: bool = False,
    fixed_seed_offset: Tensor | None = None,
    rng_name: str = "",
    training: bool = True,
    name: str | None = None,
    *,
    backend: str = "auto",
) -> tuple[Tensor, None]:
    """Attention over sequences packed as [tokens, heads, head_dim], which start at the int32 `cu_seqlens_*`.

    Returns (out, None), with `out` shaped like `query` but as wide as `value`.
    """
    core.refuse(dropout=dropout and training, return_softmax=return_softmax)
    names, cache, window = ("query", "key", "value", "scale"), core.KvCache(key, value), _paddle_window(causal)
    out, _ = _attend_packed(
        names, query, cache, (cu_seqlens_q, cu_seqlens_k), max_seqlen_q, scale, window, False, backend
    )
    return out, None


@traced
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    layout: str = "NHD",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor, None]:
    """Attention over sequences packed as [tokens, heads, head_dim], which start at the int32 `cu_seqlens_*`.

    With `block_table` [sequences, blocks], `k` and `v` are paged caches. Returns `out`, shaped like `q`, or with
    `return_attn_probs` (out, float32 log-sum-exp [heads, tokens], None). It is always deterministic.
    """
    core.refuse(dropout_p=dropout_p, softcap=softcap, alibi_slopes=alibi_slopes is not None)
    cache, window = core.KvCache(k, v, block_table, k_scale, v_scale, layout), core.check_window(window_size, causal)
    names, cu_seqlens = ("q", "k", "v", "softmax_scale"), (cu_seqlens_q, cu_seqlens_k)
    out, lse = _attend_packed(
        names,
        q,
        cache,
        cu_seqlens,
        max_seqlen_q,
        softmax_scale,
        window,
        bool(return_attn_probs),
        backend,
        sinks,
        batch_invariant,
    )
    return (out, lse, None) if return_attn_probs else out


def _check_rotary_pair(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> int:
    """The number of values that rotate."""
    if cos is None and sin is None:
        return 0
    shape = check_tensor("rotary_cos", cos, (paddle.float32, q.dtype), ["positions", "rotary_dim / 2"], q)
    check_tensor("rotary_sin", sin, [getattr(cos, "dtype", None)], shape, q)
    if shape[0] == 0:
        raise ValueError(f"rotary_cos must list some positions, not have shape {list(shape)}")
    check_int("the width of rotary_cos", shape[1], 8, q.shape[-1] // 2, multiple_of=8)
    return 2 * shape[1]


@traced
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    layout: str = "NHD",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    sinks: Tensor | None = None,
    backend: str = "auto",
) -> Tensor | tuple[Tensor, Tensor]:
    """Attend `q` [batch, queries, heads, head_dim] to the first `cache_seqlens` tokens of a cache.

    The caches are [batch, tokens, kv_heads, head_dim], or [blocks, block_size, kv_heads, head_dim] with `block_table`.
    New `k` and `v` [batch, queries, kv_heads, head_dim] are written after those tokens and attended to as well;
    `rotary_cos` and `rotary_sin` [positions, rotary_dim / 2] rotate `q` and the new `k` first.
    Returns `out`, shaped like `q`, and with `return_softmax_lse` the float32 log-sum-exp [batch, heads, queries].
    With `num_splits` 1, a query's bits do not depend on the rest of the batch.
    """
    check_choice("num_splits", num_splits, (0, 1))
    core.refuse(softcap=softcap, alibi_slopes=alibi_slopes is not None, cache_leftpad=cache_leftpad is not None)
    batch, queries, heads, head_dim = check_tensor("q", q, HALF_TYPES, ["batch", "queries", "heads", "head_dim"])
    cache = core.KvCache(k_cache, v_cache, block_table, k_scale, v_scale, layout)
    blocks = batch if block_table is None and cache_batch_idx is None else "blocks"
    kv_heads = cache.check(("k_cache", "v_cache"), q, [blocks], "kv_heads", head_dim)
    appends = k is not None or v is not None
    core.check_heads(heads, kv_heads, head_dim, core.HEAD_DIMS if appends else core.VALUE_DIMS)
    core.check_sinks("sinks", sinks, heads, q)
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx cannot be combined with block_table")
        cache.check_table("block_table", batch)
    elif cache_batch_idx is not None:
        core.check_indices("cache_batch_idx", cache_batch_idx, batch, q)
        cache.table = cache_batch_idx.reshape([0, 1])
    if isinstance(cache_seqlens, int):
        check_int("cache_seqlens", cache_seqlens, 0, core.LONGEST)
        with places.as_default(places.place_of(q)):
            cache_seqlens = paddle.full([batch] if batch >= 0 else paddle.shape(q)[:1], cache_seqlens, "int32")
    elif cache_seqlens is not None:
        core.check_indices("cache_seqlens", cache_seqlens, batch, q)
    scale, window = core.check_scale("softmax_scale", softmax_scale, head_dim), core.check_window(window_size, causal)
    rotary_dim = _check_rotary_pair(rotary_cos, rotary_sin, q)

    if appends:
        for name, new in (("k", k), ("v", v)):
            check_tensor(name, new, [q.dtype], [batch, queries, kv_heads, head_dim], q)
        if cache_seqlens is None:
            raise ValueError("cache_seqlens must be given with k and v: it says where they go")
        q = core.rope_and_cache(
            *((q, k, v), cache, cache_seqlens, (heads, kv_heads, head_dim), backend),
            cos=rotary_cos,
            sin=rotary_sin,
            rotary_dim=rotary_dim,
            neox=not rotary_interleaved,
            queries_stay=window == (-1, -1),
        )[0]
    elif rotary_dim:
        raise ValueError("rotary_cos and rotary_sin need new k and v")
    out, lse = core.attend(
        *(q, cache, scale, window, backend),
        key_counts=cache_seqlens,
        keys_appended=appends,
        with_lse=bool(return_softmax_lse),
        sinks=sinks,
        batch_invariant=num_splits == 1,
    )
    return (out, lse) if return_softmax_lse else out


@traced
def cache_kv_with_rope(
    qkv: Tensor,
    rotary_embs: Tensor,
    batch_ids_per_token: Tensor,
    global_batch_ids: Tensor,
    cu_seqlens_q: Tensor,
    seqlens_q: Tensor,
    caches_k: Tensor | None,
    caches_v: Tensor | None,
    block_tables: Tensor | None,
    q_head_num: int,
    kv_head_num: int,
    head_dim: int,
    block_size: int,
    out_dims: int,
    neox_style: bool,
    *,
    layout: str = "NHD",
    k_scale: Tensor | None = None,
    v_scale: Tensor | None = None,
    backend: str = "auto",
) -> tuple[Tensor, Tensor, Tensor]:
    """Split `qkv` [tokens, (q_head_num + 2 kv_head_num) * head_dim], rotate q and k, and write the caches if given.

    Token n is of sequence s = `batch_ids_per_token`[n], at position `seqlens_q`[s] + n - `cu_seqlens_q`[s], and uses
    row `global_batch_ids`[s] of `block_tables`. Returns q, k and v as [tokens, heads, head_dim], or with `out_dims` 4
    as [tokens, 1, heads, head_dim].
    """
    core.check_heads(q_head_num, kv_head_num, head_dim)
    check_choice("out_dims", out_dims, (3, 4))
    tokens, _ = check_tensor("qkv", qkv, HALF_TYPES, ["tokens", (q_head_num + 2 * kv_head_num) * head_dim])
    core.check_rotary_embs(rotary_embs, head_dim, neox_style, qkv)
    core.check_indices("batch_ids_per_token", batch_ids_per_token, tokens, qkv)
    num_sequences = core.check_indices("seqlens_q", seqlens_q, "sequences", qkv)
    core.check_indices("global_batch_ids", global_batch_ids, num_sequences, qkv)
    core.check_offsets("cu_seqlens_q", cu_seqlens_q, num_sequences, qkv)
    cache = None
    if caches_k is not None or caches_v is not None:
        cache = core.KvCache(caches_k, caches_v, block_tables, k_scale, v_scale, layout)
        cache.check(("caches_k", "caches_v"), qkv, ["blocks"], kv_head_num, head_dim)
        cache.check_table("block_tables", "slots")
        if tokens > 0 and cache.table is not None and cache.table.shape[0] == 0:
            raise ValueError("block_tables must have a row for each slot, but has none")
        check_choice("block_size", block_size, [cache.block_size])
    elif k_scale is not None or v_scale is not None:
        raise ValueError("k_scale and v_scale must be None without caches")
    q, k, v = core.rope_and_cache(
        *((qkv, None, None), cache, seqlens_q, (q_head_num, kv_head_num, head_dim), backend),
        cos=rotary_embs,
        rotary_dim=head_dim,
        neox=bool(neox_style),
        query_offsets=cu_seqlens_q,
        sequence_of_token=batch_ids_per_token,
        slots=global_batch_ids,
        returns_kv=True,
    )
    return (q, k, v) if out_dims == 3 else (q.unsqueeze(1), k.unsqueeze(1), v.unsqueeze(1))
