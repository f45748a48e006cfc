import numpy as np
import paddle
import pytest

from paddle_moe import ops
from tests.equipment.op_checks import (
    assert_inference_matches_eager,
    assert_same_bits,
    assert_static_matches_eager,
    poison_free_memory,
    replayed,
    to_numpy,
    to_paddle,
)

# Experts, groups, groups kept, top-k: every count of experts a lane, and groups that do and do not line up with lanes.
GROUPED_SHAPES = [
    (256, 8, 4, 8),
    (64, 32, 5, 7),
    (128, 1, 1, 8),
    (8, 2, 1, 2),
    (160, 8, 3, 6),
    (192, 3, 2, 9),
    (384, 1, 1, 8),
    (512, 16, 16, 17),
    (1020, 17, 4, 32),
    (1024, 4, 1, 32),
]


def normal(*shape, seed=0):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)


def softmax(logits):
    powers = np.exp(logits.astype(np.float64) - logits.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def best(merits, count):
    return np.argsort(-merits, axis=-1, kind="stable")[:, :count]


def group_scores(merits, num_groups):
    return np.sort(merits.reshape(len(merits), num_groups, -1), axis=-1)[..., -2:].sum(-1)


def best_in_groups(merits, num_groups, top_groups, top_k):
    merits = np.where(np.isfinite(merits), merits, -np.inf)
    kept = np.zeros((len(merits), num_groups), bool)
    np.put_along_axis(kept, best(group_scores(merits, num_groups), top_groups), True, axis=1)
    return best(np.where(kept.repeat(merits.shape[1] // num_groups, axis=1), merits, -np.inf), top_k)


def assert_weights(weights, scores, ids, renormalize, factor=1.0):
    expected = np.take_along_axis(scores.astype(np.float64), ids, axis=1)
    expected = expected / expected.sum(-1, keepdims=True) if renormalize else expected
    np.testing.assert_allclose(weights, expected * factor, rtol=1e-5)


def assert_spread(dense, weights, ids):
    expected = np.zeros_like(dense)
    np.put_along_axis(expected, ids, weights, axis=1)
    assert_same_bits(dense, expected)


@pytest.mark.parametrize(("with_bias", "renormalize"), [(True, True), (False, False)])
@pytest.mark.parametrize(
    ("experts", "top_k"),
    [(1, 1), (3, 2), (20, 6), (32, 32), (64, 6), (128, 8), (257, 8), (384, 8), (896, 16), (1024, 32)],
)
def test_moe_topk_select(device, experts, top_k, with_bias, renormalize):
    logits, bias = normal(67, experts), normal(experts, seed=1) / experts
    on_device = to_paddle(logits, device), to_paddle(bias, device) if with_bias else None
    ids, weights = map(to_numpy, ops.moe_topk_select(*on_device, top_k, renormalize, False))
    merits = softmax(logits) + bias * with_bias
    assert (ids.dtype, weights.dtype) == (np.int64, np.float32)
    assert all(len(set(row)) == top_k for row in ids)
    # The exponential is not exact, so experts whose merits all but tie may swap.
    np.testing.assert_allclose(np.take_along_axis(merits, ids, 1), -np.sort(-merits)[:, :top_k], rtol=1e-5)
    assert_weights(weights, softmax(logits), ids, renormalize)


@pytest.mark.parametrize(
    ("tokens", "experts", "top_k"),
    [
        (50, 40, 32),
        (50, 64, 32),
        (50, 256, 32),
        (50, 1000, 32),
        (4099, 5, 5),
        (4099, 64, 6),
        (4099, 99, 1),
        (4099, 128, 8),
    ],
)
def test_ties_go_to_the_lower_id(device, tokens, experts, top_k):
    logits = normal(tokens, experts).round().clip(max=2)
    logits[0], logits[1] = 0, np.nan
    ids, weights = map(to_numpy, ops.moe_topk_select(to_paddle(logits, device), None, top_k, False, False))
    assert_same_bits(ids, best(logits, top_k))
    assert_weights(weights, softmax(logits), ids, False)


def test_a_bias_changes_the_choice_and_not_the_weight(device):
    logits, bias = np.float32([[0, -40, -70, -1]]), np.float32([[-9, -2, -3, -8]])
    ids, weights = map(
        to_numpy, ops.moe_topk_select(to_paddle(logits, device), to_paddle(bias, device), 2, False, True)
    )
    assert ids.tolist() == [[1, 2]]
    assert_weights(weights, softmax(logits), ids, False)


def test_batches_and_views_of_logits(device):
    logits = normal(2, 3, 70)
    ids, _ = ops.moe_topk_select(to_paddle(logits, device)[:, :, 3:67], None, 4, True, False)
    assert_same_bits(ids, best(logits[:, :, 3:67].reshape(6, 64), 4))


@pytest.mark.parametrize("kind", ["distinct", "tied", "not finite"])
@pytest.mark.parametrize(("experts", "groups", "kept", "top_k"), GROUPED_SHAPES)
def test_noaux_tc(device, experts, groups, kept, top_k, kind):
    scores, merits = np.abs(normal(37, experts)), normal(37, experts, seed=1)
    if kind == "tied":
        merits = merits.round().clip(max=0 if groups == 1 else 2)  # with both zeros
    if kind == "not finite":
        merits[:, 0], merits[::2, -1] = np.nan, np.inf
    rule = (groups, kept, top_k, kind != "tied", 2.5)
    inputs = to_paddle(scores, device), to_paddle(merits, device)
    poison_free_memory(device)
    dense, weights, ids = map(to_numpy, ops.noaux_tc(*inputs, *rule))
    assert_same_bits(ids, best_in_groups(merits, groups, kept, top_k))
    assert_weights(weights, scores, ids, kind != "tied", 2.5)
    assert_same_bits(weights, ops.noaux_tc(to_paddle(scores), to_paddle(merits), *rule)[1])
    assert_spread(dense, weights, ids)
    assert_same_bits(inputs[0], scores)


@pytest.mark.parametrize(("experts", "groups", "kept", "top_k"), GROUPED_SHAPES)
def test_get_moe_scores(device, experts, groups, kept, top_k):
    logits, bias = normal(67, experts), normal(1, experts, seed=1) / 10
    outputs = ops.get_moe_scores(to_paddle(logits, device), groups, kept, top_k, 2.5, to_paddle(bias, device), True)
    dense, weights, ids = map(to_numpy, outputs)
    scores = 1 / (1 + np.exp(-logits.astype(np.float64)))
    merits = scores + bias
    expected = best_in_groups(merits, groups, kept, top_k)
    np.testing.assert_allclose(np.take_along_axis(merits, ids, 1), np.take_along_axis(merits, expected, 1), atol=1e-6)
    assert_weights(weights, scores, ids, True, 2.5)
    assert_spread(dense, weights, ids)


def test_a_rejected_group_never_wins(device):
    logits, bias = to_paddle(np.float32([[1] * 4 + [0] * 4]), device), to_paddle(np.float32([-2] * 8), device)
    assert to_numpy(ops.get_moe_scores(logits, 2, 1, 2, 1.0, bias)[2]).tolist() == [[0, 1]]


def test_rows_with_too_few_finite_groups_get_the_first_experts(device):
    merits = normal(2, 16)
    merits[0, 4:] = np.nan
    merits[1, :3] = -np.inf
    merits[1, 8:] = np.inf
    dense, weights, ids = map(
        to_numpy, ops.noaux_tc(to_paddle(normal(2, 16), device), to_paddle(merits, device), 4, 2, 4, True, 2.5)
    )
    assert (ids.tolist(), weights.tolist()) == ([[0, 1, 2, 3]] * 2, [[0.25] * 4] * 2)
    assert_spread(dense, weights, ids)


def test_scores_of_zero_renormalise_to_finite_weights(device):
    logits, bias = np.full((1, 16), -200, np.float32), np.zeros(16, np.float32)
    assert not to_numpy(
        ops.get_moe_scores(to_paddle(logits, device), 0, -1, 4, 1.0, to_paddle(bias, device), True)[1]
    ).any()
    logits[0, 0], bias[0] = 0, -5
    _, weights = ops.moe_topk_select(to_paddle(logits, device), to_paddle(bias, device), 4, True, False)
    assert np.isfinite(to_numpy(weights)).all()


@pytest.mark.parametrize("experts", [16, 256])
def test_rubbish_rows_get_valid_ids_and_leave_the_others_alone(device, experts):
    clean, bias = normal(9, experts), to_paddle(normal(experts, seed=1), device)
    dirty = clean.copy()
    dirty[5], dirty[6], dirty[7], dirty[8, ::3] = np.nan, np.inf, -np.inf, np.nan
    for route in (
        lambda logits: ops.moe_topk_select(logits, bias, 4, True, False),
        lambda logits: ops.get_moe_scores(logits, 4, 2, 4, 1.0, bias, True)[:0:-1],
    ):
        ids, weights = map(to_numpy, route(to_paddle(dirty, device)))
        assert all(len(set(row) & set(range(experts))) == 4 for row in ids.tolist())
        for actual, expected in zip((ids, weights), route(to_paddle(clean, device)), strict=True):
            assert_same_bits(actual[:5], to_numpy(expected)[:5])


def test_no_tokens(device):
    logits, bias = to_paddle(normal(0, 16), device), to_paddle(normal(16), device)
    outputs = ops.moe_topk_select(logits, bias, 2, True, False) + ops.get_moe_scores(logits, 4, 2, 3, 1.0, bias, True)
    assert [list(x.shape) for x in outputs] == [[0, 2], [0, 2], [0, 16], [0, 3], [0, 3]]
    assert [x.dtype for x in outputs] == [paddle.int64, *[paddle.float32] * 3, paddle.int64]


def test_the_oldest_noaux_tc_call_renormalises():
    scores = to_paddle(np.abs(normal(3, 16)))
    assert_same_bits(ops.noaux_tc(scores, scores, 4, 2, 3, 2.5)[1], ops.noaux_tc(scores, scores, 4, 2, 3, True, 2.5)[1])


@pytest.mark.gpu
def test_a_graph_follows_its_logits(gpu):
    logits, later = to_paddle(normal(5, 64), gpu), normal(5, 64, seed=1)
    ids, _ = replayed(
        gpu,
        lambda: ops.moe_topk_select(logits, None, 6, True, False),
        lambda: logits.copy_(to_paddle(later, gpu), True),
    )
    assert_same_bits(ids, best(later, 6))


@pytest.mark.gpu
def test_offsets_past_2_to_the_31(gpu):
    rows = normal(2, 1024)
    scores = paddle.empty([2**21 + 2, 1024], "float32", device=gpu)
    scores[-2:] = to_paddle(rows, gpu)
    expected = ops.noaux_tc(to_paddle(rows), to_paddle(rows), 8, 4, 8, False, 1.0)
    for actual, wanted in zip(ops.noaux_tc(scores, scores, 8, 4, 8, False, 1.0), expected, strict=True):
        assert_same_bits(actual[-2:], wanted)


def every_op(logits, bias):
    plain = ops.moe_topk_select(logits, None, 3, False, False) + ops.moe_topk_select(logits, bias, 3, True, False)
    return (
        plain + ops.noaux_tc(logits, logits, 4, 2, 3, False, 2.5) + ops.get_moe_scores(logits, 4, 2, 3, 2.5, bias, True)
    )


def test_to_static():
    assert_static_matches_eager(every_op, [to_paddle(normal(5, 16)), to_paddle(normal(16))], [0, None])


def test_registered_inference(kernels, monkeypatch):
    inputs = [to_paddle(normal(5, 16)), to_paddle(normal(16))]
    shapes = assert_inference_matches_eager(every_op, inputs, [0, None], monkeypatch)
    assert shapes == [[-1, 3]] * 4 + [[-1, 16], [-1, 3], [-1, 3]] * 2


def test_registered_inference_of_a_batch(kernels, monkeypatch):
    def select(logits):
        return ops.moe_topk_select(logits, None, 3, True, False)

    assert assert_inference_matches_eager(select, [to_paddle(normal(2, 5, 16))], [1], monkeypatch) == [[-1, 3]] * 2


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: ops.moe_topk_select(x, None, 17, True, False), ValueError, "moe_topk must be from 1 to 16, not 17"),
        (lambda x: ops.moe_topk_select(x[0], None, 1, True, False), ValueError, "gating_logits must have shape"),
        (lambda x: ops.moe_topk_select(x.astype("float16"), None, 1, True, False), TypeError, "must be float32"),
        (lambda x: ops.moe_topk_select(x, x, 1, True, False), ValueError, r"bias must have shape \[16\] or \[1, 16\]"),
        (lambda x: ops.moe_topk_select(x.tile([1, 65]), None, 1, True, False), ValueError, "from 1 to 1024, not 1040"),
        (lambda x: ops.noaux_tc(x, x[:1], 4, 2, 2, True, 1.0), ValueError, "scores_with_bias must have shape"),
        (lambda x: ops.noaux_tc(x, x, 3, 2, 2, True, 1.0), ValueError, "n_group must divide"),
        (lambda x: ops.noaux_tc(x, x, 16, 2, 2, True, 1.0), ValueError, "n_group must be from 1 to 8"),
        (lambda x: ops.noaux_tc(x, x, 4, 5, 2, True, 1.0), ValueError, "topk_group must be from 1 to 4"),
        (lambda x: ops.noaux_tc(x, x, 4, 1, 5, True, 1.0), ValueError, "topk must be from 1 to 4"),
        (lambda x: ops.noaux_tc(x, x, 4, 1, 2, True), TypeError, "routed_scaling_factor"),
        (lambda x: ops.get_moe_scores(x, 4, 2, 2, 1.0, None), TypeError, "e_score_correction_bias"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call(to_paddle(normal(2, 16)))


def test_the_keywords_of_newer_fastdeploy(device):
    logits, bias = to_paddle(normal(5, 16)).astype("bfloat16").to(device), to_paddle(normal(1, 16, seed=1), device)
    wide, rule = logits.astype("float32"), (4, 2, 3, 2.5, bias, True, None, None, None, 1)
    expected = ops.get_moe_scores(wide, *rule[:6])
    for actual, wanted in zip(ops.get_moe_scores(logits, *rule, None, use_fused_cast=True), expected, strict=True):
        assert_same_bits(actual, wanted)
    halved = ops.get_moe_scores(wide, *rule, topk_reduce_func=lambda weights: 2 * weights.sum(-1, keepdim=True))
    assert_same_bits(halved[2], expected[2])
    for actual, wanted in zip(halved[:2], expected[:2], strict=True):
        np.testing.assert_allclose(to_numpy(actual), to_numpy(wanted) / 2, rtol=1e-6)
    with pytest.raises(ValueError, match="expert_id_to_ep_rank_array must be None"):
        ops.get_moe_scores(wide, *rule[:6], expected[2])
