"""FastDeploy's stored WINT4 and WINT8, written by Paddle's own `weight_quantize`."""

import functools

import numpy as np
import paddle
import pytest
import torch
import transformers
from paddle.nn.quant import weight_quantize

from paddle_moe import FusedMoE, checkpoints
from paddle_moe.parallel.shard import MODES
from tests.equipment.checkpoint_cases import assert_same_state, edit_config, make_model, read_tensors, write_tensors
from tests.equipment.model_cases import in_paddle_s_layout, load, new_folder, row_errors, their_logits
from tests.equipment.moe_cases import array, tensor
from tests.equipment.parallel_cases import assert_agrees, batch
from tests.equipment.played_ranks import play_well, played_groups

# FastDeploy's own choice for ERNIE.
MIXED = {"quantization": "mix_quant", "moe_quant_type": "wint4", "dense_quant_type": "wint8"}
CONFIGS = {"wint4": {"quantization": "wint4"}, "wint8": {"quantization": "wint8"}, "mixed": MIXED}
FORMATS = {"wint4": ("int4", "int4"), "wint8": ("int8", "int8"), "mixed": ("int4", "int8")}  # routed, and the rest
DOWN = "ernie.layers.1.mlp.experts.5.down_proj"


def on_levels(weight, bits):
    """Random weights that `weight_quantize` keeps exactly, since bf16 holds every level times its scale."""
    rows, top = len(weight), 2 ** (bits - 1) - 1
    levels = (torch.randn_like(weight) * top / 4).round().clip(-top, top).long()
    levels[torch.arange(rows), torch.randint(weight.shape[1], [rows])] = top * (torch.randint(2, [rows]) * 2 - 1)
    scales = torch.randint(8, 16, [rows, 1]) / 256 if bits == 4 else 2.0 ** torch.randint(-10, -8, [rows, 1])
    return levels * scales


def quantized(in_out, kind, arch=80, dtype="bfloat16"):
    codes, scales = weight_quantize(tensor(in_out.contiguous(), dtype), f"weight_only_{kind}", arch)
    return torch.tensor(codes.numpy()), torch.tensor(array(scales)).to(getattr(torch, dtype))


@functools.cache
def saved(name, codes="quant_weight", arch=80, is_paddle_layout=True):
    """An ERNIE's folder, and that of the same weights as floats."""
    floats, folder, (routed, dense) = new_folder(), new_folder(), FORMATS[name]
    model = make_model("ernie4_5_moe", moe_intermediate_size=192, moe_k=8, tie_word_embeddings=False)
    model.save_pretrained(floats)
    model.config.save_pretrained(folder)
    tensors = read_tensors(floats)
    kinds = {key: routed if ".experts." in key else dense for key in tensors if key.endswith("_proj.weight")}
    tensors |= {key: on_levels(tensors[key], int(kind[-1])) for key, kind in kinds.items()}
    write_tensors(floats, tensors)
    tensors = in_paddle_s_layout(tensors) if is_paddle_layout else tensors
    for key in [key for key in tensors if key.endswith("_proj.weight")]:
        stem, weight = key.removesuffix("weight"), tensors.pop(key)
        pair = quantized(weight if is_paddle_layout else weight.T, routed if ".experts." in key else dense, arch)
        tensors[stem + codes], tensors[f"{stem}weight_scale"] = pair
    write_tensors(folder, tensors)
    edit_config(folder, quantization_config=CONFIGS[name])
    return folder, floats


def edited(tmp_path, tensors=None, **settings):
    folder, _ = saved("mixed")
    (tmp_path / "config.json").write_text((folder / "config.json").read_text())
    write_tensors(tmp_path, read_tensors(folder) | (tensors or {}))
    edit_config(tmp_path, **settings)
    return tmp_path


@pytest.mark.parametrize("stored_as", [{}, {"codes": "weight", "arch": 90}, {"is_paddle_layout": False}], ids=str)
@pytest.mark.parametrize("name", CONFIGS)
def test_every_weight_is_read_exactly(name, stored_as):
    folder, floats = saved(name, **stored_as)
    assert_same_state(FusedMoE.from_pretrained(folder, 1, "bf16"), FusedMoE.from_pretrained(floats, 1))


