import numpy as np
import paddle
import pytest

from paddle_moe import ops
from tests.equipment.attention_oracle import BACKENDS, Pages, array, assert_attention, normal, tensor

BF16, FP16 = "bfloat16", "float16"


class Batch:
    def __init__(self, lengths, queries, heads, dtype, device, block_size=64):
        rng = np.random.default_rng(0)
        self.q = normal(rng, (len(lengths), queries, heads[0], 576), dtype)
        self.rows = [normal(rng, (length, heads[1], 576), dtype) for length in lengths]
        self.pages, self.dtype, self.device = Pages(rng, lengths, block_size), dtype, device
        self.cache, self.lengths = tensor(self.pages.cache(self.rows), dtype, device), np.array(lengths)

    def attend(self, chosen=slice(None), **options):
        places = (tensor(x[chosen], "int32", self.device) for x in (self.pages.table, self.lengths))
        metadata = ops.get_mla_metadata(self.lengths, self.q.shape[2], 1)
        q = tensor(self.q[chosen], self.dtype, self.device)
        return [array(x) for x in ops.flash_mla_with_kvcache(q, self.cache, *places, 512, *metadata, **options)]

    def check(self, out, lse, causal, sinks=None):
        for i, rows in enumerate(self.rows):
            window = (-1, 0 if causal else -1)
            assert_attention(out[i], self.q[i], rows, rows[..., :512], self.dtype, window, lse=lse[i], sinks=sinks)


@BACKENDS
@pytest.mark.parametrize(
    ("dtype", "heads", "queries", "lengths", "block_size", "causal"),
    [
        (BF16, (16, 1), 1, [3000], 64, False),
        (FP16, (128, 1), 1, [2200, 0, 1, 33], 64, False),
        (BF16, (128, 1), 2, [300, 64, 65, 1], 16, True),
        (FP16, (10, 2), 15, [200, 97], 48, True),
        (BF16, (16, 1), 1, [1500, 0, 70, 600, 1, 900, 200] * 3, 64, False),
        (BF16, (16, 1), 2, [130, 400] * 3, 256, True),
    ],
)
@pytest.mark.parametrize("spare_columns", [0, 3000])
def test_decode(device, backend, dtype, heads, queries, lengths, block_size, causal, spare_columns):
    """On Hopper a narrow table lets a cluster take each tile, and a wide one needs a plan."""
    batch = Batch(lengths, queries, heads, dtype, device, block_size)
    batch.pages.table = np.pad(batch.pages.table, ((0, 0), (0, spare_columns)))
    batch.check(*batch.attend(causal=causal, backend=backend), causal)


@BACKENDS
def test_sinks_and_scores_that_keep_rising(device, backend):
    batch, sinks = Batch([900], 1, (16, 1), BF16, device), np.linspace(10, 40, 16, dtype=np.float32)
    batch.rows = [batch.rows[0] * 2.0 ** (np.arange(900) // 200)[:, None, None]]
    batch.cache = tensor(batch.pages.cache(batch.rows), BF16, device)
    out, lse = batch.attend(attn_sink=tensor(sinks, "float32", device), batch_invariant=True, backend=backend)
    batch.check(out, lse, False, sinks)


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["auto", "portable"])
def test_batch_invariant_bits_are_the_same_alone_and_in_a_large_batch(gpu, backend):
    batch = Batch([1700, 40, 513], 1, (16, 1), BF16, gpu)
    alone = [batch.attend([i], batch_invariant=True, backend=backend) for i in range(3)]
    out, lse = map(np.concatenate, zip(*alone, strict=True))
    batch.check(out, lse, False)
    chosen = np.arange(900) % 3
    for together, expected in zip(batch.attend(chosen, batch_invariant=True, backend=backend), (out, lse), strict=True):
        np.testing.assert_array_equal(together, expected[chosen])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"head_dim_v": 576}, "head_dim_v must be 512"),
        ({"is_fp8_kvcache": True}, "is_fp8_kvcache is not supported"),
        ({"indices": [0]}, "indices is not supported"),
        ({"num_splits": [0, 1]}, "num_splits is not supported"),
        ({"q": paddle.zeros([1, 1, 4, 512], BF16)}, "q must have shape"),
        ({"k_cache": paddle.zeros([1, 24, 1, 576], BF16)}, "block size must be a multiple of 16"),
    ],
)
def test_refusals(change, message):
    arguments = {"q": paddle.zeros([1, 1, 4, 576], BF16), "k_cache": paddle.zeros([1, 16, 1, 576], BF16)}
    arguments |= {"block_table": paddle.zeros([1, 1], "int32"), "cache_seqlens": paddle.ones([1], "int32")}
    arguments = {name: x.cpu() if isinstance(x, paddle.Tensor) else x for name, x in (arguments | change).items()}
    with pytest.raises(ValueError, match=message):
        ops.flash_mla_with_kvcache(**{"head_dim_v": 512} | arguments)
