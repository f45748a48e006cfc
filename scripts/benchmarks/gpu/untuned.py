"""What the families' cases under `untuned-ops/` share: a small and a large size that nothing was tuned for."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

from benchmarks.gpu.harness import H100_BF16, Case, Row, as_torch, measure, to_paddle
from paddle_moe import roofline

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCAB = 3072, 1280, 24, 4, 50257
TOKENS = (3, 3000)
LAUNCH_US = 1.3  # what a kernel with next to no work takes in a graph


def with_floor(row: Row, num_bytes: float, flops: float = 0, limits: roofline.Limits = H100_BF16) -> Row:
    return row | {"floor_us": round(max(limits.floor_us(roofline.Work(num_bytes, flops))[0], LAUNCH_US), 1)}


def timed(
    op: Callable[..., Any],
    inputs: Sequence[torch.Tensor],
    check: Callable[..., None],
    num_bytes: float,
    flops: float = 0,
    limits: roofline.Limits = H100_BF16,
) -> Row:
    """Every call in the graph has its own copy of `inputs`. `check` takes the outputs as PyTorch's tensors."""

    def check_all(outputs: Any) -> None:
        check(*map(as_torch, outputs if isinstance(outputs, (list, tuple)) else [outputs]))

    count = min(max(math.ceil(400e6 / num_bytes), 3), 24, math.ceil(2e9 / sum(tensor.nbytes for tensor in inputs)))
    calls = [functools.partial(op, *map(to_paddle, inputs)) for _ in range(count)]
    return with_floor(measure(calls, check_all), num_bytes, flops, limits)


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device="cuda")


def random_bytes(*shape: int, least: int = 0, end: int = 256) -> torch.Tensor:
    return torch.randint(least, end, shape, dtype=torch.uint8, device="cuda")


def filled(value: float, *shape: int) -> torch.Tensor:
    return torch.full(shape, value, device="cuda")


def assert_close(actual: torch.Tensor, expected: torch.Tensor, error: float = 0.01) -> None:
    assert (actual.float() - expected.float()).norm() <= error * expected.float().norm()


class Pairs:
    """Uniform routing, and its stable sort by expert."""

    def __init__(self, tokens: int) -> None:
        self.logits = torch.randn(tokens, EXPERTS, device="cuda")
        self.weights, self.ids = self.logits.softmax(1).topk(TOP_K)
        self.row_experts, order = self.ids.flatten().sort(stable=True)
        self.row_tokens, self.pair_rows = (order // TOP_K).int(), order.argsort().int()
        self.counts = torch.bincount(self.row_experts, minlength=EXPERTS)
        self.offsets, self.scale_offsets = (
            F.pad(counts.cumsum(0), (1, 0)).int() for counts in (self.counts, (self.counts + 127) // 128 * 128)
        )
        self.rows, self.touched = tokens * TOP_K, int(self.counts.count_nonzero())
        # The last expert that has rows is the one that is checked.
        self.expert = int(self.row_experts[-1])
        self.own = slice(int(self.offsets[self.expert]), self.rows)
        self.own_scales = slice(*self.scale_offsets[self.expert :][:2].tolist())


def mlp(rows: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    gate, up = (rows.float() @ gate_up.T).chunk(2, -1)
    return (F.silu(gate) * up) @ down.T


def experts_work(pairs: Pairs, weight_bytes: float, rows_moved: int) -> tuple[float, float]:
    weights = 3 * HIDDEN * WIDTH
    return pairs.touched * weights * weight_bytes + 4 * rows_moved * HIDDEN, 2 * pairs.rows * weights


def untuned_case(name: str, function: Callable[..., Row], *args: Any) -> Case:
    return Case(f"untuned-ops/{name}", functools.partial(function, *args))


def untuned_cases(by_tokens: dict[str, Callable[[int], Row]]) -> list[Case]:
    return [untuned_case(f"{name}/{tokens}", run, tokens) for name, run in by_tokens.items() for tokens in TOKENS]
