"""Finds the tensors of one MoE block, whichever way they are named, joined and transposed."""

import functools
import re
from collections.abc import Iterable, Sequence

import paddle

from paddle_moe import places
from paddle_moe.backends.finite import check_finite
from paddle_moe.checkpoints.encodings import KNOWN, Encoding
from paddle_moe.checkpoints.family_rows import STACKED, USUAL_PROJECTIONS, Family
from paddle_moe.checkpoints.linear import Source, StoredMatrix, read_checked
from paddle_moe.checkpoints.matrix import Matrix
from paddle_moe.checkpoints.weights import Weights
from paddle_moe.checks import FLOAT_TYPES, INDEX_TYPES
from paddle_moe.config import MoEConfig
from paddle_moe.router import check_expert_table

GATE, UP, DOWN = PROJECTIONS = range(3)

_PADDLE_FUSED = "up_gate_proj"  # always [in, out], with gate first despite the name
# Match only the language model's layers, since a vision or speech encoder may have experts too.
LANGUAGE_LAYER = re.compile(r"(?:(?:model|ernie|language_model|thinker)\.)*(?:layers|blocks)\.(\d+)\.\w+\.")


def find_blocks(weights: Weights, family: Family) -> dict[int, str]:
    """The index of each decoder layer that has a router, and the prefix of its MoE block's tensors."""
    matches = (LANGUAGE_LAYER.match(name) for name in weights.names if name.endswith(family.router))
    return dict(
        sorted((int(match[1]), match[0]) for match in matches if match and match.string[match.end() :] in family.router)
    )


def layer_prefix(block_prefix: str) -> str:
    return re.sub(r"\w+\.$", "", block_prefix)


