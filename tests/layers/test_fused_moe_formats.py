"""The same layer tests for every weight format on every backend."""

import dataclasses

import numpy as np
import paddle
import pytest

from paddle_moe import FusedMoE, MoEConfig, timing
from paddle_moe.formats import FORMATS, Experts
from tests.equipment.moe_cases import (
    DEEPSEEK,
    ERNIE,
    QWEN,
    array,
    assert_forward_matches,
    assert_matches,
    float_weights,
    make_layer,
    own_backend,
    random_routing,
    shared_layer,
    tensor,
    tokens,
)
from tests.equipment.op_checks import assert_same_bits

KERNELS = [pytest.param(name, marks=pytest.mark.gpu) for name in ("auto", "portable")]
every_format = pytest.mark.parametrize("name", FORMATS)
on_kernels = pytest.mark.parametrize("backend", KERNELS)
everywhere = pytest.mark.parametrize("backend", ["reference", *KERNELS])
# One count for each loop and tile; see test_the_counts_reach_every_plan.
COUNTS = [1, 3, 77, 150, 300]
UNEVEN = MoEConfig(400, 144, 6, 2, renormalize=False, shared_intermediate_size=272, swiglu_limit=1.5)
SMALL = MoEConfig(144, 48, 4, 2, shared_intermediate_size=160)


@pytest.fixture
def place(request, backend):
    return "cpu" if backend == "reference" else request.getfixturevalue("gpu")


def test_the_counts_reach_every_plan(kernels):
    def plans(name, portable):
        found = (
            kernels.moe_plan(count, 2, 6, 400, 144, 272, FORMATS[name].encoding, portable, 132) for count in COUNTS
        )
        return {(plan["loop"], plan["tile_rows"]) for plan in found}

    assert plans("nvfp4", False) == {("stream", 8), *(("packed_gemm", rows) for rows in (64, 104, 144))}
    assert plans("bf16", False) == {("stream", 8), *(("packed_gemm", rows) for rows in (64, 104, 288))}
    assert plans("nvfp4", True) == {("stream", 8), ("portable", 64)}


@on_kernels
@every_format
def test_forward_matches_the_reference(gpu, name, backend):
    chosen = shared_layer(UNEVEN, gpu, weight_format=name, backend=backend).backend
    assert chosen == (own_backend(gpu, name) if backend == "auto" else backend)
    for count in COUNTS:
        assert_forward_matches(UNEVEN, tokens(UNEVEN, count), gpu, name, backend)
    for count, dtype in [(2, "float16"), (20, "float16"), (20, "float32")]:
        assert_forward_matches(UNEVEN, tokens(UNEVEN, count, dtype), gpu, name, backend)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["bf16", "bf12", "fp8", "fp8_channel"])
@pytest.mark.parametrize(("hidden", "width"), [(400, 144), (720, 304)], ids=["even panels", "odd panels"])
def test_pairs_of_blocks_give_the_bits_of_single_ones(gpu, name, hidden, width):
    """The experts' rows fill less than a block, one block and one pair, and need a second pair and a second run."""
    rows = [1, 8, 9, 144, 145, 288, 289, 2116, *[0] * 24]
    config, ids = MoEConfig(hidden, width, len(rows), 2), np.repeat(range(len(rows)), rows)
    layer, count = make_layer(config, gpu, weight_format=name), len(ids) // 2
    ids = np.random.default_rng(0).permutation(ids).reshape(count, 2)
    inputs = [tokens(config, count), paddle.to_tensor(ids), random_routing(config, count)[1]]
    parts = [layer.experts(*(each[at : at + 200].to(gpu) for each in inputs)) for at in range(0, count, 200)]
    whole = layer.experts(*(each.to(gpu) for each in inputs))
    np.testing.assert_array_equal(array(whole), np.concatenate([array(part) for part in parts]))


@on_kernels
@every_format
def test_unusual_shapes(gpu, name, backend):
    for config in (
        MoEConfig(16, 16, 1, 1),
        MoEConfig(2880, 192, 3, 2),
        MoEConfig(48, 2304, 3, 1, shared_intermediate_size=48),
    ):
        for count in (1, 5, 40):
            assert_forward_matches(config, tokens(config, count), gpu, name, backend)


