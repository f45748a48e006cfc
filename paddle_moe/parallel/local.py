"""What a rank computes with."""

from typing import NamedTuple

from paddle_moe.dispatch import Backend
from paddle_moe.formats import WeightFormat
from paddle_moe.parallel.shard import Shard
from paddle_moe.reference.moe import LoadedExperts
from paddle_moe.router import Router


class LocalWeights(NamedTuple):
    """A rank's weights, as its backend holds them. Its experts' ids count from 0."""

    shard: Shard
    weight_format: WeightFormat
    backend: Backend
    batch_invariant: bool
    router: Router | None
    experts: LoadedExperts | None
    shared_alone: LoadedExperts | None  # Under expert parallelism the shared expert runs as one routed expert.
