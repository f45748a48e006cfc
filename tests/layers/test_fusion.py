"""`Linear`, `MLP` and `FusedMoE` with the norm before them and the residual sum after them."""

import numpy as np
import paddle
import pytest

from paddle_moe import MLP, Embedding, FP8Linear, FusedMoE, Linear, MoEConfig, RMSNorm, ops
from paddle_moe.formats import FORMATS
from paddle_moe.layers.linear import LINEAR_FORMATS
from paddle_moe.parallel.shard import MODES
from tests.equipment.moe_cases import array, make_layer, relative_error, tensor
from tests.equipment.op_checks import assert_same_bits, replayed
from tests.equipment.parallel_cases import UNEVEN, assert_agrees, constructor_arguments, whole_layer
from tests.equipment.played_ranks import play_well, played_groups

pytestmark = pytest.mark.cpu_kernels
HIDDEN = 144
CONFIG = MoEConfig(HIDDEN, 48, 4, 2, shared_intermediate_size=32)
every_layer = pytest.mark.parametrize("kind", ["Linear", "MLP", "FusedMoE"])


def normal(*shape, seed=0, size=1.0, dtype="bfloat16", device="cpu"):
    return tensor(size * np.random.default_rng(seed).standard_normal(shape), dtype).to(device)


def make_norm(device, width=HIDDEN):
    norm = RMSNorm(width, 0.25).to(device)
    norm.set_state_dict({"weight": normal(width, seed=5, size=0.3, dtype="float32") + 1})
    return norm


def make(kind, device):
    if kind == "FusedMoE":
        return make_layer(CONFIG, device, weight_format="bf16")
    first, second = (normal(*shape, size=0.1, device=device) for shape in ((2 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN)))
    return MLP.from_weights(first, second, "bf16") if kind == "MLP" else Linear.from_weights(second, first[0], "bf16")


@pytest.mark.parametrize("weight_format", LINEAR_FORMATS)
@pytest.mark.parametrize(("rows", "width"), [(1, 1), (3, 203), (70, 7), (300, 264)])
def test_linear_is_the_product_of_its_stored_values(device, weight_format, rows, width):
    kind, x, bias = FORMATS[weight_format], normal(rows, 400, seed=1), normal(width, seed=2, dtype="float32")
    layer = Linear.from_weights(normal(width, 400, size=0.05, device=device), bias.to(device), weight_format)
    state = {name: value.cpu() for name, value in layer.state_dict().items()}
    assert {name: value.shape for name, value in state.items() if name != "bias"} == {
        name: spec.shape for name, spec in kind.specs(width, 400).items()
    }
    weight = array(kind.dequantize({name: value.unsqueeze(0) for name, value in state.items()})[0])
    assert relative_error(weight, array(normal(width, 400, size=0.05))) < 0.15
    expected = array(kind.round_activations(x.astype("float32"))).astype(np.float64) @ weight.T + array(bias)
    y = layer(x.to(device), out_dtype="float32")
    assert y.dtype == paddle.float32 and y.is_contiguous()
    np.testing.assert_allclose(array(y), expected, atol=2e-3)  # Hopper sums FP8 products in 14 bits.


@pytest.mark.gpu
@pytest.mark.parametrize("weight_format", LINEAR_FORMATS)
@pytest.mark.parametrize(("rows", "width", "depth"), [(17, 264, 9232), (129, 5128, 272), (1100, 4104, 144)])
def test_every_tile_shape_gives_what_single_rows_do(gpu, weight_format, rows, width, depth):
    layer = Linear.from_weights(normal(width, depth, size=depth**-0.5, device=gpu), weight_format=weight_format)
    x, residual = normal(rows, depth, seed=1, device=gpu), normal(rows, width, seed=2, size=0.1, device=gpu)
    parts = [layer(x[at : at + 8], residual=residual[at : at + 8]) for at in range(0, rows, 8)]
    expected = np.concatenate([array(part) for part in parts])
    assert relative_error(array(layer(x, residual=residual)), expected, -1).max() < 2**-8


@every_layer
@pytest.mark.parametrize("shape", [(1,), (2, 3), (150,)])
def test_the_fused_steps_are_the_separate_ones(device, kind, shape):
    layer, norm = make(kind, device), make_norm(device)
    x, residual = (normal(*shape, HIDDEN, seed=seed, size=3, device=device) for seed in (1, 2))
    y = layer(x, norm=norm, residual=residual, scale=-1.5)
    expected = array(residual) - 1.5 * array(layer(norm(x)))
    assert y.dtype == x.dtype and np.median(relative_error(array(y), expected, -1)) < 2**-8


def test_the_sum_is_rounded_once(device):
    layer, x = make("Linear", device), normal(5, HIDDEN, device=device)
    residual, exact = normal(5, HIDDEN, seed=1, device=device), array(layer(x, out_dtype="float32"))
    assert_same_bits(layer(x, residual=residual, scale=0.5), tensor(array(residual) + 0.5 * exact))


