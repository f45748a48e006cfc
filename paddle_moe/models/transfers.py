"""Small copies between the host and the device that keep neither of them waiting."""

import itertools
from collections.abc import Callable

import numpy as np
import paddle

from paddle_moe import extension, places
from paddle_moe.checks import dtype_name

Download = Callable[[], np.ndarray]  # Waits for the copy, and for nothing that was launched after it.

# The host waits only when it has to reuse a buffer whose copy has not yet run.
_UPLOADS = 16
_DOWNLOADS = 4  # ids and log-probabilities, of the two steps that are under way


class PinnedTransfers:
    """Copies in the order of the stream, through pinned memory."""

    def __init__(self) -> None:
        self._uploads, self._downloads = (
            itertools.cycle([extension.kernels().Staging() for _ in range(count)]) for count in (_UPLOADS, _DOWNLOADS)
        )

    def upload(self, array: np.ndarray, target: paddle.Tensor) -> None:
        """Fill a contiguous `target` with the bytes of a flat `array`."""
        next(self._uploads).upload(array, target)

    def download(self, tensor: paddle.Tensor) -> Download:
        """A contiguous tensor's values, flat."""
        staging, dtype = next(self._downloads), dtype_name(tensor.dtype)
        staging.download(tensor)
        return lambda: np.frombuffer(staging.read(), dtype)


class BlockingTransfers:
    """The same on devices that have no kernels."""

    def upload(self, array: np.ndarray, target: paddle.Tensor) -> None:
        target.copy_(places.moved(paddle.to_tensor(array, place="cpu"), target.place), True)

    def download(self, tensor: paddle.Tensor) -> Download:
        array = tensor.numpy().ravel()
        return lambda: array
