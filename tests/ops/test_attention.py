import numpy as np
import paddle
import pytest
from paddle.nn.functional.flash_attention import flash_attention as paddle_flash_attention

from paddle_moe import ops
from tests.equipment import attention_oracle as oracle
from tests.equipment.attention_cases import (
    BF16,
    CAUSAL,
    FP16,
    MIXED_LENGTHS,
    assert_packed,
    packed_arguments,
    sequences,
)
from tests.equipment.attention_oracle import (
    BACKENDS,
    CacheFormat,
    Pages,
    array,
    assert_attention,
    normal,
    tensor,
)


def test_the_oracle_agrees_with_paddle_where_their_masks_do(rng):
    q, k, v = (part[0] for part in sequences(rng, [(9, 9)], (4, 2), 64, BF16))
    inputs = (paddle.to_tensor(x[None], "float64") for x in (q, k, v))
    expected = paddle.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    np.testing.assert_allclose(oracle.attention(q, k, v, CAUSAL)[0], expected[0].numpy(), atol=1e-6)


def test_the_tolerance_rejects_planted_faults(rng):
    q, k, v = (part[0] for part in sequences(rng, [(20, 300)], (4, 2), 64, BF16))
    assert_attention(oracle.rounded(oracle.attention(q, k, v, CAUSAL)[0], BF16), q, k, v, BF16, CAUSAL)
    for wrong in (
        np.zeros_like(q),
        oracle.attention(q, k[1:], v[1:], CAUSAL)[0],
        oracle.attention(q, k, v, (-1, 1))[0],
        oracle.attention(q, k[:, ::-1], v[:, ::-1], CAUSAL)[0],
        oracle.attention(q, k, v, CAUSAL, scale=0.127)[0],
    ):
        with pytest.raises(AssertionError):
            assert_attention(wrong, q, k, v, BF16, CAUSAL)


@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "heads", "head_dim", "queries", "keys", "causal"),
    [
        (BF16, (8, 2), 128, 300, 300, True),
        (FP16, (5, 1), 128, 129, 257, True),
        (BF16, (2, 2), 64, 200, 130, True),
        (FP16, (32, 1), 64, 33, 128, False),
        (BF16, (4, 2), 128, 4, 2, True),
        (FP16, (80, 1), 64, 1, 70, False),
        (BF16, (8, 2), 256, 150, 200, True),
        (FP16, (3, 3), 192, 140, 140, True),
    ],
)
def test_flash_attention(rng, device, backend, dtype, heads, head_dim, queries, keys, causal):
    parts = sequences(rng, [(queries, keys)] * 2, heads, head_dim, dtype)
    out, softmax = ops.flash_attention(*(tensor(x, dtype, device) for x in parts), causal=causal, backend=backend)
    assert softmax is None and out.shape[:3] == [2, queries, heads[0]] and out.dtype == getattr(paddle, dtype)
    assert_packed(out.flatten(0, 1), *parts, dtype, oracle.TOP_LEFT if causal else (-1, -1))


@BACKENDS
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_scores_that_keep_rising(rng, device, backend, dtype):
    q, k, v = sequences(rng, [(70, 700), (1, 3000)], (4, 1), 128, dtype)
    k = [oracle.rounded(x * np.linspace(0.1, 12, len(x))[:, None, None], dtype) for x in k]
    out = ops.flash_attn_varlen_func(*packed_arguments(q, k, v, dtype, device), 0, 0.2, causal=True, backend=backend)
    exact = np.concatenate([oracle.attention(*x, CAUSAL, 0.2)[0] for x in zip(q, k, v, strict=True)])
    # Plain 16-bit attention is far off on such scores. Ours rounds only the weights and the result.
    np.testing.assert_allclose(array(out), exact, atol=2**-5 if dtype == BF16 else 2**-8)


@pytest.mark.parametrize("lengths", [(3, 9), (9, 3)])
def test_paddle_aligns_at_the_top_left(rng, lengths):
    q, k, v = (part[0] for part in sequences(rng, [lengths], (2, 2), 64, BF16))
    expected, _ = paddle_flash_attention(*(paddle.to_tensor(x[None]) for x in (q, k, v)), causal=True)
    np.testing.assert_allclose(oracle.attention(q, k, v, oracle.TOP_LEFT)[0], expected[0].numpy(), atol=1e-5)


