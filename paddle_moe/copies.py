"""Copies within one device that take every dtype, and run at the memory's speed."""

from collections.abc import Sequence

import paddle

from paddle_moe import extension, places


def stack(tensors: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """Tensors of one shape and dtype, and of a multiple of 16 bytes, along a new first axis."""
    if extension.capability(tensors[0]):
        return extension.kernels().stack(tensors)
    return join_rows([tensor.unsqueeze(0) for tensor in tensors])


def join_rows(tensors: Sequence[paddle.Tensor]) -> paddle.Tensor:
    """Tensors of one dtype, end to end along their first axis."""
    with places.as_default(tensors[0].place):
        joined, start = paddle.empty([sum(map(len, tensors)), *tensors[0].shape[1:]], tensors[0].dtype), 0
        for tensor in tensors:
            write_rows(joined, start, tensor)
            start += len(tensor)
    return joined


def write_rows(target: paddle.Tensor, start: int, rows: paddle.Tensor) -> None:
    """Into a contiguous `target`, in place. On a GPU it does not wait."""
    view = target[start : start + rows.shape[0]]
    if view.data_ptr() != rows.data_ptr():
        view.copy_(rows.contiguous(), False)
