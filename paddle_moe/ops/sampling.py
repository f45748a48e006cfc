"""Exact top-p, top-k and min-p sampling over a whole vocabulary.

A limit is one value for each row, as a tensor [batch] or [batch, 1], or one number for all rows. `top_k` is int64 and
the others are float32. Tokens of equal probability stay or go together, except that a `top_k` of 1 keeps the
first.

Draws follow `paddle.seed`, and each replay of a CUDA graph draws anew. With `seed`, or with int64 `seeds` (one for each
row), they depend on nothing else but the int64 `offsets`, which the caller advances from step to step.
"""

import itertools
from collections.abc import Sequence

import paddle

from paddle_moe import dispatch, places
from paddle_moe.checks import FLOAT_TYPES, check_choice, check_int, check_tensor
from paddle_moe.reference import sampling as reference

MAX_VOCAB = 1 << 30
MAX_INT64 = (1 << 63) - 1
ORDERS = ("top_k_first", "joint")
_traced_draws = itertools.count()


def _check_rows(name: str, rows: paddle.Tensor, dtypes: Sequence[paddle.dtype] = (paddle.float32,)) -> None:
    _, vocab = check_tensor(name, rows, dtypes, ["batch", "vocab"])
    if vocab == 0 or vocab > MAX_VOCAB:
        raise ValueError(f"{name} must have from 1 to {MAX_VOCAB} columns, not {vocab}")


def _check_per_row(name: str, values: paddle.Tensor, dtype: paddle.dtype, rows: paddle.Tensor) -> None:
    batch = rows.shape[0]
    check_tensor(name, values, [dtype], [batch, 1] if getattr(values, "ndim", 1) == 2 else [batch], beside=rows)


def _limit(name: str, limit: paddle.Tensor | float, rows: paddle.Tensor) -> paddle.Tensor:
    dtype = paddle.int64 if name == "top_k" else paddle.float32
    if isinstance(limit, int) or (isinstance(limit, float) and dtype == paddle.float32):
        if isinstance(rows, paddle.Tensor):
            with places.as_default(rows.place):
                return paddle.full([rows.shape[0]], limit, dtype)
        return paddle.full([paddle.shape(rows)[0]], limit, dtype)
    _check_per_row(name, limit, dtype, rows)
    return limit


def _sample(
    rows: paddle.Tensor,
    order: str,
    seed: int,
    seeds: paddle.Tensor | None,
    offsets: paddle.Tensor | None,
    temperature: paddle.Tensor | None = None,
    min_p: paddle.Tensor | float | None = None,
    top_k: paddle.Tensor | int | None = None,
    top_p: paddle.Tensor | float | None = None,
    batch_invariant: bool = False,
) -> paddle.Tensor:
    check_choice("order", order, ORDERS)
    check_choice("batch_invariant", batch_invariant, (False, True))
    if batch_invariant and seeds is None:
        raise ValueError("batch_invariant needs seeds, since a row's draw otherwise depends on its place in the batch")
    check_int("seed", seed, -1, MAX_INT64)
    if seeds is not None:
        _check_per_row("seeds", seeds, paddle.int64, rows)
        if seed != -1:
            raise ValueError(f"seed must be -1 when seeds is given, not {seed}")
    if offsets is not None:
        _check_per_row("offsets", offsets, paddle.int64, rows)
        if seed == -1 and seeds is None:
            raise ValueError("offsets must come with seeds or with a seed other than -1")
    min_p = None if min_p is None else _limit("min_p", min_p, rows)
    top_k = None if top_k is None else _limit("top_k", top_k, rows)
    top_p = None if top_p is None else _limit("top_p", top_p, rows)
    options = seed, order == "top_k_first", bool(batch_invariant)
    if seed == -1 and seeds is None and not isinstance(rows, paddle.Tensor):
        # Paddle merges ops of a static graph that have equal inputs. Unseeded, the kernel does not read these.
        offsets = paddle.full([paddle.shape(rows)[0]], next(_traced_draws), "int64")
    return dispatch.run("sample", reference.sample, rows, temperature, min_p, top_k, top_p, seeds, offsets, *options)


