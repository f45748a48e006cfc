"""With `batch_invariant`, a row gets the same bits alone and in any batch."""

import numpy as np
import paddle
import pytest

from paddle_moe import MLP, FusedMoE, Linear, MoEConfig, RMSNorm, ops
from paddle_moe.formats import FORMATS
from paddle_moe.layers.linear import LINEAR_FORMATS
from tests.equipment.moe_cases import ERNIE, make_layer, relative_error, tokens
from tests.equipment.op_checks import NUMPY_TYPES, as_list, to_numpy, to_paddle
from tests.equipment.parallel_cases import UNEVEN, constructor_arguments
from tests.equipment.played_ranks import play_well, played_groups

pytestmark = pytest.mark.cpu_kernels
on_gpu = [pytest.param("gpu", backend, marks=pytest.mark.gpu) for backend in ("auto", "portable")]
every_backend = pytest.mark.parametrize(("device", "backend"), [("cpu", "auto"), *on_gpu], indirect=["device"])
# On a GPU they reach every loop, every height and width of tile, and several splits of the depth.
GPU_BATCHES, CPU_BATCHES = (1, 2, 8, 9, 33, 70, 150, 300, 1100, 2200), (1, 2, 7, 9, 35)


def normal(*shape, dtype="bfloat16", size=1.0):
    values = np.random.default_rng(shape).standard_normal(shape, np.float32) * np.float32(size)
    return values.astype(NUMPY_TYPES.get(dtype, dtype))


def matrices(device, *shape):
    return to_paddle(normal(*shape, size=shape[-1] ** -0.5), device)


def batches_on(device):
    return CPU_BATCHES if device == "cpu" else GPU_BATCHES


def differing_batches(function, device, *inputs, batches=None):
    """The sizes at which rows that are drawn from `inputs` get other bits than they do all together."""

    def run(rows):
        return [to_numpy(each) for each in as_list(function(*(to_paddle(x[rows], device) for x in inputs)))]

    whole, differing = run(np.arange(len(inputs[0]))), []
    assert all(np.isfinite(each.astype(np.float32)).all() and each.any() for each in whole)
    for size in batches or batches_on(device):
        rows = np.random.default_rng(size).permutation(len(inputs[0]))[:size]
        if any(part.tobytes() != each[rows].tobytes() for part, each in zip(run(rows), whole, strict=True)):
            differing.append(size)
    return differing


def rows_for(device, width, dtype="bfloat16"):
    return normal(batches_on(device)[-1], width, dtype=dtype)


def moe(device, weight_format, experts=10, **options):
    hidden, width = 144 if device == "cpu" else 2048, 256 if experts < 100 else 16
    weights = {
        "router": to_paddle(normal(experts, hidden, dtype="float32", size=hidden**-0.5), device),
        "gate_up": matrices(device, experts, 2 * width, hidden),
        "down": matrices(device, experts, hidden, width),
        "shared_gate_up": matrices(device, 2 * width, hidden),
        "shared_down": matrices(device, hidden, width),
    }
    if FORMATS[weight_format].calibrated:
        weights["activation_scales"] = to_paddle(np.float32([7 / 2688, 20 / 2688]), device)
    config = MoEConfig(hidden, width, experts, 2, shared_intermediate_size=width)
    return FusedMoE.from_weights(config, **weights, weight_format=weight_format, **options)


def norm_on(device, width):
    return RMSNorm(width).to(device)


@every_backend
@pytest.mark.parametrize(
    ("weight_format", "dtype", "experts"),
    [*((name, "bfloat16", 10) for name in FORMATS), ("fp8", "float32", 10), ("fp8", "float16", 256)],
)
def test_the_moe_layer(device, backend, weight_format, dtype, experts):
    layer = moe(device, weight_format, experts, backend=backend, batch_invariant=True)
    norm = norm_on(device, layer.config.hidden_size)

    def calls(x):
        routing = layer.route(x)
        return [layer(x), *routing, layer.experts(x, *routing), layer(x, norm=norm, residual=x, scale=0.3)]

    assert differing_batches(calls, device, rows_for(device, layer.config.hidden_size, dtype)) == []


