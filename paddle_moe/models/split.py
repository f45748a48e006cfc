"""A rank's part of a whole model. All ranks have the same tokens, and between layers the same hidden states."""

import dataclasses
from typing import Any

import paddle
import paddle.distributed as dist
from paddle.distributed.communication.group import Group

from paddle_moe.checks import check_choice
from paddle_moe.formats.fp8 import num_blocks
from paddle_moe.models.config import DecoderConfig
from paddle_moe.parallel import collectives
from paddle_moe.parallel.shard import MODES, deal_blocks
from paddle_moe.reference.messages import deal


@dataclasses.dataclass(frozen=True)
class Split:
    """Attention goes by heads and a dense MLP by channels, whichever way `parallel` divides the experts.

    Every rank holds the embedding, the norms and the head.

    Attributes:
        heads: Its query heads.
        kv_heads: Its KV heads. With more ranks than those, several hold the same one.
        dense_width: Its channels of each dense MLP. An MLP that is too narrow to divide is whole on every rank.
    """

    parallel: str | None
    group: Group | None
    heads: range
    kv_heads: range
    dense_width: range

    @classmethod
    def of(cls, config: DecoderConfig, group: Group | None = None, parallel: str | None = None) -> "Split":
        if group is None and parallel is None:
            return cls(None, None, range(config.num_heads), range(config.num_kv_heads), range(config.dense_width))
        check_choice("parallel", parallel, MODES)
        group = collectives.member_group(group)
        ranks, rank, kv_heads = group.nranks, group.rank, config.num_kv_heads
        if config.num_heads % ranks or (kv_heads % ranks and ranks % kv_heads):
            raise ValueError(
                f"The number of ranks must divide the {config.num_heads} query heads, and divide or be a multiple of "
                f"the {kv_heads} KV heads, not be {ranks}"
            )
        first_kv_head = rank * kv_heads // ranks
        own_kv_heads = range(first_kv_head, first_kv_head + max(kv_heads // ranks, 1))
        is_wide = num_blocks(config.dense_width) >= ranks
        dense_width = deal_blocks(config.dense_width, ranks, rank) if is_wide else range(config.dense_width)
        return cls(parallel, group, deal(config.num_heads, ranks, rank), own_kv_heads, dense_width)

    @property
    def is_first(self) -> bool:
        """Whether this rank adds the terms that the all-reduce must count only once: the residual and the bias."""
        return self.group is None or self.group.rank == 0

    def gather_rows(self, rows: paddle.Tensor) -> paddle.Tensor:
        """Every rank's `rows`, end to end."""
        assert self.group is not None
        is_gloo = collectives._is_gloo(self.group)
        sent = rows.astype("float32") if is_gloo else rows  # gloo has no bf16.
        gathered = paddle.empty([self.group.nranks * len(rows), *rows.shape[1:]], sent.dtype)
        dist.stream.all_gather(gathered, sent, self.group, use_calc_stream=not is_gloo)
        return gathered.astype(rows.dtype)

    def everyones(self, value: Any) -> list[Any]:
        """Each rank's `value`."""
        if self.group is None:
            return [value]
        values: list[Any] = []
        dist.all_gather_object(values, value, self.group)
        return values