@pytest.mark.gpu
def test_the_portable_router(gpu):
    for config, count in [(DEEPSEEK, 700), (MoEConfig(2064, 16, 130, 4), 3)]:
        assert_forward_matches(config, tokens(config, count, "float16"), gpu, "bf16", "portable")


@on_kernels
@pytest.mark.parametrize("name", [name for name, kind in FORMATS.items() if kind.packed and not kind.calibrated])
def test_every_tile_width_gives_a_row_the_same_bits(gpu, name, backend):
    layer, x = shared_layer(SMALL, gpu, weight_format=name, backend=backend), tokens(SMALL, 2500)
    weights = paddle.ones([2500, 1], "float32")

    def first_rows(count):
        ids = paddle.to_tensor(np.where(np.arange(2500) < count, 1, -1)[:, None])
        return array(layer.experts(x.to(gpu), ids.to(gpu), weights.to(gpu)))

    whole = first_rows(2500)
    assert_matches(
        whole, array(shared_layer(SMALL, weight_format=name).experts(x, paddle.ones([2500, 1], "int64"), weights))
    )
    for count in range(0, 160, 7):
        np.testing.assert_array_equal(first_rows(count), whole * (np.arange(2500) < count)[:, None])


@on_kernels
@every_format
def test_absent_ids_and_rubbish_rows(gpu, name, backend):
    layer, reference = (
        shared_layer(ERNIE, gpu, weight_format=name, backend=backend),
        shared_layer(ERNIE, weight_format=name),
    )
    for count in (4, 200):
        clean, (ids, weights) = array(tokens(ERNIE, count)), random_routing(ERNIE, count)
        ids = paddle.where(ids > 5, (ids - 7) * 2 - 1, ids) + (ids == 4).astype("int64") * 99
        dirty = clean.copy()
        dirty[1], dirty[2, ::3] = np.nan, np.inf
        first, second = (array(layer.experts(tensor(x).to(gpu), ids.to(gpu), weights.to(gpu))) for x in (clean, dirty))
        assert_matches(first, array(reference.experts(tensor(clean), ids, weights)))
        np.testing.assert_array_equal(np.delete(first, [1, 2], 0), np.delete(second, [1, 2], 0))


@everywhere
@every_format
def test_swiglu_limit(place, name, backend):
    config = MoEConfig(128, 128, 2, 1, shared_intermediate_size=128, swiglu_limit=10)
    gate_up, down = np.repeat([30 / 128, -30 / 128], 128)[:, None].repeat(128, axis=1), np.eye(128)
    weights = np.zeros((2, 128)), [gate_up] * 2, [down] * 2, [0, 0], gate_up, down
    scales = tensor([1 / 2688, 100 / 2688], "float32").to(place) if FORMATS[name].calibrated else None
    layer = FusedMoE.from_weights(config, *(tensor(value).to(place) for value in weights), scales, name, backend)
    for count in (1, 70):  # ue8m0 rounds 100 to 96.
        np.testing.assert_allclose(
            array(layer(tensor(np.ones((count, 128))).to(place))), -192 if "ue8m0" in name else -200, 2**-7
        )


@everywhere
def test_fp16_tokens_do_not_narrow_the_products(place, backend):
    config = MoEConfig(256, 16, 1, 1)
    fills = [0x77, 0x7E, 1e-4] * 2
    specs = Experts.specs(FORMATS["nvfp4"], 1, 256, 16).named().values()
    state = {
        key: paddle.full(spec.shape, fill, spec.dtype).to(place)
        for key, spec, fill in zip(Experts.names(FORMATS["nvfp4"]), specs, fills, strict=True)
    }
    layer = FusedMoE(config, "nvfp4", backend, _state=state)
    for count in (1, 70):
        inputs = (
            paddle.ones([count, 256], "float16"),
            paddle.zeros([count, 1], "int32"),
            paddle.ones([count, 1], "float32"),
        )
        np.testing.assert_allclose(
            array(layer.experts(*(value.to(place) for value in inputs))), 68.8**2 * 16 * 0.2688, 0.02
        )


