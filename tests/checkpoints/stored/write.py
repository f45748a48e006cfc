"""Writes what users store with the installed release, and its outputs: `python write.py FOLDER`.

`0.1.0/` came from running it with commit cc1c163. A later release adds a folder, and never rewrites one.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import paddle
import torch
import transformers

from paddle_moe import FP8Linear, FusedMoE, MoEConfig, cli

CONFIG = MoEConfig(144, 16, 4, 2, "sigmoid", routed_scaling_factor=2.5, shared_intermediate_size=16)
FORMATS = ["fp8", "fp8_ue8m0", "nvfp4", "nvfp4_w4a4", "int8", "bf16"]
COMMON = {
    "vocab_size": 4, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1, "num_key_value_heads": 1,
    "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0,
}  # fmt: skip
MODELS = {
    "ernie4_5_moe": {
        "moe_num_experts": 3, "moe_k": 2, "moe_intermediate_size": 144, "moe_num_shared_experts": 1,
        "moe_layer_start_index": 0,
    },
    "granitemoe": {"num_local_experts": 3, "num_experts_per_tok": 2, "intermediate_size": 128},
}  # fmt: skip


def main(folder):
    paddle.set_device("cpu")
    paddle.seed(0)
    torch.manual_seed(0)
    folder.mkdir()
    x, outputs = paddle.randn([6, 144]).astype("bfloat16").astype("float32"), {}
    weights = [paddle.randn(shape) / 8 for shape in ([4, 144], [4, 32, 144], [4, 144, 16], [4], [32, 144], [144, 16])]
    layers = {"linear": FP8Linear.from_linear(paddle.nn.Linear(144, 136, bias_attr=paddle.nn.initializer.Normal()))}
    for name in FORMATS:
        scales = paddle.to_tensor([5 / 2688, 20 / 2688]) if name == "nvfp4_w4a4" else None
        layers[name] = FusedMoE.from_weights(CONFIG, *weights, scales, name, "reference")
    for name, layer in layers.items():
        paddle.save(layer.state_dict(), str(folder / f"{name}.pdparams"))
        outputs[name] = layer(x).numpy()
    for model_type, settings in MODELS.items():
        config = transformers.AutoConfig.for_model(model_type, **COMMON, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config)
        for value in model.state_dict().values():
            value.normal_(std=0.2)
        with tempfile.TemporaryDirectory() as source:
            model.bfloat16().save_pretrained(source)
            for name in ("fp8", "nvfp4"):
                dest = folder / f"{model_type}-{name}"
                assert cli.main(["quantize", source, str(dest), "--format", name]) == 0
                outputs[dest.name] = FusedMoE.from_pretrained(dest, 0, backend="reference")(x[:, :16]).numpy()
    np.savez(folder / "outputs.npz", x=x.numpy(), **outputs)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
