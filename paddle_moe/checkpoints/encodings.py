"""The ways in which checkpoints store one matrix. The tensors' names tell them apart, never their values."""

from typing import Any, NamedTuple

import paddle

from paddle_moe.checks import FLOAT_TYPES, FP8
from paddle_moe.formats import CODE_TYPES
from paddle_moe.reference.fp8 import BLOCK


class Part(NamedTuple):
    """One of the tensors of a matrix."""

    suffix: str
    dtypes: tuple[paddle.dtype, ...]  # the usual one first
    cell: tuple[int, int] | None  # the weights' rows and columns that one entry covers; None for all of them
    inverted: bool = False  # whether it holds the reciprocal of what our format does


class Encoding(NamedTuple):
    weight_format: str
    parts: tuple[Part, ...]  # in the order of the format's tensors
    input_scale: Part | None = None  # of calibrated activations; a checkpoint may go without


_SCALE_TYPES = (paddle.float32, paddle.bfloat16, paddle.float16)


def _block_fp8(codes: str, scales: str, code_types: tuple[paddle.dtype, ...] = (FP8,)) -> Encoding:
    return Encoding("fp8", (Part(codes, code_types, (1, 1)), Part(scales, _SCALE_TYPES, (BLOCK, BLOCK))))


def _nvfp4(codes: str, global_scale: str, input_scale: str, inverted: bool) -> Encoding:
    parts = (
        Part(codes, (paddle.uint8,), (1, 2)),
        Part("weight_scale", (FP8,), (1, 16)),
        Part(global_scale, _SCALE_TYPES, None, inverted),
    )
    return Encoding("nvfp4", parts, Part(input_scale, _SCALE_TYPES, None, inverted))


FLOATS = Encoding("bf16", (Part("weight", FLOAT_TYPES, (1, 1)),))
HUGGING_FACE_FP8 = _block_fp8("weight", "weight_scale_inv")
PADDLE_FP8 = _block_fp8("quant_weight", "weight_scale", CODE_TYPES)
COMPRESSED_FP8 = _block_fp8("weight", "weight_scale")
MODELOPT_NVFP4 = _nvfp4("weight", "weight_scale_2", "input_scale", inverted=False)
COMPRESSED_NVFP4 = _nvfp4("weight_packed", "weight_global_scale", "input_global_scale", inverted=True)

# One whose names are all among another's comes after it.
ENCODINGS = (MODELOPT_NVFP4, COMPRESSED_NVFP4, HUGGING_FACE_FP8, PADDLE_FP8, COMPRESSED_FP8, FLOATS)

KNOWN = f"floats, FP8 in blocks of {BLOCK} x {BLOCK}, or NVFP4 from ModelOpt or compressed-tensors"

# Keys of quantization_config, and the values that we compute. The tensors themselves show the rest.
_ACCEPTED = {
    "quant_method": ("fp8", "modelopt", "modelopt_fp4", "compressed-tensors"),
    "weight_block_size": ([BLOCK, BLOCK],),
    "activation_scheme": ("dynamic",),
    "scale_fmt": ("float", "ue8m0"),
    "moe_quant_type": ("block_wise_fp8",),
    "transform_config": (),  # rotations of the activations
}


def fp8_format_of(settings: dict[str, Any]) -> str:
    """Refuse a quantisation that we cannot compute, and return the format of any FP8 weights."""
    quantization = settings.get("quantization_config") or {}
    if not isinstance(quantization, dict):
        raise ValueError(f"quantization_config must be an object, not {quantization!r}")
    for key, accepted in _ACCEPTED.items():
        if quantization.get(key) and quantization[key] not in accepted:
            raise ValueError(f"quantization_config has {key} {quantization[key]!r}, but experts must be {KNOWN}")
    return "fp8_ue8m0" if quantization.get("scale_fmt") == "ue8m0" else "fp8"
