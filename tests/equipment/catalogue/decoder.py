"""The embedding, the norm and the activation, and the dense layers."""

import functools

import numpy as np

from paddle_moe import MLP, Linear, RMSNorm, ops
from paddle_moe.dispatch import CUDA_BACKENDS
from paddle_moe.layers.linear import LINEAR_FORMATS
from tests.equipment.catalogue.backends import GPU_BACKENDS
from tests.equipment.catalogue.calls import BF16, FEW, Call, Dice, entry, op
from tests.equipment.op_checks import to_paddle
from tests.equipment.tolerances import HALF

FLOAT_TYPES = (BF16, np.float16, np.float32)


def _rows(dice, *widths):
    return dice.normal(dice.tokens(), dice.pick("hidden", *widths), dtype=dice.pick("dtype", *FLOAT_TYPES))


@entry("embedding")
def _embedding(dice):
    vocab, hidden = dice.pick("vocab", FEW, 300), dice.pick("hidden", 16, 400, 2880)
    weight = dice.normal(vocab, hidden, dtype=dice.pick("dtype", *FLOAT_TYPES))
    ids = dice.values.integers(-1, vocab + 1, dice.tokens()).astype(dice.index_type())
    return Call(op(ops.embedding, scale=dice.pick("scale", 1.0, 11.3)), {"ids": ids, "weight": weight})


@entry("rms_norm")
def _norm(dice):
    x = _rows(dice, 16, 128, 400, 2880, 7168)
    residual = dice.normal(*x.shape, dtype=x.dtype) if dice.flag("with_residual") else None
    tensors = {"x": x, "weight": dice.positive(x.shape[1]), "residual": residual}
    by_row = ("x",) if residual is None else ("x", "residual")
    return Call(op(ops.rms_norm, eps=dice.pick("eps", 1e-6, 0.5)), tensors, {0: HALF}, by_row=by_row)


@entry("swiglu")
def _swiglu(dice):
    bind = op(ops.swiglu, limit=dice.pick("limit", None, 1.5))
    return Call(bind, {"x": _rows(dice, 32, 288, 5760)}, {0: HALF}, by_row=("x",))


def fused(dice, x, out_features, layers, out_dtype=None):
    """A `bind` and its tensors for `layers(device)`, with some of the steps around it taken in."""
    has_norm, scale = dice.flag("with_norm"), dice.pick("scale", 1.0, 0.22)
    tensors, options = {"x": x}, {"scale": scale} | ({"out_dtype": out_dtype} if out_dtype else {})
    if dice.flag("with_residual"):
        tensors["residual"] = dice.normal(len(x), out_features, dtype=np.dtype(out_dtype or x.dtype).type, size=0.2)
    is_invariant = dice.pick("invariant", False, False, True)

    @functools.cache
    def bind(device):
        for layer in layers(device).sublayers(include_self=True) if is_invariant else ():
            if getattr(layer, "backend", None) in CUDA_BACKENDS:
                layer._make_batch_invariant()
        weight = to_paddle(Dice().positive(x.shape[1]), device)
        norm = RMSNorm(x.shape[1], 0.5, _state={"weight": weight}) if has_norm else None
        return functools.partial(layers(device), norm=norm, **options)

    return bind, tensors


def _matrix(rows, depth, device):
    dice = Dice()
    return to_paddle((dice.normal(rows, depth) * dice.positive(rows, 1, size=depth**-0.5)).astype(BF16), device)


@entry("Linear", weight_format=["fp8", "fp8_ue8m0"], backend=["sm100"])
@entry("Linear", weight_format=["int8"], backend=["reference"])
@entry("Linear", weight_format=LINEAR_FORMATS, backend=GPU_BACKENDS)
def _linear(dice, weight_format):
    x, columns, biased = _rows(dice, 16, 128, 400, 2880), dice.pick("columns", 13, 136, 517), dice.flag("bias")

    @functools.cache
    def layers(device):
        bias = to_paddle(Dice().normal(columns, size=0.3), device) if biased else None
        return Linear.from_weights(_matrix(columns, x.shape[1], device), bias, weight_format)

    bind, tensors = fused(dice, x, columns, layers, dice.pick("out_dtype", None, "float32"))
    return Call(bind, tensors, {0: HALF}, by_row=tuple(tensors))


@entry("MLP", weight_format=["bf16"])
def _mlp(dice, weight_format):
    x, width = _rows(dice, 16, 144, 1152), dice.pick("width", 16, 208)

    @functools.cache
    def layers(device):
        matrices = _matrix(2 * width, x.shape[1], device), _matrix(x.shape[1], width, device)
        return MLP.from_weights(*matrices, weight_format, swiglu_limit=1.5)

    bind, tensors = fused(dice, x, x.shape[1], layers)
    return Call(bind, tensors, {0: HALF}, by_row=tuple(tensors))
