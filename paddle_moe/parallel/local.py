"""One rank's weights, and the computation on them."""

from typing import NamedTuple

import paddle

from paddle_moe.backends import calls
from paddle_moe.dispatch import Backend
from paddle_moe.formats import WeightFormat
from paddle_moe.parallel.shard import Shard
from paddle_moe.reference.decoder import NO_FUSION, Fusion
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
    # Under expert parallelism, or in a format of its own, the shared expert is a layer of one routed expert.
    shared_alone: LoadedExperts | None
    shared_router: Router | None


def forward(x: paddle.Tensor, local: LocalWeights, fusion: Fusion = NO_FUSION) -> paddle.Tensor:
    """The layer, or a rank's slice of all its experts."""
    assert local.router and local.experts
    if local.shared_alone and local.shared_router:
        first = fusion._replace(float32_out=True, chosen=None)
        fusion = fusion._replace(residual=calls.forward(x, local.shared_router, local.shared_alone, first))
    return calls.forward(x, local.router, local.experts, fusion)
