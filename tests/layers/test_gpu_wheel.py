"""Imitations of what Paddle does only for a GPU place, so that a machine without one shows the same faults."""

import numpy as np
import paddle
import pytest
from paddle.base import framework
from paddle.jit.dy2static.utils import prim_guard

from paddle_moe import FP8Linear, Linear, extension, places
from paddle_moe.layers.quantized import QuantizedLayer
from tests.equipment.layer_kinds import CONFIG, KINDS, assert_holds, blank, filled, parent_of, state_of
from tests.equipment.moe_cases import array, make_layer, tokens
from tests.equipment.op_checks import NamedPlace, assert_same_bits, useless_default_device

pytestmark = pytest.mark.cpu_kernels
every_kind = pytest.mark.parametrize("kind", KINDS)


@pytest.fixture
def copies_as_on_a_full_gpu(monkeypatch):
    """`Tensor.to` then empties its source, and can deadlock unless it is told to block."""
    original = paddle.Tensor._to

    def to(tensor, device, dtype, blocking, *rest):
        assert blocking
        result = original(tensor.detach(), device, dtype, blocking, *rest)
        tensor._clear()
        return result

    return lambda: monkeypatch.setattr(paddle.Tensor, "_to", to)


@every_kind
def test_loading_blocks_and_leaves_its_source_whole(device, kind, copies_as_on_a_full_gpu, monkeypatch):
    layer, source = blank(kind, device), filled(kind, device)
    copies_as_on_a_full_gpu()
    layer.set_state_dict(source.state_dict())
    monkeypatch.undo()
    assert_holds(layer, kind, device)
    assert_holds(source, kind, device)


@pytest.mark.gpu
@every_kind
def test_a_failed_move_off_a_full_gpu_loses_nothing(gpu, kind, copies_as_on_a_full_gpu, monkeypatch):
    def run_out_of_memory(*_):
        raise MemoryError

    layer = filled(kind, gpu)
    copies_as_on_a_full_gpu()
    monkeypatch.setattr(QuantizedLayer, "_adopt", run_out_of_memory)
    with pytest.raises(MemoryError):
        layer.to("cpu")
    monkeypatch.undo()
    assert_holds(layer, kind, gpu)


@every_kind
def test_nothing_is_made_on_the_default_device(kind):
    like, x, state = filled(kind, "cpu"), tokens(CONFIG, 5), state_of(kind)
    expected = like(x)
    linear = paddle.nn.Linear(144, expected.shape[1])
    with useless_default_device():
        if isinstance(like, Linear):
            layer = Linear.from_linear(linear, weight_format=like.weight_format)
        else:
            layer = make_layer(CONFIG, weight_format=kind)
        layer.set_state_dict(state)
        parent_of(layer).to("cpu").state_dict()
        y = layer(x)
    assert_same_bits(y, expected)


@pytest.mark.gpu
@every_kind
def test_a_layer_s_gpu_is_the_default_while_it_is_moved_there(gpu, kind, monkeypatch):
    layer, seen = filled(kind, "cpu"), []
    pack = type(layer)._pack
    monkeypatch.setattr(type(layer), "_pack", lambda *args: seen.append(paddle.get_device()) or pack(*args))
    layer.to(gpu)
    assert seen == [gpu] and paddle.get_device() == "cpu"
    assert {str(buffer.place) for buffer in layer.buffers()} == {f"Place({gpu})"}


@pytest.mark.gpu
def test_a_buffer_on_another_device_is_refused(gpu, monkeypatch):
    layer = filled("FP8Linear", "cpu")
    monkeypatch.setattr(FP8Linear, "_pack", lambda _, state, backend: state | {"bias": state["bias"].cpu()})
    with pytest.raises(ValueError, match=r"bias is on Place\(cpu\)"):
        layer.to(gpu)


def test_pinned_memory_is_refused(monkeypatch):
    monkeypatch.setattr(extension, "_capabilities", {})
    monkeypatch.setattr(extension, "place_of", lambda _: NamedPlace("gpu_pinned"))
    with pytest.raises(ValueError, match="not in pinned memory"):
        extension.capability(paddle.zeros([1]))
    with pytest.raises(ValueError, match="not in pinned memory"):
        places.as_default(NamedPlace("gpu_pinned"))


@pytest.mark.parametrize("kind", ["fp8", "FP8Linear"])
def test_a_static_graph_on_another_device_is_refused(kind, monkeypatch):
    layer = filled(kind, "cpu")
    layer.backend = "sm90"
    monkeypatch.setattr(places, "default_place", lambda: NamedPlace("gpu:1"))
    with pytest.raises(ValueError, match=r"A static graph runs on Place\(gpu:1\)"):
        paddle.jit.to_static(parent_of(layer), full_graph=True)(tokens(CONFIG, 2, "float32"))


@pytest.mark.parametrize("kind", ["fp8", "nvfp4_w4a4", "FP8Linear"])
def test_a_layer_survives_the_decomposition_that_cinn_starts_with(kind):
    model, x = parent_of(filled(kind, "cpu")), tokens(CONFIG, 5, "float32")
    expected = array(model(x))
    with paddle.no_grad(), prim_guard(), framework.flag_guard("FLAGS_prim_enable_dynamic", True):
        actual = array(paddle.jit.to_static(model, full_graph=True, backend=None)(x))
    np.testing.assert_allclose(actual, expected, rtol=0.01, atol=0.01)
