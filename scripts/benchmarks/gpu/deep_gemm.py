"""`ops.deep_gemm` on DeepSeek-V3's shapes."""

import functools
import math
from collections.abc import Iterator

import paddle
import torch

from benchmarks.gpu.harness import Case, Row, as_torch, measure, to_paddle
from paddle_moe.ops import deep_gemm
from paddle_moe.timing import COLD_BYTES

SHAPES = [(4096, 7168), (7168, 2048)]  # columns and depth: gate and up, then down
GROUPS_AND_ROWS = {
    "dense": [(1, 1), (1, 64), (1, 128), (1, 4096)],
    "contiguous": [(4, 8192), (8, 4096), (32, 256)],
    "masked": [(1, 1024), (4, 256), (32, 32)],
}
FEW_COLUMNS = [(1, 512, 7168), (64, 512, 7168)]  # rows, columns and depth: about the size of its KV projection
MASKED_CAPACITY = 4096


def draw_operand(*shape: int, block_rows: int) -> tuple[torch.Tensor, torch.Tensor]:
    codes = (torch.randn(shape, device="cuda", dtype=torch.bfloat16) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    return codes, (torch.rand(*shape[:-2], shape[-2] // block_rows, shape[-1] // 128, device="cuda") + 0.5) / 100


def check_rows(a: tuple[torch.Tensor, ...], b: tuple[torch.Tensor, ...], out: torch.Tensor) -> None:
    """For some rows of one group."""
    rows = a[0].float() * a[1].repeat_interleave(128, 1)
    expected = rows @ (b[0].float() * b[1].repeat_interleave(128, 0).repeat_interleave(128, 1)).T
    assert ((out.float() - expected).norm(dim=1) < 2**-8 * expected.norm(dim=1)).all()


def _run(kind: str, groups: int, rows: int, columns: int, depth: int) -> Row:
    a_shape = (groups, MASKED_CAPACITY) if kind == "masked" else (groups * rows,)
    codes, scales = draw_operand(*a_shape, depth, block_rows=1)
    a = to_paddle(codes), to_paddle(scales.mT).mT  # column-major, as DeepGEMM needs them
    out = paddle.empty([*a_shape, columns], "bfloat16")
    weights = draw_operand(groups, columns, depth, block_rows=128)
    indices = to_paddle(torch.arange(groups, device="cuda", dtype=torch.int32).repeat_interleave(rows))
    counts = paddle.full([groups], rows, "int32")
    calls = []
    for _ in range(max(math.ceil(COLD_BYTES / weights[0].numel()), 2)):
        b = [to_paddle(tensor[0] if kind == "dense" else tensor) for tensor in weights]
        calls.append(
            {
                "dense": functools.partial(deep_gemm.fp8_gemm_nt, a, b, out),
                "contiguous": functools.partial(deep_gemm.m_grouped_fp8_gemm_nt_contiguous, a, b, out, indices),
                "masked": functools.partial(deep_gemm.m_grouped_fp8_gemm_nt_masked, a, b, out, counts, rows),
            }[kind]
        )

    def last_rows(tensor: torch.Tensor) -> torch.Tensor:
        return (tensor[-1, :rows] if kind == "masked" else tensor)[-min(rows, 64) :]

    def check(_: None) -> None:
        check_rows((last_rows(codes), last_rows(scales)), (weights[0][-1], weights[1][-1]), last_rows(as_torch(out)))

    row = measure(calls, check, flush_cache=False)
    return row | {"tflops": round(2 * groups * rows * columns * depth / row["us"] / 1e6)}


def cases() -> Iterator[Case]:
    for kind, sizes in GROUPS_AND_ROWS.items():
        for groups, rows in sizes:
            for columns, depth in SHAPES:
                yield Case(
                    f"gemm/{kind}/{groups}x{rows}x{columns}x{depth}",
                    functools.partial(_run, kind, groups, rows, columns, depth),
                )
    for shape in FEW_COLUMNS:
        yield Case("gemm/dense/1x{}x{}x{}".format(*shape), functools.partial(_run, "dense", 1, *shape))
