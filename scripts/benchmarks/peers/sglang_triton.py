"""SGLang's Triton fused MoE, with the tiles that usually win on an H100."""

import functools
import itertools
from typing import NamedTuple

import torch
from sglang.srt.layers.moe.moe_runner.triton_utils import fused_moe

from benchmarks.peers import Experts, Weights, fp8_weights
from paddle_moe import MoEConfig


class Tile(NamedTuple):
    columns: int
    stages: int
    group: int = 1  # how many row tiles run side by side
    tma: bool = False

    def config(self, rows: int) -> dict[str, int]:
        sizes = {"BLOCK_SIZE_M": rows, "BLOCK_SIZE_N": self.columns, "BLOCK_SIZE_K": 128, "GROUP_SIZE_M": self.group}
        return sizes | {"num_warps": 4, "num_stages": self.stages}

    def __str__(self) -> str:
        return f"{self.columns} columns, {self.stages} stages, group {self.group}" + ", TMA" * self.tma


# By rows in a tile: the choices for the first GEMM, and for the second. Tile(128, 3, 32) is SGLang's default.
TILES = {
    16: ([Tile(64, 3), Tile(64, 5), Tile(128, 4)], [Tile(64, 3), Tile(64, 5), Tile(128, 3), Tile(128, 2, tma=True)]),
    32: ([Tile(128, 3), Tile(128, 5)], [Tile(128, 3), Tile(128, 2, tma=True)]),
    64: (
        [Tile(128, 3, 32), Tile(128, 3, 1, True), Tile(128, 4, 16, True)],
        [Tile(128, 3, 32), Tile(128, 3, 1, True), Tile(128, 3, 16, True)],
    ),
}
_OFF = ("use_int8_w8a8", "use_int8_w8a16", "use_int4_w4a16", "per_channel_quant", "no_combine", "inplace")
_ABSENT = ("b1", "b2", "w1_zp", "w2_zp", "a1_scale", "a2_scale", "routed_scaling_factor", "gemm1_alpha", "gemm1_limit")


def _experts(
    rows: int, up: Tile, down: Tile, weights: Weights, x: torch.Tensor, ids: torch.Tensor, shares: torch.Tensor
) -> torch.Tensor:
    (up_codes, up_scales), (down_codes, down_scales) = weights
    return fused_moe._fused_moe_kernel_sequence(
        x,
        up_codes,
        down_codes,
        shares,
        ids,
        *fused_moe.moe_align_block_size(ids, rows, len(up_codes)),
        config=up.config(rows),
        down_config=down.config(rows),
        up_moe_use_tma=up.tma,
        down_moe_use_tma=down.tma,
        use_fp8_w8a8=True,
        w1_scale=up_scales,
        w2_scale=down_scales,
        block_shape=[128, 128],
        activation="silu",
        is_gated=True,
        apply_router_weight_on_input=False,
        filter_expert=False,
        **dict.fromkeys(_OFF, False),
        **dict.fromkeys(_ABSENT),
    )


prepare = fp8_weights


def variants(config: MoEConfig, weight_format: str, tokens: int) -> dict[str, Experts]:
    rows_per_expert = tokens * config.top_k / config.num_experts
    suitable = {16: rows_per_expert <= 16, 32: 16 <= rows_per_expert <= 32, 64: rows_per_expert >= 32}
    return {
        f"{rows} rows; up: {up}; down: {down}": functools.partial(_experts, rows, up, down)
        for rows, choices in TILES.items()
        if suitable[rows]
        for up, down in itertools.product(*choices)
    }
