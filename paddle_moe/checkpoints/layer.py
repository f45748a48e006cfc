"""One MoE layer of a checkpoint, read an expert at a time."""

import contextlib
import os
from collections.abc import Iterator, Sequence

import numpy as np
import paddle

from paddle_moe import extension
from paddle_moe.checkpoints.block import DOWN, GATE, UP, Block, Weights, find_blocks
from paddle_moe.checkpoints.encodings import FLOATS, fp8_format_of
from paddle_moe.checkpoints.families import config_of, family_of, uses_bias
from paddle_moe.checkpoints.files import CheckpointFiles
from paddle_moe.checks import check_int
from paddle_moe.formats import FORMATS, Experts, WeightFormat
from paddle_moe.reference.fp8 import BLOCK

# A stored format, and another that takes its tensors as they are.
_COMPATIBLE = {("fp8_ue8m0", "fp8"), ("nvfp4", "nvfp4_w4a4")}

# How often the files are unmapped as a layer is read. Each time costs the parsing of their headers.
_RELEASES = 8


@contextlib.contextmanager
def _blaming_settings(weights: Weights) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{weights.where()}: {error}") from error


class StoredLayer:
    """Its tensors come back on `device`, or on the default one. Experts go by their index, the shared one by None.

    Attributes:
        config: The layer's `MoEConfig`.
        block: Its tensors as they are stored.
    """

    def __init__(self, weights: Weights, prefix: str, device: paddle.base.core.Place | None = None) -> None:
        with _blaming_settings(weights):
            self.config, self._uses_bias = config_of(weights.settings), uses_bias(weights.settings)
            fp8_format = fp8_format_of(weights.settings)
        self.block = Block(weights, prefix, family_of(weights.settings), self.config)
        self._formats = {
            expert: fp8_format if encoding.weight_format == "fp8" else encoding.weight_format
            for expert, encoding in self.block.encodings.items()
        }
        self._weights = weights
        self._name, self._device = f"{weights.source}: {prefix}".rstrip(":. "), device or paddle.get_device()

    @property
    def weight_format(self) -> str:
        """The format that keeps the stored weights as they are, and suits the device."""
        first, *others = sorted(set(self._formats.values()))
        if others:
            raise ValueError(
                f"{self._name} has experts in {first} and in {' and '.join(others)}, but a layer has one format. "
                'Pass weight_format: "bf16" loses least.'
            )
        if self._is_calibrated() and extension.capability(paddle.empty([1], "uint8", device=self._device)) == 100:
            return "nvfp4_w4a4"
        return first

    def router(self) -> paddle.Tensor:
        return self._on_device(self.block.router())

    def selection_bias(self) -> paddle.Tensor | None:
        return self._on_device(self.block.bias()) if self._uses_bias else None

    def activation_scales(self) -> paddle.Tensor:
        """amax / 2688 of each expert's input and SwiGLU output, as [experts, 2]. The shared expert counts as one."""
        if not self._is_calibrated():
            raise ValueError(f'{self._name} has no activation scales, which "nvfp4_w4a4" needs. "nvfp4" needs none.')
        rows = []
        for expert, encoding in self.block.encodings.items():
            assert encoding.input_scale
            gate, up, down = (self.block.read(expert, at, encoding.input_scale).item() for at in (GATE, UP, DOWN))
            rows.append([max(gate, up), down])
        return paddle.to_tensor(rows, "float32", self._device)

    def routed(self, weight_format: WeightFormat, experts: range | None = None, width: range | None = None) -> Experts:
        """The routed experts in `weight_format`, or some of them, or a part of each. Nothing else is read.

        Args:
            experts: Which experts; by default all.
            width: Which part of the intermediate width, in whole blocks of 128 (the last may be short).
        """
        experts = _part("experts", experts, self.config.num_experts, 1)
        return self._collect(weight_format, experts, _part("width", width, self.config.intermediate_size, BLOCK))

    def shared(self, weight_format: WeightFormat, width: range | None = None) -> Experts:
        """The shared expert, or a part of its width, as a stack of one."""
        return self._collect(weight_format, [None], _part("width", width, self.config.shared_intermediate_size, BLOCK))

    def float_expert(self, index: int | None) -> tuple[paddle.Tensor, paddle.Tensor]:
        """An expert's float32 gate-up and down matrices."""
        return FORMATS[self._formats[index]].dequantize(self.stored_expert(index), 0)

    def stored_expert(self, expert: int | None, width: range | None = None) -> Experts:
        """An expert in the format that it is stored in, as a stack of one. Floats keep their dtypes."""
        gate_up, down = [], []
        for part in self.block.encodings[expert].parts:
            halves = [self.block.read(expert, projection, part, width).contiguous() for projection in (GATE, UP)]
            gate_up.append(paddle.concat(halves))
            down.append(self.block.read(expert, DOWN, part, width))
        tensors = tuple(self._on_device(tensor).unsqueeze(0) for tensor in gate_up + down)
        if self._formats[expert] == "fp8_ue8m0" and not all(map(_are_powers_of_two, tensors[1::2])):
            raise ValueError(f"{self._name} has scales that are not powers of two, though scale_fmt is ue8m0")
        return tensors

    def _is_calibrated(self) -> bool:
        scales = ((expert, encoding.input_scale) for expert, encoding in self.block.encodings.items())
        return all(scale and self.block.has(expert, scale) for expert, scale in scales)

    def _on_device(self, tensor: paddle.Tensor) -> paddle.Tensor:
        return tensor.contiguous().to(self._device)

    def _collect(self, weight_format: WeightFormat, experts: Sequence[int | None], width: range) -> Experts:
        specs = weight_format.specs(len(experts), self.config.hidden_size, len(width))
        stacks = tuple(paddle.empty(*spec, device=self._device) for spec in specs)
        for position, expert in enumerate(experts):
            for stack, tensor in zip(stacks, self._converted(expert, width, weight_format), strict=True):
                stack[position : position + 1] = tensor
            if position % -(-len(experts) // _RELEASES) == 0:
                self._weights.release()
        return stacks

    def _converted(self, expert: int | None, width: range, weight_format: WeightFormat) -> Experts:
        stored, tensors = self._formats[expert], self.stored_expert(expert, width)
        if self.block.encodings[expert] is FLOATS:
            return weight_format.quantize(*tensors)
        if stored == weight_format.name or (stored, weight_format.name) in _COMPATIBLE:
            return tensors
        return weight_format.quantize(*(matrix.unsqueeze(0) for matrix in FORMATS[stored].dequantize(tensors, 0)))


def _are_powers_of_two(scales: paddle.Tensor) -> bool:
    return bool((np.frexp(scales.numpy())[0] == 0.5).all())


def _part(name: str, part: range | None, size: int, multiple: int) -> range:
    if part is None:
        return range(size)
    if not isinstance(part, range) or part.step != 1 or not 0 <= part.start < part.stop <= size:
        raise ValueError(f"{name} must be a range within range({size}), not empty and with a step of 1, not {part!r}")
    if part.start % multiple or (part.stop % multiple and part.stop != size):
        raise ValueError(f"{name} must hold whole blocks of {multiple}, not {part}")
    return part


def moe_blocks(files: CheckpointFiles) -> dict[int, str]:
    """The index of each MoE layer, and the prefix of its block's tensors."""
    with _blaming_settings(files):
        family = family_of(files.settings)
        fp8_format_of(files.settings)  # before any shard is downloaded
    if blocks := find_blocks(files, family):
        return blocks
    raise ValueError(
        f"{files.source} has no MoE layer: no tensor is named model.layers.N.{family.block}.{family.router}"
    )


def open_layer(source: str | os.PathLike[str], index: int) -> StoredLayer:
    check_int("layer", index, 0)
    files = CheckpointFiles(source)
    blocks = moe_blocks(files)
    if index not in blocks:
        layers = ", ".join(map(str, blocks))
        raise ValueError(f"{files.source}: layer {index} is dense or does not exist. The MoE layers are {layers}.")
    return StoredLayer(files, blocks[index])
