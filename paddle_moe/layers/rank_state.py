"""Saves one rank's part of a parallel layer in Paddle's distributed checkpoints.

Those checkpoints assume that tensors with the same name and shape are replicas, and keep only one rank's.
"""

import sys

import paddle
from paddle.distributed import ShardedWeight
from paddle.distributed.communication.group import Group

from paddle_moe.layers.state import State

BOUNDS = "shard_bounds"


def refusing_distributed_checkpoints(tensor: paddle.Tensor) -> None:
    """Make distributed checkpoints refuse the tensor. They call only its `is_dist`, which printing calls too."""

    def is_dist() -> bool:
        if sys._getframe(1).f_globals["__name__"].startswith("paddle.distributed.flex_checkpoint"):
            raise ValueError(
                "This state dict holds one rank's part of a layer, which paddle.distributed would take for a copy of "
                "the other ranks'. Pass it sharded_state_dict(), or use paddle.save on each rank."
            )
        return False

    tensor.is_dist = is_dist


def by_rank(state: State, group: Group, prefix: str) -> dict[str, ShardedWeight]:
    """The state dict under names that no other rank uses."""
    weights = []
    for name, tensor in state.items():
        key, shape = f"{prefix}{name}.rank_{group.rank}_of_{group.nranks}", tuple(tensor.shape)
        whole, offset = shape, (0,) * len(shape)
        # This name exists for any number of ranks. Paddle refuses missing names only if it finds at least one.
        if name == BOUNDS:
            key, whole, offset = prefix + name, (group.nranks * len(tensor),), (group.rank * len(tensor),)
        weights.append(ShardedWeight(key, tensor, shape, whole, offset))
    return {weight.key: weight for weight in weights}
