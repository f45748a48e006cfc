"""FastDeploy's WINT4 and WINT8: what `paddle.nn.quant.weight_quantize` makes for NVIDIA GPUs from sm75 on.

A weight is a signed level times its row's scale. The levels are stored unsigned, and shuffled within tiles of 64
columns by four rows (WINT4) or two (WINT8).
"""

import functools

import numpy as np
import paddle

from paddle_moe.checkpoints.encodings import SCALE_TYPES, Encoding, Part, Tensors, scale_values
from paddle_moe.checkpoints.integers import assemble_groups, on_host
from paddle_moe.ops.int8_layouts import plain_int8_weight

BITS = {"wint4": 4, "wint8": 8}

_TILE_DEPTH = 64
_CHECKED_ROWS = 256
_LEAST_PEAK = {4: 7, 8: 120}  # A scale that was rounded up to 16 bits leaves WINT8's largest level below 127.
_LEAST_SCALE = 2.0**-18  # Below this, fp16 rounds a scale too coarsely for that to hold.


def _plain_int4(stored: np.ndarray) -> np.ndarray:
    """Bytes [rows, depth / 2] with the even column in the low half, from the stored bytes [rows / 2, depth]."""
    rows, depth = 2 * stored.shape[0], stored.shape[1]
    words = stored.view("uint32").reshape(rows // 4, depth // _TILE_DEPTH, 4, 2, 4).swapaxes(1, 2).copy()
    # Among 32 columns, nibbles i and 4 + i of word w hold columns 8 * i + 2 * w and the next.
    pairs = [(words >> 4 * i & 0x0F | words >> 4 * i + 12 & 0xF0).astype("uint8").view("uint32") for i in range(4)]
    return np.concatenate(pairs, axis=-1).view("uint8").reshape(rows, depth // 2)


def _check_layout(bits: int, codes: np.ndarray, scales: np.ndarray) -> None:
    """Nothing records the layout. But every row has a weight at the top level, which another layout moves elsewhere."""
    codes, scales = codes[:_CHECKED_ROWS].astype("int16"), scales[:_CHECKED_ROWS, 0]
    levels = np.hstack([codes & 15, codes >> 4]) - 8 if bits == 4 else codes
    if ((np.abs(levels).max(axis=1) < _LEAST_PEAK[bits]) & (scales >= _LEAST_SCALE)).any():
        raise ValueError(
            f"is not WINT{bits} as weight_quantize writes it for NVIDIA GPUs from sm75 on, since some rows lack their "
            "largest level. It may be laid out for another device: load the model's 16-bit checkpoint instead"
        )


def _assemble(bits: int, shape: tuple[int, int], stored: paddle.Tensor, scales: paddle.Tensor) -> Tensors:
    rows, depth = shape
    if rows % 16 or depth % _TILE_DEPTH:
        raise ValueError(f"must have a multiple of 16 outputs and of 64 inputs as WINT{bits}, not {rows} and {depth}")
    stored = stored.contiguous()
    codes = on_host(_plain_int4(stored.numpy())) if bits == 4 else plain_int8_weight(stored.view("int8"), "sm80")
    _check_layout(bits, codes.numpy(), scales.numpy())
    return assemble_groups(4, None, shape, codes, scales) if bits == 4 else (codes, scales)


def encodings(bits: int) -> list[Encoding]:
    """FastDeploy's older loader calls the codes `quant_weight`, and its newer one `weight`."""
    scales = Part("weight_scale", SCALE_TYPES, (1, None), scale_values)
    return [
        Encoding(
            f"int{bits}",
            (Part(codes, (paddle.int8,), (8 // bits, 1), tiled=True), scales),
            assemble=functools.partial(_assemble, bits),
        )
        for codes in ("quant_weight", "weight")
    ]
