"""One MoE layer of a checkpoint, read an expert at a time."""

import os
from collections.abc import Sequence
from typing import Any

import paddle

from paddle_moe.checkpoints.families import config_of, family_of
from paddle_moe.checkpoints.files import CheckpointFiles
from paddle_moe.checks import FLOAT_TYPES, check_int, check_tensor
from paddle_moe.formats import CODE_TYPES, FORMATS, Experts, WeightFormat
from paddle_moe.reference.fp8 import BLOCK, num_blocks


def _stored_format(settings: dict[str, Any]) -> str:
    quantization = settings.get("quantization_config")
    if not quantization:
        return "bf16"
    if isinstance(quantization, dict):
        method, block = quantization.get("quant_method"), quantization.get("weight_block_size")
        if method == "fp8" and block == [BLOCK, BLOCK]:
            return "fp8"
    raise ValueError(f"quantization_config must be absent, or FP8 in blocks of {BLOCK} x {BLOCK}, not {quantization}")


class StoredLayer:
    """Its tensors come back on the default device.

    Attributes:
        config: The layer's `MoEConfig`.
        weight_format: The format that keeps the stored weights as they are.
    """

    def __init__(self, files: CheckpointFiles, index: int) -> None:
        try:
            self._family, self.config = family_of(files.config), config_of(files.config)
            self.weight_format = _stored_format(files.config)
        except (TypeError, ValueError) as error:
            raise ValueError(f"{files.source}/config.json: {error}") from error
        self._files, self._device = files, paddle.get_device()
        self._prefix = f"model.layers.{index}.{self._family.block}."
        if self._prefix + self._family.router not in files:
            raise ValueError(
                f"{files.source} has no {self._prefix + self._family.router}: layer {index} is dense or does not exist"
            )

    def router(self) -> paddle.Tensor:
        return self._floats(self._family.router, [self.config.num_experts, self.config.hidden_size]).to(self._device)

    def selection_bias(self) -> paddle.Tensor | None:
        return self._floats(self._family.bias).to(self._device) if self._family.bias else None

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
        """The float32 gate-up and down matrices of a routed expert, or for None of the shared one."""
        tensors = self._expert(index, range(self._width(index)))
        if self.weight_format == "bf16":
            return tensors[0][0].astype("float32"), tensors[1][0].astype("float32")
        return FORMATS[self.weight_format].dequantize(tensors, 0)

    def _width(self, index: int | None) -> int:
        return self.config.shared_intermediate_size if index is None else self.config.intermediate_size

    def _expert(self, index: int | None, width: range) -> Experts:
        """One expert in the stored format."""
        if index is not None and self._prefix + self._family.stacked[0] in self._files:
            gate, up, down = self._stacked_expert(index)
        else:
            gate, up, down = self._mlp("shared_experts" if index is None else f"experts.{index}", self._width(index))
        cuts = [slice(width.start, width.stop), slice(width.start // BLOCK, num_blocks(width.stop))]
        tensors = [paddle.concat([a[cut], b[cut]]) for a, b, cut in zip(gate, up, cuts, strict=False)]
        tensors += [tensor[:, cut].contiguous() for tensor, cut in zip(down, cuts, strict=False)]
        return tuple(tensor.unsqueeze(0).to(self._device) for tensor in tensors)

    def _collect(self, weight_format: WeightFormat, indices: Sequence[int | None], width: range) -> Experts:
        specs = weight_format.specs(len(indices), self.config.hidden_size, len(width))
        stacks = tuple(paddle.empty(*spec) for spec in specs)
        for position, index in enumerate(indices):
            tensors = self._expert(index, width)
            if self.weight_format != weight_format.name:
                tensors = weight_format.quantize(*tensors)
            for stack, tensor in zip(stacks, tensors, strict=True):
                stack[position : position + 1] = tensor
        return stacks

    def _floats(self, name: str, shape: list[int] | None = None) -> paddle.Tensor:
        tensor = self._files.read(self._prefix + name, shape)
        check_tensor(f"{self._files.source}: {self._prefix}{name}", tensor, FLOAT_TYPES)
        return tensor

    def _stacked_expert(self, index: int) -> list[Experts]:
        count, hidden, width = self.config.num_experts, self.config.hidden_size, self.config.intermediate_size
        gate_up, down = self._family.stacked
        if self.weight_format != "bf16":
            raise ValueError(f"{self._files.source}: quantised experts must be stored one by one, not in {gate_up}")
        both = self._floats(gate_up, [count, 2 * width, hidden])[index]
        return [(both[:width],), (both[width:],), (self._floats(down, [count, hidden, width])[index],)]

    def _mlp(self, name: str, width: int) -> list[Experts]:
        hidden = self.config.hidden_size
        shapes = [width, hidden], [width, hidden], [hidden, width]
        return [
            self._projection(f"{name}.{projection}", shape)
            for projection, shape in zip(self._family.projections, shapes, strict=True)
        ]

    def _projection(self, name: str, shape: list[int]) -> Experts:
        if self.weight_format == "bf16":
            return (self._floats(f"{name}.weight", shape),)
        codes = self._files.read(f"{self._prefix}{name}.weight", shape)
        check_tensor(f"{self._files.source}: {self._prefix}{name}.weight", codes, CODE_TYPES)
        scales = self._floats(f"{name}.weight_scale_inv", [num_blocks(size) for size in shape])
        return codes.view("uint8"), scales.astype("float32")


def _part(name: str, part: range | None, size: int, multiple: int) -> range:
    if part is None:
        return range(size)
    if not isinstance(part, range) or part.step != 1 or not 0 <= part.start < part.stop <= size:
        raise ValueError(f"{name} must be a range within range({size}), not empty and with a step of 1, not {part!r}")
    if part.start % multiple or (part.stop % multiple and part.stop != size):
        raise ValueError(f"{name} must hold whole blocks of {multiple}, not {part}")
    return part


def open_layer(source: str | os.PathLike[str], index: int) -> StoredLayer:
    check_int("layer", index, 0)
    return StoredLayer(CheckpointFiles(source), index)
