"""Weight formats: how matrices are stored, and the arithmetic that each name stands for."""

from paddle_moe.checks import check_choice
from paddle_moe.formats.base import CODE_TYPES, Encoding, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.bf16 import Bf16
from paddle_moe.formats.experts import Experts
from paddle_moe.formats.fp8 import Fp8, Fp8Ue8m0
from paddle_moe.formats.int8 import Int8
from paddle_moe.formats.nvfp4 import Nvfp4, Nvfp4W4a4

__all__ = ["CODE_TYPES", "FORMATS", "Encoding", "Experts", "Stack", "TensorSpec", "WeightFormat", "format_named"]

FORMATS: dict[str, WeightFormat] = {
    each.name: each for each in (Fp8(), Fp8Ue8m0(), Nvfp4(), Nvfp4W4a4(), Int8(), Bf16())
}


def format_named(name: str) -> WeightFormat:
    check_choice("weight_format", name, FORMATS)
    return FORMATS[name]