@BACKENDS
def test_unpadded_aligns_at_the_top_left(rng, device, backend):
    parts = sequences(rng, [*MIXED_LENGTHS, (300, 140)], (8, 2), 128, BF16)
    out, _ = ops.flash_attn_unpadded(*packed_arguments(*parts, BF16, device), 0.1, causal=True, backend=backend)
    assert_packed(out, *parts, BF16, oracle.TOP_LEFT, 0.1)


def test_flash_attention_follows_paddle_to_version_3(rng, monkeypatch):
    class GpuFlags(dict):
        is_public = dict.__contains__

    flags = GpuFlags(FLAGS_flash_attn_version=3, FLAGS_cudnn_deterministic=False)
    monkeypatch.setattr("paddle_moe.ops.attention._global_flags", lambda: flags)
    parts = sequences(rng, [(3, 9)], (2, 2), 64, BF16)
    assert_packed(
        ops.flash_attention(*(tensor(x, BF16, "cpu") for x in parts), causal=True)[0][0], *parts, BF16, CAUSAL
    )


@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "heads", "head_dim", "window"),
    [
        (BF16, (8, 2), 128, CAUSAL),
        (FP16, (10, 2), 64, (-1, -1)),
        (BF16, (3, 3), 64, (37, 0)),
        (FP16, (8, 1), 128, (140, 9)),
        (BF16, (6, 1), 128, (0, -1)),
        (FP16, (7, 1), 256, CAUSAL),
        (BF16, (4, 2), 192, (70, 0)),
    ],
)
def test_varlen(rng, device, backend, dtype, heads, head_dim, window):
    parts = sequences(rng, MIXED_LENGTHS, heads, head_dim, dtype)
    arguments = packed_arguments(*parts, dtype, device)
    out, lse, _ = ops.flash_attn_varlen_func(
        *arguments, softmax_scale=0.1, window_size=window, return_attn_probs=True, backend=backend
    )
    assert_packed(out, *parts, dtype, window, 0.1, lse)


@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "is_fp8", "head_dim", "block_size", "layout", "window"),
    [
        (BF16, False, 128, 64, "NHD", CAUSAL),
        (FP16, False, 64, 16, "HND", (100, 0)),
        (BF16, False, 128, 48, "HND", (-1, -1)),
        (FP16, False, 128, 256, "NHD", CAUSAL),
        (BF16, True, 128, 64, "NHD", CAUSAL),
        (FP16, True, 128, 96, "HND", (100, 0)),
        (BF16, True, 64, 16, "HND", CAUSAL),
        (FP16, True, 64, 128, "NHD", (-1, -1)),
        (BF16, True, 256, 32, "NHD", CAUSAL),
        (FP16, False, 256, 128, "HND", (100, 0)),
    ],
)
def test_varlen_on_a_paged_cache(rng, device, backend, dtype, is_fp8, head_dim, block_size, layout, window):
    lengths = MIXED_LENGTHS + [(count, block_size + extra) for count in (1, 9) for extra in (-1, 0, 1)]
    q, *kv = sequences(rng, lengths, (4, 2), head_dim, dtype)
    pages, form = Pages(rng, [keys for _, keys in lengths], block_size, layout), CacheFormat(dtype, is_fp8, 2)
    arguments = packed_arguments(q, *kv, dtype, device)
    arguments[1:3] = [tensor(pages.cache([form.encode(i, x) for x in kv[i]]), form.dtype, device) for i in (0, 1)]
    out, lse, _ = ops.flash_attn_varlen_func(
        *arguments,
        window_size=window,
        return_attn_probs=True,
        block_table=tensor(pages.table, "int32", device),
        layout=layout,
        backend=backend,
        **form.keywords(device),
    )
    assert_packed(out, q, *([form.stored(i, x) for x in kv[i]] for i in (0, 1)), dtype, window, lse=lse)


