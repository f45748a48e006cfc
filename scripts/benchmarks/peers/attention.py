"""Causal attention whose queries are the last tokens of each sequence.

Each function takes q, k and v as [batch, tokens, heads, dim], and gives its ways to compute the output, by name.
"""

import functools
import importlib
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

Variants = dict[str, Callable[[], torch.Tensor]]
BLOCK_SIZE = 64
# The most parts that a sequence's keys are split into. With 0, the library chooses.
SPLITS = 0, 1, 32


def _split_choices(q: torch.Tensor, k: torch.Tensor) -> tuple[int, ...]:
    """A prefill fills the GPU without splitting."""
    return SPLITS if k.shape[1] > q.shape[1] else (1,)


def fa3(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Variants:
    """The authors' FlashAttention-3. This build of it has no paged cache."""
    importlib.import_module("fa3_fwd._C")

    def attend(splits: int) -> torch.Tensor:
        return torch.ops.fa3_fwd.fwd(q, k, v, is_causal=True, num_splits=splits)[0]

    return {f"num_splits={splits}": functools.partial(attend, splits) for splits in _split_choices(q, k)}


def _paged(rows: torch.Tensor, table: torch.Tensor) -> torch.Tensor:
    blocks = F.pad(rows, (0, 0, 0, 0, 0, -rows.shape[1] % BLOCK_SIZE)).view(-1, BLOCK_SIZE, *rows.shape[2:])
    return blocks[table.flatten().argsort()]


def fa3_paged(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Variants:
    """vLLM's FlashAttention-3, on shuffled blocks like ours. Its plan, which all layers share, is not timed."""
    importlib.import_module("vllm.vllm_flash_attn._vllm_fa3_C")
    interface = importlib.import_module("vllm.vllm_flash_attn.flash_attn_interface")
    (batch, new, heads, dim), (length, kv_heads) = q.shape, k.shape[1:3]
    table = torch.randperm(batch * -(-length // BLOCK_SIZE), dtype=torch.int32, device=q.device).view(batch, -1)
    starts = torch.arange(batch + 1, dtype=torch.int32, device=q.device) * new
    lengths, caches = table.new_full([batch], length), (_paged(k, table), _paged(v, table))

    def planned(splits: int) -> Callable[[], torch.Tensor]:
        options = {"max_seqlen_q": new, "max_seqlen_k": length, "cu_seqlens_q": starts, "num_splits": splits}
        sizes = {"num_heads_q": heads, "num_heads_kv": kv_heads, "headdim": dim, "page_size": BLOCK_SIZE}
        plan = interface.get_scheduler_metadata(batch, cache_seqlens=lengths, causal=True, **sizes, **options)
        options |= {"seqused_k": lengths, "block_table": table, "scheduler_metadata": plan, "fa_version": 3}
        return lambda: interface.flash_attn_varlen_func(q.flatten(0, 1), *caches, causal=True, **options).view_as(q)

    return {f"num_splits={splits}": planned(splits) for splits in _split_choices(q, k)}


def fa2(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Variants:
    """The FlashAttention-2 in PyTorch. Unlike the public call's, this op's causal mask ends at the last key."""
    operands = [each.transpose(1, 2) for each in (q, k, v)]
    attend = torch.ops.aten._scaled_dot_product_flash_attention
    return {"default": lambda: attend(*operands, is_causal=q.shape[1] > 1)[0].transpose(1, 2)}


def cudnn(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> Variants:
    """For one query, or for as many queries as keys."""
    operands = [each.transpose(1, 2) for each in (q, k, v)]

    def attend() -> torch.Tensor:
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
            return F.scaled_dot_product_attention(*operands, is_causal=q.shape[1] > 1, enable_gqa=True).transpose(1, 2)

    return {"default": attend}
