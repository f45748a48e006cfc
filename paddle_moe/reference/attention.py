"""Attention, RoPE and the cache write in float32. The ops take the kernels' arguments."""

import math
from typing import Any

import paddle
from paddle import Tensor

from paddle_moe.checks import FP8
from paddle_moe.formats.fp8 import to_fp8
from paddle_moe.reference.decoder import normalize
from paddle_moe.tensors import round_to

LONGEST = 2**30 - 1
TOP_LEFT = -2  # As `window_left`: no limit, and the first query stands at the first key.


def _size(x: Tensor, axis: int) -> Tensor:
    """An axis's length, even if a static graph leaves it open. `paddle.shape` refuses FP8."""
    if x.shape[axis] >= 0:
        return paddle.full([], x.shape[axis], "int64")
    return paddle.shape(x.astype("float32") if x.dtype == FP8 else x)[axis]


def _range_below(count: Tensor) -> Tensor:
    return paddle.arange(0, count, dtype="int64")


def _take(values: Tensor, index: Tensor) -> Tensor:
    """`values[index]` in float32. Paddle cannot index FP8 or, on a CPU, fp16; a view, if it has one, spares a copy."""
    if paddle.in_dynamic_mode() and values.is_contiguous() and len(index):
        # Of the same width, since a view as another starts at the wrong byte of a slice.
        rows = values.flatten(1).view(f"int{8 * values.element_size()}").gather(index).view(values.dtype)
        return rows.astype("float32").reshape([len(index), *values.shape[1:]])
    return values.astype("float32").index_select(index)


def _read_blocks(cache: Tensor, blocks: Tensor, heads_first: bool) -> Tensor:
    """Float32 [rows, heads, head_dim] of `blocks`, end to end. A block outside the cache reads as zeros."""
    inside = paddle.minimum(blocks.clip(min=0), _size(cache, 0) - 1)
    chosen = _take(cache, inside)
    chosen = paddle.where((inside == blocks).reshape([-1, 1, 1, 1]), chosen, paddle.zeros_like(chosen))
    return (chosen.transpose([0, 2, 1, 3]) if heads_first else chosen).flatten(0, 1)


