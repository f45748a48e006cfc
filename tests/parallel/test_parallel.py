"""Both parallel modes against the whole layer: real processes on gloo, and eight ranks played one after another."""

import dataclasses
import functools
import json

import numpy as np
import paddle
import pytest
from safetensors.numpy import save_file

from paddle_moe import FusedMoE, MoEConfig, timing
from paddle_moe.dispatch import call_kernel
from paddle_moe.formats import FORMATS, Experts
from paddle_moe.parallel import collectives
from paddle_moe.parallel.shard import MODES, Shard
from paddle_moe.reference import messages as reference
from paddle_moe.reference.messages import Payload, message_layout
from tests.equipment import gloo_worker
from tests.equipment.launching import launch_on_gloo
from tests.equipment.moe_cases import array, float_weights, random_routing, tokens
from tests.equipment.op_checks import assert_same_bits
from tests.equipment.parallel_cases import (
    SCARCE,
    UNEVEN,
    assert_agrees,
    batch,
    constructor_arguments,
    skewed_routing,
    whole_layer,
)
from tests.equipment.played_ranks import play, play_well, played_groups

SMALL = MoEConfig(64, 272, 3, 2, shared_intermediate_size=144)


@functools.cache
def ranks_of(config, parallel, size, device="cpu", weight_format="fp8", backend="auto"):
    """Their groups and layers. Comparing their settings, which has tests of its own, would make each three times."""
    groups, arguments = played_groups(size), constructor_arguments(config, device, weight_format)
    make = FusedMoE.from_weights.__wrapped__
    return groups, [
        make(FusedMoE, config, **arguments, backend=backend, group=group, parallel=parallel) for group in groups
    ]


def save_checkpoint(folder, config):
    weights = {name: array(value) for name, value in float_weights(config).items()}
    tensors = {"gate.weight": weights["router"]}
    for expert, (gate_up, down) in enumerate(zip(weights["gate_up"], weights["down"], strict=True)):
        for name, matrix in zip(("gate", "up", "down"), (*np.split(gate_up, 2), down), strict=True):
            tensors[f"experts.{expert}.{name}_proj.weight"] = matrix
    settings = {
        "model_type": "qwen3_moe", "hidden_size": config.hidden_size, "moe_intermediate_size": config.intermediate_size,
        "num_experts": config.num_experts, "num_experts_per_tok": config.top_k, "norm_topk_prob": True,
        "num_hidden_layers": 1,
    }  # fmt: skip
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(settings))
    save_file({f"model.layers.0.mlp.{name}": value for name, value in tensors.items()}, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="module", params=[2, 3, 4])
def launched(request, tmp_path_factory):
    """The scenarios that each process passed. Paddle's gloo cannot make subgroups, so each size is launched alone."""
    folder = tmp_path_factory.mktemp("gloo")
    save_checkpoint(folder / "model", SMALL)
    launch_on_gloo(gloo_worker.__file__, request.param, folder)
    return [json.loads((folder / f"{process}.json").read_text()) for process in range(request.param)]


@pytest.mark.parametrize("parallel", MODES)
@pytest.mark.parametrize("scenario", [scenario.__name__ for scenario in gloo_worker.SCENARIOS])
def test_real_processes_on_gloo(launched, scenario, parallel):
    assert all([scenario, parallel] in passed for passed in launched)


def test_width_is_dealt_in_whole_blocks():
    def widths(width, size):
        config = MoEConfig(128, width, 8, 2)
        return [len(Shard.of(config, group, "tensor").width) for group in played_groups(size)]

    assert widths(1536, 8) == [256] * 4 + [128] * 4
    assert widths(3584, 8) == [512] * 4 + [384] * 4
    assert widths(720, 8) == [128] * 5 + [80, 0, 0]


@pytest.mark.parametrize("parallel", MODES)
def test_ranks_hold_each_weight_once(parallel):
    _, layers = ranks_of(UNEVEN, parallel, 8)
    for name in ("up_gate_proj_weight", "down_proj_weight_scale_inv"):
        held = [layer.state_dict()[name] for layer in layers if name in layer.state_dict()]
        assert sum(int(tensor.size) for tensor in held) == whole_layer(UNEVEN).state_dict()[name].size
        assert all(tensor.is_contiguous() and tensor.offset == 0 for tensor in held), "a view keeps the whole alive"


@pytest.mark.parametrize("parallel", MODES)
@pytest.mark.parametrize(
    ("config", "dtype"),
    [(UNEVEN, "bfloat16"), (SCARCE, "float16"), (SCARCE, "float32")],
    ids=["uneven", "fp16", "fp32"],
)
def test_eight_ranks_agree_with_the_whole_layer(device, parallel, config, dtype):
    groups, layers = ranks_of(config, parallel, 8, device)
    whole, xs = whole_layer(config, device), [batch(config, parallel, rank, dtype).to(device) for rank in range(8)]
    for x, y in zip(xs, play_well(groups, lambda rank: layers[rank](xs[rank])), strict=True):
        assert_agrees(y, whole(x))


