"""Multi-head latent attention in float32. The functions take the kernels' arguments."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_moe.reference import attention
from paddle_moe.reference.decoder import normalize

# PLAIN_DIM is the size of a value, and of the part of a key that gets no RoPE.
LATENT_DIM, ROPE_DIM, PLAIN_DIM = 512, 64, 128
ROW_DIM, HEAD_DIM = LATENT_DIM + ROPE_DIM, PLAIN_DIM + ROPE_DIM


def latent_decode(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    key_counts: Tensor,
    sinks: Tensor | None,
    scale: float,
    causal: bool,
    batch_invariant: bool,
    backend: int,
) -> tuple[Tensor, Tensor]:
    return attention.attention(
        *(q, k_cache, k_cache, block_table, None, None, None, None, key_counts, sinks),
        *(False, False, attention.LONGEST, scale, -1, 0 if causal else -1, True, batch_invariant, backend),
        value_dim=LATENT_DIM,
    )


def latent_attention(
    q: Tensor,
    kv: Tensor,
    kv_cache: Tensor,
    block_table: Tensor,
    query_offsets: Tensor,
    first_positions: Tensor,
    rotary_embs: Tensor | None,
    up_weight: Tensor,
    norm_weight: Tensor | None,
    num_heads: int,
    neox: bool,
    norm_eps: float,
    max_queries: int,
    scale: float,
    batch_invariant: bool,
    backend: int,
) -> Tensor:
    if 0 in q.shape:
        return paddle.empty([0, num_heads * PLAIN_DIM], q.dtype)
    attention.check_eager(batch_invariant)
    attention.check_writable(kv_cache, "kv_cache")
    places = attention.TokenPlaces(q, query_offsets, None, None, first_positions, block_table, rotary_embs)
    plain, turning = q.astype("float32").reshape([0, num_heads, HEAD_DIM]).split([PLAIN_DIM, ROPE_DIM], axis=2)
    latent, key = kv.astype("float32").unsqueeze(1).split([LATENT_DIM, ROPE_DIM], axis=2)
    if norm_weight is not None:
        latent = normalize(latent, norm_weight, norm_eps)
    if rotary_embs is not None:
        turning, key = (places.rotate(x, places.position, rotary_embs, None, ROPE_DIM, neox) for x in (turning, key))
    places.write([(kv_cache, paddle.concat([latent, key], axis=2).astype(q.dtype), None)], block_table, False)

    for_keys, for_values = up_weight.astype("float32").reshape([num_heads, 2 * PLAIN_DIM, LATENT_DIM]).split(2, axis=1)
    absorbed = _by_heads(plain, for_keys, batch_invariant)
    queries = places.zero_padding(paddle.concat([absorbed, turning], axis=2))
    cache = kv_cache, kv_cache, block_table, None, None
    options = (True, False, max_queries, scale, -1, 0, False, batch_invariant, backend, LATENT_DIM)
    arguments: tuple[Any, ...] = (queries, *cache, query_offsets, None, first_positions, None, *options)
    sums, _ = attention.attention(*arguments)
    return _by_heads(sums, for_values.transpose([0, 2, 1]), batch_invariant).flatten(1).astype(q.dtype)


def _by_heads(x: Tensor, matrices: Tensor, singly: bool) -> Tensor:
    """[tokens, heads, in] times [heads, in, out]. With `singly`, a token's bits do not depend on the batch."""
    if singly:
        matrices = matrices.contiguous()
        return paddle.concat([_by_heads(x[at : at + 1].contiguous().clone(), matrices, False) for at in range(len(x))])
    return paddle.matmul(x.transpose([1, 0, 2]), matrices).transpose([1, 0, 2])
