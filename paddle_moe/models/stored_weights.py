"""A model's weights from a checkpoint. The files are unmapped after each layer, so the host never holds more."""

import contextlib

import paddle

from paddle_moe import copies, places
from paddle_moe.checkpoints import CheckpointFiles, Matrix, StoredLayer, read_linear
from paddle_moe.checkpoints.files import _read_json
from paddle_moe.checkpoints.layer import moe_blocks
from paddle_moe.checkpoints.linear import read_checked, refuse_strangers
from paddle_moe.checks import FLOAT_TYPES
from paddle_moe.formats import FORMATS
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.linear import LINEAR_FORMATS, Linear
from paddle_moe.models.config import DecoderConfig
from paddle_moe.models.parts import Layout, Parts, Piece, Product, starts_blocks
from paddle_moe.models.split import Split
from paddle_moe.parallel.shard import Shard

# These tensors are not needed: RoPE is computed from the config, and the cache is bf16.
_UNUSED = (".inv_freq", ".k_scale", ".v_scale", ".q_scale", ".kv_scale")


class StoredWeights:
    def __init__(
        self,
        files: CheckpointFiles,
        config: DecoderConfig,
        split: Split,
        weight_format: str | None,
        dense_format: str | None,
    ) -> None:
        self._files, self._config, self._split = files, config, split
        self._weight_format, self._dense_format = weight_format, dense_format
        self._blocks = moe_blocks(files)
        for index, has_experts in enumerate(config.has_experts):
            if has_experts != (index in self._blocks):
                stored, wanted = ("no", "some") if has_experts else ("a", "none")
                raise ValueError(f"{files.source}: layer {index} has {stored} router, but the config implies {wanted}")
        self.parts = Parts(config, split, self._find_layout())
        self._taken: set[str] = set()

    def vector(self, name: str, size: int) -> paddle.Tensor:
        return _owned(self._read(name, [size]).astype("float32"))

    def embedding(self) -> paddle.Tensor:
        shape = [self._config.vocab_size, self._config.hidden_size]
        return _owned(self._read(self.parts.embedding, shape).astype("bfloat16"))

    def head(self) -> Linear:
        # Like `transformers`, prefer a stored head even if the config says that it is tied.
        is_stored = "lm_head.weight" in self._files.names and not self.parts.layout.in_out
        if is_stored or not self._config.tied_head:
            return self.linear(self.parts.head)
        weight = self._read(self.parts.embedding, list(self.parts.head.shape))
        weight = places.moved(weight, places.default_place())
        return Linear.from_weights(weight, weight_format=self._dense_format or "bf16")

    def linear(self, product: Product) -> Linear:
        pieces = product.pieces
        matrices = [self._read_matrix(piece) for piece in pieces]
        bias = None
        if product.has_bias:
            parts = [self._read(f"{name}.bias", [shape[0]])[rows.start : rows.stop] for name, shape, rows, _ in pieces]
            bias = _owned(paddle.concat([part.astype("float32") for part in parts])) if product.keeps_bias else None
        kind = matrices[0].kind
        if kind != "bf16" and self._dense_format in (None, kind) and (state := _joined_codes(pieces, matrices)):
            state |= {} if bias is None else {"bias": bias}
            return Linear(*product.shape[::-1], kind, bias_attr=bias is not None, _state=state)
        floats = [_floats(piece, matrix) for piece, matrix in zip(pieces, matrices, strict=True)]
        if len({each.dtype for each in floats}) > 1:
            floats = [each.astype("float32") for each in floats]
        weight = copies.join_rows(floats) if len(floats) > 1 else floats[0]
        return Linear.from_weights(weight, bias, self._dense_format or "bf16")

    def matrix(self, piece: Piece) -> paddle.Tensor:
        return _owned(_floats(piece, self._read_matrix(piece)).astype("bfloat16").contiguous())

    def moe(self, index: int) -> FusedMoE:
        stored = StoredLayer(self._files, self._blocks[index])
        self._taken.update(stored.block.names)
        shard = Shard.of(stored.config, self._split.group, self._split.parallel)
        return FusedMoE._from_stored(stored, self._weight_format, "auto", shard)

    def finish_layer(self, index: int) -> None:
        names = [*self._files.names_under(self.parts.prefix(index)), *self._files.names_under("lm_head.bias")]
        refuse_strangers(
            self._files, [name for name in names if name not in self._taken and not name.endswith(_UNUSED)]
        )
        self._files.release()

    def _read(self, name: str, shape: list[int]) -> paddle.Tensor:
        self._taken.add(name)
        return read_checked(self._files, name, FLOAT_TYPES, shape)

    def _read_matrix(self, piece: Piece) -> Matrix:
        self._taken.update(set(self._files.names_under(f"{piece.name}.")) - {f"{piece.name}.bias"})
        return read_linear(self._files, piece.name, piece.shape, self.parts.layout.in_out)

    def _find_layout(self) -> Layout:
        files, prefix = self._files, next(iter(self._blocks.values()))
        root = prefix.partition("layers.")[0]
        joins_qkv = bool(files.names_under(f"{root}layers.0.self_attn.qkv_proj."))
        joins_gate_up = any(".mlp.up_gate_proj." in name for name in files.names)
        return Layout(root, StoredLayer(files, prefix).block.has_paddle_layout, joins_qkv, joins_gate_up)


