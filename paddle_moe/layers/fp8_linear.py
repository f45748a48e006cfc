"""A linear layer in block FP8."""

import math

import paddle

from paddle_moe import places
from paddle_moe.backends import BACKENDS, cpu
from paddle_moe.checks import FLOAT_TYPES, MAX_PAIRS, check_choice, check_int, check_tensor
from paddle_moe.config import WIDTH_MULTIPLE
from paddle_moe.dispatch import call_kernel, call_reference, untraced, without_backward
from paddle_moe.finite import check_finite
from paddle_moe.formats import TensorSpec, quantize_fp8
from paddle_moe.layers.quantized import QuantizedLayer, State, check_call_device
from paddle_moe.reference import gemm
from paddle_moe.reference.fp8 import num_blocks


class FP8Linear(QuantizedLayer):
    """`paddle.nn.Linear` for inference, with FP8 weights in 128 x 128 blocks and inputs quantised in 1 x 128 blocks.

    It holds zeros on the default device until `set_state_dict` fills it. The state dict has `weight` (uint8 codes,
    [out, in]), `weight_scale_inv` and, unless `bias_attr` is False, a float32 `bias`.
    """

    weight_format = "fp8"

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
        super().__init__(backend)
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
            codes, scales = quantize_fp8(linear.weight.detach().T.unsqueeze(0))
            state = {"weight": codes[0], "weight_scale_inv": scales[0]}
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
        shape = [self.out_features, self.in_features]
        specs = {
            "weight": TensorSpec(shape, paddle.uint8),
            "weight_scale_inv": TensorSpec(list(map(num_blocks, shape)), paddle.float32),
        }
        return specs | ({"bias": TensorSpec(shape[:1], paddle.float32)} if self._has_bias else {})

    def _pack(self, state: State) -> State:
        return state

    def _unpack(self) -> State:
        return dict(self._buffers)


@untraced
def _forward(layer: FP8Linear, x: paddle.Tensor) -> paddle.Tensor:
    if layer._watches:
        layer._load_writes()
    shape = check_tensor("x", x, FLOAT_TYPES, beside=layer._anchor())
    if not shape or shape[-1] != layer.in_features:
        raise ValueError(f"x must have shape [..., {layer.in_features}], not {list(shape)}")
    if not isinstance(x, paddle.Tensor):
        check_call_device(layer)
    elif (rows := math.prod(shape) // shape[-1]) > MAX_PAIRS:
        raise ValueError(f"x has {rows} rows, but one call takes at most {MAX_PAIRS}")
    tensors = x, layer.weight, layer.weight_scale_inv, layer.bias if layer._has_bias else None
    if layer.backend == "reference":
        return without_backward(call_reference, gemm.fp8_linear, *tensors)
    if layer.backend == "cpu":
        return without_backward(cpu.fp8_linear, *tensors)
    return without_backward(call_kernel, "fp8_linear", *tensors, BACKENDS[layer.backend].number)


def _check_features(in_features: int, out_features: int) -> None:
    check_int("in_features", in_features, WIDTH_MULTIPLE, multiple_of=WIDTH_MULTIPLE)
    check_int("out_features", out_features, 8, multiple_of=8)
