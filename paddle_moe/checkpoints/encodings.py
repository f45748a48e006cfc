"""The ways in which checkpoints store one matrix. The tensors' names, types and shapes tell them apart."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import paddle

from paddle_moe.checkpoints.matrix import Cell
from paddle_moe.checks import FLOAT_TYPES, FP8
from paddle_moe.formats import CODE_TYPES, nvfp4
from paddle_moe.formats.fp8 import BLOCK

KNOWN = f"floats, FP8 in blocks of {BLOCK} x {BLOCK}, or NVFP4 from ModelOpt or compressed-tensors"


class Part(NamedTuple):
    """One of the tensors of a matrix."""

    suffix: str
    dtypes: tuple[paddle.dtype, ...]
    cell: Cell
    convert: Callable[[paddle.Tensor], paddle.Tensor] = lambda tensor: tensor  # to what its kind holds


class Encoding(NamedTuple):
    kind: str
    parts: tuple[Part, ...]  # in the order of the kind's tensors
    input_scale: Part | None = None  # of calibrated activations; a checkpoint may go without


def _floats(scales: paddle.Tensor) -> paddle.Tensor:
    return scales.astype("float32")


def _powers_of_two(scales: paddle.Tensor) -> paddle.Tensor:
    scales = _floats(scales)
    if (np.frexp(scales.cpu().numpy())[0] != 0.5).any():
        raise ValueError("has scales that are not powers of two, though scale_fmt is ue8m0")
    return scales


def _positive(scale: paddle.Tensor) -> paddle.Tensor:
    scale = _floats(scale)
    if not 0 < scale.item() < float("inf"):
        raise ValueError(f"must be positive and finite, not {scale.item()}")
    return scale


def _inverted(scale: paddle.Tensor) -> paddle.Tensor:
    return _positive(scale).reciprocal()


def _nvfp4(codes: str, overall: str, input_scale: str, convert: Callable[..., paddle.Tensor]) -> Encoding:
    parts = (
        Part(codes, (paddle.uint8,), (1, 2)),
        Part("weight_scale", (FP8,), (1, nvfp4.BLOCK)),
        Part(overall, FLOAT_TYPES, (None, None), convert),
    )
    return Encoding("nvfp4", parts, Part(input_scale, FLOAT_TYPES, (None, None), convert))


def _block_fp8(codes: str, scales: str, code_types: tuple[paddle.dtype, ...], is_ue8m0: bool) -> Encoding:
    kind, convert = ("fp8_ue8m0", _powers_of_two) if is_ue8m0 else ("fp8", _floats)
    return Encoding(kind, (Part(codes, code_types, (1, 1)), Part(scales, FLOAT_TYPES, (BLOCK, BLOCK), convert)))


# Keys of quantization_config, and the values that we compute. The tensors themselves show the rest.
_ACCEPTED = {
    "quant_method": ("fp8", "modelopt", "modelopt_fp4", "compressed-tensors"),
    "weight_block_size": ([BLOCK, BLOCK],),
    "activation_scheme": ("dynamic",),
    "scale_fmt": ("float", "ue8m0"),
    "moe_quant_type": ("block_wise_fp8",),
    "transform_config": (),  # rotations of the activations
}


def encodings_of(settings: dict[str, Any]) -> tuple[Encoding, ...]:
    """Those that a checkpoint with this config may hold. Refuses a quantisation that we cannot compute."""
    quantization = settings.get("quantization_config") or {}
    if not isinstance(quantization, dict):
        raise ValueError(f"quantization_config must be an object, not {quantization!r}")
    for key, accepted in _ACCEPTED.items():
        if quantization.get(key) and quantization[key] not in accepted:
            raise ValueError(f"quantization_config has {key} {quantization[key]!r}, but weights must be {KNOWN}")
    is_ue8m0 = quantization.get("scale_fmt") == "ue8m0"
    return (
        _nvfp4("weight", "weight_scale_2", "input_scale", _positive),  # ModelOpt
        _nvfp4("weight_packed", "weight_global_scale", "input_global_scale", _inverted),  # compressed-tensors
        _block_fp8("weight", "weight_scale_inv", (FP8,), is_ue8m0),
        _block_fp8("quant_weight", "weight_scale", CODE_TYPES, is_ue8m0),  # FastDeploy
        _block_fp8("weight", "weight_scale", (FP8,), is_ue8m0),  # compressed-tensors
        Encoding("bf16", (Part("weight", FLOAT_TYPES, (1, 1)),)),
    )