def _owned(tensor: paddle.Tensor) -> paddle.Tensor:
    """On the default device, and no longer a view of a file."""
    tensor = places.moved(tensor, places.default_place())
    return tensor.clone() if tensor.place.is_cpu_place() else tensor


def _floats(piece: Piece, matrix: Matrix) -> paddle.Tensor:
    if matrix.kind == "bf16":
        return matrix.cut(0, piece.rows).cut(1, piece.columns).load().tensors[0]
    return matrix.load().decode()[piece.rows.start : piece.rows.stop, piece.columns.start : piece.columns.stop]


def _joined_codes(pieces: list[Piece], matrices: list[Matrix]) -> dict[str, paddle.Tensor] | None:
    """The pieces' codes and scales as one matrix, if one can hold them as they are."""
    kind = matrices[0].kind
    if kind not in LINEAR_FORMATS or any(matrix.kind != kind for matrix in matrices):
        return None
    weight_format = FORMATS[kind]
    rows = [piece.rows.start for piece in pieces] + [len(piece.rows) for piece in pieces[:-1]]
    cuts = [(0, row) for row in rows] + [(1, pieces[0].columns.start)]
    if not all(starts_blocks(weight_format, *cut) for cut in cuts):
        return None
    cut = [each.cut(0, piece.rows).cut(1, piece.columns).load() for piece, each in zip(pieces, matrices, strict=True)]
    state = {}
    for at, (name, spec) in enumerate(weight_format.specs(0, cut[0].shape[1]).items()):
        tensors = [matrix.tensors[at].reshape([-1, *spec.shape[1:]]) for matrix in cut]
        if spec.shape[0] and any(tensor.tolist() != tensors[0].tolist() for tensor in tensors):
            return None  # One scale spans all rows, and the pieces' differ.
        state[name] = copies.join_rows(tensors[:1] if spec.shape[0] else tensors)
    return state


def end_ids_of(files: CheckpointFiles) -> frozenset[int]:
    """Those of config.json and of generation_config.json. Chat models often list the end of a turn only there."""
    configs = {"config.json": files.settings}
    with contextlib.suppress(FileNotFoundError):
        configs["generation_config.json"] = _read_json(files.require("generation_config.json"))
    end_ids: set[int] = set()
    for name, settings in configs.items():
        given = settings.get("eos_token_id")
        listed = [] if given is None else given if isinstance(given, list) else [given]
        if not all(type(each) is int for each in listed):
            raise ValueError(f"{files.source}/{name}: eos_token_id must be an id or a list of ids, not {given!r}")
        end_ids.update(listed)
    return frozenset(end_ids)
