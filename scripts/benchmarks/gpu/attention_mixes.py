"""Causal attention in bf16 for any mix of new and cached tokens, and latent attention. Cache blocks hold 64 tokens."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from statistics import geometric_mean
from typing import Any, NamedTuple

import paddle
import torch

from benchmarks.gpu import harness
from benchmarks.gpu.attention import BLOCK_SIZE, check_query, indices, random_tensor
from benchmarks.gpu.harness import Row, as_torch
from benchmarks.gpu.untuned import with_floor
from paddle_moe import LatentAttention, ops, roofline, timing

POOL_VALUES = 1 << 29
MOST_QUERIES = 1024
LATENT_DECODES = {
    f"latent/decode/{heads}/{batch}x{queries}+4096": (heads, queries, [4096] * batch)
    for heads, queries, batch in itertools.product((16, 128), (1, 2), (1, 16, 128))
}


class Heads(NamedTuple):
    q: int
    kv: int
    dim: int = 128
    value_dim: int = 128


WIDE, NARROW = Heads(32, 4), Heads(8, 1)
# The heads, the number of sequences, and the new and the cached tokens of each.
EXTENDS = {
    "attention-extend/32-4/9+32768": (WIDE, 1, 9, 32768),
    "attention-extend/8-1/9+131072": (NARROW, 1, 9, 131072),
    "attention-extend/32-4/128+32768": (WIDE, 1, 128, 32768),
    "attention-extend/8-1/512+131072": (NARROW, 1, 512, 131072),
    "attention-extend/32-4/1024x8+0": (WIDE, 1024, 8, 0),
}


@harness.kept
def _pools() -> dict[str, paddle.Tensor]:
    return {which: random_tensor(POOL_VALUES) for which in "kv"}


def _cache(which: str, heads: int, dim: int) -> paddle.Tensor:
    block = BLOCK_SIZE * heads * dim
    return _pools()[which][: POOL_VALUES // block * block].reshape([-1, BLOCK_SIZE, heads, dim])


def count_calls(work: roofline.Work) -> int:
    return min(max(int(1500 / harness.H100_BF16.floor_us(work)[0]), 4), 32)


def _tables(
    lengths: Sequence[int], num_blocks: int, work: roofline.Work, scattered: bool = True
) -> list[paddle.Tensor]:
    """One for each call. They go on through the shuffled blocks, so that no call finds its keys in L2.

    Unless they are `scattered` over the whole pool, a call's blocks are shuffled within a range of their own.
    """
    calls = count_calls(work)
    counts = -(-torch.tensor(lengths, device="cuda") // BLOCK_SIZE)
    columns, order = torch.arange(int(counts.max()), device="cuda"), torch.randperm(num_blocks, device="cuda")
    places, total = (counts.cumsum(0) - counts)[:, None] + columns, int(counts.sum())
    if not scattered:
        order = (torch.arange(num_blocks, device="cuda") // total + order / num_blocks).argsort()
    return [
        indices(order[(places + i * total) % num_blocks].where(columns < counts[:, None], -1)) for i in range(calls)
    ]


def _rows(cache: paddle.Tensor, table: paddle.Tensor, sequence: int, length: int) -> torch.Tensor:
    return as_torch(cache)[as_torch(table)[sequence, : -(-length // BLOCK_SIZE)]].flatten(0, 1)[:length]


class Workload(NamedTuple):
    calls: list[functools.partial[Any]]
    check: Callable[[Any], None]
    work: roofline.Work

    def row(self) -> Row:
        return with_floor(harness.measure(self.calls, self.check), *self.work)

    def quick_us(self) -> float:
        """With the fewest replays, and no rest."""
        with timing.captured(self.calls) as (graph, outputs):
            graph.replay()
            self.check(outputs[0])
            return timing.replay_us(graph, True, least_ms=0, rest_seconds=0) / len(self.calls)


def _scores(new: Sequence[int], cached: Sequence[int]) -> float:
    return sum(count * (old + (count + 1) / 2) for count, old in zip(new, cached, strict=True))


def extend_work(heads: Heads, new: Sequence[int], cached: Sequence[int]) -> roofline.Work:
    width, keys = heads.dim + heads.value_dim, sum(new) + sum(cached)
    return roofline.Work(2 * width * (sum(new) * heads.q + keys * heads.kv), 2 * width * heads.q * _scores(new, cached))


def extend(heads: Heads, new: Sequence[int], cached: Sequence[int], scattered: bool = True, **options: Any) -> Workload:
    lengths = [count + old for count, old in zip(new, cached, strict=True)]
    k, v = _cache("k", heads.kv, heads.dim), _cache("v", heads.kv, heads.value_dim)
    work = extend_work(heads, new, cached)
    v, tables = v[: len(k)], _tables(lengths, len(k), work, scattered)
    starts = [indices([0, *itertools.accumulate(counts)]) for counts in (new, lengths)]
    queries, longest = [random_tensor(sum(new), heads.q, heads.dim) for _ in tables], max(new)
    attend = functools.partial(ops.flash_attn_varlen_func, causal=True, **options)

    def check(out: paddle.Tensor) -> None:
        for i, token in (0, new[0] - 1), (-1, -1):
            rows = (_rows(cache, tables[0], i, lengths[i]) for cache in (k, v))
            check_query(as_torch(out)[token], as_torch(queries[0])[token], *rows)

    pairs = zip(queries, tables, strict=True)
    calls = [functools.partial(attend, q, k, v, *starts, longest, 0, block_table=table) for q, table in pairs]
    return Workload(calls, check, work)


def sweep(heads: Heads, keys: int, others: int) -> Row:
    """One sequence brings as many queries as fill some tiles, and then one more. `others` decode on 1024 keys."""
    filling = (max((16 << doublings) * heads.kv // heads.q, 1) for doublings in range(11))
    counts = {1, MOST_QUERIES - 1, *(count for count in filling if count < MOST_QUERIES)}
    times, shares = {}, []
    for count in sorted(counts | {count + 1 for count in counts}):
        workload = extend(heads, [count] + [1] * others, [keys] + [1024] * others)
        times[count] = workload.quick_us()
        shares.append(times[count] / (2 * harness.H100_BF16.floor_us(workload.work)[0] + 8))
    return {
        "us": round(geometric_mean(times.values()), 2),
        "one_more_query": round(max(times[count + 1] / times[count] for count in counts), 2),
        "share_of_twice_the_floor_plus_8_us": round(max(shares), 2),
    }


def latent_decode(heads: int, queries: int, lengths: Sequence[int], **options: Any) -> Workload:
    cache, counts = _cache("k", 1, 576), indices(lengths)
    work = roofline.Work(
        2 * (576 * sum(lengths) + 1088 * len(lengths) * queries * heads), 2176 * heads * queries * sum(lengths)
    )
    tables, q = _tables(lengths, len(cache), work), random_tensor(len(lengths), queries, heads, 576)

    def check(outputs: Sequence[paddle.Tensor]) -> None:
        for i in 0, -1:
            rows = _rows(cache, tables[0], i, lengths[i])
            check_query(as_torch(outputs[0])[i, -1], as_torch(q)[i, -1], rows, rows[..., :512])

    attend = functools.partial(ops.flash_mla_with_kvcache, causal=True, **options)
    return Workload([functools.partial(attend, q, cache, table, counts, 512) for table in tables], check, work)


def latent_layer(heads: int, new: Sequence[int], cached: Sequence[int]) -> Workload:
    """The floor counts the arithmetic of expanded heads."""
    lengths, cache = [count + old for count, old in zip(new, cached, strict=True)], _cache("k", 1, 576)
    q, kv, weight = random_tensor(sum(new), heads * 192), random_tensor(sum(new), 576), random_tensor(heads * 256, 512)
    as_torch(weight).mul_(512**-0.5)
    work = roofline.Work(
        2 * (576 * sum(lengths) + heads * (256 * 512 + 320 * sum(new))), 640 * heads * _scores(new, cached)
    )
    tables, places = _tables(lengths, len(cache), work), (indices([0, *itertools.accumulate(new)]), indices(cached))
    # No call may write into another's blocks.
    tables = tables[: len(cache) // sum(-(-length // BLOCK_SIZE) for length in lengths)]
    layer = functools.partial(LatentAttention(heads, rope_style=None).forward, max_seqlen_q=max(new))

    def check(out: paddle.Tensor) -> None:
        rows = _rows(cache, tables[0], -1, lengths[-1]).float()
        plain, v = (rows[:, 0, :512] @ as_torch(weight).float().T).view(-1, heads, 256).split(128, 2)
        k = torch.cat([plain, rows[..., 512:].expand(-1, heads, -1)], 2)
        check_query(as_torch(out)[-1], as_torch(q)[-1].view(heads, 192), k, v)

    return Workload(
        [functools.partial(layer, q, kv, cache, table, *places, None, weight) for table in tables], check, work
    )


def cases() -> Iterator[harness.Case]:
    def case(name: str, make: Callable[..., Workload], *args: Any, **options: Any) -> harness.Case:
        return harness.Case(name, lambda: make(*args, **options).row())

    for name, (heads, count, new, cached) in EXTENDS.items():
        # The peers have a cache of their own for each call.
        yield case(name, extend, heads, [new] * count, [cached] * count, scattered=False)
    yield case("attention-mixes/32-32/128x64+0", extend, Heads(32, 32), [64] * 128, [0] * 128)
    yield case("attention-mixes/32-4/3+131072,512+0", extend, WIDE, [3, 512], [131072, 0])
    yield case("attention-mixes/heads-of-256/4x4096+0", extend, Heads(16, 4, 256, 256), [4096] * 4, [0] * 4)
    yield case("attention-mixes/heads-of-192/4x4096+0", extend, Heads(16, 16, 192), [4096] * 4, [0] * 4)
    for (count, new, cached), invariant in itertools.product(
        [(8, 1, 1024), (8, 1, 8192), (128, 1, 2048), (4, 4096, 0)], (False, True)
    ):
        name = f"attention-mixes/{'invariant' if invariant else 'default'}/{count}x{new}+{cached}"
        yield case(name, extend, WIDE, [new] * count, [cached] * count, batch_invariant=invariant)
    for heads, keys, others in itertools.product(
        [Heads(8, 8), Heads(20, 4), NARROW, Heads(64, 4)], (1024, 16384, 131072), (0, 31)
    ):
        name = f"attention-sweep/{heads.q}-{heads.kv}/{keys}{',31x1+1024' if others else ''}"
        yield harness.Case(name, functools.partial(sweep, heads, keys, others))
    for name, sizes in LATENT_DECODES.items():
        yield case(name, latent_decode, *sizes)
    steps = (16, 1, 1, 4096), (16, 32, 1, 4096), (128, 32, 1, 4096), (16, 1, 4096, 0), (16, 1, 2048, 2048)
    for count, batch, new, cached in steps:
        name = f"latent/layer/{count}/{batch}x{new}+{cached}"
        yield case(name, latent_layer, count, [new] * batch, [cached] * batch)
