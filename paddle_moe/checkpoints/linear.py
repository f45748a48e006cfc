"""Finds the tensors of one matrix in a checkpoint, and reads them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence
from typing import NamedTuple

import paddle

from paddle_moe.checkpoints.encodings import KNOWN, Encoding, Part
from paddle_moe.checkpoints.matrix import Matrix, grid
from paddle_moe.checkpoints.methods import encodings_of
from paddle_moe.checkpoints.weights import Weights, blaming_settings
from paddle_moe.checks import FLOAT_TYPES, FP8, dtype_name

_BOOKKEEPING = (".expert_usage", ".weight_shape")
# These sit beside a projection but are not part of its weight: its bias, and the scales of an FP8 KV cache.
_NOT_WEIGHTS = ("bias", "k_scale", "v_scale", "q_scale", "kv_scale")


def read_checked(
    weights: Weights, name: str, dtypes: Collection[paddle.dtype], *shapes: Sequence[int]
) -> paddle.Tensor:
    """A tensor that has one of `dtypes` and, if any are given, one of `shapes`."""
    if name not in weights.names:
        raise ValueError(f"{weights.source} has no tensor {name}")
    tensor, where = weights.read(name), f"{weights.where(name)}: {name}"
    if tensor.dtype not in dtypes:
        raise ValueError(
            f"{where} must be {' or '.join(map(dtype_name, dtypes))}, not {dtype_name(tensor.dtype)}: "
            f"weights must be {KNOWN}"
        )
    if shapes and tensor.shape not in shapes:
        raise ValueError(f"{where} has shape {list(tensor.shape)}, but the config implies {shapes[0]}")
    return tensor


def refuse_strangers(weights: Weights, names: Collection[str]) -> None:
    """Refuse any tensor that was not read, such as a bias, an adapter or an extra expert: it may change the result."""
    for name in sorted(names):
        if not name.endswith(_BOOKKEEPING) and not _is_idle_bias(weights, name):
            raise ValueError(
                f"{weights.where(name)}: {name} has no place in the layer that the config describes, "
                f"whose weights must be {KNOWN}"
            )


def _is_idle_bias(weights: Weights, name: str) -> bool:
    """Many GPTQ checkpoints have a bias of zeros beside every matrix that had none."""
    if not name.endswith(".bias") or f"{name.removesuffix('bias')}qweight" not in weights.names:
        return False
    return not read_checked(weights, name, FLOAT_TYPES).numpy().any()


class Source(NamedTuple):
    """The stored tensor that holds one part of a matrix."""

    name: str
    in_out: bool
    count_stacked: int | None = None  # the number of matrices, if the tensor stacks several
    half: int | None = None  # which half of its rows, if it joins gate and up
    interleaved: bool = False  # whether the halves are every other row


class StoredMatrix:
    """A matrix of `shape` [out, in]. Where it is one of a stack, the methods take its index.

    Attributes:
        names: Of its tensors.
    """

    def __init__(
        self, weights: Weights, encoding: Encoding, sources: dict[str, Source], shape: tuple[int, int]
    ) -> None:
        self._weights, self._encoding, self._sources, self._shape = weights, encoding, sources, shape
        self.names = {source.name for source in sources.values()}

    @classmethod
    def find(
        cls,
        weights: Weights,
        encodings: Sequence[Encoding],
        locate: Callable[[str], Source | None],
        shape: tuple[int, int],
    ) -> "StoredMatrix | None":
        """Find the matrix in the encoding that explains most of its tensors. `locate` finds a tensor by its suffix."""
        locate = functools.cache(locate)
        whole = [encoding for encoding in encodings if all(locate(part.suffix) for part in encoding.parts)]
        most, candidates = max((len(encoding.parts) for encoding in whole), default=0), []
        for encoding in whole:
            if len(encoding.parts) == most:
                suffixes = [part.suffix for part in (*encoding.parts, encoding.input_scale) if part]
                sources = {suffix: found for suffix in (*suffixes, *encoding.unused) if (found := locate(suffix))}
                candidates.append(cls(weights, encoding, sources, shape))
        if len(candidates) < 2:
            return next(iter(candidates), None)
        best = max(candidates, key=cls._count_fitting)
        for part in best._encoding.parts:
            best._read_checked(part)
        return best

    @property
    def kind(self) -> str:
        return self._encoding.kind

    def read(self, index: int | None = None) -> Matrix:
        """Read the matrix. Its codes are views of the stored tensors."""
        parts = self._encoding.parts
        stored = [self._read(part, index) for part in parts]
        with self._blaming(parts[0]):
            tensors = self._encoding.assemble(self._shape, *stored)
        return Matrix(self._where(parts[0]), self.kind, self._shape, tensors)

    @property
    def is_calibrated(self) -> bool:
        part = self._encoding.input_scale
        return part is not None and part.suffix in self._sources

    def input_scale(self, index: int | None = None) -> float:
        """amax / 2688 of a calibrated matrix's input."""
        assert self._encoding.input_scale
        return self._read(self._encoding.input_scale, index).item()

    def _where(self, part: Part) -> str:
        name = self._sources[part.suffix].name
        return f"{self._weights.where(name)}: {name}"

    @contextlib.contextmanager
    def _blaming(self, part: Part) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise ValueError(f"{self._where(part)} {error}") from error

    def _is_in_out(self, part: Part) -> bool:
        return self._sources[part.suffix].in_out != part.transposed and not part.tiled

    def _grid(self, part: Part) -> list[int]:
        rows, columns = self._shape
        return grid((rows if self._sources[part.suffix].half is None else 2 * rows, columns), part.cell)

    def _shapes(self, part: Part) -> list[list[int]]:
        source, entries = self._sources[part.suffix], self._grid(part)
        shapes = [entries[::-1] if self._is_in_out(part) else entries]
        if part.run:
            shapes = [[entries[0], entries[1] // part.run, part.run]]
        if None in part.cell:  # Tools may leave out any axis along which a single entry covers the whole matrix.
            shapes += [[size for size, step in zip(entries, part.cell, strict=True) if step], [max(entries)]]
        return [[source.count_stacked, *shape] for shape in shapes] if source.count_stacked else shapes

    def _count_fitting(self) -> int:
        """How many of its tensors' dtypes and shapes are right, before the first that is not."""
        facts = []
        for part in self._encoding.parts:
            tensor = self._weights.read(self._sources[part.suffix].name)
            facts += [tensor.dtype in part.dtypes, tensor.shape in self._shapes(part)]
        return [*facts, False].index(False)

    def _read_checked(self, part: Part) -> paddle.Tensor:
        source, rows, step = self._sources[part.suffix], self._shape[0], part.cell[0]
        if source.half is not None and step and rows % step:
            raise ValueError(
                f"{self._where(part)} joins gate and up, so their width must be a multiple of {step}, not {rows}"
            )
        return read_checked(self._weights, source.name, part.dtypes, *self._shapes(part))

    def _read(self, part: Part, index: int | None) -> paddle.Tensor:
        source, rows, step = self._sources[part.suffix], self._shape[0], part.cell[0]
        stored = self._read_checked(part)
        tensor = stored.view("uint8") if stored.dtype in (FP8, paddle.int8) else stored  # Paddle has more ops for it.
        tensor = tensor[index] if source.count_stacked else tensor
        if None in part.cell or part.run:
            tensor = tensor.reshape(self._grid(part))
        elif self._is_in_out(part):
            tensor = tensor.T
        if source.half is not None and step and source.interleaved:
            if step > 1 or part.tiled:
                raise ValueError(f"{self._where(part)} covers several rows, but gate and up rows are interleaved")
            tensor = tensor[source.half :: 2]
        elif source.half is not None and step:
            tensor = tensor[source.half * rows // step : (source.half + 1) * rows // step]
        with self._blaming(part):
            return part.convert(tensor, stored.dtype)


def read_linear(weights: Weights, name: str, shape: Sequence[int], in_out: bool = False) -> Matrix:
    """The weight of a linear layer, in the kind of numbers that it is stored in. Its bias is left to the caller.

    Args:
        name: The layer's, such as "model.layers.0.self_attn.q_proj".
        shape: [out, in], as the config implies.
        in_out: Whether the checkpoint is in Paddle's layout. The result is [out, in] either way.
    """
    with blaming_settings(weights):
        encodings = encodings_of(weights.settings)
    sources = {full.removeprefix(f"{name}."): Source(full, in_out) for full in weights.names_under(f"{name}.")}
    if not sources:
        raise ValueError(f"{weights.source} has no tensor {name}.weight")
    stored = StoredMatrix.find(weights, encodings, sources.get, (shape[0], shape[1]))
    if not stored:
        raise ValueError(f"{weights.source}: {name} holds {', '.join(sorted(sources))}, but weights must be {KNOWN}")
    refuse_strangers(weights, {sources[suffix].name for suffix in sources if suffix not in _NOT_WEIGHTS} - stored.names)
    return stored.read()
