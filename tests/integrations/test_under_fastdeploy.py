"""The plug-in under FastDeploy itself, on a CPU, against `transformers`. It needs FastDeploy on Python's path."""

import importlib.util
import json
import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import paddle
import pytest
import torch

from paddle_moe.formats import FORMATS
from tests.equipment.checkpoint_cases import make_model, moe_block, read_tensors, write_tensors
from tests.equipment.fastdeploy import entry_point, on_cpu
from tests.equipment.moe_cases import relative_error

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("fastdeploy"), reason="FastDeploy is not installed")

SEQUENCES = {slot: np.random.default_rng(slot).integers(1, 32, count) for slot, count in ((0, 23), (2, 14))}
# A prompt in two chunks, another that joins it, and three steps that decode both. Slot 1 stays idle.
STEPS = [{0: 17}, {0: 3, 2: 11}, *[{0: 1, 2: 1}] * 3]
TOP_K = 3
# Only the last layer has experts, so one token's routing never reaches another.
SIZES = {"hidden_size": 256, "num_attention_heads": 4, "moe_intermediate_size": 128, "initializer_range": 0.05}
FAMILIES = {
    "qwen3_moe": {"norm_topk_prob": True, "head_dim": 64, "mlp_only_layers": [0]},
    "ernie4_5_moe": {"tie_word_embeddings": False, "moe_use_aux_free": True},
}
# Of each token's logits. bf16 rounds every activation, and FP8 rounds the experts' inputs by about 2.7% each.
# Stored codes are exact in the reference, but quantising on load rounds the three matrices as well.
BOUNDS = {"bf16": 0.03, "wint8": 0.03, "nvfp4": 0.03, "stored block_wise_fp8": 0.07, "block_wise_fp8": 0.12}


@pytest.fixture(scope="module")
def in_the_engine(tmp_path_factory):
    arguments = tmp_path_factory.mktemp("fastdeploy"), entry_point()
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), on_cpu.start, arguments) as process:
        yield lambda function, *args: process.submit(function, *args).result()


def quantized(matrix, experts):
    """A matrix's tensors in a checkpoint, and the values that they stand for."""
    weight_format = FORMATS["nvfp4" if experts == "nvfp4" else "fp8"]
    stack = weight_format.quantize(paddle.to_tensor(matrix.float().numpy()[None]))
    tensors = {name: torch.from_numpy(tensor.numpy()[0]) for name, tensor in stack.items()}
    e4m3 = "weight_scale" if experts == "nvfp4" else "weight"
    tensors[e4m3] = tensors[e4m3].view(torch.float8_e4m3fn)
    if experts == "nvfp4":
        tensors |= {"weight_scale_2": tensors["weight_scale_2"][0], "input_scale": torch.tensor(0.01)}
    return tensors, torch.from_numpy(weight_format.dequantize(stack).numpy()[0])


def save(folder, family, experts="bf16", seed=0):
    """Writes a checkpoint, and returns `transformers`' model with the same weights."""
    model = make_model(family, **SIZES | FAMILIES[family])
    torch.manual_seed(seed)
    for name, value in model.state_dict().items():
        if ".experts." in name or name.endswith("mlp.gate.weight"):
            value.copy_(value.normal_(std=0.08).bfloat16())
    model.save_pretrained(folder)
    exact = read_tensors(folder)
    stored = {name: value if "bias" in name else value.bfloat16() for name, value in exact.items()}
    for name in [name for name in exact if ".experts." in name and experts.startswith(("stored", "nvfp4"))]:
        parts, exact[name] = quantized(exact[name], experts)
        stored |= {name.removesuffix("weight") + part: tensor for part, tensor in parts.items()}
    write_tensors(folder, exact)
    model = type(model).from_pretrained(folder)
    write_tensors(folder, stored)
    config = json.loads((folder / "config.json").read_text())
    config.pop("dtype")  # By that key the engine would take the matrices for Paddle's, which are transposed.
    (folder / "config.json").write_text(json.dumps(config | {"torch_dtype": "bfloat16"}))
    return model


