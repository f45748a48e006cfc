"""Tensors as careless callers bring them: views of other memory, and values that mean nothing."""

import numpy as np
import paddle

from tests.equipment.op_checks import to_paddle

LAYOUTS = ("plain", "columns", "unaligned", "transposed", "every other", "rows apart")


def laid_out(array, layout, device):
    """`array` as a view of a larger tensor, which holds NaN or -1 elsewhere."""
    if layout == "plain" or array.size == 0:
        return to_paddle(array, device)
    *leading, width = array.shape
    outer, index = {
        "columns": ((*leading, width + 48), np.s_[..., 16 : 16 + width]),
        "unaligned": ((array.size + 1,), np.s_[1:]),
        "transposed": (array.shape[::-1], ...),
        "every other": ((*leading, 2 * width), np.s_[..., ::2]),
        "rows apart": ((len(array), 2, *array.shape[1:]), np.s_[:, 1]),
    }[layout]
    storage = np.full(np.prod(outer) * array.itemsize, 255, np.uint8).view(array.dtype)
    view = storage.reshape(outer)[index]
    view = view.T if layout == "transposed" else view.reshape(array.shape)
    view[...] = array
    strides = [stride // array.itemsize for stride in view.strides]
    return paddle.as_strided(to_paddle(storage, device), array.shape, strides, view.ctypes.data - storage.ctypes.data)


def spoiled(array, generator):
    """Ids, counts and offsets become small, negative or huge; anything else becomes random bits."""
    if array.dtype not in (np.int32, np.int64):
        return generator.integers(0, 256, array.nbytes, np.uint8).view(array.dtype).reshape(array.shape)
    limits = np.iinfo(array.dtype)
    extremes = [limits.min, limits.max, limits.max - 100, limits.max // 2, limits.max // 2 + 1, -1, -2, 1 << 24]
    choices = (
        array,
        generator.choice(extremes, array.shape),
        generator.integers(-2, 2 * min(abs(int(array.max(initial=0))), 1 << 20) + 2, array.shape),
    )
    return np.choose(generator.integers(3, size=array.shape), choices).astype(array.dtype)


def spoil_some(tensors, generator):
    """Each tensor may be spoiled, so that sound ones lead a kernel on to the others."""
    return {name: spoiled(array, generator) for name, array in tensors.items() if generator.random() < 0.6}
