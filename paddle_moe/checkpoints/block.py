"""Finds the tensors of one MoE block, whichever way they are named, joined and transposed."""

import functools
import itertools
import re
from collections.abc import Collection
from typing import Any, NamedTuple, Protocol

import paddle

from paddle_moe.checkpoints.encodings import ENCODINGS, KNOWN, Encoding, Part
from paddle_moe.checkpoints.families import Family
from paddle_moe.checks import FLOAT_TYPES, FP8, dtype_name
from paddle_moe.config import MoEConfig

GATE, UP, DOWN = PROJECTIONS = range(3)

STACKED = ("experts.gate_up_proj", "experts.down_proj")
_PADDLE_FUSED = "up_gate_proj"  # always [in, out], with gate first despite the name
_BOOKKEEPING = (".expert_usage", ".weight_shape")
_LAYER = re.compile(r"(?:model\.|ernie\.)?layers\.(\d+)\.\w+\.")


class Weights(Protocol):
    """Named tensors and a model's settings: a checkpoint's files, or a block in memory."""

    source: str
    settings: dict[str, Any]
    in_out: bool  # whether matrices are known to be [in, out]

    @property
    def names(self) -> Collection[str]: ...

    def where(self, name: str | None = None) -> str: ...

    def read(self, name: str) -> paddle.Tensor: ...

    def release(self) -> None: ...


def find_blocks(weights: Weights, family: Family) -> dict[int, str]:
    """The index of each decoder layer that has a router, and the prefix of its MoE block's tensors."""
    routers = _router_names(family)
    matches = (_LAYER.match(name) for name in weights.names if name.endswith(routers))
    return dict(
        sorted((int(match[1]), match[0]) for match in matches if match and match.string[match.end() :] in routers)
    )


def _router_names(family: Family) -> tuple[str, ...]:
    return family.router, "router.weight"


class _Place(NamedTuple):
    name: str
    joined: bool  # gate and up in one tensor
    stacked: bool  # all experts in one tensor
    in_out: bool | None  # None: like the router


