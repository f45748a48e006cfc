"""The kernels of `cpu_ops`, which pip compiles with the package. A static graph gets the reference's ops instead."""

import functools
import importlib
import importlib.util
import os
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any

import paddle

from paddle_moe.backends import reference
from paddle_moe.backends.kernels import swiglu_cap
from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import call_reference
from paddle_moe.formats import Encoding, Experts, WeightFormat
from paddle_moe.reference import gemm, moe, sorted_rows
from paddle_moe.router import Router

MOST_LANES = 16  # floats in a vector; the kernels take the widest that the CPU has up to this
NOT_BUILT = "The CPU kernels are not built. Install g++ and Python's headers, then install paddle_moe again."
_MODULE = "paddle_moe._cpu"

buffer_names, unpack = reference.buffer_names, reference.unpack


@functools.cache
def is_built() -> bool:
    return importlib.util.find_spec(_MODULE) is not None


@functools.cache
def _kernels() -> ModuleType:
    return importlib.import_module(_MODULE)


def instructions() -> str:
    return _kernels().instructions(MOST_LANES)


def _threads() -> int:
    return max(int(os.environ.get("OMP_NUM_THREADS", "1")), 1)  # Paddle's own default is 1 too.


def _matrices(encoding: Encoding, rows: int, depth: int, tensors: Sequence[paddle.Tensor]) -> tuple[int, ...]:
    return int(encoding), rows, depth, *(tensor.data_ptr() for tensor in tensors), *[0] * (3 - len(tensors))


def _linear(tokens: paddle.Tensor, matrix: tuple[int, ...], exact: bool) -> paddle.Tensor:
    out = paddle.empty([len(tokens), matrix[1]], "float32")
    if len(tokens):
        _kernels().linear(tokens.data_ptr(), len(tokens), matrix, exact, out.data_ptr(), _threads(), MOST_LANES)
    return out


def _add_experts(
    total: paddle.Tensor,
    tokens: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    stored: Experts,
    activation_scales: paddle.Tensor | None,
    exact: bool = False,
) -> None:
    if not len(tokens):
        return
    ids, weights = ids.astype("int64").contiguous(), weights.contiguous()
    hidden, width, half = config.hidden_size, stored[0].shape[1] // 2, len(stored) // 2
    _kernels().experts(
        *(tokens.data_ptr(), ids.data_ptr(), weights.data_ptr(), len(tokens), ids.shape[-1], len(stored[0])),
        _matrices(weight_format.encoding, width, hidden, stored[:half]),
        _matrices(weight_format.encoding, hidden, width, stored[half:]),
        0 if activation_scales is None else activation_scales.data_ptr(),
        *(exact, swiglu_cap(config), total.data_ptr(), _threads(), MOST_LANES),
    )


def _choose(x: paddle.Tensor, config: MoEConfig, router: Router) -> tuple[paddle.Tensor, paddle.Tensor]:
    tokens, terms, count = moe.exact_rows(x).contiguous(), router.used_terms.item(), config.num_experts
    logits = _linear(tokens, _matrices(Encoding.BF16, terms * count, config.hidden_size, [router.terms]), exact=True)
    if terms > 1:
        first, *smaller = paddle.split(logits, terms, axis=1)
        logits = first + sum(smaller[1:], smaller[0])
    return moe.choose(logits, config, router.bias)


def _token_rows(x: paddle.Tensor) -> paddle.Tensor:
    return moe.token_rows(x).contiguous()


def _instead_of(traceable: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Has a function take the place of its reference in eager calls."""
    return lambda eager: lambda x, *args: call_reference(eager if isinstance(x, paddle.Tensor) else traceable, x, *args)


def pack(config: MoEConfig, weight_format: WeightFormat, experts: Experts) -> Experts:
    return tuple(tensor.contiguous() for tensor in experts)


@_instead_of(moe.route)
def route(x: paddle.Tensor, config: MoEConfig, router: Router) -> list[paddle.Tensor]:
    return [moe.shaped_like(chosen, x) for chosen in _choose(x, config, router)]


@_instead_of(moe.experts)
def experts(
    x: paddle.Tensor,
    topk_ids: paddle.Tensor,
    topk_weights: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    routed: Experts,
    activation_scales: paddle.Tensor | None = None,
) -> paddle.Tensor:
    tokens = _token_rows(x)
    total = paddle.zeros_like(tokens)
    _add_experts(total, tokens, topk_ids, topk_weights, config, weight_format, routed, activation_scales)
    return moe.shaped_like(total, x).astype(x.dtype)


def experts_on_rounded(
    inputs: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    routed: Experts,
) -> paddle.Tensor:
    total = paddle.zeros(inputs.shape, "float32")
    _add_experts(total, inputs.contiguous(), ids, weights, config, weight_format, routed, None, exact=True)
    return total


@_instead_of(moe.forward)
def forward(
    x: paddle.Tensor,
    config: MoEConfig,
    weight_format: WeightFormat,
    router: Router,
    routed: Experts,
    shared: Experts | None,
    activation_scales: paddle.Tensor | None = None,
) -> paddle.Tensor:
    tokens = _token_rows(x)
    total = paddle.zeros_like(tokens)
    _add_experts(total, tokens, *_choose(x, config, router), config, weight_format, routed, activation_scales)
    if shared is not None:
        choice = paddle.zeros([len(tokens), 1], "int64"), paddle.ones([len(tokens), 1], "float32")
        _add_experts(total, tokens, *choice, config, weight_format, shared, activation_scales)
    return moe.shaped_like(total, x).astype(x.dtype)


@_instead_of(gemm.fp8_linear)
def fp8_linear(
    x: paddle.Tensor, weight: paddle.Tensor, weight_scale: paddle.Tensor, bias: paddle.Tensor | None
) -> paddle.Tensor:
    tensors = weight.contiguous(), weight_scale.contiguous()
    result = _linear(_token_rows(x), _matrices(Encoding.FP8, weight.shape[0], weight.shape[1], tensors), exact=False)
    return moe.shaped_like(result if bias is None else result + bias, x).astype(x.dtype)


def _product(encoding: Encoding, rows: paddle.Tensor, codes: paddle.Tensor, scales: paddle.Tensor) -> paddle.Tensor:
    tensors = [codes, scales, paddle.ones([1], "float32")]
    if encoding == Encoding.INT8:
        tensors[1] = scales.astype("float32")
    tensors = [tensor.contiguous() for tensor in tensors]
    return _linear(rows.contiguous(), _matrices(encoding, len(codes), rows.shape[1], tensors), exact=True)


def _with_our_product(op: Callable[..., Any], encoding: Encoding) -> Callable[..., Any]:
    """The reference of an op that has no `backend`, with its products on the kernels wherever they can run."""

    def call(first: paddle.Tensor, *args: Any) -> Any:
        if isinstance(first, paddle.Tensor) and first.place.is_cpu_place() and is_built():
            return op(first, *args, product=functools.partial(_product, encoding))
        return op(first, *args)

    return call


fp8_gemm = _with_our_product(gemm.fp8_gemm, Encoding.FP8)
fp4_group_mm = _with_our_product(sorted_rows.fp4_group_mm, Encoding.NVFP4)
int8_experts = _with_our_product(sorted_rows.int8_experts, Encoding.INT8)
