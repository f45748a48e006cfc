"""Runs in the `quantizers` environment: `quantizers.py write|write-others|read FOLDER...`.

`write` quantises each folder's model to block FP8 and NVFP4 with every tool, into FOLDER/<tool>, and `write-others`
to the other kinds, dense projections included. `read` loads what we wrote. All leave the tool's own idea of layer 1's
experts in `experts.npz`, and all but `transformers` that of every quantised matrix in `values.npz`.
`read` also leaves `transformers`' logits in `logits.npy`, or its error in `refusal.txt`.
"""

import contextlib
import copy
import importlib.util
import json
import re
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from compressed_tensors.compressors import BaseCompressor, ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam
from safetensors.torch import load_file, save_file
from transformers.quantizers.quantizer_finegrained_fp8 import FineGrainedFP8HfQuantizer

PROJECTIONS = [("gate_proj", "w1"), ("up_proj", "w3"), ("down_proj", "w2")]
IDS = torch.arange(1, 32)[None]


def load(folder, **options):
    model_class = getattr(transformers, json.loads((folder / "config.json").read_text())["architectures"][0])
    model, report = model_class.from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), (folder, report)
    return model.eval().requires_grad_(False)


def block_of(layer):
    return layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp


def load_as_on_a_gpu(folder, **options):
    """Keeps FP8 weights in FP8. Only the products need a GPU."""
    with mock.patch.object(FineGrainedFP8HfQuantizer, "validate_environment"):
        return load(folder, **options)


def save_fp8_experts(model, folder):
    experts = next(module for name, module in model.named_modules() if re.search(r"layers\.1\.\w+\.experts$", name))

    def values(name):
        codes, scales = getattr(experts, name).float(), getattr(experts, f"{name}_scale_inv").float()
        return codes * scales.repeat_interleave(128, 1).repeat_interleave(128, 2)[:, : codes.shape[1], : codes.shape[2]]

    np.savez(folder / "experts.npz", gate_up=values("gate_up_proj"), down=values("down_proj"))


def save_dequantized(folder, dequantize):
    """`dequantize` takes the tensors of one matrix, by their last names."""
    matrices = {}
    for path in folder.glob("*.safetensors"):
        for name, value in load_file(path).items():
            stem, _, part = name.rpartition(".")
            matrices.setdefault(stem, {})[part] = value
    save_values(
        folder, {stem: dequantize(parts).float() for stem, parts in matrices.items() if "weight_scale" in parts}
    )


def save_values(folder, values):
    np.savez(folder / "values.npz", **values)
    experts = {}
    for stem, matrix in values.items():
        if ".layers.1." in stem and ".experts." in stem:
            expert, projection = stem.split(".")[-2:]
            position = next(at for at, names in enumerate(PROJECTIONS) if projection in names)
            experts[position, int(expert)] = matrix.flatten()
    hidden = transformers.AutoConfig.from_pretrained(folder).hidden_size
    gate, up, down = torch.stack([experts[key] for key in sorted(experts)]).chunk(3)
    gate_up = torch.cat([gate, up], 1).unflatten(1, (-1, hidden))
    np.savez(folder / "experts.npz", gate_up=gate_up, down=down.unflatten(1, (hidden, -1)))


def save_compressed_experts(folder):
    config = QuantizationConfig.model_validate(transformers.AutoConfig.from_pretrained(folder).quantization_config)
    compressor, scheme = BaseCompressor.get_value_from_registry(config.format), config.config_groups["group_0"]
    save_dequantized(folder, lambda parts: compressor.decompress(parts, scheme)["weight"])


def write_with_transformers(source, folder):
    model = load_as_on_a_gpu(source, quantization_config=transformers.FineGrainedFP8Config())
    model.save_pretrained(folder)
    save_fp8_experts(model, folder)


def write_with_modelopt(source, folder, recipe="NVFP4_DEFAULT_CFG"):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    def dequantize(parts):
        if "weight_scale_2" not in parts:
            return parts["weight"].float() * parts["weight_scale"]
        shape = torch.Size([parts["weight"].shape[0], 2 * parts["weight"].shape[1]])
        scales = {"scale": parts["weight_scale"], "double_scale": parts["weight_scale_2"], "block_sizes": {-1: 16}}
        return NVFP4QTensor(shape, torch.float32, parts["weight"]).dequantize(**scales)

    model = load(source, dtype=torch.bfloat16)
    mtq.quantize(model, copy.deepcopy(getattr(mtq, recipe)), lambda model: model(torch.randint(32, (4, 32))))
    export_hf_checkpoint(model, export_dir=folder)
    save_dequantized(folder, dequantize)


def as_linears(experts):
    """compressed-tensors skips experts that are stacked."""

    def linear(weight):
        layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, dtype=weight.dtype)
        layer.weight.data = weight.clone()
        return layer

    return torch.nn.ModuleList(
        torch.nn.ModuleDict(
            {"gate_proj": linear(both.chunk(2)[0]), "up_proj": linear(both.chunk(2)[1]), "down_proj": linear(down)}
        )
        for both, down in zip(experts.gate_up_proj, experts.down_proj, strict=True)
    )


