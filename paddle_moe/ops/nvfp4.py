"""SGLang's NVFP4 MoE operators. A global scale `g` is always the large, quantising one: 2688 / amax.

Block scales are e4m3 in the 128 x 4 swizzled layout, each expert's on its own.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import paddle

from paddle_moe import dispatch
from paddle_moe.backends import backend_for, cpu
from paddle_moe.checks import (
    FLOAT_TYPES,
    FP8,
    HALF_TYPES,
    INDEX_TYPES,
    MAX_EXPERTS,
    MAX_PAIRS,
    MAX_TOP_K,
    check_choice,
    check_int,
    check_shape_among,
    check_tensor,
    dtype_name,
)
from paddle_moe.config import MAX_WIDTH
from paddle_moe.formats.nvfp4 import BLOCK
from paddle_moe.ops.placement import beside_first_tensor
from paddle_moe.reference import nvfp4 as reference
from paddle_moe.reference.int8 import reduce_rows
from paddle_moe.reference.nvfp4 import SWIZZLE_ROWS

_FLOAT32, _INT32, _CODES, _SCALES = (paddle.float32,), (paddle.int32,), (paddle.uint8,), (FP8, paddle.uint8)


def _check_width(name: str, width: int) -> None:
    check_int(f"{name}'s width", width, BLOCK, MAX_WIDTH, BLOCK)


def _scale_columns(width: int) -> int:
    return -(-width // (4 * BLOCK)) * 4


def check_pairs(name: str, ids: paddle.Tensor, beside: paddle.Tensor | None = None) -> list[int]:
    tokens, top_k = shape = check_tensor(name, ids, INDEX_TYPES, ("tokens", "top_k"), beside)
    check_int(f"{name}' width", top_k, 1, MAX_TOP_K)
    check_int(f"{name}' size", max(tokens, 0) * top_k, 0, MAX_PAIRS)
    return shape


def _check_weights(
    names: Sequence[str],
    codes: paddle.Tensor,
    scales: paddle.Tensor,
    alphas: paddle.Tensor,
    shape: tuple[int | str, int | str, int],
    beside: paddle.Tensor,
) -> list[int]:
    experts, rows, half_width = found = check_tensor(names[0], codes, _CODES, shape, beside)
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    check_int(f"{names[0]}'s rows", rows, 8, 2 * MAX_WIDTH, 8)
    check_tensor(
        names[1], scales, _SCALES, (experts, rows + -rows % SWIZZLE_ROWS, _scale_columns(2 * half_width)), beside
    )
    check_shape_among(names[2], alphas, _FLOAT32, [[experts], [experts, 2]], beside)
    return found


def _check_device(device: object, tensor: paddle.Tensor) -> None:
    """A name without a number stands for any device of its kind."""
    name, actual = (str(place).removeprefix("Place(").rstrip(")") for place in (device, tensor.place))
    if name.replace("cuda", "gpu") not in (actual, actual.partition(":")[0]):
        raise ValueError(f"device must be None or {actual!r}, where a_fp4 is, not {name!r}")


@beside_first_tensor
def _weigh_inputs(tokens: paddle.Tensor, weights: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    return (tokens.astype("float32") * weights).astype(tokens.dtype), paddle.ones_like(weights)


def _quantize(*args: Any) -> tuple[paddle.Tensor, paddle.Tensor]:
    codes, scales = dispatch.run("quantize_fp4", reference.quantize_fp4, *args)
    return codes, scales


def _multiply(*args: Any) -> paddle.Tensor:
    backend = backend_for("auto", args[0], "nvfp4_w4a4")
    number = dispatch.CUDA_BACKENDS.get(backend, -1)
    return dispatch.run("fp4_group_mm", reference.fp4_group_mm, *args, number, backend=backend, cpu=cpu.fp4_group_mm)


@dispatch.traced
def scaled_fp4_quant(input: paddle.Tensor, input_global_scale: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Quantise bf16 or fp16 `input` [..., K], as rows [m, K], with one float32 global scale.

    Returns uint8 codes [m, K / 2], and swizzled scales [m rounded up to 128, K / 16 rounded up to 4] padded with zeros.
    """
    shape = check_tensor("input", input, HALF_TYPES)
    _check_width("input", shape[-1] if shape else 0)
    check_shape_among("input_global_scale", input_global_scale, _FLOAT32, [[], [1]], input)
    rows = input if len(shape) == 2 else input.flatten(0, -2) if len(shape) > 2 else input.unsqueeze(0)
    return _quantize(rows, input_global_scale, None, None, None, False)


