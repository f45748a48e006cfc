"""Puts a decoder together from a source of weights, a layer at a time."""

from collections.abc import Callable
from typing import Protocol

import paddle

from paddle_moe.formats import TensorSpec
from paddle_moe.layers.embedding import Embedding
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.linear import Linear
from paddle_moe.layers.mlp import MLP
from paddle_moe.layers.plain import PlainLayer
from paddle_moe.layers.rms_norm import RMSNorm
from paddle_moe.models.config import LATENT_NORM_EPS, DecoderConfig
from paddle_moe.models.decoder import Decoder, DecoderLayer
from paddle_moe.models.parts import Parts, Piece, Product
from paddle_moe.models.split import Split


class WeightSource(Protocol):
    """Gives this rank's weights on the default device."""

    parts: Parts

    def vector(self, name: str, size: int) -> paddle.Tensor: ...

    def embedding(self) -> paddle.Tensor: ...

    def head(self) -> Linear: ...

    def linear(self, product: Product) -> Linear: ...

    def matrix(self, piece: Piece) -> paddle.Tensor: ...

    def moe(self, index: int) -> FusedMoE: ...

    def finish_layer(self, index: int) -> None: ...


def assemble(
    source: WeightSource, config: DecoderConfig, split: Split, on_progress: Callable[[int, int], None] | None
) -> Decoder:
    def norm(name: str, size: int) -> RMSNorm:
        eps = LATENT_NORM_EPS if name.endswith("_a_layernorm.weight") else config.norm_eps
        return RMSNorm(size, eps, _state={"weight": source.vector(name, size)})

    def plain(weight: paddle.Tensor) -> PlainLayer:
        return PlainLayer(TensorSpec(weight.shape, weight.dtype), {"weight": weight})

    def report() -> None:
        if on_progress:
            on_progress(len(layers), len(config.has_experts))

    # Load these before the layers, so that converting the largest matrices happens while memory is still free.
    head, final_norm = source.head(), norm(source.parts.norm, config.hidden_size)
    shape = config.vocab_size, config.hidden_size
    embedding = Embedding(*shape, config.embedding_scale, _state={"weight": source.embedding()})
    layers: list[DecoderLayer] = []
    report()
    for index, has_experts in enumerate(config.has_experts):
        norms = {path: norm(*stored) for path, stored in source.parts.norms(index).items()}
        linears = {path: source.linear(product) for path, product in source.parts.products(index).items()}
        others = {path: plain(source.matrix(piece)) for path, piece in source.parts.matrices(index).items()}
        for path, (name, heads) in source.parts.sinks(index).items():
            others[path] = plain(source.vector(name, config.num_heads)[heads.start : heads.stop].clone())
        if has_experts:
            mlp = source.moe(index)
        else:
            mlp = MLP.from_linears(linears.pop("mlp.up_gate_proj"), linears.pop("mlp.down_proj"))
        source.finish_layer(index)
        layers.append(DecoderLayer(config, split, index, mlp=mlp, **norms, **linears, **others))
        report()
    return Decoder(config, embedding, layers, final_norm, head)
