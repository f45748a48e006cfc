"""Writes a Hugging Face checkpoint whose experts are quantised, with a shard for each decoder layer."""

import json
import math
import os
import re
import shutil
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import paddle
import safetensors.paddle

from paddle_moe.checkpoints import engines, export
from paddle_moe.checkpoints.block import layer_prefix
from paddle_moe.checkpoints.companions import companions
from paddle_moe.checkpoints.destination import filling
from paddle_moe.checkpoints.families import family_of
from paddle_moe.checkpoints.family_rows import USUAL_PROJECTIONS
from paddle_moe.checkpoints.files import CONFIG, INDEX, CheckpointFiles
from paddle_moe.checkpoints.layer import StoredLayer, moe_blocks
from paddle_moe.checkpoints.linear import read_linear
from paddle_moe.checkpoints.matrix import Matrix
from paddle_moe.checkpoints.methods import quantization_of
from paddle_moe.checks import check_choice
from paddle_moe.formats.fp8 import BLOCK

Tensors = dict[str, paddle.Tensor]

_QUANTISED = (".weight_scale", ".weight_scale_inv")


class Quantizer:
    """Making one checks the names of all the source's tensors, so that a long run does not fail late for them.

    Attributes:
        layers: The MoE layers, by their index.
        companions: The source's other files.
    """

    def __init__(self, source: str | os.PathLike[str], weight_format: str) -> None:
        check_choice("weight_format", weight_format, export.WRITTEN_FORMATS)
        files = self._files = CheckpointFiles(source)
        self._format, blocks, self._family = weight_format, moe_blocks(files), family_of(files.settings)
        already = ValueError(f"{files.source} is already quantised: start from the model's 16-bit checkpoint")
        if quantization_of(files.settings) or any(name.endswith(_QUANTISED) for name in files.names):
            raise already
        if self._family.modalities:
            raise ValueError(f"{files.source} has experts for each modality, which quantize does not write")
        self.layers = {index: StoredLayer(files, prefix) for index, prefix in blocks.items()}
        if any(layer.kinds != {"bf16"} for layer in self.layers.values()):
            raise already
        if any(layer.config.expert_bias for layer in self.layers.values()):
            raise ValueError(f"{files.source} has experts with biases, which quantize does not write")
        if any(layer.block.has_paddle_layout for layer in self.layers.values()):
            raise ValueError(
                f"{files.source} has Paddle's layout: give the model's Hugging Face checkpoint, or load this one "
                "with FusedMoE.from_pretrained, which quantises as it reads"
            )
        width = next(iter(self.layers.values())).config.shared_intermediate_size
        if weight_format == "fp8" and self._family.shared_joined and width % BLOCK:
            raise ValueError(f"{files.where()}: this shared expert must be a multiple of {BLOCK} wide, not {width}")
        self.companions = companions(files)

    def write(
        self,
        dest: str | os.PathLike[str],
        overwrite: bool = False,
        on_expert: Callable[[], object] = lambda: None,
        on_layer: Callable[[int, float], object] = lambda index, error: None,
    ) -> int:
        """Fill the folder `dest`, whole or not at all, and return the weights' size in bytes.

        `on_layer` gets the relative L2 error of a layer's experts.
        """
        with filling(Path(dest).expanduser().resolve(), overwrite, self.companions.copied) as folder:
            for name, path in self.companions.copied.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(path, folder / name)
            (folder / CONFIG).touch()
            shards, total_size, untouched = self._names_by_layer(), 0, {"lm_head"}
            shard_of: dict[str, str] = {}
            for number, (index, names) in enumerate(shards.items(), 1):
                tensors = self._outside_experts(index, names)
                untouched.update(name for name in _linears(tensors) if f"{name}.weight_scale_inv" not in tensors)
                if index in self.layers:
                    experts, error = self._experts(index, on_expert)
                    tensors |= experts
                    on_layer(index, error)
                shard = f"model-{number:05}-of-{len(shards):05}.safetensors"
                _save(tensors, folder / shard)
                self._files.release()
                shard_of |= dict.fromkeys(tensors, shard)
                total_size += sum(math.prod(value.shape) * value.element_size() for value in tensors.values())
            _write_json(folder / INDEX, {"metadata": {"total_size": total_size}, "weight_map": shard_of})
            _write_json(
                folder / CONFIG, engines.quantized_settings(self._files.settings, self._format, sorted(untouched))
            )
        return total_size

    def _names_by_layer(self) -> dict[int, list[str]]:
        """The tensors outside the MoE blocks. Those of no layer come under -1."""
        in_blocks = {name for layer in self.layers.values() for name in layer.block.names}
        names: dict[int, list[str]] = defaultdict(list, {index: [] for index in self.layers})
        for name in self._files.names:
            if name not in in_blocks:
                layer = re.search(r"\b(?:layers|blocks)\.(\d+)\.", name)
                names[int(layer[1]) if layer else -1].append(name)
        return dict(sorted(names.items()))

    def _prefix(self, index: int) -> str:
        return f"{layer_prefix(self.layers[index].block.prefix)}{self._family.block}."

    def _named(self, index: int, expert: int | None, matrices: list[Matrix]) -> dict[str, Matrix]:
        """The tensors under the names that the family's published checkpoints use."""
        family, prefix = self._family, self._prefix(index)
        modules: Sequence[str] = family.projections
        if expert is not None:
            mlp = f"{prefix}experts.{expert}"
        else:
            mlp = (layer_prefix(prefix) if family.shared_beside else prefix) + family.shared[0]
            modules = family.shared_joined or USUAL_PROJECTIONS
            matrices = [export.joined(*matrices[:2]), matrices[2]] if family.shared_joined else matrices
        return {f"{mlp}.{module}": matrix for module, matrix in zip(modules, matrices, strict=True)}

    def _outside_experts(self, index: int, names: list[str]) -> Tensors:
        tensors = {name: self._files.read(name) for name in names}
        for group in engines.projections_to_quantize(self._files.settings, self._format, _linears(tensors)):
            matrices = [read_linear(self._files, name, tensors[f"{name}.weight"].shape) for name in group]
            quantized = export.quantize_joined([matrix.load() for matrix in matrices])
            for name, matrix in zip(group, quantized, strict=True):
                tensors |= export.named_tensors(name, matrix)
        if index in self.layers:
            block = self.layers[index].block
            tensors[self._prefix(index) + self._family.router[0]] = block.router().load(paddle.CPUPlace()).tensors[0]
            if block.has_bias or self.layers[index].uses_bias:
                tensors[self._prefix(index) + self._family.bias[0]] = block.bias()
            if (table := block.expert_table()) is not None:
                tensors[self._prefix(index) + self._family.id_table] = table
            if (gate := block.shared_gate()) is not None:
                tensors[self._prefix(index) + self._family.shared_gate] = gate
        return tensors

    def _experts(self, index: int, on_expert: Callable[[], object]) -> tuple[Tensors, float]:
        layer, lost, total = self.layers[index], 0.0, 0.0
        tensors: Tensors = {}
        for expert in layer.block.experts:
            matrices = layer.matrices(expert)
            quantized = export.quantize_expert(self._format, *matrices)
            for name, rounded in self._named(index, expert, quantized).items():
                tensors |= export.named_tensors(name, rounded)
            for matrix, rounded in zip(matrices, quantized, strict=True):
                lost, total = _add_squares(lost, total, matrix, rounded)
            on_expert()
        return tensors, math.sqrt(lost / total) if total else 0.0


def _linears(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".weight") for name in tensors if name.endswith(".weight") and tensors[name].ndim == 2]


def _add_squares(lost: float, total: float, matrix: Matrix, rounded: Matrix) -> tuple[float, float]:
    exact = matrix.decode()
    return lost + (rounded.decode() - exact).square().sum().item(), total + exact.square().sum().item()


def _save(tensors: Tensors, path: Path) -> None:
    try:
        safetensors.paddle.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    shutil.copymode(path.with_name(CONFIG), path)  # safetensors ignores the umask


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")
