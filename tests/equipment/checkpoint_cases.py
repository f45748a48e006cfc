"""Small models of every family, as `transformers` saves them, and the way to the other formats' own tools."""

import json
import os
import subprocess
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.equipment import ROOT
from tests.equipment.op_checks import assert_same_bits

GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SCRIPTS = Path(__file__).with_name("format_tools")
TOOLS = Path(os.environ.get("FORMAT_TOOLS", "~/.cache/paddle-moe/format-tools")).expanduser()

SMALL = {
    "vocab_size": 32, "hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2,
    "num_key_value_heads": 2, "initializer_range": 0.1, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0,
}  # fmt: skip
FAMILIES = {
    "ernie4_5_moe": {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 144, "moe_num_shared_experts": 2},
    "qwen3_moe": {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 144, "norm_topk_prob": False},
    "deepseek_v3": {
        "n_routed_experts": 16, "num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "moe_intermediate_size": 144,
        "first_k_dense_replace": 1, "q_lora_rank": 128, "kv_lora_rank": 128, "qk_rope_head_dim": 128,
        "qk_nope_head_dim": 128,
    },
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "granitemoe": {"num_local_experts": 8, "num_experts_per_tok": 3},
}  # fmt: skip
WHOLE_BLOCKS = {"moe_intermediate_size": 256}
MLP = "model.layers.1.mlp."
FP8_CONFIG = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def make_model(model_type, **changes):
    """Its weights are float32, but hold bf16 values."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **(SMALL | FAMILIES[model_type] | changes))
    model = transformers.AutoModelForCausalLM.from_config(config).eval().requires_grad_(False)
    for name, value in moe_block(model).state_dict().items():
        value.normal_(std=0.03 if "correction_bias" in name else 0.1)
    for value in model.state_dict().values():
        value.copy_(value.bfloat16())
    return model


def moe_block(model):
    layer = model.model.layers[1]
    return layer.block_sparse_moe if model.config.model_type == "granitemoe" else layer.mlp


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def read_tensors(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def write_tensors(folder, tensors):
    """Replaces the folder's weights with one file."""
    tensors = {name: value.clone(memory_format=torch.contiguous_format) for name, value in tensors.items()}
    for path in folder.glob("*.safetensors*"):
        path.unlink()
    save_file(tensors, folder / "model.safetensors")


def edit_tensors(folder, changes):
    """None removes a tensor."""
    tensors = read_tensors(folder) | {MLP + name: value for name, value in changes.items()}
    write_tensors(folder, {name: value for name, value in tensors.items() if value is not None})


def save_fp8(folder, model_type, scales=torch.rand, **changes):
    """As in the released checkpoints: a scale tensor beside each matrix."""
    make_model(model_type, **changes).save_pretrained(folder)
    tensors = read_tensors(folder)
    for name in [name for name in tensors if "experts." in name]:
        tensors[name] = (tensors[name] * 500).to(torch.float8_e4m3fn)
        tensors[name + "_scale_inv"] = scales([-(-size // 128) for size in tensors[name].shape]) / 512
    write_tensors(folder, tensors)
    edit_config(folder, quantization_config=FP8_CONFIG)
    return tensors


def assert_same_state(layer, expected):
    assert layer.config == expected.config and layer.state_dict().keys() == expected.state_dict().keys()
    for name, value in expected.state_dict().items():
        assert_same_bits(layer.state_dict()[name], value)


def run_tool(environment, *arguments, **variables):
    python = TOOLS / environment / "bin/python"
    if not python.exists():
        pytest.skip(f"{python} is missing: .ci/format-tools installs it")
    variables = os.environ | {"PYTHONPATH": str(ROOT)} | variables
    done = subprocess.run([python, *arguments], cwd=SCRIPTS, env=variables, capture_output=True)
    assert done.returncode == 0, (done.stdout[-6000:] + done.stderr[-6000:]).decode(errors="replace")
