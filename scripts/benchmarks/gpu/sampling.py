"""Samplers and filters. Every call in a graph has its own rows and its own random numbers."""

import functools
from collections.abc import Callable, Iterator

import paddle
import torch

from benchmarks.gpu import harness
from benchmarks.gpu.harness import Row
from benchmarks.gpu.untuned import VOCAB, untuned_case, with_floor
from paddle_moe import ops

BATCHES = (1, 32, 256)
VOCABS = (103424, 151936)
ROTATION_BYTES = 400e6


def make_logits(batch: int, vocab: int, shape: str) -> torch.Tensor:
    logits = torch.randn(batch, vocab, device="cuda")
    if shape == "one-hot":
        return torch.where(logits == logits.amax(1, keepdim=True), 0, -torch.inf)
    return logits * {"peaked": 3, "nearly-flat": 0.1, "flat": 0}[shape]


def keep_top_k(probs: torch.Tensor, top_k: int) -> torch.Tensor:
    return probs * (probs >= probs.topk(top_k).values[:, -1:]) if top_k else probs


def per_row(batch: int, value: float, dtype: str = "float32") -> paddle.Tensor:
    return paddle.full([batch], value, dtype)


def count_calls(input_bytes: int) -> int:
    return min(max(round(ROTATION_BYTES / input_bytes), 32), 256)  # A draw's time depends on its luck.


def measure_rotating(
    make_rows: Callable[[], torch.Tensor],
    op: Callable[[paddle.Tensor], paddle.Tensor],
    check: Callable[[torch.Tensor, torch.Tensor], None],
) -> harness.Row:
    first = make_rows()
    count = count_calls(first.nbytes)
    inputs = [harness.to_paddle(first)] + [harness.to_paddle(make_rows()) for _ in range(count - 1)]
    calls = [functools.partial(op, rows) for rows in inputs]
    return harness.measure(calls, lambda out: check(first, harness.as_torch(out)))


def check_draws(probs: torch.Tensor, ids: torch.Tensor, top_k: int, top_p: float) -> None:
    kept = keep_top_k(probs.double(), top_k)
    drawn = kept.gather(1, ids)
    assert (drawn > 0).all(), "drew outside the top k"
    assert ((kept * (kept > drawn)).sum(1) / kept.sum(1) < top_p + 1e-5).all(), "drew outside the nucleus"


def sample_probs(batch: int, vocab: int, top_p: float, top_k: int = 0, shape: str = "peaked") -> harness.Row:
    limits = per_row(batch, top_p), per_row(batch, top_k, "int64") if top_k else None
    return measure_rotating(
        lambda: make_logits(batch, vocab, shape).softmax(1),
        lambda probs: ops.top_k_top_p_sampling(probs, *limits)[1],
        lambda probs, ids: check_draws(probs, ids, top_k, top_p),
    )


def sample_jointly(batch: int, vocab: int, top_p: float) -> harness.Row:
    limit = per_row(batch, top_p)
    return measure_rotating(
        lambda: make_logits(batch, vocab, "peaked").softmax(1),
        lambda probs: ops.rejection_top_p_sampling(probs, limit),
        lambda probs, ids: check_draws(probs, ids, 0, top_p),
    )


def sample_logits(batch: int, vocab: int, top_p: float, top_k: int = 0) -> harness.Row:
    limits = per_row(batch, 1.0), per_row(batch, top_k, "int64"), per_row(batch, top_p)
    return measure_rotating(
        lambda: make_logits(batch, vocab, "peaked").bfloat16(),
        lambda logits: ops.sample_from_logits(logits, *limits),
        lambda logits, ids: check_draws(logits.double().softmax(1), ids, top_k, top_p),
    )


def renormalize(batch: int, vocab: int, top_k: int) -> harness.Row:
    def check(probs: torch.Tensor, out: torch.Tensor) -> None:
        kept = keep_top_k(probs, top_k)
        torch.testing.assert_close(out, kept / kept.sum(1, keepdim=True), rtol=1e-5, atol=0)

    limit = per_row(batch, top_k, "int64")
    return measure_rotating(
        lambda: make_logits(batch, vocab, "peaked").softmax(1),
        lambda probs: ops.top_k_renorm_probs(probs, limit),
        check,
    )


def filter_min_p(batch: int, vocab: int, min_p: float) -> harness.Row:
    def check(probs: torch.Tensor, out: torch.Tensor) -> None:
        assert torch.equal(out, probs * (probs >= min_p * probs.amax(1, keepdim=True)))

    limit = per_row(batch, min_p)
    return measure_rotating(
        lambda: make_logits(batch, vocab, "peaked").softmax(1), lambda probs: ops.min_p_sampling(probs, limit), check
    )


EXTRAS: dict[str, Callable[[int, int], harness.Row]] = {
    "k1": functools.partial(sample_probs, top_p=1.0, top_k=1),
    "k50": functools.partial(sample_probs, top_p=1.0, top_k=50),
    "k50-p0.95": functools.partial(sample_probs, top_p=0.95, top_k=50),
    "p0.1": functools.partial(sample_probs, top_p=0.1),
    "flat-p0.8": functools.partial(sample_probs, top_p=0.8, shape="flat"),
    "flat-k50": functools.partial(sample_probs, top_p=1.0, top_k=50, shape="flat"),
    "nearly-flat-p0.1": functools.partial(sample_probs, top_p=0.1, shape="nearly-flat"),
    "one-hot-p0.8": functools.partial(sample_probs, top_p=0.8, shape="one-hot"),
    "bf16-logits-p0.95": functools.partial(sample_logits, top_p=0.95),
    "bf16-logits-k50-p0.95": functools.partial(sample_logits, top_p=0.95, top_k=50),
    "renorm-k50": functools.partial(renormalize, top_k=50),
    "min-p0.05": functools.partial(filter_min_p, min_p=0.05),
}


def sampler(run: Callable[..., Row], entry_bytes: int, limit: float, batch: int) -> Row:
    return with_floor(run(batch, VOCAB, limit), entry_bytes * batch * VOCAB)


def cases() -> Iterator[harness.Case]:
    for batch in BATCHES:
        for vocab in VOCABS:
            for top_p in 0.8, 0.95:
                run = functools.partial(sample_probs, batch, vocab, top_p)
                yield harness.Case(f"sampling/{batch}x{vocab}/p{top_p}", run)
    for batch in BATCHES:
        for vocab in 32000, 262144:
            run = functools.partial(sample_probs, batch, vocab, 0.8)
            yield harness.Case(f"sampling-extra/{batch}x{vocab}/p0.8", run)
        for name, extra in EXTRAS.items():
            yield harness.Case(f"sampling-extra/{batch}x151936/{name}", functools.partial(extra, batch, 151936))
    samplers: list[tuple[str, Callable[..., Row], int, float]] = [
        ("rejection_top_p_sampling", sample_jointly, 4, 0.9),
        ("sample_from_logits", sample_logits, 2, 0.9),
        ("top_k_renorm_probs", renormalize, 8, 20),
        ("min_p_sampling", filter_min_p, 8, 0.1),
    ]
    for name, *arguments in samplers:
        for batch in (3, 300):
            yield untuned_case(f"{name}/{batch}", sampler, *arguments, batch)
