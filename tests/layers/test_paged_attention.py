import copy

import numpy as np
import paddle
import pytest

from paddle_moe import Linear, PagedAttention, RMSNorm, extension, ops, timing
from tests.equipment import ROOT
from tests.equipment import attention_oracle as oracle
from tests.equipment.attention_oracle import (
    BACKENDS,
    CacheFormat,
    Pages,
    array,
    assert_attention,
    normal,
    offsets,
    tensor,
)

BF16, FP16 = "bfloat16", "float16"


class Engine:
    """Feeds fixed prompts to a layer, any number of tokens at a time, and checks them against the oracle."""

    def __init__(self, layer, lengths, device, dtype=BF16, is_fp8=False, block_size=16):
        rng = np.random.default_rng(0)
        self.layer, self.device, self.dtype = layer, device, dtype
        heads, kv_heads = layer.num_heads, layer.num_kv_heads
        self.prompts = [normal(rng, (count, heads + 2 * kv_heads, layer.head_dim), dtype) for count in lengths]
        self.q, self.k, self.v = zip(*(np.split(x, [heads, heads + kv_heads], 1) for x in self.prompts), strict=True)
        self.rotary_embs = None
        if layer.rope_style:
            table, neox = oracle.rotary_table(max(lengths), layer.rotary_dim), layer.rope_style == "neox"
            self.q, self.k = (
                [oracle.rotate(x, table, np.arange(len(x)), neox, dtype) for x in part] for part in (self.q, self.k)
            )
            self.rotary_embs = tensor(table[:, None, :, None], "float32", device)
        self.pages, self.form = Pages(rng, lengths, block_size, layer.layout), CacheFormat(dtype, is_fp8, kv_heads)
        self.caches = [tensor(self.pages.cache([x[:0] for x in self.k]), self.form.dtype, device) for _ in "kv"]
        self.table, self.scales = tensor(self.pages.table, "int32", device), self.form.keywords(device)
        self.done, self.outputs = np.zeros(len(lengths), int), [[] for _ in lengths]

    def inputs(self, counts, padding=0):
        rows = [x[done : done + count] for x, done, count in zip(self.prompts, self.done, counts, strict=True)]
        qkv = np.concatenate([*rows, np.full((padding, *rows[0].shape[1:]), np.nan)])
        lengths = (tensor(x, "int32", self.device) for x in (offsets(counts), self.done[:, None]))
        return tensor(qkv.reshape(len(qkv), qkv.shape[1] * qkv.shape[2]), self.dtype, self.device), *lengths

    def call(self, qkv, cu_seqlens_q, seq_lens_decoder, **keywords):
        arguments = (qkv, *self.caches, self.table, cu_seqlens_q, seq_lens_decoder, self.rotary_embs)
        return self.layer(*arguments, **self.scales, **keywords)

    def record(self, counts, out):
        *parts, padding = np.split(array(out), np.cumsum(counts))
        assert not padding.any()
        for outputs, part in zip(self.outputs, parts, strict=True):
            outputs.append(part)
        self.done += counts

    def step(self, counts, padding=0, **keywords):
        self.record(counts, self.call(*self.inputs(counts, padding), **keywords))

    def check(self, unused=np.nan):
        """The cache is the oracle's bit for bit, NaN in unused rows included; the outputs are within the tolerance."""
        for which, part in enumerate((self.k, self.v)):
            rows = [self.form.encode(which, x[:done]) for x, done in zip(part, self.done, strict=True)]
            np.testing.assert_array_equal(array(self.caches[which]), np.nan_to_num(self.pages.cache(rows), nan=unused))
        window = ((self.layer.sliding_window or 0) - 1, 0)
        for q, k, v, done, outputs in zip(self.q, self.k, self.v, self.done, self.outputs, strict=True):
            k, v = self.form.stored(0, k[:done]), self.form.stored(1, v[:done])
            assert_attention(np.concatenate(outputs).reshape(q[:done].shape), q[:done], k, v, self.dtype, window)


