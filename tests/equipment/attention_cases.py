"""Batches of random sequences for the attention operators."""

import numpy as np

from paddle_moe import ops
from tests.equipment.attention_oracle import CacheFormat, Pages, array, assert_attention, normal, offsets, tensor

BF16, FP16 = "bfloat16", "float16"
CAUSAL = (-1, 0)
MIXED_LENGTHS = [(1, 1), (150, 150), (0, 40), (1, 517), (5, 2), (3, 0), (40, 385), (2, 64), (70, 0), (128, 128)]


def sequences(rng, lengths, heads, head_dim, dtype):
    """Lists of q, k and v for (queries, keys) `lengths` and (query, KV) `heads`."""
    dims = head_dim, head_dim, 128 if head_dim == 192 else head_dim
    return [[normal(rng, (pair[i > 0], heads[i > 0], dims[i]), dtype) for pair in lengths] for i in range(3)]


def packed_arguments(q, k, v, dtype, device):
    starts = [tensor(offsets(map(len, part)), "int32", device) for part in (q, k)]
    return [*(tensor(np.concatenate(part), dtype, device) for part in (q, k, v)), *starts, max(map(len, q)), 0]


def assert_packed(out, q, k, v, dtype, window, scale=None, lse=None, sinks=None):
    out, starts = array(out), offsets(map(len, q))
    for i, rows in enumerate(map(slice, starts, starts[1:])):
        own_lse = None if lse is None else array(lse)[:, rows]
        assert_attention(out[rows], q[i], k[i], v[i], dtype, window, scale, own_lse, sinks)


class PagedBatch:
    """Random sequences of the given (queries, keys), of which a call may attend any queries of any."""

    def __init__(self, rng, lengths, heads, head_dim, dtype, is_fp8, device):
        self.q, *kv = sequences(rng, lengths, heads, head_dim, dtype)
        self.pages, form = Pages(rng, [keys for _, keys in lengths], 48), CacheFormat(dtype, is_fp8, heads[1])
        self.caches = [tensor(self.pages.cache([form.encode(i, x) for x in kv[i]]), form.dtype, device) for i in (0, 1)]
        self.k, self.v = ([form.stored(i, x) for x in kv[i]] for i in (0, 1))
        self.scales, self.dtype, self.device = form.keywords(device), dtype, device

    def attend(self, chosen=None, spare_columns=0, **options):
        """`chosen` lists (sequence, first query, end of the queries)."""
        chosen = chosen or [(i, 0, len(q)) for i, q in enumerate(self.q)]
        q = [self.q[i][first:end] for i, first, end in chosen]
        key_counts = [len(self.k[i]) - len(self.q[i]) + end for i, _, end in chosen]
        table = np.pad(self.pages.table[[i for i, *_ in chosen]], ((0, 0), (0, spare_columns)))
        starts = [tensor(offsets(counts), "int32", self.device) for counts in (map(len, q), key_counts)]
        return ops.flash_attn_varlen_func(
            *(tensor(np.concatenate(q), self.dtype, self.device), *self.caches, *starts, max(map(len, q)), 0),
            block_table=tensor(table, "int32", self.device),
            return_attn_probs=True,
            **self.scales | options,
        )[:2]
