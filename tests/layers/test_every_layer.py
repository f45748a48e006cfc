"""Every layer that holds weights, in every format, as a part of a Paddle model."""

import copy
import functools
import itertools

import paddle
import pytest
from paddle.amp.auto_cast import amp_initialize

from paddle_moe import timing
from paddle_moe.formats import CODE_TYPES, FORMATS
from tests.equipment.layer_kinds import CONFIG, KINDS, assert_holds, blank, filled, parent_of, state_of
from tests.equipment.moe_cases import array, assert_matches, float_weights, tokens
from tests.equipment.op_checks import assert_same_bits

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.parametrize("kind", KINDS)]


def load(layer, state, through_parent):
    if through_parent:
        return parent_of(layer).set_state_dict({f"1.0.{name}": value for name, value in state.items()})
    return layer.set_state_dict(state)


@pytest.mark.parametrize("as_numpy", [False, True])
@pytest.mark.parametrize("through_parent", [False, True])
def test_saving_and_loading_keep_every_bit(tmp_path, device, kind, through_parent, as_numpy):
    wrap, target = parent_of if through_parent else lambda layer: layer, blank(kind, device)
    paddle.save(wrap(filled(kind, device)).state_dict(), str(tmp_path / "saved"))
    addresses = [buffer.data_ptr() for buffer in target.buffers()]
    assert wrap(target).set_state_dict(paddle.load(str(tmp_path / "saved"), return_numpy=as_numpy)) == ([], [])
    assert [buffer.data_ptr() for buffer in target.buffers()] == addresses
    assert_holds(target, kind, device)
    if kind in FORMATS:
        assert_same_bits(target.state_dict()["gate.weight"], float_weights(CONFIG)["router"])


@pytest.mark.parametrize("dtype", CODE_TYPES)
def test_codes_are_reinterpreted(device, kind, dtype):
    layer, state = blank(kind, device), state_of(kind)
    assert paddle.float8_e4m3fn not in [value.dtype for value in state.values()]
    load(
        layer, {name: value.view(dtype) if value.dtype in CODE_TYPES else value for name, value in state.items()}, True
    )
    assert_holds(layer, kind, device)


@pytest.mark.parametrize("through_parent", [False, True])
def test_a_wrong_state_dict_raises_and_changes_nothing(device, kind, through_parent):
    layer, state = filled(kind, device), state_of(kind, 1)
    for name, value in state.items():
        others = {key: state[key] for key in state if key != name}
        wrong = value[:-1], value.unsqueeze(0), value.astype("int32")
        for faulty in others, *(state | {name: each} for each in wrong):
            with pytest.raises((ValueError, TypeError, RuntimeError), match=name):
                load(layer, faulty, through_parent)
    assert_holds(layer, kind, device)


@pytest.mark.parametrize("through_parent", [False, True])
def test_another_format_s_state_dict_raises(kind, through_parent):
    layer = filled(kind, "cpu")
    # Power-of-two scales are scales like any other.
    for other in [other for other in FORMATS if other != kind and (kind, other) != ("fp8", "fp8_ue8m0")]:
        own, given = set(state_of(kind)), set(state_of(other))
        if through_parent and ((given - own == {"activation_scales"} and own < given) or not own & given):
            # A parent shows a child only the names that it has, and returns the others.
            assert len(load(blank(kind, "cpu"), state_of(other), True)[1]) == len(given - own)
            continue
        with pytest.raises((ValueError, TypeError, RuntimeError)):
            load(layer, state_of(other, 1), through_parent)
    assert_holds(layer, kind, "cpu")


def test_casts_leave_the_weights_alone(device, kind):
    layer = filled(kind, device)
    for model, cast in itertools.product(
        (layer, parent_of(layer)),
        (
            lambda model: model.to(dtype="float16"),
            lambda model: model.to(device, "bfloat16"),
            lambda model: model.astype("bfloat16"),
            lambda model: model.float(),
            lambda model: model.float16(),
            lambda model: model.bfloat16(),
            lambda model: amp_initialize([model], "bfloat16", None),
        ),
    ):
        cast(model)
        assert_holds(layer, kind, device)


def test_a_layer_is_made_alike_under_any_default_dtype(device, kind):
    state_of(kind)
    paddle.set_default_dtype("bfloat16")
    try:
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            layer = filled(kind, device)
    finally:
        paddle.set_default_dtype("float32")
    assert_holds(layer, kind, device)


def test_float32_is_rounded_to_bf16_for_the_products_and_comes_back_as_float32(device, kind):
    layer, x = filled(kind, device), tokens(CONFIG, 5, "float32")
    x, rounded = x.to(device), x.astype("bfloat16").astype("float32").to(device)
    assert layer(x).dtype == paddle.float32
    if kind in FORMATS:
        layer = functools.partial(layer.experts, topk_ids=layer.route(x)[0], topk_weights=layer.route(x)[1])
    assert_same_bits(layer(x), layer(rounded))


def test_a_saved_program_loads(tmp_path, kind):
    model, x = parent_of(filled(kind, "cpu")), tokens(CONFIG, 5, "float32")
    paddle.jit.save(model, str(tmp_path / "model"), [paddle.static.InputSpec([None, 144], "float32")])
    assert_matches(array(paddle.jit.load(str(tmp_path / "model"))(x)), array(model(x)))


def test_a_copy_has_weights_of_its_own(device, kind):
    layer = filled(kind, device)
    twin = copy.deepcopy(parent_of(layer))[1][0]
    layer.set_state_dict(state_of(kind, 1))
    assert_holds(twin, kind, device)


@pytest.mark.gpu
def test_a_move_chooses_the_backend_again(gpu, kind):
    layer = filled(kind, "cpu")
    for device in gpu, "cpu":
        parent_of(layer).to(device, "bfloat16")
        assert layer.backend == blank(kind, device).backend
        assert_holds(layer, kind, device)


@pytest.mark.gpu
@pytest.mark.parametrize("count", [2, 77])
def test_a_captured_graph_follows_loaded_weights(gpu, kind, count):
    layer, other, x = filled(kind, gpu), filled(kind, gpu, 1), tokens(CONFIG, count).to(gpu)
    paddle.set_device(gpu)
    with timing.captured([lambda: layer(x)]) as (graph, (y,)):
        load(layer, other.state_dict(), True)
        graph.replay()
        assert_same_bits(y, other(x))
    assert_same_bits(layer(x), other(x))
