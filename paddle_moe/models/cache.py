"""The KV cache, and how large it can be."""

import os

import paddle

from paddle_moe import extension
from paddle_moe.models.blocks import BLOCK_SIZE

# Of the free memory, what stays free for the allocator's waste and for others.
_SPARE_SHARE = 0.05
# Devices without kernels cannot say what is free, so they go by this share of the host's memory.
_HOST_SHARE = 0.25

Caches = list[tuple[paddle.Tensor, paddle.Tensor]]


def block_bytes(num_layers: int, num_kv_heads: int, head_dim: int) -> int:
    return num_layers * 2 * BLOCK_SIZE * num_kv_heads * head_dim * 2


def allocate(num_layers: int, num_blocks: int, num_kv_heads: int, head_dim: int) -> Caches:
    """Each layer's keys and values. Attention never reads a row that it has not written."""
    shape = [num_blocks, BLOCK_SIZE, num_kv_heads, head_dim]
    return [(paddle.empty(shape, "bfloat16"), paddle.empty(shape, "bfloat16")) for _ in range(num_layers)]


def release_unused_memory(anchor: paddle.Tensor) -> None:
    """Give CUDA what Paddle's allocator has kept."""
    if extension.capability(anchor):
        paddle.device.synchronize()
        paddle.device.empty_cache()


def available_bytes(anchor: paddle.Tensor, held: int, working: int) -> int:
    """The most that a cache can take beside `anchor`, if it replaces `held` bytes and steps need `working`."""
    if not extension.capability(anchor):
        return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * _HOST_SHARE)
    release_unused_memory(anchor)
    return max(int((extension.kernels().free_memory(anchor) + held) * (1 - _SPARE_SHARE)) - working, 0)