def _attend(q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor | None, scale: float) -> list[Tensor]:
    """One sequence's [queries, heads, head_dim] and [queries, heads], given which keys each query sees."""
    heads, kv_heads, head_dim = q.shape[1], k.shape[1], q.shape[2]
    q = q.reshape([-1, kv_heads, heads // kv_heads, head_dim]).transpose([1, 2, 0, 3])
    v = paddle.where(visible.any(axis=0).reshape([-1, 1, 1]), v, paddle.zeros_like(v))  # 0 * NaN would be NaN.
    scores = paddle.matmul(q, k.transpose([1, 2, 0]).unsqueeze(1)) * scale
    scores = paddle.where(visible, scores, paddle.full_like(scores, -math.inf))
    top = scores.max(axis=-1, keepdim=True)
    weights = paddle.where(visible, paddle.exp(scores - top), paddle.zeros_like(scores))
    total = weights.sum(axis=-1, keepdim=True)
    out = paddle.matmul(weights, v.transpose([1, 0, 2]).unsqueeze(1)) / total.clip(min=1.0)
    lse = top + paddle.log(total)
    out = out.transpose([2, 0, 1, 3]).reshape([-1, heads, v.shape[2]])
    lse = lse.transpose([2, 0, 1, 3]).reshape([-1, heads])
    if sinks is not None:
        out = out * paddle.nn.functional.sigmoid(lse.clip(min=-3e38) - sinks).unsqueeze(2)
    return [out, lse]


def _attend_singly(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, sinks: Tensor | None, scale: float
) -> list[Tensor]:
    """Likewise, with each query alone on the keys that it sees: Paddle's products choose their order by the shape."""
    results = []
    for at, seen in enumerate(visible.numpy()):
        keys = slice(int(seen.argmax()), int(seen.argmax() + max(seen.sum(), 1)))
        own = q[at : at + 1], k[keys], v[keys], visible[at : at + 1, keys]
        query, own_k, own_v, own_visible = (x.contiguous().clone() for x in own)
        results.append(_attend(query, own_k, own_v, own_visible, sinks, scale))
    return [paddle.concat(parts) for parts in zip(*results, strict=True)]


def check_eager(batch_invariant: bool) -> None:
    if batch_invariant and not paddle.in_dynamic_mode():
        raise ValueError("batch_invariant must be False, and num_splits 0, in a static graph on the reference backend")


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    block_table: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    query_offsets: Tensor | None,
    key_offsets: Tensor | None,
    key_counts: Tensor | None,
    sinks: Tensor | None,
    keys_appended: bool,
    heads_first: bool,
    max_queries: int,
    scale: float,
    window_left: int,
    window_right: int,
    with_lse: bool,
    batch_invariant: bool,
    backend: int,
    value_dim: int = 0,
) -> tuple[Tensor, Tensor]:
    """`value_dim` cuts the values short."""
    check_eager(batch_invariant)
    attend = _attend_singly if batch_invariant else _attend
    heads, value_dim = q.shape[-2], value_dim or v.shape[-1]
    queries = q.astype("float32").flatten(0, q.ndim - 3)
    num_tokens = _size(queries, 0)
    if query_offsets is None:
        query_offsets = _range_below(_size(q, 0) + 1) * _size(q, 1)
    query_offsets = paddle.minimum(query_offsets.flatten().astype("int64").clip(min=0), num_tokens)
    is_packed = k.ndim == 3
    if is_packed:
        k, v = k.unsqueeze(0), v.unsqueeze(0)
    block_rows = _size(k, 2 if heads_first else 1)
    capacity = block_rows if block_table is None else block_rows * _size(block_table, 1)

    def attend_sequence(index: Tensor, out: Tensor, lse: Tensor) -> list[Tensor]:
        num_queries = (query_offsets[index + 1] - query_offsets[index]).clip(min=0)
        first_row, num_keys = paddle.zeros_like(capacity), capacity
        if key_counts is not None:
            num_keys = key_counts.flatten().astype("int64")[index].clip(min=0) + num_queries * int(keys_appended)
        elif key_offsets is not None:
            offsets = key_offsets.flatten().astype("int64").clip(min=0)
            num_keys = (offsets[index + 1] - offsets[index]).clip(min=0)
            first_row = offsets[index] if is_packed else first_row
        num_keys = paddle.minimum(num_keys, capacity - first_row)

        # An empty sequence runs with one query, whose result goes to the spare row, and one key, which is masked.
        query, key = _range_below(num_queries.clip(min=1)), _range_below(num_keys.clip(min=1))
        token = paddle.where(query < num_queries, query_offsets[index] + query, num_tokens)
        distance = key - (query if window_left == TOP_LEFT else query + num_keys - num_queries).unsqueeze(1)
        visible = (key < num_keys).expand_as(distance)
        if window_left >= 0:
            visible = visible & (distance >= -window_left)
        if window_right >= 0:
            visible = visible & (distance <= window_right)

        if block_table is None:
            blocks = (index * int(not is_packed)).reshape([1])
        else:
            blocks = block_table[index].astype("int64").index_select(_range_below(key[-1] // block_rows + 1))
        rows = paddle.minimum(first_row + key, capacity - 1)
        keys, values = (_read_blocks(cache, blocks, heads_first).index_select(rows) for cache in (k, v))
        if k_scale is not None and v_scale is not None:
            keys, values = keys * k_scale.unsqueeze(1), values * v_scale.unsqueeze(1)
        own_queries = queries.index_select(paddle.minimum(token, num_tokens - 1))
        own_out, own_lse = attend(own_queries, keys, values[:, :, :value_dim], visible, sinks, scale)
        # The kernels are launched for no more queries than the caller promised.
        own_out = paddle.where(num_queries > max_queries, paddle.full_like(own_out, math.nan), own_out)
        return [index + 1, paddle.scatter(out, token, own_out), paddle.scatter(lse, token, own_lse)]

    out = paddle.zeros([num_tokens + 1, heads, value_dim], "float32")
    lse = paddle.full([num_tokens + 1, heads], -math.inf, "float32")
    has_work = (num_tokens * capacity * _size(k, 0)) > 0
    _, out, lse = paddle.static.nn.while_loop(
        lambda index, *_: has_work & (index < _size(query_offsets, 0) - 1),
        attend_sequence,
        [paddle.zeros([], "int64"), out, lse],
    )
    out, lse = out[:-1].astype(q.dtype), lse[:-1]
    if q.ndim == 3:
        return out, lse.transpose([1, 0])
    lse = lse.reshape(paddle.shape(q)[:3]).transpose([0, 2, 1])
    return out.reshape([_size(q, 0), _size(q, 1), heads, value_dim]), lse


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, neox: bool) -> Tensor:
    """Rotate the leading values of [tokens, heads, head_dim] by angles [tokens, 1, pairs]."""
    pairs = cos.shape[-1]
    a, b = (x[..., :pairs], x[..., pairs : 2 * pairs]) if neox else (x[..., : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2])
    turned = paddle.stack([a * cos - b * sin, b * cos + a * sin], axis=2 if neox else 3).flatten(2)
    return turned if 2 * pairs == x.shape[-1] else paddle.concat([turned, x[..., 2 * pairs :]], axis=-1)


def _angles(cos: Tensor, sin: Tensor | None, slot: Tensor, position: Tensor, pairs: int) -> list[Tensor]:
    """The cosines and sines [tokens, 1, pairs]; NaN for a position past the table."""
    num_positions = _size(cos, -3 if sin is None else 0)
    row = paddle.minimum(position, num_positions - 1)
    if sin is None:
        if cos.ndim == 6 and cos.shape[0] != 1:
            row = row + slot * 2 * num_positions
        table = cos.flatten(0, cos.ndim - 2)
        chosen = [_take(table, row), _take(table, row + num_positions)]
    else:
        chosen = [_take(cos, row), _take(sin, row)]
    chosen = [part[:, :pairs].unsqueeze(1) for part in chosen]
    is_listed = (position < num_positions).reshape([-1, 1, 1])
    return [paddle.where(is_listed, part, paddle.full_like(part, math.nan)) for part in chosen]


def check_writable(cache: Tensor, name: str = "k_cache and v_cache") -> None:
    """What the kernel asks, so that a program which runs here runs on a GPU too."""
    if not paddle.in_dynamic_mode() or 0 in cache.shape:
        return
    steps = [cache.strides[axis] * cache.element_size() for axis in range(3) if cache.shape[axis] > 1]
    if cache.strides[-1] != 1 or cache.data_ptr() % 16 or any(step <= 0 or step % 16 for step in steps):
        raise ValueError(f"{name} must have contiguous heads that start on 16 bytes")


def _write_rows(cache: Tensor, index: tuple[Tensor, ...], rows: Tensor, scale: Tensor | None) -> None:
    if scale is None:
        paddle.index_put_(cache, index, rows.astype(cache.dtype))
        return
    codes = to_fp8(rows / scale.unsqueeze(1))
    if paddle.in_dynamic_mode():
        written = paddle.index_put_(cache.view("int8"), index, codes.view("int8"))
        if written.data_ptr() != cache.data_ptr():  # A plug-in without this kernel has the CPU write into a copy.
            cache.copy_(written.view(FP8), False)
    else:  # Without views the whole cache is cast and cast back, which turns NaN in unused rows into 448.
        paddle.assign(paddle.index_put(cache.astype("float16"), index, codes.astype("float16")).astype(FP8), cache)


class TokenPlaces:
    """The slot and the position of each of a step's tokens. One that has none is padding."""

    def __init__(
        self,
        tokens: Tensor,
        query_offsets: Tensor,
        sequence_of_token: Tensor | None,
        slots: Tensor | None,
        first_positions: Tensor,
        block_table: Tensor | None,
        cos: Tensor | None,
    ) -> None:
        first_positions = first_positions.flatten().astype("int64").clip(min=0)
        token, query_offsets = _range_below(_size(tokens, 0)), query_offsets.flatten().astype("int64")
        if sequence_of_token is None:
            sequence_of_token = (query_offsets[1:] <= token.unsqueeze(1)).astype("int64").sum(axis=1)
        sequence, live = _bounded(sequence_of_token, _size(first_positions, 0), paddle.ones_like(token, "bool"))
        slot = sequence if slots is None else slots.flatten().astype("int64").index_select(sequence)
        if block_table is not None:
            slot, live = _bounded(slot, _size(block_table, 0), live)
        if cos is not None and cos.ndim == 6 and cos.shape[0] != 1:
            slot, live = _bounded(slot, _size(cos, 0), live)
        own, self.is_live = _bounded(token - query_offsets.index_select(sequence), token + 1, live)
        self.slot, self.first_position = slot, first_positions.index_select(sequence)
        self.position = self.first_position + own

    def rotate(self, x: Tensor, at: Tensor, cos: Tensor, sin: Tensor | None, rotary_dim: int, neox: bool) -> Tensor:
        cosines, sines = _angles(cos, sin, self.slot, at, rotary_dim // 2)
        return _rotate(x, cosines, sines, neox)

    def zero_padding(self, x: Tensor) -> Tensor:
        return paddle.where(self.is_live.reshape([-1, 1, 1]), x, paddle.zeros_like(x))

    def write(
        self, writes: list[tuple[Tensor, Tensor, Tensor | None]], block_table: Tensor | None, heads_first: bool
    ) -> None:
        """Each of `writes` is a cache, the step's rows for it and its scale."""
        first = writes[0][0]
        block_rows = _size(first, 2 if heads_first else 1)
        width = 1 if block_table is None else _size(block_table, 1)
        column, live = _bounded(self.position // block_rows, width, self.is_live)
        entry = self.slot * width + column
        block = entry if block_table is None else block_table.flatten().index_select(entry)
        block, live = _bounded(block, _size(first, 0), live)
        written = live.nonzero().flatten()
        block, row = (x.index_select(written).unsqueeze(1) for x in (block, self.position % block_rows))
        head = paddle.arange(first.shape[1 if heads_first else 2], dtype="int64").unsqueeze(0)
        for cache, rows, scale in writes:
            _write_rows(cache, (block, head, row) if heads_first else (block, row, head), _take(rows, written), scale)


def _bounded(index: Tensor, count: Tensor | int, is_live: Tensor) -> tuple[Tensor, Tensor]:
    """`index` where it is below `count`. Elsewhere it is 0, and its token is no longer live."""
    index = index.flatten().astype("int64")
    is_live = is_live & (index >= 0) & (index < count)
    return index * is_live.astype("int64"), is_live


def rope_and_cache(
    q: Tensor,
    k: Tensor | None,
    v: Tensor | None,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    block_table: Tensor | None,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    query_offsets: Tensor | None,
    sequence_of_token: Tensor | None,
    slots: Tensor | None,
    first_positions: Tensor,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    neox: bool,
    queries_stay: bool,
    heads_first: bool,
    returns_kv: bool,
    norm_weights: tuple[Tensor | None, ...] = (),
    qk_norm_eps: float = 0.0,
) -> list[Tensor]:
    sizes = [num_heads, num_kv_heads, num_kv_heads]
    if 0 in q.shape:
        return [q, q, q] if q.ndim == 4 else [paddle.empty([0, size, head_dim], q.dtype) for size in sizes]
    if k is None or v is None:
        parts = q.astype("float32").reshape([0, sum(sizes), head_dim]).split(sizes, axis=1)
    else:
        parts = [part.astype("float32").flatten(0, 1) for part in (q, k, v)]
    for i, weight in enumerate(norm_weights):
        if weight is not None:
            parts[i] = round_to(normalize(parts[i], weight, qk_norm_eps), q.dtype)

    if query_offsets is None:
        query_offsets = _range_below(_size(first_positions, 0) + 1) * _size(q, 1)
    places = TokenPlaces(parts[0], query_offsets, sequence_of_token, slots, first_positions, block_table, cos)
    if cos is not None:
        for i, at in enumerate([places.first_position if queries_stay else places.position, places.position]):
            parts[i] = places.rotate(parts[i], at, cos, sin, rotary_dim, neox)
    outputs = [places.zero_padding(part).astype(q.dtype) for part in parts]
    if k_cache is not None and v_cache is not None:
        check_writable(k_cache)
        check_writable(v_cache)
        places.write([(k_cache, outputs[1], k_scale), (v_cache, outputs[2], v_scale)], block_table, heads_first)
    return [outputs[0].reshape(paddle.shape(q)), *outputs[1:]] if q.ndim == 4 else outputs


def paged_attention(
    qkv: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    k_scale: Tensor | None,
    v_scale: Tensor | None,
    rotary_embs: Tensor | None,
    query_offsets: Tensor,
    first_positions: Tensor,
    q_norm: Tensor | None,
    k_norm: Tensor | None,
    sinks: Tensor | None,
    num_heads: int,
    num_kv_heads: int,
    head_dim: int,
    rotary_dim: int,
    neox: bool,
    heads_first: bool,
    norm_eps: float,
    max_queries: int,
    scale: float,
    window_left: int,
    batch_invariant: bool,
    follows_projection: bool,
    backend: int,
) -> Tensor:
    cache = k_cache, v_cache, block_table, k_scale, v_scale
    q = rope_and_cache(
        *(qkv, None, None, *cache, rotary_embs, None, query_offsets, None, None, first_positions),
        *(num_heads, num_kv_heads, head_dim, rotary_dim, neox, False, heads_first, False, (q_norm, k_norm), norm_eps),
    )[0]
    options = (True, heads_first, max_queries, scale, window_left, 0, False, batch_invariant, backend)
    arguments: tuple[Any, ...] = (q, *cache, query_offsets, None, first_positions, sinks, *options)
    return attention(*arguments)[0].flatten(1)
