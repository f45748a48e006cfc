"""The quantisers, dense and masked, with and without SwiGLU."""

import math
from collections.abc import Iterator
from functools import partial

import numpy as np
import paddle
import torch
import torch.nn.functional as F

from benchmarks.gpu.harness import Case, Row, as_torch, measure, to_paddle
from benchmarks.gpu.untuned import EXPERTS, HIDDEN, WIDTH, Pairs, assert_close, normal, timed, untuned_cases
from paddle_moe import ops

# Experts, capacity, output width, live rows.
FUSED = [
    (20, 4096, 7168, 64),
    (20, 4096, 7168, 512),
    (20, 4096, 7168, 4096),
    (32, 1024, 2048, 256),
    (32, 1024, 2048, 8192),
]
MASKED = [*FUSED[:3], (32, 1024, 7168, 256), (32, 1024, 7168, 8192)]


def num_sets(traffic_bytes: int, allocated_bytes: int = 1) -> int:
    """How many sets of buffers a case goes through.

    400 MB of traffic keeps the data out of L2. Up to 1.6 GB are spent on reaching 16 calls, since each replay also pays
    for its own start and for writing back what the flush left in L2.
    """
    wanted = max(4, math.ceil(400e6 / traffic_bytes), min(16, 1.6e9 // traffic_bytes))
    return int(min(wanted, 256, 40e9 // allocated_bytes))


def random_rows(rows: int, width: int) -> paddle.Tensor:
    tensor = paddle.empty([rows, width], "bfloat16")
    as_torch(tensor).normal_()
    return tensor


def check_quantized(rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor, share_wrong: float = 0.0) -> None:
    blocks = rows.float().unflatten(1, (-1, 128))
    amax = blocks.abs().amax(-1, keepdim=True)
    expected_scales = amax / torch.full_like(amax, 448)
    values = blocks * 448 / amax
    if scales.dtype == torch.int32:
        expected_scales = ((expected_scales.view(torch.int32) + 0x7FFFFF) >> 23 << 23).view(torch.float32)
        values = blocks / expected_scales
        scales = (scales.contiguous().view(torch.uint8).int() << 23).view(torch.float32)
    assert (scales != expected_scales.squeeze(-1)).float().mean() <= share_wrong
    assert (codes != values.flatten(1).to(torch.float8_e4m3fn).view(torch.uint8)).float().mean() <= share_wrong


def dense(tokens: int, width: int) -> Row:
    sets = num_sets(3 * tokens * width)
    inputs = random_rows(sets * tokens, width).reshape([sets, tokens, width])

    def check(outputs: list[paddle.Tensor]) -> None:
        check_quantized(as_torch(inputs[0]), as_torch(outputs[0]).view(torch.uint8), as_torch(outputs[1]))

    return measure([partial(ops.per_token_quant, inputs[i], 128) for i in range(sets)], check)


def masked(experts: int, capacity: int, width: int, tokens: int, swiglu: bool, ue8m0: bool) -> Row:
    counts = torch.tensor(np.random.default_rng(0).multinomial(tokens, [1 / experts] * experts), dtype=torch.int32)
    input_width, rows = 2 * width if swiglu else width, experts * capacity
    sets = num_sets(tokens * (2 * input_width + width), rows * width)
    # Where they fit, a set's live rows lie in the spare capacity of the sets before it, which saves gigabytes a set.
    shift = int(counts.max())
    sharing = capacity // shift
    starts = [i // sharing * rows + i % sharing * shift for i in range(sets)]
    storage = random_rows(starts[-1] + rows, input_width)
    inputs = [storage[start : start + rows].reshape([experts, capacity, input_width]) for start in starts]

    def check(outputs: list[paddle.Tensor]) -> None:
        live = (torch.arange(capacity) < counts[:, None]).cuda()
        values = as_torch(inputs[0])[live]
        if swiglu:
            gate, up = values.float().chunk(2, dim=1)
            values = (up * gate / (1 + torch.exp(-gate))).bfloat16()
        codes, scales = as_torch(outputs[0]).view(torch.uint8)[live], as_torch(outputs[1])[live]
        check_quantized(values, codes, scales, 1e-4 if swiglu else 0.0)

    op = ops.fused_mask_swiglu_fp8_quant if swiglu else ops.masked_per_token_quant
    return measure([partial(op, x, to_paddle(counts), 128, ue8m0) for x in inputs], check)


def padded_quant(tokens: int) -> Row:
    x = normal(tokens, HIDDEN)

    def check(codes: torch.Tensor, scales: torch.Tensor) -> None:
        check_quantized(x, codes.view(torch.uint8), scales[:tokens])

    return timed(lambda x: ops.per_token_quant_padding(x, 128), [x], check, 3 * x.numel())


def masked_swiglu(tokens: int) -> Row:
    pairs = Pairs(tokens)
    x, count = normal(EXPERTS, int(pairs.counts.max()) + 9, 2 * WIDTH), int(pairs.counts[pairs.expert])
    gate, up = x[pairs.expert, :count].float().chunk(2, 1)
    return timed(
        ops.group_swiglu_with_masked,
        [x, pairs.counts],
        lambda out: assert_close(out[pairs.expert, :count], F.silu(gate) * up),
        6 * pairs.rows * WIDTH,
    )


def cases() -> Iterator[Case]:
    for tokens in (1, 128, 4096, 16384):
        yield Case(f"ops/per_token_quant/{tokens}x7168", partial(dense, tokens, 7168))
    for shape in MASKED:
        yield Case("ops/masked_per_token_quant/{}x{}x{}/{}".format(*shape), partial(masked, *shape, False, False))
    for shape in FUSED:
        name = "ops/fused_mask_swiglu_fp8_quant/{}x{}x{}/{}".format(*shape)
        yield Case(name, partial(masked, *shape, True, False))
        yield Case(f"{name}/ue8m0", partial(masked, *shape, True, True))
    yield from untuned_cases({"per_token_quant_padding": padded_quant, "group_swiglu_with_masked": masked_swiglu})
