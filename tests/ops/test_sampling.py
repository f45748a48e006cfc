import numpy as np
import paddle
import pytest

from paddle_moe import dispatch, extension, ops, timing
from paddle_moe.reference.philox import philox4x32
from tests.equipment.sampling_oracle import assert_follows, clear_top_p, kept_distribution, softmax

DRAWS = 100_000
NAN, INF = float("nan"), float("inf")
# Odd lengths put rows off the vector boundary. From 262144 on, tiles have several sheets.
GPU_VOCABS = [1, 33, 1025, 32000, 50257, 103424, 151936, 262144, 700_003]


def on(device, values, dtype="float32"):
    return paddle.to_tensor(np.asarray(values, "int64" if dtype == "int64" else "float32")).astype(dtype).to(device)


def repeated(device, row, count, dtype="float32"):
    rows = paddle.empty([count, len(row)], dtype, device=device)
    rows[:] = on(device, row, dtype)
    return rows


def random_logits(*shape, spread=3.0, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(spread)


def tied_row(vocab):
    """Probabilities in shuffled places, with many ties."""
    return softmax(np.round(random_logits(vocab, spread=2.0) * 4) / 4)


def draw(device, row, top_p, top_k=None, order="joint", count=2000):
    return ops.top_k_top_p_sampling(repeated(device, row, count), top_p, top_k, seed=1, order=order)[1].numpy()


def drawn_set(*args, **kwargs):
    return set(draw(*args, **kwargs).ravel().tolist())


# Distributions


LIMITS = [(1.0, 0), (0.9, 0), (0.55, 0), (0.3, 0), (1.0, 7), (0.7, 12), (0.4, 20)]


@pytest.mark.parametrize("order", ["joint", "top_k_first"])
def test_rows_of_one_call_follow_their_own_limits(device, order):
    row = tied_row(33)
    limits = LIMITS if order == "joint" else LIMITS[-2:]
    top_p, top_k = np.tile(np.array(limits).T, DRAWS)
    probs = repeated(device, row, len(top_p))
    _, ids = ops.top_k_top_p_sampling(probs, on(device, top_p), on(device, top_k, "int64"), seed=3, order=order)
    assert ids.dtype == paddle.int64 and ids.shape == [len(top_p), 1]
    for i, (p, k) in enumerate(limits):
        assert_follows(ids.numpy()[i :: len(limits)], kept_distribution(row, p, k, order))


def test_successive_calls_follow_the_distribution_and_are_independent(device):
    row = np.float32([0.1, 0.3, 0.02, 0.25, 0.2, 0.13])
    paddle.set_device(device)
    paddle.seed(5)
    probs = repeated(device, row, DRAWS // 50)
    ids = np.stack([ops.rejection_top_p_sampling(probs, 0.8).numpy() for _ in range(50)])
    expected = kept_distribution(row, 0.8)
    assert_follows(ids, expected)
    pairs = np.outer(expected, expected).ravel()
    assert_follows(ids[::2] * len(row) + ids[1::2], pairs)
    assert_follows(ids[:, ::2] * len(row) + ids[:, 1::2], pairs)


@pytest.mark.parametrize("vocab", [1025, 103424, 151936])
@pytest.mark.parametrize(("near", "top_k"), [(0.9, 0), (0.55, 0), (0.4, 0), (0.95, 50)])
def test_long_rows_follow_the_distribution(device, vocab, near, top_k):
    # Each draw costs the CPU a sort of the row.
    batch, calls = (500_000 // vocab, 1) if device == "cpu" else (500, DRAWS // 500)
    row = softmax(random_logits(vocab)) if top_k else tied_row(vocab)
    top_p = clear_top_p(row, near)
    probs = repeated(device, row, batch)
    ids = np.stack([ops.rejection_top_p_sampling(probs, top_p, top_k, seed).numpy() for seed in range(calls)])
    assert_follows(ids, kept_distribution(row, top_p, top_k))


@pytest.mark.parametrize(
    ("fault", "complaint"),
    [("uniform", "frequencies"), ("one token short", "never drew"), ("tilt", "frequencies"), ("one more", "outside")],
)
def test_the_check_rejects_a_faulty_sampler(device, fault, complaint):
    row = np.float32([0.05, 0.25, 0.01, 0.12, 0.2, 0.04, 0.09, 0.16, 0.06, 0.02])
    right = kept_distribution(row, 0.9)
    ranked, size = np.argsort(-row), np.count_nonzero(right)
    wrong = right.copy()
    if fault == "uniform":
        wrong[ranked[:size]] = 1
    elif fault == "one token short":
        wrong[ranked[size - 1]] = 0
    elif fault == "tilt":
        wrong[ranked[:2]] += np.array([1, -1]) * 0.05 * right[ranked[1]]
    else:
        wrong[ranked[size]] = 1e-4
    ids = draw(device, wrong, 1.0, count=DRAWS)
    assert_follows(ids, kept_distribution(wrong))
    with pytest.raises(AssertionError, match=complaint):
        assert_follows(ids, right)


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_logits_follow_the_softmax(device, dtype):
    row = np.round(random_logits(24, spread=1.0) * 8) / 8  # Exact in every dtype.
    row[[2, 9]] = -INF
    settings = [(1.3, 0, 1.0, 0.0), (0.7, 10, 0.8, 0.0), (1.0, 0, 0.9, 0.1)]
    temperature, top_k, top_p, min_p = np.tile(np.array(settings).T, DRAWS)
    limits = on(device, temperature), on(device, top_k, "int64"), on(device, top_p), on(device, min_p)
    ids = ops.sample_from_logits(repeated(device, row, len(top_p), dtype), *limits, seed=2).numpy()
    for i, (t, k, p, least) in enumerate(settings):
        assert_follows(ids[i :: len(settings)], kept_distribution(softmax(row / t), p, k, "top_k_first", least))


# What is kept


@pytest.mark.parametrize(
    ("row", "top_p", "top_k", "order", "kept"),
    [
        ([0.4, 0.2, 0.2, 0.2], 0.5, None, "joint", {0, 1, 2, 3}),
        ([0.125, 0.5, 0.125, 0.25], 0.75, None, "joint", {1, 3}),
        ([0.125, 0.5, 0.125, 0.25], 0.7500001, None, "joint", {0, 1, 2, 3}),
        ([0.125] * 4 + [0.25, 0.1875, 0.0625], 0.25, None, "joint", {4}),
        ([0.125] * 4 + [0.25, 0.1875, 0.0625], 0.2500001, None, "joint", {4, 5}),
        ([0.4, 0.3, 0.2, 0.1], 0.5, 2, "joint", {0, 1}),
        ([0.4, 0.3, 0.2, 0.1], 0.5, 2, "top_k_first", {0}),
        ([0.2, 0.4, 0.2, 0.1, 0.1], 1.0, 2, "joint", {0, 1, 2}),
        ([0.4, 0.2, 0.4], 1.0, 1, "joint", {0}),
        ([0.0, 0.5, 0.0, 0.5, 0.0], 1.0, 4, "joint", {1, 3}),
        ([0.1, 0.6, 0.3], 1e-9, None, "joint", {1}),
        ([1.0], 0.5, 3, "joint", {0}),
    ],
)
def test_kept_set(device, row, top_p, top_k, order, kept):
    assert drawn_set(device, row, top_p, top_k, order) == kept


@pytest.mark.parametrize("top_k", [0, -1, -(2**63), 4, 5, 2**32 + 1])
def test_top_k_outside_the_vocabulary_is_no_limit(device, top_k):
    assert drawn_set(device, [0.4, 0.3, 0.2, 0.1], 1.0, on(device, [top_k] * 200, "int64"), count=200) == {0, 1, 2, 3}


@pytest.mark.parametrize("top_p", [1.0, 1.5, INF])
def test_top_p_of_one_or_more_is_no_limit(device, top_p):
    row = np.float32([0.7, 0.01, 0.2, 0.09])
    assert_follows(draw(device, row, top_p), kept_distribution(row))


@pytest.mark.parametrize("top_p", [0.0, -1.0, NAN])
def test_top_p_of_zero_or_less_takes_the_first_largest(device, top_p):
    row = np.full(20000, 1e-5)
    row[[9001, 9002, 9088, 19000]] = 0.2
    assert drawn_set(device, row, top_p, 50, count=8) == {9001}


@pytest.mark.parametrize("scale", [2.0**-140, 2.0**-3, 2.0**120])
@pytest.mark.parametrize("top_p", [0.45, 0.8, 1.0])
def test_top_p_is_a_share_of_the_true_sum(device, scale, top_p):
    row = np.float32([0.25, 0.375, 0, 0.3125, 0.0625, 0])
    assert_follows(draw(device, row * np.float32(scale), top_p), kept_distribution(row, top_p))


def test_nan_and_negatives_count_as_zero(device):
    row = np.float32([NAN, 0.5, -3, 0.3, -INF, -NAN, 0.2, -0.0])
    for top_p, top_k in [(1.0, 0), (0.7, 0), (0.4, 0), (1.0, 2), (1.0, 6)]:
        assert_follows(draw(device, row, top_p, top_k), kept_distribution(row, top_p, top_k))


@pytest.mark.parametrize("vocab", [1000, 40000])
@pytest.mark.parametrize(("rubbish", "placeholder"), [(0, 0), (NAN, 0), (-1, 0), (INF, 7), (3e38, 7)])
def test_a_rubbish_row_gets_its_placeholder_and_spares_the_others(device, vocab, rubbish, placeholder):
    probs = softmax(random_logits(3, vocab))
    clean = ops.rejection_top_p_sampling(on(device, probs), 0.9, 100, seed=0).numpy().ravel()
    probs[1] = 0
    probs[1, 7:] = rubbish
    ids = ops.rejection_top_p_sampling(on(device, probs), 0.9, 100, seed=0).numpy().ravel()
    assert ids.tolist() == [clean[0], placeholder, clean[2]]


@pytest.mark.parametrize(
    ("row", "temperature", "kept"),
    [
        ([0.5, 1.0, 1.0000001, 1.0000001], 0.0, {2}),
        ([0.5, 2.0, 1.0], -1.0, {1}),
        ([0.5, 2.0, 1.0], NAN, {1}),
        ([0.5, 2.0, 1.0, 2.0], 1e-42, {1, 3}),
        ([-5.0, -INF, 30.0], INF, {0, 2}),
        ([NAN, -900.0, -900.0, -INF, -2000.0], 1.0, {1, 2}),
        ([1.0, INF, 3.0, INF], 1.0, {1, 3}),
        ([-INF, -INF, NAN], 1.0, {0}),
    ],
)
def test_extreme_logits_and_temperatures(device, row, temperature, kept):
    ids = ops.sample_from_logits(repeated(device, row, 100), temperature, seed=0)
    assert set(ids.numpy().ravel().tolist()) == kept


def test_arbitrary_bits_give_an_id_with_weight(device):
    rng = np.random.default_rng(0)
    rows = rng.integers(0, 2**32, (24, 20001), np.uint32)
    rows[8:] >>= rng.integers(2, 31, (16, 1), np.uint32)
    rows = rows.view(np.float32)
    top_p, top_k = on(device, rng.uniform(-0.1, 1.1, 24)), on(device, rng.integers(-9000, 21000, 24), "int64")
    ids = ops.top_k_top_p_sampling(on(device, rows), top_p, top_k, seed=0)[1].numpy()
    assert (np.take_along_axis(rows, ids, 1) > 0).all()
    ids = ops.sample_from_logits(on(device, rows), 1.0, top_k, top_p, seed=0).numpy()
    assert not np.isnan(np.take_along_axis(rows, ids, 1)).any()


def test_an_empty_batch_gives_empty_results(device):
    probs = on(device, np.zeros((0, 8)))
    for ids in ops.rejection_top_p_sampling(probs, 0.5, 3), ops.sample_from_logits(probs, min_p=0.1):
        assert ids.shape == [0, 1] and ids.dtype == paddle.int64
    assert ops.top_k_renorm_probs(probs, 3).shape == ops.min_p_sampling(probs, 0.1).shape == [0, 8]
    assert drawn_set(device, [0, 1], 0.5) == {1}


@pytest.mark.gpu
def test_rows_past_2_to_the_32_entries(gpu):
    batch, vocab = 2**15 + 2, 2**17
    logits = paddle.full([batch, vocab], 0, "bfloat16", device=gpu)
    logits[-1:, 777:778] = paddle.full([1, 1], 100, "bfloat16", device=gpu)
    ids = ops.sample_from_logits(logits, top_p=0.9, seed=0).numpy().ravel()
    assert ids[-1] == 777
    assert_follows(ids[:-1], np.full(vocab, 1 / vocab))


def test_strided_and_column_inputs(device):
    wide, limits = softmax(random_logits(16, 300)), np.linspace(0.1, 1, 32).reshape(16, 2)
    expected = ops.rejection_top_p_sampling(on(device, wide[:, 3:203]), on(device, limits[:, 1]), seed=0)
    ids = ops.rejection_top_p_sampling(on(device, wide)[:, 3:203], on(device, limits)[:, 1:], seed=0)
    np.testing.assert_array_equal(ids.numpy(), expected.numpy())


# Filters


def varied_rows(vocab):
    """Logits that are peaked, nearly flat, flat, full of ties, sorted, one-hot and spread over the whole range."""
    logits = random_logits(8, vocab, spread=1.0, seed=vocab) * np.float32([[3], [0.01], [0], [2], [3], [0], [12], [1]])
    logits[3] = np.round(logits[3] * 8) / 8
    logits[4] = -np.sort(-logits[4])
    logits[5, :-1] = -INF
    return logits


@pytest.mark.parametrize("vocab", GPU_VOCABS)
def test_filters(device, vocab):
    if device == "cpu" and vocab > 32000:
        pytest.skip("only the kernels treat long rows differently")
    probs = softmax(varied_rows(vocab))
    for top_k in [50] * 8, [1, vocab // 2, 2, vocab // 3, 1000, 3, vocab - 1, 2]:
        out = ops.top_k_renorm_probs(on(device, probs), on(device, top_k, "int64")).numpy()
        expected = np.stack([kept_distribution(row, top_k=k) for row, k in zip(probs, top_k, strict=True)])
        np.testing.assert_array_equal(out > 0, expected > 0)
        # A thread adds its share of the row one by one, in float32.
        np.testing.assert_allclose(out, expected, rtol=1e-5, atol=1e-44)
    min_p = np.float32([0.05, 0.97, 1, 0.25, 1e-4, 0.5, 1e-30, 0])
    out = ops.min_p_sampling(on(device, probs), on(device, min_p)).numpy()
    np.testing.assert_array_equal(out, probs * (probs >= min_p[:, None] * probs.max(axis=1, keepdims=True)))


@pytest.mark.parametrize("vocab", [4000, 151936])
def test_top_k_of_one_takes_what_temperature_zero_takes(device, vocab):
    row = random_logits(vocab, spread=1.0)
    row[[700, 3100, vocab - 1]] = 18
    logits, probs = repeated(device, row, 16, "bfloat16"), repeated(device, softmax(row), 16)
    row[5] = np.nextafter(row[700], np.float32(0))  # At a high temperature its weight rounds to the best one's.
    for ids in (
        ops.sample_from_logits(logits, 0.0),
        ops.sample_from_logits(logits, 1.0, top_k=1),
        ops.sample_from_logits(repeated(device, row, 16), 1000.0, top_k=1),
        ops.rejection_top_p_sampling(probs, 0.9, 1),
        ops.top_k_top_p_sampling(probs, 1.0, 1)[1],
    ):
        assert set(ids.numpy().ravel()) == {700}
    np.testing.assert_allclose(ops.top_k_renorm_probs(probs, 1).numpy(), [np.arange(vocab) == 700] * 16, rtol=1e-6)


def test_topp_seed_gives_each_request_its_draws(device):
    probs, seeds = repeated(device, [1e-3] * 1000, 32), on(device, np.arange(32)[:, None] + 7, "int64")
    expected = ops.top_k_top_p_sampling(probs, 0.95, seeds=seeds)[1].numpy()
    np.testing.assert_array_equal(ops.top_k_top_p_sampling(probs, 0.95, topp_seed=seeds)[1].numpy(), expected)


def test_top_k_renorm_edges(device):
    row = [0.25, NAN, 0.125, -1, 0.125, 0.0625]
    probs = on(device, [row] * 5 + [[0] * 6])
    out = ops.top_k_renorm_probs(probs, on(device, [0, -1, 6, 7, 2, 2], "int64")).numpy()
    np.testing.assert_array_equal(out, [row] * 4 + [[0.5, 0, 0.25, 0, 0.25, 0], [0] * 6])


def test_min_p_edges(device):
    probs = repeated(device, [0.5, NAN, 0.25, -1, 0.125], 5)
    out = ops.min_p_sampling(probs, on(device, [0.5, 0, -1, NAN, 7])).numpy()
    np.testing.assert_array_equal(out, [[0.5, 0, 0.25, 0, 0]] + [[0.5, 0, 0.25, 0, 0.125]] * 3 + [[0.5, 0, 0, 0, 0]])


# Random numbers


@pytest.mark.parametrize(
    ("counter", "key", "expected"),
    [  # Known answers published with Random123.
        ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
        ([0xFFFFFFFF] * 4, -1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    ],
)
def test_philox(counter, key, expected):
    words = philox4x32([on("cpu", [word], "int64") for word in counter], on("cpu", [key], "int64"))
    assert [word.item() for word in words] == expected


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", GPU_VOCABS)
@pytest.mark.parametrize("dtype", ["probs", "bfloat16", "float32"])
def test_the_kernel_draws_what_the_reference_draws(gpu, vocab, dtype):
    logits = np.tile(varied_rows(vocab)[[0, 3, 4, 5, 6]], (1 if vocab > 300_000 else 4, 1))
    rng, batch = np.random.default_rng(vocab), len(logits)
    top_p, top_k = rng.choice([0.1, 0.41, 0.51, 0.8, 1], batch), rng.choice([0, 0, 0, 1, 50, 3000], batch)
    seeds, offsets = rng.integers(-(2**63), 2**63, (2, batch))

    def sample(device):
        p, k = on(device, top_p), on(device, top_k, "int64")
        random = {"seeds": on(device, seeds, "int64"), "offsets": on(device, offsets, "int64")}
        if dtype == "probs":
            return ops.top_k_top_p_sampling(on(device, softmax(logits)), p, k, **random)[1].numpy()
        return ops.sample_from_logits(on(device, logits, dtype), 0.9, k, p, 1e-5, **random).numpy()

    ids = sample(gpu)
    # A target within rounding of the border between two tokens may fall on either side.
    assert np.count_nonzero(ids != sample("cpu")) <= 1
    np.testing.assert_array_equal(ids, sample(gpu))


@pytest.mark.gpu
@pytest.mark.parametrize("scale", [1e-9, 1, 1e4])
def test_a_large_batch_draws_what_small_batches_draw(gpu, scale):
    # Only large batches take a census, which covers a fixed range of probabilities.
    batch, vocab, step = 1024, 40000, 32
    logits = np.tile(varied_rows(vocab), (batch // 8, 1))
    probs, seeds = on(gpu, softmax(logits) * np.float32(scale)), on(gpu, range(batch), "int64")
    top_p = on(gpu, np.random.default_rng(0).uniform(0.5, 1, batch))
    whole = ops.rejection_top_p_sampling(probs, top_p, seeds=seeds).numpy()
    parts = [slice(start, start + step) for start in range(0, batch, step)]
    ids = np.concatenate([ops.rejection_top_p_sampling(probs[i], top_p[i], seeds=seeds[i]).numpy() for i in parts])
    # In a flat row, one target in a few hundred lies within rounding of a border, and moves to the next token.
    assert np.count_nonzero(ids != whole) <= 8 and np.count_nonzero(abs(ids - whole) > 1024) == 0


def test_seed_and_paddle_seed_repeat_their_draws(device):
    paddle.set_device(device)
    probs = repeated(device, np.ones(1000), 16)

    def two_calls(global_seed, seed=-1):
        paddle.seed(global_seed)
        return [ops.rejection_top_p_sampling(probs, 0.9, seed=seed).numpy().tolist() for _ in range(2)]

    first, second = two_calls(1)
    assert first != second and two_calls(1) == [first, second] and two_calls(2)[0] != first
    first, second = two_calls(1, seed=2**62 + 1)
    assert first == second == two_calls(2, seed=2**62 + 1)[0] != two_calls(1, seed=2**62)[0]


def test_a_request_with_its_own_seed_draws_alike_in_any_row(device):
    def sample(seeds, offsets):
        random = {"seeds": on(device, seeds, "int64"), "offsets": on(device, offsets, "int64")}
        return ops.rejection_top_p_sampling(repeated(device, np.ones(4096), len(seeds)), 0.9, **random).numpy().ravel()

    ids = sample([7, 8, 7, 7 + 2**32, 7, 7], [0, 0, 1, 0, 2**32, 0])
    assert len(set(ids[:5])) == 5 and ids[5] == ids[0]
    assert sample([7], [1]) == ids[2]


@pytest.mark.gpu
@pytest.mark.parametrize("vocab", [1000, 103424])
def test_each_replay_of_a_graph_draws_anew(gpu, vocab):
    paddle.set_device(gpu)
    probs = repeated(gpu, np.ones(vocab), 3)

    def replays(seed):
        paddle.seed(seed)
        with timing.captured([lambda: ops.rejection_top_p_sampling(probs, 0.9)] * 2) as (graph, outputs):
            return np.array([[graph.replay(), [ids.numpy() for ids in outputs]][1] for _ in range(100)])

    ids = replays(1)
    assert all(len(set(column)) > 80 for column in ids.reshape(100, -1).T)
    assert len(np.unique(ids)) > 400
    assert_follows(ids, np.full(vocab, 1 / vocab))
    np.testing.assert_array_equal(replays(1), ids)
    assert (replays(2) != ids).mean() > 0.9


@pytest.mark.gpu
def test_a_graph_reads_the_current_offsets(gpu):
    paddle.set_device(gpu)
    logits, seeds, offsets = repeated(gpu, np.ones(5000), 4), on(gpu, range(4), "int64"), on(gpu, [0] * 4, "int64")

    def sample():
        return ops.sample_from_logits(logits, top_p=0.9, seeds=seeds, offsets=offsets)

    before = sample().numpy()
    with timing.captured([sample]) as (graph, [ids]):
        offsets.fill_(1)
        graph.replay()
        assert ids.numpy().tolist() == sample().numpy().tolist() != before.tolist()


# Paddle


def decode_step(probs, top_p, top_k):
    filtered = ops.top_k_renorm_probs(ops.min_p_sampling(probs, 0.01), top_k)
    return (
        filtered,
        ops.rejection_top_p_sampling(filtered, top_p, seed=2**62 + 1),
        ops.sample_from_logits(probs, 0.1, top_k, top_p, 0.01, seeds=top_k),
    )


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static_with_an_open_batch(full_graph):
    specs = [([None, 50], "float32"), ([None], "float32"), ([None, 1], "int64")]
    specs = [paddle.static.InputSpec(*spec) for spec in specs] if full_graph else None
    static = paddle.jit.to_static(decode_step, specs, full_graph=full_graph)
    args = on("cpu", softmax(random_logits(6, 50))), on("cpu", [0.9] * 6), on("cpu", [[5], [0], [9]] * 2, "int64")
    for got, expected in zip(static(*args), decode_step(*args), strict=True):
        np.testing.assert_array_equal(got.numpy(), expected.numpy())


def test_registered_ops_infer_their_outputs(kernels):
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(paddle.static.Program()):
        probs, share = paddle.static.data("probs", [-1, 50], "float32"), paddle.static.data("share", [-1], "float32")
        top_k = paddle.static.data("top_k", [-1], "int64")
        ids = dispatch.call_kernel("sample", probs, None, None, top_k, share, None, None, -1, False, False)
        assert (ids.shape, ids.dtype) == ([-1, 1], paddle.int64)
        for name, limit in ("top_k_renorm_probs", top_k), ("min_p_sampling", share):
            out = dispatch.call_kernel(name, probs, limit)
            assert (out.shape, out.dtype) == ([-1, 50], paddle.float32)


def draw_twice(probs):
    return [ops.rejection_top_p_sampling(probs, 1.0) for _ in range(2)]


@pytest.mark.parametrize("full_graph", [False, True])
def test_equal_calls_in_a_static_graph_draw_apart(full_graph):
    first, second = paddle.jit.to_static(draw_twice, full_graph=full_graph, backend=None)(paddle.ones([32, 1000]))
    assert (first != second).any()


def test_paddle_keeps_equal_calls_of_the_kernel(kernels, monkeypatch):
    monkeypatch.setattr(extension, "capability", lambda tensor: 90)
    with paddle.pir_utils.IrGuard(), paddle.static.program_guard(program := paddle.static.Program()):
        draw_twice(paddle.static.data("probs", [4, 50], "float32"))
        merged = paddle.base.libpaddle.pir.apply_cse_pass(program)
    assert sum("paddle_moe_sample" in op.name() for op in merged.global_block().ops) == 2


def test_the_default_dtype_does_not_matter():
    args = on("cpu", softmax(random_logits(64, 50))), on("cpu", [0.9] * 64), on("cpu", range(64), "int64")
    expected = decode_step(*args)
    paddle.set_default_dtype("bfloat16")
    try:
        outputs = decode_step(*args)
    finally:
        paddle.set_default_dtype("float32")
    for got, want in zip(outputs, expected, strict=True):
        np.testing.assert_array_equal(got.numpy(), want.numpy())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        (lambda: {"x": paddle.ones([2, 8], "bfloat16")}, TypeError, "x must be float32, not bfloat16"),
        (lambda: {"x": paddle.ones([8])}, ValueError, r"x must have shape \[batch, vocab\]"),
        (lambda: {"x": paddle.ones([2, 0])}, ValueError, "x must have from 1 to"),
        (lambda: {"top_p": paddle.ones([3])}, ValueError, r"top_p must have shape \[2\], not \[3\]"),
        (lambda: {"top_p": paddle.ones([2, 2])}, ValueError, r"top_p must have shape \[2, 1\]"),
        (lambda: {"top_p": [0.5, 0.5]}, TypeError, "top_p must be a paddle.Tensor"),
        (lambda: {"top_k": paddle.ones([2], "int32")}, TypeError, "top_k must be int64, not int32"),
        (lambda: {"top_k": 2.5}, TypeError, "top_k must be"),
        (lambda: {"top_k_list": [0, 4]}, ValueError, "top_k must be given"),
        (lambda: {"threshold": paddle.ones([2])}, ValueError, "threshold must be None"),
        (lambda: {"k": 3}, ValueError, "k must be 0"),
        (lambda: {"mode": "non-truncated"}, ValueError, "mode must be 'truncated'"),
        (lambda: {"order": "top_p_first"}, ValueError, "order must be 'top_k_first' or 'joint'"),
        (lambda: {"seed": -2}, ValueError, "seed must be from -1"),
        (lambda: {"seed": 1, "seeds": paddle.ones([2], "int64")}, ValueError, "seed must be -1 when seeds"),
        (lambda: {"seed": 1, "topp_seed": paddle.ones([2], "int64")}, ValueError, "topp_seed must be None"),
        (lambda: {"topp_seed": paddle.ones([3, 1], "int64")}, ValueError, "topp_seed must have shape"),
        (lambda: {"offsets": paddle.ones([2], "int64")}, ValueError, "offsets must come with seeds"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        ops.top_k_top_p_sampling(**{"x": paddle.ones([2, 8]), "top_p": 0.5, **changes()})


@pytest.mark.gpu
def test_a_limit_on_another_device_is_refused(gpu):
    with pytest.raises(ValueError, match="top_p is on"):
        ops.rejection_top_p_sampling(on(gpu, [[0.5, 0.5]]), on("cpu", [0.5]))