@pytest.mark.parametrize(
    ("dtype", "is_fp8", "heads", "queries", "lengths", "window"),
    [
        (BF16, False, (8, 2), 1, [5000], (-1, -1)),
        (BF16, True, (5, 1), 1, [9000, 1, 0, 70, 64, 3], (-1, -1)),
        (FP16, False, (16, 1), 4, [700, 4, 2], CAUSAL),
        (FP16, True, (12, 4), 7, [300, 1000], (200, 0)),
        (BF16, False, (16, 1), 1, [2000, 0, 65], (-1, -1)),
        (BF16, False, (12, 12), 1, [500, 30] * 3, (-1, -1)),
        (FP16, False, (4, 1), 2, [12_000], CAUSAL),
        (BF16, True, (4, 4), 1, [1100] + [0, 3, 70, 200] * 20, (-1, -1)),
        (BF16, False, (32, 32), 1, [150] * 8 + [1500, 10], (-1, -1)),
    ],
)
def test_decode(rng, device, dtype, is_fp8, heads, queries, lengths, window):
    q, *kv = sequences(rng, [(queries, keys) for keys in lengths], heads, 128, dtype)
    pages, form = Pages(rng, lengths, 64), CacheFormat(dtype, is_fp8, heads[1])
    out, lse = ops.flash_attn_with_kvcache(
        tensor(q, dtype, device),
        *(tensor(pages.cache([form.encode(i, x) for x in kv[i]]), form.dtype, device) for i in (0, 1)),
        cache_seqlens=tensor(lengths, "int32", device),
        block_table=tensor(pages.table, "int32", device),
        window_size=window,
        return_softmax_lse=True,
        **form.keywords(device),
    )
    for i, (own_out, own_lse) in enumerate(zip(array(out), array(lse), strict=True)):
        assert_attention(own_out, q[i], form.stored(0, kv[0][i]), form.stored(1, kv[1][i]), dtype, window, lse=own_lse)


@BACKENDS
@pytest.mark.parametrize(
    ("queries", "causal", "neox", "table_type", "rows"),
    [(1, False, False, "float32", None), (3, False, True, BF16, [2, 0]), (40, True, False, BF16, [1, 2])],
)
def test_kvcache_appends_and_rotates(rng, device, backend, queries, causal, neox, table_type, rows):
    cached = [37, 150]
    q, k, v = sequences(rng, [(queries, count + queries) for count in cached], (4, 2), 64, BF16)
    table = oracle.rotary_table(200, 32)
    table = table if table_type == "float32" else oracle.rounded(table, BF16)
    before = np.full((2, 3 if rows else 2, 199, 2, 64), np.nan, np.float32)
    after = before.copy()
    for i, (row, count) in enumerate(zip(rows or [0, 1], cached, strict=True)):
        before[:, row, :count] = after[:, row, :count] = k[i][:count], v[i][:count]
        new_keys = oracle.rotate(k[i][count:], table, count + np.arange(queries), neox, BF16)
        after[:, row, count : count + queries] = new_keys, v[i][count:]
    caches = [tensor(x, BF16, device) for x in before]
    out, lse = ops.flash_attn_with_kvcache(
        tensor(q, BF16, device),
        *caches,
        *(tensor([x[-queries:] for x in part], BF16, device) for part in (k, v)),
        *(tensor(x, table_type, device) for x in table),
        cache_seqlens=tensor(cached, "int32", device),
        cache_batch_idx=rows and tensor(rows, "int32", device),
        causal=causal,
        rotary_interleaved=not neox,
        return_softmax_lse=True,
        backend=backend,
    )
    np.testing.assert_array_equal([array(x) for x in caches], after)
    for i, (row, count) in enumerate(zip(rows or [0, 1], cached, strict=True)):
        turned = oracle.rotate(q[i], table, count + np.arange(queries) * causal, neox, BF16)
        keys, values = after[:, row, : count + queries]
        assert_attention(array(out)[i], turned, keys, values, BF16, CAUSAL if causal else (-1, -1), lse=array(lse)[i])


