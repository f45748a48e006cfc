"""A linear layer in block FP8."""

import paddle

from paddle_moe import places
from paddle_moe.backends import calls
from paddle_moe.backends.finite import check_finite
from paddle_moe.checks import FLOAT_TYPES, MAX_PAIRS, check_choice, check_int, check_tensor
from paddle_moe.config import WIDTH_MULTIPLE
from paddle_moe.dispatch import Backend, untraced
from paddle_moe.formats import FORMATS, Stack, TensorSpec, WeightFormat
from paddle_moe.layers.quantized import QuantizedLayer
from paddle_moe.layers.state import State


class FP8Linear(QuantizedLayer):
    """`paddle.nn.Linear` for inference, with FP8 weights in 128 x 128 blocks and inputs quantised in 1 x 128 blocks.

    It holds zeros on the default device until `set_state_dict` fills it. The state dict has `weight` (uint8 codes,
    [out, in]), `weight_scale_inv` and, unless `bias_attr` is False, a float32 `bias`.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        *,
        bias_attr: bool | None = None,
        backend: str = "auto",
        _state: State | None = None,
    ) -> None:
        _check_features(in_features, out_features)
        check_choice("bias_attr", bias_attr, (None, True, False))
        super().__init__("fp8", backend)
        self.in_features, self.out_features, self._has_bias = in_features, out_features, bias_attr is not False
        self._fill(_state)

    @classmethod
    def from_linear(cls, linear: paddle.nn.Linear, backend: str = "auto") -> "FP8Linear":
        """Quantise `linear`, on its device."""
        if not isinstance(linear, paddle.nn.Linear):
            raise TypeError(f"linear must be a paddle.nn.Linear, not {type(linear).__name__}")
        in_features, out_features = check_tensor("linear.weight", linear.weight, FLOAT_TYPES, ("in", "out"))
        _check_features(in_features, out_features)
        with places.as_default(linear.weight.place):
            check_finite("linear.weight", linear.weight)
            stack = FORMATS["fp8"].quantize(linear.weight.detach().T.unsqueeze(0))
            state = {name: tensor[0] for name, tensor in stack.items()}
            if linear.bias is not None:
                check_tensor("linear.bias", linear.bias, FLOAT_TYPES, [out_features], linear.weight)
                state["bias"] = linear.bias.detach().astype("float32").clone()
        return cls(in_features, out_features, bias_attr="bias" in state, backend=backend, _state=state)

    def forward(self, x: paddle.Tensor) -> paddle.Tensor:
        """[..., in_features] in bf16, fp16 or float32 to [..., out_features] in the same dtype."""
        return _forward(self, x)

    def extra_repr(self) -> str:
        return f"in_features={self.in_features}, out_features={self.out_features}, backend={self.backend!r}"

    def _state_specs(self) -> dict[str, TensorSpec]:
        specs = FORMATS[self.weight_format].specs(self.out_features, self.in_features)
        return specs | ({"bias": TensorSpec([self.out_features], paddle.float32)} if self._has_bias else {})

    def _pack(self, state: State, backend: Backend) -> State:
        return state

    def _unpack(self) -> State:
        return dict(self._buffers)

    def _bind(self, buffers: State) -> tuple[WeightFormat, Stack, paddle.Tensor | None, Backend]:
        matrix = {name: tensor for name, tensor in buffers.items() if name != "bias"}
        return FORMATS[self.weight_format], matrix, buffers.get("bias"), Backend(self.backend)


@untraced
def _forward(layer: FP8Linear, x: paddle.Tensor) -> paddle.Tensor:
    layer._count_rows(x, layer.in_features, MAX_PAIRS)
    return calls.linear(x, *layer._operands(x))


def _check_features(in_features: int, out_features: int) -> None:
    check_int("in_features", in_features, WIDTH_MULTIPLE, multiple_of=WIDTH_MULTIPLE)
    check_int("out_features", out_features, 8, multiple_of=8)