def row_errors(actual, model):
    """Of the tokens that are clear of a tie in the router, where rounding could give them other experts."""
    block, inputs = moe_block(model), []
    hook = block.register_forward_pre_hook(lambda _, args: inputs.append(args[0][0]))
    with torch.no_grad():
        expected = [model(torch.tensor(ids)[None]).logits[0].numpy() for ids in SEQUENCES.values()]
        hook.remove()
        bias = sum(value for name, value in block.state_dict().items() if "correction_bias" in name)
        scores = (torch.cat(inputs) @ block.gate.weight.T).softmax(-1)
        merits, ids = (scores + bias).topk(TOP_K + 1)
    is_clear = (merits[:, -2] - merits[:, -1] > 0.05 * scores.gather(1, ids[:, -2:]).sum(1)).numpy()
    assert is_clear.mean() > 0.6
    return relative_error(np.concatenate(list(actual.values())), np.concatenate(expected), axis=1)[is_clear]


@pytest.mark.parametrize("experts", BOUNDS)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_model_agrees_with_transformers_before_and_after_an_update(in_the_engine, tmp_path, family, experts):
    if experts == "nvfp4" and in_the_engine(on_cpu.release) < ("2.5" if family == "qwen3_moe" else "2.6"):
        pytest.skip("this release's own loader cannot read it")
    folders = [tmp_path / "first", tmp_path / "trained"]
    models = [save(folder, family, experts, seed) for seed, folder in enumerate(folders)]
    before, after = in_the_engine(on_cpu.logits_before_and_after_an_update, folders, experts, SEQUENCES, STEPS)
    assert row_errors(before, models[0]).max() < BOUNDS[experts]
    assert row_errors(after, models[1]).max() < BOUNDS[experts]
    assert row_errors(before, models[1]).min() > BOUNDS[experts], "stale experts would not be noticed"
    log = in_the_engine(on_cpu.log)
    assert len(log) == len(set(log)) and all(line.startswith("paddle_moe runs") for line in log)
    assert {line.split()[3].rstrip(".") for line in log} == {"experts", "attention", "sampler"}


@pytest.mark.parametrize("mode", ["tensor", "prefill", "decode"])
@pytest.mark.parametrize(("experts", "bound"), [("bf16", 0.01), ("wint8", 0.025), ("block_wise_fp8", 0.09)])
def test_two_ranks_add_up_to_the_layer(in_the_engine, tmp_path, experts, bound, mode):
    """A tensor-parallel rank is 192 wide."""
    save(tmp_path, "qwen3_moe")
    rng = np.random.default_rng(0)
    shapes = {"gate": (4, 384, 256), "up": (4, 384, 256), "down": (4, 256, 384), "router": (256, 4), "x": (9, 256)}
    values = {
        name: rng.standard_normal(shape, np.float32) / (1 if name == "x" else 16) for name, shape in shapes.items()
    }
    values = {name: torch.from_numpy(value).bfloat16().float().numpy() for name, value in values.items()}
    x, router = values.pop("x"), values.pop("router")
    scores = np.exp(x @ router)
    scores *= scores >= np.sort(scores)[:, -2:-1]
    gate, up = (np.einsum("th,eih->tei", x, values[name]) for name in ("gate", "up"))
    gated = gate / (1 + np.exp(-gate)) * up * (scores / scores.sum(axis=1, keepdims=True))[..., None]
    actual = in_the_engine(on_cpu.sum_over_two_ranks, tmp_path, experts, mode, values, router, x)
    assert relative_error(actual, np.einsum("tei,ehi->th", gated, values["down"]), axis=1).max() < bound


def test_seeded_requests_repeat_in_any_slot_and_company(in_the_engine, tmp_path):
    save(tmp_path, "qwen3_moe")
    logits, seeds = np.random.default_rng(0).standard_normal((12, 1000), np.float32), list(range(50, 62))
    first = in_the_engine(on_cpu.sample, tmp_path, logits, seeds, [1.0] * 12)
    again = in_the_engine(on_cpu.sample, tmp_path, logits[::-1].copy(), seeds[::-1], [0.9] + [1.0] * 11)
    np.testing.assert_array_equal(again[::-1][:-1], first[:-1])
    assert (in_the_engine(on_cpu.sample, tmp_path, logits, seeds[::-1], [1.0] * 12) != first).mean() > 0.5