@BACKENDS
@pytest.mark.parametrize("queries", [1, 50])
def test_strided_inputs_and_a_whole_number_of_cached_tokens(rng, device, backend, queries):
    qkv = normal(rng, (2, 90, 8, 64), FP16)
    whole = tensor(qkv, FP16, device)
    q, k, v = whole[:, :queries, :4], whole[:, :, 4:6], whole[:, :, 6:].transpose([0, 2, 1, 3])
    out = ops.flash_attn_with_kvcache(q, k.transpose([0, 2, 1, 3]), v, cache_seqlens=77, layout="HND", backend=backend)
    for own_out, own in zip(array(out), qkv, strict=True):
        assert_attention(own_out, own[:queries, :4], own[:77, 4:6], own[:77, 6:], FP16)


@BACKENDS
def test_nan_stays_in_its_sequence(rng, device, backend):
    q, k, v = sequences(rng, [(50, 50), (30, 30), (1, 70), (1, 9), (20, 20)], (4, 2), 64, BF16)
    clean = array(ops.flash_attn_varlen_func(*packed_arguments(q, k, v, BF16, device), backend=backend))
    for part in (q, k, v):
        part[1][:] = part[3][:] = np.nan
    dirty = array(ops.flash_attn_varlen_func(*packed_arguments(q, k, v, BF16, device), backend=backend))
    clean[50:80] = clean[81] = np.nan
    np.testing.assert_array_equal(dirty, clean)


@BACKENDS
@pytest.mark.parametrize("queries", [1, 40])
def test_wild_blocks_read_as_zeros_and_wild_lengths_are_clamped(rng, device, backend, queries):
    q, cache = normal(rng, (3, queries, 4, 64), BF16), normal(rng, (2, 2, 32, 2, 64), BF16)
    out = ops.flash_attn_with_kvcache(
        *(tensor(x, BF16, device) for x in (q, *cache)),
        cache_seqlens=tensor([2**31 - 1, -5, 64], "int32", device),
        block_table=tensor([[1, 0], [0, 1], [2**31 - 1, 1]], "int32", device),
        backend=backend,
    )
    assert_attention(array(out)[0], q[0], *cache[:, ::-1].reshape(2, 64, 2, 64), BF16)
    assert not array(out)[1].any()
    cache[:, 0] = 0
    assert_attention(array(out)[2], q[2], *cache.reshape(2, 64, 2, 64), BF16)


def test_a_sequence_longer_than_max_seqlen_q_gives_nan_not_stale_memory(rng, device):
    q, k, v = sequences(rng, [(1, 30), (5, 30)], (4, 2), 64, BF16)
    out = array(ops.flash_attn_varlen_func(*packed_arguments(q, k, v, BF16, device)[:5], 1, 30))
    assert_attention(out[:1], q[0], k[0], v[0], BF16)
    assert np.isnan(out[1:]).all()


@pytest.mark.parametrize(("batch", "queries", "keys"), [(0, 3, 3), (2, 0, 3), (2, 1, 0), (2, 70, 0)])
def test_nothing_to_attend(device, batch, queries, keys):
    q, k = (tensor(np.ones((batch, count, 2, 64)), BF16, device) for count in (queries, keys))
    out, lse = ops.flash_attn_with_kvcache(q, k, k, return_softmax_lse=True)
    assert out.shape == q.shape and out.dtype == q.dtype and lse.shape == [batch, 2, queries]
    assert not array(out).any() and (array(lse) == -np.inf).all()