@BACKENDS
@pytest.mark.parametrize("chunk", [100, 13, 1])
@pytest.mark.parametrize(
    ("dtype", "is_fp8", "heads", "options"),
    [
        (BF16, False, (10, 2, 128), {"rope_style": "interleaved"}),
        (FP16, False, (8, 1, 64), {"rope_style": "neox", "layout": "HND", "sliding_window": 20}),
        (BF16, True, (4, 2, 128), {"rope_style": "neox", "rotary_dim": 64, "layout": "HND"}),
        (BF16, False, (4, 1, 256), {"rope_style": "neox"}),
    ],
)
def test_a_prompt_fed_whole_in_chunks_or_token_by_token(device, backend, chunk, dtype, is_fp8, heads, options):
    lengths = np.array([1, 15, 0, 16, 17, 35])
    engine = Engine(PagedAttention(*heads, **options, backend=backend), lengths, device, dtype, is_fp8)
    while (engine.done < lengths).any():
        engine.step(np.minimum(lengths - engine.done, chunk), max_seqlen_q=chunk)
    engine.check()


@BACKENDS
@pytest.mark.parametrize(("rope_style", "is_fp8"), [("interleaved", True), (None, False)])
def test_new_prompts_later_chunks_decoding_and_idle_slots_in_one_step(device, backend, rope_style, is_fp8):
    layer = PagedAttention(8, 2, 64, rope_style=rope_style, rotary_dim=rope_style and 48, backend=backend)
    engine = Engine(layer, [300, 140, 200, 70, 5], device, FP16, is_fp8, block_size=48)
    for counts in ([150, 0, 197, 0, 0], [0] * 5, [149, 139, 1, 0, 3], [1, 1, 2, 70, 0]):
        engine.step(counts, padding=3 * any(counts))
    engine.check()


@pytest.mark.cpu_kernels
@BACKENDS
def test_batch_invariant_bits_do_not_follow_the_steps(device, backend):
    layer = PagedAttention(4, 2, 64, rope_style="neox", batch_invariant=True, backend=backend)
    whole, cut = (Engine(layer, [700, 40], device) for _ in range(2))
    whole.step([700, 40])
    whole.check()
    for counts in [510, 0], [1, 1], [1, 0], [1, 30], [187, 9]:
        cut.step(counts, max_seqlen_q=max(counts))
    for outputs in zip(whole.outputs, cut.outputs, strict=True):
        np.testing.assert_array_equal(*map(np.concatenate, outputs))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_one_graph_serves_changing_lengths(gpu, backend):
    engine = Engine(PagedAttention(8, 2, 128, rope_style="neox", backend=backend), [400, 200, 30], gpu, block_size=64)
    inputs = engine.inputs([0, 0, 0], padding=200)
    paddle.set_device(gpu)
    with timing.captured([lambda: engine.call(*inputs)]) as (graph, (out,)):
        for counts in ([200, 0, 0], [1, 170, 29], [1, 1, 1], [0, 0, 0], [198, 2, 0]):
            for target, source in zip(inputs, engine.inputs(counts, 200 - sum(counts)), strict=True):
                target.copy_(source, True)
            graph.replay()
            paddle.device.synchronize(gpu)
            engine.record(counts, out)
    engine.check()


def _decode_in_a_row(device, lengths, is_fp8, steps, takes_projection):
    """The results and the caches of steps that each feed the next, with nothing else on the device between them."""
    layer = PagedAttention(8, 2, 64, rope_style="neox", qk_norm_eps=1e-6)
    engine, rng = Engine(layer, np.add(lengths, steps), device, BF16, is_fp8, 64), np.random.default_rng(1)
    norms = {f"{part}_norm_weight": tensor(rng.uniform(0.5, 2, 64), "float32", device) for part in "qk"}
    engine.step(lengths, **norms)
    paddle.set_device(device)
    projection, norm = Linear.from_weights(tensor(rng.normal(size=(768, 512)) / 23, BF16, device)), RMSNorm(512)
    x, starts = tensor(rng.normal(size=(len(lengths), 512)), BF16, device), offsets([1] * len(lengths))
    places = [[tensor(t, "int32", device) for t in (starts, np.add(lengths, step))] for step in range(steps)]

    def decode(x=x):
        for place in places:
            if takes_projection:
                x = engine.call(x, *place, projection=projection, norm=norm, max_seqlen_q=1, **norms)
            else:
                x = engine.call(projection(x, norm=norm), *place, max_seqlen_q=1, **norms)
        return x

    if device == "cpu":
        return [array(x) for x in (decode(), *engine.caches)]
    with timing.captured([decode]) as (graph, (out,)):
        graph.replay()
        return [array(x) for x in (out, *engine.caches)]