@everywhere
@every_format
def test_the_state_dict_is_plain_and_loads_through_a_parent(place, tmp_path, name, backend):
    source, x = shared_layer(SMALL, weight_format=name), tokens(SMALL, 5)
    layer = make_layer(SMALL, place, 1, name, backend)
    paddle.save(paddle.nn.Sequential(source).state_dict(), str(tmp_path / "saved"))
    paddle.nn.Sequential(layer).set_state_dict(paddle.load(str(tmp_path / "saved")))
    assert list(layer.state_dict()) == list(source.state_dict())
    for key, value in layer.state_dict().items():
        assert_same_bits(value, source.state_dict()[key])
    assert_matches(array(layer(x.to(place))), array(source(x)))


@pytest.mark.gpu
@every_format
def test_a_move_repacks(gpu, name):
    layer, x = make_layer(SMALL, weight_format=name), tokens(SMALL, 3)
    expected = layer(x)
    assert_matches(array(layer.to(gpu)(x.to(gpu))), array(expected))
    assert_same_bits(layer.to("cpu")(x), expected)


@on_kernels
@every_format
def test_replays_repeat_and_follow_new_weights(gpu, name, backend):
    layer, other = (
        make_layer(SMALL, gpu, 1, name, backend),
        shared_layer(SMALL, gpu, weight_format=name, backend=backend),
    )
    inputs = [tokens(SMALL, count).to(gpu) for count in (2, 77, 700)]
    paddle.set_device(gpu)
    with timing.captured([lambda x=x: layer(x) for x in inputs]) as (graph, outputs):
        layer.set_state_dict(other.state_dict())
        for _ in range(10):
            graph.replay()
        for x, y in zip(inputs, outputs, strict=True):
            assert_same_bits(y, other(x))


@pytest.mark.parametrize(
    "fault",
    ["zeros", "swapped nibbles", "swapped gate and up", "swizzled scales", "inverted scale", "gate's scale for up"],
)
def test_the_tolerances_reject_nvfp4_faults(fault):
    config = dataclasses.replace(QWEN, num_experts=4)
    good, x = shared_layer(config, weight_format="nvfp4"), tokens(config, 8)
    state = {key: value.numpy() for key, value in good.state_dict().items()}
    codes, scales, multipliers = (state[key] for key in Experts.names(FORMATS["nvfp4"])[:3])
    changed = {
        "zeros": (codes * 0, scales, multipliers),
        "swapped nibbles": (codes >> 4 | codes << 4, scales, multipliers),
        "swapped gate and up": tuple(np.roll(value, value.shape[1] // 2, 1) for value in (codes, scales, multipliers)),
        "swizzled scales": (
            codes,
            scales.reshape(-1, 4, 32, 8, 4).transpose(0, 3, 2, 1, 4).reshape(scales.shape),
            multipliers,
        ),
        "inverted scale": (codes, scales, 1 / multipliers),
        "gate's scale for up": (codes, scales, multipliers[:, [0, 0]].copy()),
    }[fault]
    bad = FusedMoE(config, "nvfp4")
    bad.set_state_dict(state | dict(zip(Experts.names(FORMATS["nvfp4"])[:3], changed, strict=True)))
    with pytest.raises(AssertionError), np.errstate(all="ignore"):
        assert_matches(array(bad(x)), array(good(x)))


def test_activation_scales_are_checked_and_the_widest_are_kept():
    def build(scales):
        return FusedMoE.from_weights(
            SMALL, **float_weights(SMALL), activation_scales=scales, weight_format="nvfp4_w4a4"
        )

    assert build(tensor([[1, 4], [2, 3]])).state_dict()["activation_scales"].tolist() == [2, 4]
    for scales, words in [(None, "must be given"), (tensor([1, 0]), "positive"), (tensor([1, 2, 3]), "shape")]:
        with pytest.raises(ValueError, match=f"activation_scales.*{words}"):
            build(scales)


@pytest.mark.parametrize("name", [name for name in FORMATS if name not in ("fp8", "nvfp4")])
def test_to_static(name):
    config = MoEConfig(32, 16, 2, 1)
    layer, x = make_layer(config, weight_format=name), tokens(config, 6, "float32")
    layer.eval()
    with paddle.no_grad():
        expected = array(layer(x))
        static = paddle.jit.to_static(
            layer, [paddle.static.InputSpec([None, 32], "float32")], full_graph=True, backend=None
        )
        np.testing.assert_allclose(array(static(x)), expected, rtol=1e-5, atol=1e-5)
