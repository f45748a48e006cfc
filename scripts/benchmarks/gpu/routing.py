"""Routing as ERNIE-4.5 does it (softmax, 6 of 64) and as DeepSeek-V3 does (sigmoid, 8 of 256 in groups)."""

from collections.abc import Iterator
from functools import partial

import paddle
import torch

from benchmarks.gpu.harness import Case, Row, as_torch, measure, to_paddle
from benchmarks.gpu.quant import num_sets
from paddle_moe import ops


def check_choices(
    scores: torch.Tensor, merits: torch.Tensor, ids: paddle.Tensor, weights: paddle.Tensor, factor: float
) -> None:
    chosen = as_torch(ids)
    # Merits are compared instead of ids, since experts that all but tie may swap.
    torch.testing.assert_close(merits.gather(1, chosen), merits.topk(chosen.shape[1]).values, rtol=0, atol=1e-6)
    expected = scores.gather(1, chosen)
    torch.testing.assert_close(as_torch(weights), expected / expected.sum(1, keepdim=True) * factor, rtol=1e-5, atol=0)


def softmax(tokens: int) -> Row:
    logits = to_paddle(torch.randn(num_sets(tokens * (64 * 4 + 6 * 12)), tokens, 64, device="cuda"))
    bias = to_paddle(0.01 * torch.randn(64))

    def check(outputs: list[paddle.Tensor]) -> None:
        scores = as_torch(logits[0]).softmax(1)
        check_choices(scores, scores + as_torch(bias), outputs[0], outputs[1], 1.0)

    return measure([partial(ops.moe_topk_select, logits[i], bias, 6, True, False) for i in range(len(logits))], check)


def grouped(tokens: int, from_logits: bool) -> Row:
    sets = num_sets(tokens * (2 * 256 * 4 + 8 * 12))
    logits, bias = torch.randn(sets, tokens, 256, device="cuda"), 0.1 * torch.randn(256, device="cuda")
    scores = logits.sigmoid()
    merits = scores + bias

    def check(outputs: list[paddle.Tensor]) -> None:
        dense, weights, ids = outputs
        groups = merits[0].unflatten(1, (8, 32))
        rejected = groups.topk(2).values.sum(2).argsort(dim=1, descending=True, stable=True).argsort(dim=1) >= 4
        check_choices(scores[0], groups.masked_fill(rejected[:, :, None], -torch.inf).flatten(1), ids, weights, 2.5)
        assert torch.equal(as_torch(dense), torch.zeros_like(scores[0]).scatter(1, as_torch(ids), as_torch(weights)))

    first, second = map(to_paddle, (logits, bias) if from_logits else (scores, merits))
    if from_logits:
        return measure([partial(ops.get_moe_scores, first[i], 8, 4, 8, 2.5, second, True) for i in range(sets)], check)
    return measure([partial(ops.noaux_tc, first[i], second[i], 8, 4, 8, True, 2.5) for i in range(sets)], check)


def cases() -> Iterator[Case]:
    for tokens in (1, 128, 8192):
        yield Case(f"ops/moe_topk_select/{tokens}x64", partial(softmax, tokens))
        yield Case(f"ops/noaux_tc/{tokens}x256", partial(grouped, tokens, False))
        yield Case(f"ops/get_moe_scores/{tokens}x256", partial(grouped, tokens, True))
