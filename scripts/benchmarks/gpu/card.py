"""The card itself: how fast PyTorch reads its memory. H100s of one model differ in that by 3%."""

import itertools
import statistics
from collections.abc import Iterator

import torch

from benchmarks.gpu.harness import Case, Row


def _read() -> Row:
    values = torch.rand(1 << 30, device="cuda")
    marks = [torch.cuda.Event(enable_timing=True) for _ in range(10)]
    for mark in marks:
        total = values.sum()
        mark.record()
    assert abs(total.item() / len(values) - 0.5) < 1e-3
    us = 1000 * statistics.median(start.elapsed_time(end) for start, end in itertools.pairwise(marks))
    return {"us": round(us, 2), "tb_per_s": round(values.nbytes / us / 1e6, 2)}


def cases() -> Iterator[Case]:
    yield Case("card/read", _read)
