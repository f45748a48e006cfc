"""The table of token embeddings."""

import paddle

from paddle_moe.checks import check_int, check_positive
from paddle_moe.config import MAX_WIDTH, WIDTH_MULTIPLE
from paddle_moe.dispatch import untraced
from paddle_moe.formats import TensorSpec
from paddle_moe.layers.plain import PlainLayer
from paddle_moe.layers.state import State
from paddle_moe.ops.decoder import embedding


class Embedding(PlainLayer):
    """`ops.embedding` with a bf16 `weight` [vocab_size, hidden_size], of zeros until `set_state_dict` fills it."""

    def __init__(self, vocab_size: int, hidden_size: int, scale: float = 1.0, *, _state: State | None = None) -> None:
        check_int("vocab_size", vocab_size, 1)
        check_int("hidden_size", hidden_size, WIDTH_MULTIPLE, MAX_WIDTH, WIDTH_MULTIPLE)
        check_positive("scale", scale)
        super().__init__(TensorSpec([vocab_size, hidden_size], paddle.bfloat16), _state)
        self.vocab_size, self.hidden_size, self.scale = vocab_size, hidden_size, float(scale)

    def forward(self, ids: paddle.Tensor) -> paddle.Tensor:
        return _forward(self, ids)

    def extra_repr(self) -> str:
        return f"vocab_size={self.vocab_size}, hidden_size={self.hidden_size}, scale={self.scale}"


@untraced
def _forward(layer: Embedding, ids: paddle.Tensor) -> paddle.Tensor:
    return embedding(ids, layer._operands(ids)["weight"], layer.scale)
