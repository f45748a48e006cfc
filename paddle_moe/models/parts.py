"""Which of a checkpoint's tensors make up each dense part of the decoder, for one rank."""

import math
from typing import NamedTuple

from paddle_moe.formats import WeightFormat
from paddle_moe.models.config import DecoderConfig
from paddle_moe.models.split import Split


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
    keeps_bias: bool = True  # A sum over ranks must hold it once.

    @property
    def shape(self) -> tuple[int, int]:
        return sum(len(piece.rows) for piece in self.pieces), len(self.pieces[0].columns)


def starts_blocks(weight_format: WeightFormat, axis: int, index: int) -> bool:
    """Whether a row (axis 0) or a column (axis 1) is the first of the blocks that share a scale."""
    none, near, far = (weight_format._specs_up_to(axis, end) for end in (0, index, 1024 * index))
    # A count of blocks that was rounded does not grow in proportion.
    growing = [name for name, spec in none.items() if 0 in spec.shape]
    return all(1024 * math.prod(near[name].shape) == math.prod(far[name].shape) for name in growing)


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
        return norms

    def products(self, index: int) -> dict[str, Product]:
        config, split, prefix = self._config, self._split, self.prefix(index)
        hidden, dim = config.hidden_size, config.head_dim
        queries, keys = (range(heads.start * dim, heads.stop * dim) for heads in (split.heads, split.kv_heads))
        query_width, key_width = config.num_heads * dim, config.num_kv_heads * dim
        qkv = {"q_proj": (query_width, queries), "k_proj": (key_width, keys), "v_proj": (key_width, keys)}
        output = Piece(f"{prefix}self_attn.o_proj", (hidden, query_width), range(hidden), queries)
        joined = "qkv_proj" if self.layout.joins_qkv else None
        products = {
            "qkv_proj": Product(self._side_by_side(f"{prefix}self_attn.", qkv, joined), config.qkv_bias),
            "o_proj": Product([output], config.output_bias, split.is_first),
        }
        if not config.has_experts[index]:
            halves = dict.fromkeys(("gate_proj", "up_proj"), (config.dense_width, split.dense_width))
            joined = "up_gate_proj" if self.layout.joins_gate_up else None  # Gate comes first, despite the name.
            down = Piece(f"{prefix}mlp.down_proj", (hidden, config.dense_width), range(hidden), split.dense_width)
            products["mlp.up_gate_proj"] = Product(self._side_by_side(f"{prefix}mlp.", halves, joined))
            products["mlp.down_proj"] = Product([down])
        return products

    def _side_by_side(self, prefix: str, layers: dict[str, tuple[int, range]], joined: str | None) -> list[Piece]:
        """`layers` read the hidden states. Each has a height, and rows that this rank takes."""
        hidden, pieces, start = self._config.hidden_size, [], 0
        whole = sum(height for height, _ in layers.values())
        for name, (height, rows) in layers.items():
            own = range(start + rows.start, start + rows.stop)
            pieces.append(Piece(prefix + (joined or name), (whole if joined else height, hidden), own, range(hidden)))
            start += height if joined else 0
        return pieces