def ones(*shape, dtype=BF16):
    return paddle.ones(shape, "float32").astype(dtype)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"softcap": 30.0}, ValueError, "softcap is not supported"),
        ({"alibi_slopes": [0.5]}, ValueError, "alibi_slopes is not supported"),
        ({"cache_leftpad": [0]}, ValueError, "cache_leftpad is not supported"),
        ({"num_splits": 4}, ValueError, "num_splits must be 0 or 1"),
        ({"sinks": ones(2, dtype="float32")}, ValueError, "sinks must have shape"),
        ({"q": ones(2, 1, 4, 64, dtype="float32")}, TypeError, "q must be bfloat16 or float16"),
        ({"q": ones(2, 1, 3, 64)}, ValueError, "query heads must be a multiple of 2, not 3"),
        ({"q": ones(2, 1, 4, 128)}, ValueError, "k_cache must have shape"),
        (dict.fromkeys(["q", "k_cache", "v_cache"], ones(2, 1, 2, 96)), ValueError, "head_dim must be 64 or 128"),
        ({"v_cache": ones(2, 16, 2, 64)}, ValueError, "v_cache must have shape"),
        ({"block_table": ones(2, 3, dtype="int32")}, ValueError, "block size must be a multiple of 16, not 24"),
        ({"cache_seqlens": ones(2, dtype="int64")}, TypeError, "cache_seqlens must be int32"),
        ({"k": ones(2, 1, 2, 64)}, TypeError, "v must be a paddle.Tensor"),
        ({"k": ones(2, 1, 2, 64), "v": ones(2, 1, 2, 64)}, ValueError, "cache_seqlens must be given"),
        ({"rotary_cos": ones(9, 32), "rotary_sin": ones(9, 32)}, ValueError, "need new k and v"),
        ({"k_scale": ones(2, dtype="float32")}, ValueError, "k_scale must be given when"),
        (dict.fromkeys(["k_cache", "v_cache"], ones(2, 24, 2, 64, dtype=oracle.FP8)), ValueError, "k_scale must be"),
        ({"softmax_scale": 0.0}, ValueError, "softmax_scale must be a positive number"),
        ({"window_size": (-2, 0)}, ValueError, "window_size must be at least -1"),
        ({"layout": "DHN"}, ValueError, "layout must be 'NHD' or 'HND'"),
        ({"backend": "fast"}, ValueError, "backend must be"),
        ({"backend": "cpu"}, ValueError, "backend must be"),
        ({"backend": "sm90"}, ValueError, "needs a Hopper GPU"),
    ],
)
def test_kvcache_refusals(change, error, message):
    arguments = {"q": ones(2, 1, 4, 64), "k_cache": ones(2, 24, 2, 64), "v_cache": ones(2, 24, 2, 64), **change}
    arguments = {name: x.cpu() if isinstance(x, paddle.Tensor) else x for name, x in arguments.items()}
    with pytest.raises(error, match=message):
        ops.flash_attn_with_kvcache(**arguments)


def test_other_refusals():
    dense, packed, starts = ones(1, 2, 2, 64), ones(2, 2, 64), paddle.to_tensor([0, 2], "int32")
    for message, call in {
        "dropout is not": lambda: ops.flash_attention(dense, dense, dense, dropout=0.1),
        "return_softmax is not": lambda: ops.flash_attention(dense, dense, dense, return_softmax=True),
        "dropout_p is not": lambda: ops.flash_attn_varlen_func(packed, packed, packed, starts, starts, 2, 2, 0.1),
        "cu_seqlens_k must have": lambda: ops.flash_attn_unpadded(packed, packed, packed, starts, starts[:1], 2, 2, 1),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.gpu
def test_a_cache_on_the_wrong_device_is_named(gpu):
    q = ones(1, 1, 2, 64)
    with pytest.raises(ValueError, match="v_cache is on"):
        ops.flash_attn_with_kvcache(q.to(gpu), q.to(gpu), q)


def test_the_reference_runs_under_to_static(rng):
    parts = sequences(rng, [(3, 20), (0, 4), (6, 6)], (4, 2), 64, BF16)
    arguments = packed_arguments(*parts, BF16, "cpu")[:5]
    specs = [paddle.static.InputSpec([None, *x.shape[1:]], x.dtype) for x in arguments]

    def attend(q, k, v, cu_seqlens_q, cu_seqlens_k):
        return ops.flash_attn_varlen_func(q, k, v, cu_seqlens_q, cu_seqlens_k, 6, 20, causal=True)

    static = paddle.jit.to_static(attend, specs, full_graph=True)
    assert_packed(static(*arguments), *parts, BF16, CAUSAL)
