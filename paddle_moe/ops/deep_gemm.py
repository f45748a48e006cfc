"""Block-FP8 matrix products, under DeepGEMM's old and new names.

Operands are `(codes, scales)` pairs with the depth last, and each call fills the caller's bf16 output. Scales are read
in place, in any layout. They are float32, one for each 1 x 128 block of `a` and each 128 x 128 block of `b`; or int32
words of four ue8m0 bytes along the depth, where `b` repeats a block's byte on each of its rows.
"""

from collections.abc import Sequence

import paddle

from paddle_moe import dispatch
from paddle_moe.backends import backend_for, cpu
from paddle_moe.checks import (
    FP8,
    MAX_PAIRS,
    SCALE_TYPES,
    check_choice,
    check_codes_and_scales,
    check_int,
    check_tensor,
    memoized,
)
from paddle_moe.formats.fp8 import num_blocks
from paddle_moe.reference import gemm as reference

Operand = Sequence[paddle.Tensor]
_DENSE, _CONTIGUOUS, _MASKED = range(3)


@memoized
def _check(
    a_codes: paddle.Tensor,
    a_scale: paddle.Tensor,
    b_codes: paddle.Tensor,
    b_scale: paddle.Tensor,
    out: paddle.Tensor,
    addend: paddle.Tensor | None,
    groups: paddle.Tensor | None,
    layout: int,
) -> str:
    """Returns the operands' weight format."""
    masked, groups_name = layout == _MASKED, "masked_m" if layout == _MASKED else "m_indices"
    *a_rows, depth = check_tensor("a's codes", a_codes, (FP8,), ("groups", "rows", "depth")[0 if masked else 1 :])
    group_axis: list[int | str] = [] if layout == _DENSE else [a_rows[0] if masked else "groups"]
    *b_groups, columns, _ = check_tensor("b's codes", b_codes, (FP8,), [*group_axis, "columns", depth], a_codes)
    check_int("the depth", depth, 16, multiple_of=16)
    check_int("the number of columns", columns, 8, multiple_of=8)
    if b_groups == [0] and not masked:
        raise ValueError("b must have at least one group, not 0")
    if a_rows[-1] * (a_rows[0] if masked else 1) > MAX_PAIRS:
        raise ValueError(f"a must have at most {MAX_PAIRS} rows, not {a_rows}")

    blocks, words = num_blocks(depth), -(-num_blocks(depth) // 4)
    a_packed, b_packed = (getattr(scale, "dtype", None) == paddle.int32 for scale in (a_scale, b_scale))
    padded_rows = [a_rows[-1] + -a_rows[-1] % 4]
    scale_rows = padded_rows if layout == _DENSE and getattr(a_scale, "shape", [])[:1] == padded_rows else a_rows
    check_tensor("a's scales", a_scale, SCALE_TYPES, [*scale_rows, words if a_packed else blocks], a_codes)
    block_shape = [columns, words] if b_packed else [num_blocks(columns), blocks]
    check_tensor("b's scales", b_scale, SCALE_TYPES, b_groups + block_shape, a_codes)
    check_tensor("the output", out, (paddle.bfloat16,), [*a_rows, columns], a_codes)
    if layout != _DENSE:
        column = [1] if masked and getattr(groups, "ndim", 1) == 2 else []
        check_tensor(groups_name, groups, (paddle.int32,), a_rows[:1] + column, a_codes)
    if addend is not None:
        check_tensor("c", addend, (paddle.bfloat16, paddle.float32), [*a_rows, columns], a_codes)
    return "fp8_ue8m0" if a_packed and b_packed else "fp8"


@dispatch.untraced
def _run(
    layout: int,
    a: Operand,
    b: Operand,
    out: paddle.Tensor,
    recipe: Sequence[int] | None,
    groups: paddle.Tensor | None = None,
    expected_rows: int = 1,
    addend: paddle.Tensor | None = None,
) -> None:
    if recipe is not None:
        check_choice("recipe", tuple(recipe), (None, (1, 128, 128)))
    (a_codes, a_scale), (b_codes, b_scale) = check_codes_and_scales("a", a), check_codes_and_scales("b", b)
    weight_format = _check(a_codes, a_scale, b_codes, b_scale, out, addend, groups, layout)
    if isinstance(out, paddle.Tensor) and (not out.is_contiguous() or out.data_ptr() % 16) and out.size:
        raise ValueError(f"the output must be contiguous and aligned to 16 bytes, not have strides {out.strides}")
    backend = backend_for("auto", a_codes, weight_format)
    args = a_codes, a_scale, b_codes, b_scale, groups, addend, out, expected_rows, dispatch.CUDA_BACKENDS.get(backend)
    dispatch.run("fp8_gemm", reference.fp8_gemm, *args, backend=backend, cpu=cpu.fp8_gemm)


def fp8_gemm_nt(
    a: Operand,
    b: Operand,
    d: paddle.Tensor,
    c: paddle.Tensor | None = None,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d = a @ b.T + c`, for `a` [rows, depth] and `b` [columns, depth]. `c` may be `d`.

    Nothing is compiled and no scale is cast, so the last two arguments change nothing.
    """
    _run(_DENSE, a, b, d, recipe, None, 1, c)


def m_grouped_fp8_gemm_nt_contiguous(
    a: Operand,
    b: Operand,
    d: paddle.Tensor,
    m_indices: paddle.Tensor,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d[r] = a[r] @ b[m_indices[r]].T`, for `a` [rows, depth] and `b` [groups, columns, depth].

    A group's rows start on a multiple of 128. A row whose group is not that of the first of its 128 rows gives NaN,
    and rows marked -1 are undefined in `d`.
    """
    _run(_CONTIGUOUS, a, b, d, recipe, m_indices)


def m_grouped_fp8_gemm_nt_masked(
    a: Operand,
    b: Operand,
    d: paddle.Tensor,
    masked_m: paddle.Tensor,
    expected_m: int,
    recipe: Sequence[int] | None = None,
    compiled_dims: str = "nk",
    disable_ue8m0_cast: bool = False,
) -> None:
    """`d[g, :masked_m[g]] = a[g, :masked_m[g]] @ b[g].T`, for `a` [groups, capacity, depth].

    Other rows of `d` stay as they are. `expected_m`, the usual count, is a hint and never a bound.
    """
    check_int("expected_m", expected_m, 1)
    _run(_MASKED, a, b, d, recipe, masked_m, min(expected_m, MAX_PAIRS))


def gemm_fp8_fp8_bf16_nt(lhs: Operand, rhs: Operand, out: paddle.Tensor) -> None:
    fp8_gemm_nt(lhs, rhs, out)


def m_grouped_gemm_fp8_fp8_bf16_nt_contiguous(
    lhs: Operand, rhs: Operand, out: paddle.Tensor, m_indices: paddle.Tensor
) -> None:
    m_grouped_fp8_gemm_nt_contiguous(lhs, rhs, out, m_indices)


def m_grouped_gemm_fp8_fp8_bf16_nt_masked(
    lhs: Operand, rhs: Operand, out: paddle.Tensor, masked_m: paddle.Tensor, expected_m: int
) -> None:
    m_grouped_fp8_gemm_nt_masked(lhs, rhs, out, masked_m, expected_m)
