"""Hash layers, which look up each token's experts by its id."""

import dataclasses

import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig, RMSNorm
from paddle_moe.config import SCORINGS
from paddle_moe.formats import FORMATS
from paddle_moe.parallel.shard import MODES
from tests.equipment.moe_cases import (
    array,
    assert_matches,
    expert_table,
    float_weights,
    make_layer,
    tensor,
    tokens,
    unquantized,
)
from tests.equipment.op_checks import assert_same_bits, replayed, to_numpy, to_paddle
from tests.equipment.parallel_cases import assert_agrees, batch
from tests.equipment.played_ranks import play_well, played_groups

pytestmark = pytest.mark.cpu_kernels
VOCAB = 1000
PLAIN = MoEConfig(272, 144, 6, 3, "sqrtsoftplus", routed_scaling_factor=1.5, shared_intermediate_size=400)
HASH = dataclasses.replace(PLAIN, hash_vocab_size=VOCAB)
TABLE = expert_table(HASH)


def some_ids(count, seed=0):
    return np.random.default_rng(seed).integers(VOCAB, size=count)


def routes_in_float64(config, x, token_ids):
    stored = float_weights(config)
    logits = array(x).astype(np.float64) @ array(stored["router"]).T
    powers = np.exp(logits + array(stored["router_bias"]) if config.router_bias else logits)
    scores = powers / (1 + powers if config.scoring == "sigmoid" else powers.sum(axis=1, keepdims=True))
    scores = np.sqrt(np.log1p(powers)) if config.scoring == "sqrtsoftplus" else scores
    ids = expert_table(config)[token_ids]
    weights = np.take_along_axis(scores, ids, 1)
    return ids, weights / (weights.sum(axis=1, keepdims=True) if config.renormalize else 1) * 1.5


@pytest.mark.parametrize("renormalize", [False, True])
@pytest.mark.parametrize("scoring", SCORINGS)
def test_the_table_chooses_and_the_scores_weigh(device, scoring, renormalize):
    config = MoEConfig(1040, 16, 70, 10, scoring, renormalize, 1, 1, 1.5, 16, hash_vocab_size=VOCAB)
    config = dataclasses.replace(config, router_bias=not renormalize, shared_gate=not renormalize)
    for backend in ("auto", "reference" if device == "cpu" else "portable"):
        layer = make_layer(config, device, 0, "bf16", backend)
        for count, dtype, index_type in (1, "bfloat16", np.int64), (7, "float32", np.int32), (301, "float16", np.int64):
            x, token_ids = tokens(config, count, dtype), some_ids(count).astype(index_type)
            ids, weights = layer.route(x.to(device), token_ids=to_paddle(token_ids, device))
            expected_ids, expected_weights = routes_in_float64(config, x, token_ids)
            assert_same_bits(ids, expected_ids)
            np.testing.assert_allclose(array(weights), expected_weights, rtol=2e-5)


@pytest.mark.parametrize(
    "changes", [{}, {"shared_intermediate_size": 0}, {"shared_gate": True, "expert_bias": True}], ids=str
)
def test_the_result_is_that_of_the_float_weights(device, changes):
    config = dataclasses.replace(HASH, **changes)
    layer = make_layer(config, device, 0, "bf16")
    for count in (1, 5, 77):
        x, token_ids = tokens(config, count), some_ids(count)
        ids, weights = routes_in_float64(config, x, token_ids)
        expected = unquantized(config, x, to_paddle(ids), tensor(weights, "float32"))
        assert_matches(array(layer(x.to(device), token_ids=to_paddle(token_ids, device))), expected)


@pytest.mark.parametrize(("routed", "shared"), [*((name, None) for name in FORMATS), ("mxfp4", "fp8_ue8m0")])
def test_every_format_matches_the_reference(device, routed, shared):
    layer = make_layer(HASH, device, 0, routed, shared_format=shared)
    reference = make_layer(HASH, "cpu", 0, routed, "reference" if device == "cpu" else "auto", shared)
    x, token_ids = tokens(HASH, 40), to_paddle(some_ids(40))
    actual = layer(x.to(device), token_ids=token_ids.to(device))
    assert_matches(array(actual), array(reference(x, token_ids=token_ids)))