@dispatch.traced
def scaled_fp4_experts_quant(
    input_tensor: paddle.Tensor,
    input_global_scale: paddle.Tensor,
    expert_offsets: paddle.Tensor,
    blockscale_offsets: paddle.Tensor,
    topk: int,
    expert_map: paddle.Tensor | None = None,
) -> tuple[paddle.Tensor, paddle.Tensor]:
    """Quantise rows [R, K] that are sorted by expert, each with its expert's entry of `input_global_scale` [E].

    The offsets, and `expert_map` (`input_permutation`, which gathers the rows from tokens), are `prepare_moe_input`'s.
    Returns codes [R, K / 2] and swizzled scales, in which expert e starts at row `blockscale_offsets[e]`.
    """
    _check_width("input_tensor", check_tensor("input_tensor", input_tensor, HALF_TYPES, ("rows", "width"))[1])
    (experts,) = check_tensor("input_global_scale", input_global_scale, _FLOAT32, ("experts",), input_tensor)
    check_int("the number of experts", experts, 1, MAX_EXPERTS)
    check_tensor("expert_offsets", expert_offsets, _INT32, (experts + 1,), input_tensor)
    check_tensor("blockscale_offsets", blockscale_offsets, _INT32, (experts + 1,), input_tensor)
    check_int("topk", topk, 1, MAX_TOP_K)
    if expert_map is not None:
        check_tensor("expert_map", expert_map, _INT32, ("rows",), input_tensor)
    return _quantize(input_tensor, input_global_scale, expert_offsets, blockscale_offsets, expert_map, False)


@dispatch.traced
def prepare_moe_input(
    topk_ids: paddle.Tensor,
    expert_offsets: paddle.Tensor | None,
    problem_sizes1: paddle.Tensor | None,
    problem_sizes2: paddle.Tensor | None,
    input_permutation: paddle.Tensor | None,
    output_permutation: paddle.Tensor | None,
    num_experts: int,
    n: int,
    k: int,
    blockscale_offsets: paddle.Tensor | None = None,
) -> list[paddle.Tensor]:
    """Sort the entries of `topk_ids` [M, T] by expert, keeping their order within one; `n` is I and `k` is H.

    Returns the six int32 outputs in the order of the arguments, and also fills those that are not None:

    - `expert_offsets` [E + 1]: where each expert's rows start;
    - `problem_sizes1` and `problem_sizes2` [E, 3]: (count, 2 n, k) and (count, k, n);
    - `input_permutation` [M * T]: each row's token;
    - `output_permutation` [M * T]: each entry's row, or -1 if its id names no expert;
    - `blockscale_offsets` [E + 1]: the offsets with every count rounded up to 128.
    """
    check_pairs("topk_ids", topk_ids)
    check_int("num_experts", num_experts, 1, MAX_EXPERTS)
    check_int("n", n, 1, MAX_WIDTH)
    check_int("k", k, 1, MAX_WIDTH)
    pairs = [topk_ids.shape[0] * topk_ids.shape[1]]
    targets = [
        ("expert_offsets", expert_offsets, [num_experts + 1]),
        ("problem_sizes1", problem_sizes1, [num_experts, 3]),
        ("problem_sizes2", problem_sizes2, [num_experts, 3]),
        ("input_permutation", input_permutation, pairs),
        ("output_permutation", output_permutation, pairs),
        ("blockscale_offsets", blockscale_offsets, [num_experts + 1]),
    ]
    for name, target, shape in targets:
        if target is not None:
            check_tensor(name, target, _INT32, shape, topk_ids)
    outputs = dispatch.run("sort_pairs", reference.sort_pairs, topk_ids, num_experts, n, k)
    for (_, target, _), output in zip(targets, outputs, strict=True):
        if isinstance(target, paddle.Tensor):
            if target.size:
                target.copy_(output, False)
        elif target is not None:
            paddle.assign(output, target)
    return outputs


@dispatch.traced
def shuffle_rows(
    input_tensor: paddle.Tensor, dst2src_map: paddle.Tensor, output_tensor_shape: Sequence[int]
) -> paddle.Tensor:
    """Row i of the result is row `dst2src_map[i]` (int32) of `input_tensor`, or zeros if there is no such row."""
    _, width = check_tensor("input_tensor", input_tensor, (*FLOAT_TYPES, *_SCALES), ("rows", "width"))
    if len(output_tensor_shape) != 2 or output_tensor_shape[1] != width:
        raise ValueError(f"output_tensor_shape must be [rows, {width}], not {list(output_tensor_shape)}")
    rows = output_tensor_shape[0]
    check_tensor("dst2src_map", dst2src_map, _INT32, (rows if isinstance(rows, int) else "rows",), input_tensor)
    return dispatch.run("gather_rows", reference.gather_rows, input_tensor, dst2src_map)


