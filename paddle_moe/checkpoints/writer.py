"""Writes a Hugging Face checkpoint whose experts are quantised, with a shard for each decoder layer."""

import contextlib
import json
import math
import os
import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import paddle
import safetensors.paddle

from paddle_moe.checkpoints.block import DOWN, GATE, STACKED, UP
from paddle_moe.checkpoints.encodings import COMPRESSED_NVFP4, FLOATS, HUGGING_FACE_FP8
from paddle_moe.checkpoints.families import family_of, uses_bias
from paddle_moe.checkpoints.files import CONFIG, INDEX, CheckpointFiles
from paddle_moe.checkpoints.layer import StoredLayer, moe_blocks
from paddle_moe.checks import FP8, check_choice
from paddle_moe.formats import FORMATS, Experts
from paddle_moe.reference.fp8 import BLOCK

ENCODINGS = {"fp8": HUGGING_FACE_FP8, "nvfp4": COMPRESSED_NVFP4}

Tensors = dict[str, paddle.Tensor]


class Quantizer:
    """Making one checks the names of all the source's tensors, so that a long run does not fail late for them.

    Attributes:
        layers: The MoE layers, by their index.
    """

    def __init__(self, source: str | os.PathLike[str], weight_format: str) -> None:
        check_choice("weight_format", weight_format, ENCODINGS)
        self._files, self._format, self._encoding = CheckpointFiles(source), weight_format, ENCODINGS[weight_format]
        self.layers = {index: StoredLayer(self._files, prefix) for index, prefix in moe_blocks(self._files).items()}
        self._family = family_of(self._files.settings)
        # ModelOpt and compressed-tensors know only experts that are stored one by one.
        self._stacked = self._family.stacked if weight_format == "fp8" else None
        encodings = {encoding for layer in self.layers.values() for encoding in layer.block.encodings.values()}
        if encodings != {FLOATS} or any(name.endswith(("_scale", "_scale_inv")) for name in self._files.names):
            raise ValueError(f"{self._files.source} is already quantised: start from the model's 16-bit checkpoint")
        first = next(iter(self.layers.values()))
        if first.block.has_paddle_layout:
            raise ValueError(
                f"{self._files.source} has Paddle's layout: give the model's Hugging Face checkpoint, or load this one "
                "with FusedMoE.from_pretrained, which quantises as it reads"
            )
        if self._stacked and (width := first.config.intermediate_size) % BLOCK:
            raise ValueError(
                f"{self._files.where()}: stacked FP8 experts must be a multiple of {BLOCK} wide, not {width}"
            )

    def write(
        self,
        dest: str | os.PathLike[str],
        overwrite: bool = False,
        on_expert: Callable[[], object] = lambda: None,
        on_layer: Callable[[int, float], object] = lambda index, error: None,
    ) -> None:
        """Make the folder `dest`, whole or not at all. `on_layer` gets the relative L2 error of a layer's weights."""
        with _new_folder(Path(dest).expanduser().resolve(), self._files.source, overwrite) as folder:
            for path in self._files.companions():
                shutil.copyfile(path, folder / path.name)
            (folder / CONFIG).touch()
            shards, total_size, untouched = self._names_by_layer(), 0, {"lm_head"}
            shard_of: dict[str, str] = {}
            for number, (index, names) in enumerate(shards.items(), 1):
                tensors = {name: self._files.read(name) for name in names} | self._routing(index)
                untouched.update(_linear_layers(tensors))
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
            quantization = _quantization_config(self._format, sorted(untouched))
            _write_json(folder / CONFIG, self._files.settings | {"quantization_config": quantization})

    def _names_by_layer(self) -> dict[int, list[str]]:
        """The tensors outside the MoE blocks. Those of no layer come under -1."""
        blocks = tuple(layer.block.prefix for layer in self.layers.values())
        names: dict[int, list[str]] = defaultdict(list, {index: [] for index in self.layers})
        for name in self._files.names:
            if not name.startswith(blocks):
                layer = re.search(r"\blayers\.(\d+)\.", name)
                names[int(layer[1]) if layer else -1].append(name)
        return dict(sorted(names.items()))

    def _prefix(self, index: int) -> str:
        return f"{self.layers[index].block.prefix.rsplit('.', 2)[0]}.{self._family.block}."

    def _routing(self, index: int) -> Tensors:
        if index not in self.layers:
            return {}
        block = self.layers[index].block
        tensors = {self._prefix(index) + self._family.router: block.router()}
        if block.has_bias or uses_bias(self._files.settings):
            tensors[f"{self._prefix(index)}{self._family.bias}"] = block.bias()
        return tensors

    def _experts(self, index: int, on_expert: Callable[[], object]) -> tuple[Tensors, float]:
        layer, weight_format = self.layers[index], FORMATS[self._format]
        quantized, lost, total = {}, 0.0, 0.0
        for expert in layer.block.encodings:
            matrices = layer.stored_expert(expert)
            tensors = weight_format.quantize_for_export(*matrices)
            for matrix, restored in zip(matrices, weight_format.dequantize(tensors, 0), strict=True):
                exact = matrix[0].astype("float32")
                lost, total = lost + _sum_of_squares(restored - exact), total + _sum_of_squares(exact)
            if not math.isfinite(total):
                raise ValueError(f"{self._files.source}: {layer.block.prefix}{_mlp(expert)} holds NaN or infinity")
            quantized[expert] = tuple(tensor[0].cpu() for tensor in tensors)
            on_expert()
        named = self._name_stacked(quantized) if self._stacked else self._name_each(quantized)
        return {self._prefix(index) + name: value for name, value in named}, math.sqrt(lost / total) if total else 0.0

    def _name_each(self, experts: dict[int | None, Experts]) -> Iterator[tuple[str, paddle.Tensor]]:
        parts = self._encoding.parts
        for expert, tensors in experts.items():
            for part, gate_up, down in zip(parts, tensors[: len(parts)], tensors[len(parts) :], strict=True):
                half = gate_up.shape[0] // 2
                for projection, value in {GATE: gate_up[:half], UP: gate_up[half:], DOWN: down}.items():
                    value = value.reciprocal() if part.inverted else value
                    value = value.view(FP8) if part.dtypes[0] == FP8 else value
                    yield f"{_mlp(expert)}.{self._family.projections[projection]}.{part.suffix}", value

    def _name_stacked(self, experts: dict[int | None, Experts]) -> Iterator[tuple[str, paddle.Tensor]]:
        stacks = [paddle.stack(tensors) for tensors in zip(*experts.values(), strict=True)]
        yield from zip(self._stacked or (), (codes.view(FP8) for codes in stacks[::2]), strict=True)
        # `transformers` renames a family's stacked weights as it loads them, but not their scales.
        yield from zip((f"{name}_scale_inv" for name in STACKED), stacks[1::2], strict=True)


