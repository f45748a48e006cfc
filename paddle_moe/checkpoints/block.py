"""Finds the tensors of one MoE block, whichever way they are named, joined and transposed."""

import functools
import re
from collections.abc import Sequence

import paddle

from paddle_moe.checkpoints.encodings import KNOWN, Encoding
from paddle_moe.checkpoints.families import Family
from paddle_moe.checkpoints.linear import Source, StoredMatrix, read_checked, refuse_strangers
from paddle_moe.checkpoints.matrix import Matrix
from paddle_moe.checkpoints.weights import Weights
from paddle_moe.checks import FLOAT_TYPES
from paddle_moe.config import MoEConfig

GATE, UP, DOWN = PROJECTIONS = range(3)

_STACKED = ("experts.gate_up_proj", "experts.down_proj")
_PADDLE_FUSED = "up_gate_proj"  # always [in, out], with gate first despite the name
_LAYER = re.compile(r"(?:model\.|ernie\.)?layers\.(\d+)\.\w+\.")


def find_blocks(weights: Weights, family: Family) -> dict[int, str]:
    """The index of each decoder layer that has a router, and the prefix of its MoE block's tensors."""
    routers = _router_names(family)
    matches = (_LAYER.match(name) for name in weights.names if name.endswith(routers))
    return dict(
        sorted((int(match[1]), match[0]) for match in matches if match and match.string[match.end() :] in routers)
    )


def _router_names(family: Family) -> tuple[str, ...]:
    return family.router, "router.weight"


class Block:
    """Experts go by their index, and the shared one by None.

    Attributes:
        names: Of all its tensors.
        experts: All of them, the shared one last, each with what holds its gate, up and down matrices.
    """

    def __init__(
        self, weights: Weights, prefix: str, family: Family, config: MoEConfig, encodings: Sequence[Encoding]
    ) -> None:
        self._weights, self.prefix, self._family, self._config = weights, prefix, family, config
        self.names = set(weights.names_under(prefix))
        self._router = self._first(*_router_names(family)) or prefix + family.router
        self._bias = self._first(f"{family.bias}", f"gate.{family.bias}")
        has_fused = any(_PADDLE_FUSED in name for name in self.names)
        self._in_out = self._is_in_out(has_fused)
        self.has_paddle_layout = has_fused or self._in_out
        self.experts = {
            expert: [self._find(expert, projection, encodings) for projection in PROJECTIONS]
            for expert in [*range(config.num_experts), *[None] * bool(config.shared_intermediate_size)]
        }
        known = {name for matrices in self.experts.values() for stored in matrices for name in stored.names}
        refuse_strangers(weights, [name for name in self.names - known if name not in (self._router, self._bias)])

    def router(self) -> Matrix:
        """Floats, [experts, hidden]."""
        shape = self._config.num_experts, self._config.hidden_size
        weight = read_checked(self._weights, self._router, FLOAT_TYPES, list(shape[::-1] if self._in_out else shape))
        name = f"{self._weights.where(self._router)}: {self._router}"
        return Matrix(name, "bf16", shape, (weight.T if self._in_out else weight,))

    @property
    def has_bias(self) -> bool:
        return self._bias is not None

    def bias(self) -> paddle.Tensor:
        """[experts] or [1, experts]"""
        name, count = self._bias or f"{self.prefix}{self._family.bias}", self._config.num_experts
        return read_checked(self._weights, name, FLOAT_TYPES, [count], [1, count])

    def matrices(self, expert: int | None, width: range | None = None) -> list[Matrix]:
        """An expert's gate, up and down, cut to a range of the intermediate width."""
        gate, up, down = (stored.read(expert) for stored in self.experts[expert])
        return [gate.cut(0, width), up.cut(0, width), down.cut(1, width)] if width else [gate, up, down]

    def _first(self, *names: str) -> str | None:
        return next((self.prefix + name for name in names if self.prefix + name in self.names), None)

    def _is_in_out(self, has_fused: bool) -> bool:
        """Whether matrices are [in, out] as in Paddle, not [out, in]. The router's shape tells, unless it is square."""
        shape = [self._config.hidden_size, self._config.num_experts]
        if self._weights.in_out or shape[0] == shape[1]:
            return self._weights.in_out or has_fused
        return read_checked(self._weights, self._router, FLOAT_TYPES).shape == shape

    def _locate(self, expert: int | None, projection: int, suffix: str) -> Source | None:
        """For each part alone, since `transformers` may store codes one by one and their scales stacked."""
        mlp, half = mlp_name(expert), None if projection == DOWN else projection
        if name := self._first(f"{mlp}.{self._family.projections[projection]}.{suffix}"):
            return Source(name, self._in_out)
        if projection != DOWN and (name := self._first(f"{mlp}.{_PADDLE_FUSED}.{suffix}")):
            return Source(name, True, half=half)
        stems = (pair[projection == DOWN] for pair in (self._family.stacked, _STACKED) if pair and expert is not None)
        if name := self._first(*(stem + suffix.removeprefix("weight") for stem in stems)):
            return Source(name, self._in_out, self._config.num_experts, half)
        return None

    def _find(self, expert: int | None, projection: int, encodings: Sequence[Encoding]) -> StoredMatrix:
        config, locate = self._config, functools.partial(self._locate, expert, projection)
        width = config.shared_intermediate_size if expert is None else config.intermediate_size
        shape = (config.hidden_size, width) if projection == DOWN else (width, config.hidden_size)
        if stored := StoredMatrix.find(self._weights, encodings, locate, shape):
            return stored
        mlp = f"{self.prefix}{mlp_name(expert)}."
        found = sorted(name.removeprefix(mlp) for name in self.names if name.startswith(mlp))
        cause = (
            f"holds {', '.join(found)}, but experts must be {KNOWN}" if found else "is missing, though in the config"
        )
        raise ValueError(f"{self._weights.source}: {mlp[:-1]} {cause}")


def mlp_name(expert: int | None) -> str:
    return "shared_experts" if expert is None else f"experts.{expert}"