@pytest.mark.parametrize("is_fp8", [False, True])
@pytest.mark.parametrize("lengths", [[0], [62], [700], [5, 127, 300], [70] * 20])
def test_the_projection_inside_is_the_projection_before(device, lengths, is_fp8):
    inside, before = (_decode_in_a_row(device, lengths, is_fp8, 4, takes) for takes in (True, False))
    assert np.isfinite(inside[0]).all()
    for found, expected in zip(inside, before, strict=True):
        np.testing.assert_array_equal(found, expected)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_blocks_past_four_gigabytes(gpu, backend):
    engine = Engine(PagedAttention(4, 2, 128, rope_style="neox", backend=backend), [60], gpu, block_size=64)
    small, block = engine.caches, engine.pages.table[0, 0]
    pool = paddle.empty([70_000, 2, 64, 2, 128], BF16, device=gpu)
    engine.caches, engine.table = [pool[:, 0], pool[:, 1]], tensor([[69_999, -1]], "int32", gpu)
    engine.step([59])
    engine.step([1])
    for target, source in zip(small, engine.caches, strict=True):
        target[block, :60] = source[69_999, :60]
    engine.caches = small
    engine.check()


@pytest.mark.gpu
def test_the_reference_runs_on_the_gpu(gpu):
    engine = Engine(PagedAttention(4, 2, 64, rope_style="neox", backend="reference"), [20, 9], gpu)
    engine.step([18, 2])
    engine.step([1, 7])
    engine.check()


def test_a_cache_that_cannot_be_written_in_place_is_refused(device):
    engine = Engine(PagedAttention(4, 2, 64, rope_style=None), [5], device)
    engine.caches[1] = paddle.empty([2, 16, 2, 68], BF16, device=device)[..., 4:]
    with pytest.raises(ValueError, match="must have contiguous heads"):
        engine.step([5])


def test_tokens_without_a_block_are_not_written_and_past_the_rotary_table_give_nan(device):
    engine = Engine(PagedAttention(2, 1, 64, rope_style="neox"), [20, 20], device)
    engine.table = tensor([[-1], [2**30]], "int32", device)
    engine.rotary_embs = engine.rotary_embs[:, :, :19]
    out = array(engine.call(*engine.inputs([20, 3])))
    assert all(np.isnan(array(cache)).all() for cache in engine.caches)
    assert np.isnan(out[19]).all() and not out[20:].any()


