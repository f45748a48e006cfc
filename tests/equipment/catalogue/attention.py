"""The attention functions and layers."""

import numpy as np

from paddle_moe import LatentAttention, PagedAttention, ops
from tests.equipment.catalogue.backends import GPU_BACKENDS, ORACLE
from tests.equipment.catalogue.calls import E4M3, FEW, SOME, Call, entry, op
from tests.equipment.tolerances import FP8_STEP, HALF, LOG_SUM_EXP


class Heads:
    def __init__(self, dice, *more_dims):
        self.dice, self.dtype, self.dim = (
            dice,
            dice.half_type(),
            dice.pick("head_dim", 64, 128, 64, 128, 256, *more_dims),
        )
        self.kv = dice.pick("kv_heads", 1, 2, 3)
        self.q = self.kv * dice.pick("group", 1, 2, 5, 8)

    def queries(self, *leading):
        return self.dice.normal(*leading, self.q, self.dim, dtype=self.dtype)

    def keys(self, *leading):
        return self.dice.normal(*leading, self.kv, self.dim, dtype=self.dtype)

    def values(self, *leading):
        return self.dice.normal(*leading, self.kv, 128 if self.dim == 192 else self.dim, dtype=self.dtype)

    def sinks(self):
        return self.dice.normal(self.q, size=3.0) if self.dice.flag("sinks") else None

    def packed(self, tokens):
        return self.dice.normal(tokens, (self.q + 2 * self.kv) * self.dim, dtype=self.dtype)

    def angles(self, positions, pairs):
        """Cosines and sines."""
        angles = self.dice.normal(positions, pairs)
        return np.stack([np.cos(angles), np.sin(angles)]).astype(
            self.dtype if self.dice.flag("narrow_angles") else np.float32
        )


