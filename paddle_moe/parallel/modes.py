"""One call of a parallel layer. The layer has checked the tensors."""

import dataclasses
import zlib
from typing import Any

import paddle

from paddle_moe import places
from paddle_moe.backends import BACKENDS
from paddle_moe.checks import MAX_PAIRS, check_int
from paddle_moe.parallel import collectives
from paddle_moe.parallel.local import LocalExperts
from paddle_moe.parallel.messages import Payload, message_layout
from paddle_moe.router import Router


def forward(x: paddle.Tensor, local: LocalExperts, router: Router, capacity: int | None) -> paddle.Tensor:
    _check_call(x, local, capacity)
    shard, backend = local.shard, BACKENDS[local.backend]
    with places.as_default(x.place):
        if shard.parallel == "expert":
            ids, weights = backend.route(x, shard.config, router)
            return _across_experts(x, ids, weights, local, capacity, with_shared=True)
        if local.routed is None:
            return _sum_of_slices(paddle.zeros_like(x), local)
        weights = local.weight_format, router, local.routed, local.shared, local.activation_scales
        return _sum_of_slices(backend.forward(x, shard.routed_config, *weights), local)


def experts(
    x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor, local: LocalExperts, capacity: int | None
) -> paddle.Tensor:
    _check_call(x, local, capacity)
    with places.as_default(x.place):
        if local.shard.parallel == "expert":
            return _across_experts(x, ids, weights, local, capacity, with_shared=False)
        return _sum_of_slices(local.experts(x, ids, weights), local)


def settings(local: LocalExperts, router: Router | None) -> dict[str, Any]:
    """All that ranks must agree on."""
    checksums = router and [zlib.crc32(tensor.numpy().tobytes()) for tensor in (router.terms, router.bias)]
    return {
        "parallel": local.shard.parallel,
        **dataclasses.asdict(local.shard.config),
        "weight_format": local.weight_format.name,
        "backend": local.backend,
        "The router's checksum": checksums,
    }


def _payload_of(local: LocalExperts) -> Payload:
    if not local.takes_fp8:
        return Payload.BF16
    return Payload.FP8_UE8M0 if local.weight_format.name == "fp8_ue8m0" else Payload.FP8


def _check_call(x: paddle.Tensor, local: LocalExperts, capacity: int | None) -> None:
    if capacity is not None and local.shard.parallel != "expert":
        raise ValueError(f'capacity must be None unless parallel is "expert", not {capacity!r}')
    if not isinstance(x, paddle.Tensor):
        raise ValueError("A parallel layer cannot be traced into a static graph: use to_static(full_graph=False).")


def _sum_of_slices(partial: paddle.Tensor, local: LocalExperts) -> paddle.Tensor:
    return collectives.all_reduce(partial, local.shard.group) if partial.size else partial


def _across_experts(
    x: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    local: LocalExperts,
    capacity: int | None,
    with_shared: bool,
) -> paddle.Tensor:
    config, group, choices = local.shard.config, local.shard.group, ids.shape[-1]
    assert group is not None
    num_tokens = int(x.size) // config.hidden_size
    if capacity is not None:
        check_int("capacity", capacity, 1, MAX_PAIRS // (choices * group.nranks))
        if num_tokens > capacity:
            raise ValueError(f"x has {num_tokens} tokens, but capacity is {capacity}")
    elif paddle.base.core.is_cuda_graph_capturing():
        raise ValueError("capacity must be given while a CUDA graph is captured, since the host cannot wait for counts")
    tokens, ids, weights = (_as_rows(tensor, num_tokens) for tensor in (x, ids, weights))
    layout = message_layout(_payload_of(local), config.hidden_size, choices)
    messages, counts, positions = local.run(
        "pack_messages", tokens, ids, weights, layout, config.num_experts, group.nranks, capacity or 0
    )

    if capacity is None:
        table = collectives.gather_on_host(counts, group)
        if (most := int(table.sum(axis=0).max())) * choices > MAX_PAIRS:  # Every rank sees it, so none is left waiting.
            raise ValueError(f"A rank would receive {most} tokens, but one call takes at most {MAX_PAIRS // choices}")
        sent, received = table[group.rank].tolist(), table[:, group.rank].tolist()
        messages = messages[: sum(sent)]
    else:
        sent = received = [capacity] * group.nranks
    fields = layout.split(collectives.all_to_all(messages, sent, received, group))

    if local.routed is None:
        replies = paddle.zeros([sum(received), config.hidden_size], "bfloat16", device=counts.place)
    elif layout.payload == Payload.BF16:
        replies = local.experts(*fields)
    else:
        codes, scales, local_ids, local_weights = fields
        rows = sum(received)
        expected_rows = rows * choices // config.num_experts if capacity else local.shard.expected_rows(rows, choices)
        replies = local.quantized_experts(codes, scales, local_ids, local_weights, expected_rows)
    replies = collectives.all_to_all(replies, received, sent, group)
    shared = local.shared_expert(tokens) if with_shared and local.shared is not None and num_tokens else None
    return local.run("add_replies", replies, positions, shared, x)


def _as_rows(tensor: paddle.Tensor, count: int) -> paddle.Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape([count, tensor.shape[-1]])
