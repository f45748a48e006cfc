"""Other projects' attention on our cases, if $PADDLE_MOE_PEERS names the folder of `--fetch-peers`."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from benchmarks.gpu import attention, attention_mixes, peers
from benchmarks.gpu.attention_mixes import Heads
from benchmarks.gpu.harness import Case, Row
from benchmarks.gpu.untuned import normal

PEERS = "fa3", "fa3-paged", "fa2", "cudnn"


class Sizes(NamedTuple):
    heads: Heads
    batch: int
    new: int
    length: int  # with the new tokens
    turns: Sequence[int]  # which set of inputs each call of a graph reads, as in our case


def _all_sizes() -> Iterator[tuple[str, Sizes]]:
    heads = Heads(attention.HEADS, attention.KV_HEADS)
    for name, (batch, length) in attention.PREFILLS.items():
        yield name, Sizes(heads, batch, length, length, attention.prefill_turns(batch * length))
    for name, (batch, length) in attention.DECODES.items():
        yield name, Sizes(heads, batch, 1, length, attention.decode_turns(4 * batch * length * heads.kv * heads.dim))
    for name, (heads, batch, new, cached) in attention_mixes.EXTENDS.items():
        calls = attention_mixes.count_calls(attention_mixes.extend_work(heads, [new] * batch, [cached] * batch))
        yield name, Sizes(heads, batch, new, new + cached, range(calls))


def _run(peer: str, sizes: Sizes) -> Row:
    heads, batch, new, length, turns = sizes
    variants_of = getattr(peers.glue_of("attention"), peer.replace("-", "_"))
    shapes = (new, heads.q), (length, heads.kv), (length, heads.kv)
    sets = [[normal(batch, *shape, heads.dim) for shape in shapes] for _ in set(turns)]
    calls = [variants_of(*tensors) for tensors in sets]

    def check(out: torch.Tensor) -> None:
        q, k, v = sets[0]
        for i, token in (0, 0), (batch // 3, new // 3), (-1, new - 1):
            end = length - new + token + 1
            attention.check_query(out[i, token], q[i, token], k[i, :end], v[i, :end])

    return peers.measure_fastest({name: [calls[turn][name] for turn in turns] for name in calls[0]}, check, True)


def cases() -> Iterator[Case]:
    for peer in PEERS if peers.installed() else ():
        for name, sizes in _all_sizes():
            # Through PyTorch, cuDNN's causal mask always starts at the first key.
            if peer != "cudnn" or sizes.new in (1, sizes.length):
                yield Case(f"peer/{peer}/{name}", functools.partial(_run, peer, sizes))
