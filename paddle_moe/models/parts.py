"""Which of a checkpoint's tensors make up each dense part of the decoder, for one rank."""

import math
from typing import NamedTuple

from paddle_moe.formats import WeightFormat
from paddle_moe.models.config import DecoderConfig
from paddle_moe.models.split import Split
from paddle_moe.reference.latent import LATENT_DIM, PLAIN_DIM, ROW_DIM


class Layout(NamedTuple):
    """How a checkpoint names and stores its dense weights. The defaults are those of `transformers`."""

    root: str = "model."
    in_out: bool = False  # matrices are [in, out], as in Paddle
    joins_qkv: bool = False
    joins_gate_up: bool = False


class Piece(NamedTuple):
    """Some rows and columns of the stored layer `name`, whose weight is `shape` as [out, in]."""

    name: str
    shape: tuple[int, int]
    rows: range
    columns: range


class Product(NamedTuple):
    """A linear layer, whose rows are those of its pieces in turn."""

    pieces: list[Piece]
    has_bias: bool = False  # in the checkpoint
    keeps_bias: bool = True  # Only one rank adds it, since the ranks' results are summed.

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(piece.rows) for piece in self.pieces), len(self.pieces[0].columns)


def starts_blocks(weight_format: WeightFormat, axis: int, index: int) -> bool:
    """Whether a row (axis 0) or a column (axis 1) is the first of the blocks that share a scale."""
    none, near, far = (weight_format._specs_up_to(axis, end) for end in (0, index, 1024 * index))
    # A count of blocks that was rounded does not grow in proportion.
    growing = [name for name, spec in none.items() if 0 in spec.shape]
    return all(1024 * math.prod(near[name].shape) == math.prod(far[name].shape) for name in growing)


def _channels(heads: range, dim: int) -> range:
    return range(heads.start * dim, heads.stop * dim)


class Parts:
    """Norms and products go by their paths in the `Decoder`, within a layer or at its top."""

    def __init__(self, config: DecoderConfig, split: Split, layout: Layout) -> None:
        self._config, self._split, self.layout = config, split, layout
        self.embedding, self.norm = f"{layout.root}embed_tokens.weight", f"{layout.root}norm.weight"
        shape = config.vocab_size, config.hidden_size
        self.head = Product([Piece("lm_head", shape, range(shape[0]), range(shape[1]))])

    def prefix(self, index: int) -> str:
        return f"{self.layout.root}layers.{index}."

    def norms(self, index: int) -> dict[str, tuple[str, int]]:
        """Each one's tensor and size."""
        config, prefix = self._config, self.prefix(index)
        norms = {
            "attention_norm": (f"{prefix}input_layernorm.weight", config.hidden_size),
            "mlp_norm": (f"{prefix}post_attention_layernorm.weight", config.hidden_size),
        }
        for path in ("q_norm", "k_norm") if config.qk_norm else ():
            norms[path] = f"{prefix}self_attn.{path}.weight", config.head_dim
        if config.is_latent:
            norms["kv_norm"] = f"{prefix}self_attn.kv_a_layernorm.weight", LATENT_DIM
        if config.query_rank:
            norms["q_norm"] = f"{prefix}self_attn.q_a_layernorm.weight", config.query_rank
        return norms

    def sinks(self, index: int) -> dict[str, tuple[str, range]]:
        """Their tensor, and this rank's heads."""
        return {"sinks": (f"{self.prefix(index)}self_attn.sinks", self._split.heads)} if self._config.has_sinks else {}

    def matrices(self, index: int) -> dict[str, Piece]:
        """Those that stay in bf16, since attention reads them itself."""
        if not self._config.is_latent:
            return {}
        return {"kv_b_proj": self._by_heads(f"{self.prefix(index)}self_attn.kv_b_proj", 2 * PLAIN_DIM, LATENT_DIM)}

    def products(self, index: int) -> dict[str, Product]:
        config, split, prefix = self._config, self._split, self.prefix(index)
        hidden, dim = config.hidden_size, PLAIN_DIM if config.is_latent else config.head_dim
        products = (self._latent_inputs if config.is_latent else self._inputs)(f"{prefix}self_attn.")
        output = Piece(
            f"{prefix}self_attn.o_proj", (hidden, config.num_heads * dim), range(hidden), _channels(split.heads, dim)
        )
        products["o_proj"] = Product([output], config.output_bias, split.is_first)
        if not config.has_experts[index]:
            halves = dict.fromkeys(("gate_proj", "up_proj"), (config.dense_width, split.dense_width))
            joined = "up_gate_proj" if self.layout.joins_gate_up else None  # Gate comes first, despite the name.
            down = Piece(f"{prefix}mlp.down_proj", (hidden, config.dense_width), range(hidden), split.dense_width)
            products["mlp.up_gate_proj"] = Product(self._side_by_side(f"{prefix}mlp.", halves, joined))
            products["mlp.down_proj"] = Product([down])
        return products

    def _inputs(self, prefix: str) -> dict[str, Product]:
        config, split, dim = self._config, self._split, self._config.head_dim
        keys = config.num_kv_heads * dim, _channels(split.kv_heads, dim)
        qkv = {"q_proj": (config.num_heads * dim, _channels(split.heads, dim)), "k_proj": keys, "v_proj": keys}
        joined = "qkv_proj" if self.layout.joins_qkv else None
        return {"qkv_proj": Product(self._side_by_side(prefix, qkv, joined), config.qkv_bias)}

    def _latent_inputs(self, prefix: str) -> dict[str, Product]:
        """Every rank computes the whole latent row, and the queries' whole low-rank projection."""
        config, rank = self._config, self._config.query_rank
        row = {"kv_a_proj_with_mqa": (ROW_DIM, range(ROW_DIM))}
        if not rank:
            queries = self._by_heads(f"{prefix}q_proj", config.head_dim, config.hidden_size)
            return {"qkv_proj": Product([queries, *self._side_by_side(prefix, row, None)])}
        return {
            "qkv_proj": Product(
                self._side_by_side(prefix, {"q_a_proj": (rank, range(rank))} | row, None), config.qkv_bias
            ),
            "q_b_proj": Product([self._by_heads(f"{prefix}q_b_proj", config.head_dim, rank)]),
        }

    def _by_heads(self, name: str, head_rows: int, columns: int) -> Piece:
        shape = self._config.num_heads * head_rows, columns
        return Piece(name, shape, _channels(self._split.heads, head_rows), range(columns))

    def _side_by_side(self, prefix: str, layers: dict[str, tuple[int, range]], joined: str | None) -> list[Piece]:
        """`layers` read the hidden states. Each has a height, and rows that this rank takes."""
        hidden, pieces, start = self._config.hidden_size, [], 0
        whole = sum(height for height, _ in layers.values())
        for name, (height, rows) in layers.items():
            own = range(start + rows.start, start + rows.stop)
            pieces.append(Piece(prefix + (joined or name), (whole if joined else height, hidden), own, range(hidden)))
            start += height if joined else 0
        return pieces
