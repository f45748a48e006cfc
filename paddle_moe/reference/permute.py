"""Counting, dispatch and combine. Padding that the kernels leave undefined is zero."""

import paddle

from paddle_moe.tensors import append_zero_rows, column_major, indices_along, length_of, place_of

SEGMENT_ALIGNMENT = 128


def _matches(ids: paddle.Tensor, num_experts: int) -> paddle.Tensor:
    """int64 [tokens, top_k, experts]: 1 where the slot names the expert."""
    return (ids.unsqueeze(2) == paddle.arange(num_experts, dtype="int64", device=place_of(ids))).astype("int64")


def _count_ids(ids: paddle.Tensor, num_experts: int) -> paddle.Tensor:
    """How often each expert is named, as int64."""
    ids = append_zero_rows(ids.flatten() + 1, 1)  # Never empty, and bin 0 takes those that name none.
    bins = paddle.where((ids > 0) & (ids <= num_experts), ids, paddle.zeros_like(ids))
    counts = paddle.zeros([num_experts + 1], "int64", device=place_of(ids))
    return paddle.index_add(counts, bins, 0, paddle.ones_like(bins))[1:]


def count_tokens(ids: paddle.Tensor, num_experts: int, with_padded_ends: bool) -> paddle.Tensor:
    counts = _count_ids(ids, num_experts)
    padded = (counts + (SEGMENT_ALIGNMENT - 1)) // SEGMENT_ALIGNMENT * SEGMENT_ALIGNMENT
    return paddle.stack([counts, padded, padded.cumsum()] if with_padded_ends else [counts, padded]).astype("int32")


def _take_rows(tensor: paddle.Tensor, indices: paddle.Tensor) -> paddle.Tensor:
    """The rows at `indices`, with zeros for an index one past the end."""
    return paddle.gather(append_zero_rows(tensor, 1), indices)


def _take_codes(codes: paddle.Tensor, indices: paddle.Tensor) -> paddle.Tensor:
    # FP8 has no gather. Going through float32, as a static graph must, turns NaN into 448.
    if isinstance(codes, paddle.Tensor) and codes.size and indices.size:
        return _take_rows(codes.contiguous().view("uint8").flatten(0, -2), indices).view(codes.dtype)
    return _take_rows(codes.astype("float32").flatten(0, -2), indices).astype(codes.dtype)


def dispatch_fp8(
    codes: paddle.Tensor,
    scales: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    counts: paddle.Tensor,
    padded_counts: paddle.Tensor,
    num_rows: int,
) -> list[paddle.Tensor]:
    num_tokens, num_experts = length_of(ids, 0), counts.shape[0]
    if num_rows < 0:
        num_rows = num_tokens * ids.shape[1] + (SEGMENT_ALIGNMENT - 1) * num_experts
    counts, padded_counts = counts.astype("int64").clip(min=0), padded_counts.astype("int64").clip(min=0)
    padded_ends = padded_counts.cumsum()

    # Each of these is [tokens, experts].
    matches = _matches(ids, num_experts)
    chosen = matches.max(axis=1)
    ranks = chosen.cumsum(axis=0) - 1
    rows = padded_ends - padded_counts + ranks
    placed = (chosen == 1) & (ranks < padded_counts) & (rows < num_rows)
    pair_weights = paddle.take_along_axis(weights, matches.argmax(axis=1), axis=1, broadcast=False)
    absent = paddle.full_like(rows, -1)

    # Pairs without a row land on a spare one, and rows without a pair point past the last pair.
    targets = paddle.where(placed, rows, absent + 1 + num_rows).flatten()
    pairs = paddle.zeros([num_rows + 1], "int64", device=place_of(ids)) + num_tokens * num_experts
    pairs = paddle.scatter(pairs, targets, indices_along(targets, 0))[:-1]
    tokens = pairs // num_experts
    return [
        _take_codes(codes, tokens),
        column_major(_take_rows(scales, tokens), 4),
        paddle.where(placed, rows, absent).T.astype("int32"),
        counts.cumsum(),
        padded_ends,
        _take_rows(pair_weights.flatten(), pairs),
        paddle.where(chosen == 1, indices_along(counts, 0) + absent + 1, absent).astype("int32"),
        counts.astype("int32"),
        paddle.where(tokens < num_tokens, pairs % num_experts, paddle.full_like(pairs, -1)).astype("int32"),
    ]


def combine(
    rows: paddle.Tensor, row_weights: paddle.Tensor, rows_by_expert: paddle.Tensor, bias: paddle.Tensor | None
) -> paddle.Tensor:
    num_rows = length_of(rows, 0)
    weighted = append_zero_rows(rows.astype("float32") * row_weights.unsqueeze(1), 1)
    indices = rows_by_expert.astype("int64")
    present = (indices >= 0) & (indices < num_rows)
    indices = paddle.where(present, indices, paddle.zeros_like(indices) + num_rows)
    total = paddle.zeros([length_of(indices, 1), rows.shape[1]], "float32", device=place_of(rows))
    for expert in range(indices.shape[0]):
        terms = paddle.gather(weighted, indices[expert])
        if bias is not None:
            terms = paddle.where(present[expert].unsqueeze(1), terms + bias.astype("float32")[expert], terms)
        total = total + terms
    return total.astype(rows.dtype)