@dispatch.traced
def rejection_top_p_sampling(
    probs: paddle.Tensor,
    top_p: paddle.Tensor | float,
    top_k: paddle.Tensor | int | None = None,
    seed: int = -1,
    *,
    seeds: paddle.Tensor | None = None,
    offsets: paddle.Tensor | None = None,
) -> paddle.Tensor:
    """Draw int64 ids [batch, 1] from float32 `probs` [batch, vocab], in proportion to the kept probabilities.

    A token is kept if those more likely than it number fewer than `top_k` and hold less than `top_p` of the row's sum.
    `top_k <= 0` and `top_p >= 1` are no limits; `top_p <= 0` takes the first most likely token.
    """
    _check_rows("probs", probs)
    return _sample(probs, "joint", seed, seeds, offsets, top_k=top_k, top_p=top_p)


@dispatch.traced
def top_k_top_p_sampling(
    x: paddle.Tensor,
    top_p: paddle.Tensor | float,
    top_k: paddle.Tensor | int | None = None,
    top_k_list: Sequence[int] | None = None,
    threshold: None = None,
    topp_seed: paddle.Tensor | None = None,
    seed: int = -1,
    k: int = 0,
    mode: str = "truncated",
    order: str = "top_k_first",
    *,
    seeds: paddle.Tensor | None = None,
    offsets: paddle.Tensor | None = None,
) -> tuple[None, paddle.Tensor]:
    """`(None, ids)` for probabilities `x`, as from `rejection_top_p_sampling` if `order` is "joint".

    With "top_k_first", `top_p` is a share of what `top_k` keeps. `topp_seed` is another name for `seeds`, and
    `top_k_list` a host copy of `top_k`. `threshold`, `k` and `mode` must keep their defaults.
    """
    _check_rows("x", x)
    if threshold is not None:
        raise ValueError(f"threshold must be None, not a {type(threshold).__name__}; use min_p_sampling instead")
    check_choice("k", k, [0])
    check_choice("mode", mode, ["truncated"])
    if top_k is None and top_k_list is not None and max(top_k_list, default=0) > 0:
        raise ValueError("top_k must be given, not None, when top_k_list holds a limit")
    if topp_seed is not None:
        _check_per_row("topp_seed", topp_seed, paddle.int64, x)
        if seeds is not None or seed != -1:
            raise ValueError("topp_seed must be None when seeds or seed is given")
        seeds = topp_seed
    return None, _sample(x, order, seed, seeds, offsets, top_k=top_k, top_p=top_p)


@dispatch.traced
def sample_from_logits(
    logits: paddle.Tensor,
    temperature: paddle.Tensor | float = 1.0,
    top_k: paddle.Tensor | int | None = None,
    top_p: paddle.Tensor | float | None = None,
    min_p: paddle.Tensor | float | None = None,
    *,
    order: str = "top_k_first",
    seed: int = -1,
    seeds: paddle.Tensor | None = None,
    offsets: paddle.Tensor | None = None,
    batch_invariant: bool = False,
) -> paddle.Tensor:
    """Draw int64 ids [batch, 1] from bf16, fp16 or float32 `logits` [batch, vocab], without storing probabilities.

    This is the softmax of `logits / temperature`, then `min_p_sampling`, then `top_k_top_p_sampling`.
    `temperature <= 0` takes the first largest logit. With `batch_invariant`, no draw depends on the size of the batch.
    """
    _check_rows("logits", logits, FLOAT_TYPES)
    temperature = _limit("temperature", temperature, logits)
    return _sample(logits, order, seed, seeds, offsets, temperature, min_p, top_k, top_p, batch_invariant)


@dispatch.traced
def top_k_renorm_probs(probs: paddle.Tensor, top_k: paddle.Tensor | int) -> paddle.Tensor:
    """Zero what is below the `top_k`-th largest of each row of float32 `probs`, and scale the rest to sum to 1.

    A row whose `top_k` is not from 1 to vocab - 1 is copied unchanged. With 1, only the first largest stays.
    """
    _check_rows("probs", probs)
    return dispatch.run("top_k_renorm_probs", reference.top_k_renorm_probs, probs, _limit("top_k", top_k, probs))


@dispatch.traced
def min_p_sampling(probs: paddle.Tensor, min_p: paddle.Tensor | float) -> paddle.Tensor:
    """Zero what is below `min_p` times the largest of each row of float32 `probs`. It neither draws nor rescales."""
    _check_rows("probs", probs)
    return dispatch.run("min_p_sampling", reference.min_p_sampling, probs, _limit("min_p", min_p, probs))