@pytest.mark.parametrize("parallel", MODES)
def test_skewed_routing(device, parallel):
    groups, layers = ranks_of(UNEVEN, parallel, 8, device)
    xs = [batch(UNEVEN, parallel, rank) for rank in range(8)]
    calls = [[tensor.to(device) for tensor in (x, *skewed_routing(UNEVEN, len(x)))] for x in xs]
    for call, y in zip(calls, play_well(groups, lambda rank: layers[rank].experts(*calls[rank])), strict=True):
        assert_agrees(y, whole_layer(UNEVEN, device).experts(*call))


@pytest.mark.gpu
@pytest.mark.parametrize("parallel", MODES)
def test_long_batches_of_a_wide_layer(gpu, parallel):
    config, counts = MoEConfig(1152, 256, 14, 9, shared_intermediate_size=128), [2500, 3, 0, 1025]
    groups, layers = ranks_of(config, parallel, 4, gpu)
    xs = [batch(config, parallel, rank, counts=counts).to(gpu) for rank in range(4)]
    for x, y in zip(xs, play_well(groups, lambda rank: layers[rank](xs[rank])), strict=True):
        assert_agrees(y, whole_layer(config, gpu)(x))


def test_a_capacity_changes_no_bits(device):
    groups, layers = ranks_of(UNEVEN, "expert", 8, device)
    xs = [batch(UNEVEN, "expert", rank).to(device) for rank in range(8)]
    free, fixed = (play_well(groups, lambda rank, most=most: layers[rank](xs[rank], most)) for most in (None, 70))
    for first, second in zip(free, fixed, strict=True):
        assert first.shape == second.shape
        if first.size:
            assert_same_bits(first, second)


def test_rubbish_stays_in_its_own_row(device):
    groups, layers = ranks_of(SCARCE, "expert", 2, device)
    clean = tokens(SCARCE, 6)
    dirty = paddle.concat([paddle.full([2, SCARCE.hidden_size], float("nan"), "bfloat16"), clean[2:]])
    results = [
        play_well(groups, lambda rank, xs=xs: layers[rank](xs[rank].to(device), 8))
        for xs in ((clean, clean), (dirty, clean))
    ]
    assert_same_bits(results[0][0][2:], results[1][0][2:])
    assert_same_bits(results[0][1], results[1][1])


@pytest.mark.parametrize("parallel", MODES)
def test_leading_axes_are_kept(device, parallel):
    groups, layers = ranks_of(SCARCE, parallel, 2, device)
    for shape in ([2, 3, -1], [-1]):
        x = tokens(SCARCE, 6 if len(shape) > 1 else 1).reshape(shape).to(device)
        assert_agrees(play_well(groups, lambda rank, x=x: layers[rank](x))[1], whole_layer(SCARCE, device)(x))


@pytest.mark.parametrize("parallel", MODES)
@pytest.mark.parametrize("weight_format", FORMATS)
@pytest.mark.parametrize(
    "backend", ["reference", *(pytest.param(name, marks=pytest.mark.gpu) for name in ("auto", "portable"))]
)
def test_every_format(request, parallel, weight_format, backend):
    device = "cpu" if backend == "reference" else request.getfixturevalue("gpu")
    groups, layers = ranks_of(SMALL, parallel, 2, device, weight_format, backend)
    xs = [batch(SMALL, parallel, rank, counts=[40, 4]).to(device) for rank in range(2)]
    for x, y in zip(xs, play_well(groups, lambda rank: layers[rank](xs[rank])), strict=True):
        assert_agrees(y, whole_layer(SMALL, device, weight_format)(x))


@pytest.mark.parametrize("parallel", MODES)
@pytest.mark.parametrize("weight_format", ["fp8", "int8", "nvfp4"])
def test_a_checkpoint_gives_the_same_shard_as_its_weights(tmp_path, parallel, weight_format):
    config = dataclasses.replace(SMALL, shared_intermediate_size=0)
    folder, (groups, layers) = (
        save_checkpoint(tmp_path / "model", config),
        ranks_of(config, parallel, 2, "cpu", weight_format),
    )
    loaded = FusedMoE.from_pretrained.__wrapped__(
        FusedMoE, folder, 0, weight_format, group=groups[1], parallel=parallel
    )
    for name in Experts.names(FORMATS[weight_format]):
        assert_same_bits(loaded.state_dict()[name], layers[1].state_dict()[name])