def test_a_layer_keeps_the_levels_and_the_scales(device):
    folder, floats = saved("mixed")
    paddle.set_device(device)
    layer = FusedMoE.from_pretrained(folder, 1)
    assert (layer.weight_format, layer.shared_format) == ("int4", "int8")
    state = {key: value.cpu().numpy()[5] for key, value in layer.state_dict().items() if key.startswith("down_proj")}
    scales = read_tensors(folder)[f"{DOWN}.weight_scale"].float().numpy()
    levels = read_tensors(floats)[f"{DOWN.replace('ernie', 'model')}.weight"].numpy() / scales[:, None]
    np.testing.assert_array_equal(state["down_proj_weight"], levels[:, 0::2] + 8 + (levels[:, 1::2] + 8) * 16)
    np.testing.assert_array_equal(state["down_proj_weight_scale_2"], scales)
    assert (state["down_proj_weight_scale"] == 1).all() and (state["down_proj_weight_zero_point"] == 8).all()


@pytest.mark.parametrize("name", ["wint4", "mixed"])
def test_a_whole_model_keeps_its_kinds_and_has_the_logits_of_transformers(device, name):
    folder, floats = saved(name)
    model, ids = load(folder, device), list(range(1, 32))
    dense, sparse = model.decoder.layers
    parts = dense.qkv_proj, dense.o_proj, dense.mlp.up_gate_proj, dense.mlp.down_proj
    assert (sparse.mlp.weight_format, *{part.weight_format for part in parts}) == FORMATS[name]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(floats, dtype=torch.float32).requires_grad_(False)
    assert np.median(row_errors(model(ids), their_logits(theirs, ids))) < 0.02


@pytest.mark.parametrize("parallel", MODES)
def test_ranks_keep_their_parts_as_they_are_stored(parallel):
    (folder, floats), groups = saved("mixed"), played_groups(2)
    whole = FusedMoE.from_pretrained(floats, 1)
    layers = play_well(groups, lambda rank: FusedMoE.from_pretrained(folder, 1, group=groups[rank], parallel=parallel))
    inputs = [batch(whole.config, parallel, rank, counts=[9, 4]) for rank in range(2)]
    for layer, x, y in zip(layers, inputs, play_well(groups, lambda rank: layers[rank](inputs[rank])), strict=True):
        assert (layer.weight_format, layer.shared_format) == ("int4", "int8")
        assert_agrees(y, whole(x))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("kind", ["int4", "int8"])
def test_rows_of_any_size_are_within_half_a_step(tmp_path, kind, dtype):
    weight = torch.randn(192, 128) * 2.0 ** -(torch.arange(128) % 28) * (torch.arange(128) != 3)
    weight = weight.to(getattr(torch, dtype)).float()
    codes, scales = quantized(weight, kind, dtype=dtype)
    files = checkpoints.CheckpointFiles(
        edited(tmp_path, {f"{DOWN}.quant_weight": codes, f"{DOWN}.weight_scale": scales})
    )
    matrix = checkpoints.read_linear(files, DOWN, [128, 192], in_out=True)
    assert matrix.kind == kind
    # The second term is for fp16 scales that are subnormal.
    assert (np.abs(array(matrix.decode()).T - weight.numpy()) <= 0.51 * scales.float().numpy() + 2.0**-18).all()


@pytest.mark.parametrize("name", ["wint4", "wint8"])
def test_the_layout_of_another_device_is_refused(name):
    with pytest.raises(ValueError, match=rf"up_gate_proj\.quant_weight is not {name.upper()} .* for another device"):
        FusedMoE.from_pretrained(saved(name, arch=70)[0], 1)


@pytest.mark.parametrize(
    ("tensors", "changes", "words"),
    [
        ({}, {"is_permuted": False}, "WINT4 or WINT8 without is_permuted"),
        ({}, {"moe_quant_type": "w4a8"}, "moe_quant_type 'w4a8'"),
        ({}, {"dense_quant_type": None}, r"shared_experts\.up_gate_proj\.quant_weight has shape"),
        ({f"{DOWN}.weight_scale": torch.ones(3, 128)}, {}, r"weight_scale has shape \[3, 128\]"),
        ({f"{DOWN}.weight_scale": torch.full([128], torch.nan)}, {}, "quant_weight must be finite"),
        ({f"{DOWN}.activation_scale": torch.ones(1)}, {}, "activation_scale has no place"),
    ],
)
def test_what_cannot_be_read_names_the_cause(tmp_path, tensors, changes, words):
    with pytest.raises(ValueError, match=words):
        FusedMoE.from_pretrained(edited(tmp_path, tensors, quantization_config=MIXED | changes), 1)
