"""Weights that are not finite are refused, however they reach a layer."""

import numpy as np
import paddle
import pytest

from paddle_moe import FP8Linear, FusedMoE
from paddle_moe.backends.finite import check_all_finite, check_finite
from paddle_moe.checks import FLOAT_TYPES
from paddle_moe.formats import FORMATS, Experts
from tests.equipment.layer_kinds import CONFIG, KINDS, assert_holds, filled, state_of
from tests.equipment.moe_cases import ERNIE, array, float_weights, make_layer, tensor, tokens

every_value = pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])


def spoilt(values, value):
    changed = array(values)
    changed.flat[-1] = value
    return tensor(changed, values.dtype)


@every_value
@pytest.mark.parametrize("weight_format", FORMATS)
def test_from_weights(device, weight_format, value):
    for name in "router", "gate_up", "down", "shared_gate_up", "shared_down":
        with pytest.raises(ValueError, match="must be finite"):
            make_layer(CONFIG, device, 0, weight_format, **{name: spoilt(float_weights(CONFIG)[name], value)})


@every_value
@pytest.mark.parametrize("name", ["weight", "bias"])
def test_from_linear(device, name, value):
    linear = paddle.nn.Linear(16, 8)
    getattr(linear, name).set_value(spoilt(getattr(linear, name), value))
    with pytest.raises(ValueError, match="must be finite"):
        FP8Linear.from_linear(linear.to(device))


@pytest.mark.parametrize("kind", KINDS)
def test_state_dicts(device, kind):
    layer, state = filled(kind, device), state_of(kind, 1)
    wrong = {name: spoilt(value, np.nan) for name, value in state.items() if value.dtype in FLOAT_TYPES}
    if "nvfp4" in kind:
        name = next(name for name in state if name.endswith("weight_scale"))
        wrong[name] = paddle.full_like(state[name], 0x7F)
    for name, value in wrong.items():
        with pytest.raises(ValueError, match=f"{name} must be finite"):
            layer.set_state_dict(state | {name: value})
    assert_holds(layer, kind, device)


@pytest.mark.parametrize("count", [1, 40])
@pytest.mark.parametrize("name", ["up_gate_proj_weight", "down_proj_weight"])
def test_a_nan_among_a_state_dict_s_fp8_codes_shows_in_the_results(device, name, count):
    layer, state = make_layer(ERNIE, device), make_layer(ERNIE).state_dict()
    codes = state[name].numpy()
    codes[:, 3, 5] = 0x7F
    layer.set_state_dict(state | {name: codes})
    assert np.isnan(array(layer(tokens(ERNIE, count).to(device)))).any(1).all()


def test_an_engine_s_scales():
    state = make_layer(ERNIE).state_dict()
    routed, shared = (
        [state[prefix + name] for name in Experts.names(FORMATS["fp8"])] for prefix in ("", "shared_experts.")
    )
    with pytest.raises(ValueError, match="down_proj_weight_scale_inv must be finite"):
        FusedMoE.from_quantized(ERNIE, *routed[:3], spoilt(routed[3], np.nan), shared=shared)


def test_a_bias_of_minus_infinity_bars_an_expert(device):
    layer = make_layer(CONFIG, device, selection_bias=spoilt(float_weights(CONFIG)["selection_bias"], -np.inf))
    assert set(layer.route(tokens(CONFIG, 50).to(device))[0].numpy().flat) == {0, 1, 2}


@pytest.mark.parametrize("dtype", FLOAT_TYPES)
@pytest.mark.parametrize("shape", [(2, 20000, 32), (3, 100, 4112)])
def test_large_weights_are_checked_throughout(device, dtype, shape):
    values = np.full(shape, -60000, np.float32)
    check_finite("w", tensor(values, dtype).to(device))
    for index, value in (0, np.nan), (values.size // 2 + 21, np.inf), (-1, -np.inf), (-1, np.nan):
        changed = values.copy()
        changed.flat[index] = value
        with pytest.raises(ValueError, match="w must be finite"):
            check_finite("w", tensor(changed, dtype).to(device))


@pytest.mark.parametrize("bad", [0, 127, 128, 299])
def test_the_first_bad_tensor_among_many_is_named(device, bad):
    arrays = [np.ones(1 + 37 * index % 500, np.float32) for index in range(300)]
    arrays[bad][-1] = arrays[-1][0] = np.nan
    tensors = {f"w{at}": tensor(values, FLOAT_TYPES[at % 3]).to(device) for at, values in enumerate(arrays)}
    with pytest.raises(ValueError, match=f"w{bad} must be finite"):
        check_all_finite(tensors)
