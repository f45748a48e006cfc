"""A rank's experts between DeepEP's dispatch and its combine. Nothing here communicates."""

from collections.abc import Sequence

import paddle

from paddle_moe.backends import calls
from paddle_moe.checks import (
    FP8,
    INDEX_TYPES,
    MAX_PAIRS,
    MAX_TOP_K,
    SCALE_TYPES,
    check_choice,
    check_codes_and_scales,
    check_int,
    check_tensor,
)
from paddle_moe.formats import Encoding
from paddle_moe.formats.fp8 import BLOCK, Fp8
from paddle_moe.parallel.local import LocalWeights
from paddle_moe.reference.moe import LoadedExperts

Quantized = Sequence[paddle.Tensor]


def normal(
    local: LocalWeights, recv_x: Quantized | paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor
) -> paddle.Tensor:
    loaded, anchor = _whole_experts(local)
    _check_is_eager(recv_x)
    if isinstance(recv_x, paddle.Tensor):
        rows, _ = check_tensor("recv_x", recv_x, (paddle.bfloat16,), ["rows", local.shard.config.hidden_size], anchor)
    else:
        (rows,) = _check_quantized(local, recv_x, ["rows"], anchor)
    _, choices = check_tensor("recv_topk_idx", ids, INDEX_TYPES, [rows, "choices"], anchor)
    check_int("the last axis of recv_topk_idx", choices, 1, MAX_TOP_K)
    check_int("the rows of recv_x", rows, 0, MAX_PAIRS // choices)
    check_tensor("recv_topk_weights", weights, (paddle.float32,), [rows, choices], anchor)
    if isinstance(recv_x, paddle.Tensor):
        return calls.experts(recv_x, ids, weights, loaded)
    return calls.quantized_experts((*recv_x, ids, weights), loaded, local.shard.expected_rows(rows, choices))


def low_latency(local: LocalWeights, recv_x: Quantized, counts: paddle.Tensor, expected_rows: int) -> paddle.Tensor:
    loaded, anchor = _whole_experts(local)
    check_choice("The backend for the low-latency layout", local.backend.value, ("sm90", "sm100", "cpu", "reference"))
    experts, capacity = _check_quantized(local, recv_x, [len(local.shard.experts), "capacity"], anchor)
    check_int("the capacity of recv_x", capacity, 0, MAX_PAIRS // experts)
    check_tensor("recv_count", counts, (paddle.int32,), [experts], anchor)
    check_int("expected_rows", expected_rows, 0)
    return calls.masked_experts((*recv_x, counts), loaded, min(expected_rows, capacity))


def _check_is_eager(rows: object) -> None:
    if isinstance(rows, paddle.pir.Value):
        raise ValueError("DeepEP's layouts cannot be traced into a static graph: use to_static(full_graph=False).")


def _whole_experts(local: LocalWeights) -> tuple[LoadedExperts, paddle.Tensor]:
    """The rank's weights, which must be whole experts, and a tensor on their device."""
    config, group = local.shard.config, local.shard.group
    if local.shard.parallel == "tensor":
        raise ValueError('DeepEP\'s layouts need whole experts, so parallel must be "expert" or None, not "tensor"')
    if group is not None and config.num_experts % group.nranks:
        raise ValueError(f"DeepEP needs num_experts to be a multiple of {group.nranks} ranks, not {config.num_experts}")
    assert local.experts
    return local.experts, local.experts.routed.down["weight"]


def _check_quantized(
    local: LocalWeights, recv_x: Quantized, leading: list[int | str], anchor: paddle.Tensor
) -> list[int]:
    """Returns the leading axes."""
    codes, scales = check_codes_and_scales("recv_x", recv_x)
    if not isinstance(local.weight_format, Fp8):
        raise ValueError(f"weight_format {local.weight_format.name!r} takes no FP8 rows: dispatch bf16 in normal mode")
    hidden = local.shard.config.hidden_size
    _check_is_eager(codes)
    check_int("hidden_size", hidden, BLOCK, multiple_of=BLOCK)
    *axes, _ = check_tensor("recv_x's codes", codes, (FP8,), [*leading, hidden], anchor)
    check_tensor("recv_x's scales", scales, SCALE_TYPES, beside=codes)
    if local.weight_format.encoding == Encoding.FP8_CHANNEL or local.shard.config.expert_bias:
        check_tensor('recv_x\'s scales for "fp8_channel" or experts with biases', scales, (paddle.float32,))
    columns = hidden // BLOCK if scales.dtype == paddle.float32 else -(-hidden // (4 * BLOCK))
    check_tensor("recv_x's scales", scales, SCALE_TYPES, [*axes, columns])
    return axes
