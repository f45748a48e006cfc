"""`convert` on PaddleFormers' own models. tests/test_conversion.py runs this in the `paddleformers` environment."""

import os
import sys
import types
from pathlib import Path

import numpy as np
import paddle
import pytest

# Parts of PaddleFleet that the models import, but do not use on one device.
sys.modules["paddlefleet_ops"] = types.SimpleNamespace(is_deep_ep_available=lambda: False)
sys.modules["paddleformers.transformers.gpt_provider"] = types.SimpleNamespace(GPTModelProvider=object)

from paddleformers.transformers.deepseek_v3 import modeling as deepseek  # noqa: E402
from paddleformers.transformers.ernie4_5_moe import modeling as ernie  # noqa: E402
from paddleformers.transformers.qwen3_moe import modeling as qwen  # noqa: E402

from paddle_moe import FusedMoE, convert  # noqa: E402

SMALL = {
    "vocab_size": 32, "hidden_size": 128, "intermediate_size": 64, "moe_intermediate_size": 48, "num_hidden_layers": 3,
    "num_attention_heads": 2, "num_key_value_heads": 2, "fuse_rms_norm": False, "num_nextn_predict_layers": 0,
    "pad_token_id": None,
}  # fmt: skip
MODELS = {
    "qwen": (qwen.Qwen3MoeForCausalLMDeprecated, {"num_experts": 8, "num_experts_per_tok": 3, "mlp_only_layers": [0]}),
    "deepseek": (deepseek.DeepseekV3ForCausalLM, {
        "n_routed_experts": 8, "num_experts_per_tok": 3, "n_group": 4, "topk_group": 2, "n_shared_experts": 1,
        "first_k_dense_replace": 1, "routed_scaling_factor": 2.5, "q_lora_rank": 16, "kv_lora_rank": 16,
        "rope_scaling": {"type": "yarn", "factor": 1.0, "original_max_position_embeddings": 64, "beta_fast": 32,
                         "beta_slow": 1, "mscale": 1.0, "mscale_all_dim": 1.0},
    }),
    "ernie": (ernie.Ernie4_5_MoeForCausalLM, {"moe_num_experts": 8, "moe_group": "dummy"}),
}  # fmt: skip
IDS = np.random.default_rng(0).integers(1, 32, (2, 24))
# Gate, up, their product and the output are each rounded to bf16, which costs 0.2% or so.
BF16 = 0.01


def make_model(family, seed=0, **changes):
    paddle.seed(seed)
    kind, settings = MODELS[family]
    model = kind(kind.config_class(**(SMALL | settings | changes)))
    for name, value in model.state_dict().items():
        if "norm" not in name:  # Small attention weights leave the logits to the MoE blocks.
            value.set_value(paddle.randn(value.shape) * (0.02 if "bias" in name or "attn" in name else 0.1))
    return model.eval()


def logits(model, ids=IDS):
    with paddle.no_grad():
        return model(input_ids=paddle.to_tensor(ids), return_dict=True).logits.astype("float32").numpy()


def error(actual, expected):
    """Of the median token: rounding changes the routing of a few."""
    return np.median(np.linalg.norm(actual - expected, axis=-1) / np.linalg.norm(expected, axis=-1))


@pytest.mark.parametrize("family", ["qwen", "deepseek"])
@pytest.mark.parametrize("changes", [{"norm_topk_prob": False}, {"norm_topk_prob": True, "fd_fallback": True}])
def test_a_model_keeps_its_logits(family, changes):
    model = make_model(family, **changes)
    expected, replaced = logits(model), convert(model, weight_format="bf16")
    assert [name.split(".")[-2:] for name in replaced] == [["1", "mlp"], ["2", "mlp"]]
    assert all(model.get_sublayer(name) is layer and not layer.training for name, layer in replaced.items())
    assert not any(".experts." in name for name, _ in model.named_parameters())
    assert error(logits(model), expected) < BF16
    layer = next(iter(replaced.values()))
    layer.set_state_dict(layer.state_dict() | {"down_proj_weight": paddle.zeros_like(layer.down_proj_weight)})
    assert error(logits(model), expected) > 5 * BF16


def test_ernie_agrees_with_transformers():
    """Its own block does not run on a CPU. The checkpoint that it saves is for the caller to read."""
    folder = Path(os.environ["ERNIE"])
    config = ernie.Ernie4_5_MoeConfig.from_pretrained(str(folder), moe_group="dummy", num_nextn_predict_layers=0)
    config.fuse_rms_norm = False
    model = ernie.Ernie4_5_MoeForCausalLM.from_pretrained(str(folder), config=config, dtype="float32").eval()
    for name, save_to_hf in [("paddle", False), ("mixed", True)]:
        model.save_pretrained(
            str(folder / name), save_to_hf=save_to_hf, safe_serialization=True, save_checkpoint_format="naive"
        )
    assert list(convert(model, weight_format="bf16")) == ["model.layers.1.mlp"]
    expected = np.load(folder / "logits.npz")
    assert error(logits(model, expected["ids"]), expected["logits"]) < BF16