def test_mlp_is_its_three_steps(device):
    layer, x = make("MLP", device), normal(5, HIDDEN, device=device)
    gate_up, down = (array(normal(*shape, size=0.1)) for shape in ((2 * HIDDEN, HIDDEN), (HIDDEN, HIDDEN)))
    gate, up = np.split(array(x) @ gate_up.T, 2, axis=1)
    assert relative_error(array(layer(x)), (up * gate / (1 + np.exp(-gate))) @ down.T) < 2**-7


@pytest.mark.parametrize("count", [4, 40, 300])
def test_rows_after_the_live_ones_change_nothing(device, count):
    layer, x = make("FusedMoE", device), normal(count, HIDDEN)
    spoiled = paddle.concat([x[:3], paddle.full([count - 3, HIDDEN], float("nan"), x.dtype)]).to(device)
    live = [paddle.full([1], rows, "int32").to(device) for rows in (3, count + 5, 0, -1)]
    few, everything, *_ = (
        layer(rows, live_rows=each) for rows, each in zip([spoiled, *[x.to(device)] * 3], live, strict=True)
    )
    assert_same_bits(few[:3], everything[:3])
    assert relative_error(array(everything), array(layer(x.to(device)))) < 2**-8


@pytest.mark.gpu
def test_a_graph_follows_the_live_rows(gpu):
    layer, x, live = make("FusedMoE", gpu), normal(8, HIDDEN, device=gpu), paddle.full([1], 8, "int32").to(gpu)
    expected = layer(x, live_rows=live)
    live.fill_(2)
    (y,) = replayed(gpu, lambda: layer(x, live_rows=live), lambda: live.fill_(7))
    assert_same_bits(y[:7], expected[:7])


@pytest.mark.parametrize("parallel", MODES)
def test_a_split_layer_takes_the_same_options(device, parallel):
    groups, norm = played_groups(2), make_norm(device, UNEVEN.hidden_size)
    x, whole = normal(6, UNEVEN.hidden_size, device=device), whole_layer(UNEVEN, device)
    arguments, make_part = constructor_arguments(UNEVEN, device), FusedMoE.from_weights.__wrapped__
    layers = [make_part(FusedMoE, UNEVEN, **arguments, group=group, parallel=parallel) for group in groups]
    for y in play_well(groups, lambda rank: layers[rank](x, norm=norm, residual=x, scale=2)):
        assert_agrees(y, whole(x, norm=norm, residual=x, scale=2))


@every_layer
@pytest.mark.parametrize("full_graph", [False, True])
def test_to_static(kind, full_graph):
    class Block(paddle.nn.Layer):
        def __init__(self):
            super().__init__()
            self.embedding, self.norm, self.layer = Embedding(9, HIDDEN, 2), make_norm("cpu"), make(kind, "cpu")
            self.embedding.set_state_dict({"weight": normal(9, HIDDEN)})

        def forward(self, ids):
            h = self.embedding(ids)
            return self.layer(h, norm=self.norm, residual=h, scale=0.5)

    ids = paddle.arange(6).reshape([2, 3])
    expected = Block()(ids)
    assert (
        relative_error(array(paddle.jit.to_static(Block(), full_graph=full_graph, backend=None)(ids)), array(expected))
        < 2**-8
    )


@every_layer
def test_a_gradient_for_the_residual_is_refused(kind):
    residual = normal(2, HIDDEN)
    residual.stop_gradient = False
    with pytest.raises((RuntimeError, OSError), match="no gradients"):
        make(kind, "cpu")(normal(2, HIDDEN), residual=residual).astype("float32").sum().backward()


@every_layer
@pytest.mark.parametrize(
    "options",
    [
        {"norm": paddle.nn.LayerNorm},
        {"norm": lambda width: RMSNorm(width + 16)},
        {"residual": lambda width: normal(1, width)},
        {"residual": lambda width: normal(2, width, dtype="float32")},
        {"scale": lambda _: float("nan")},
        {"scale": lambda _: True},
    ],
)
def test_a_wrong_option_is_named(kind, options):
    ((name, make_value),) = options.items()
    with pytest.raises((TypeError, ValueError), match=name):
        make(kind, "cpu")(normal(2, HIDDEN), **{name: make_value(HIDDEN)})


def test_what_cannot_be_made_or_run_is_named():
    for call, named in [
        (lambda: Linear(16, 8, "nvfp4_w4a4"), "weight_format"),
        (lambda: FP8Linear(16, 8, "int8"), "weight_format"),
        (lambda: Linear(24, 8), "in_features"),
        (lambda: Linear(16, 8)(normal(1, 16), out_dtype="float16"), "out_dtype"),
        (lambda: MLP.from_linears(Linear(16, 48), Linear(16, 16)), "up_gate_proj"),
        (lambda: make("FusedMoE", "cpu")(normal(1, HIDDEN), live_rows=paddle.ones([2], "int32")), "live_rows"),
    ]:
        with pytest.raises(ValueError, match=named):
            call()


def test_a_norm_keeps_its_float32_weight(device):
    norm, x = make_norm(device), normal(3, HIDDEN, device=device)
    expected = ops.rms_norm(x, norm.weight.clone(), 0.25, x)
    for actual, wanted in zip(paddle.nn.Sequential(norm).to(dtype="bfloat16")[0](x, x), expected, strict=True):
        assert_same_bits(actual, wanted)
