"""The one decoder that every family runs."""

from typing import Any, NamedTuple

import paddle
from paddle import Tensor

from paddle_moe import ops
from paddle_moe.layers.embedding import Embedding
from paddle_moe.layers.fused_moe import FusedMoE
from paddle_moe.layers.latent_attention import LatentAttention
from paddle_moe.layers.linear import Linear
from paddle_moe.layers.mlp import MLP
from paddle_moe.layers.paged_attention import PagedAttention
from paddle_moe.layers.plain import PlainLayer
from paddle_moe.layers.rms_norm import RMSNorm
from paddle_moe.models.cache import Caches
from paddle_moe.models.config import LATENT_NORM_EPS, DecoderConfig
from paddle_moe.models.split import Split
from paddle_moe.parallel import collectives
from paddle_moe.reference.latent import ROW_DIM


class Batch(NamedTuple):
    """Where a step's tokens belong. The first four are `PagedAttention`'s arguments."""

    block_tables: Tensor
    cu_seqlens_q: Tensor
    seq_lens_decoder: Tensor
    rotary_embs: Tensor
    max_seqlen_q: int
    live_rows: Tensor | None = None  # if the last tokens are padding


def _attention_of(config: DecoderConfig, split: Split, index: int) -> PagedAttention | LatentAttention:
    common: dict[str, Any] = {"rope_style": config.rope_style, "softmax_scale": config.softmax_scale}
    if config.is_latent:
        return LatentAttention(len(split.heads), kv_norm_eps=LATENT_NORM_EPS, **common)
    return PagedAttention(
        *(len(split.heads), len(split.kv_heads), config.head_dim),
        rotary_dim=config.rope.rotary_dim,
        sliding_window=config.sliding_window if config.slides[index] else None,
        qk_norm_eps=config.norm_eps if config.qk_norm else None,
        **common,
    )


class DecoderLayer(paddle.nn.Layer):
    def __init__(
        self,
        config: DecoderConfig,
        split: Split,
        index: int,
        *,
        attention_norm: RMSNorm,
        qkv_proj: Linear,
        q_norm: RMSNorm | None = None,
        k_norm: RMSNorm | None = None,
        q_b_proj: Linear | None = None,
        kv_norm: RMSNorm | None = None,
        kv_b_proj: PlainLayer | None = None,
        sinks: PlainLayer | None = None,
        o_proj: Linear,
        mlp_norm: RMSNorm,
        mlp: FusedMoE | MLP,
    ) -> None:
        super().__init__()
        self.attention_norm, self.qkv_proj, self.q_norm, self.k_norm = attention_norm, qkv_proj, q_norm, k_norm
        self.q_b_proj, self.kv_norm, self.kv_b_proj, self.sinks = q_b_proj, kv_norm, kv_b_proj, sinks
        self.attention = _attention_of(config, split, index)
        self.o_proj, self.mlp_norm, self.mlp = o_proj, mlp_norm, mlp
        self._split, self._scale = split, config.residual_scale
        self._mlp_is_whole = len(split.dense_width) == config.dense_width
        for part in q_b_proj or qkv_proj, kv_b_proj, sinks, o_proj, *(() if self._mlp_is_whole else mlp.children()):
            if part is not None:
                part._split_over = split.group

    def forward(self, h: Tensor, caches: list[Tensor], batch: Batch, kept_rows: Tensor | None) -> Tensor:
        """After attention, only `kept_rows` are computed."""
        split, attended = self._split, self._attend(h, caches, batch)
        if kept_rows is not None:
            attended, h = (ops.shuffle_rows(x, kept_rows, [len(kept_rows), x.shape[1]]) for x in (attended, h))
        h = self._sum(self.o_proj(attended, residual=h if split.is_first else None, scale=self._scale))
        mlp, norm = self.mlp, self.mlp_norm
        if isinstance(mlp, MLP):
            if self._mlp_is_whole:
                return mlp(h, norm=norm, residual=h, scale=self._scale)
            return self._sum(mlp(h, norm=norm, residual=h if split.is_first else None, scale=self._scale))
        if split.parallel == "expert":
            return self._across_experts(h)
        return mlp(h, norm=norm, residual=h, scale=self._scale, live_rows=batch.live_rows)

    def _attend(self, h: Tensor, caches: list[Tensor], batch: Batch) -> Tensor:
        q_norm, k_norm = self.q_norm, self.k_norm
        if self.kv_b_proj is None or self.kv_norm is None:
            return self.attention(
                *(h, *caches, *batch[:4]),
                projection=self.qkv_proj,
                norm=self.attention_norm,
                max_seqlen_q=batch.max_seqlen_q,
                q_norm_weight=None if q_norm is None else q_norm.weight,
                k_norm_weight=None if k_norm is None else k_norm.weight,
                sinks=None if self.sinks is None else self.sinks.weight,
            )
        qkv = self.qkv_proj(h, norm=self.attention_norm)
        q, kv = qkv[:, :-ROW_DIM], qkv[:, -ROW_DIM:]
        q = q if self.q_b_proj is None else self.q_b_proj(q, norm=q_norm)
        return self.attention(
            q, kv, *caches, *batch[:4], self.kv_b_proj.weight, self.kv_norm.weight, batch.max_seqlen_q
        )

    def _sum(self, partial: Tensor) -> Tensor:
        return partial if self._split.group is None else collectives.all_reduce(partial, self._split.group)

    def _across_experts(self, h: Tensor) -> Tensor:
        """Each rank routes an equal range of the tokens. The last ranges may overlap, so that none needs padding."""
        group = self._split.group
        assert group is not None
        count = len(h)
        each = -(-count // group.nranks)
        own = h[min(group.rank * each, count - each) :][:each]
        gathered = self._split.gather_rows(self.mlp(own, each, norm=self.mlp_norm, residual=own, scale=self._scale))
        if spare := -count % each:
            gathered[count - each : count] = gathered[count + spare - each : count + spare].clone()
        return gathered[:count]


class Decoder(paddle.nn.Layer):
    def __init__(
        self, config: DecoderConfig, embedding: Embedding, layers: list[DecoderLayer], norm: RMSNorm, head: Linear
    ) -> None:
        super().__init__()
        self.embedding, self.layers, self.norm, self.head = embedding, paddle.nn.LayerList(layers), norm, head
        self._logits_scale = config.logits_scale

    def make_batch_invariant(self) -> None:
        for layer in self.sublayers():
            if isinstance(layer, Linear | FusedMoE):
                layer._make_batch_invariant()
            elif isinstance(layer, PagedAttention | LatentAttention):
                layer.batch_invariant = True

    def forward(self, ids: Tensor, caches: Caches, batch: Batch, kept_rows: Tensor | None = None) -> Tensor:
        """The float32 logits of the tokens `ids`, or of those in `kept_rows`."""
        h = self.embedding(ids)
        for layer, own_caches in zip(self.layers, caches, strict=True):
            h = layer(h, own_caches, batch, kept_rows if own_caches is caches[-1] else None)
        return self.head(h, norm=self.norm, scale=self._logits_scale, out_dtype="float32")
