"""How attention's work is divided: split keys, sinks, batch invariance and the FP8 cache's copy."""

import numpy as np
import pytest

from paddle_moe import ops
from tests.equipment.attention_cases import (
    BF16,
    CAUSAL,
    FP16,
    MIXED_LENGTHS,
    PagedBatch,
    assert_packed,
    packed_arguments,
    sequences,
)
from tests.equipment.attention_oracle import BACKENDS, array, assert_attention, normal, offsets, tensor


@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "is_fp8", "heads", "head_dim", "lengths", "window"),
    [
        (BF16, False, (8, 1), 128, [(9, 9000)], CAUSAL),
        (FP16, False, (5, 1), 128, [(30, 3000), (1, 4500), (0, 9), (200, 200)], CAUSAL),
        (BF16, True, (6, 2), 64, [(50, 2500), (2, 700), (9, 0)], (1100, 0)),
        (FP16, True, (4, 1), 256, [(40, 1500), (1, 900)], (-1, -1)),
        (BF16, False, (2, 2), 192, [(140, 1400)], CAUSAL),
        (BF16, False, (2, 1), 64, [(1100, 1100)], CAUSAL),
        (BF16, False, (8, 1), 128, [(70, 1300), (0, 5), (33, 40), (17, 0)], CAUSAL),
        (BF16, False, (64, 4), 64, [(4, keys) for keys in (2500, 3, 0, 900, 130, 1700, 40, 600, 2000)], CAUSAL),
    ],
)
@pytest.mark.parametrize("spare_columns", [0, 3000])
def test_few_tiles_split_their_keys(
    rng, device, backend, dtype, is_fp8, heads, head_dim, lengths, window, spare_columns
):
    """On Hopper a narrow table lets a cluster take each tile, and a wide one needs a plan."""
    batch, sinks = PagedBatch(rng, lengths, heads, head_dim, dtype, is_fp8, device), normal(rng, heads[0], BF16) + 7
    out, lse = batch.attend(
        None, spare_columns, window_size=window, sinks=tensor(sinks, "float32", device), backend=backend
    )
    assert_packed(out, batch.q, batch.k, batch.v, dtype, window, lse=lse, sinks=sinks)


@pytest.mark.gpu
@pytest.mark.parametrize(("backend", "count"), [("auto", 70), ("portable", 205)])
def test_only_the_last_round_of_tiles_is_split(rng, gpu, backend, count):
    batch = PagedBatch(rng, [(9, 1300)], (8, 2), 64, BF16, False, gpu)
    out = array(batch.attend([(0, 0, 9)] * count, causal=True, backend=backend)[0])
    for copy in np.unique(out.reshape(count, 9, 8, 64), axis=0):
        assert_attention(copy, batch.q[0], batch.k[0], batch.v[0], BF16, CAUSAL)


@BACKENDS
@pytest.mark.parametrize("lengths", [MIXED_LENGTHS, [(1, 70), (1, 0)], [(1, 9000), (1, 3)]])
@pytest.mark.parametrize(("head_dim", "is_fp8"), [(64, False), (256, False), (256, True)])
def test_sinks(rng, device, backend, lengths, head_dim, is_fp8):
    batch, sinks = PagedBatch(rng, lengths, (4, 1), head_dim, BF16, is_fp8, device), np.float32([-np.inf, 0, 4, 9])
    out, lse = batch.attend(causal=True, sinks=tensor(sinks, "float32", device), backend=backend)
    assert_packed(out, batch.q, batch.k, batch.v, BF16, CAUSAL, lse=lse, sinks=sinks)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "portable"])
@pytest.mark.parametrize(
    ("dtype", "is_fp8", "heads", "head_dim", "window"),
    [(BF16, False, (8, 1), 128, CAUSAL), (FP16, True, (5, 1), 64, (700, 0)), (BF16, False, (2, 1), 256, CAUSAL)],
)
def test_batch_invariant_bits_follow_neither_batch_nor_chunks(
    rng, gpu, backend, dtype, is_fp8, heads, head_dim, window
):
    batch = PagedBatch(rng, [(60, 5150), (600, 600), (1, 1537)], heads, head_dim, dtype, is_fp8, gpu)
    sinks = normal(rng, heads[0], BF16) + 5
    options = {
        "window_size": window,
        "sinks": tensor(sinks, "float32", gpu),
        "batch_invariant": True,
        "backend": backend,
    }
    out, lse = batch.attend(**options)
    assert_packed(out, batch.q, batch.k, batch.v, dtype, window, lse=lse, sinks=sinks)
    out, lse, starts = array(out), array(lse), offsets(map(len, batch.q))
    one_by_one = [(1, at, at + 1) for at in range(600)]  # So many tiles that most are not split.
    for chosen in [(2, 0, 1)], [(0, 29, 31)], [(1, 500, 517), (0, 0, 9)], one_by_one, [(0, 0, 60)] * 150:
        rows = np.concatenate([starts[i] + np.arange(first, end) for i, first, end in chosen])
        own_out, own_lse = batch.attend(chosen, spare_columns=len(chosen), **options)
        np.testing.assert_array_equal(array(own_out), out[rows])
        np.testing.assert_array_equal(array(own_lse), lse[:, rows])