@every_backend
@pytest.mark.parametrize(
    ("weight_format", "dtype"), [*((name, "bfloat16") for name in LINEAR_FORMATS), ("fp8", "float32")]
)
def test_linear_layers(device, backend, weight_format, dtype):
    depth, options = 144 if device == "cpu" else 4096, {"backend": backend, "batch_invariant": True}
    narrow = Linear.from_weights(matrices(device, 203, depth), to_paddle(normal(203), device), weight_format, **options)
    mlp = MLP.from_weights(matrices(device, 2 * 528, depth), matrices(device, depth, 528), weight_format, **options)
    norm = norm_on(device, depth)

    def calls(x):
        return [narrow(x, out_dtype="float32"), mlp.up_gate_proj(x, out_dtype="float32"), mlp(x, norm=norm, residual=x)]

    assert differing_batches(calls, device, rows_for(device, depth, dtype)) == []


@pytest.mark.gpu
@pytest.mark.parametrize("weight_format", ["fp8", "bf16"])
def test_the_usual_layers_are_close_but_do_depend_on_the_batch(gpu, weight_format):
    x, weight = rows_for(gpu, 2048, "float32"), matrices(gpu, 203, 2048)
    for make in (
        lambda flag: moe(gpu, weight_format, batch_invariant=flag),
        lambda flag: Linear.from_weights(weight, None, weight_format, batch_invariant=flag),
    ):
        assert differing_batches(make(False), gpu, x)
        usual, invariant = (to_numpy(make(flag)(to_paddle(x[:3], gpu))) for flag in (False, True))
        assert relative_error(invariant, usual) < 0.01


@pytest.mark.parametrize("top_p", [0.3, 0.95, 1.0])
def test_draws_and_log_probabilities(device, top_p):
    """In flat rows, many draws land within rounding of a border."""
    count, vocab = (35, 1003) if device == "cpu" else (300, 70001)
    logits, seeds = normal(count, vocab, dtype="float32", size=0.3), np.arange(count) + 1

    def draw(logits, seeds):
        drawn = [ops.sample_from_logits(logits, 0.7, k, top_p, seeds=seeds, batch_invariant=True) for k in (0, 900)]
        return [*drawn, ops.token_logprobs(logits, drawn[0])]

    batches = CPU_BATCHES if device == "cpu" else (1, 8, 20, 40, 60, 100)
    assert differing_batches(draw, device, logits, seeds, batches=batches) == []
    with pytest.raises(ValueError, match="batch_invariant needs seeds"):
        ops.sample_from_logits(to_paddle(logits[:1], device), seed=1, batch_invariant=True)


@pytest.mark.parametrize(("parallel", "size"), [("expert", 3), ("tensor", 2)])
def test_parallel_layers(device, parallel, size):
    groups, norm, make = played_groups(size), norm_on(device, UNEVEN.hidden_size), FusedMoE.from_weights.__wrapped__
    options = constructor_arguments(UNEVEN, device) | {"parallel": parallel, "batch_invariant": True}
    layers = [make(FusedMoE, UNEVEN, **options, group=group) for group in groups]

    def on_every_rank(x):
        return play_well(groups, lambda rank: layers[rank](x, norm=norm, return_experts=True))[-1]

    x = rows_for(device, UNEVEN.hidden_size)[:300]
    assert differing_batches(on_every_rank, device, x, batches=(1, 8, 9, 33)) == []


def test_every_constructor_takes_it():
    layer = make_layer(ERNIE)
    routed = [value for name, value in layer.state_dict().items() if name.startswith(("up_gate", "down"))]
    config = MoEConfig(ERNIE.hidden_size, ERNIE.intermediate_size, ERNIE.num_experts, ERNIE.top_k)
    made = [
        FusedMoE(ERNIE, batch_invariant=True),
        FusedMoE.from_quantized(config, *routed, batch_invariant=True),
        Linear.from_linear(paddle.nn.Linear(16, 8), batch_invariant=True),
        *MLP(16, 16, batch_invariant=True).children(),
    ]
    assert all(each.batch_invariant for each in made) and not layer.batch_invariant


def test_what_cannot_give_it_is_refused():
    static = paddle.jit.to_static(paddle.nn.Sequential(FusedMoE(ERNIE, batch_invariant=True)), full_graph=True)
    options = constructor_arguments(UNEVEN) | {"group": played_groups(3)[0], "batch_invariant": True}
    for call, message in [
        (lambda: FusedMoE(ERNIE, backend="reference", batch_invariant=True), "not the reference backend"),
        (lambda: Linear(16, 8, backend="reference", batch_invariant=True), "not the reference backend"),
        (lambda: Linear(16, 8, batch_invariant="yes"), "batch_invariant must be False or True"),
        (lambda: static(tokens(ERNIE, 2, "float32")), "needs eager calls"),
        (lambda: FusedMoE.from_weights.__wrapped__(FusedMoE, UNEVEN, **options, parallel="tensor"), "at most 2 ranks"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