class Pages:
    """A cache in which each sequence has its own shuffled blocks for up to `longest` tokens."""

    def __init__(self, heads, sequences, longest):
        dice = heads.dice
        self.block_size, self.layout = dice.pick("block_size", 16, 48, 64, 256), dice.pick("layout", "NHD", "HND")
        each, is_fp8 = -(-longest // self.block_size), dice.flag("fp8_cache")
        # Decoding balances its work if the table is wide, however little of it is used.
        self.table = np.full((sequences, each + dice.pick("spare_keys", 0, 9000) // self.block_size), -1, np.int32)
        self.table[:, :each] = dice.values.permutation(sequences * each).reshape(sequences, each)
        axes = (self.block_size, heads.kv)[:: 1 if self.layout == "NHD" else -1]
        dtype, size = (E4M3, 32) if is_fp8 else (heads.dtype, 1.0)
        self.k, self.v = (dice.normal(sequences * each + 1, *axes, heads.dim, dtype=dtype, size=size) for _ in "kv")
        self.scales = {name: dice.positive(heads.kv, size=1 / 32) for name in ("k_scale", "v_scale") if is_fp8}


def _window(dice):
    return {"causal": dice.flag("causal"), "window_size": dice.pick("window", (-1, -1), (-1, -1), (20, 3), (130, -1))}


def _unless_oracle(usual, invariant):
    """A `bind` from two. The reference keeps its bits by taking each query alone, which is too slow for an oracle."""
    return lambda device: (usual if device is ORACLE else invariant)(device)


def _op(function, invariance, **options):
    return _unless_oracle(op(function, **options), op(function, **options, **invariance))


def _layer_of(dice, kind, *sizes, **options):
    usual = kind(*sizes, **options)
    chosen = kind(*sizes, **options, batch_invariant=dice.pick("invariant", False, False, True))
    return _unless_oracle(lambda device: usual, lambda device: chosen)


def _cached(dice):
    return dice.pick("keys", SOME, range(130, 400))


@entry("flash_attention", backend=GPU_BACKENDS)
def _dense(dice, backend):
    heads, batch, keys = Heads(dice, 192), dice.pick("groups", 1, 2, 3), _cached(dice)
    tensors = {
        "query": heads.queries(batch, dice.tokens()),
        "key": heads.keys(batch, keys),
        "value": heads.values(batch, keys),
    }
    bind = op(ops.flash_attention, backend=backend, causal=dice.flag("causal"))
    return Call(bind, tensors, {0: HALF}, by_row=tuple(tensors))


def _packed(dice):
    tokens, keys, sequences = dice.tokens(), _cached(dice), dice.pick("sequences", FEW)
    offsets = {"cu_seqlens_q": dice.offsets(sequences, tokens), "cu_seqlens_k": dice.offsets(sequences, keys)}
    return tokens, keys, offsets, {"max_seqlen_q": tokens, "max_seqlen_k": keys}


@entry("flash_attn_unpadded")
def _unpadded(dice):
    heads, (tokens, keys, offsets, longest) = Heads(dice, 192), _packed(dice)
    tensors = {"query": heads.queries(tokens), "key": heads.keys(keys), "value": heads.values(keys)}
    bind = op(ops.flash_attn_unpadded, scale=0.1, causal=dice.flag("causal"), **longest)
    return Call(bind, tensors | offsets, {0: HALF})


@entry("flash_attn_varlen_func", backend=GPU_BACKENDS)
def _varlen(dice, backend):
    heads, (tokens, keys, tensors, options) = Heads(dice), _packed(dice)
    tensors |= {"q": heads.queries(tokens), "k": heads.keys(keys), "v": heads.keys(keys), "sinks": heads.sinks()}
    invariance = {"batch_invariant": dice.flag("invariant")}
    if dice.flag("paged"):
        pages = Pages(heads, len(tensors["cu_seqlens_q"]) - 1, keys)
        tensors |= {"k": pages.k, "v": pages.v, "block_table": pages.table} | pages.scales
        options["layout"] = pages.layout
    bind = _op(
        ops.flash_attn_varlen_func, invariance, return_attn_probs=True, backend=backend, **options, **_window(dice)
    )
    return Call(bind, tensors, {0: HALF, 1: LOG_SUM_EXP})


@entry("flash_attn_with_kvcache", backend=GPU_BACKENDS)
def _with_cache(dice, backend):
    heads, batch, cached = Heads(dice), dice.pick("groups", FEW), _cached(dice)
    queries, appends = dice.pick("tokens", 1, 1, FEW, SOME), dice.flag("appends")
    options = _window(dice) | {"rotary_interleaved": dice.flag("interleaved")}
    invariance = {"num_splits": dice.pick("splits", 0, 0, 1)}
    tensors = {"q": heads.queries(batch, queries), "cache_seqlens": dice.counts(batch, cached), "sinks": heads.sinks()}
    if dice.pick("paged", True, True, False):
        pages = Pages(heads, batch, cached + queries)
        tensors |= {"k_cache": pages.k, "v_cache": pages.v, "block_table": pages.table} | pages.scales
        options["layout"] = pages.layout
    else:
        tensors |= {name: heads.keys(batch, cached + queries) for name in ("k_cache", "v_cache")}
        if dice.flag("indexed"):
            tensors["cache_batch_idx"] = dice.values.permutation(batch).astype(np.int32)
    if appends:
        tensors |= {"k": heads.keys(batch, queries), "v": heads.keys(batch, queries)}
        if pairs := dice.pick("pairs", 0, 8, heads.dim // 2):
            tensors["rotary_cos"], tensors["rotary_sin"] = heads.angles(cached + queries, pairs)
    bind = _op(ops.flash_attn_with_kvcache, invariance, backend=backend, **options)
    return Call(bind, tensors, {0: HALF}, written=("k_cache", "v_cache") if appends else ())


def _step(dice):
    """A serving step, in which some slots are idle."""
    heads, tokens, slots, cached = Heads(dice), dice.tokens(), dice.pick("sequences", FEW), _cached(dice)
    pages = Pages(heads, slots, cached + tokens)
    tensors = {
        "qkv": heads.packed(tokens),
        "rotary_embs": heads.angles(cached + tokens, heads.dim // 2)[:, None, :, None],
        "cu_seqlens_q": dice.offsets(slots, tokens),
        "block_tables": pages.table,
    }
    return heads, pages, dice.counts(slots, cached), tensors | pages.scales


@entry("cache_kv_with_rope")
def _rope(dice):
    heads, pages, cached, tensors = _step(dice)
    slots = np.arange(len(cached), dtype=np.int32)
    tensors |= {
        "batch_ids_per_token": slots.repeat(np.diff(tensors["cu_seqlens_q"])),
        "global_batch_ids": dice.values.permutation(slots),
        "seqlens_q": cached,
        "caches_k": pages.k,
        "caches_v": pages.v,
    }
    sizes = {"q_head_num": heads.q, "kv_head_num": heads.kv, "head_dim": heads.dim, "block_size": pages.block_size}
    options = {"out_dims": dice.pick("out_dims", 3, 4), "neox_style": dice.flag("neox"), "layout": pages.layout}
    return Call(op(ops.cache_kv_with_rope, **sizes, **options), tensors, written=("caches_k", "caches_v"))


@entry("PagedAttention", "PagedAttention.qk_norm", backend=GPU_BACKENDS)
def _layer(dice, name, backend):
    heads, pages, cached, tensors = _step(dice)
    tensors |= {"seq_lens_decoder": cached, "k_cache": pages.k, "v_cache": pages.v, "sinks": heads.sinks()}
    options = {
        "rope_style": dice.pick("rope_style", "interleaved", "neox"),
        "sliding_window": dice.pick("window", None, None, 1, 150),
        "layout": pages.layout,
    }
    tolerances = {0: HALF}
    if name.endswith("qk_norm"):
        tensors |= {"q_norm_weight": dice.positive(heads.dim), "k_norm_weight": dice.positive(heads.dim)}
        options["qk_norm_eps"], tolerances[1] = 0.25, FP8_STEP if pages.k.itemsize == 1 else HALF
    bind = _layer_of(dice, PagedAttention, heads.q, heads.kv, heads.dim, backend=backend, **options)
    return Call(bind, tensors, tolerances, written=("k_cache", "v_cache"))


def _latent_cache(dice, dtype, sequences, longest):
    """A cache and its table."""
    block_size = dice.pick("block_size", 16, 48, 64, 256)
    each = -(-longest // block_size)
    table = dice.values.permutation(sequences * each).reshape(sequences, each).astype(np.int32)
    return dice.normal(sequences * each + 1, block_size, 1, 576, dtype=dtype), table


@entry("flash_mla_with_kvcache", backend=GPU_BACKENDS)
def _latent_decode(dice, backend):
    dtype, batch, cached = dice.half_type(), dice.pick("groups", FEW), _cached(dice)
    queries, heads = dice.pick("tokens", 1, 1, 2, FEW), dice.pick("heads", 3, 16)
    tensors = {"q": dice.normal(batch, queries, heads, 576, dtype=dtype), "cache_seqlens": dice.counts(batch, cached)}
    tensors["k_cache"], tensors["block_table"] = _latent_cache(dice, dtype, batch, cached)
    tensors["attn_sink"] = dice.normal(heads, size=3.0) if dice.flag("sinks") else None
    options = {"head_dim_v": 512, "causal": dice.flag("causal"), "backend": backend}
    bind = _op(ops.flash_mla_with_kvcache, {"batch_invariant": dice.flag("invariant")}, **options)
    return Call(bind, tensors, {0: HALF, 1: LOG_SUM_EXP})


@entry("LatentAttention", backend=GPU_BACKENDS)
def _latent_layer(dice, backend):
    dtype, tokens, slots, cached = dice.half_type(), dice.tokens(), dice.pick("sequences", FEW), _cached(dice)
    heads, angles = dice.pick("heads", 1, 4, 5), dice.normal(1, cached + tokens, 1, 32)
    tensors = {
        "q": dice.normal(tokens, heads * 192, dtype=dtype),
        "kv": dice.normal(tokens, 576, dtype=dtype),
        "cu_seqlens_q": dice.offsets(slots, tokens),
        "seq_lens_decoder": dice.counts(slots, cached),
        "rotary_embs": np.stack([np.cos(angles), np.sin(angles)]),
        "kv_b_weight": dice.normal(heads * 256, 512, dtype=dtype, size=512**-0.5),
        "kv_norm_weight": dice.positive(512) if dice.flag("norm") else None,
    }
    tensors["kv_cache"], tensors["block_tables"] = _latent_cache(dice, dtype, slots, cached + tokens)
    bind = _layer_of(
        dice,
        LatentAttention,
        heads,
        rope_style=dice.pick("rope_style", "interleaved", "neox"),
        kv_norm_eps=None if tensors["kv_norm_weight"] is None else 0.25,
        backend=backend,
    )
    return Call(bind, tensors, {0: HALF, 1: HALF}, written=("kv_cache",))