@dispatch.traced
def cutlass_fp4_group_mm(
    a_fp4: paddle.Tensor,
    b_fp4: paddle.Tensor,
    a_blockscale: paddle.Tensor,
    b_blockscale: paddle.Tensor,
    alphas: paddle.Tensor,
    out_dtype: paddle.dtype | str,
    device: object,
    params: Mapping[str, Any],
) -> paddle.Tensor:
    """Multiply each expert's rows of `a_fp4` [R, K / 2] by its matrix in `b_fp4` [E, N, K / 2], and return [R, N].

    `alphas` is 1 / (g of a * g of b): float32 [E], or [E, 2] for the two halves of N. Of `params`,
    "expert_offsets" and "blockscale_offsets" (E or E + 1 entries) are read; the rest follows from them and the shapes.
    `device` is None or that of `a_fp4`. The result is bf16 or fp16; rows of no expert are undefined.
    """
    rows, half_width = check_tensor("a_fp4", a_fp4, _CODES, ("rows", "width / 2"))
    _check_width("a_fp4", 2 * half_width)
    names = "b_fp4", "b_blockscale", "alphas"
    experts, _, _ = _check_weights(names, b_fp4, b_blockscale, alphas, ("experts", "rows", half_width), a_fp4)
    scale_rows, _ = check_tensor("a_blockscale", a_blockscale, _SCALES, ("rows", _scale_columns(2 * half_width)), a_fp4)
    if scale_rows >= 0:
        check_int("a_blockscale's rows", scale_rows, rows, multiple_of=SWIZZLE_ROWS)
    check_choice("out_dtype", dtype_name(out_dtype), ("bfloat16", "float16"))
    if device is not None and isinstance(a_fp4, paddle.Tensor):
        _check_device(device, a_fp4)
    offsets = []
    for key in ("expert_offsets", "blockscale_offsets"):
        offsets.append(params.get(key))
        check_shape_among(f'params["{key}"]', offsets[-1], _INT32, [[experts], [experts + 1]], a_fp4)
    tensors = a_fp4, b_fp4, a_blockscale, b_blockscale, alphas, *offsets
    return _multiply(*tensors, dtype_name(out_dtype) == "float16")


@dispatch.traced
def cutlass_moe_fp4(
    a: paddle.Tensor,
    a1_gscale: paddle.Tensor,
    w1_fp4: paddle.Tensor,
    w1_blockscale: paddle.Tensor,
    w1_alphas: paddle.Tensor,
    a2_gscale: paddle.Tensor,
    w2_fp4: paddle.Tensor,
    w2_blockscale: paddle.Tensor,
    w2_alphas: paddle.Tensor,
    topk_weights: paddle.Tensor,
    topk_ids: paddle.Tensor,
    params: object = None,
    apply_router_weight_on_input: bool = False,
) -> paddle.Tensor:
    """The routed experts on tokens `a` [M, H], with weights and activations in NVFP4.

    `w1_fp4` is [E, 2 I, H / 2] with gate's rows first, and `w2_fp4` [E, H, I / 2]. The global scales and alphas are
    float32 [E]; `w1_alphas` may be [E, 2], for gate and up. An id of -1 adds nothing. `params` is None, or has
    the sizes that the shapes give.
    """
    tokens, hidden = check_tensor("a", a, HALF_TYPES, ("tokens", "hidden"))
    _check_width("a", hidden)
    names = "w1_fp4", "w1_blockscale", "w1_alphas"
    experts, rows, _ = _check_weights(
        names, w1_fp4, w1_blockscale, w1_alphas, ("experts", "2 * intermediate", hidden // 2), a
    )
    check_int("w1_fp4's rows", rows, 2 * BLOCK, multiple_of=2 * BLOCK)
    _check_weights(
        ("w2_fp4", "w2_blockscale", "w2_alphas"), w2_fp4, w2_blockscale, w2_alphas, (experts, hidden, rows // 4), a
    )
    check_tensor("a1_gscale", a1_gscale, _FLOAT32, (experts,), a)
    check_tensor("a2_gscale", a2_gscale, _FLOAT32, (experts,), a)
    _, top_k = check_pairs("topk_ids", topk_ids, a)
    check_tensor("topk_ids", topk_ids, INDEX_TYPES, (tokens, top_k))
    check_tensor("topk_weights", topk_weights, FLOAT_TYPES, (tokens, top_k), a)
    if params is not None:
        sizes = {"num_experts": experts, "intermediate_size_per_partition": rows // 2, "hidden_size": hidden}
        for name, size in sizes.items():
            check_choice(f"params.{name}", getattr(params, name, size), (size,))
    weights = topk_weights
    if weights.dtype != paddle.float32:
        weights = beside_first_tensor(paddle.cast)(weights, "float32")
    if apply_router_weight_on_input:
        if top_k != 1:
            raise ValueError(f"apply_router_weight_on_input needs one expert for each token, not {top_k}")
        a, weights = _weigh_inputs(a, weights)

    offsets, _, _, row_tokens, pair_rows, scale_offsets = dispatch.run(
        "sort_pairs", reference.sort_pairs, topk_ids, experts, rows // 2, hidden
    )

    def product(
        quantized: tuple[paddle.Tensor, paddle.Tensor], codes: paddle.Tensor, *scales: paddle.Tensor
    ) -> paddle.Tensor:
        tensors = quantized[0], codes, quantized[1], *scales, offsets, scale_offsets
        return _multiply(*tensors, a.dtype == paddle.float16)

    both = product(_quantize(a, a1_gscale, offsets, scale_offsets, row_tokens, False), w1_fp4, w1_blockscale, w1_alphas)
    down = product(_quantize(both, a2_gscale, offsets, scale_offsets, None, True), w2_fp4, w2_blockscale, w2_alphas)
    return dispatch.run("reduce_rows", reduce_rows, down, weights, pair_rows, None, None, False, 1.0)