@pytest.mark.parametrize("name", ["fp8", "mxfp4"])
def test_a_table_of_zeros_sends_every_choice_to_the_first_expert(device, name):
    """`transformers` starts a new model with such a table."""
    config = dataclasses.replace(HASH, shared_intermediate_size=0)
    layer = make_layer(config, device, 0, name, expert_table=to_paddle(TABLE * 0))
    for count in (1, 8, 150):
        x, once = (
            tokens(config, count).to(device),
            (np.zeros((count, 1), np.int64), np.full((count, 1), 1.5, np.float32)),
        )
        expected = layer.experts(x, *(to_paddle(each, device) for each in once))
        assert_matches(array(layer(x, token_ids=to_paddle(some_ids(count), device))), array(expected))


@pytest.mark.parametrize("shape", [[], [2, 3], [0], [2, 0]])
def test_ids_have_the_leading_axes_of_x_or_are_flat(device, shape):
    layer, count = make_layer(HASH, device), int(np.prod(shape))
    rows, flat = to_numpy(tokens(HASH, count)), some_ids(count)
    expected = to_numpy(layer(to_paddle(rows, device), token_ids=to_paddle(flat, device)))
    x = to_paddle(rows.reshape(*shape, 272), device)
    for token_ids in flat, flat.reshape(shape):
        y, ids = layer(x, token_ids=to_paddle(token_ids, device), return_experts=True)
        assert_same_bits(y, expected.reshape(*shape, 272))
        assert_same_bits(ids, TABLE[flat].reshape(*shape, 3))


def test_a_wild_id_takes_no_routed_expert_and_harms_no_other_row(device):
    layer, x, sound = make_layer(HASH, device, 0, "bf16"), tokens(HASH, 12), some_ids(12)
    wild = sound.copy()
    wild[::2] = -1, VOCAB, 1 << 32, (1 << 32) + 5, np.iinfo(np.int64).max, np.iinfo(np.int64).min
    y, expected = (array(layer(x.to(device), token_ids=to_paddle(each, device))) for each in (wild, sound))
    assert_same_bits(y[1::2], expected[1::2])
    ids, weights = (value.cpu() for value in layer.route(x.to(device), token_ids=to_paddle(wild, device)))
    assert (ids.numpy()[::2] == -1).all() and not weights.numpy()[::2].any()
    assert_matches(y, unquantized(HASH, x, ids, weights))


def test_the_norm_the_residual_and_padding(device):
    layer, norm, x = make_layer(HASH, device), RMSNorm(272).to(device), (tokens(HASH, 12) * 3).to(device)
    token_ids, live_rows = to_paddle(some_ids(12), device), to_paddle(np.int32([7]), device)
    y, ids = layer(x, token_ids=token_ids, norm=norm, residual=x, scale=4, live_rows=live_rows, return_experts=True)
    assert_matches(array(y)[:7], (array(x) + 4 * array(layer(norm(x), token_ids=token_ids)))[:7])
    assert (to_numpy(ids)[:7] == TABLE[some_ids(12)[:7]]).all() and (to_numpy(ids)[7:] == -1).all()


def test_batch_invariance(device):
    arguments = {name: value.to(device) for name, value in float_weights(HASH).items()}
    layer, x, ids = FusedMoE.from_weights(HASH, **arguments, batch_invariant=True), tokens(HASH, 70), some_ids(70)
    x, whole = x.to(device), to_numpy(layer(x.to(device), token_ids=to_paddle(ids, device)))
    for rows in np.s_[69:], np.s_[3:8]:
        assert_same_bits(layer(x[rows], token_ids=to_paddle(ids[rows], device)), whole[rows])


def split_layer(groups, rank, device, parallel, **replaced):
    arguments = {name: value.to(device) for name, value in (float_weights(HASH) | replaced).items()}
    return FusedMoE.from_weights(HASH, **arguments, weight_format="mxfp4", group=groups[rank], parallel=parallel)


@pytest.mark.parametrize(("parallel", "capacity"), [*((mode, None) for mode in MODES), ("expert", 80)])
def test_ranks_agree_with_the_whole_layer(device, parallel, capacity):
    groups, whole = played_groups(3), make_layer(HASH, device, 0, "mxfp4")
    layers = play_well(groups, lambda rank: split_layer(groups, rank, device, parallel))
    inputs = [batch(HASH, parallel, rank).to(device) for rank in range(3)]
    ids = [to_paddle(np.where(np.arange(len(x)) == 2, -7, some_ids(len(x))), device) for x in inputs]
    outputs = play_well(groups, lambda rank: layers[rank](inputs[rank], capacity, token_ids=ids[rank]))
    for x, token_ids, y in zip(inputs, ids, outputs, strict=True):
        assert_agrees(y, whole(x, token_ids=token_ids))


