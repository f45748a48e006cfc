"""Maps the positional arguments of FastDeploy's CUDA `moe_expert_ffn`, whose number varies by release, to ours."""

import functools
from collections.abc import Callable
from typing import Any

import paddle

_UNTIL_2_3 = (
    *("permute_input", "tokens_expert_prefix_sum", "up_gate_proj_weight", "down_proj_weight", "up_gate_proj_bias"),
    *("up_gate_proj_scale", "down_proj_scale", "down_proj_in_scale", "expert_idx_per_token", "quant_method"),
    *("used_in_ep_low_latency", "estimate_total_token_nums", "hadamard_block_size", "activation"),
)
_IN_2_4 = (*_UNTIL_2_3[:4], "up_proj_in_scale", *_UNTIL_2_3[4:])
_FROM_2_5 = (*_IN_2_4[:10], "max_tokens_per_expert", *_IN_2_4[10:])
_NAMES_BY_COUNT = {count: _UNTIL_2_3[:count] for count in range(11, 15)} | {15: _IN_2_4, 16: _FROM_2_5}


def takes_cuda_signatures(ffn: Callable[..., paddle.Tensor]) -> Callable[..., paddle.Tensor]:
    @functools.wraps(ffn)
    def call(*args: Any, **options: Any) -> paddle.Tensor:
        if len(args) not in _NAMES_BY_COUNT:
            return ffn(*args, **options)
        named = dict(zip(_NAMES_BY_COUNT[len(args)], args, strict=True))
        if named["quant_method"] == "weight_only_int8":
            options.setdefault("layout", "sm80")  # FastDeploy's CUDA backend always uses this layout.
        return ffn(**named, **options)

    return call
