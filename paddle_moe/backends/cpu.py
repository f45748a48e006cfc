"""The kernels of `custom_ops/cpu`, which pip compiles. A static graph gets the reference's ops instead."""

import functools
import importlib
import importlib.util
import math
import os
from collections.abc import Sequence
from types import ModuleType

import paddle

from paddle_moe.config import SCORINGS, MoEConfig
from paddle_moe.formats import Encoding, Experts
from paddle_moe.reference import decoder, gemm, int8, moe, nvfp4
from paddle_moe.reference.decoder import Fusion
from paddle_moe.reference.linear import LoadedMatrix
from paddle_moe.reference.linear import linear as reference_linear
from paddle_moe.router import Router

MOST_LANES = 16  # The kernels use the widest vectors that the CPU has, up to this many floats.
NOT_BUILT = "The CPU kernels are not built. Install g++ and Python's headers, then install paddle_moe again."
_MODULE = "paddle_moe._cpu"
_PLACE = paddle.CPUPlace()


@functools.cache
def is_built() -> bool:
    return importlib.util.find_spec(_MODULE) is not None


@functools.cache
def kernels() -> ModuleType:
    return importlib.import_module(_MODULE)


def instructions() -> str:
    return kernels().instructions(MOST_LANES)


def threads() -> int:
    return max(int(os.environ.get("OMP_NUM_THREADS", "1")), 1)  # Paddle's own default is 1 too.


def empty(shape: list[int], dtype: paddle.dtype) -> paddle.Tensor:
    """Without the argument handling of `paddle.empty`, which takes most of its time."""
    return paddle._C_ops.empty(shape, dtype, _PLACE)