def calibrate(linear):
    """The library leaves the measuring of ranges to its caller. Every matrix gets an input scale of its own."""
    arguments, weight, global_scale = linear.quantization_scheme.weights, linear.weight.float(), None
    if hasattr(linear, "weight_global_scale"):
        global_scale = linear.weight_global_scale.data = generate_gparam(weight.min(), weight.max())
        linear.input_global_scale.data = generate_gparam(torch.tensor(0.0), 1 + 9 * torch.rand([]))
        cells = weight.unflatten(1, (-1, 16))
    elif arguments.strategy == "block":
        cells = weight.unfold(0, 128, 128).unfold(1, 128, 128).flatten(2)
    else:
        cells = weight.reshape(*linear.weight_scale.shape, -1)
    scales, zero_points = calculate_qparams(cells.amin(-1), cells.amax(-1), arguments, global_scale)
    linear.weight_scale.data.copy_(scales)
    if not arguments.symmetric:
        linear.weight_zero_point.data.copy_(zero_points)
    if hasattr(linear, "input_scale"):
        linear.input_scale.data.fill_(0.01)


def write_with_compressed_tensors(source, folder, preset, target=r"re:.*experts\..*proj$"):
    model = load(source, dtype=torch.bfloat16)
    for block in map(block_of, model.model.layers):
        if hasattr(block, "experts"):
            block.experts = as_linears(block.experts)
    apply_quantization_config(model, QuantizationConfig(config_groups={preset: [target]}))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            calibrate(module)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder, save_original_format=False)
    compressor.update_config(folder)
    save_compressed_experts(folder)


def without_its_start(package):
    """Lets us import its packers. Its `__init__` imports models that need an older `transformers`."""
    sys.modules[package] = importlib.util.module_from_spec(importlib.util.find_spec(package))


def pack_with_awq(linear, scales, zeros, bits, group):
    from awq.modules.linear.gemm import WQLinear_GEMM
    from awq.utils.packing_utils import dequantize_gemm

    packed = WQLinear_GEMM.from_linear(linear, bits, group, False, scales.T.contiguous(), zeros.T.contiguous())
    return packed, dequantize_gemm(packed.qweight, packed.qzeros, packed.scales.float(), bits, group).T


def pack_with_gptq(linear, scales, zeros, bits, group):
    from auto_gptq.nn_modules.qlinear.qlinear_cuda_old import QuantLinear

    packed = QuantLinear(bits, group, linear.in_features, linear.out_features, False, use_cuda_fp16=False)
    packed.pack(linear, scales, zeros, None)
    return packed, packed(torch.eye(linear.in_features)).T


def write_packed(source, folder, pack, config):
    """Rounds each group to the nearest of its levels, and has the tool pack the result."""
    tensors, values, bits = load_file(source / "model.safetensors"), {}, config["bits"]
    for name in [name for name in tensors if name.endswith("proj.weight")]:
        weight, stem = tensors.pop(name).float(), name.removesuffix(".weight")
        cells = weight.unflatten(1, (-1, config["group_size"])) if config["group_size"] > 0 else weight[:, None]
        scales = ((cells.amax(2) - cells.amin(2)) / (2**bits - 1)).half().float()
        zeros = (-cells.amin(2) / scales).round()
        levels = (cells / scales[..., None] + zeros[..., None]).round().clamp(0, 2**bits - 1)
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False)
        linear.weight.data = ((levels - zeros[..., None]) * scales[..., None]).flatten(1)
        packed, values[stem] = pack(linear, scales, zeros, bits, config["group_size"])
        tensors |= {f"{stem}.{part}": value.contiguous() for part, value in packed.state_dict().items()}
    folder.mkdir()
    settings = json.loads((source / "config.json").read_text()) | {"quantization_config": config}
    (folder / "config.json").write_text(json.dumps(settings))
    save_values(folder, values)
    save_file(tensors, folder / "model.safetensors")


def write_other_kinds(source):
    for preset in ("FP8", "FP8_DYNAMIC", "W8A8", "W8A16", "W4A16", "W4A16_ASYM", "MXFP4A16", "W4A8", "MXFP8A16"):
        write_with_compressed_tensors(source, source / preset, preset, "re:.*proj$")
    write_with_modelopt(source, source / "modelopt-fp8", "FP8_DEFAULT_CFG")
    for package in ("awq", "awq.modules.linear", "auto_gptq"):
        without_its_start(package)
    awq = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
    write_packed(source, source / "awq", pack_with_awq, awq)
    for name, bits, group in [("gptq", 4, 32), ("gptq-channel", 4, -1), ("gptq-int8", 8, 128)]:
        gptq = {"quant_method": "gptq", "bits": bits, "group_size": group, "desc_act": False, "sym": False}
        write_packed(source, source / name, pack_with_gptq, gptq)


def write(source):
    write_with_transformers(source, source / "transformers")
    write_with_modelopt(source, source / "modelopt")
    if source.name != "mixtral":  # whose projections `as_linears` would misname
        write_with_compressed_tensors(source, source / "compressed-nvfp4", "NVFP4")
        write_with_compressed_tensors(source, source / "compressed-fp8", "FP8_BLOCK")


def read(folder):
    try:
        model = load(folder, dtype=torch.float32).float()  # Beside FP8 it leaves some convolutions in bf16.
        np.save(folder / "logits.npy", getattr(model, "thinker", model)(input_ids=IDS, use_cache=False).logits[0])
    except (RuntimeError, ValueError) as error:
        (folder / "refusal.txt").write_text(str(error))
    if transformers.AutoConfig.from_pretrained(folder).quantization_config["quant_method"] != "fp8":
        save_compressed_experts(folder)
        return
    with contextlib.suppress(AttributeError, ValueError):  # An error is a refusal, but a missing tensor is not.
        save_fp8_experts(load_as_on_a_gpu(folder), folder)


if __name__ == "__main__":
    torch.manual_seed(0)
    for name in sys.argv[2:]:
        {"write": write, "write-others": write_other_kinds, "read": read}[sys.argv[1]](Path(name))
