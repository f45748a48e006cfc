"""A linear layer in any weight format, which can fuse the norm before it and the residual sum after it."""

from typing import Any

import paddle

from paddle_moe import copies, places
from paddle_moe.backends import calls
from paddle_moe.backends.finite import check_finite
from paddle_moe.checks import FLOAT_TYPES, MAX_PAIRS, check_choice, check_int, check_tensor
from paddle_moe.config import WIDTH_MULTIPLE
from paddle_moe.dispatch import CUDA_BACKENDS, Backend, untraced
from paddle_moe.formats import FORMATS, Stack, TensorSpec
from paddle_moe.layers.fusion import fused_call, fusion_of
from paddle_moe.layers.quantized import QuantizedLayer
from paddle_moe.layers.rms_norm import RMSNorm
from paddle_moe.layers.state import State
from paddle_moe.reference.linear import LoadedMatrix

LINEAR_FORMATS = tuple(name for name, kind in FORMATS.items() if not kind.calibrated)
_ROW_MULTIPLE = 8  # On a GPU, the buffers' rows are padded to a multiple of this.
_MOST_INVARIANT_ROWS = 1 << 22  # The small FP8 kernel's grid has room for this many.


class Linear(QuantizedLayer):
    """`paddle.nn.Linear` for inference, in the arithmetic of `weight_format`.

    It holds zeros on the default device until `set_state_dict` fills it. The state dict has the format's tensors for
    one [out, in] matrix and, unless `bias_attr` is False, a float32 `bias`. With `batch_invariant`, a row gets the
    same bits alone and in any batch.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        weight_format: str = "fp8",
        *,
        bias_attr: bool | None = None,
        backend: str = "auto",
        batch_invariant: bool = False,
        _state: State | None = None,
    ) -> None:
        _check_shape(in_features, out_features, weight_format)
        check_choice("bias_attr", bias_attr, (None, True, False))
        super().__init__(weight_format, backend, batch_invariant)
        self.in_features, self.out_features, self._has_bias = in_features, out_features, bias_attr is not False
        self._fill(_state)

    @classmethod
    def from_weights(
        cls,
        weight: paddle.Tensor,
        bias: paddle.Tensor | None = None,
        weight_format: str = "fp8",
        backend: str = "auto",
        *,
        batch_invariant: bool = False,
    ) -> "Linear":
        """Quantise a float `weight` [out, in], on its device."""
        return cls._from_floats(
            ("weight", "bias"), weight, bias, weight_format, backend=backend, batch_invariant=batch_invariant
        )

    @classmethod
    def from_linear(
        cls,
        linear: paddle.nn.Linear,
        backend: str = "auto",
        *,
        weight_format: str = "fp8",
        batch_invariant: bool = False,
    ) -> "Linear":
        """Quantise `linear`, on its device."""
        if not isinstance(linear, paddle.nn.Linear):
            raise TypeError(f"linear must be a paddle.nn.Linear, not {type(linear).__name__}")
        names = "linear.weight", "linear.bias"
        return cls._from_floats(
            names,
            linear.weight.detach().T,
            linear.bias,
            weight_format,
            backend=backend,
            batch_invariant=batch_invariant,
        )

    @classmethod
    def _from_floats(
        cls,
        names: tuple[str, str],
        weight: paddle.Tensor,
        bias: paddle.Tensor | None,
        weight_format: str,
        **options: Any,
    ) -> "Linear":
        out_features, in_features = check_tensor(names[0], weight, FLOAT_TYPES, ("out", "in"))
        _check_shape(in_features, out_features, weight_format)
        if bias is not None:
            check_tensor(names[1], bias, FLOAT_TYPES, [out_features], weight)
        with places.as_default(weight.place):
            check_finite(names[0], weight)
            state = quantize_matrix(weight, weight_format)
            state |= {} if bias is None else {"bias": bias.detach().astype("float32").clone()}
        return cls(in_features, out_features, weight_format, bias_attr="bias" in state, _state=state, **options)

    def forward(
        self,
        x: paddle.Tensor,
        *,
        norm: RMSNorm | None = None,
        residual: paddle.Tensor | None = None,
        scale: float = 1.0,
        out_dtype: Any = None,
    ) -> paddle.Tensor:
        """`residual + scale * (norm(x) @ weight.T + bias)`, rounded once, for `x` [..., in_features].

        Args:
            x: bf16, fp16 or float32.
            residual: Of the result's shape and dtype.
            out_dtype: "float32", or by default that of `x`.
        """
        return _forward(self, x, norm, residual, scale, out_dtype)

    def extra_repr(self) -> str:
        names = "in_features", "out_features", "weight_format", "backend"
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)

    def _state_specs(self) -> dict[str, TensorSpec]:
        return self._specs(self.out_features)

    def _specs(self, rows: int) -> dict[str, TensorSpec]:
        specs = FORMATS[self.weight_format].specs(rows, self.in_features)
        return specs | ({"bias": TensorSpec([rows], paddle.float32)} if self._has_bias else {})

    def _padded_rows(self, backend: str) -> int:
        return self.out_features + (-self.out_features % _ROW_MULTIPLE if backend in CUDA_BACKENDS else 0)

    def _pack(self, state: State, backend: Backend) -> State:
        rows = self._padded_rows(backend)
        padded = {name: _padded(state[name], spec) for name, spec in self._specs(rows).items()}
        return calls.pack_matrix(padded, FORMATS[self.weight_format], backend, rows, self.in_features)

    def _unpack(self) -> State:
        specs = self._specs(self._padded_rows(self.backend))
        padded = calls.unpack_matrix(dict(self._buffers), specs, FORMATS[self.weight_format], Backend(self.backend))
        return {name: padded[name][: spec.shape[0]] for name, spec in self._state_specs().items()}

    def _bind(self, buffers: State) -> LoadedMatrix:
        kind = FORMATS[self.weight_format]
        tensors = kind.ordered(buffers), buffers.get("bias")
        return LoadedMatrix(kind, Backend(self.backend), *tensors, self.out_features, self.batch_invariant)


class FP8Linear(Linear):
    """`Linear` in "fp8": weights in 128 x 128 blocks, and inputs quantised in 1 x 128 blocks."""

    def __init__(self, in_features: int, out_features: int, weight_format: str = "fp8", **options: Any) -> None:
        check_choice("weight_format", weight_format, ["fp8"])
        super().__init__(in_features, out_features, weight_format, **options)


@untraced
def _forward(layer: Linear, x: paddle.Tensor, norm: Any, residual: Any, scale: float, out_dtype: Any) -> paddle.Tensor:
    layer._count_rows(x, layer.in_features, _MOST_INVARIANT_ROWS if layer._batch_invariant else MAX_PAIRS)
    fusion = fusion_of(x, layer.out_features, norm, residual, scale, out_dtype)
    return fused_call(calls.linear, x, fusion, layer._operands(x))


def quantize_matrix(weight: paddle.Tensor, weight_format: str) -> Stack:
    """The tensors of one finite float matrix [out, in], in memory of their own."""
    return {key: tensor[0] for key, tensor in FORMATS[weight_format].quantize(weight.detach().unsqueeze(0)).items()}


def _padded(tensor: paddle.Tensor, spec: TensorSpec) -> paddle.Tensor:
    if missing := spec.shape[0] - len(tensor):
        return copies.join_rows([tensor, paddle.zeros([missing, *spec.shape[1:]], spec.dtype)])
    return tensor.contiguous()


def _check_shape(in_features: int, out_features: int, weight_format: str) -> None:
    check_int("in_features", in_features, WIDTH_MULTIPLE, multiple_of=WIDTH_MULTIPLE)
    check_int("out_features", out_features, 1)
    check_choice("weight_format", weight_format, LINEAR_FORMATS)