def address(tensor: paddle.Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr() or 0


def _matrices(encoding: Encoding, rows: int, depth: int, tensors: Sequence[paddle.Tensor]) -> tuple[int, ...]:
    return int(encoding), rows, depth, *(tensor.data_ptr() for tensor in tensors), *[0] * (4 - len(tensors))


def _multiply(
    rows: paddle.Tensor, encoding: Encoding, tensors: Sequence[paddle.Tensor], exact: bool, columns: int = 0
) -> paddle.Tensor:
    """Multiply float32 rows by one transposed matrix. Unless `exact`, the rows are first rounded as the format says."""
    rows, tensors = rows.contiguous(), [tensor.contiguous() for tensor in tensors]
    (count, depth), columns = rows.shape, columns or len(tensors[0])
    out = empty([count, columns], paddle.float32)
    if count:
        matrix = _matrices(encoding, columns, depth, tensors)
        kernels().linear(rows.data_ptr(), count, matrix, exact, out.data_ptr(), threads(), MOST_LANES)
    return out


def _logits(tokens: paddle.Tensor, router: Router) -> paddle.Tensor:
    terms = router.used_terms.item()
    logits = _multiply(tokens, Encoding.BF16, [router.terms], exact=True, columns=terms * router.terms.shape[1])
    first, *smaller = paddle.split(logits, terms, axis=1) if terms > 1 else [logits]
    logits = first + sum(smaller[1:], smaller[0]) if smaller else first
    return logits if router.logit_bias is None else logits + router.logit_bias


def _choose(tokens: paddle.Tensor, config: MoEConfig, router: Router) -> list[paddle.Tensor]:
    logits, bias = _logits(tokens, router), router.bias.contiguous()
    chosen = [empty([len(tokens), config.top_k], dtype) for dtype in (paddle.int64, paddle.float32)]
    kernels().choose(
        *(
            address(logits),
            address(bias),
            *logits.shape,
            config.num_experts,
            config.top_k,
            SCORINGS.index(config.scoring),
        ),
        *(config.renormalize, config.num_groups, config.top_groups, config.group_scoring == "best"),
        config.routed_scaling_factor,
        *(*map(address, chosen), MOST_LANES),
    )
    return [*chosen, logits]


def _prologue(x: paddle.Tensor, fusion: Fusion) -> paddle.Tensor:
    if x.dtype != paddle.bfloat16:
        return decoder.prologue(x, fusion)
    x, width = x.contiguous(), x.shape[-1]
    rows = empty([math.prod(x.shape[:-1]), width], paddle.float32)
    kernels().prologue(address(x), len(rows), width, address(fusion.norm_weight), fusion.eps, address(rows), MOST_LANES)
    return rows


def _epilogue(rows: paddle.Tensor, bias: paddle.Tensor | None, x: paddle.Tensor, fusion: Fusion) -> paddle.Tensor:
    residual = None if fusion.residual is None else fusion.residual.contiguous()
    if x.dtype != paddle.bfloat16 or fusion.float32_out or (residual is not None and residual.dtype != x.dtype):
        return decoder.epilogue(rows, bias, x, fusion)
    out = empty([*x.shape[:-1], rows.shape[1]], x.dtype)
    arguments = address(bias), address(residual), fusion.scale, address(out)
    kernels().epilogue(address(rows), *rows.shape, *arguments, MOST_LANES)
    return out


def _sums(
    tokens: paddle.Tensor,
    ids: paddle.Tensor,
    weights: paddle.Tensor,
    loaded: moe.LoadedExperts,
    experts: Experts,
    rounded: bool = False,
) -> paddle.Tensor:
    tokens, ids, weights = tokens.contiguous(), ids.astype("int64").contiguous(), weights.contiguous()
    total = paddle.zeros_like(tokens)
    if not len(tokens):
        return total
    kind, scales, hidden = loaded.weight_format, loaded.activation_scales, loaded.config.hidden_size
    count, both_widths, _ = experts.gate_up["weight"].shape
    kernels().experts(
        *(tokens.data_ptr(), ids.data_ptr(), weights.data_ptr(), len(tokens), ids.shape[-1], count),
        _matrices(kind.encoding, both_widths // 2, hidden, kind.ordered(experts.gate_up)),
        _matrices(kind.encoding, hidden, both_widths // 2, kind.ordered(experts.down)),
        *map(address, (experts.gate_up.get("bias"), experts.down.get("bias"), scales)),
        *(rounded, *loaded.config.activation, total.data_ptr(), threads(), MOST_LANES),
    )
    return total


def _linear_product(tokens: paddle.Tensor, matrix: LoadedMatrix) -> paddle.Tensor:
    return _multiply(tokens, matrix.weight_format.encoding, matrix.tensors, exact=False)


def _exact_product(
    encoding: Encoding, rows: paddle.Tensor, codes: paddle.Tensor, scales: paddle.Tensor
) -> paddle.Tensor:
    scales = scales.astype("float32") if encoding == Encoding.INT8 else scales
    return _multiply(rows, encoding, [codes, scales, paddle.ones([1], "float32")], exact=True)


# Each of these is its reference, with the GEMMs and the steps around them replaced by kernels.
route = functools.partial(moe.route, choose=_choose)
hash_route = functools.partial(moe.hash_route, logits=_logits)
experts = functools.partial(moe.experts, sums=_sums)
forward = functools.partial(moe.forward, choose=_choose, sums=_sums, prologue=_prologue, epilogue=_epilogue)
quantized_experts = functools.partial(moe.quantized_experts, sums=_sums)
masked_experts = functools.partial(moe.masked_experts, sums=_sums)
linear = functools.partial(reference_linear, product=_linear_product, prologue=_prologue, epilogue=_epilogue)
fp8_gemm = functools.partial(gemm.fp8_gemm, product=functools.partial(_exact_product, Encoding.FP8))
fp4_group_mm = functools.partial(nvfp4.fp4_group_mm, product=functools.partial(_exact_product, Encoding.NVFP4))
int8_experts = functools.partial(int8.int8_experts, product=functools.partial(_exact_product, Encoding.INT8))
