"""The CPU kernels against the reference, with every set of instructions that this CPU has."""

import dataclasses
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import FP8Linear, FusedMoE, MoEConfig, ops
from paddle_moe.backends import cpu
from paddle_moe.formats import FORMATS, Experts
from tests.equipment import ROOT
from tests.equipment.catalogue import ENTRIES, Dice
from tests.equipment.catalogue.calls import BF16
from tests.equipment.moe_cases import (
    CONFIGS,
    ERNIE,
    RAGGED,
    array,
    assert_matches,
    assert_routes_alike,
    float_weights,
    make_layer,
    random_routing,
    relative_error,
    shared_layer,
    tensor,
    tokens,
)
from tests.equipment.op_checks import assert_same_bits

pytestmark = [pytest.mark.cpu_kernels, pytest.mark.skipif(not cpu.is_built(), reason="the CPU kernels are not built")]
every_format = pytest.mark.parametrize("name", FORMATS)
# Both products run past a panel's depth, and each expert gets more rows than one batch.
DEEP = MoEConfig(1168, 1040, 2, 2)


@pytest.fixture(params=[16, 8, 4])
def lanes(request, monkeypatch):
    monkeypatch.setattr(cpu, "MOST_LANES", request.param)


def both(config, name="fp8"):
    return [shared_layer(config, weight_format=name, backend=backend) for backend in ("cpu", "reference")]


def test_it_is_the_default_on_the_cpu():
    assert FusedMoE(ERNIE).backend == FP8Linear(16, 8).backend == "cpu"
    assert FusedMoE(ERNIE, backend="reference").backend == "reference"


def test_without_the_kernels_the_reference_runs(monkeypatch):
    monkeypatch.setattr(cpu, "is_built", lambda: False)
    assert FusedMoE(ERNIE).backend == "reference"
    with pytest.raises(RuntimeError, match=r"not built.*g\+\+"):
        FusedMoE(ERNIE, backend="cpu")


@pytest.mark.gpu
def test_a_layer_moves_between_the_cpu_and_a_gpu(gpu):
    layer, x = make_layer(ERNIE, weight_format="nvfp4"), tokens(ERNIE, 5)
    expected = layer(x)
    assert layer.to(gpu).backend != "cpu"
    paddle.set_device(gpu)
    assert layer.to("cpu").backend == "cpu"
    assert_same_bits(layer(x), expected)
    with pytest.raises(ValueError, match="needs weights on the CPU"):
        FusedMoE(ERNIE, backend="cpu")


@every_format
@pytest.mark.parametrize(("count", "dtype"), [(1, "bfloat16"), (9, "float16"), (70, "float32")])
def test_forward_matches_the_reference(lanes, name, count, dtype):
    (layer, reference), x = both(RAGGED, name), tokens(RAGGED, count, dtype)
    assert assert_routes_alike(layer, reference, x, "cpu").all()
    assert layer(x).dtype == x.dtype
    assert_matches(array(layer(x)), array(reference(x)))


@pytest.mark.parametrize("config", CONFIGS.values(), ids=CONFIGS)
def test_every_routing_rule(config):
    (layer, reference), x = both(config), tokens(config, 40)
    same = assert_routes_alike(layer, reference, x, "cpu")
    assert_matches(array(layer(x))[same], array(reference(x))[same])


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_routers_of_fewer_terms_and_any_height(lanes, dtype):
    config = MoEConfig(48, 16, 7, 2)
    router = float_weights(config)["router"].astype(dtype)
    layers = [make_layer(config, backend=backend, router=router) for backend in ("cpu", "reference")]
    assert assert_routes_alike(*layers, tokens(config, 20), "cpu").all()


@pytest.mark.parametrize("name", ["fp8", "nvfp4", "int8", "bf16"])
def test_several_panels_and_batches(name):
    (layer, reference), x = both(DEEP, name), tokens(DEEP, 400)
    assert_matches(array(layer(x)), array(reference(x)))


@every_format
def test_every_rounding_is_the_reference_s(lanes, name):
    """A product with a diagonal matrix has no sum to reorder, so only the exponential can change a bit."""
    config, eye = MoEConfig(144, 144, 1, 1), paddle.eye(144).unsqueeze(0)
    weights = {"gate_up": paddle.concat([eye, -eye], axis=1), "down": eye}
    x = tokens(config, 200) * tensor(np.geomspace(1e-14, 50, 200)).unsqueeze(1).astype("float32")
    ours, theirs = (array(make_layer(config, "cpu", 0, name, kind, **weights)(x)) for kind in ("cpu", "reference"))
    assert theirs.any() and (ours != theirs).mean() < 1e-4


