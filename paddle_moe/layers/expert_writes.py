"""Quantises some of an MoE layer's finite matrices into its buffers. The caller waits for the device afterwards."""

from collections.abc import Iterator
from typing import NamedTuple

import paddle

from paddle_moe import copies, places
from paddle_moe.dispatch import Backend
from paddle_moe.formats import Experts
from paddle_moe.formats.experts import bias_part
from paddle_moe.layers.moe_weights import MoeWeights
from paddle_moe.router import split_terms

_MOST_VALUES = 1 << 28  # that are quantised at once, which bounds the scratch memory


class Matrices(NamedTuple):
    """A `number` of consecutive matrices [out, in] of one stack, one under the other. Gate and up take turns."""

    first: int
    number: int
    values: paddle.Tensor


def write_router(layer: MoeWeights, weight: paddle.Tensor) -> None:
    for key, tensor in zip(("router_terms", "router_used_terms"), split_terms(weight), strict=True):
        copies.write_rows(layer._buffers[key], 0, tensor)


def write_selection_bias(layer: MoeWeights, bias: paddle.Tensor) -> None:
    copies.write_rows(layer._buffers["router_bias"], 0, bias.astype("float32").flatten())


def write_logit_bias(layer: MoeWeights, bias: paddle.Tensor) -> None:
    copies.write_rows(layer._buffers["router_logit_bias"], 0, bias.astype("float32"))


def write_experts(
    layer: MoeWeights,
    is_shared: bool,
    gate_up: list[Matrices],
    down: list[Matrices],
    biases: list[tuple[bool, paddle.Tensor]],
) -> None:
    """Matrices count from the whole layer's first expert, and have its whole width. A rank takes its part.

    Each of `biases` is whether it is down's, and its values for all experts.
    """
    shard, kind, config = layer.shard, layer._formats[is_shared], layer.config
    if (plain := layer._unpack_experts(is_shared)) is None:
        return
    experts, width = (range(1), shard.shared_width) if is_shared else (shard.experts, shard.width)
    whole = config.shared_intermediate_size if is_shared else config.intermediate_size
    buffers = Experts.among(layer._buffers, "shared_" if is_shared else "")
    for axis, given, stack in (0, gate_up, plain.gate_up), (1, down, plain.down):
        each, shape = (1, [config.hidden_size, whole]) if axis else (2, [whole, config.hidden_size])
        own = range(each * experts.start, each * experts.stop)
        for first, floats in _batches(given, own, shape):
            codes = kind.quantize(floats)
            for key, tensor in (codes if len(width) == whole else kind.cut(codes, axis, width)).items():
                copies.write_rows(stack[key].reshape([len(own), *tensor.shape[1:]]), first - own.start, tensor)
    for is_down, bias in biases:
        copies.write_rows(plain[is_down]["bias"], 0, bias_part(bias[experts.start : experts.stop], is_down, width))
    packed = layer._pack_experts(plain, is_shared, Backend(layer.backend))
    for buffer, tensor in zip(buffers.named().values(), map(packed.named().get, buffers.named()), strict=True):
        copies.write_rows(buffer, 0, tensor)


def _batches(given: list[Matrices], own: range, shape: list[int]) -> Iterator[tuple[int, paddle.Tensor]]:
    """Consecutive matrices of `own` as [count, *shape] on the default device, with the first's index."""
    most, place = max(_MOST_VALUES // (shape[0] * shape[1]), 2), places.default_place()
    for run in _runs([each for each in given if each.first < own.stop and each.first + each.number > own.start], most):
        first, tensors = run[0].first, [each.values for each in run]
        floats = (copies.stack(tensors) if len(run) > 1 else tensors[0]).reshape([-1, *shape])
        stop = min(first + len(floats), own.stop)
        for start in range(max(first, own.start), stop, most):
            yield start, places.moved(floats[start - first : min(start + most, stop) - first], place)


def _runs(given: list[Matrices], most: int) -> Iterator[list[Matrices]]:
    """One launch for each of a model's thousands of matrices would take longer than all their copies."""
    run: list[Matrices] = []
    kind, stop = None, 0
    for each in sorted(given, key=lambda each: each.first):
        own_kind = each.number, each.values.dtype, each.values._place_str
        if run and (each.first != stop or own_kind != kind or stop + each.number - run[0].first > most):
            yield run
            run = []
        run.append(each)
        kind, stop = own_kind, each.first + each.number
    if run:
        yield run
