"""A layer with one `weight`, which has the same layout on every backend."""

from paddle_moe.dispatch import Backend
from paddle_moe.formats import TensorSpec
from paddle_moe.layers.quantized import QuantizedLayer
from paddle_moe.layers.state import State


class PlainLayer(QuantizedLayer):
    """Like the quantised layers beside it, it keeps its dtype when a model is cast."""

    def __init__(self, spec: TensorSpec, state: State | None) -> None:
        super().__init__("bf16", "auto")
        self._spec = spec
        self._fill(state)

    def _state_specs(self) -> dict[str, TensorSpec]:
        return {"weight": self._spec}

    def _pack(self, state: State, backend: Backend) -> State:
        return {"weight": state["weight"].contiguous()}

    def _unpack(self) -> State:
        return dict(self._buffers)

    def _bind(self, buffers: State) -> State:
        return dict(buffers)
