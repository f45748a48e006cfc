"""Which part of a layer a rank holds, and how that part is cut from whole weights."""

import contextlib
import dataclasses
import functools
from typing import Any

import numpy as np
import paddle
from paddle.distributed.communication.group import Group

from paddle_moe.checkpoints import StoredLayer
from paddle_moe.checks import check_choice
from paddle_moe.config import MoEConfig
from paddle_moe.formats import FORMATS, Experts, WeightFormat
from paddle_moe.parallel.collectives import member_group
from paddle_moe.reference.fp8 import BLOCK, num_blocks

MODES = ("expert", "tensor")


def deal(count: int, num_ranks: int, rank: int) -> range:
    """A rank's run of `count` things. The first ranks get one more if they do not divide evenly."""
    each, spare = divmod(count, num_ranks)
    return range(rank * each + min(rank, spare), (rank + 1) * each + min(rank + 1, spare))


def _deal_blocks(width: int, num_ranks: int, rank: int) -> range:
    blocks = deal(num_blocks(width), num_ranks, rank)
    return range(min(blocks.start * BLOCK, width), min(blocks.stop * BLOCK, width))


@dataclasses.dataclass(frozen=True)
class Shard:
    """What one rank holds of a layer. Every rank holds the router.

    Attributes:
        parallel: "expert", "tensor", or None for a layer that is whole.
        experts: Its routed experts.
        width: Its channels of each of them.
        shared_width: Its channels of the shared expert.
    """

    config: MoEConfig
    parallel: str | None
    group: Group | None
    experts: range
    width: range
    shared_width: range

    @classmethod
    def of(cls, config: MoEConfig, group: Group | None = None, parallel: str | None = None) -> "Shard":
        experts, width, shared = map(
            range, (config.num_experts, config.intermediate_size, config.shared_intermediate_size)
        )
        if group is None and parallel is None:
            return cls(config, None, None, experts, width, shared)
        check_choice("parallel", parallel, MODES)
        group = member_group(group)
        if parallel == "expert":
            return cls(config, parallel, group, deal(len(experts), group.nranks, group.rank), width, shared)
        # The shared expert runs in the routed ones' launches, so it goes only to ranks that have those.
        holders = min(group.nranks, num_blocks(len(width)))
        width, shared = (_deal_blocks(len(whole), holders, group.rank) for whole in (width, shared))
        return cls(config, parallel, group, experts, width, shared)

    @property
    def has_routed(self) -> bool:
        return bool(self.experts and self.width)

    @functools.cached_property
    def routed_config(self) -> MoEConfig:
        """What a backend packs and runs this rank's routed experts with."""
        if self.parallel == "expert":
            return self._unrouted_config(len(self.experts), len(self.width))
        return dataclasses.replace(
            self.config, intermediate_size=len(self.width), shared_intermediate_size=len(self.shared_width)
        )

    @functools.cached_property
    def shared_config(self) -> MoEConfig:
        """The same for the shared expert. Under expert parallelism it runs by itself, as one routed expert."""
        return self._unrouted_config(1, len(self.shared_width)) if self.parallel == "expert" else self.routed_config

    def _unrouted_config(self, num_experts: int, width: int) -> MoEConfig:
        return MoEConfig(self.config.hidden_size, width, num_experts, 1, swiglu_limit=self.config.swiglu_limit)

    def expected_rows(self, received: int, choices: int) -> int:
        """Of one expert under even routing, among `received` tokens that each chose at least one of this rank's."""
        chance = 1 - (1 - len(self.experts) / self.config.num_experts) ** choices
        return round(received / chance * choices / self.config.num_experts)

    @property
    def bounds(self) -> list[int]:
        return [end for part in (self.experts, self.width, self.shared_width) for end in (part.start, part.stop)]

    def check_bounds(self, stored: Any) -> None:
        """Ranks' tensors often have the same shapes, so only this tells their state dicts apart."""
        if isinstance(stored, (paddle.Tensor, np.ndarray)) and stored.tolist() != self.bounds:
            raise ValueError(f"The state dict is another rank's: its bounds are {stored.tolist()}, not {self.bounds}.")

    def quantize(self, weight_format: WeightFormat, gate_up: paddle.Tensor, down: paddle.Tensor) -> Experts:
        """This rank's part of all routed experts' float weights. It is cut last, so it has the whole layer's scales."""
        own = slice(self.experts.start, self.experts.stop)
        return self._cut(weight_format, weight_format.quantize(gate_up[own], down[own]), down.shape[2], self.width)

    def quantize_shared(self, weight_format: WeightFormat, gate_up: paddle.Tensor, down: paddle.Tensor) -> Experts:
        """The same for the shared expert, which comes back as a stack of one."""
        whole = weight_format.quantize(gate_up.unsqueeze(0), down.unsqueeze(0))
        return self._cut(weight_format, whole, down.shape[1], self.shared_width)

    def read(self, stored: StoredLayer, weight_format: WeightFormat) -> Experts:
        """This rank's part of a checkpoint's routed experts."""
        if self.parallel != "tensor" or not _needs_whole_width(stored, weight_format):
            return stored.routed(weight_format, self.experts, self.width)
        whole = (stored.routed(weight_format, range(expert, expert + 1)) for expert in self.experts)
        parts = [self._cut(weight_format, expert, self.config.intermediate_size, self.width) for expert in whole]
        return tuple(paddle.concat(stack) for stack in zip(*parts, strict=True))

    def read_shared(self, stored: StoredLayer, weight_format: WeightFormat) -> Experts:
        if self.parallel != "tensor" or not _needs_whole_width(stored, weight_format):
            return stored.shared(weight_format, self.shared_width)
        whole = stored.shared(weight_format)
        return self._cut(weight_format, whole, self.config.shared_intermediate_size, self.shared_width)

    def _cut(self, weight_format: WeightFormat, experts: Experts, whole_width: int, width: range) -> Experts:
        if len(width) == whole_width:
            return experts
        starts, stops = (weight_format.specs(1, self.config.hidden_size, end) for end in (width.start, width.stop))
        tensors = list(experts)
        for index, axis in enumerate(_width_axes(weight_format)):
            if axis is not None:
                shape, halves = experts[index].shape, 2 if index < len(experts) // 2 else 1
                start, stop = (specs[index].shape[axis] // halves for specs in (starts, stops))
                part = experts[index].reshape([-1, shape[axis] // halves, *shape[axis + 1 :]])[:, start:stop]
                # Copied, since a view would keep the whole alive.
                tensors[index] = part.clone().reshape([*shape[:axis], -1, *shape[axis + 1 :]])
        return tuple(tensors)


def _width_axes(weight_format: WeightFormat) -> list[int | None]:
    """For each of a format's tensors, the axis that follows the width. None marks a scale that spans it."""
    narrow, wide = (weight_format.specs(1, BLOCK, width) for width in (BLOCK, 2 * BLOCK))
    return [
        next((axis for axis, size in enumerate(first.shape) if size != second.shape[axis]), None)
        for first, second in zip(narrow, wide, strict=True)
    ]


def _needs_whole_width(stored: StoredLayer, weight_format: WeightFormat) -> bool:
    """Whether loading has to choose scales that span an expert's width."""
    with contextlib.suppress(ValueError):  # A checkpoint of mixed formats has none of its own.
        if FORMATS[stored.weight_format].names == weight_format.names:
            return False
    return None in _width_axes(weight_format)
