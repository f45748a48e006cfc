"""Helpers that work alike on eager tensors and in a static graph, where there are no places, views or strides."""

from collections.abc import Callable

import paddle

# Float32 rows times a transposed matrix that is given as codes and scales. The CPU backend has faster ones.
Product = Callable[[paddle.Tensor, paddle.Tensor, paddle.Tensor], paddle.Tensor]


def place_of(tensor: paddle.Tensor) -> paddle.base.core.Place | None:
    """Where to make a tensor that will meet this one."""
    return tensor.place if isinstance(tensor, paddle.Tensor) else None


def length_of(tensor: paddle.Tensor, axis: int) -> int | paddle.Tensor:
    """An axis's length, as a tensor if the graph leaves it open."""
    return tensor.shape[axis] if tensor.shape[axis] >= 0 else paddle.shape(tensor)[axis]


def round_to(values: paddle.Tensor, dtype: paddle.dtype | str) -> paddle.Tensor:
    return values.astype(dtype).astype("float32")


def exact_rows(x: paddle.Tensor) -> paddle.Tensor:
    """[..., hidden] as float32 [tokens, hidden], which is what the router sees."""
    return (x if x.ndim == 2 else x.flatten(0, -2) if x.ndim > 1 else x.unsqueeze(0)).astype("float32")


def token_rows(x: paddle.Tensor) -> paddle.Tensor:
    """The same with 16-bit values, which is what the experts see."""
    return round_to(exact_rows(x), "bfloat16") if x.dtype == paddle.float32 else exact_rows(x)


def shaped_like(rows: paddle.Tensor, x: paddle.Tensor) -> paddle.Tensor:
    """[tokens, any] with the leading axes of `x`."""
    leading = [length_of(x, axis) for axis in range(x.ndim - 1)]
    return rows if x.ndim == 2 else rows.reshape([*leading, rows.shape[1]])


def indices_along(tensor: paddle.Tensor, axis: int) -> paddle.Tensor:
    return paddle.arange(length_of(tensor, axis), dtype="int64", device=place_of(tensor))


def look_up(table: list, codes: paddle.Tensor) -> paddle.Tensor:
    """The float32 entries, or rows, of `table` that `codes` name."""
    values = paddle.to_tensor(table, "float32", place_of(codes))
    found = paddle.gather(values, codes.flatten().astype("int32"))  # ten times as fast as `index_select`
    return found.reshape([*(length_of(codes, axis) for axis in range(codes.ndim)), *values.shape[1:]])


def append_zero_rows(tensor: paddle.Tensor, count: int | paddle.Tensor) -> paddle.Tensor:
    """`count` more entries on the first axis."""
    return paddle.concat([tensor, paddle.zeros([count, *tensor.shape[1:]], tensor.dtype, device=place_of(tensor))])


def column_major(scales: paddle.Tensor, row_multiple: int) -> paddle.Tensor:
    """The same [..., rows, columns] values, with the columns a multiple of `row_multiple` elements apart."""
    if not isinstance(scales, paddle.Tensor) or scales.size == 0:
        return scales
    *groups, rows, columns = scales.shape
    pitch = rows + -rows % row_multiple
    storage = paddle.zeros([*groups, columns, pitch], scales.dtype, device=scales.place)
    storage[..., :rows] = scales.mT
    return storage.mT[..., :rows, :]


def put_rows(target: paddle.Tensor, indices: paddle.Tensor, rows: paddle.Tensor) -> paddle.Tensor:
    """Eagerly in place, which saves a copy of `target` on each call."""
    return (paddle.scatter_ if isinstance(target, paddle.Tensor) else paddle.scatter)(target, indices, rows)
