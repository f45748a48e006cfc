"""`FusedMoE` gives the experts that it chose, for a trainer to replay."""

import numpy as np
import paddle
import pytest

from paddle_moe import RMSNorm
from tests.equipment.moe_cases import ERNIE, make_layer, tokens
from tests.equipment.op_checks import assert_same_bits, replayed, to_numpy, to_paddle

pytestmark = pytest.mark.cpu_kernels


@pytest.mark.parametrize("shape", [[1], [2, 3], [40], [0]])
def test_they_are_the_routes_of_the_normalised_tokens(device, shape):
    layer, norm = make_layer(ERNIE, device), RMSNorm(ERNIE.hidden_size).to(device)
    x = to_paddle(to_numpy(tokens(ERNIE, np.prod(shape))).reshape(*shape, ERNIE.hidden_size), device)
    y, ids = layer(x, norm=norm, return_experts=True)
    assert_same_bits(y, layer(x, norm=norm))
    assert_same_bits(ids, layer.route(norm(x))[0])


def test_padding_rows_have_none(device):
    layer, x = make_layer(ERNIE, device), tokens(ERNIE, 12).to(device)
    ids = to_numpy(layer(x, live_rows=to_paddle(np.int32([7]), device), return_experts=True)[1])
    assert (ids[:7] == to_numpy(layer.route(x)[0])[:7]).all() and (ids[7:] == -1).all()


@pytest.mark.gpu
@pytest.mark.parametrize("count", [1, 20])
def test_a_cuda_graph_gives_those_of_each_replay(gpu, count):
    layer, (x, later) = make_layer(ERNIE, gpu), (tokens(ERNIE, count, seed=seed).to(gpu) for seed in (1, 2))
    _, ids = replayed(gpu, lambda: layer(x, return_experts=True), lambda: x.copy_(later, True))
    assert_same_bits(ids, layer.route(later)[0])


def test_a_static_graph_is_refused():
    layer = make_layer(ERNIE)

    def traced(x):
        return layer(x, return_experts=True)

    with pytest.raises(ValueError, match="return_experts needs an eager call"):
        paddle.jit.to_static(traced, full_graph=True)(tokens(ERNIE, 2, "float32"))