def test_every_fp8_code_is_decoded(lanes):
    codes = paddle.to_tensor(np.pad(np.arange(256, dtype=np.uint8)[:, None], [(0, 0), (0, 15)]))
    layer = FP8Linear(16, 256, bias_attr=False)
    layer.set_state_dict({"weight": codes, "weight_scale_inv": paddle.ones([2, 1])})
    expected = np.arange(256, dtype=np.uint8).view(ml_dtypes.float8_e4m3fn).astype(np.float32) * 448
    np.testing.assert_array_equal(layer(paddle.full([1, 16], 448.0)).numpy()[0], expected)


@pytest.mark.parametrize("shape", [[0], [], [3, 5], [400]])
def test_linear_matches_the_reference(lanes, shape):
    linear = paddle.nn.Linear(1168, 136, bias_attr=paddle.nn.initializer.Normal())
    x = paddle.randn([*shape, 1168])
    ours, theirs = (FP8Linear.from_linear(linear, backend)(x) for backend in ("cpu", "reference"))
    assert ours.shape == theirs.shape and relative_error(ours.numpy(), theirs.numpy()) < 1e-6


@every_format
def test_a_row_s_bits_depend_on_no_other_row(lanes, name):
    layer, x, (ids, weights) = both(RAGGED, name)[0], tokens(RAGGED, 30, "float32"), random_routing(RAGGED, 30)
    alone = layer.experts(x[:1], ids[:1], weights[:1])
    x[3], x[4], weights[5] = np.nan, np.inf, np.nan
    ids[6] = paddle.to_tensor([-1, -(2**62), 20, 2**32, 2**62, -7])
    y = layer.experts(x, ids, weights)
    assert_same_bits(y[:1], alone)
    assert np.isnan(array(y)[[3, 5]]).all() and not array(y)[6].any() and np.isfinite(array(y)[7:]).all()


def test_views_int32_ids_and_repeated_experts():
    layer, reference = both(RAGGED)
    x = tokens(dataclasses.replace(RAGGED, hidden_size=800), 12, "float32")[2:, ::2].reshape([2, 5, 400])
    ids, weights = (values[:, ::2] for values in random_routing(RAGGED, 10))
    for chosen in ids, (ids % 2).astype("int32"):
        assert_matches(array(layer.experts(x, chosen, weights)), array(reference.experts(x, chosen, weights)))


def test_weights_that_are_views():
    views = {name: float_weights(ERNIE)[name].mT.contiguous().mT for name in ("router", "gate_up", "shared_down")}
    x = tokens(ERNIE, 4)
    assert_same_bits(make_layer(ERNIE, weight_format="bf16", **views)(x), both(ERNIE, "bf16")[0](x))


def test_no_tokens():
    layer, x = both(RAGGED)[0], tokens(RAGGED, 0)
    assert layer(x).shape == layer.experts(x, *layer.route(x)).shape == [0, 400]


def test_threads_give_the_same_bits(monkeypatch):
    layer, x = both(RAGGED)[0], tokens(RAGGED, 50)
    expected = layer(x)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    with ThreadPoolExecutor(2) as pool:
        for y in pool.map(layer, [x] * 4):
            assert_same_bits(y, expected)
    assert paddle.is_grad_enabled()


@pytest.mark.parametrize("full_graph", [True, False])
def test_to_static(full_graph):
    layer, x = make_layer(ERNIE), tokens(ERNIE, 6)
    expected = both(ERNIE)[full_graph](x)
    assert_same_bits(paddle.jit.to_static(layer, full_graph=full_graph)(x), expected)


def test_backward_raises():
    x = tokens(ERNIE, 2, "float32")
    x.stop_gradient = False
    with pytest.raises((RuntimeError, OSError), match="no gradients"):
        both(ERNIE)[0](x).sum().backward()


def assert_an_op_uses_the_kernels(monkeypatch, call, tolerance):
    products, linear = [], cpu._multiply
    monkeypatch.setattr(cpu, "_multiply", lambda *args, **options: products.append(1) or linear(*args, **options))
    ours, count = array(call()), len(products)
    monkeypatch.setattr(cpu, "is_built", lambda: False)
    theirs = array(call())
    assert 0 < count == len(products) and theirs.any()
    assert relative_error(ours, theirs, axis=-1).max() < tolerance