@pytest.mark.parametrize(("neox", "out_dims", "has_cache"), [(False, 3, True), (True, 4, True), (True, 3, False)])
def test_cache_kv_with_rope(device, neox, out_dims, has_cache):
    rng = np.random.default_rng(0)
    slots, starts, counts = [2, 0], [14, 0], [5, 3]
    qkv, pages = normal(rng, (9, 8, 64), BF16), Pages(rng, [3, 0, 19], 16)
    tables = np.stack([oracle.rotary_table(19, 64, theta) for theta in (1e2, 1e3, 1e4)])
    expected = np.zeros_like(qkv)
    cache = np.zeros((2, pages.num_blocks, 16, 2, 64), np.float32)
    caches = [tensor(x, BF16, device) if has_cache else None for x in cache]
    for slot, start, rows in zip(slots, starts, np.split(np.arange(8), [5]), strict=True):
        positions = start + np.arange(len(rows))
        expected[rows] = qkv[rows]
        expected[rows, :6] = oracle.rotate(qkv[rows, :6], tables[slot], positions, neox, BF16)
        cache[:, pages.table[slot, positions // 16], positions % 16] = expected[rows, 4:6], expected[rows, 6:]
    outputs = ops.cache_kv_with_rope(
        tensor(qkv.reshape(9, -1), BF16, device),
        tensor(np.tile(tables, 2 if neox else 1)[:, :, None, :, None], "float32", device),
        *(tensor(x, "int32", device) for x in ([0] * 5 + [1] * 3 + [-1], slots, offsets(counts), starts)),
        *caches,
        tensor(pages.table, "int32", device) if has_cache else None,
        *(4, 2, 64, 16, out_dims, neox),
    )
    for out, part in zip(outputs, np.split(expected, [4, 6], 1), strict=True):
        np.testing.assert_array_equal(array(out), part if out_dims == 3 else part[:, None], strict=True)
    if has_cache:
        np.testing.assert_array_equal([array(x) for x in caches], cache)


def test_refusals():
    for options, message in [
        ({"rope_style": "gptj"}, "rope_style must be"),
        ({"rope_style": "neox", "rotary_dim": 24}, "rotary_dim must be a multiple of 16"),
        ({"rope_style": None, "rotary_dim": 32}, "rotary_dim must be None"),
        ({"rope_style": None, "sliding_window": 0}, "sliding_window must be from 1"),
    ]:
        with pytest.raises(ValueError, match=message):
            PagedAttention(4, 2, 64, **options)
    engine = Engine(PagedAttention(4, 2, 64, rope_style="interleaved"), [5], "cpu")
    for options, message in [
        ({"rope_style": None}, "rotary_embs was given"),
        ({"rope_style": "interleaved", "rotary_dim": 32}, "rotary_embs must have shape"),
        ({"rope_style": "neox", "layout": "HND"}, "k_cache must have shape"),
    ]:
        engine.layer = PagedAttention(4, 2, 64, **options)
        with pytest.raises(ValueError, match=message):
            engine.step([5])


def test_backward_raises():
    engine = Engine(PagedAttention(4, 2, 64, rope_style="neox"), [5], "cpu")
    qkv, *lengths = engine.inputs([5])
    qkv.stop_gradient = False
    with pytest.raises(Exception, match="no gradients"):
        engine.call(qkv, *lengths).astype("float32").sum().backward()


@pytest.mark.parametrize(("is_fp8", "full_graph"), [(False, True), (True, True), (False, False)])
def test_the_reference_runs_under_to_static(is_fp8, full_graph):
    engine = Engine(PagedAttention(4, 2, 64, rope_style="neox"), [20, 9], "cpu", is_fp8=is_fp8)
    paddle.jit.to_static(engine.layer, full_graph=full_graph)
    engine.step([18, 2])
    engine.step([2, 7])
    engine.check(unused=448 if is_fp8 else np.nan)


def test_the_kernels_trace_into_a_static_graph(kernels, monkeypatch):
    monkeypatch.setattr(extension, "capability", lambda _: 90)
    engine = Engine(PagedAttention(4, 2, 64, rope_style="neox"), [5], "cpu")
    qkv, *lengths = engine.inputs([5])
    arguments = (qkv, *engine.caches, engine.table, *lengths, engine.rotary_embs)
    specs = [paddle.static.InputSpec([None, *x.shape[1:]] if x is qkv else x.shape, x.dtype) for x in arguments]
    program = paddle.jit.to_static(engine.layer, specs, full_graph=True).forward.concrete_program
    assert "paddle_moe_paged_attention" in str(program.main_program)
    assert (program.outputs[0].shape, program.outputs[0].dtype) == ([-1, 256], paddle.base.core.DataType.BFLOAT16)


def test_the_example_in_the_docs_runs():
    page = ROOT / "docs" / "attention.md"
    names = {}
    exec(page.read_text().split("```python")[1].split("```")[0], names)
    assert names["out"].shape == [71, 2560] and np.isfinite(array(names["out"])).all()


@pytest.mark.cpu_kernels
@pytest.mark.parametrize("full_graph", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 2])  # The second makes Paddle leave the widths open.
def test_the_cpu_kernel_gives_way_under_to_static(full_graph, kv_heads):
    layer = PagedAttention(2, kv_heads, 64, rope_style=None)
    qkv = paddle.randn([5, 128 + 128 * kv_heads]).astype("bfloat16")
    places = [paddle.to_tensor(values, "int32") for values in ([[0]], [0, 5], [0])]
    traced = paddle.jit.to_static(copy.deepcopy(layer), full_graph=full_graph, backend=None)
    outputs = [
        call(qkv, *(paddle.zeros([1, 16, kv_heads, 64], "bfloat16") for _ in "kv"), *places) for call in (layer, traced)
    ]
    np.testing.assert_allclose(*(output.astype("float32").numpy() for output in outputs), rtol=2**-7, atol=1e-6)
