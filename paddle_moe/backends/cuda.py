"""The layers' calls into the extension. Running a layer takes a single call."""

import functools
import math
from typing import Any

import paddle

from paddle_moe import copies, extension
from paddle_moe.config import SCORINGS, MoEConfig
from paddle_moe.dispatch import CUDA_BACKENDS, Backend, call_kernel
from paddle_moe.formats import Encoding, Experts, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.fp8 import BLOCK, num_blocks
from paddle_moe.reference.decoder import Fusion
from paddle_moe.reference.linear import LoadedMatrix
from paddle_moe.reference.moe import LoadedExperts
from paddle_moe.router import Router

# These use the same bindings as the other backends, with the weight layouts in docs/kernels.md.
SM100_FORMATS = ("fp8", "fp8_ue8m0", "nvfp4_w4a4")


def pack(stack: Stack, weight_format: WeightFormat, backend: Backend, gated: bool, rows: int, depth: int) -> Stack:
    """Matrices as `backend` reads them, padded to at least `rows` by `depth`. `gated` ones hold gate and then up."""
    if backend is Backend.SM100 and weight_format.encoding == Encoding.FP8_UE8M0:
        return stack | {"weight_scale_inv": extension.kernels().with_swizzled_scales(stack["weight_scale_inv"])}
    if weight_format.encoding == Encoding.FP8_CHANNEL:
        # The FP8 loops always apply block scales, so append block scales of one after the rows' scales. An epilogue
        # may read a block of scales past the last row's.
        count, all_rows, columns = stack["weight"].shape
        blocks = count * (1 + gated) * num_blocks(all_rows // (1 + gated)) * num_blocks(columns)
        ones = paddle.full([max(blocks, BLOCK)], 1, "float32", device=stack["weight"].place)
        return stack | {"weight_scale_inv": copies.join_rows([stack["weight_scale_inv"].reshape([-1]), ones])}
    if not (plain := [stack[name] for name in weight_format.packed]):
        return stack
    if backend is Backend.SM100:
        packed = extension.kernels().pack_nvfp4(*plain, 1 + gated)
    else:
        packed = extension.kernels().pack_weights(plain, weight_format.encoding, gated, rows, depth)
    return {"weight": packed} | {name: stack[name] for name in stack if name not in weight_format.packed}


def unpack(
    stack: Stack, weight_format: WeightFormat, backend: Backend, gated: bool, specs: dict[str, TensorSpec]
) -> Stack:
    """The inverse of `pack`: the stack in the state dict's layout, with the shapes in `specs`."""
    is_swizzled = backend is Backend.SM100 and weight_format.encoding == Encoding.FP8_UE8M0
    if is_swizzled or weight_format.encoding == Encoding.FP8_CHANNEL:
        shape = specs["weight_scale_inv"].shape
        return stack | {"weight_scale_inv": stack["weight_scale_inv"][: math.prod(shape)].reshape(shape)}
    plain = {name: paddle.empty(*specs[name], device=stack["weight"].place) for name in weight_format.packed}
    if plain and backend is Backend.SM100:
        extension.kernels().unpack_nvfp4(stack["weight"], *plain.values())
    elif plain:
        extension.kernels().unpack_weights(stack["weight"], list(plain.values()), weight_format.encoding, gated)
    return {name: (stack | plain)[name] for name in specs}


def _rule(config: MoEConfig) -> tuple[Any, ...]:
    groups = config.num_groups, config.top_groups, config.group_scoring == "best"
    return (
        config.top_k,
        SCORINGS.index(config.scoring),
        config.renormalize,
        *groups,
        float(config.routed_scaling_factor),
    )


def _tensors(loaded: LoadedExperts, *experts: Experts | None) -> list[paddle.Tensor]:
    """Gate and up's tensors and then down's, for each of `experts` that is given, and then any biases."""
    weights = [tensor for given in experts for stack in given or () for tensor in loaded.weight_format.ordered(stack)]
    return weights + [stack["bias"] for stack in loaded.routed if "bias" in stack]


def _options(loaded: LoadedExperts, *widths: int) -> tuple[Any, ...]:
    kind, limit = loaded.config.activation
    return (
        int(loaded.weight_format.encoding),
        *widths,
        int(kind),
        limit,
        loaded.batch_invariant,
        CUDA_BACKENDS[loaded.backend],
    )


def route(
    x: paddle.Tensor, config: MoEConfig, router: Router, backend: Backend, batch_invariant: bool = False
) -> list[paddle.Tensor]:
    return call_kernel("moe_route", x, router.tensors, *_rule(config), batch_invariant, CUDA_BACKENDS[backend])


invariant_route = functools.partial(route, batch_invariant=True)


def hash_route(
    x: paddle.Tensor,
    token_ids: paddle.Tensor,
    live_rows: paddle.Tensor | None,
    config: MoEConfig,
    router: Router,
    table: paddle.Tensor,
    backend: Backend,
    batch_invariant: bool = False,
) -> list[paddle.Tensor]:
    tensors = x, token_ids, table, router.terms, router.used_terms, router.logit_bias, live_rows
    rule = config.num_experts, SCORINGS.index(config.scoring), config.renormalize, float(config.routed_scaling_factor)
    return call_kernel("hash_route", *tensors, *rule, batch_invariant, CUDA_BACKENDS[backend])


def experts(x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor, loaded: LoadedExperts) -> paddle.Tensor:
    if not (fixed := loaded.kernel_arguments.get("moe_experts")):
        tensors = _tensors(loaded, loaded.routed), loaded.activation_scales
        fixed = loaded.kernel_arguments["moe_experts"] = *tensors, *_options(loaded, loaded.config.intermediate_size)
    return call_kernel("moe_experts", x, ids, weights, *fixed)


def forward(x: paddle.Tensor, router: Router, loaded: LoadedExperts, fusion: Fusion) -> paddle.Tensor:
    if not (fixed := loaded.kernel_arguments.get("moe_forward")):
        options = _options(loaded, loaded.config.intermediate_size, loaded.config.shared_intermediate_size)
        tensors = _tensors(loaded, loaded.routed, loaded.shared), loaded.activation_scales
        fixed = loaded.kernel_arguments["moe_forward"] = tensors, (*_rule(loaded.config), *options)
    fused = fusion.norm_weight, fusion.residual, fusion.live_rows, fusion.chosen, fusion.eps, fusion.scale
    return call_kernel("moe_forward", x, router.tensors, *fixed[0], *fused, fusion.float32_out, *fixed[1])


def on_fp8_rows(name: str, *args: Any) -> paddle.Tensor:
    """`quantized_experts` or `masked_experts`, with their references' arguments."""
    *inputs, loaded, expected_rows = args
    *options, _, backend = _options(loaded)  # Only the tiled loops take rows that are already quantised.
    return call_kernel(name, *inputs, _tensors(loaded, loaded.routed), *options, expected_rows, backend)


def linear(x: paddle.Tensor, matrix: LoadedMatrix, fusion: Fusion) -> paddle.Tensor:
    tensors = x, matrix.tensors, matrix.bias, fusion.norm_weight, fusion.residual
    options = int(matrix.weight_format.encoding), matrix.out_features, fusion.eps, fusion.scale, fusion.float32_out
    return call_kernel("linear", *tensors, *options, matrix.batch_invariant, CUDA_BACKENDS[matrix.backend])
