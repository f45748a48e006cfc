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
    # The shared expert as a layer of one routed expert: under expert parallelism, in its own format or in a hash layer.
    shared_alone: LoadedExperts | None
    shared_router: Router | None
    expert_table: paddle.Tensor | None  # a hash layer's: int64 [token ids, top_k]


def route(
    x: paddle.Tensor, local: LocalWeights, token_ids: paddle.Tensor | None, live_rows: paddle.Tensor | None = None
) -> list[paddle.Tensor]:
    """The ids and weights. Only a hash layer has `token_ids`, and only it leaves out the rows from `live_rows` on."""
    assert local.router
    config, options = local.shard.config, (local.backend, local.batch_invariant)
    if token_ids is None:
        return calls.route(x, config, local.router, *options)
    return calls.hash_route(x, token_ids, live_rows, config, local.router, local.expert_table, *options)


def forward_with_routes(
    x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor, local: LocalWeights
) -> paddle.Tensor:
    """`forward` for a layer whose shared expert, if it has one, runs alone."""
    assert local.experts
    routed = calls.experts(x, ids, weights, local.experts)
    if local.shared_alone and local.shared_router:
        return calls.forward(x, local.shared_router, local.shared_alone, Fusion(residual=routed))
    return routed


def forward(x: paddle.Tensor, local: LocalWeights, fusion: Fusion = NO_FUSION) -> paddle.Tensor:
    """The layer, or a rank's slice of all its experts."""
    assert local.router and local.experts
    if local.shared_alone and local.shared_router:
        first = fusion._replace(float32_out=True, chosen=None)
        fusion = fusion._replace(residual=calls.forward(x, local.shared_router, local.shared_alone, first))
    return calls.forward(x, local.router, local.experts, fusion)
