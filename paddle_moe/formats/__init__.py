"""Weight formats: how matrices are stored, and the arithmetic that each name stands for."""

from typing import NamedTuple

from paddle_moe.checks import check_choice
from paddle_moe.formats.base import CODE_TYPES, Encoding, Stack, TensorSpec, WeightFormat
from paddle_moe.formats.bf12 import Bf12
from paddle_moe.formats.bf16 import Bf16
from paddle_moe.formats.experts import Experts
from paddle_moe.formats.fp8 import Fp8, Fp8Ue8m0
from paddle_moe.formats.fp8_channel import Fp8Channel
from paddle_moe.formats.int4 import Int4
from paddle_moe.formats.int8 import Int8
from paddle_moe.formats.mxfp4 import Mxfp4
from paddle_moe.formats.nvfp4 import Nvfp4, Nvfp4W4a4

__all__ = [
    "CODE_TYPES",
    "FORMATS",
    "Encoding",
    "Experts",
    "Formats",
    "Stack",
    "TensorSpec",
    "WeightFormat",
    "format_named",
]

FORMATS: dict[str, WeightFormat] = {
    each.name: each
    for each in (Fp8(), Fp8Ue8m0(), Fp8Channel(), Nvfp4(), Nvfp4W4a4(), Mxfp4(), Int4(), Int8(), Bf12(), Bf16())
}


def format_named(name: str) -> WeightFormat:
    check_choice("weight_format", name, FORMATS)
    return FORMATS[name]


class Formats(NamedTuple):
    """The formats of an MoE layer's routed and shared experts."""

    routed: WeightFormat
    shared: WeightFormat

    @classmethod
    def named(cls, weight_format: str, shared_format: str | None = None) -> "Formats":
        """The shared expert's format defaults to the routed experts'. Only the routed ones have activation scales."""
        routed = format_named(weight_format)
        if shared_format is None:
            return cls(routed, routed)
        check_choice(
            "shared_format",
            shared_format,
            [name for name, kind in FORMATS.items() if kind is routed or not kind.calibrated],
        )
        return cls(routed, FORMATS[shared_format])
