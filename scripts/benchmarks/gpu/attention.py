"""Causal prefill and paged decode in bf16, with 32 query heads, 8 KV heads and heads of 128."""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
import torch

from benchmarks.gpu import harness
from benchmarks.gpu.harness import Row
from benchmarks.gpu.untuned import assert_close, filled, normal, timed, untuned_case, untuned_cases, with_floor
from paddle_moe import PagedAttention, ops

HEADS, KV_HEADS, HEAD_DIM, BLOCK_SIZE = 32, 8, 128, 64
FP8_SCALE = 1 / 64
PREFILLS = {f"attention/prefill/{batch}x{n}": (batch, n) for batch, n in ((16, 1024), (4, 4096), (1, 16384))}
DECODES = {f"attention/decode/{batch}x{n}": (batch, n) for batch in (1, 16, 128) for n in (1024, 8192)}


def random_tensor(*shape: int) -> paddle.Tensor:
    tensor = paddle.empty(shape, "bfloat16")
    harness.as_torch(tensor).normal_()
    return tensor


def indices(values: Any) -> paddle.Tensor:
    return harness.to_paddle(torch.as_tensor(values, dtype=torch.int32, device="cuda"))


def _rotation(num_bytes: int) -> int:
    """How many sets of inputs keep each other out of L2."""
    return -(-400_000_000 // num_bytes)


def check_query(out: torch.Tensor, q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    """One query's error against float64 is at most twice that of plain bf16 attention."""

    def attend(dtype: torch.dtype) -> torch.Tensor:
        scores = q.view(k.shape[1], -1, k.shape[2]).to(dtype) @ k.to(dtype).permute(1, 2, 0) * k.shape[2] ** -0.5
        return (scores.softmax(-1) @ v.to(dtype).transpose(0, 1)).view(out.shape).double()

    exact = attend(torch.float64)
    assert (out - exact).norm() <= 2 * (attend(torch.bfloat16) - exact).norm()


class _Cache:
    """K and V of random sequences, in the blocks that `table` lists."""

    def __init__(self, table: paddle.Tensor, num_blocks: int, is_fp8: bool) -> None:
        self.table, self.scale = table, FP8_SCALE if is_fp8 else 1.0
        self.kv = [random_tensor(num_blocks, BLOCK_SIZE, KV_HEADS, HEAD_DIM) for _ in "kv"]
        self.scales: dict[str, Any] = {}
        if is_fp8:
            self.kv = [harness.to_paddle((harness.as_torch(x) / FP8_SCALE).to(torch.float8_e4m3fn)) for x in self.kv]
            self.scales = dict.fromkeys(["k_scale", "v_scale"], paddle.full([KV_HEADS], FP8_SCALE, "float32"))

    @property
    def num_bytes(self) -> int:
        return sum(harness.as_torch(x).nbytes for x in self.kv)

    def read(self, sequence: int, length: int) -> list[torch.Tensor]:
        blocks = harness.as_torch(self.table)[sequence, : -(-length // BLOCK_SIZE)]
        parts = [harness.as_torch(x) for x in self.kv]
        return [x.view(torch.uint8)[blocks].view(x.dtype).flatten(0, 1)[:length].float() * self.scale for x in parts]


def _caches(lengths: Sequence[int], is_fp8: bool, shuffled: bool = True) -> list[_Cache]:
    """Caches that share one table, as a model's layers do."""
    counts = [-(-length // BLOCK_SIZE) for length in lengths]
    blocks = (torch.randperm if shuffled else torch.arange)(sum(counts)).split(counts)
    table = indices(torch.nn.utils.rnn.pad_sequence(list(blocks), batch_first=True, padding_value=-1))
    num_bytes = sum(lengths) * 2 * KV_HEADS * HEAD_DIM * (1 if is_fp8 else 2)
    return [_Cache(table, sum(counts), is_fp8) for _ in range(_rotation(num_bytes))]


def decode_turns(cache_bytes: int) -> list[int]:
    """Which cache each call of a graph reads, in enough rounds that starting the graph and the flush do not count."""
    caches = _rotation(cache_bytes)
    return list(range(caches)) * -(-min(max(16_000_000_000 // cache_bytes, 4), 192) // caches)


def prefill_turns(tokens: int) -> list[int]:
    """Which set of inputs each call of a graph reads. More than four calls would meet the power limit."""
    sets = _rotation(tokens * (HEADS + KV_HEADS) * HEAD_DIM * 4)
    return list(range(sets)) * -(-4 // sets)


def decode(lengths: Sequence[int], is_fp8: bool = False, shuffled: bool = True) -> harness.Row:
    caches, cached = _caches(lengths, is_fp8, shuffled), indices(lengths)
    queries = [random_tensor(len(lengths), 1, HEADS, HEAD_DIM) for _ in caches]

    def call(q: paddle.Tensor, cache: _Cache) -> Any:
        k, v = cache.kv
        return ops.flash_attn_with_kvcache(q, k, v, cache_seqlens=cached, block_table=cache.table, **cache.scales)

    def check(out: paddle.Tensor) -> None:
        for i in {0, len(lengths) // 3, len(lengths) - 1}:
            check_query(harness.as_torch(out)[i], harness.as_torch(queries[0])[i], *caches[0].read(i, lengths[i]))

    calls = [functools.partial(call, q, cache) for q, cache in zip(queries, caches, strict=True)]
    return harness.measure([calls[turn] for turn in decode_turns(caches[0].num_bytes)], check)


def prefill(batch: int, length: int, backend: str = "auto") -> harness.Row:
    turns = prefill_turns(batch * length)
    sets = [
        [random_tensor(batch, length, heads, HEAD_DIM) for heads in (HEADS, KV_HEADS, KV_HEADS)] for _ in set(turns)
    ]

    def check(outputs: tuple[paddle.Tensor, None]) -> None:
        out, q, k, v = map(harness.as_torch, (outputs[0], *sets[0]))
        for i, end in enumerate(torch.linspace(1, length, 16).long().tolist()):
            check_query(out[i % batch, end - 1], q[i % batch, end - 1], k[i % batch, :end], v[i % batch, :end])

    calls = [functools.partial(ops.flash_attention, q, k, v, causal=True, backend=backend) for q, k, v in sets]
    return harness.measure([calls[turn] for turn in turns], check)


def layer_step(cached: Sequence[int], new: Sequence[int], is_fp8: bool = False) -> harness.Row:
    """`PagedAttention`, with RoPE and the cache write, on slots that hold `cached` tokens and bring `new` ones."""
    lengths = [old + count for old, count in zip(cached, new, strict=True)]
    caches, layer = _caches(lengths, is_fp8), PagedAttention(HEADS, KV_HEADS, HEAD_DIM, rope_style="interleaved")
    qkv, starts = random_tensor(sum(new), (HEADS + 2 * KV_HEADS) * HEAD_DIM), torch.tensor([0, *new]).cumsum(0)
    angles = torch.rand(1, max(lengths), 1, HEAD_DIM // 2, device="cuda") * 7
    metadata = (indices(starts), indices(cached), harness.to_paddle(torch.stack([angles.cos(), angles.sin()])))

    def check(out: paddle.Tensor) -> None:
        for i in {0, len(new) - 1}:
            token = int(starts[i + 1]) - 1
            pairs = torch.view_as_complex(harness.as_torch(qkv)[token, : HEADS * HEAD_DIM].float().view(HEADS, -1, 2))
            q = torch.view_as_real(pairs * torch.exp(1j * angles[0, lengths[i] - 1])).bfloat16()
            check_query(harness.as_torch(out)[token], q, *caches[0].read(i, lengths[i]))

    calls = [
        functools.partial(layer.forward, qkv, *cache.kv, cache.table, *metadata, max_seqlen_q=max(new), **cache.scales)
        for cache in caches
    ]
    return harness.measure(calls * -(-4 // len(calls)), check)


def rope(tokens: int) -> Row:
    heads, kv_heads, dim, blocks = 28, 4, 128, -(-tokens // 64)
    qkv, angles = normal(tokens, (heads + 2 * kv_heads) * dim), 7 * torch.rand(1, tokens, 1, dim // 2, device="cuda")
    cache, zeros = normal(blocks, 64, kv_heads, dim), filled(0, tokens).int()
    inputs = [qkv, torch.stack([angles.cos(), angles.sin()]), zeros, zeros[:1], torch.tensor([0, tokens]).int()]
    inputs += [zeros[:1], cache, cache, torch.randperm(blocks)[None].int()]

    def check(q: torch.Tensor, *_: torch.Tensor) -> None:
        pairs = torch.view_as_complex(qkv[:, : heads * dim].float().view(tokens, heads, -1, 2))
        assert_close(q, torch.view_as_real(pairs * torch.exp(1j * angles[0])).flatten(2))

    return timed(
        lambda *tensors: ops.cache_kv_with_rope(*tensors, heads, kv_heads, dim, 64, 3, False),
        inputs,
        check,
        2 * qkv.nbytes + 4 * tokens * dim * (kv_heads + 1),
    )


def attention_work(cached: Sequence[int], new: Sequence[int]) -> tuple[float, float]:
    """Of causal attention."""
    width, kv_width = HEADS * HEAD_DIM, KV_HEADS * HEAD_DIM
    scores = sum(count * (old + count / 2) for old, count in zip(cached, new, strict=True))
    return 4 * (sum(new) * width + (sum(cached) + sum(new)) * kv_width), 4 * scores * width


def varlen(op: Callable[..., Any], lengths: Sequence[int]) -> Row:
    q, k, v = (normal(sum(lengths), n, HEAD_DIM) for n in (HEADS, *[KV_HEADS] * 2))
    offsets, longest, last = torch.tensor([0, *lengths]).cumsum(0).int(), max(lengths), slice(-lengths[-1], None)
    return timed(
        lambda *tensors: op(*tensors, tensors[-1], longest, longest, causal=True),
        [q, k, v, offsets],
        lambda out: check_query(out[-1], q[-1], k[last], v[last]),
        *attention_work([0] * len(lengths), lengths),
    )


def unpadded(*arguments: Any, causal: bool) -> paddle.Tensor:
    return ops.flash_attn_unpadded(*arguments, scale=HEAD_DIM**-0.5, causal=causal)[0]


def paged(cached: Sequence[int], new: Sequence[int]) -> Row:
    return with_floor(layer_step(cached, new), *attention_work(cached, new))


def cases() -> Iterator[harness.Case]:
    def case(name: str, function: Any, *args: Any) -> harness.Case:
        return harness.Case(name, functools.partial(function, *args))

    for name, (batch, length) in PREFILLS.items():
        yield case(name, prefill, batch, length)
    for name, (batch, length) in DECODES.items():
        yield case(name, decode, [length] * batch)
    for batch, length in ((16, 8192), (128, 1024), (128, 8192)):
        yield case(f"attention-extra/decode-fp8/{batch}x{length}", decode, [length] * batch, True)
        yield case(f"attention-extra/decode-blocks-in-order/{batch}x{length}", decode, [length] * batch, False, False)
    yield case("attention-extra/decode-uneven/1x32768+63x256", decode, [32768] + [256] * 63)
    yield case("attention-extra/decode-even/64x764", decode, [764] * 64)
    yield case("attention-extra/prefill-portable/4x4096", prefill, 4, 4096, "portable")
    yield case("attention-extra/layer-decode/16x1024", layer_step, [1023] * 16, [1] * 16)
    for batch, new, cached in (4, 4096, 0), (16, 1024, 0), (1, 2048, 16384), (8, 128, 8192):
        name = f"{batch}x{new}+{cached}".removesuffix("+0")
        yield case(f"attention-extra/layer-prefill/{name}", layer_step, [cached] * batch, [new] * batch)
        yield case(f"attention-extra/layer-prefill-fp8/{name}", layer_step, [cached] * batch, [new] * batch, True)
    yield case("attention-extra/layer-mixed/1x2048+63x1024", layer_step, [0] + [1023] * 63, [2048] + [1] * 63)
    yield from untuned_cases({"cache_kv_with_rope": rope})
    for lengths in ([37, 90, 11], [2900, 170, 1300, 45, 5100]):
        yield untuned_case(f"flash_attn_varlen_func/{sum(lengths)}", varlen, ops.flash_attn_varlen_func, lengths)
        yield untuned_case(f"flash_attn_unpadded/{sum(lengths)}", varlen, unpadded, lengths)
    yield untuned_case("PagedAttention/3", paged, [2700, 5100, 900], [1] * 3)
    yield untuned_case("PagedAttention/3000", paged, [1500, 0, *[700] * 40], [1260, 1700, *[1] * 40])
