"""One call of a layer whose steps are separate ops: a parallel or a hash layer. The layer has checked the tensors."""

import dataclasses
import zlib
from collections.abc import Callable
from typing import Any

import paddle

from paddle_moe import dispatch, places
from paddle_moe.backends import calls
from paddle_moe.checks import MAX_PAIRS, check_int
from paddle_moe.parallel import collectives
from paddle_moe.parallel import local as on_rank
from paddle_moe.parallel.local import LocalWeights
from paddle_moe.reference.decoder import Fusion, rms_norm
from paddle_moe.reference.messages import Payload, add_replies, message_layout, pack_messages


def forward(
    x: paddle.Tensor, token_ids: paddle.Tensor | None, local: LocalWeights, capacity: int | None, fusion: Fusion
) -> paddle.Tensor:
    """The steps of `fusion` are separate ops too. Without `token_ids`, padding rows are routed like any others."""
    _check_call(x, local, capacity)
    with places.as_default(places.place_of(x)):
        if fusion.norm_weight is not None:
            x, _ = dispatch.run("rms_norm", rms_norm, x, fusion.norm_weight, None, fusion.eps, backend=local.backend)
        if local.shard.parallel == "expert" or fusion.chosen is not None or token_ids is not None:
            ids, weights = on_rank.route(x, local, token_ids, fusion.live_rows)
            fusion.record(ids)
        if local.shard.parallel == "expert":
            y = _across_experts(x, ids, weights, local, capacity, with_shared=True)
        elif token_ids is not None:
            y = _sum_of_slices(x, local, lambda _: on_rank.forward_with_routes(x, ids, weights, local))
        else:
            y = _sum_of_slices(x, local, lambda _: on_rank.forward(x, local))
        if (fusion.residual is None and fusion.scale == 1) or 0 in y.shape:
            return y
        return dispatch.call_reference(fusion.finish, y.astype("float32"), y.dtype)


def experts(
    x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor, local: LocalWeights, capacity: int | None
) -> paddle.Tensor:
    _check_call(x, local, capacity)
    with places.as_default(x.place):
        if local.shard.parallel == "expert":
            return _across_experts(x, ids, weights, local, capacity, with_shared=False)
        return _sum_of_slices(x, local, lambda loaded: calls.experts(x, ids, weights, loaded))


def settings(local: LocalWeights) -> dict[str, Any]:
    """All that ranks must agree on."""
    router, table = local.router, local.expert_table
    return {
        "parallel": local.shard.parallel,
        **dataclasses.asdict(local.shard.config),
        "weight_format": local.weight_format.name,
        "backend": local.backend.value,
        "batch_invariant": local.batch_invariant,
        "The router's checksum": router
        and [zlib.crc32(part.numpy().tobytes()) for part in (router.terms, *router.tensors[2:])],
        "The expert table's checksum": None if table is None else zlib.crc32(table.numpy().tobytes()),
    }


def _check_call(x: paddle.Tensor, local: LocalWeights, capacity: int | None) -> None:
    if capacity is not None and local.shard.parallel != "expert":
        raise ValueError(f'capacity must be None unless parallel is "expert", not {capacity!r}')
    if local.shard.parallel and not isinstance(x, paddle.Tensor):
        raise ValueError("A parallel layer cannot be traced into a static graph: use to_static(full_graph=False).")


def _sum_of_slices(x: paddle.Tensor, local: LocalWeights, call: Callable[..., paddle.Tensor]) -> paddle.Tensor:
    partial = call(local.experts) if local.experts else paddle.zeros_like(x)
    return collectives.all_reduce(partial, local.shard.group) if local.shard.parallel and partial.size else partial


def _across_experts(
    x: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    local: LocalWeights,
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
    layout = message_layout(Payload.of(local.weight_format.input_encoding), config.hidden_size, choices)
    inputs = tokens, ids, weights, layout, config.num_experts, group.nranks, capacity or 0
    messages, counts, positions = dispatch.run("pack_messages", pack_messages, *inputs, backend=local.backend)

    if capacity is None:
        table = collectives.gather_on_host(counts, group)
        # Every rank makes this same check, so none is left waiting for another.
        if (most := int(table.sum(axis=0).max())) * choices > MAX_PAIRS:
            raise ValueError(f"A rank would receive {most} tokens, but one call takes at most {MAX_PAIRS // choices}")
        sent, received = table[group.rank].tolist(), table[:, group.rank].tolist()
        messages = messages[: sum(sent)]
    else:
        sent = received = [capacity] * group.nranks
    fields = layout.split(collectives.all_to_all(messages, sent, received, group))

    rows = sum(received)
    if local.experts is None:
        replies = paddle.zeros([rows, config.hidden_size], "bfloat16")
    elif layout.payload == Payload.BF16:
        replies = calls.experts(fields[0], fields[1], fields[2], local.experts)
    else:
        expected_rows = rows * choices // config.num_experts if capacity else local.shard.expected_rows(rows, choices)
        replies = calls.quantized_experts(fields, local.experts, expected_rows)
    replies, shared = collectives.all_to_all(replies, received, sent, group), None
    if with_shared and local.shared_alone and num_tokens:
        if config.shared_gate and local.shared_router:
            only = calls.route(
                tokens, local.shared_alone.config, local.shared_router, local.backend, local.batch_invariant
            )
        else:
            only = [paddle.full([num_tokens, 1], 0, "int32"), paddle.full([num_tokens, 1], 1, "float32")]
        shared = calls.experts(tokens, only[0], only[1], local.shared_alone)
    return dispatch.run("add_replies", add_replies, replies, positions, shared, x, backend=local.backend)


def _as_rows(tensor: paddle.Tensor, count: int) -> paddle.Tensor:
    return tensor if tensor.ndim == 2 else tensor.reshape([count, tensor.shape[-1]])
