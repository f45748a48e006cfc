"""DeepGEMM's products."""

import numpy as np

from paddle_moe import ops
from tests.equipment.catalogue.backends import FP8_BACKENDS
from tests.equipment.catalogue.calls import BF16, E4M3, FEW, MANY, THOUSANDS, Call, entry, live_rows
from tests.equipment.catalogue.quant import block_scales, fp8_rows
from tests.equipment.tolerances import HALF


def _product(dice, function, rows, groups, **more):
    """Tensors have the names that refusals give them."""
    columns = dice.pick("columns", 8, 136, 256, 520)
    depth = dice.pick("hidden", 16, 128, 400, *[1152, 2880] * bool(np.prod(rows) * columns < 1 << 17))
    a, a_scales = fp8_rows(dice, *rows, depth, packed=dice.flag("ue8m0"))
    packed = dice.flag("packed_weight_scales")
    b_scales = block_scales(dice, *groups, -(-columns // 128), width=depth, packed=packed, size=1 / 64)
    tensors = {
        "a's codes": a,
        "a's scales": a_scales,
        "b's codes": dice.normal(*groups, columns, depth, dtype=E4M3, size=64),
        "b's scales": b_scales.repeat(128, -2)[..., :columns, :] if packed else b_scales,
        "the output": dice.normal(*rows, columns, dtype=BF16),
    }

    def multiply(**given):
        a, a_scales, b, b_scales, *rest = given.values()
        function((a, a_scales), (b, b_scales), *rest)

    return Call(lambda device: multiply, tensors | more, {0: HALF}, written=("the output",))


@entry("fp8_gemm_nt", backend=FP8_BACKENDS)
def _dense(dice):
    call = _product(dice, ops.deep_gemm.fp8_gemm_nt, [dice.tokens(THOUSANDS)], [])
    if dtype := dice.pick("addend", None, BF16, np.float32):
        call.tensors["c"] = dice.normal(*call.tensors["the output"].shape, dtype=dtype)
    call.by_row = tuple(name for name in call.tensors if not name.startswith("b's"))
    return call


@entry("m_grouped_fp8_gemm_nt_contiguous", backend=FP8_BACKENDS)
def _contiguous(dice):
    groups, rows = dice.pick("groups", FEW), dice.tokens(range(400, 1500))
    segments = -(-rows // 128)
    owners = np.sort(dice.values.integers(groups, size=segments))
    counts = np.where(np.diff(owners, append=-1) == 0, 128, dice.counts(segments, 128))
    indices = np.where(live_rows(counts, 128), owners[:, None], -1).ravel()[:rows].astype(np.int32)
    call = _product(dice, ops.deep_gemm.m_grouped_fp8_gemm_nt_contiguous, [rows], [groups], m_indices=indices)
    call.defined = {0: indices >= 0}
    return call


@entry("m_grouped_fp8_gemm_nt_masked", backend=FP8_BACKENDS)
def _masked_product(dice):
    groups, capacity, expected = dice.pick("groups", FEW), dice.tokens(), dice.pick("expected", FEW, MANY, 5000)

    def multiply(*tensors):
        ops.deep_gemm.m_grouped_fp8_gemm_nt_masked(*tensors, expected)

    return _product(dice, multiply, [groups, capacity], [groups], masked_m=dice.counts(groups, capacity))
