"""The KV cache, and how large it can be."""

import contextlib
import math
import os

import paddle

from paddle_moe import extension, places
from paddle_moe.models.blocks import BLOCK_SIZE
from paddle_moe.models.config import DecoderConfig
from paddle_moe.reference.latent import ROW_DIM

# The share of the free memory that is left for the allocator's fragmentation and for other programs.
_SPARE_SHARE = 0.05
# Devices without kernels cannot say what is free, so they go by this share of the host's memory.
_HOST_SHARE = 0.25

Caches = list[list[paddle.Tensor]]


def _block_shapes(config: DecoderConfig, num_kv_heads: int) -> list[list[int]]:
    """Of a layer's keys and values, or of its latent rows."""
    return [[BLOCK_SIZE, 1, ROW_DIM]] if config.is_latent else [[BLOCK_SIZE, num_kv_heads, config.head_dim]] * 2


def block_bytes(config: DecoderConfig, num_kv_heads: int) -> int:
    return len(config.has_experts) * 2 * sum(map(math.prod, _block_shapes(config, num_kv_heads)))


def allocate(config: DecoderConfig, num_blocks: int, num_kv_heads: int) -> Caches:
    """For each layer. Attention never reads a row that it has not written."""
    shapes = _block_shapes(config, num_kv_heads)
    return [[paddle.empty([num_blocks, *shape], "bfloat16") for shape in shapes] for _ in config.has_experts]


def release_unused_memory(anchor: paddle.Tensor) -> None:
    """Return to CUDA the unused memory that Paddle's allocator has cached."""
    if not extension.capability(anchor):
        return
    places.synchronize(place := anchor.place)
    with contextlib.ExitStack() as flags:
        if place.is_gpu_place():  # Paddle would start CUDA on every GPU that it sees, and fail if one of them is full.
            flags.enter_context(paddle.base.framework.flag_guard("FLAGS_selected_gpus", str(place.gpu_device_id())))
        paddle.device.empty_cache()


def available_bytes(anchor: paddle.Tensor, held: int, working: int) -> int:
    """The most that a cache can take beside `anchor`, if it replaces `held` bytes and steps need `working`."""
    if not extension.capability(anchor):
        return int(os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") * _HOST_SHARE)
    release_unused_memory(anchor)
    return max(int((extension.kernels().free_memory(anchor) + held) * (1 - _SPARE_SHARE)) - working, 0)
