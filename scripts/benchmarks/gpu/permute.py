"""Dispatch and combine with top-8 routing, on a rank that has all 32 experts and on one that has 8 of 64."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import paddle
import torch

from benchmarks.gpu.harness import Case, Row, as_torch, measure, to_paddle
from benchmarks.gpu.quant import num_sets
from benchmarks.gpu.untuned import EXPERTS, Pairs, assert_close, timed, untuned_cases
from paddle_moe import ops

HIDDEN = 7168
TOP_K = 8


class Routing:
    """Random ids and weights, and where a stable sort by expert puts each pair."""

    def __init__(self, tokens: int, local_experts: int, all_experts: int) -> None:
        ids = torch.tensor(np.argsort(np.random.default_rng(0).random((tokens, all_experts)), axis=1)[:, :TOP_K]).cuda()
        self.ids = torch.where(ids < local_experts, ids, -1)
        self.weights = torch.rand(tokens, TOP_K, device="cuda")
        matches = self.ids == torch.arange(local_experts, device="cuda")[:, None, None]
        chosen = matches.any(2)
        self.counts = chosen.sum(1).int()
        self.padded_counts = (self.counts + 127) // 128 * 128
        self.num_rows = int(self.padded_counts.sum())
        starts = self.padded_counts.cumsum(0) - self.padded_counts
        self.rows_by_expert = torch.where(chosen, starts[:, None] + chosen.cumsum(1) - 1, -1).int()
        self.pair_experts, self.pair_tokens, slots = matches.nonzero(as_tuple=True)
        self.pair_rows = self.rows_by_expert[self.pair_experts, self.pair_tokens].long()
        self.row_weights = torch.zeros(self.num_rows, device="cuda")
        self.row_weights[self.pair_rows] = self.weights[self.pair_tokens, slots]


def copies(tensor: torch.Tensor, count: int) -> paddle.Tensor:
    return to_paddle(tensor.expand(count, *tensor.shape))


def dispatch(tokens: int, local_experts: int, all_experts: int) -> Row:
    routing = Routing(tokens, local_experts, all_experts)
    sets = num_sets((len(routing.pair_tokens.unique()) + len(routing.pair_rows)) * HIDDEN)
    codes = torch.randint(0, 256, (tokens, HIDDEN), dtype=torch.uint8, device="cuda")
    scales = torch.rand(tokens, HIDDEN // 128, device="cuda")
    tensors = (codes, scales, routing.ids, routing.weights, routing.counts, routing.padded_counts)
    all_codes, *others = (copies(tensor, sets) for tensor in tensors)
    all_codes = all_codes.view("float8_e4m3fn")

    def check(outputs: list[paddle.Tensor]) -> None:
        rows, row_scales, rows_by_expert, _, _, row_weights, _, _, row_experts = map(as_torch, outputs)
        assert torch.equal(rows_by_expert, routing.rows_by_expert) and torch.equal(row_weights, routing.row_weights)
        assert torch.equal(rows.view(torch.uint8)[routing.pair_rows], codes[routing.pair_tokens])
        assert torch.equal(row_scales[routing.pair_rows], scales[routing.pair_tokens])
        assert torch.equal(row_experts[routing.pair_rows].long(), routing.pair_experts)

    inputs = [[all_codes[i : i + 1], *(tensor[i] for tensor in others)] for i in range(sets)]
    return measure([partial(ops.ep_moe_expert_dispatch_fp8, *x, True, routing.num_rows) for x in inputs], check)


def combine(tokens: int, local_experts: int, all_experts: int) -> Row:
    routing = Routing(tokens, local_experts, all_experts)
    sets = num_sets((tokens + len(routing.pair_rows)) * HIDDEN * 2)
    rows = paddle.empty([sets, routing.num_rows, HIDDEN], "bfloat16")
    as_torch(rows).normal_()
    experts_by_token = torch.where(routing.rows_by_expert.T >= 0, torch.arange(local_experts, device="cuda"), -1).int()
    inputs = [rows, *(copies(x, sets) for x in (routing.row_weights, routing.rows_by_expert, experts_by_token))]

    def check(output: paddle.Tensor) -> None:
        total = torch.zeros(tokens, HIDDEN, device="cuda")
        for indices in routing.rows_by_expert:
            present = indices[indices >= 0].long()
            total[indices >= 0] += routing.row_weights[present, None] * as_torch(rows)[0, present].float()
        assert torch.equal(as_torch(output), total.bfloat16())

    calls = [partial(ops.ep_moe_expert_combine, *(x[i] for x in inputs), None, False, 1.0) for i in range(sets)]
    return measure(calls, check)


def count_tokens(tokens: int) -> Row:
    pairs = Pairs(tokens)
    return timed(
        lambda ids: ops.count_tokens_per_expert_func(ids, EXPERTS),
        [pairs.ids],
        lambda counts: assert_close(counts[0], pairs.counts, 0),
        8 * pairs.rows,
    )


def cases() -> Iterator[Case]:
    for name, run in (("ep_moe_expert_dispatch_fp8", dispatch), ("ep_moe_expert_combine", combine)):
        for local_experts, all_experts in ((32, 32), (8, 64)):
            for tokens in (128, 4096, 16384):
                yield Case(
                    f"ops/{name}/{local_experts}-experts/{tokens}", partial(run, tokens, local_experts, all_experts)
                )
    yield from untuned_cases({"count_tokens_per_expert_func": count_tokens})
