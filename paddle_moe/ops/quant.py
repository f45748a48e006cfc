"""FP8 block quantisation and SwiGLU, over whole matrices or over each expert's live rows."""

import paddle

from paddle_moe import dispatch
from paddle_moe.checks import HALF_TYPES, INDEX_TYPES, MAX_EXPERTS, check_choice, check_int, check_tensor
from paddle_moe.formats.fp8 import BLOCK
from paddle_moe.reference import quant as reference

_MAX_ROWS = 2**31 - 1


def _check_groups(input: paddle.Tensor, counts_name: str, counts: paddle.Tensor, width_multiple: int) -> None:
    num_groups, capacity, width = check_tensor("input", input, HALF_TYPES, ("experts", "capacity", "width"))
    check_int("input's number of experts", num_groups, 1, MAX_EXPERTS)
    check_int("input's width", width, width_multiple, multiple_of=width_multiple)
    if num_groups * capacity > _MAX_ROWS:
        raise ValueError(f"input must have at most {_MAX_ROWS} rows, not {num_groups * capacity}")
    shape = (num_groups, 1) if getattr(counts, "ndim", 1) == 2 else (num_groups,)
    check_tensor(counts_name, counts, INDEX_TYPES, shape, input)


def _quantize_rows(input: paddle.Tensor, block_size: int, use_ue8m0: bool, pad_rows: bool) -> list[paddle.Tensor]:
    _, width = check_tensor("input", input, HALF_TYPES, ("tokens", "width"))
    check_int("input's width", width, 1, multiple_of=BLOCK if pad_rows else 1)
    check_choice("block_size", block_size, (BLOCK,))
    return dispatch.run("per_token_quant", reference.per_token_quant, input, pad_rows, bool(use_ue8m0))


@dispatch.traced
def per_token_quant(input: paddle.Tensor, block_size: int, use_ue8m0: bool = False) -> list[paddle.Tensor]:
    """Quantise bf16 or fp16 `input` [T, D] in blocks of 128 values; the last block of a row may be short.

    Returns FP8 codes [T, D] and row-major scales: float32 [T, ceil(D / 128)], or with `use_ue8m0` four exponent bytes
    to an int32 word, [T, ceil(D / 512)].
    """
    return _quantize_rows(input, block_size, use_ue8m0, pad_rows=False)


@dispatch.traced
def per_token_quant_padding(input: paddle.Tensor, block_size: int, use_ue8m0: bool = False) -> list[paddle.Tensor]:
    """`per_token_quant` with column-major scales, padded with zeros to a multiple of 4 rows. D is a multiple of 128."""
    return _quantize_rows(input, block_size, use_ue8m0, pad_rows=True)


@dispatch.traced
def masked_per_token_quant(
    input: paddle.Tensor, recv_expert_count: paddle.Tensor, block_size: int, use_ue8m0: bool = False
) -> list[paddle.Tensor]:
    """Quantise the first `recv_expert_count[g]` rows of each expert in `input` [G, S, D]; D is a multiple of 128.

    Returns FP8 codes [G, S, D] and scales [G, S, columns], column-major within an expert. Other rows are undefined.
    """
    _check_groups(input, "recv_expert_count", recv_expert_count, BLOCK)
    check_choice("block_size", block_size, (BLOCK,))
    return dispatch.run("masked_quant", reference.masked_quant, input, recv_expert_count, False, bool(use_ue8m0))


@dispatch.traced
def group_swiglu_with_masked(input: paddle.Tensor, token_nums_per_expert: paddle.Tensor) -> paddle.Tensor:
    """silu(gate) * up for the live rows of `input` [G, S, 2 * I], gate first; I is a multiple of 8.

    Returns [G, S, I] in the input's dtype. Rows from `token_nums_per_expert[g]` on are undefined.
    """
    _check_groups(input, "token_nums_per_expert", token_nums_per_expert, 2 * 8)
    return dispatch.run("masked_swiglu", reference.masked_swiglu, input, token_nums_per_expert)


@dispatch.traced
def fused_mask_swiglu_fp8_quant(
    input: paddle.Tensor, token_nums_per_expert: paddle.Tensor, block_size: int, use_ue8m0: bool = False
) -> list[paddle.Tensor]:
    """`group_swiglu_with_masked`, then `masked_per_token_quant`, in one kernel and with the same bits."""
    _check_groups(input, "token_nums_per_expert", token_nums_per_expert, 2 * BLOCK)
    check_choice("block_size", block_size, (BLOCK,))
    return dispatch.run("masked_quant", reference.masked_quant, input, token_nums_per_expert, True, bool(use_ue8m0))


fused_swiglu_fp8_quant = fused_mask_swiglu_fp8_quant
