"""A router's tensors. Its float32 weights are three bf16 terms that add up to them, for the tensor cores."""

from typing import NamedTuple

import paddle

from paddle_moe import copies

TERMS = 3


class Router(NamedTuple):
    terms: paddle.Tensor  # bf16 [3, logits, hidden]: a row for each expert, and then one for a gate on the shared one
    used_terms: paddle.Tensor  # int32 [1]: the later terms are zeros
    bias: paddle.Tensor  # float32 [experts], added to the scores for the choice only
    logit_bias: paddle.Tensor | None = None  # float32 [logits]

    @property
    def tensors(self) -> list[paddle.Tensor]:
        return list(self[:3] if self.logit_bias is None else self)


def check_expert_table(name: str, table: paddle.Tensor, num_experts: int) -> None:
    entries = table.cpu().numpy()
    if len(wild := entries[(entries < 0) | (entries >= num_experts)]):
        raise ValueError(f"{name} must name experts from 0 to {num_experts - 1}, not {wild[0]}")


def split_terms(weight: paddle.Tensor) -> tuple[paddle.Tensor, paddle.Tensor]:
    """The terms of a float [experts, hidden] matrix, and how many of them are needed."""
    if weight.dtype == paddle.bfloat16:  # with no arithmetic, and no wait for the device
        zeros = paddle.zeros_like(weight)
        return copies.stack([weight, zeros, zeros]), paddle.full([1], 1, "int32", device=weight.place)
    rest, terms, used = weight.astype("float32"), [], 1
    for _ in range(TERMS):
        terms.append(rest.astype("bfloat16").astype("float32"))
        rest = rest - terms[-1]
        used += bool((rest != 0).any())
    used_terms = paddle.full([1], min(used, TERMS), "int32", device=weight.place)
    return paddle.stack(terms).astype("bfloat16"), used_terms


def join_terms(terms: paddle.Tensor) -> paddle.Tensor:
    first, second, third = paddle.unstack(terms.astype("float32"))
    return first + (second + third)
