"""Sampling by sorting, with float64 sums. It uses random numbers as the kernel does, so both draw the same tokens."""

import functools

import paddle

from paddle_moe.reference import philox

SHEET_ENTRIES = 1024
MAX_TILES = 224
CANDIDATES = 8
LEAST_TOP_P_FOR_CANDIDATES = 0.5
FLOAT32_MAX = 3.4028234663852886e38
LEAST_EXPONENT = -87.3365  # The logarithm of the least normal float32.


def _column(per_row: paddle.Tensor) -> paddle.Tensor:
    return per_row.reshape([-1, 1])


def _keep(values: paddle.Tensor, kept: paddle.Tensor) -> paddle.Tensor:
    return paddle.where(kept, values, paddle.zeros_like(values))


def _positive(values: paddle.Tensor) -> paddle.Tensor:
    """NaN and negatives as zero."""
    return _keep(values, values > 0)


def _limits_row(top_k: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
    return (top_k > 0) & (top_k < paddle.shape(weights)[1].astype("int64"))


def _descending(weights: paddle.Tensor, needed: paddle.Tensor) -> paddle.Tensor:
    """Each row's largest weights, at least `needed` of them: far quicker than sorting them all."""
    vocab = paddle.shape(weights)[1].astype("int64")
    return paddle.topk(weights, paddle.minimum(needed.max().clip(min=2), vocab).astype("int32"))[0]


def _keep_top_k(weights: paddle.Tensor, descending: paddle.Tensor, top_k: paddle.Tensor) -> paddle.Tensor:
    limited = _limits_row(top_k, weights)
    floor = descending.take_along_axis(_keep(top_k - 1, limited), axis=1, broadcast=False)
    return _keep(weights, weights >= _keep(floor, limited))


def _draw_order(rows: paddle.Tensor) -> paddle.Tensor:
    """The columns as the kernel walks them: by tile, and within a tile by the lane that loads them, four at a time."""
    columns = paddle.ones_like(rows[0], "int64").cumsum() - 1
    tile_entries = (columns[-1] // (MAX_TILES * SHEET_ENTRIES) + 1) * SHEET_ENTRIES
    return (columns // tile_entries * 32 + columns // 4 % 32).argsort(stable=True)


@functools.lru_cache(maxsize=4)
def _known_draw_order(vocab: int) -> paddle.Tensor:
    return _draw_order(paddle.empty([1, vocab], "float32"))


def _find_entries(weights: paddle.Tensor, order: paddle.Tensor, uniforms: paddle.Tensor) -> paddle.Tensor:
    """For each uniform, the entry at which the row's running sum passes that share of its total; 0 without any.

    The weights' columns are in `order`.
    """
    running = weights.cumsum(axis=1)
    total = running[:, -1:]
    places = _keep(paddle.searchsorted(running, uniforms * total, right=True), (total > 0).expand_as(uniforms))
    return order.index_select(places.flatten()).reshape(paddle.shape(places))


def _softmax_weights(logits: paddle.Tensor, temperature: paddle.Tensor, batch_invariant: bool) -> paddle.Tensor:
    """Softmax, scaled so that the largest weight is 1."""
    logits = logits.astype("float32")
    peak = paddle.where(logits > -FLOAT32_MAX, logits, paddle.full_like(logits, -FLOAT32_MAX)).max(1, keepdim=True)
    exponents = (logits - peak) / temperature
    # On a CPU, the last few entries of a tensor get another float32 `exp` than the others.
    powers = paddle.exp(exponents.astype("float64")).astype("float32") if batch_invariant else paddle.exp(exponents)
    weights = _keep(powers, exponents > LEAST_EXPONENT)  # On a CPU, exp(-inf) is not quite 0.
    return paddle.where(logits == peak, paddle.ones_like(weights), weights)


def _row_uniforms(
    rows: paddle.Tensor, seed: int, seeds: paddle.Tensor | None, offsets: paddle.Tensor | None
) -> paddle.Tensor:
    zeros = paddle.zeros_like(rows[:, :1], "int64")
    offsets = zeros if offsets is None else _column(offsets)
    if seeds is not None:
        return philox.uniforms(CANDIDATES + 1, _column(seeds), offsets, zeros)
    # In halves, because Paddle passes constants through floating point.
    high, low = (
        paddle.randint(0, 2**31 - 1, [1], "int64") if seed == -1 else paddle.full([1], half, "int64")
        for half in divmod(seed, 2**32)
    )
    return philox.uniforms(
        CANDIDATES + 1, zeros + high * paddle.full([1], 2**32, "int64") + low, offsets, (zeros + 1).cumsum(axis=0) - 1
    )


def sample(
    rows: paddle.Tensor,
    temperature: paddle.Tensor | None,
    min_p: paddle.Tensor | None,
    top_k: paddle.Tensor | None,
    top_p: paddle.Tensor | None,
    seeds: paddle.Tensor | None,
    offsets: paddle.Tensor | None,
    seed: int,
    top_k_first: bool,
    batch_invariant: bool,
) -> paddle.Tensor:
    """One id for each row of probabilities, or of logits if there is a temperature."""
    if rows.shape[0] == 0:
        return paddle.empty_like(rows[:, :1], "int64")
    top_p = paddle.ones_like(rows[:, :1], "float32") if top_p is None else _column(top_p)
    greedy = ~(top_p > 0)
    if top_k is not None:
        greedy = greedy | (_column(top_k) == 1)
    if temperature is None:
        weights = _positive(rows)
    else:
        greedy = greedy | ~(_column(temperature) > 0)
        weights = _softmax_weights(rows, _keep(_column(temperature), ~greedy), batch_invariant)
    if min_p is not None:
        weights = min_p_sampling(weights, min_p)
    weights = weights.astype("float64")
    most_likely = weights.argmax(axis=1, keepdim=True)
    greedy = greedy | (weights.sum(axis=1, keepdim=True) > FLOAT32_MAX)
    weights = _keep(weights, ~greedy.expand_as(weights))  # Keeps infinities out of the search.
    mass = weights.sum(axis=1, keepdim=True)

    # Those below this share of the mean hold less than half of what top-p leaves out.
    least = (1 - top_p.astype("float64")) * 0.5 * weights.mean(axis=1, keepdim=True)
    needed = _keep((weights > least).astype("int32").sum(axis=1, keepdim=True), top_p < 1).astype("int64")
    if top_k is not None:
        needed = paddle.where(_limits_row(_column(top_k), weights), _column(top_k), needed)
    descending = _descending(weights, needed)
    if top_k is not None:
        weights = _keep_top_k(weights, descending, _column(top_k))
        if top_k_first:
            mass = weights.sum(axis=1, keepdim=True)
    running = descending.cumsum(axis=1)
    crossing = (running[:, :-1] < top_p.astype("float64") * mass).astype("int64").sum(axis=1, keepdim=True)
    floor = _keep(descending.take_along_axis(crossing, axis=1, broadcast=False), top_p < 1)

    # The first candidate that lies in the nucleus wins; if none does, the draw is from the nucleus itself.
    uniforms, is_eager = _row_uniforms(rows, seed, seeds, offsets), isinstance(rows, paddle.Tensor)
    order = _known_draw_order(rows.shape[1]) if is_eager and rows.place.is_cpu_place() else _draw_order(rows)
    walked = paddle.gather(weights, order, axis=1)
    ids = _find_entries(_keep(walked, walked >= floor), order, uniforms[:, CANDIDATES:])
    candidates = _find_entries(walked, order, uniforms[:, :CANDIDATES])
    accepted = weights.take_along_axis(candidates, axis=1, broadcast=False) >= floor
    accepted = accepted & (top_p >= LEAST_TOP_P_FOR_CANDIDATES) & (top_p < 1)
    for i in reversed(range(CANDIDATES)):
        ids = paddle.where(accepted[:, i : i + 1], candidates[:, i : i + 1], ids)
    return paddle.where(greedy, most_likely, ids)


def top_k_renorm_probs(probs: paddle.Tensor, top_k: paddle.Tensor) -> paddle.Tensor:
    if probs.shape[0] == 0:
        return paddle.empty_like(probs)
    weights = _positive(probs).astype("float64")
    top_k = _column(top_k)
    kept = _keep_top_k(weights, _descending(weights, _keep(top_k, _limits_row(top_k, probs))), top_k)
    is_first_largest = paddle.ones_like(probs, "int64").cumsum(axis=1) - 1 == weights.argmax(axis=1, keepdim=True)
    kept = _keep(kept, is_first_largest | (top_k != 1))
    renormalized = _keep(kept / kept.sum(axis=1, keepdim=True), kept > 0).astype("float32")
    return paddle.where(_limits_row(top_k, probs).expand_as(probs), renormalized, probs)


def min_p_sampling(probs: paddle.Tensor, min_p: paddle.Tensor) -> paddle.Tensor:
    if probs.shape[0] == 0:
        return paddle.empty_like(probs)
    weights = _positive(probs)
    floor = _positive(_positive(_column(min_p)).clip(max=1.0) * weights.max(axis=1, keepdim=True))
    return _keep(weights, weights >= floor)
