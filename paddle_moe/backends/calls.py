"""The operations that layers run on any backend. Tokens are [..., hidden], and all arguments have been checked."""

import functools
from collections.abc import Sequence

import paddle

from paddle_moe.backends import cpu, cuda
from paddle_moe.config import MoEConfig
from paddle_moe.dispatch import CUDA_BACKENDS, Backend, run
from paddle_moe.formats import Experts, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.reference import moe
from paddle_moe.reference.decoder import NO_FUSION, Fusion
from paddle_moe.reference.linear import LoadedMatrix
from paddle_moe.reference.linear import linear as reference_linear
from paddle_moe.reference.moe import LoadedExperts
from paddle_moe.router import Router

_LEAST_ALIGNED_DEPTH = 8 * BLOCK  # so that the zeros add at most a tenth


def pack(experts: Experts, config: MoEConfig, weight_format: WeightFormat, backend: Backend) -> Experts:
    """Lay out the routed experts, or the shared expert that runs with them, for `backend`."""
    if backend not in CUDA_BACKENDS:
        return experts.map(paddle.Tensor.contiguous)
    # The kernels cut a shared expert into slices as wide as a routed one, in whole blocks.
    slice_width = config.intermediate_size + -config.intermediate_size % BLOCK
    width, hidden = experts.gate_up["weight"].shape[1] // 2, config.hidden_size
    width += -width % slice_width
    return Experts(
        cuda.pack(experts.gate_up, weight_format, backend, True, 2 * width, hidden),
        cuda.pack(experts.down, weight_format, backend, False, hidden, width),
    )


def align_rows(experts: Experts, weight_format: WeightFormat, backend: Backend) -> Experts:
    """Pads long rows of FP8 codes with zeros to whole blocks, since a block that straddles cache lines loads slowly."""

    def aligned(stack: Stack) -> Stack:
        *leading, depth = stack["weight"].shape
        if depth % BLOCK == 0 or depth < _LEAST_ALIGNED_DEPTH:
            return stack
        codes = paddle.full([*leading, depth + -depth % BLOCK], 0, "uint8", device=stack["weight"].place)
        codes[:, :, :depth] = stack["weight"]
        return stack | {"weight": codes}

    is_plain = backend in (Backend.SM90, Backend.PORTABLE) and not weight_format.packed
    return Experts(*map(aligned, experts)) if is_plain else experts


def unpack(experts: Experts, specs: Experts, weight_format: WeightFormat, backend: Backend) -> Experts:
    """The inverse of `pack` and `align_rows`."""
    if backend not in CUDA_BACKENDS:
        return experts

    def plain(stack: Stack, own: dict[str, TensorSpec], gated: bool) -> Stack:
        stack, depth = cuda.unpack(stack, weight_format, backend, gated, own), own["weight"].shape[2]
        return (
            stack
            if stack["weight"].shape[2] == depth
            else stack | {"weight": stack["weight"][:, :, :depth].contiguous()}
        )

    return Experts(plain(experts.gate_up, specs.gate_up, True), plain(experts.down, specs.down, False))


def pack_matrix(tensors: Stack, weight_format: WeightFormat, backend: Backend, rows: int, depth: int) -> Stack:
    """Lay out one matrix like an expert's down matrix. Tensors that need no packing are returned unchanged."""
    if backend not in CUDA_BACKENDS:
        return tensors
    stack = {name: tensor.unsqueeze(0) for name, tensor in tensors.items()}
    packed = cuda.pack(stack, weight_format, backend, False, rows, depth)
    return {name: tensors[name] if tensor is stack[name] else tensor for name, tensor in packed.items()}


def unpack_matrix(tensors: Stack, specs: dict[str, TensorSpec], weight_format: WeightFormat, backend: Backend) -> Stack:
    if backend not in CUDA_BACKENDS:
        return tensors
    stacked = {name: spec._replace(shape=[1, *spec.shape]) for name, spec in specs.items()}
    plain = cuda.unpack(tensors, weight_format, backend, False, stacked)
    return {name: plain[name].reshape(spec.shape) for name, spec in specs.items()}


def route(
    x: paddle.Tensor, config: MoEConfig, router: Router, backend: Backend, batch_invariant: bool = False
) -> list[paddle.Tensor]:
    kernel = cuda.invariant_route if batch_invariant else cuda.route
    return run(kernel, moe.route, x, config, router, backend, backend=backend, cpu=cpu.route)


def hash_route(
    x: paddle.Tensor,
    token_ids: paddle.Tensor,
    live_rows: paddle.Tensor | None,
    config: MoEConfig,
    router: Router,
    table: paddle.Tensor,
    backend: Backend,
    batch_invariant: bool,
) -> list[paddle.Tensor]:
    """The experts that `table` names for `token_ids`, weighted by the router's scores."""
    steps = functools.partial(cuda.hash_route, batch_invariant=batch_invariant), moe.hash_route
    return run(*steps, x, token_ids, live_rows, config, router, table, backend, backend=backend, cpu=cpu.hash_route)


def experts(x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor, loaded: LoadedExperts) -> paddle.Tensor:
    return run(cuda.experts, moe.experts, x, ids, weights, loaded, backend=loaded.backend, cpu=cpu.experts)


def forward(x: paddle.Tensor, router: Router, loaded: LoadedExperts, fusion: Fusion = NO_FUSION) -> paddle.Tensor:
    return run(cuda.forward, moe.forward, x, router, loaded, fusion, backend=loaded.backend, cpu=cpu.forward)


def quantized_experts(inputs: Sequence[paddle.Tensor], loaded: LoadedExperts, expected_rows: int) -> paddle.Tensor:
    """bf16 [tokens, hidden] for FP8 codes that fill whole blocks, their scales, ids and weights.

    An expert gets about `expected_rows` tokens.
    """
    steps = functools.partial(cuda.on_fp8_rows, "quantized_experts"), moe.quantized_experts
    return run(*steps, *inputs, loaded, expected_rows, backend=loaded.backend, cpu=cpu.quantized_experts)


def masked_experts(inputs: Sequence[paddle.Tensor], loaded: LoadedExperts, expected_rows: int) -> paddle.Tensor:
    """Unweighted bf16 rows for FP8 codes [experts, capacity, hidden], their scales, and each expert's count."""
    steps = functools.partial(cuda.on_fp8_rows, "masked_experts"), moe.masked_experts
    return run(*steps, *inputs, loaded, expected_rows, backend=loaded.backend, cpu=cpu.masked_experts)


def linear(x: paddle.Tensor, matrix: LoadedMatrix, fusion: Fusion = NO_FUSION) -> paddle.Tensor:
    return run(cuda.linear, reference_linear, x, matrix, fusion, backend=matrix.backend, cpu=cpu.linear)
