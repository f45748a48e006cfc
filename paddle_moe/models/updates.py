"""Writes a trainer's float tensors into a loaded model, under the names that its checkpoint gives them."""

import collections
import functools
from collections.abc import Iterable
from typing import Any, NamedTuple

import paddle

from paddle_moe import copies, places
from paddle_moe.backends.finite import check_finite
from paddle_moe.checkpoints.families import family_of, uses_bias
from paddle_moe.checkpoints.family_rows import STACKED
from paddle_moe.checks import FLOAT_TYPES, check_tensor
from paddle_moe.dispatch import Backend
from paddle_moe.formats import FORMATS
from paddle_moe.layers import expert_writes
from paddle_moe.layers.linear import Linear, quantize_matrix
from paddle_moe.models.config import DecoderConfig
from paddle_moe.models.decoder import Decoder
from paddle_moe.models.parts import Parts, Product, starts_blocks


class _Use(NamedTuple):
    """Where a tensor goes: the path of a layer in the decoder, and its role there."""

    path: str
    role: str
    detail: Any = None


class _Entry(NamedTuple):
    shape: list[int]  # as given
    is_transposed: bool
    uses: list[_Use]


class Updater:
    def __init__(self, settings: dict[str, Any], config: DecoderConfig, parts: Parts) -> None:
        self._settings, self._config, self._parts = settings, config, parts
        self._pieces: dict[str, dict[int, paddle.Tensor]] = {}

    def write(self, decoder: Decoder, pairs: Iterable[tuple[str, paddle.Tensor]]) -> None:
        by_layer: dict[str, list[tuple[_Use, str, paddle.Tensor]]] = collections.defaultdict(list)
        entries = self._entries
        for name, tensor in dict(pairs).items():
            if (entry := entries.get(name)) is None:
                raise ValueError(f"The model has no weight named {name!r}")
            is_row = entry.uses[0].role == "selection bias" and getattr(tensor, "ndim", 1) == 2
            check_tensor(name, tensor, FLOAT_TYPES, [1, *entry.shape] if is_row else entry.shape)
            tensor = tensor if tensor.stop_gradient else tensor.detach()
            for use in entry.uses:
                by_layer[use.path].append((use, name, tensor.mT if entry.is_transposed else tensor))
        try:
            for path, given in by_layer.items():
                layer = decoder.get_sublayer(path)
                layer._load_writes()
                if isinstance(layer, Linear):
                    self._write_linear(layer, path, given)
                elif given[0][0].role == "plain":
                    _write_plain(layer, *given[-1][1:])
                else:
                    self._write_moe(layer, given)
        finally:
            places.synchronize(places.default_place())  # Kernels read their weights before they wait for others.

    def forget_pieces(self) -> None:
        """The update is over, so the pieces that wait for their neighbours will not get them."""
        self._pieces = {}

    def _write_moe(self, layer: Any, given: list[tuple[_Use, str, paddle.Tensor]]) -> None:
        stacks: dict[str, tuple[list, list]] = collections.defaultdict(lambda: ([], []))
        for use, name, tensor in given:
            if use.role == "router":
                expert_writes.write_router(layer, name, _here(tensor))
            elif use.role == "selection bias":
                if uses_bias(self._settings):
                    expert_writes.write_selection_bias(layer, name, _here(tensor))
            else:
                is_down, first, count = use.detail
                stacks[use.role][is_down].append(expert_writes.Matrices(first, count, name, tensor))
        for role, (gate_up, down) in stacks.items():
            expert_writes.write_experts(layer, role == "shared", gate_up, down)

    def _write_linear(self, layer: Linear, path: str, given: list[tuple[_Use, str, paddle.Tensor]]) -> None:
        kind, state, matrices = FORMATS[layer.weight_format], layer._plain_state(), {}
        product: Product = given[0][0].detail[0]
        starts = [sum(len(piece.rows) for piece in product.pieces[:at]) for at in range(len(product.pieces))]
        for use, name, tensor in given:
            at = use.detail[1]
            _, _, rows, columns = product.pieces[at]
            if use.role == "weight":
                matrices[at] = name, _here(tensor[rows.start : rows.stop, columns.start : columns.stop])
            elif product.keeps_bias:
                check_finite(name, tensor)
                copies.write_rows(state["bias"], starts[at], _here(tensor[rows.start : rows.stop]).astype("float32"))
        if len(starts) == 1 or (not kind.has_scales_across(0) and all(starts_blocks(kind, 0, at) for at in starts)):
            for at, (name, matrix) in matrices.items():
                firsts = kind.specs(starts[at], layer.in_features)
                for key, tensor in quantize_matrix(name, matrix, kind.name).items():
                    copies.write_rows(state[key], firsts[key].shape[0] if at else 0, tensor)
        elif matrices:
            whole = self._with_neighbours(layer, path, state, starts, matrices)
            state |= quantize_matrix(" or ".join(name for name, _ in matrices.values()), whole, kind.name)
        for key, tensor in layer._pack(state, Backend(layer.backend)).items():
            copies.write_rows(layer._buffers[key], 0, tensor)

    def _with_neighbours(
        self, layer: Linear, path: str, state: dict[str, paddle.Tensor], starts: list[int], matrices: dict[int, Any]
    ) -> paddle.Tensor:
        """A whole matrix whose pieces share scales. Those that came before are kept until all have."""
        for name, matrix in matrices.values():
            check_finite(name, matrix)
        pieces = self._pieces.pop(path, {}) | {
            at: matrix.astype("float32").clone() for at, (_, matrix) in matrices.items()
        }
        if len(pieces) == len(starts):
            return copies.join_rows([pieces[at] for at in range(len(starts))])
        self._pieces[path], kind = pieces, FORMATS[layer.weight_format]
        whole = kind.dequantize({name: state[name].unsqueeze(0) for name in kind.tensor_names})[0].contiguous()
        for at, piece in pieces.items():
            copies.write_rows(whole, starts[at], piece)
        return whole

    @functools.cached_property
    def _entries(self) -> dict[str, _Entry]:
        config, parts, entries = self._config, self._parts, dict[str, _Entry]()

        def add(name: str, shape: Iterable[int], use: _Use, is_matrix: bool = False) -> None:
            shape, is_transposed = list(shape), is_matrix and parts.layout.in_out
            given = [*shape[:-2], *shape[:-3:-1]] if is_transposed else shape
            entries.setdefault(name, _Entry(given, is_transposed, [])).uses.append(use)

        def add_product(path: str, product: Product) -> None:
            for at, piece in enumerate(product.pieces):
                add(f"{piece.name}.weight", piece.shape, _Use(path, "weight", (product, at)), is_matrix=True)
                if product.has_bias:
                    add(f"{piece.name}.bias", piece.shape[:1], _Use(path, "bias", (product, at)))

        add(parts.embedding, parts.head.shape, _Use("embedding", "plain"))
        add(parts.norm, [config.hidden_size], _Use("norm", "plain"))
        if config.tied_head:  # Under either name it is the embedding's matrix.
            entries[parts.embedding].uses.append(_Use("head", "weight", (parts.head, 0)))
            add("lm_head.weight", parts.head.shape, _Use("head", "weight", (parts.head, 0)))
        else:
            add_product("head", parts.head)
        for index, has_experts in enumerate(config.has_experts):
            for path, (name, size) in parts.norms(index).items():
                add(name, [size], _Use(f"layers.{index}.{path}", "plain"))
            for path, product in parts.products(index).items():
                add_product(f"layers.{index}.{path}", product)
            for name, shape, role, detail in self._moe_names if has_experts else ():
                is_matrix = role != "selection bias"
                add(parts.prefix(index) + name, shape, _Use(f"layers.{index}.mlp", role, detail), is_matrix)
        return entries

    @functools.cached_property
    def _moe_names(self) -> list[tuple[str, list[int], str, Any]]:
        """Those of the family's checkpoints, and those that `transformers` and Paddle give the same weights."""
        family, config = family_of(self._settings), self._config.moe
        count, hidden, width = config.num_experts, config.hidden_size, config.intermediate_size
        names: dict[str, tuple[list[int], str, Any]] = {}
        for name in family.router:
            names[name] = [count, hidden], "router", None
        for name in family.bias:
            names[name] = [count], "selection bias", None
        for gate_up, down in filter(None, (family.stacked, STACKED)):
            names[gate_up] = [count, 2 * width, hidden], "routed", (False, 0, 2 * count)
            names[down] = [count, hidden, width], "routed", (True, 0, count)
        mlps = [(f"experts.{expert}", "routed", expert, width) for expert in range(count)]
        mlps += [(family.shared[0], "shared", 0, config.shared_intermediate_size)] * bool(
            config.shared_intermediate_size
        )
        for mlp, role, expert, own_width in mlps:
            gate, up, down = (f"{mlp}.{projection}.weight" for projection in family.projections)
            names[gate] = [own_width, hidden], role, (False, 2 * expert, 1)
            names[up] = [own_width, hidden], role, (False, 2 * expert + 1, 1)
            names[down] = [hidden, own_width], role, (True, expert, 1)
            if self._parts.layout.in_out:
                names[f"{mlp}.up_gate_proj.weight"] = [2 * own_width, hidden], role, (False, 2 * expert, 2)
        return [(f"{block}.{name}", *rest) for block in {family.block, "mlp"} for name, rest in names.items()]


def _here(tensor: paddle.Tensor) -> paddle.Tensor:
    return places.moved(tensor, places.default_place())


def _write_plain(layer: Any, name: str, tensor: paddle.Tensor) -> None:
    tensor = _here(tensor).astype(layer.weight.dtype)
    check_finite(name, tensor)
    copies.write_rows(layer.weight, 0, tensor)
