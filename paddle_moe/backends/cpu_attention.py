"""`PagedAttention` on the CPU's kernel. Both functions take the arguments of the reference's `paged_attention`."""

from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import extension
from paddle_moe.backends import cpu
from paddle_moe.reference.attention import check_writable


def serves(qkv: Tensor, k_cache: Tensor, *others: Any) -> bool:
    """It takes the usual case: an eager call in bf16 on heads of up to 128, with one float32 table and no sinks."""
    if not isinstance(qkv, Tensor) or extension.capability(qkv) or not qkv.place.is_cpu_place():
        return False
    if others[9] is not None or k_cache.shape[-1] > 128:
        return False
    is_one_table = (angles := others[4]) is None or (angles.ndim == 5 and angles.dtype == paddle.float32)
    is_bf16 = qkv.dtype == k_cache.dtype == paddle.bfloat16
    return is_bf16 and is_one_table and 0 not in (*qkv.shape, *k_cache.shape) and cpu.is_built()


def paged_attention(qkv: Tensor, k_cache: Tensor, v_cache: Tensor, block_table: Tensor, *others: Any) -> Tensor:
    _, _, angles, *tensors = others[:7]
    heads, kv_heads, head_dim, rotary_dim, neox, heads_first, norm_eps, max_queries, scale, window_left = others[8:-2]
    check_writable(k_cache)
    check_writable(v_cache)
    given = [None if tensor is None else tensor.contiguous() for tensor in (qkv, block_table, angles, *tensors)]
    rows, table, rotary, offsets, cached, *norm_weights = map(cpu.address, given)
    row_axis, head_axis = (2, 1) if heads_first else (1, 2)
    caches = [(each.data_ptr(), *(each.strides[at] for at in (0, row_axis, head_axis))) for each in (k_cache, v_cache)]
    num_positions, rotary_width = (0, 0) if angles is None else angles.shape[2::2]
    out = cpu.empty([len(qkv), heads * head_dim], qkv.dtype)
    cpu.kernels().attention(
        (rows, len(qkv), heads, kv_heads, head_dim),
        (*caches, len(k_cache), k_cache.shape[row_axis]),
        (table, offsets, cached, *block_table.shape, max_queries),
        (rotary, num_positions, rotary_width, rotary_dim, neox),
        (*norm_weights, norm_eps),
        *(scale, window_left + 1, out.data_ptr(), cpu.threads(), cpu.MOST_LANES),
    )
    return out
