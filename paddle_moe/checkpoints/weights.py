"""What the readers need of a checkpoint's files, or of a block in memory."""

import contextlib
from collections.abc import Collection, Iterator
from typing import Any, Protocol

import paddle


class Weights(Protocol):
    """Named tensors and a model's settings."""

    source: str
    settings: dict[str, Any]
    in_out: bool  # whether matrices are known to be [in, out]

    @property
    def names(self) -> Collection[str]: ...

    def names_under(self, prefix: str) -> Collection[str]: ...

    def where(self, name: str | None = None) -> str: ...

    def read(self, name: str) -> paddle.Tensor: ...

    def release(self) -> None: ...


@contextlib.contextmanager
def blaming_settings(weights: Weights) -> Iterator[None]:
    try:
        yield
    except (TypeError, ValueError) as error:
        raise ValueError(f"{weights.where()}: {error}") from error