def test_ernie_s_routing_options_are_obeyed():
    model = make_model("ernie", scoring_func="sigmoid", moe_norm_gate_logits=False, moe_use_aux_free=False)
    config = convert(model)["model.layers.1.mlp"].config
    assert (config.scoring, config.renormalize, config.shared_intermediate_size) == ("sigmoid", False, 96)


def test_qwen_s_block_still_returns_the_router_s_logits():
    model, x = make_model("qwen"), paddle.randn([2, 5, 128])
    _, expected = model.model.layers[1].mlp(x)
    y, router_logits = convert(model)["model.layers.1.mlp"](x)
    assert y.shape == x.shape
    np.testing.assert_allclose(router_logits.numpy(), expected.numpy(), atol=1e-5)


@pytest.mark.parametrize(("weight_format", "bound"), [("fp8", 0.1), ("int8", 0.03), ("nvfp4", 0.25)])
def test_a_converted_model_is_saved_and_loaded(tmp_path, weight_format, bound):
    model, other = make_model("qwen"), make_model("qwen", seed=1)
    expected = logits(model)
    assert {layer.weight_format for layer in convert(model, weight_format).values()} == {weight_format}
    assert error(logits(model), expected) < bound
    convert(other, weight_format)
    paddle.save(model.state_dict(), str(tmp_path / "model.pdparams"))
    other.set_state_dict(paddle.load(str(tmp_path / "model.pdparams")))
    np.testing.assert_array_equal(logits(other), logits(model))


@pytest.mark.parametrize(
    ("family", "changes", "weight_format"),
    [("qwen", {}, "fp8"), ("qwen", {"fd_fallback": True}, "bf16"), ("deepseek", {}, "nvfp4"), ("ernie", {}, "int8")],
)
def test_a_converted_model_takes_its_trainer_s_weights(family, changes, weight_format):
    model, trainer = make_model(family, **changes), make_model(family, seed=1, **changes)
    convert(model, weight_format)
    addresses = [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())]
    pairs = list(trainer.state_dict().items())[::-1]
    for start in range(0, len(pairs), 7):
        model.load_weights(pairs[start : start + 7])
    assert [tensor.data_ptr() for tensor in (*model.parameters(), *model.buffers())] == addresses
    convert(trainer, weight_format)
    for name, tensor in trainer.state_dict().items():
        assert model.state_dict()[name].numpy().tobytes() == tensor.numpy().tobytes(), name


def test_a_checkpoint_with_separate_paddle_matrices_loads(tmp_path):
    model = make_model("deepseek", scoring_func="sigmoid", topk_method="noaux_tc")
    model.save_pretrained(str(tmp_path), save_to_hf=False, safe_serialization=True, save_checkpoint_format="naive")
    x = paddle.randn([1, 40, 128])
    expected = next(block for name, block in model.named_sublayers() if name.endswith("layers.1.mlp"))(x)
    assert error(FusedMoE.from_pretrained(tmp_path, 1)(x).numpy(), expected.numpy()) < BF16


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"hidden_act": "gelu"}, "model.layers.1.mlp.config: hidden_act must be"),
        ({"mlp_bias": True}, "experts.0.down_proj.bias has no place"),
        ({"moe_intermediate_size": 40}, "moe_intermediate_size must be a multiple of 16"),
        ({"mlp_only_layers": [0, 1, 2]}, "nothing to convert"),
    ],
)
def test_what_cannot_be_computed_is_refused(changes, words):
    with pytest.raises(ValueError, match=words):
        convert(make_model("qwen", **changes))


def test_a_refusal_leaves_the_model_whole():
    model = make_model("qwen")
    model.model.layers[2].mlp.experts[5].down_proj = paddle.nn.Linear(32, 128, bias_attr=False)
    with pytest.raises(ValueError, match=r"layers.2.mlp: experts.5.down_proj.weight has shape \[32, 128\]"):
        convert(model)
    assert not any(isinstance(layer, FusedMoE) for layer in model.sublayers())


def test_a_split_or_converted_model_is_refused():
    model = make_model("qwen")
    model.config.tensor_model_parallel_size = 2
    with pytest.raises(ValueError, match="tensor_model_parallel_size is 2"):
        convert(model)
    model.config.tensor_model_parallel_size = 1
    convert(model)
    with pytest.raises(ValueError, match="already converted"):
        convert(model)
