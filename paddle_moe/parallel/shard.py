"""Which part of a layer a rank holds, and how that part is cut from whole weights."""

import dataclasses
import functools
from typing import Any

import numpy as np
import paddle
from paddle.distributed.communication.group import Group

from paddle_moe.checkpoints import StoredLayer
from paddle_moe.checks import check_choice
from paddle_moe.config import MoEConfig
from paddle_moe.formats import FORMATS, Experts, Formats, WeightFormat
from paddle_moe.formats.fp8 import BLOCK, num_blocks
from paddle_moe.parallel.collectives import member_group
from paddle_moe.reference.messages import deal

MODES = ("expert", "tensor")
# The routed experts and the shared one, which is a stack of one. A rank may lack either.
Parts = tuple[Experts | None, Experts | None]


def deal_blocks(width: int, num_ranks: int, rank: int) -> range:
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
        if not isinstance(config, MoEConfig):
            raise TypeError(f"config must be a MoEConfig, not {type(config).__name__}")
        experts, width, shared = map(
            range, (config.num_experts, config.intermediate_size, config.shared_intermediate_size)
        )
        if group is None and parallel is None:
            return cls(config, None, None, experts, width, shared)
        check_choice("parallel", parallel, MODES)
        group = member_group(group)
        if parallel == "expert":
            return cls(config, parallel, group, deal(len(experts), group.nranks, group.rank), width, shared)
        # The shared expert runs in the routed experts' launches, so only ranks with routed channels get a part of it.
        holders = min(group.nranks, num_blocks(len(width)))
        width, shared = (deal_blocks(len(whole), holders, group.rank) for whole in (width, shared))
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
            self.config,
            intermediate_size=len(self.width),
            shared_intermediate_size=len(self.shared_width),
            shared_gate=self.config.shared_gate and bool(self.shared_width),
        )

    @functools.cached_property
    def shared_config(self) -> MoEConfig:
        """The config for a shared expert that runs alone, as one routed expert whose weight is its gate or 1."""
        config = self._unrouted_config(1, len(self.shared_width))
        scoring = "sigmoid" if self.config.shared_gate else "softmax"
        return dataclasses.replace(config, scoring=scoring, renormalize=False, routed_scaling_factor=1.0)

    def _unrouted_config(self, num_experts: int, width: int) -> MoEConfig:
        sizes: dict[str, Any] = {"num_experts": num_experts, "intermediate_size": width, "shared_intermediate_size": 0}
        return dataclasses.replace(self.config, **sizes, top_k=1, num_groups=1, top_groups=1, shared_gate=False)

    def expected_rows(self, received: int, choices: int) -> int:
        """The rows of one expert under even routing, if each of the `received` tokens chose one of this rank's."""
        chance = 1 - (1 - len(self.experts) / self.config.num_experts) ** choices
        return round(received / chance * choices / self.config.num_experts)

    @property
    def bounds(self) -> list[int]:
        return [end for part in (self.experts, self.width, self.shared_width) for end in (part.start, part.stop)]

    def check_bounds(self, stored: Any) -> None:
        """Ranks' tensors often have the same shapes, so only this tells their state dicts apart."""
        if isinstance(stored, (paddle.Tensor, np.ndarray)) and stored.tolist() != self.bounds:
            raise ValueError(f"The state dict is another rank's: its bounds are {stored.tolist()}, not {self.bounds}.")

    def specs(self, formats: Formats) -> Parts:
        hidden, biased = self.config.hidden_size, self.config.expert_bias
        routed = Experts.specs(formats.routed, len(self.experts), hidden, len(self.width), biased)
        shared = Experts.specs(formats.shared, 1, hidden, len(self.shared_width))
        return routed if self.has_routed else None, shared if self.shared_width else None

    def quantize(self, formats: Formats, *whole: paddle.Tensor) -> Parts:
        """Quantise the whole float matrices, and then cut out this rank's part, so that all ranks share the scales."""

        def part(weight_format: WeightFormat, gate_up: paddle.Tensor, down: paddle.Tensor, width: range) -> Experts:
            experts = Experts.quantize(weight_format, gate_up, down)
            return experts if len(width) == down.shape[2] else experts.cut(weight_format, width)

        own = slice(self.experts.start, self.experts.stop)
        routed = part(formats.routed, whole[0][own], whole[1][own], self.width) if self.has_routed else None
        shared = part(formats.shared, whole[2][None], whole[3][None], self.shared_width) if self.shared_width else None
        return routed, shared

    def read(self, stored: StoredLayer, formats: Formats) -> Parts:
        """Read this rank's part of a checkpoint's matrices."""
        routed = self._read_routed(stored, formats.routed) if self.has_routed else None
        if not self.shared_width:
            return routed, None
        if self._needs_whole_width(stored.kinds_of([None]), formats.shared):
            return routed, stored.shared(formats.shared).cut(formats.shared, self.shared_width)
        return routed, stored.shared(formats.shared, self.shared_width)

    def with_biases(self, parts: Parts, biases: tuple[paddle.Tensor, paddle.Tensor] | None) -> Parts:
        """Adds its part of all the routed experts' gate-up and down biases."""
        (routed, shared), own = parts, slice(self.experts.start, self.experts.stop)
        return routed.with_biases(biases[0][own], biases[1][own], self.width) if routed and biases else routed, shared

    def _read_routed(self, stored: StoredLayer, weight_format: WeightFormat) -> Experts:
        if not self._needs_whole_width(stored.kinds_of(self.experts), weight_format):
            return stored.routed(weight_format, self.experts, self.width)
        whole = (stored.routed(weight_format, range(expert, expert + 1)) for expert in self.experts)
        parts = [expert.cut(weight_format, self.width).named() for expert in whole]
        return Experts.among({name: paddle.concat([part[name] for part in parts]) for name in parts[0]})

    def _needs_whole_width(self, kinds: set[str], weight_format: WeightFormat) -> bool:
        """Whether loading has to choose scales that span an expert's width."""
        is_kept = all(kind in FORMATS and FORMATS[kind].encoding == weight_format.encoding for kind in kinds)
        return self.parallel == "tensor" and not is_kept and any(map(weight_format.has_scales_across, (0, 1)))
