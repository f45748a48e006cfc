import numpy as np
import paddle
import pytest

from paddle_moe import LatentAttention
from tests.equipment import attention_oracle as oracle
from tests.equipment.attention_oracle import BACKENDS, Pages, array, normal, offsets, rounded, tensor

BF16, FP16 = "bfloat16", "float16"


class Engine:
    """Feeds fixed prompts to a layer, and checks them against attention on keys and values that NumPy has expanded."""

    def __init__(self, layer, lengths, device, dtype=BF16):
        rng = np.random.default_rng(0)
        self.layer, self.device, self.dtype, self.pages = layer, device, dtype, Pages(rng, lengths, 32)
        self.q = [normal(rng, (count, layer.num_heads, 192), dtype) for count in lengths]
        self.kv = [normal(rng, (count, 1, 576), dtype) for count in lengths]
        self.weight = rounded(rng.standard_normal((layer.num_heads * 256, 512)) / 512**0.5, dtype)
        self.norm, self.angles = rng.uniform(0.5, 1.5, 512).astype(np.float32), oracle.rotary_table(max(lengths), 64)
        self.cache = tensor(self.pages.cache([x[:0] for x in self.kv]), dtype, device)
        self.done, self.outputs = np.zeros(len(lengths), int), [[] for _ in lengths]

    def step(self, counts, padding=0, **keywords):
        def packed(prompts):
            rows = [x[done : done + count] for x, done, count in zip(prompts, self.done, counts, strict=True)]
            rows = np.concatenate([*rows, np.full((padding, *rows[0].shape[1:]), np.nan)])
            return tensor(rows.reshape(len(rows), -1), self.dtype, self.device)

        out = self.layer(
            *(packed(self.q), packed(self.kv), self.cache),
            *(tensor(x, "int32", self.device) for x in (self.pages.table, offsets(counts), self.done)),
            self.layer.rope_style and tensor(self.angles[:, None, :, None], "float32", self.device),
            tensor(self.weight, self.dtype, self.device),
            self.layer.kv_norm_eps and tensor(self.norm, "float32", self.device),
            **keywords,
        )
        *parts, rest = np.split(array(out), np.cumsum(counts))
        assert not rest.any()
        for outputs, part in zip(self.outputs, parts, strict=True):
            outputs.append(part)
        self.done += counts

    def rotated(self, x):
        style, x = self.layer.rope_style, x.copy()
        if style:
            x[..., -64:] = oracle.rotate(x[..., -64:], self.angles, np.arange(len(x)), style == "neox", self.dtype)
        return x

    def check(self):
        cache, heads = array(self.cache), self.layer.num_heads
        for q, kv, blocks, outputs in zip(self.q, self.kv, self.pages.table, self.outputs, strict=True):
            q, rows, stored = self.rotated(q), self.rotated(kv), cache[blocks].reshape(-1, 1, 576)[: len(q)]
            if eps := self.layer.kv_norm_eps:
                rows[..., :512] *= self.norm / np.sqrt((rows[..., :512] ** 2).mean(-1, keepdims=True) + eps)
            np.testing.assert_allclose(stored, rows, rtol=2**-8 if eps else 0, atol=1e-7)
            expanded = (stored[:, 0, :512].astype(np.float64) @ self.weight.T).reshape(len(q), heads, 256)
            k, v = np.concatenate([expanded[..., :128], stored[..., 512:].repeat(heads, 1)], 2), expanded[..., 128:]
            out = np.concatenate(outputs).reshape(v.shape)
            oracle.assert_attention(out, q, k, v, self.dtype, (-1, 0), self.layer.softmax_scale)
        assert (~np.isnan(cache)).sum() == self.done.sum() * 576


@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "heads", "options"),
    [
        (BF16, 16, {"rope_style": "interleaved", "kv_norm_eps": 1e-6}),
        (FP16, 5, {"rope_style": "neox", "softmax_scale": 0.1}),
        (BF16, 20, {"rope_style": None}),
    ],
)
def test_new_prompts_later_chunks_decoding_and_idle_slots(device, backend, dtype, heads, options):
    engine = Engine(LatentAttention(heads, **options, backend=backend), [302, 141, 66, 9], device, dtype)
    for counts in [230, 0, 63, 0], [70, 139, 1, 3], [1, 1, 1, 1], [1, 1, 1, 5]:
        engine.step(counts, padding=3, max_seqlen_q=max(counts))
    engine.check()


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_batch_invariant_bits_do_not_follow_the_steps(gpu, backend):
    layer = LatentAttention(8, rope_style="interleaved", kv_norm_eps=1e-6, batch_invariant=True, backend=backend)
    whole, cut = (Engine(layer, [600, 40], gpu) for _ in range(2))
    whole.step([600, 40])
    whole.check()
    for counts in [510, 0], [1, 1], [1, 0], [1, 30], [87, 9]:
        cut.step(counts, max_seqlen_q=max(counts))
    for outputs in zip(whole.outputs, cut.outputs, strict=True):
        np.testing.assert_array_equal(*map(np.concatenate, outputs))


def test_the_reference_s_invariant_bits_do_not_follow_the_steps():
    layer = LatentAttention(2, rope_style="interleaved", kv_norm_eps=1e-6, batch_invariant=True)
    whole, cut = (Engine(layer, [20, 9], "cpu", FP16) for _ in range(2))
    whole.step([20, 9])
    whole.check()
    for counts in [1, 0], [18, 2], [1, 7]:
        cut.step(counts)
    for outputs in zip(whole.outputs, cut.outputs, strict=True):
        np.testing.assert_array_equal(*map(np.concatenate, outputs))


def test_the_reference_runs_under_to_static():
    engine = Engine(LatentAttention(2, rope_style="interleaved", kv_norm_eps=1e-6), [20, 9], "cpu")
    paddle.jit.to_static(engine.layer, full_graph=True)
    engine.step([18, 2])
    engine.step([2, 7])
    engine.check()


def test_refusals():
    for options, message in [({"rope_style": "gptj"}, "rope_style must be"), ({"kv_norm_eps": 0}, "kv_norm_eps must")]:
        with pytest.raises(ValueError, match=message):
            LatentAttention(2, **{"rope_style": None} | options)
    engine = Engine(LatentAttention(2, rope_style=None), [5], "cpu")
    engine.layer = LatentAttention(3, rope_style=None)
    with pytest.raises(ValueError, match="q must have shape"):
        engine.step([5])
