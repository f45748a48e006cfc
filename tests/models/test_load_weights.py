"""`load_weights` leaves the bits of a fresh load, in the memory that graphs know."""

import random
import shutil

import paddle
import pytest
import torch

from paddle_moe.layers import expert_writes
from paddle_moe.layers.linear import LINEAR_FORMATS
from tests.equipment.checkpoint_cases import read_tensors, write_tensors
from tests.equipment.model_cases import (
    as_pairs,
    assert_same_weights,
    folder_of,
    in_paddle_s_layout,
    load,
    some_ids,
    their_model,
)

pytestmark = pytest.mark.cpu_kernels
Q = "model.layers.1.self_attn.q_proj.weight"


@pytest.mark.parametrize("weight_format", LINEAR_FORMATS)
def test_shuffled_buckets_give_a_fresh_load_and_graphs_follow(device, weight_format):
    model, fresh = (load(folder_of("ernie", seed), device, weight_format, weight_format) for seed in (0, 1))
    before, addresses = model.generate([some_ids(9)], 12, seed=0), [each.data_ptr() for each in model.buffers()]
    pairs = as_pairs(read_tensors(folder_of("ernie", 1)), device)
    random.Random(0).shuffle(pairs)
    for start in range(0, len(pairs), 17):
        model.load_weights(iter(pairs[start : start + 17]))
    assert [each.data_ptr() for each in model.buffers()] == addresses
    assert model.generate([some_ids(9)], 12, seed=0) == fresh.generate([some_ids(9)], 12, seed=0) != before
    assert_same_weights(model, fresh)


@pytest.mark.parametrize("name", ["qwen", "qwen-options", "glm", "mixtral", "granite", "deepseek-v3", "gpt-oss"])
@pytest.mark.parametrize("names", ["the checkpoint's", "those in memory"])
def test_every_family_s_names(device, monkeypatch, name, names):
    """The second are float32 and on the host, and `transformers` stacks their experts."""
    monkeypatch.setattr(expert_writes, "_MOST_VALUES", 3 * 144 * 128)
    model = load(name, device, "fp8", "fp8")
    if names == "those in memory":
        model.load_weights(dict(as_pairs(their_model(name, 1).state_dict(), "cpu")))
    else:
        model.load_weights(as_pairs(read_tensors(folder_of(name, 1)), device))
    assert_same_weights(model, load(folder_of(name, 1), device, "fp8", "fp8"))


def test_paddle_s_layout(device, tmp_path):
    folder = shutil.copytree(folder_of("ernie"), tmp_path / "model")
    write_tensors(folder, in_paddle_s_layout(read_tensors(folder)))
    model = load(folder, device, "nvfp4", "int8")
    model.load_weights(as_pairs(in_paddle_s_layout(read_tensors(folder_of("ernie", 1))), device))
    assert_same_weights(model, load(folder_of("ernie", 1), device, "nvfp4", "int8"))


@pytest.mark.parametrize("weight_format", ["fp8", "bf16"])
def test_a_few_tensors_leave_their_neighbours_alone(device, tmp_path, weight_format):
    names, others = [Q, "model.layers.1.mlp.experts.5.up_proj.weight"], read_tensors(folder_of("qwen", 1))
    folder, changed = shutil.copytree(folder_of("qwen"), tmp_path / "model"), {name: others[name] for name in names}
    write_tensors(folder, read_tensors(folder) | changed)
    model = load("qwen", device, weight_format, weight_format)
    model.load_weights(as_pairs(changed, device))
    assert_same_weights(model, load(folder, device, weight_format, weight_format))


def test_a_piece_whose_neighbours_share_its_scale_takes_effect_at_once():
    model, eye = load("qwen", "cpu", None, "nvfp4"), paddle.eye(128)
    linear = model.decoder.layers[1].qkv_proj
    before = linear(eye).numpy().T
    model.load_weights({Q: paddle.full([512, 128], 0.125)})
    after = linear(eye).numpy().T
    assert abs(after[:512] - 0.125).max() < 0.01 and abs(after[512:] - before[512:]).mean() < 0.1 * abs(before).mean()


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ({"model.layers.2.mlp.gate.weight": torch.ones(8, 128)}, "no weight named 'model.layers.2"),
        ({"model.layers.0.mlp.experts.8.up_proj.weight": torch.ones(144, 128)}, "no weight named"),
        ({Q: torch.ones(128, 512)}, r"q_proj.weight must have shape \[512, 128\]"),
        ({Q: torch.ones(512, 128, dtype=torch.int8)}, "q_proj.weight must be bfloat16"),
    ],
)
def test_a_wrong_tensor_raises_before_any_is_written(wrong, named):
    model, right = load("qwen"), read_tensors(folder_of("qwen", 1))
    with pytest.raises((TypeError, ValueError), match=named):
        model.load_weights(as_pairs(right, "cpu") + as_pairs(wrong, "cpu"))
    assert_same_weights(model, load("qwen"))


@pytest.mark.parametrize(
    "name", [Q, "model.layers.0.mlp.experts.2.down_proj.weight", "model.layers.0.mlp.gate.weight", "model.norm.weight"]
)
def test_a_nan_stops_the_whole_call(device, name):
    model, value = load("qwen", device, "nvfp4", "int8"), read_tensors(folder_of("qwen"))[name].clone()
    value.view(-1)[77] = float("nan")
    with pytest.raises(ValueError, match=f"{name} must be finite"):
        model.load_weights(as_pairs(read_tensors(folder_of("qwen", 1)) | {name: value}, device))
    assert_same_weights(model, load("qwen", device, "nvfp4", "int8"))