def _mlp(expert: int | None) -> str:
    return "shared_experts" if expert is None else f"experts.{expert}"


def _linear_layers(tensors: Tensors) -> list[str]:
    return [name.removesuffix(".weight") for name in tensors if name.endswith(".weight") and tensors[name].ndim == 2]


def _sum_of_squares(matrix: paddle.Tensor) -> float:
    return matrix.square().sum().item()


def _quantization_config(weight_format: str, untouched: list[str]) -> dict[str, Any]:
    if weight_format == "fp8":
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [BLOCK, BLOCK],
            "modules_to_not_convert": untouched,
        }
    weights = {"type": "float", "num_bits": 4, "strategy": "tensor_group", "group_size": 16, "symmetric": True}
    return {
        "quant_method": "compressed-tensors",
        "format": "nvfp4-pack-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": {"targets": ["Linear"], "weights": weights | {"scale_dtype": "float8_e4m3fn"}}},
        "ignore": untouched,
    }


def _save(tensors: Tensors, path: Path) -> None:
    try:
        safetensors.paddle.save_file(tensors, path, {"format": "pt"})
    except safetensors.SafetensorError as error:
        raise OSError(f"Cannot write {path}: {error}") from error
    shutil.copymode(path.with_name(CONFIG), path)  # safetensors ignores the umask


def _write_json(path: Path, content: dict[str, Any]) -> None:
    path.write_text(json.dumps(content, indent=2) + "\n")


def _check_replaceable(dest: Path, source: str, overwrite: bool) -> None:
    if os.path.ismount(dest):
        raise FileExistsError(f"{dest} is a mount point, which cannot be replaced in one step: name a folder inside it")
    if not dest.exists() or (dest.is_dir() and not any(dest.iterdir())):
        return
    if os.path.isdir(source) and Path(source).resolve().is_relative_to(dest):
        raise FileExistsError(f"{dest} holds the source: name another folder")
    if not overwrite:
        raise FileExistsError(f"{dest} exists: name another folder, or pass --overwrite")
    if not (dest / CONFIG).is_file() or not any(dest.glob("*.safetensors")):
        raise FileExistsError(f"{dest} is not a checkpoint, so it is not overwritten")


@contextlib.contextmanager
def _new_folder(dest: Path, source: str, overwrite: bool) -> Iterator[Path]:
    """An empty folder that becomes `dest` if nothing goes wrong."""
    _check_replaceable(dest, source, overwrite)
    dest.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(".partial", f"{dest.name}.", dest.parent) as scratch:
        new, old = Path(scratch, "new"), Path(scratch, "old")
        new.mkdir()
        yield new
        _check_replaceable(dest, source, overwrite)
        try:
            if dest.exists():
                dest.rename(old)
            new.rename(dest)
        finally:
            if old.exists() and not dest.exists():
                old.rename(dest)
