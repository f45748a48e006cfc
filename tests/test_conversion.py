"""`convert`, and the checkpoints that PaddleFormers writes."""

import copy
from types import SimpleNamespace

import numpy as np
import paddle
import pytest
import torch

from paddle_moe import FusedMoE, convert
from tests.equipment.checkpoint_cases import make_model, read_tensors, run_tool
from tests.equipment.moe_cases import QWEN, float_weights, make_layer, tokens
from tests.equipment.op_checks import assert_same_bits


@pytest.fixture(scope="module")
def ernie(tmp_path_factory):
    """A model that `transformers` saved, after PaddleFormers has been through format_tools/check_convert.py."""
    folder, model, ids = tmp_path_factory.mktemp("ernie"), make_model("ernie4_5_moe"), torch.randint(1, 32, (2, 24))
    model.save_pretrained(folder)
    np.savez(folder / "logits.npz", ids=ids.numpy(), logits=model(ids).logits.numpy())
    options = ["-q", "--tb=short", "--show-capture=no", "--disable-warnings", "--noconftest", "-p", "no:cacheprovider"]
    variables = {"ERNIE": str(folder), "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run_tool("paddleformers", "-m", "pytest", *options, "check_convert.py", **variables)
    return folder


@pytest.mark.parametrize(("layout", "down_shape"), [("paddle", (144, 128)), ("mixed", (128, 144))])
def test_paddleformers_converts_its_models_and_writes_checkpoints_that_load(ernie, layout, down_shape):
    tensors = read_tensors(ernie / layout)
    assert tensors["model.layers.1.mlp.experts.0.up_gate_proj.weight"].shape == (128, 288)
    assert tensors["model.layers.1.mlp.experts.0.down_proj.weight"].shape == down_shape
    layer, expected = FusedMoE.from_pretrained(ernie / layout, 1), FusedMoE.from_pretrained(ernie, 1)
    assert layer.config == expected.config
    for name, value in expected.state_dict().items():
        assert_same_bits(layer.state_dict()[name], value)


class Qwen3MoeSparseMoeBlock(paddle.nn.Layer):
    """Holds bf16 weights as its namesake does, for machines without PaddleFormers."""

    def __init__(self, device):
        super().__init__()
        sizes = {"hidden_size": QWEN.hidden_size, "moe_intermediate_size": QWEN.intermediate_size}
        routing = {"num_experts": QWEN.num_experts, "num_experts_per_tok": QWEN.top_k, "norm_topk_prob": True}
        self.config = SimpleNamespace(**sizes, **routing)
        self.gate, self.experts = paddle.nn.Layer(), paddle.nn.Layer()
        weights = {name: value.mT.contiguous() for name, value in float_weights(QWEN).items() if value.ndim > 1}
        self.gate.weight, self.experts.gate_up_proj, self.experts.down_proj = (
            paddle.nn.Parameter(weights[name].to(device)) for name in ("router", "gate_up", "down")
        )


def test_a_block_is_replaced_on_its_own_device(device):
    model, x = paddle.nn.Sequential(Qwen3MoeSparseMoeBlock(device)), tokens(QWEN, 9).to(device)
    expected = make_layer(QWEN, device, selection_bias=paddle.zeros([QWEN.num_experts]))
    assert convert(model)["0"].backend == expected.backend
    y, logits = model(x)
    assert_same_bits(y, expected(x))
    assert logits.shape == [9, QWEN.num_experts]


def converted(device, gain=1):
    """A model, and its former state dict."""
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 6).to(device), Qwen3MoeSparseMoeBlock(device))
    for parameter in model.parameters():
        parameter.set_value((parameter.detach() * gain).to(device))
    former = model.state_dict()
    convert(model)
    return model, former


def test_new_weights_are_written_in_place(device):
    (model, _), (trainer, former), x = converted(device), converted(device, -2), tokens(QWEN, 9).to(device)
    twin, tensors = copy.deepcopy(model), [*model.parameters(), *model.buffers()]
    addresses = [tensor.data_ptr() for tensor in tensors]
    twin.load_weights({"0.weight": former["0.weight"]})
    assert (model[0].weight != twin[0].weight).any()
    for name, tensor in former.items():
        model.load_weights([(name, tensor.astype("float32").cpu())])
    assert [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())] == addresses
    for actual, expected in zip([*model[1](x), model[0].weight], [*trainer[1](x), trainer[0].weight], strict=True):
        assert_same_bits(actual, expected)


@pytest.mark.parametrize(
    ("name", "value", "message"),
    [
        ("1.router_terms", 1.0, "no weight named"),
        ("1.experts.down_proj", 1.0, "down_proj must have shape"),
        ("0.weight", 1.0, "0.weight must have shape"),
        ("0.bias", float("nan"), "0.bias must be finite"),
    ],
)
def test_wrong_new_weights_change_nothing(name, value, message):
    (model, _), (_, former), wrong = converted("cpu"), converted("cpu", -2), {name: paddle.full([6], value)}
    before = {key: tensor.clone() for key, tensor in model.state_dict().items()}
    with pytest.raises(ValueError, match=message):
        model.load_weights(wrong if "finite" in message else former | wrong)
    for key, tensor in model.state_dict().items():
        assert_same_bits(tensor, before[key])


def test_a_block_that_is_not_finite_stops_it_before_any_is_replaced():
    model = paddle.nn.Sequential(Qwen3MoeSparseMoeBlock("cpu"), Qwen3MoeSparseMoeBlock("cpu"))
    weight = model[1].experts.down_proj
    weight.set_value(paddle.full_like(weight, float("inf")))
    with pytest.raises(ValueError, match=r"1: experts\.down_proj must be finite"):
        convert(model, "nvfp4")
    assert isinstance(model[0], Qwen3MoeSparseMoeBlock)


def test_other_models_are_refused():
    model = paddle.nn.Sequential(paddle.nn.Linear(4, 4))
    with pytest.raises(ValueError, match="nothing to convert: Sequential holds no Ernie4_5_MoeSparseMoeBlock or"):
        convert(model)
    with pytest.raises(ValueError, match=r"weight_format must be .*, not 'nvfp4_w4a4'"):
        convert(model, "nvfp4_w4a4")
    with pytest.raises(TypeError, match=r"model must be a paddle\.nn\.Layer, not Linear"):
        convert(torch.nn.Linear(4, 4))
    model.is_fleet = True
    with pytest.raises(ValueError, match="Sequential is a PaddleFleet model"):
        convert(model)
