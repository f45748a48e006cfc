"""The ops and layers that no other file times, each at a small and a large size that nothing was tuned for."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import paddle
import torch
import torch.nn.functional as F

from benchmarks import attention, moe, quant, sampling
from benchmarks.harness import Case, Row, as_torch, measure, to_paddle
from paddle_moe import FP8Linear, FusedMoE, MoEConfig, ops, roofline
from paddle_moe.formats import FORMATS

HIDDEN, WIDTH, EXPERTS, TOP_K, VOCAB = 3072, 1280, 24, 4, 50257
TOKENS = (3, 3000)
LAUNCH_US = 1.3  # what a kernel with next to no work takes in a graph
GLOBAL_SCALE = 400.0


def with_floor(row: Row, num_bytes: float, flops: float = 0, limits: roofline.Limits = moe.H100_BF16) -> Row:
    return row | {"floor_us": round(max(limits.floor_us(roofline.Work(num_bytes, flops))[0], LAUNCH_US), 1)}


def timed(
    op: Callable[..., Any],
    inputs: Sequence[torch.Tensor],
    check: Callable[..., None],
    num_bytes: float,
    flops: float = 0,
    limits: roofline.Limits = moe.H100_BF16,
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


def fp4_values(codes: torch.Tensor, swizzled: torch.Tensor) -> torch.Tensor:
    scales = swizzled.view(torch.uint8).view(len(swizzled) // 128, -1, 32, 4, 4).permute(0, 3, 2, 1, 4)
    return moe.dequantize("nvfp4", codes, scales.reshape(swizzled.shape)[: len(codes)], filled(1.0))


def fp4_matrices(*shape: int) -> list[torch.Tensor]:
    return [random_bytes(*shape[:-1], shape[-1] // 2), random_bytes(*shape[:-1], shape[-1] // 16, least=48, end=64)]


def check_fp4(rows: torch.Tensor, codes: torch.Tensor, scales: torch.Tensor) -> None:
    assert_close(fp4_values(codes, scales) / GLOBAL_SCALE, rows, 0.11)  # Four bits lose a tenth of normal values.


def padded_quant(tokens: int) -> Row:
    x = normal(tokens, HIDDEN)

    def check(codes: torch.Tensor, scales: torch.Tensor) -> None:
        quant.check_quantized(x, codes.view(torch.uint8), scales[:tokens])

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


def count_tokens(tokens: int) -> Row:
    pairs = Pairs(tokens)
    return timed(
        lambda ids: ops.count_tokens_per_expert_func(ids, EXPERTS),
        [pairs.ids],
        lambda counts: assert_close(counts[0], pairs.counts, 0),
        8 * pairs.rows,
    )


def prepare(tokens: int) -> Row:
    pairs = Pairs(tokens)
    return timed(
        lambda ids: ops.prepare_moe_input(ids, None, None, None, None, None, EXPERTS, WIDTH, HIDDEN),
        [pairs.ids.int()],
        lambda *outputs: assert_close(outputs[4], pairs.pair_rows, 0),
        12 * pairs.rows,
    )


def shuffle(tokens: int) -> Row:
    pairs, x = Pairs(tokens), normal(tokens, HIDDEN)
    return timed(
        lambda x, sources: ops.shuffle_rows(x, sources, (pairs.rows, HIDDEN)),
        [x, pairs.row_tokens],
        lambda out: assert_close(out, x[pairs.row_tokens], 0),
        (1 + TOP_K) * x.nbytes,
    )


def fp4_quant(tokens: int) -> Row:
    x = normal(tokens, HIDDEN)
    return timed(
        ops.scaled_fp4_quant, [x, filled(GLOBAL_SCALE, 1)], functools.partial(check_fp4, x), (2 + 9 / 16) * x.numel()
    )


def fp4_experts_quant(tokens: int) -> Row:
    pairs, x = Pairs(tokens), normal(tokens * TOP_K, HIDDEN)
    return timed(
        lambda *tensors: ops.scaled_fp4_experts_quant(*tensors, TOP_K),
        [x, filled(GLOBAL_SCALE, EXPERTS), pairs.offsets, pairs.scale_offsets],
        lambda codes, scales: check_fp4(x[pairs.own], codes[pairs.own], scales[pairs.own_scales]),
        (2 + 9 / 16) * x.numel(),
    )


def fp4_product(tokens: int) -> Row:
    pairs, (b, b_scales) = Pairs(tokens), fp4_matrices(EXPERTS, 2 * WIDTH, HIDDEN)
    a, a_scales = fp4_matrices(int(pairs.scale_offsets[-1]), HIDDEN)

    def multiply(*tensors: paddle.Tensor) -> paddle.Tensor:
        params = {"expert_offsets": tensors[5], "blockscale_offsets": tensors[6]}
        return ops.cutlass_fp4_group_mm(*tensors[:5], "bfloat16", None, params)

    def check(out: torch.Tensor) -> None:
        rows = fp4_values(a[pairs.own], a_scales[pairs.own_scales])
        assert_close(out[pairs.own], rows @ fp4_values(b[pairs.expert], b_scales[pairs.expert]).T)

    inputs = [a[: pairs.rows], b, a_scales, b_scales, filled(1.0, EXPERTS), pairs.offsets, pairs.scale_offsets]
    num_bytes = (pairs.touched * 2 * WIDTH + pairs.rows) * HIDDEN * 9 / 16 + 4 * pairs.rows * WIDTH
    return timed(multiply, inputs, check, num_bytes, 4 * pairs.rows * WIDTH * HIDDEN)


def mlp(rows: torch.Tensor, gate_up: torch.Tensor, down: torch.Tensor) -> torch.Tensor:
    gate, up = (rows.float() @ gate_up.T).chunk(2, -1)
    return (F.silu(gate) * up) @ down.T


def experts_work(pairs: Pairs, weight_bytes: float, rows_moved: int) -> tuple[float, float]:
    weights = 3 * HIDDEN * WIDTH
    return pairs.touched * weights * weight_bytes + 4 * rows_moved * HIDDEN, 2 * pairs.rows * weights


def fp4_experts(tokens: int) -> Row:
    pairs, x, scale, size = Pairs(tokens), normal(tokens, HIDDEN), 100.0, 1 / 150
    first, second = fp4_matrices(EXPERTS, 2 * WIDTH, HIDDEN), fp4_matrices(EXPERTS, HIDDEN, WIDTH)
    scales, alphas = filled(scale, EXPERTS), filled(size / scale, EXPERTS)

    def check(out: torch.Tensor) -> None:
        terms = [
            weight
            * mlp(x[-1], *(size * fp4_values(codes[expert], blocks[expert]) for codes, blocks in (first, second)))
            for weight, expert in zip(pairs.weights[-1], pairs.ids[-1], strict=True)
        ]
        assert_close(out[-1], torch.stack(terms).sum(0), 0.25)  # Gate, up and down each see 4-bit activations.

    inputs = [x, scales, *first, alphas, scales, *second, alphas, pairs.weights, pairs.ids]
    return timed(ops.cutlass_moe_fp4, inputs, check, *experts_work(pairs, 9 / 16, tokens))


def int8_dispatch(tokens: int) -> Row:
    pairs, x = Pairs(tokens), normal(tokens, HIDDEN)
    return timed(
        lambda x, logits: ops.moe_expert_dispatch(x, logits, None, None, TOP_K),
        [x, pairs.logits],
        lambda rows, *_: assert_close(rows, x[pairs.row_tokens], 0),
        (1 + TOP_K) * x.nbytes,
    )


def int8_ffn(tokens: int) -> Row:
    pairs, x = Pairs(tokens), normal(tokens * TOP_K, HIDDEN)
    codes = [random_bytes(EXPERTS, *shape).view(torch.int8) for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    scales = [normal(*matrices.shape[:2]).abs() / 4000 for matrices in codes]
    matrices = [c[pairs.expert].float() * s[pairs.expert, :, None] for c, s in zip(codes, scales, strict=True)]
    return timed(
        lambda *tensors: ops.moe_expert_ffn(*tensors[:4], None, *tensors[4:], layout="plain"),
        [x, pairs.offsets[1:], *codes, *scales],
        lambda out: assert_close(out[pairs.own], mlp(x[pairs.own], *matrices)),
        *experts_work(pairs, 1, pairs.rows),
    )


def int8_reduce(tokens: int) -> Row:
    pairs, rows = Pairs(tokens), normal(tokens * TOP_K, HIDDEN)
    places = pairs.pair_rows.view(tokens, TOP_K)
    return timed(
        ops.moe_expert_reduce,
        [rows, pairs.weights, places.T, pairs.ids.int()],
        lambda out: assert_close(out, (rows[places] * pairs.weights[..., None]).sum(1)),
        rows.nbytes * (1 + 1 / TOP_K),
    )


def linear(tokens: int) -> Row:
    columns, x = 5 * WIDTH, normal(tokens, HIDDEN)
    codes = (normal(columns, HIDDEN) * 64).to(torch.float8_e4m3fn).view(torch.uint8)
    scales, bias = torch.rand(columns // 128, HIDDEN // 128, device="cuda") / 2000, normal(columns).float()
    state = dict(zip(("weight", "weight_scale_inv", "bias"), map(to_paddle, (codes, scales, bias)), strict=True))
    layers = [FP8Linear(HIDDEN, columns) for _ in range(12 if tokens < 100 else 4)]
    for layer in layers:
        layer.set_state_dict(state)
    expected = moe.round_rows(x[-8:].float()) @ moe.dequantize("fp8", codes, scales).T + bias
    row = measure(
        [functools.partial(layer.__call__, to_paddle(x)) for layer in layers],
        lambda y: assert_close(as_torch(y)[-8:], expected),
    )
    return with_floor(row, codes.nbytes + 2 * tokens * (HIDDEN + columns), 2 * tokens * codes.numel(), moe.H100)


def route(tokens: int) -> Row:
    x, router = normal(tokens, HIDDEN), normal(EXPERTS, HIDDEN) / 50
    weights = router, normal(EXPERTS, 32, HIDDEN), normal(EXPERTS, HIDDEN, 16)
    layer = FusedMoE.from_weights(MoEConfig(HIDDEN, 16, EXPERTS, TOP_K), *map(to_paddle, weights))
    expected = (x.float() @ router.float().T).topk(TOP_K).values.softmax(1)
    return timed(layer.route, [x], lambda _, weights: assert_close(weights, expected, 1e-4), x.nbytes + router.nbytes)


def experts(weight_format: str, weight_bytes: float, limits: roofline.Limits, error: float, tokens: int) -> Row:
    """`error` is what the format loses against the float weights."""
    pairs, x = Pairs(tokens), normal(tokens, HIDDEN)
    matrices = [normal(EXPERTS, *shape) / 50 for shape in ((2 * WIDTH, HIDDEN), (HIDDEN, WIDTH))]
    options: dict[str, Any] = {"weight_format": weight_format}
    if FORMATS[weight_format].calibrated:
        options["activation_scales"] = to_paddle(filled(20 / 2688, 2))
    config, weights = MoEConfig(HIDDEN, WIDTH, EXPERTS, TOP_K), list(map(to_paddle, matrices))
    layers = [FusedMoE.from_weights(config, None, *weights, **options) for _ in range(4)]
    terms = torch.stack([mlp(x[-1], *(each[expert].float() for each in matrices)) for expert in pairs.ids[-1]])
    calls = [functools.partial(layer.experts, *map(to_paddle, (x, pairs.ids, pairs.weights))) for layer in layers]
    row = measure(calls, lambda y: assert_close(as_torch(y)[-1], pairs.weights[-1] @ terms, error))
    return with_floor(row, *experts_work(pairs, weight_bytes, tokens), limits)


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
    width, kv_width = attention.HEADS * attention.HEAD_DIM, attention.KV_HEADS * attention.HEAD_DIM
    scores = sum(count * (old + count / 2) for old, count in zip(cached, new, strict=True))
    return 4 * (sum(new) * width + (sum(cached) + sum(new)) * kv_width), 4 * scores * width


def varlen(op: Callable[..., Any], lengths: Sequence[int]) -> Row:
    q, k, v = (normal(sum(lengths), n, attention.HEAD_DIM) for n in (attention.HEADS, *[attention.KV_HEADS] * 2))
    offsets, longest, last = torch.tensor([0, *lengths]).cumsum(0).int(), max(lengths), slice(-lengths[-1], None)
    return timed(
        lambda *tensors: op(*tensors, tensors[-1], longest, longest, causal=True),
        [q, k, v, offsets],
        lambda out: attention.check_query(out[-1], q[-1], k[last], v[last]),
        *attention_work([0] * len(lengths), lengths),
    )


def unpadded(*arguments: Any, causal: bool) -> paddle.Tensor:
    return ops.flash_attn_unpadded(*arguments, scale=attention.HEAD_DIM**-0.5, causal=causal)[0]


def paged(cached: Sequence[int], new: Sequence[int]) -> Row:
    return with_floor(attention.layer_step(cached, new), *attention_work(cached, new))


def sampler(run: Callable[..., Row], entry_bytes: int, limit: float, batch: int) -> Row:
    return with_floor(run(batch, VOCAB, limit), entry_bytes * batch * VOCAB)


BY_TOKENS: dict[str, Callable[[int], Row]] = {
    "per_token_quant_padding": padded_quant,
    "group_swiglu_with_masked": masked_swiglu,
    "count_tokens_per_expert_func": count_tokens,
    "prepare_moe_input": prepare,
    "shuffle_rows": shuffle,
    "scaled_fp4_quant": fp4_quant,
    "scaled_fp4_experts_quant": fp4_experts_quant,
    "cutlass_fp4_group_mm": fp4_product,
    "cutlass_moe_fp4": fp4_experts,
    "moe_expert_dispatch": int8_dispatch,
    "moe_expert_ffn": int8_ffn,
    "moe_expert_reduce": int8_reduce,
    "FP8Linear": linear,
    "FusedMoE.route": route,
    "FusedMoE.experts/fp8_ue8m0": functools.partial(experts, "fp8_ue8m0", 1, moe.H100, 0.09),
    "FusedMoE.experts/nvfp4_w4a4": functools.partial(experts, "nvfp4_w4a4", 9 / 16, moe.H100_BF16, 0.3),
    "cache_kv_with_rope": rope,
}


def cases() -> Iterator[Case]:
    def case(name: str, function: Callable[..., Row], *args: Any) -> Case:
        return Case(f"untuned-ops/{name}", functools.partial(function, *args))

    for name, function in BY_TOKENS.items():
        for tokens in TOKENS:
            yield case(f"{name}/{tokens}", function, tokens)
    for lengths in ([37, 90, 11], [2900, 170, 1300, 45, 5100]):
        yield case(f"flash_attn_varlen_func/{sum(lengths)}", varlen, ops.flash_attn_varlen_func, lengths)
        yield case(f"flash_attn_unpadded/{sum(lengths)}", varlen, unpadded, lengths)
    yield case("PagedAttention/3", paged, [2700, 5100, 900], [1] * 3)
    yield case("PagedAttention/3000", paged, [1500, 0, *[700] * 40], [1260, 1700, *[1] * 40])
    samplers: list[tuple[str, Callable[..., Row], int, float]] = [
        ("rejection_top_p_sampling", sampling.sample_jointly, 4, 0.9),
        ("sample_from_logits", sampling.sample_logits, 2, 0.9),
        ("top_k_renorm_probs", sampling.renormalize, 8, 20),
        ("min_p_sampling", sampling.filter_min_p, 8, 0.1),
    ]
    for name, *arguments in samplers:
        for batch in (3, 300):
            yield case(f"{name}/{batch}", sampler, *arguments, batch)
