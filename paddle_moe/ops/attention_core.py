"""What the attention functions and layers share: their checks and the calls of the kernels."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe import dispatch
from paddle_moe.backends import backend_for
from paddle_moe.checks import FP8, check_choice, check_int, check_tensor
from paddle_moe.reference import attention as reference
from paddle_moe.reference import latent

BACKENDS = ("auto", "sm90", "portable", "reference")
LAYOUTS = ("NHD", "HND")  # the axes within a block: N tokens, H heads, D values
ROPE_STYLES = ("interleaved", "neox", None)
HEAD_DIMS = (64, 128, 256)
# Calls that write no cache also take latent attention's expanded heads, whose values are narrower than their keys.
VALUE_DIMS = {64: 64, 128: 128, latent.HEAD_DIM: latent.PLAIN_DIM, 256: 256}
LONGEST = reference.LONGEST


def refuse(**is_used: object) -> None:
    for name, used in is_used.items():
        if used:
            raise ValueError(f"{name} is not supported: leave it at its default")


def check_heads(num_heads: int, num_kv_heads: int, head_dim: int, head_dims: Collection[int] = HEAD_DIMS) -> None:
    check_choice("head_dim", head_dim, head_dims)
    check_groups(num_heads, num_kv_heads)


def check_groups(num_heads: int, num_kv_heads: int) -> None:
    check_int("the number of KV heads", num_kv_heads, 1)
    check_int("the number of query heads", num_heads, num_kv_heads, multiple_of=num_kv_heads)


def check_indices(name: str, value: Tensor, length: int | str, beside: Tensor) -> int:
    """Check an int32 [length] or [length, 1], and return the length."""
    return check_tensor(name, value, [paddle.int32], [length, 1][: getattr(value, "ndim", 1) or 1], beside)[0]


def check_offsets(name: str, value: Tensor, num_sequences: int | None, beside: Tensor) -> int:
    """Check a running sum of lengths, and return the number of sequences (-1 if a static graph leaves it open)."""
    is_open = num_sequences is None or num_sequences < 0
    length = check_indices(name, value, "sequences + 1" if is_open else (num_sequences or 0) + 1, beside)
    if length == 0:
        raise ValueError(f"{name} must start with a 0, but is empty")
    return max(length - 1, -1)


def check_window(window_size: Sequence[int], causal: bool) -> tuple[int, int]:
    """The keys that a query sees to its left and right, with -1 for all."""
    if not isinstance(window_size, Sequence) or len(window_size) != 2:
        raise ValueError(f"window_size must be a pair (left, right), not {window_size!r}")
    for side in window_size:
        check_int("window_size", side, -1)
    return min(window_size[0], LONGEST), 0 if causal else min(window_size[1], LONGEST)


def check_scale(name: str, scale: float | None, head_dim: int) -> float:
    if scale is None:
        return 1 / math.sqrt(head_dim)
    if not isinstance(scale, (int, float)) or not 0 < scale < math.inf:
        raise ValueError(f"{name} must be a positive number, not {scale!r}")
    return float(scale)


def check_rotary_embs(rotary_embs: Tensor, rotary_dim: int, neox: bool, beside: Tensor) -> None:
    """Check the engine's table. For neox it may list each angle twice; the second half is then never read."""
    shape = check_tensor("rotary_embs", rotary_embs, (paddle.float32, beside.dtype), beside=beside)
    width = rotary_dim if neox and shape[-1:] == [rotary_dim] else rotary_dim // 2
    slots = ["slots"] if len(shape) == 6 else []
    check_tensor("rotary_embs", rotary_embs, [rotary_embs.dtype], [*slots, 2, 1, "positions", 1, width])
    if 0 in shape:
        raise ValueError(f"rotary_embs must list some positions, not have shape {list(shape)}")


def check_sinks(name: str, sinks: Tensor | None, num_heads: int, beside: Tensor) -> None:
    if sinks is not None:
        check_tensor(name, sinks, [paddle.float32], [num_heads], beside)


def check_step(cu_seqlens_q: Tensor, seq_lens_decoder: Tensor, max_seqlen_q: int | None, beside: Tensor) -> int:
    """Check the lengths that a layer is given, and return the number of slots."""
    num_slots = check_indices("seq_lens_decoder", seq_lens_decoder, "slots", beside)
    check_offsets("cu_seqlens_q", cu_seqlens_q, num_slots, beside)
    if max_seqlen_q is not None:
        check_int("max_seqlen_q", max_seqlen_q, 1, LONGEST)
    return num_slots


def check_layer_rotary_embs(rotary_embs: Tensor | None, style: str | None, rotary_dim: int, beside: Tensor) -> None:
    if style is not None:
        check_rotary_embs(rotary_embs, rotary_dim, style == "neox", beside)
    elif rotary_embs is not None:
        raise ValueError("rotary_embs was given to a layer whose rope_style is None")