@pytest.mark.parametrize("grouped", [False, True])
def test_fp8_products(monkeypatch, grouped):
    a = ops.per_token_quant(tokens(RAGGED, 256), 128)
    codes, scales = FORMATS["fp8"].quantize(paddle.randn([3, 136, 400])).values()
    b = codes.mT.contiguous().view("float8_e4m3fn").mT, scales.mT.contiguous().mT

    def call():
        out = paddle.zeros([256, 136], "bfloat16")
        if grouped:
            groups = paddle.to_tensor([2] * 100 + [-1] * 28 + [1] * 128, "int32")
            ops.deep_gemm.m_grouped_fp8_gemm_nt_contiguous(a, b, out, groups)
        else:
            ops.deep_gemm.fp8_gemm_nt(a, [part[1] for part in b], out)
        return out

    assert_an_op_uses_the_kernels(monkeypatch, call, 2**-9)


def test_nvfp4_products(monkeypatch):
    def weights(rows, depth):
        parts = [ops.scaled_fp4_quant(paddle.randn([rows, depth]).astype("bfloat16"), scales[0]) for _ in range(20)]
        codes, block_scales = (paddle.stack([part[at].view("uint8") for part in parts]) for at in (0, 1))
        return scales, codes, block_scales, depth**-0.5 / scales**2

    scales, (ids, chosen) = paddle.full([20], 300.0), random_routing(RAGGED, 9)
    arguments = tokens(RAGGED, 9), *weights(416, 400), *weights(400, 208), chosen, ids
    assert_an_op_uses_the_kernels(monkeypatch, lambda: ops.cutlass_moe_fp4(*arguments), 0.06)


def test_int8_products(monkeypatch):
    state = both(RAGGED, "int8")[1].state_dict()
    gate_up, gate_up_scales, down, down_scales = (state[name] for name in Experts.names(FORMATS["int8"]))
    weights = gate_up, down, None, gate_up_scales.astype("bfloat16"), down_scales.astype("bfloat16")
    x, ends = tokens(RAGGED, 40), paddle.arange(2, 41, 2)
    assert_an_op_uses_the_kernels(monkeypatch, lambda: ops.moe_expert_ffn(x, ends, *weights, layout="plain"), 2**-8)


def test_rows_that_come_quantised_are_not_rounded_again():
    codes, scales = ops.per_token_quant(tokens(ERNIE, 16), 128)
    rows, routing = (codes, scales * 1.1), random_routing(ERNIE, 16)  # No power of two, as the format's own would be.
    assert_matches(*(array(layer.deepep_normal(rows, *routing)) for layer in both(ERNIE, "fp8_ue8m0")))
    groups, counts = [part.reshape([8, 2, -1]) for part in rows], paddle.full([8], 2, "int32")
    assert_matches(*(array(layer.deepep_low_latency(groups, counts)) for layer in both(ERNIE, "fp8_ue8m0")))


FORKING = """
import multiprocessing, paddle
from paddle_moe import FusedMoE, MoEConfig

paddle.set_device("cpu")
weights = (paddle.randn(shape) / 16 for shape in ([8, 256], [8, 256, 256], [8, 256, 128]))
layer, x = FusedMoE.from_weights(MoEConfig(256, 128, 8, 2), *weights, backend="cpu"), paddle.randn([512, 256])
expected = layer(x)

def check():
    assert (layer(x) == expected).all()

child = multiprocessing.get_context("fork").Process(target=check)
child.start()
child.join(60)
code = child.exitcode
child.kill()
assert code == 0, code
check()
"""


def test_a_forked_child_runs_on_several_threads():
    subprocess.run([sys.executable, "-c", FORKING], env=os.environ | {"OMP_NUM_THREADS": "2"}, cwd=ROOT, check=True)


@pytest.mark.parametrize("name", ["PagedAttention-auto", "PagedAttention.qk_norm-auto"])
@pytest.mark.parametrize("seed", range(6))
def test_attention_matches_the_reference(lanes, monkeypatch, name, seed):
    call = ENTRIES[name].make(Dice(seed, dtype=BF16, fp8_cache=False, head_dim=64 << seed % 2, sinks=False))
    tensors = call.tensors | {"rotary_embs": call.tensors["rotary_embs"].astype(np.float32)}
    if seed == 0:  # Blocks outside the cache, and positions past the table of angles.
        tensors["block_tables"] = np.where(tensors["block_tables"] % 3, tensors["block_tables"], 1 << 20)
        tensors["rotary_embs"] = tensors["rotary_embs"][:, :, :-2]
    with monkeypatch.context() as patch:
        patch.setattr(cpu, "is_built", lambda: False)
        expected = call.run("cpu", **tensors)
    monkeypatch.delattr("paddle_moe.reference.attention.attention")
    call.assert_close(call.run("cpu", **tensors), expected)
