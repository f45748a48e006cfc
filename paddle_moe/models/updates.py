"""Writes a trainer's float tensors into a loaded model, under the names that its checkpoint gives them."""

import functools
from typing import Any

import paddle

from paddle_moe import copies, places
from paddle_moe.backends.finite import check_finite
from paddle_moe.checkpoints.families import family_of
from paddle_moe.dispatch import Backend
from paddle_moe.formats import FORMATS
from paddle_moe.layers.linear import Linear, quantize_matrix
from paddle_moe.layers.updates import Given, Pairs, Use, WeightNames, here, write_moe
from paddle_moe.models.config import DecoderConfig
from paddle_moe.models.decoder import Decoder
from paddle_moe.models.parts import Parts, Product, starts_blocks

# By the role of a layer's first tensor. The experts come first, so that the GPU quantises them while the host goes on.
_TURNS = {"weight": 1, "bias": 1, "plain": 2}


class Updater:
    def __init__(self, settings: dict[str, Any], config: DecoderConfig, parts: Parts) -> None:
        self._settings, self._config, self._parts = settings, config, parts
        self._pieces: dict[str, dict[int, paddle.Tensor]] = {}

    def write(self, decoder: Decoder, pairs: Pairs) -> None:
        by_layer = self._names.by_layer(pairs)
        try:
            for path, given in sorted(by_layer.items(), key=lambda item: _TURNS.get(item[1][0][0].role, 0)):
                layer = decoder.get_sublayer(path)
                layer._load_writes()
                if isinstance(layer, Linear):
                    self._write_linear(layer, path, given)
                elif given[0][0].role == "plain":
                    _write_plain(layer, *given[-1])
                else:
                    write_moe(layer, given)
        finally:
            # Kernels read their weights without waiting for earlier kernels.
            places.synchronize(places.default_place())

    def forget_pieces(self) -> None:
        """End the update: drop the saved parts of joined matrices whose other parts never came."""
        self._pieces = {}

    def _write_linear(self, layer: Linear, path: str, given: Given) -> None:
        kind, state, matrices = FORMATS[layer.weight_format], layer._plain_state(), {}
        product: Product = given[0][0].detail[0]
        starts = [sum(len(piece.rows) for piece in product.pieces[:at]) for at in range(len(product.pieces))]
        for use, _, tensor in given:
            at = use.detail[1]
            _, _, rows, columns = product.pieces[at]
            if use.role == "weight":
                matrices[at] = here(tensor[rows.start : rows.stop, columns.start : columns.stop])
            elif product.keeps_bias:
                copies.write_rows(state["bias"], starts[at], here(tensor[rows.start : rows.stop]).astype("float32"))
        if len(starts) == 1 or (not kind.has_scales_across(0) and all(starts_blocks(kind, 0, at) for at in starts)):
            for at, matrix in matrices.items():
                firsts = kind.specs(starts[at], layer.in_features)
                for key, tensor in quantize_matrix(matrix, kind.name).items():
                    copies.write_rows(state[key], firsts[key].shape[0] if at else 0, tensor)
        elif matrices:
            whole = self._with_neighbours(layer, path, state, starts, matrices)
            state |= quantize_matrix(whole, kind.name)
        for key, tensor in layer._pack(state, Backend(layer.backend)).items():
            copies.write_rows(layer._buffers[key], 0, tensor)

    def _with_neighbours(
        self, layer: Linear, path: str, state: dict[str, paddle.Tensor], starts: list[int], matrices: dict[int, Any]
    ) -> paddle.Tensor:
        """The whole of a matrix whose parts share scales. Parts from earlier calls are kept until all have come."""
        pieces = self._pieces.pop(path, {}) | {at: matrix.astype("float32").clone() for at, matrix in matrices.items()}
        if len(pieces) == len(starts):
            return copies.join_rows([pieces[at] for at in range(len(starts))])
        self._pieces[path], kind = pieces, FORMATS[layer.weight_format]
        whole = kind.dequantize({name: state[name].unsqueeze(0) for name in kind.tensor_names})[0].contiguous()
        for at, piece in pieces.items():
            copies.write_rows(whole, starts[at], piece)
        return whole

    @functools.cached_property
    def _names(self) -> WeightNames:
        config, parts, names = self._config, self._parts, WeightNames(self._parts.layout.in_out)
        add = names.add

        def add_product(path: str, product: Product) -> None:
            for at, piece in enumerate(product.pieces):
                add(f"{piece.name}.weight", piece.shape, Use(path, "weight", (product, at)), is_matrix=True)
                if product.has_bias:
                    add(f"{piece.name}.bias", piece.shape[:1], Use(path, "bias", (product, at)))

        add(parts.embedding, parts.head.shape, Use("embedding", "plain"))
        add(parts.norm, [config.hidden_size], Use("norm", "plain"))
        if config.tied_head:  # Under either name it is the embedding's matrix.
            add(parts.embedding, parts.head.shape, Use("head", "weight", (parts.head, 0)))
            add("lm_head.weight", parts.head.shape, Use("head", "weight", (parts.head, 0)))
        else:
            add_product("head", parts.head)
        for index, has_experts in enumerate(config.has_experts):
            for path, (name, size) in parts.norms(index).items():
                add(name, [size], Use(f"layers.{index}.{path}", "plain"))
            for path, product in parts.products(index).items():
                add_product(f"layers.{index}.{path}", product)
            for path, piece in parts.matrices(index).items():
                use = Use(f"layers.{index}.{path}", "plain", piece.rows)
                add(f"{piece.name}.weight", piece.shape, use, is_matrix=True)
            for path, (name, heads) in parts.sinks(index).items():
                add(name, [config.num_heads], Use(f"layers.{index}.{path}", "plain", heads))
            for block in {family_of(self._settings).block, "mlp"} if has_experts else ():
                names.add_moe(f"{parts.prefix(index)}{block}.", f"layers.{index}.mlp", self._settings, config.moe)
        return names


def _write_plain(layer: Any, use: Use, name: str, tensor: paddle.Tensor) -> None:
    rows = use.detail  # this rank's, if it has not all
    values = here(tensor if rows is None else tensor[rows.start : rows.stop]).astype(layer.weight.dtype)
    if values.dtype not in (tensor.dtype, paddle.float32):  # The narrower dtype may have overflowed.
        check_finite(name, values)
    copies.write_rows(layer.weight, 0, values)