def test_another_ranks_state_dict_is_refused():
    _, layers = ranks_of(UNEVEN, "expert", 8)
    for wrap in (lambda layer: layer, paddle.nn.Sequential):
        wrap(layers[2]).set_state_dict(wrap(layers[2]).state_dict())
        with pytest.raises(ValueError, match="another rank's"):
            wrap(layers[2]).set_state_dict(wrap(layers[3]).state_dict())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"parallel": "tensor"}, "parallel must be the same"),
        ({"weight_format": "int8"}, "weight_format must be the same"),
        ({"router": paddle.ones([3, 64], device="cpu")}, "checksum must be the same"),
        ({"parallel": "pipeline"}, "parallel must be 'expert' or 'tensor'"),
        ({"down": None}, "down must be a paddle.Tensor"),
    ],
)
def test_one_odd_rank_fails_them_all(change, message):
    groups, usual = played_groups(2), constructor_arguments(SMALL) | {"parallel": "expert"}
    errors = play(
        groups, lambda rank: FusedMoE.from_weights(SMALL, **usual | (change if rank else {}), group=groups[rank])
    )
    assert all(isinstance(error, Exception) and message in str(error) for error in errors), errors


def test_a_capture_needs_a_capacity(monkeypatch):
    groups, layers = ranks_of(UNEVEN, "expert", 2)
    monkeypatch.setattr(paddle.base.core, "is_cuda_graph_capturing", lambda: True)
    for error in play(groups, lambda rank: layers[rank](tokens(UNEVEN, 2))):
        assert "capacity must be given while a CUDA graph is captured" in str(error)


def test_bad_groups_and_capacities_are_refused():
    x, expert, tensor = tokens(SCARCE, 3), *(ranks_of(SCARCE, parallel, 2)[1][0] for parallel in MODES)
    outside = paddle.distributed.communication.group.Group(-1, 1, [1, 2])
    for call, error, message in [
        (lambda: FusedMoE(SCARCE, parallel="expert"), ValueError, "init_parallel_env"),
        (lambda: FusedMoE(SCARCE, group=[0, 1], parallel="expert"), TypeError, "group must come from"),
        (lambda: FusedMoE(SCARCE, group=outside, parallel="expert"), ValueError, "must have this process"),
        (lambda: expert(x, capacity=2), ValueError, "x has 3 tokens, but capacity is 2"),
        (lambda: expert(x, capacity=0), ValueError, "capacity must be from 1"),
        (lambda: expert(x, capacity=4.0), TypeError, "capacity must be an int"),
        (lambda: tensor(x, capacity=4), ValueError, "capacity must be None"),
        (lambda: whole_layer(SCARCE)(x, capacity=4), ValueError, "capacity must be None"),
        (lambda: paddle.jit.to_static(paddle.nn.Sequential(tensor), full_graph=True)(x), ValueError, "static graph"),
    ]:
        with pytest.raises(error, match=message):
            call()


@pytest.mark.gpu
@pytest.mark.parametrize("payload", Payload)
@pytest.mark.parametrize(
    ("hidden", "count", "choices", "experts", "size", "capacity", "dtype"),
    [(656, 1100, 9, 50, 7, 0, "bfloat16"), (128, 5, 32, 100, 40, 8, "float16"), (16, 40, 2, 3, 70, 0, "float32")],
)
def test_message_kernels_equal_their_references(gpu, payload, hidden, count, choices, experts, size, capacity, dtype):
    config, layout = MoEConfig(hidden, 16, experts, choices), message_layout(payload, hidden, choices)
    x, (ids, weights) = tokens(config, count, dtype), random_routing(config, count)
    inputs, rest = (x, (ids * 3 - experts).astype("int32"), weights), (layout, experts, size, capacity)
    messages, counts, places = call_kernel("pack_messages", *(tensor.to(gpu) for tensor in inputs), *rest)
    expected = reference.pack_messages(*inputs, *rest)
    assert_same_bits(counts, expected[1])
    assert_same_bits(places, expected[2])
    actual, wanted = messages.numpy()[: len(expected[0])], expected[0].numpy()
    routing, used = slice(layout.ids, layout.ids + 8 * choices), places.numpy()[places.numpy() >= 0]
    np.testing.assert_array_equal(actual[:, routing], wanted[:, routing])
    np.testing.assert_array_equal(actual[used, : layout.ids], wanted[used, : layout.ids])

    replies = tokens(config, len(wanted), seed=3)
    for addend in (None, x):
        summed = call_kernel("add_replies", replies.to(gpu), places, None if addend is None else x.to(gpu), x)
        assert_same_bits(summed, reference.add_replies(replies, expected[2], addend, x))


@pytest.mark.gpu
def test_a_fixed_capacity_is_captured_in_a_graph(gpu, monkeypatch):
    monkeypatch.setattr(collectives, "all_to_all", lambda rows, *_: rows)  # as if all ranks were alike
    layer, x = ranks_of(UNEVEN, "expert", 8, gpu)[1][0], tokens(UNEVEN, 6).to(gpu)
    paddle.set_device(gpu)
    layer(x, capacity=8)
    with timing.captured([lambda: layer(x, capacity=8)]) as (graph, (y,)):
        x.copy_(tokens(UNEVEN, 6, seed=5).to(gpu), True)
        graph.replay()
        assert_same_bits(y, layer(x, capacity=8))
