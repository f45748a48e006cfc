"""One MoE layer of a checkpoint, read an expert at a time."""

import dataclasses
import os
from collections.abc import Iterable, Sequence

import paddle

from paddle_moe import copies, extension, places
from paddle_moe.checkpoints.block import LANGUAGE_LAYER, Block, find_blocks
from paddle_moe.checkpoints.families import config_of, family_of, hash_vocab_size, uses_bias
from paddle_moe.checkpoints.files import CheckpointFiles
from paddle_moe.checkpoints.linear import refuse_strangers
from paddle_moe.checkpoints.matrix import Matrix
from paddle_moe.checkpoints.methods import encodings_of
from paddle_moe.checkpoints.weights import Weights, blaming_settings
from paddle_moe.checks import check_int
from paddle_moe.formats import FORMATS, Experts, Stack, WeightFormat
from paddle_moe.formats.fp8 import BLOCK

# A stored kind, and another format that takes its tensors as they are.
_COMPATIBLE = {("fp8_ue8m0", "fp8"), ("nvfp4", "nvfp4_w4a4")}

# How often the files are unmapped as a layer is read. Each time costs the parsing of their headers.
_RELEASES = 8


class StoredLayer:
    """Its tensors come back on `device`, or on the default one. Experts go by their index, the shared one by None.

    Attributes:
        config: The layer's `MoEConfig`.
        uses_bias: Whether its router has a selection bias.
        block: Its tensors as they are stored.
    """

    def __init__(
        self, weights: Weights, prefix: str, device: paddle.base.core.Place | None = None, modality: str = "text"
    ) -> None:
        self.settings = settings = weights.settings
        with blaming_settings(weights):
            table_rows = hash_vocab_size(settings, int(match[1])) if (match := LANGUAGE_LAYER.match(prefix)) else 0
            self.config = dataclasses.replace(config_of(settings, modality), hash_vocab_size=table_rows)
            self.uses_bias = uses_bias(settings) and not table_rows
            configs = {name: config_of(settings, name) for name in family_of(settings).modalities}
            configs[modality] = self.config
            encodings = encodings_of(settings)
        blocks, first_expert = {}, 0
        for name, config in configs.items():  # Find all the experts now, so that every tensor is accounted for.
            family = family_of(settings, name)
            if name == modality or any(prefix + router in weights.names for router in family.router):
                blocks[name] = Block(weights, prefix, family, config, encodings, first_expert)
            first_expert += config.num_experts
        self.block = blocks[modality]
        refuse_strangers(weights, self.block.names.difference(*(block.known for block in blocks.values())))
        self._weights = weights
        self._name, self._device = f"{weights.source}: {prefix}".rstrip(":. "), device or places.default_place()

    @property
    def kinds(self) -> set[str]:
        """The kinds in which these experts' matrices are stored."""
        return self.kinds_of(self.block.experts)

    def kinds_of(self, experts: Iterable[int | None]) -> set[str]:
        return {stored.kind for expert in experts for stored in self.block.experts[expert]}

    @property
    def weight_format(self) -> str:
        """The format that keeps the routed experts' weights as they are, and suits the device."""
        name = self._format_of(range(self.config.num_experts), "routed experts", "weight_format")
        if self._is_calibrated() and extension.capability(paddle.empty([1], "uint8", device=self._device)) == 100:
            return "nvfp4_w4a4"
        return name

    @property
    def shared_format(self) -> str | None:
        """The shared expert's, if it is stored in another kind than the routed ones."""
        if None not in self.block.experts or len(self.kinds) == 1:
            return None
        return self._format_of([None], "a shared expert", "shared_format")

    def _format_of(self, experts: Iterable[int | None], what: str, argument: str) -> str:
        first, *others = sorted(self.kinds_of(experts))
        if others or first not in FORMATS:
            cause = (
                f" and in {' and '.join(others)}, but one format holds them all"
                if others
                else ", which no layer holds as they are"
            )
            raise ValueError(
                f'{self._name} has {what} in {first}{cause}. Pass {argument}: "bf16" is the most accurate.'
            )
        return first

    def router(self) -> paddle.Tensor:
        return self.block.router().load(self._device).tensors[0]

    def selection_bias(self) -> paddle.Tensor | None:
        # Not checked: a bias of -infinity keeps an expert from being chosen.
        return places.moved(self.block.bias(), self._device) if self.uses_bias else None

    def expert_table(self) -> paddle.Tensor | None:
        return self._moved(self.block.expert_table())

    def router_bias(self) -> paddle.Tensor | None:
        return self._moved(self.block.router_bias())

    def shared_gate(self) -> paddle.Tensor | None:
        return self._moved(self.block.shared_gate())

    def expert_biases(self) -> tuple[paddle.Tensor, paddle.Tensor] | None:
        """Of all the routed experts: [experts, 2 * width] with gate's first, and [experts, hidden]."""
        biases = self.block.expert_biases()
        return biases and (places.moved(biases[0], self._device), places.moved(biases[1], self._device))

    def activation_scales(self) -> paddle.Tensor:
        """amax / 2688 of each expert's input and SwiGLU output, as [experts, 2]. A shared one in NVFP4 counts too."""
        if not self._is_calibrated():
            raise ValueError(f'{self._name} has no activation scales, which "nvfp4_w4a4" needs. "nvfp4" needs none.')
        rows = []
        for expert, matrices in self.block.experts.items():
            if all(stored.is_calibrated for stored in matrices):
                gate, up, down = (stored.input_scale(expert) for stored in matrices)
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

    def matrices(self, expert: int | None, width: range | None = None) -> list[Matrix]:
        """An expert's gate, up and down in the kinds that they are stored in, checked to be finite."""
        return [matrix.load(self._device) for matrix in self.block.matrices(expert, width)]

    def float_expert(self, index: int | None) -> tuple[paddle.Tensor, paddle.Tensor]:
        """An expert's float32 gate-up and down matrices."""
        return _decoded(*self.matrices(index))

    def _moved(self, tensor: paddle.Tensor | None) -> paddle.Tensor | None:
        return None if tensor is None else places.moved(tensor, self._device)

    def _is_calibrated(self) -> bool:
        """A shared expert that is not in NVFP4 needs no activation scales."""
        experts = [each for each in self.block.experts if each is not None or self.kinds_of([None]) == {"nvfp4"}]
        return all(stored.is_calibrated for expert in experts for stored in self.block.experts[expert])

    def _collect(self, weight_format: WeightFormat, experts: Sequence[int | None], width: range) -> Experts:
        specs = Experts.specs(weight_format, len(experts), self.config.hidden_size, len(width))
        stacks = specs.map(lambda spec: paddle.empty(*spec, device=self._device))
        for position, expert in enumerate(experts):
            gate, up, down = (_in_format(weight_format, matrix) for matrix in self.matrices(expert, width))
            with places.as_default(down["weight"].place):
                for name, halves in stacks.gate_up.items():
                    rows = halves.shape[1] // 2
                    for half, tensors in enumerate((gate, up)):
                        copies.write_rows(
                            halves[position], half * rows, tensors[name].reshape([rows, *halves.shape[2:]])
                        )
                for name, stack in stacks.down.items():
                    copies.write_rows(stack, position, down[name].reshape([1, *stack.shape[1:]]))
            if position % -(-len(experts) // _RELEASES) == 0:
                self._weights.release()
        return stacks


def _decoded(gate: Matrix, up: Matrix, down: Matrix) -> tuple[paddle.Tensor, paddle.Tensor]:
    return paddle.concat([gate.decode(), up.decode()]), down.decode()


def _in_format(weight_format: WeightFormat, matrix: Matrix) -> Stack:
    """The matrix's tensors in that format. Their shapes are not final."""
    is_kept = matrix.kind == weight_format.name or (matrix.kind, weight_format.name) in _COMPATIBLE
    if is_kept and matrix.tensors[0].dtype not in (paddle.float16, paddle.float32):
        return dict(zip(weight_format.tensor_names, matrix.tensors, strict=True))
    return weight_format.quantize((matrix.tensors[0] if matrix.kind == "bf16" else matrix.decode()).unsqueeze(0))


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
    with blaming_settings(files):
        family = family_of(files.settings)
        encodings_of(files.settings)  # before any shard is downloaded
    if blocks := find_blocks(files, family):
        return blocks
    raise ValueError(
        f"{files.source} has no MoE layer: no tensor is named model.layers.N.{family.block}.{family.router[0]}"
    )


def open_layer(source: str | os.PathLike[str], index: int, modality: str = "text") -> StoredLayer:
    """`modality` is "vision" for the experts that ERNIE-4.5-VL has for image tokens."""
    check_int("layer", index, 0)
    files = CheckpointFiles(source)
    blocks = moe_blocks(files)
    if index not in blocks:
        layers = ", ".join(map(str, blocks))
        raise ValueError(f"{files.source}: layer {index} is dense or does not exist. The MoE layers are {layers}.")
    return StoredLayer(files, blocks[index], modality=modality)
