"""Every weight format through `paddle.save` and `set_state_dict`, inside a parent."""

import paddle
import pytest
from moe_cases import RAGGED, assert_same_bits, float_weights, tensor, tokens

from paddle_moe import FusedMoE, timing
from paddle_moe.formats import FORMATS


def make_model(name, device, seed):
    weights = dict(float_weights(RAGGED, seed))
    if FORMATS[name].calibrated:
        weights["activation_scales"] = tensor([(7 + seed) / 2688, (5 + seed) / 2688], "float32")
    weights = {key: value.to(device) for key, value in weights.items()}
    return paddle.nn.Sequential(FusedMoE.from_weights(RAGGED, **weights, weight_format=name))


@pytest.mark.parametrize("name", FORMATS)
def test_a_saved_model_comes_back_bit_for_bit(tmp_path, device, name):
    source, x = make_model(name, device, 0), tokens(RAGGED, 5).to(device)
    paddle.save(source.state_dict(), str(tmp_path / "saved"))
    paddle.set_device(device)
    for as_numpy in (False, True):
        target = paddle.nn.Sequential(FusedMoE(RAGGED, name))
        assert target.set_state_dict(paddle.load(str(tmp_path / "saved"), return_numpy=as_numpy)) == ([], [])
        for key, value in source.state_dict().items():
            assert_same_bits(target.state_dict()[key], value)
        assert_same_bits(target(x), source(x))


@pytest.mark.gpu
@pytest.mark.parametrize("name", FORMATS)
def test_a_captured_graph_follows_loaded_weights(gpu, name):
    model, other, x = make_model(name, gpu, 0), make_model(name, gpu, 1), tokens(RAGGED, 5).to(gpu)
    paddle.set_device(gpu)
    with timing.captured([lambda: model(x)]) as (graph, (y,)):
        model.set_state_dict(other.state_dict())
        graph.replay()
        assert_same_bits(y, other(x))
