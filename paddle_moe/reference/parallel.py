"""The steps of expert parallelism. They are eager only."""

from collections.abc import Callable

import paddle

from paddle_moe.config import MoEConfig
from paddle_moe.formats import FORMATS, Experts, Fp8Format, WeightFormat
from paddle_moe.parallel.messages import MessageLayout, Payload
from paddle_moe.parallel.shard import deal
from paddle_moe.reference import fp8
from paddle_moe.reference.gemm import dequantize_rows, groups_of_rows
from paddle_moe.reference.moe import token_rows


def _payload_bytes(x: paddle.Tensor, payload: Payload) -> list[paddle.Tensor]:
    if payload == Payload.BF16:
        return [x.astype("bfloat16").contiguous().view("uint8")]
    weight_format = FORMATS["fp8" if payload == Payload.FP8 else "fp8_ue8m0"]
    assert isinstance(weight_format, Fp8Format)
    blocks = fp8.split_blocks(token_rows(x))
    parts = fp8.quantize_blocks(blocks, weight_format._block_range(fp8.block_amax(blocks)))
    return [part.view("uint8").flatten(1) for part in parts]


def pack_messages(
    x: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    layout: MessageLayout,
    num_experts: int,
    num_ranks: int,
    capacity: int,
) -> list[paddle.Tensor]:
    """Each rank's messages in turn, their counts, and the place of each token's message for each rank (or -1).

    A rank gets `capacity` messages; with 0, those that it needs but at least one. Spare ones name no expert.
    """
    num_tokens = x.shape[0]
    # One more token, which chooses nothing, fills the spare messages.
    x, ids, weights = (
        paddle.concat([tensor, paddle.full([1, tensor.shape[1]], fill, tensor.dtype, device=tensor.place)])
        for tensor, fill in ((x, 0), (ids, -1), (weights, 0))
    )
    payload = _payload_bytes(x, layout.payload)
    padding = paddle.zeros([num_tokens + 1, layout.bytes - layout.ids - 8 * ids.shape[1]], "uint8", device=x.place)
    messages, places = [], []
    counts: list[int] = []
    for rank in range(num_ranks):
        experts = deal(num_experts, num_ranks, rank)
        local = (ids >= experts.start) & (ids < experts.stop)
        local_ids = paddle.where(local, ids - experts.start, paddle.full_like(ids, -1)).astype("int32")
        local_weights = paddle.where(local, weights, paddle.zeros_like(weights))
        goes = local.any(axis=1).astype("int64")
        places.append(goes * (goes.cumsum() + sum(counts)) - 1)
        chosen = paddle.nonzero(goes).flatten().tolist()
        counts.append(capacity or max(len(chosen), 1))
        rows = paddle.to_tensor(chosen + [num_tokens] * (counts[-1] - len(chosen)), "int64", x.place)
        whole = paddle.concat([*payload, local_ids.view("uint8"), local_weights.view("uint8"), padding], axis=1)
        messages.append(paddle.gather(whole, rows))
    all_places = paddle.stack(places, axis=1).astype("int32")
    return [paddle.concat(messages), paddle.to_tensor(counts, "int32", x.place), all_places[:num_tokens]]


def add_replies(
    replies: paddle.Tensor, places: paddle.Tensor, addend: paddle.Tensor | None, x: paddle.Tensor
) -> paddle.Tensor:
    """The float32 sum of each token's replies in the order of their ranks, and then of its addend, shaped like `x`."""
    total = paddle.zeros([places.shape[0], replies.shape[1]], "float32", device=replies.place)
    rows = replies.astype("float32")
    for place in paddle.unstack(places, axis=1) if places.shape[0] else ():
        total += paddle.where(place.unsqueeze(1) >= 0, paddle.gather(rows, place.clip(min=0)), paddle.zeros_like(total))
    return (total if addend is None else total + addend.astype("float32")).astype(x.dtype).reshape(x.shape)


def quantized_experts(
    codes: paddle.Tensor,
    scales: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    routed: Experts,
    config: MoEConfig,
    weight_format: WeightFormat,
    experts_on_rounded: Callable[..., paddle.Tensor],
) -> paddle.Tensor:
    if 0 in codes.shape:
        return paddle.empty([0, config.hidden_size], "bfloat16", device=codes.place)
    inputs = dequantize_rows(codes.contiguous(), scales)[:, : config.hidden_size]
    return experts_on_rounded(inputs, ids, weights, config, weight_format, routed).astype("bfloat16")


def masked_experts(
    codes: paddle.Tensor,
    scales: paddle.Tensor,
    counts: paddle.Tensor,
    routed: Experts,
    config: MoEConfig,
    weight_format: WeightFormat,
    experts_on_rounded: Callable[..., paddle.Tensor],
) -> paddle.Tensor:
    ids = groups_of_rows(codes, counts).unsqueeze(1)
    weights = paddle.ones_like(ids, "float32")
    rows = quantized_experts(codes, scales, ids, weights, routed, config, weight_format, experts_on_rounded)
    return rows.reshape(codes.shape)
