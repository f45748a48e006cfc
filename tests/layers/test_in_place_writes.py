"""Loaders write into the tensors of a state dict, and engines into those that they gave to `from_quantized`."""

import copy
import gc
import weakref

import paddle
import pytest

from paddle_moe import FusedMoE, timing
from paddle_moe.formats import FORMATS, Experts
from tests.equipment.layer_kinds import CONFIG, KINDS, assert_holds, filled, parent_of, state_of
from tests.equipment.moe_cases import ERNIE, make_layer, tokens
from tests.equipment.op_checks import assert_same_bits

pytestmark = pytest.mark.cpu_kernels
every_kind = pytest.mark.parametrize("kind", KINDS)


def swap(new, old):
    old._clear_data()
    new._share_buffer_to(old)


WRITES = {
    "assign": paddle.assign,
    "copy_": lambda new, old: old.copy_(new, True),
    "set_value": lambda new, old: old.set_value(new),
    "swap": swap,
}


def write(state, kind, device, how="assign"):
    for name, value in state_of(kind, 1).items():
        WRITES[how](value.clone().to(device), state[name])


@every_kind
@pytest.mark.parametrize("kept", [False, True])
def test_paddle_s_distributed_loader(tmp_path, kind, kept):
    layer = filled(kind, "cpu")
    paddle.distributed.save_state_dict(parent_of(filled(kind, "cpu", 1)).state_dict(), str(tmp_path))
    state = parent_of(layer).state_dict()
    paddle.distributed.load_state_dict(state, str(tmp_path))
    if not kept:
        del state
    x = tokens(CONFIG, 5)
    assert_same_bits(layer(x), filled(kind, "cpu", 1)(x))


@every_kind
@pytest.mark.parametrize("how", WRITES)
def test_every_way_of_writing_reaches_the_layer(device, kind, how):
    layer, x = filled(kind, device), tokens(CONFIG, 5).to(device)
    state = layer.state_dict()
    layer(x)
    write(state, kind, device, how)
    assert_same_bits(layer(x), filled(kind, device, 1)(x))
    assert_holds(layer, kind, device, 1)


@pytest.mark.parametrize("kind", ["nvfp4"])
def test_a_copy_or_a_new_state_dict_has_what_was_written(device, kind):
    for use in copy.deepcopy, lambda layer: layer:
        layer = filled(kind, device)
        state = layer.state_dict()
        write(state, kind, device)
        assert_holds(use(layer), kind, device, 1)


@every_kind
def test_a_state_dict_follows_the_layer_whole(device, kind):
    layer = filled(kind, device)
    state = layer.state_dict()
    layer.set_state_dict(state_of(kind, 1))
    for name, value in state_of(kind, 1).items():
        assert_same_bits(state[name], value)


def test_a_refused_write_fails_every_call_until_the_layer_is_loaded_again():
    layer = filled("int8", "cpu")
    layer.state_dict()["down_proj_weight_scale"][0, 0] = float("inf")
    for _ in range(2):
        with pytest.raises(ValueError, match="down_proj_weight_scale must be finite"):
            layer(tokens(CONFIG, 1))
    layer.set_state_dict(state_of("int8"))
    assert_holds(layer, "int8", "cpu")


def test_dropped_state_dicts_and_layers_are_freed_at_once():
    layer = filled("fp8", "cpu")
    gc.disable()
    try:
        layer.state_dict()
        assert not layer._watches
        state, alive = layer.state_dict(), weakref.ref(layer)
        del layer
        assert alive() is None and state
    finally:
        gc.enable()


@pytest.mark.gpu
@every_kind
def test_a_captured_graph_sees_writes_once_the_state_dict_is_dropped(gpu, kind):
    layer, other, x = filled(kind, gpu), filled(kind, gpu, 1), tokens(CONFIG, 2).to(gpu)
    paddle.set_device(gpu)
    with timing.captured([lambda: layer(x)]) as (graph, (y,)):
        write(layer.state_dict(), kind, gpu)
        graph.replay()
        assert_same_bits(y, other(x))


def engine_tensors(device, seed):
    """The routed experts', the router, its bias as a row, and the shared expert's."""
    state, names = make_layer(ERNIE, seed=seed).state_dict(), Experts.names(FORMATS["fp8"])
    tensors = [*(state[name] for name in names), state["gate.weight"], state["gate.e_score_correction_bias"][None]]
    tensors = [each.clone().to(device) for each in tensors + [state[f"shared_experts.{name}"] for name in names]]
    return [each.view("float8_e4m3fn") if each.dtype == paddle.uint8 else each for each in tensors]


def on_engine(tensors, backend="auto"):
    return FusedMoE.from_quantized(ERNIE, *tensors[:6], tensors[6:], backend)


@pytest.mark.parametrize("backend", ["auto", "reference"])
def test_a_layer_follows_an_engine_s_swap_and_later_writes(device, backend):
    engine, x = engine_tensors(device, 0), tokens(ERNIE, 5).to(device)
    layer = on_engine([each.detach() for each in engine], backend)
    for new, old in zip(engine_tensors(device, 1), engine, strict=True):
        swap(new, old)
    assert_same_bits(layer(x), on_engine(engine_tensors(device, 1), backend)(x))
    for index in 0, 1, 6, 7:
        engine[index].copy_(engine_tensors(device, 0)[index], True)
    assert_same_bits(layer(x), on_engine(engine, backend)(x))


def test_an_engine_can_free_its_experts():
    engine = engine_tensors("cpu", 0)
    layer = on_engine(engine)
    engine[2]._clear_data()
    assert not layer.down_proj_weight._is_initialized()
    with pytest.raises((RuntimeError, TypeError, ValueError)):
        layer(tokens(ERNIE, 1))


def test_engine_tensors_that_would_need_a_copy_are_refused():
    engine = engine_tensors("cpu", 0)
    scale = engine[1]
    shifted = paddle.concat([paddle.zeros([1]), scale.flatten()])[1:].reshape(scale.shape)
    for wrong in scale.astype("bfloat16"), scale.mT.clone().mT, shifted:
        with pytest.raises((TypeError, ValueError), match="gate_up_scale"):
            on_engine([engine[0], wrong, *engine[2:]])


def test_a_static_graph_takes_an_engine_s_tensors():
    model, x = parent_of(on_engine(engine_tensors("cpu", 0), "reference")), tokens(ERNIE, 3, "float32")
    expected = model(x)
    assert paddle.allclose(paddle.jit.to_static(model, full_graph=True)(x), expected, atol=1e-5)