def test_ranks_must_have_the_same_table():
    groups = played_groups(2)

    def build(rank):
        with pytest.raises(ValueError, match="expert table"):
            split_layer(groups, rank, "cpu", "tensor", expert_table=to_paddle((TABLE + rank) % 6))

    play_well(groups, build)


def test_the_state_dict_holds_the_table_in_place_of_a_selection_bias(tmp_path, device):
    source = make_layer(HASH, device, expert_table=to_paddle(TABLE.astype(np.int32)))
    x, ids = tokens(HASH, 5).to(device), to_paddle(some_ids(5), device)
    paddle.save(source.state_dict(), str(tmp_path / "saved"))
    state = paddle.load(str(tmp_path / "saved"), return_numpy=True)
    assert [name for name in state if name.startswith("gate.")] == ["gate.weight", "gate.tid2eid"]
    assert_same_bits(state["gate.tid2eid"], TABLE)
    paddle.set_device(device)
    layer = FusedMoE(HASH)
    layer.set_state_dict(state)
    with pytest.raises(ValueError, match=r"gate\.tid2eid must name experts from 0 to 5, not -1"):
        layer.set_state_dict(state | {"gate.tid2eid": TABLE - 1})
    assert_same_bits(layer.to(dtype="float16")(x, token_ids=ids), source(x, token_ids=ids))


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 20])
def test_a_cuda_graph_follows_the_ids_and_the_table(gpu, count):
    layer, other, x = make_layer(HASH, gpu), make_layer(HASH, gpu, 1), tokens(HASH, count).to(gpu)
    token_ids, later = (to_paddle(some_ids(count, seed), gpu) for seed in (1, 2))

    def change():
        token_ids.copy_(later, True)
        layer.set_state_dict(other.state_dict())

    y, ids = replayed(gpu, lambda: layer(x, token_ids=token_ids, return_experts=True), change)
    assert_same_bits(y, other(x, token_ids=later))
    assert_same_bits(ids, other.route(x, token_ids=later)[0])


@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static(full_graph):
    layer, x, ids = make_layer(HASH, weight_format="bf16").eval(), tokens(HASH, 6, "float32"), to_paddle(some_ids(6))

    def call(x, token_ids):
        return layer(x, token_ids=token_ids, residual=x)

    specs = [paddle.static.InputSpec([None, 272], "float32"), paddle.static.InputSpec([None], "int64")]
    with paddle.no_grad():
        traced = paddle.jit.to_static(call, specs if full_graph else None, full_graph=full_graph, backend=None)
        assert_matches(array(traced(x, ids)), array(call(x, ids)))


@pytest.mark.parametrize("method", ["forward", "route"])
@pytest.mark.parametrize(
    ("config", "token_ids", "error", "words"),
    [
        (HASH, None, ValueError, "token_ids must be given"),
        (PLAIN, some_ids(4), ValueError, "token_ids must be None"),
        (HASH, some_ids(5), ValueError, r"token_ids must have shape \[4\], not \[5\]"),
        (HASH, some_ids((4, 1)), ValueError, r"token_ids must have shape \[4\], not \[4, 1\]"),
        (HASH, np.zeros(4, np.float32), TypeError, "token_ids must be int32 or int64"),
    ],
)
def test_wrong_token_ids_are_refused(method, config, token_ids, error, words):
    with pytest.raises(error, match=words):
        getattr(FusedMoE(config), method)(
            tokens(config, 4), token_ids=None if token_ids is None else to_paddle(token_ids)
        )


@pytest.mark.parametrize(
    ("config", "changes", "words"),
    [
        (HASH, {"expert_table": None}, "expert_table must be given"),
        (PLAIN, {"expert_table": TABLE}, "expert_table must be None"),
        (HASH, {"expert_table": TABLE[1:]}, "expert_table must have shape"),
        (HASH, {"expert_table": TABLE + (1 << 32)}, "must name experts from 0 to 5"),
        (HASH, {"selection_bias": np.zeros(6, np.float32)}, "selection_bias must be None in a hash layer"),
        (HASH, {"router": None}, "expert_table must be None when there is no router"),
    ],
)
def test_arguments_must_agree_with_the_config(config, changes, words):
    changes = {name: None if value is None else to_paddle(value) for name, value in changes.items()}
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_weights(config, **float_weights(config) | changes)


def test_groups_are_refused():
    with pytest.raises(ValueError, match="num_groups must be 1 in a hash layer"):
        dataclasses.replace(HASH, num_groups=2)