def check_norm_weight(
    name: str, weight: Tensor | None, option: str, eps: float | None, size: int, beside: Tensor
) -> None:
    """`eps` is the layer's `option`."""
    if (weight is None) != (eps is None):
        raise ValueError(f"{name} must be given to a layer that has a {option}, and only then")
    if weight is not None:
        check_tensor(name, weight, (paddle.float32,), [size], beside)


class KvCache:  # Not a dataclass, whose methods to_static's tracer cannot find.
    """Keys and values as [blocks, rows, heads, head_dim] (or heads first), or end to end as [rows, heads, head_dim]."""

    def __init__(
        self,
        k: Tensor,
        v: Tensor,
        table: Tensor | None = None,
        k_scale: Tensor | None = None,
        v_scale: Tensor | None = None,
        layout: str = "NHD",
    ) -> None:
        self.k, self.v, self.table, self.k_scale, self.v_scale, self.layout = k, v, table, k_scale, v_scale, layout

    def check(self, names: Sequence[str], q: Tensor, blocks: Sequence[int | str], heads: int | str, dim: int) -> int:
        """Check all but the table, given the names of `k` and `v` and their leading axis. Returns the KV heads."""
        check_choice("layout", self.layout, LAYOUTS)
        axes = ["tokens", heads] if self.layout == "NHD" else [heads, "tokens"]
        value_dim = VALUE_DIMS.get(dim, dim)
        dtypes = (q.dtype, FP8) if blocks and value_dim == dim else (q.dtype,)
        shape = check_tensor(names[0], self.k, dtypes, [*blocks, *axes, dim], q)
        check_tensor(names[1], self.v, [self.k.dtype], [*shape[:-1], value_dim], q)
        num_heads = shape[-2 if self.layout == "NHD" else -3]
        for name, scale in (("k_scale", self.k_scale), ("v_scale", self.v_scale)):
            if (scale is None) == (self.k.dtype == FP8):
                raise ValueError(f"{name} must be given when {names[0]} is float8_e4m3fn, and only then")
            if scale is not None:
                check_tensor(name, scale, [paddle.float32], [num_heads], q)
        return num_heads

    @property
    def block_size(self) -> int:
        return self.k.shape[1 if self.layout == "NHD" else 2]

    def check_table(self, name: str, num_slots: int | str) -> None:
        _, width = check_tensor(name, self.table, [paddle.int32], [num_slots, "blocks"], self.k)
        check_int("the cache's block size", self.block_size, 16, multiple_of=16)
        if width == 0 or width * self.block_size > LONGEST:
            raise ValueError(f"{name} must have from 1 to {LONGEST // self.block_size} columns, not {width}")


@dispatch.traced
def run(name: str, backend: str, *args: Any, takes_backend: bool = True) -> Any:
    check_choice("backend", backend, BACKENDS)
    chosen = backend_for(backend, args[0])
    number = [dispatch.CUDA_BACKENDS.get(chosen, -1)] if takes_backend else []
    return dispatch.run(
        name, getattr(latent if name.startswith("latent") else reference, name), *args, *number, backend=chosen
    )


def attend(
    q: Tensor,
    cache: KvCache,
    scale: float,
    window: tuple[int, int],
    backend: str,
    *,
    query_offsets: Tensor | None = None,
    max_queries: int = LONGEST,
    key_offsets: Tensor | None = None,
    key_counts: Tensor | None = None,
    keys_appended: bool = False,
    with_lse: bool = False,
    sinks: Tensor | None = None,
    batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. With `keys_appended`, `key_counts` leaves out one new key for each query."""
    return run(
        "attention",
        backend,
        *(q, cache.k, cache.v, cache.table, cache.k_scale, cache.v_scale, query_offsets, key_offsets, key_counts),
        *(sinks, keys_appended, cache.layout == "HND", max_queries, scale, *window, with_lse, bool(batch_invariant)),
    )


def rope_and_cache(
    qkv: tuple[Tensor, Tensor | None, Tensor | None],
    cache: KvCache | None,
    first_positions: Tensor,
    heads: tuple[int, int, int],
    backend: str,
    *,
    cos: Tensor | None,
    sin: Tensor | None = None,
    rotary_dim: int,
    neox: bool,
    query_offsets: Tensor | None = None,
    sequence_of_token: Tensor | None = None,
    slots: Tensor | None = None,
    queries_stay: bool = False,
    returns_kv: bool = False,
) -> Sequence[Tensor]:
    """Rotate q and k and write k and v to the cache; returns q, and k and v if asked.

    The first of `qkv` alone is the packed form, and `cos` alone the engine's table of both. `heads` is the numbers of
    query and KV heads, and their size. With `queries_stay`, all of a sequence's queries rotate as its first does.
    """
    targets = (None,) * 5 if cache is None else (cache.k, cache.v, cache.table, cache.k_scale, cache.v_scale)
    return run(
        "rope_and_cache",
        backend,
        *(*qkv, *targets, cos, sin, query_offsets, sequence_of_token, slots, first_positions),
        *(*heads, rotary_dim, neox, queries_stay, cache is not None and cache.layout == "HND", returns_kv),
        takes_backend=False,
    )[:3]