@pytest.mark.gpu
@pytest.mark.parametrize("window", [CAUSAL, (600, 0)])
@pytest.mark.parametrize("longest", [512, 1030, 1600, 4200, 9000])
def test_batch_invariant_bits_of_a_few_sequences_are_those_of_many(rng, gpu, longest, window):
    """On Hopper, each tile of a small call has a cluster, whose blocks take several chunks, one or none."""
    batch = PagedBatch(rng, [(1, longest), (1, longest // 2 + 1), (1, 3)], (32, 4), 128, BF16, False, gpu)
    options = {"window_size": window, "batch_invariant": True}
    many = [array(each) for each in batch.attend([(at % 3, 0, 1) for at in range(33)], **options)]
    for count in 1, 2, 8, 16, 32:
        out, lse = batch.attend([(at % 3, 0, 1) for at in range(count)], **options)
        np.testing.assert_array_equal(array(out), many[0][:count])
        np.testing.assert_array_equal(array(lse), many[1][:, :count])


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("dtype", "head_dim", "window"), [(BF16, 128, CAUSAL), (FP16, 64, (300, 0)), (BF16, 256, (-1, -1))]
)
def test_long_prompts_on_an_fp8_cache_beside_short_ones(rng, gpu, dtype, head_dim, window):
    """Hopper widens the long ones' keys once, before the tiles start."""
    batch = PagedBatch(rng, [(20, 300), (200, 777), (1, 90), (193, 193), (200, 0)], (56, 2), head_dim, dtype, True, gpu)
    out, lse = batch.attend(window_size=window)
    assert_packed(out, batch.q, batch.k, batch.v, dtype, window, lse=lse)


@BACKENDS
@pytest.mark.parametrize("head_dim", [64, 128, 256])
def test_bf16_queries_beyond_the_range_of_fp16_on_an_fp8_cache(rng, device, backend, head_dim):
    """Hopper multiplies them in fp16. The softmax scale undoes their size, so the scores are ordinary ones."""
    batch = PagedBatch(rng, [(70, 400)], (8, 2), head_dim, BF16, True, device)
    batch.q[0][3] = 0
    batch.q[0][5, 1] *= 2**-20
    batch.q[0][7, :, 1:] *= 2**-12
    plain = batch.q[0]
    for factor in 2.0**-24, 2.0**40:
        batch.q = [plain * factor]
        out, lse = batch.attend(causal=True, softmax_scale=0.1 / factor, backend=backend)
        assert_packed(out, [plain], batch.k, batch.v, BF16, CAUSAL, 0.1, lse)


@pytest.mark.gpu
def test_more_fp8_keys_than_are_widened_at_once(rng, gpu):
    """The copy has room for 28 of these sequences and a part of the next. A third of the queries are too few for it."""
    batch = PagedBatch(rng, [(200, 2500)], (32, 2), 256, BF16, True, gpu)
    options = {"causal": True, "batch_invariant": True}
    thirds = batch.attend([(0, 0, 70), (0, 70, 140), (0, 140, 200)], **options)[0]
    copies = array(batch.attend([(0, 0, 200)] * 30, **options)[0])
    assert (copies.reshape(30, 200, 32, 256) == array(thirds)).all()


@pytest.mark.gpu
def test_a_short_tile_on_more_keys_than_l2_holds(rng, gpu):
    """Its idle warps work on, and must store nothing. One block stands for the whole cache."""
    q, k, v = (tensor(normal(rng, (count, 8, 128), BF16), BF16, gpu) for count in (130, 64, 64))

    def attend(counts):
        starts = [tensor(offsets(each), "int32", gpu) for each in (counts, [64 * 600] * len(counts))]
        options = {"block_table": tensor(np.zeros((len(counts), 600)), "int32", gpu), "batch_invariant": True}
        return array(ops.flash_attn_varlen_func(q, k.unsqueeze(0), v.unsqueeze(0), *starts, 130, 0, **options))

    np.testing.assert_array_equal(attend([129, 1]), attend([65, 65]))


def test_chunks_keep_their_bits_on_the_reference_too(rng):
    batch = PagedBatch(rng, [(40, 90)], (6, 2), 64, FP16, False, "cpu")
    options = {"window_size": (70, 0), "sinks": tensor(normal(rng, 6, BF16), "float32", "cpu"), "batch_invariant": True}
    whole, cut = (batch.attend(chosen, **options) for chosen in (None, [(0, 0, 1), (0, 1, 23), (0, 23, 40)]))
    for pair in zip(whole, cut, strict=True):
        np.testing.assert_array_equal(*map(array, pair))
    np.testing.assert_allclose(
        array(whole[0]), array(batch.attend(**options | {"batch_invariant": False})[0]), atol=1e-3
    )


def test_one_split_gives_the_same_bits_alone_and_in_a_batch(rng, device):
    lengths = [2900, 100, 1024, 1700]
    batch = PagedBatch(rng, [(1, keys) for keys in lengths], (16, 2), 128, BF16, False, device)

    def decode(rows):
        places = {"cache_seqlens": lengths[rows], "block_table": batch.pages.table[rows]}
        places = {name: tensor(values, "int32", device) for name, values in places.items()}
        return array(
            ops.flash_attn_with_kvcache(tensor(batch.q[rows], BF16, device), *batch.caches, num_splits=1, **places)
        )

    np.testing.assert_array_equal(np.concatenate([decode(slice(i, i + 1)) for i in range(4)]), decode(slice(None)))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_more_tiles_and_sequences_than_the_gpu_runs_at_once(rng, gpu, backend):
    lengths = [(int(count), int(count + rng.integers(140))) for count in rng.choice([0, 1, 2, 17, 40], 300)]
    parts = sequences(rng, lengths, (4, 4), 64, BF16)
    arguments = packed_arguments(*parts, BF16, gpu)
    first, *others = (ops.flash_attn_varlen_func(*arguments, causal=True, backend=backend) for _ in range(20))
    assert_packed(first, *parts, BF16, CAUSAL)
    assert all(np.array_equal(array(first), array(other)) for other in others)
