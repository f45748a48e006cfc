"""Steps that the references of operators on rows sorted by expert share."""

from collections.abc import Callable

import paddle

from paddle_moe.tensors import indices_along, length_of, place_of, put_rows


def kept(condition: paddle.Tensor, values: paddle.Tensor, otherwise: int) -> paddle.Tensor:
    return paddle.where(condition, values, paddle.full_like(values, otherwise))


def sort_by_expert(ids: paddle.Tensor, num_experts: int) -> list[paddle.Tensor]:
    """Each expert's count, each row's pair, and each pair's row and expert (-1 for none), as int64."""
    ids = ids.astype("int64").flatten()
    valid = (ids >= 0) & (ids < num_experts)
    keys = kept(valid, ids, num_experts)
    experts = paddle.arange(num_experts, dtype="int64", device=place_of(ids))
    counts = (keys.unsqueeze(0) == experts.unsqueeze(1)).astype("int64").sum(axis=1)
    order = paddle.argsort(keys, stable=True)
    return [counts, order, kept(valid, paddle.argsort(order), -1), kept(valid, ids, -1)]


def take_rows(rows: paddle.Tensor, indices: paddle.Tensor) -> paddle.Tensor:
    """Zeros for an index that names no row."""
    indices = indices.astype("int64") + 1
    padded = paddle.concat([paddle.zeros([1, *rows.shape[1:]], rows.dtype, device=place_of(rows)), rows])
    return paddle.gather(padded, kept((indices > 0) & (indices <= length_of(rows, 0)), indices, 0))


def experts_of_rows(rows: paddle.Tensor, ends: paddle.Tensor) -> paddle.Tensor:
    """The number of experts for a row past the last one's end."""
    return (indices_along(rows, 0).unsqueeze(1) >= ends.astype("int64")).astype("int64").sum(axis=1)


def for_each_expert(
    rows: paddle.Tensor,
    experts: paddle.Tensor,
    num_experts: int,
    columns: int,
    function: Callable[[paddle.Tensor, int], paddle.Tensor],
) -> paddle.Tensor:
    output = paddle.zeros([length_of(rows, 0), columns], "float32", device=place_of(rows))
    for expert in range(num_experts):
        chosen = paddle.nonzero(experts == expert).flatten()
        if chosen.shape[0] != 0:
            output = put_rows(output, chosen, function(paddle.gather(rows, chosen), expert))
    return output
