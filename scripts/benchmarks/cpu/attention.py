"""Prefill takes a prompt of the case's tokens. Decoding takes 4 sequences with 20 times as many keys between them."""

from collections.abc import Callable

import paddle

from benchmarks.cpu.work import Work, bytes_of, int32, normal, work
from paddle_moe import LatentAttention, PagedAttention, ops

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE, SEQUENCES = 12, 4, 128, 16, 4
FLOPS_PER_KEY = 4 * HEADS * HEAD_DIM


def _causal_flops(tokens: int) -> float:
    return FLOPS_PER_KEY * tokens * (tokens + 1) / 2


def _qkv(*tokens: int) -> list[paddle.Tensor]:
    return [normal(*tokens, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)]


def _caches(sequences: int, keys: int) -> list[paddle.Tensor]:
    """Keys, values and a block table."""
    blocks = sequences * -(-keys // BLOCK_SIZE)
    table = paddle.randperm(blocks, "int32").reshape([sequences, -1])
    return [*(normal(blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM) for _ in "kv"), table]


def _prompt(tokens: int) -> list[paddle.Tensor]:
    """A packed `qkv`, and its rotary table."""
    angles = normal(2, 1, tokens, 1, HEAD_DIM // 2, dtype="float32")
    return [normal(tokens, (HEADS + 2 * KV_HEADS) * HEAD_DIM), angles]


def _packed(function: Callable[..., object], tokens: int) -> Work:
    lengths = *[int32([0, tokens])] * 2, tokens, tokens
    scale = [HEAD_DIM**-0.5] if function is ops.flash_attn_unpadded else []
    return work(function, *_qkv(tokens), *lengths, *scale, causal=True, flops=_causal_flops(tokens))


def _decode(tokens: int) -> Work:
    keys = 20 * tokens // SEQUENCES
    *caches, table = _caches(SEQUENCES, keys)
    q, lengths, flops = _qkv(SEQUENCES, 1)[0], int32([keys] * SEQUENCES), FLOPS_PER_KEY * SEQUENCES * keys
    return work(ops.flash_attn_with_kvcache, q, *caches, cache_seqlens=lengths, block_table=table, flops=flops)


def _rope(tokens: int) -> Work:
    positions = int32([0] * tokens), int32([0]), int32([0, tokens]), int32([0])
    sizes = HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE
    return work(ops.cache_kv_with_rope, *_prompt(tokens), *positions, *_caches(1, tokens), *sizes, 3, True)


def paged_attention(tokens: int) -> Work:
    (qkv, angles), caches = _prompt(tokens), _caches(1, tokens)
    layer, positions = PagedAttention(HEADS, KV_HEADS, HEAD_DIM, rope_style="neox"), (int32([0, tokens]), int32([0]))
    return work(layer, qkv, *caches, *positions, angles, flops=_causal_flops(tokens), extra_bytes=bytes_of(caches))


def _latent_cache(sequences: int, keys: int) -> list[paddle.Tensor]:
    table = paddle.randperm(sequences * -(-keys // BLOCK_SIZE), "int32").reshape([sequences, -1])
    return [normal(int(table.size), BLOCK_SIZE, 1, 576), table]


def _latent_decode(tokens: int) -> Work:
    keys = 20 * tokens // SEQUENCES
    inputs = normal(SEQUENCES, 1, HEADS, 576), *_latent_cache(SEQUENCES, keys), int32([keys] * SEQUENCES)
    return work(ops.flash_mla_with_kvcache, *inputs, 512, flops=2176 * HEADS * SEQUENCES * keys)


def latent_attention(tokens: int) -> Work:
    inputs = normal(tokens, HEADS * 192), normal(tokens, 576), *_latent_cache(1, tokens), int32([0, tokens]), int32([0])
    flops = HEADS * tokens * (320 * (tokens + 1) + 2 * 256 * 512)
    return work(LatentAttention(HEADS, rope_style=None), *inputs, None, normal(HEADS * 256, 512), flops=flops)


OPS: dict[str, Callable[[int], Work]] = {
    "flash_attention": lambda n: work(ops.flash_attention, *_qkv(1, n), causal=True, flops=_causal_flops(n)),
    "flash_attn_unpadded": lambda n: _packed(ops.flash_attn_unpadded, n),
    "flash_attn_varlen_func": lambda n: _packed(ops.flash_attn_varlen_func, n),
    "flash_attn_with_kvcache": _decode,
    "flash_mla_with_kvcache": _latent_decode,
    "cache_kv_with_rope": _rope,
}
