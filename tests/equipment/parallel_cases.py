"""Layers and batches that the tests of parallelism share."""

import functools

import numpy as np
import paddle

from paddle_moe import FusedMoE, MoEConfig
from tests.equipment.moe_cases import array, assert_matches, float_weights, random_routing, tensor, tokens

# Six blocks of width with a short last one, and ten experts: neither divides among 4 or 8 ranks.
UNEVEN = MoEConfig(144, 720, 10, 4, shared_intermediate_size=336, swiglu_limit=1.5)
# From four ranks on, some hold nothing in either mode.
SCARCE = MoEConfig(128, 256, 3, 2, "sigmoid", routed_scaling_factor=2.5, shared_intermediate_size=128)
TOKEN_COUNTS = [5, 0, 70, 1, 33, 0, 2, 9]


def constructor_arguments(config, device="cpu", weight_format="fp8"):
    weights = dict(float_weights(config))
    if weight_format == "nvfp4_w4a4":
        weights["activation_scales"] = tensor([0.003, 0.002], "float32")
    return {name: value.to(device) for name, value in weights.items()} | {"weight_format": weight_format}


@functools.cache
def whole_layer(config, device="cpu", weight_format="fp8"):
    return FusedMoE.from_weights(config, **constructor_arguments(config, device, weight_format))


def batch(config, parallel, rank, dtype="bfloat16", counts=TOKEN_COUNTS):
    """Under tensor parallelism all ranks have the first one's."""
    rank = rank if parallel == "expert" else 0
    return tokens(config, counts[rank], dtype, seed=rank)


def skewed_routing(config, count):
    """Nearly everything goes to the last expert. Some ids name none, and the first token chooses nothing."""
    ids, weights = (values.numpy().copy() for values in random_routing(config, count, seed=count))
    ids[:, 0], ids[:, 1:], ids[1::7, 1], ids[2::5, 1], ids[:1] = config.num_experts - 1, -1, 0, 1 << 40, -1
    return paddle.to_tensor(ids, place="cpu"), paddle.to_tensor(weights, place="cpu")


def assert_agrees(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    if expected.size:
        assert_matches(*(np.atleast_2d(array(values)) for values in (actual, expected)))
