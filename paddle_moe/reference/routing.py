"""Top-k routing. Ties go to the lower index, and a merit (score plus bias) that is not finite counts as -infinity."""

import math

import paddle
import paddle.nn.functional as F

_LEAST_NORMAL = 2.0**-126


def _comparable(merits: paddle.Tensor) -> paddle.Tensor:
    return paddle.where(paddle.isfinite(merits), merits, paddle.full_like(merits, -math.inf))


def _softplus(logits: paddle.Tensor) -> paddle.Tensor:
    return logits.clip(min=0) + paddle.log1p(paddle.exp(-logits.abs()))


def _order(merits: paddle.Tensor) -> paddle.Tensor:
    # `topk` breaks ties arbitrarily.
    return paddle.argsort(-merits, axis=-1, stable=True)


def _keep_best_groups(
    merits: paddle.Tensor, num_groups: int, top_groups: int, by_best: bool = False
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The merits with -infinity outside the best groups, and whether each row has enough groups with a finite score."""
    num_experts = merits.shape[1]
    groups = merits.reshape([0, num_groups, num_experts // num_groups])
    ascending = paddle.sort(groups, axis=-1)
    group_scores = _comparable(ascending[:, :, -1] if by_best else ascending[:, :, -1] + ascending[:, :, -2])
    kept = paddle.argsort(_order(group_scores), axis=-1) < top_groups
    groups = paddle.where(kept.unsqueeze(-1), groups, paddle.full_like(groups, -math.inf))
    enough = paddle.isfinite(group_scores).astype("int32").sum(axis=-1, keepdim=True) >= top_groups
    return groups.reshape([0, num_experts]), enough


def _sum_in_pairs(columns: list[paddle.Tensor]) -> paddle.Tensor:
    """The kernel's order of addition."""
    if len(columns) == 1:
        return columns[0]
    half = 1 << (len(columns) - 1).bit_length() - 1
    return _sum_in_pairs(columns[:half]) + _sum_in_pairs(columns[half:])


def _scores(logits: paddle.Tensor, scoring: str) -> paddle.Tensor:
    if scoring != "softmax":
        return F.sigmoid(logits) if scoring == "sigmoid" else _softplus(logits).sqrt()
    # Paddle's own softmax floors its exponents at -64 on the CPU.
    powers = paddle.exp(logits - logits.max(axis=-1, keepdim=True))
    return powers / powers.sum(axis=-1, keepdim=True)


def _weights(
    scores: paddle.Tensor, ids: paddle.Tensor, scoring: str, renormalize: bool, scaling_factor: float
) -> paddle.Tensor:
    weights = paddle.take_along_axis(scores, ids, axis=1, broadcast=False)
    if renormalize:
        total = _sum_in_pairs(paddle.split(weights, ids.shape[1], axis=1))
        weights = weights / (total.clip(min=_LEAST_NORMAL) if scoring == "softmax" else total + 1e-20)
    return weights * scaling_factor


def _choose(
    scores: paddle.Tensor,
    merits: paddle.Tensor,
    top_k: int,
    scoring: str,
    renormalize: bool,
    groups: tuple[int, int] | tuple[int, int, bool] | None,
    scaling_factor: float,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    if scores.shape[0] == 0:
        return scores[:, :top_k].astype("int64"), scores[:, :top_k]
    merits = _comparable(merits)
    if groups is not None:
        merits, enough = _keep_best_groups(merits, *groups)
    ids = _order(merits)[:, :top_k]
    weights = _weights(scores, ids, scoring, renormalize, scaling_factor)
    if groups is not None:
        ids = paddle.where(enough, ids, paddle.ones_like(ids).cumsum(axis=1) - 1)
        weights = paddle.where(enough, weights, paddle.full_like(weights, 1 / top_k))
    return ids, weights


def route(
    logits: paddle.Tensor,
    bias: paddle.Tensor | None,
    top_k: int,
    scoring: str,
    renormalize: bool,
    num_groups: int,
    top_groups: int,
    scaling_factor: float,
    group_scoring: str = "best_two",
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The int64 ids and float32 weights, each [tokens, top_k], for float32 `logits` [tokens, experts]."""
    scores = _scores(logits, scoring)
    groups = (num_groups, top_groups, group_scoring == "best") if num_groups > 1 else None
    merits = scores if bias is None else scores + bias
    return _choose(scores, merits, top_k, scoring, renormalize, groups, scaling_factor)


def hash_route(
    logits: paddle.Tensor,
    table: paddle.Tensor,
    token_ids: paddle.Tensor,
    scoring: str,
    renormalize: bool,
    scaling_factor: float,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The rows of `table` that int64 `token_ids` name, and their weights. Another id gets experts -1 and weights 0."""
    if logits.shape[0] == 0:
        return table[:0], paddle.zeros([0, table.shape[1]], "float32")
    rows = token_ids.clip(0, table.shape[0] - 1)
    ids, is_known = paddle.gather(table, rows), (rows == token_ids).unsqueeze(1)
    weights = _weights(_scores(logits, scoring), ids, scoring, renormalize, scaling_factor).astype("float32")
    return (ids + 1) * is_known.astype("int64") - 1, paddle.where(is_known, weights, paddle.zeros_like(weights))


def softmax_topk(
    logits: paddle.Tensor, bias: paddle.Tensor | None, top_k: int, renormalize: bool
) -> list[paddle.Tensor]:
    return list(route(logits.flatten(0, -2), bias, top_k, "softmax", renormalize, 1, 1, 1.0))


def grouped_topk(
    first: paddle.Tensor,
    second: paddle.Tensor,
    from_logits: bool,
    num_groups: int,
    top_groups: int,
    top_k: int,
    renormalize: bool,
    scaling_factor: float,
) -> list[paddle.Tensor]:
    """Dense weights, weights and ids, from logits and a bias or else from scores and merits."""
    scores = F.sigmoid(first) if from_logits else first
    merits = scores + second if from_logits else second
    ids, weights = _choose(scores, merits, top_k, "sigmoid", renormalize, (num_groups, top_groups), scaling_factor)
    dense = paddle.zeros_like(scores)
    if scores.shape[0] != 0:
        dense = paddle.put_along_axis(dense, ids, weights, axis=1, broadcast=False)
    return [dense, weights, ids]
