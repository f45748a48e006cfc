"""What users stored with an earlier release opens whole, and gives what it gave then."""

from pathlib import Path

import numpy as np
import paddle
import pytest

from paddle_moe import FP8Linear, FusedMoE
from tests.checkpoints.stored.write import CONFIG, FORMATS, MODELS
from tests.equipment.moe_cases import array, assert_matches
from tests.equipment.op_checks import assert_same_bits

RELEASE = Path(__file__).with_name("stored") / "0.1.0"


def assert_same_outputs(layer, name, width):
    with np.load(RELEASE / "outputs.npz") as outputs:
        assert_matches(array(layer(paddle.to_tensor(outputs["x"][:, :width].copy()))), outputs[name])


@pytest.mark.parametrize("name", [*FORMATS, "linear"])
def test_a_state_dict(device, name):
    state = paddle.load(str(RELEASE / f"{name}.pdparams"))
    paddle.set_device(device)
    layer = FP8Linear(144, 136) if name == "linear" else FusedMoE(CONFIG, name)
    assert layer.set_state_dict(state) == ([], [])
    for key, value in state.items():
        assert_same_bits(layer.state_dict()[key], value)
    assert_same_outputs(layer, name, 144)


@pytest.mark.parametrize("weight_format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("model_type", MODELS)
def test_a_checkpoint_that_quantize_wrote(device, model_type, weight_format):
    paddle.set_device(device)
    layer = FusedMoE.from_pretrained(RELEASE / f"{model_type}-{weight_format}", 0)
    assert layer.weight_format == weight_format
    assert_same_outputs(layer, f"{model_type}-{weight_format}", 16)