class Block:
    """One router and its experts. Experts go by their index, and the shared one by None.

    Attributes:
        names: Of all tensors in the block, and in a shared expert beside it.
        known: Of those that have a place here.
        experts: All of them, the shared one last, each with what holds its gate, up and down matrices.
    """

    def __init__(
        self,
        weights: Weights,
        prefix: str,
        family: Family,
        config: MoEConfig,
        encodings: Sequence[Encoding],
        first_expert: int = 0,
    ) -> None:
        self._weights, self.prefix, self._family, self._config = weights, prefix, family, config
        self._first_expert = first_expert
        self._shared = [(layer_prefix(prefix) if family.shared_beside else prefix) + name for name in family.shared]
        self.names = {name for start in (prefix, f"{self._shared[0]}.") for name in weights.names_under(start)}
        self._router = self._first(prefix + name for name in family.router) or prefix + family.router[0]
        self._table = prefix + family.id_table if config.hash_vocab_size else None
        if self._table and self._table not in self.names:
            raise ValueError(f"{weights.source} has no tensor {self._table}, though the config makes this a hash layer")
        self._bias = None if self._table else self._first(prefix + name for name in family.bias)
        self._stacks = [(prefix + pair[0], prefix + pair[1]) for pair in (family.stacked, STACKED) if pair]
        has_fused = any(_PADDLE_FUSED in name for name in self.names)
        if self._router.removeprefix(prefix) in family.in_out_routers:
            self._router_in_out, self._in_out = True, has_fused
        else:
            self._router_in_out = self._in_out = self._is_in_out(has_fused)
        self._stacks_in_out = self._in_out or self._has_in_out_stack()
        self.has_paddle_layout = has_fused or self._in_out
        self.experts = {
            expert: [self._find(expert, projection, encodings) for projection in PROJECTIONS]
            for expert in [*range(config.num_experts), *[None] * bool(config.shared_intermediate_size)]
        }
        self.known = {name for matrices in self.experts.values() for stored in matrices for name in stored.names}
        self.known.update(filter(None, (self._router, self._bias, self._table)), self._extra_shapes())

    def router(self) -> Matrix:
        """Floats, [experts, hidden]."""
        shape, in_out = (self._config.num_experts, self._config.hidden_size), self._router_in_out
        weight = read_checked(self._weights, self._router, FLOAT_TYPES, list(shape[::-1] if in_out else shape))
        name = f"{self._weights.where(self._router)}: {self._router}"
        return Matrix(name, "bf16", shape, (weight.T if in_out else weight,))

    @property
    def has_bias(self) -> bool:
        return self._bias is not None

    def bias(self) -> paddle.Tensor:
        """[experts] or [1, experts]"""
        name, count = self._bias or self.prefix + self._family.bias[0], self._config.num_experts
        rows = len(self._family.modalities) if name == self.prefix + self._family.bias[0] else 0
        if rows:
            return read_checked(self._weights, name, FLOAT_TYPES, [rows, count])[self._family.position]
        return read_checked(self._weights, name, FLOAT_TYPES, [count], [1, count])

    def expert_table(self) -> paddle.Tensor | None:
        """A hash layer's experts for each token id."""
        if not (name := self._table):
            return None
        table = read_checked(self._weights, name, INDEX_TYPES, [self._config.hash_vocab_size, self._config.top_k])
        check_expert_table(f"{self._weights.where(name)}: {name}", table, self._config.num_experts)
        return table

    def router_bias(self) -> paddle.Tensor | None:
        return self._read_extra(self._family.router_bias)

    def shared_gate(self) -> paddle.Tensor | None:
        return self._read_extra(self._family.shared_gate)

    def expert_biases(self) -> tuple[paddle.Tensor, paddle.Tensor] | None:
        """[experts, 2 * width] with gate's first, and [experts, hidden]."""
        gate_up, down = (self._read_extra(f"{stack}_bias") for stack in STACKED)
        if gate_up is None or down is None:
            return None
        with places.as_default(gate_up.place):
            halves = gate_up.reshape([len(gate_up), -1, 2]).mT if self._family.interleaved else gate_up
            return halves.contiguous().reshape(gate_up.shape), down

    def matrices(self, expert: int | None, width: range | None = None) -> list[Matrix]:
        """An expert's gate, up and down, cut to a range of the intermediate width."""
        gate, up, down = (stored.read(expert) for stored in self.experts[expert])
        return [gate.cut(0, width), up.cut(0, width), down.cut(1, width)] if width else [gate, up, down]

    def _read_extra(self, name: str) -> paddle.Tensor | None:
        """None if the config has no such tensor. Paddle's layout has a single row as a column."""
        name = self.prefix + name
        if (shape := self._extra_shapes().get(name)) is None:
            return None
        tensor = read_checked(self._weights, name, FLOAT_TYPES, shape, *[shape[::-1]] * (shape[0] == 1)).reshape(shape)
        check_finite(f"{self._weights.where(name)}: {name}", tensor)
        return tensor

    def _extra_shapes(self) -> dict[str, list[int]]:
        config, family, count = self._config, self._family, self._config.num_experts
        shapes = {family.router_bias: [count]} if config.router_bias else {}
        shapes |= {family.shared_gate: [1, config.hidden_size]} if config.shared_gate else {}
        for stack, rows in zip(STACKED, (2 * config.intermediate_size, config.hidden_size), strict=True):
            shapes |= {f"{stack}_bias": [count, rows]} if config.expert_bias else {}
        return {self.prefix + name: shape for name, shape in shapes.items()}

    def _first(self, names: Iterable[str]) -> str | None:
        return next((name for name in names if name in self.names), None)

    def _is_in_out(self, has_fused: bool) -> bool:
        """Whether matrices are [in, out] as in Paddle, not [out, in]. The router's shape tells, unless it is square."""
        shape = [self._config.hidden_size, self._config.num_experts]
        if self._weights.in_out or shape[0] == shape[1]:
            return self._weights.in_out or has_fused
        return read_checked(self._weights, self._router, FLOAT_TYPES).shape == shape

    def _has_in_out_stack(self) -> bool:
        """Qwen3-VL's stacks come either way round. Gate-up and down are never both square, so one of them tells."""
        hidden, width = self._config.hidden_size, self._config.intermediate_size
        return any(
            name in self.names and shape[0] != shape[1] and self._weights.read(name).shape[1:] == shape
            for pair in self._stacks
            for name, shape in zip(pair, ([hidden, 2 * width], [width, hidden]), strict=True)
        )

    def _mlps(self, expert: int | None) -> list[str]:
        return self._shared if expert is None else [f"{self.prefix}experts.{self._first_expert + expert}"]

    def _locate(self, expert: int | None, projection: int, suffix: str) -> Source | None:
        """Search for each part separately, since `transformers` may store codes per expert and their scales stacked."""
        family, mlps, is_down = self._family, self._mlps(expert), projection == DOWN
        half = None if is_down else projection

        def in_mlp(*modules: str) -> str | None:
            return self._first(f"{mlp}.{module}.{suffix}" for mlp in mlps for module in modules)

        if name := in_mlp(family.projections[projection], USUAL_PROJECTIONS[projection]):
            return Source(name, self._in_out)
        if not is_down and (name := in_mlp(_PADDLE_FUSED)):
            return Source(name, True, half=half)
        if expert is None:
            name = in_mlp(family.shared_joined[is_down]) if family.shared_joined else None
            return Source(name, self._in_out, half=half) if name else None
        ending = suffix.removeprefix("weight") if suffix.startswith("weight") else f"_{suffix}"
        name = self._first(pair[is_down] + ending for pair in self._stacks)
        return Source(name, self._stacks_in_out, self._config.num_experts, half, family.interleaved) if name else None

    def _find(self, expert: int | None, projection: int, encodings: Sequence[Encoding]) -> StoredMatrix:
        config, locate = self._config, functools.partial(self._locate, expert, projection)
        width = config.shared_intermediate_size if expert is None else config.intermediate_size
        shape = (config.hidden_size, width) if projection == DOWN else (width, config.hidden_size)
        if stored := StoredMatrix.find(self._weights, encodings, locate, shape):
            return stored
        mlp = self._mlps(expert)[0]
        found = sorted(name.removeprefix(f"{mlp}.") for name in self.names if name.startswith(f"{mlp}."))
        cause = (
            f"holds {', '.join(found)}, but experts must be {KNOWN}" if found else "is missing, though in the config"
        )
        raise ValueError(f"{self._weights.source}: {mlp} {cause}")
