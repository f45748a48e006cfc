"""Small MoE layers and the accuracy rules that they must meet."""

import dataclasses
import functools

import numpy as np
import paddle

from paddle_moe import FusedMoE, MoEConfig, extension
from paddle_moe.reference import moe

ERNIE = MoEConfig(256, 128, 8, 3, shared_intermediate_size=256)
QWEN = MoEConfig(512, 384, 16, 4)
DEEPSEEK = MoEConfig(384, 128, 32, 8, "sigmoid", True, 4, 2, 2.5, 128)
RAGGED = MoEConfig(400, 208, 20, 6, renormalize=False, shared_intermediate_size=336, swiglu_limit=1.5)
CONFIGS = {"ernie": ERNIE, "qwen": QWEN, "deepseek": DEEPSEEK, "ragged": RAGGED}


def tensor(values, dtype="bfloat16"):
    return paddle.to_tensor(np.asarray(values, np.float32), place="cpu").astype(dtype)


def array(values):
    return values.cpu().astype("float32").numpy()


def uneven_normal(generator, shape, block):
    """Normal values whose size changes from one block of the last two axes to the next, so that scales matter."""
    sizes = generator.uniform(0.4, 1.6, [*shape[:-2], -(-shape[-2] // block[0]), -(-shape[-1] // block[1])])
    sizes = sizes.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]
    return generator.standard_normal(shape, np.float32) * sizes.astype(np.float32)


def tokens(config, count, dtype="bfloat16", seed=1):
    return tensor(uneven_normal(np.random.default_rng(seed), (count, config.hidden_size), (1, 128)), dtype)


def expert_table(config, seed=0):
    """Some rows name an expert twice."""
    return np.random.default_rng(seed).integers(config.num_experts, size=(config.hash_vocab_size, config.top_k))


@functools.cache
def float_weights(config, seed=0):
    generator = np.random.default_rng(seed)
    count, hidden = config.num_experts, config.hidden_size

    def matrices(*shape):
        return tensor(uneven_normal(generator, shape, (128, 128)) * shape[-1] ** -0.5)

    weights = {
        "router": tensor(generator.standard_normal((count, hidden)) * hidden**-0.5, "float32"),
        "selection_bias": tensor(generator.standard_normal(count) * 0.01, "float32"),
        "gate_up": matrices(count, 2 * config.intermediate_size, hidden),
        "down": matrices(count, hidden, config.intermediate_size),
    }
    if width := config.shared_intermediate_size:
        weights |= {"shared_gate_up": matrices(2 * width, hidden), "shared_down": matrices(hidden, width)}
    if config.router_bias:
        weights["router_bias"] = tensor(generator.standard_normal(count), "float32")
    if config.shared_gate:
        weights["shared_gate"] = matrices(1, hidden).astype("float32") * 1.001
    if config.hash_vocab_size:
        del weights["selection_bias"]
        weights["expert_table"] = paddle.to_tensor(expert_table(config, seed), place="cpu")
    if config.expert_bias:
        rows = {"gate_up_bias": 2 * config.intermediate_size, "down_bias": hidden}
        weights |= {name: tensor(generator.standard_normal((count, each)) / 2) for name, each in rows.items()}
    return weights


def make_layer(config, device="cpu", seed=0, weight_format="fp8", backend="auto", shared_format=None, **replaced):
    weights = float_weights(config, seed) | replaced
    if weight_format == "nvfp4_w4a4":
        weights["activation_scales"] = tensor([7 / 2688, 20 / 2688], "float32")
    weights = {name: value.to(device) for name, value in weights.items()}
    return FusedMoE.from_weights(
        config, **weights, weight_format=weight_format, backend=backend, shared_format=shared_format
    )


shared_layer = functools.cache(make_layer)  # for tests that leave it unchanged


def own_backend(gpu, weight_format="fp8"):
    """What this card must get. On sm100, a failed self-check therefore fails the tests."""
    capability = extension.capability(paddle.zeros([1]).to(gpu))
    if capability == 100 and weight_format in ("fp8", "fp8_ue8m0", "nvfp4_w4a4"):
        return "sm100"
    return "sm90" if capability == 90 else "portable"


def random_routing(config, count, seed=2):
    generator = np.random.default_rng(seed)
    ids = generator.random((count, config.num_experts)).argsort(axis=1)[:, : config.top_k]
    return paddle.to_tensor(np.ascontiguousarray(ids), place="cpu"), tensor(
        generator.uniform(0.1, 1, ids.shape), "float32"
    )


def unquantized(config, x, ids, weights, with_shared=True):
    stored = float_weights(config)

    def matrices(index):
        pair = (
            (stored["shared_gate_up"], stored["shared_down"])
            if index is None
            else (stored["gate_up"][index], stored["down"][index])
        )
        return tuple(matrix.astype("float32") for matrix in pair)

    shape = config if with_shared else dataclasses.replace(config, shared_intermediate_size=0, shared_gate=False)
    biases = (stored["gate_up_bias"], stored["down_bias"]) if config.expert_bias else None
    return array(moe.unquantized(x, ids.cpu(), weights.cpu(), shape, matrices, biases, stored.get("shared_gate")))


def relative_error(actual, expected, axis=None):
    return np.linalg.norm(actual - expected, axis=axis) / np.maximum(np.linalg.norm(expected, axis=axis), 1e-30)


def assert_matches(actual, expected, exact=None):
    """A last-bit difference in gate or up can move an FP8 code of their SwiGLU by a step, which is up to 12%."""
    assert actual.shape == expected.shape
    assert relative_error(actual, expected) < 0.01
    assert relative_error(actual, expected, axis=-1).max() < 0.06
    if exact is not None:
        assert relative_error(actual, exact) <= 1.02 * relative_error(expected, exact)


def assert_routes_alike(layer, reference, x, device):
    """Returns which tokens chose the same experts; the others must have had a near tie."""
    ids, weights = (value.cpu().numpy() for value in layer.route(x.to(device)))
    expected_ids, expected_weights = (value.numpy() for value in reference.route(x))
    same = (ids == expected_ids).all(axis=1)
    np.testing.assert_allclose(weights[same], expected_weights[same], rtol=2e-5)
    if not same.all():
        state = {name: array(value) for name, value in reference.state_dict().items() if name.startswith("gate.")}
        logits = array(x)[~same].astype(np.float64) @ state["gate.weight"].T + state.get("gate.bias", 0)
        powers = np.exp(logits)
        scores = powers / (1 + powers if layer.config.scoring == "sigmoid" else powers.sum(axis=1, keepdims=True))
        scores = np.sqrt(np.log1p(powers)) if layer.config.scoring == "sqrtsoftplus" else scores
        merits = scores + state["gate.e_score_correction_bias"]
        chosen, expected = (np.take_along_axis(merits, choice[~same], 1) for choice in (ids, expected_ids))
        np.testing.assert_allclose(chosen, expected, atol=1e-5, rtol=0)
    return same


def assert_forward_matches(config, x, device, weight_format="fp8", backend="auto"):
    layer = shared_layer(config, device, weight_format=weight_format, backend=backend)
    reference = shared_layer(config, weight_format=weight_format)
    same = assert_routes_alike(layer, reference, x, device)
    y = layer(x.to(device))
    assert y.dtype == x.dtype
    exact = unquantized(config, x, *reference.route(x))
    assert_matches(array(y)[same], array(reference(x))[same], exact[same])