class Block:
    """Experts go by their index, and the shared one by None. Making a block reads no tensor.

    Attributes:
        names: Of all its tensors, without `prefix`.
        encodings: How each expert is stored.
    """

    def __init__(self, weights: Weights, prefix: str, family: Family, config: MoEConfig) -> None:
        self._weights, self.prefix, self._family, self._config = weights, prefix, family, config
        self.names = {name.removeprefix(prefix) for name in weights.names if name.startswith(prefix)}
        self._router = next((name for name in _router_names(family) if name in self.names), family.router)
        self._has_fused = any(_PADDLE_FUSED in name for name in self.names)
        self._bias = next((name for name in (family.bias, f"gate.{family.bias}") if name in self.names), None)
        self._known = {self._router, self._bias}
        experts = [*range(config.num_experts), *[None] * bool(config.shared_intermediate_size)]
        self.encodings = {expert: self._find_encoding(expert) for expert in experts}
        # Any of these could change the result: a bias, a zero point, an adapter, more experts than the config says.
        if unknown := sorted(name for name in self.names - self._known if not name.endswith(_BOOKKEEPING)):
            raise ValueError(
                f"{self._where(unknown[0])} has no place in the layer that the config describes, whose experts must "
                f"be {KNOWN}"
            )

    @functools.cached_property
    def in_out(self) -> bool:
        """Whether matrices are [in, out] as in Paddle, not [out, in]. The router's shape tells, unless it is square."""
        shape = [self._config.hidden_size, self._config.num_experts]
        if self._weights.in_out or shape[0] == shape[1]:
            return self._weights.in_out or self._has_fused
        return self._read(self._router, FLOAT_TYPES).shape == shape

    @property
    def has_paddle_layout(self) -> bool:
        return self._has_fused or self.in_out

    def check(self) -> None:
        """Look at the dtype and shape of every expert's tensors."""
        for expert, encoding in self.encodings.items():
            for projection, part in itertools.product(PROJECTIONS, encoding.parts):
                self.read(expert, projection, part)

    def router(self) -> paddle.Tensor:
        """[experts, hidden]"""
        shape = [self._config.num_experts, self._config.hidden_size]
        weight = self._read(self._router, FLOAT_TYPES, shape[::-1] if self.in_out else shape)
        return weight.T if self.in_out else weight

    @property
    def has_bias(self) -> bool:
        return self._bias is not None

    def bias(self) -> paddle.Tensor:
        """[experts] or [1, experts]"""
        count = self._config.num_experts
        return self._read(self._bias or str(self._family.bias), FLOAT_TYPES, [count], [1, count])

    def has(self, expert: int | None, part: Part) -> bool:
        return all(self._find(expert, projection, part) for projection in PROJECTIONS)

    def read(self, expert: int | None, projection: int, part: Part, width: range | None = None) -> paddle.Tensor:
        """One part of one matrix, as [out, in] or [1], cut to a range of the intermediate width.

        Scales are float32, as our formats hold them. All else is a view.
        """
        place = self._find(expert, projection, part)
        assert place
        if part.cell is None:
            return self._read_scale(place.name, part)
        size = self._config.shared_intermediate_size if expert is None else self._config.intermediate_size
        axis = 1 if projection == DOWN else 0
        step = part.cell[axis]
        if place.joined and size % step:
            raise ValueError(
                f"{self._where(place.name)} joins gate and up, so their width must be a multiple of {step}, not {size}"
            )
        entries = -(-size // step)
        shape = [-(-self._config.hidden_size // cell) for cell in part.cell]
        shape[axis] = 2 * entries if place.joined else entries
        in_out = self.in_out if place.in_out is None else place.in_out
        shape = [self._config.num_experts] * place.stacked + (shape[::-1] if in_out else shape)
        tensor = self._read(place.name, part.dtypes, shape)
        tensor = tensor[expert] if place.stacked else tensor
        tensor = tensor.T if in_out else tensor
        width, offset = width or range(size), entries if place.joined and projection == UP else 0
        cut = slice(offset + width.start // step, offset - (-width.stop // step))
        tensor = tensor[:, cut] if axis else tensor[cut]
        return tensor.astype("float32") if part.dtypes[0] == paddle.float32 else tensor

    def _find(self, expert: int | None, projection: int, part: Part) -> _Place | None:
        mlp = "shared_experts" if expert is None else f"experts.{expert}"
        places = [_Place(f"{mlp}.{self._family.projections[projection]}.{part.suffix}", False, False, None)]
        if part.cell and projection != DOWN:
            places.append(_Place(f"{mlp}.{_PADDLE_FUSED}.{part.suffix}", True, False, True))
        if part.cell and expert is not None:
            for stems in filter(None, (self._family.stacked, STACKED)):
                name = stems[projection == DOWN] + part.suffix.removeprefix("weight")
                places.append(_Place(name, projection != DOWN, True, None))
        return next((place for place in places if place.name in self.names), None)

    def _find_encoding(self, expert: int | None) -> Encoding:
        for encoding in ENCODINGS:
            if all(self.has(expert, part) for part in encoding.parts):
                for part in filter(None, (*encoding.parts, encoding.input_scale)):
                    places = (self._find(expert, projection, part) for projection in PROJECTIONS)
                    self._known.update(place.name for place in places if place)
                return encoding
        mlp = "shared_experts." if expert is None else f"experts.{expert}."
        found = sorted(name.removeprefix(mlp) for name in self.names if name.startswith(mlp))
        cause = (
            f"holds {', '.join(found)}, but experts must be {KNOWN}" if found else "is missing, though in the config"
        )
        raise ValueError(f"{self._weights.source}: {self.prefix}{mlp[:-1]} {cause}")

    def _where(self, name: str) -> str:
        return f"{self._weights.where(self.prefix + name)}: {self.prefix}{name}"

    def _read(self, name: str, dtypes: Collection[paddle.dtype], *shapes: list[int]) -> paddle.Tensor:
        """Codes come back as uint8, for which Paddle has more ops."""
        if name not in self.names:
            raise ValueError(f"{self._weights.source} has no tensor {self.prefix}{name}")
        tensor = self._weights.read(self.prefix + name)
        if tensor.dtype not in dtypes:
            raise ValueError(
                f"{self._where(name)} must be {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(tensor.dtype)}: "
                f"experts must be {KNOWN}"
            )
        if shapes and tensor.shape not in shapes:
            raise ValueError(f"{self._where(name)} has shape {list(tensor.shape)}, but the config implies {shapes[0]}")
        return tensor.view("uint8") if tensor.dtype in (FP8, paddle.int8) else tensor

    def _read_scale(self, name: str, part: Part) -> paddle.Tensor:
        scale = self._read(name, part.dtypes, [], [1]).astype("float32").reshape([1])
        if not 0 < scale.item() < float("inf"):
            raise ValueError(f"{self._where(name)} must be positive and finite, not {scale.item()}")
        return scale.reciprocal() if part.inverted else scale
