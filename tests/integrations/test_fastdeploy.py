"""The FastDeploy plug-in under a stand-in for the engine."""

import contextlib
import subprocess
import sys
from types import SimpleNamespace as Bag

import ml_dtypes
import numpy as np
import paddle
import pytest

from paddle_moe import PagedAttention, ops
from tests.equipment.attention_oracle import rotary_table
from tests.equipment.fastdeploy import stand_in
from tests.equipment.fastdeploy.stand_in import Gate, engines_own, moe_layer, settings
from tests.equipment.moe_cases import relative_error
from tests.equipment.op_checks import assert_same_bits, replayed, to_numpy, to_paddle, useless_default_device

BF16 = ml_dtypes.bfloat16
EXPERTS, HIDDEN, TOKENS = 4, 256, 9
# Against the stored weights' values, FP8 also rounds both products' inputs. int8 is compared with the float weights.
BOUNDS = {"fp8": 0.08, "bf16": 0.01, "int8": 0.025, "nvfp4": 0.01}


@pytest.fixture
def engine(monkeypatch):
    return stand_in.install(monkeypatch)


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def matrices(width=128, seed=0):
    return normal(EXPERTS, 2 * width, HIDDEN, seed=seed) / 16, normal(EXPERTS, HIDDEN, width, seed=seed + 1) / 16


X, LOGITS = normal(TOKENS, HIDDEN, seed=5).astype(BF16), normal(TOKENS, EXPERTS, seed=6)


def inputs(device="cpu"):
    x = to_paddle(X, device)
    return x, Gate(weight=x, logits=to_paddle(LOGITS, device))


def assert_is_the_layer(actual, values, kind, scores=None):
    scores = np.exp(LOGITS) if scores is None else scores
    scores = scores * (scores >= np.sort(scores)[:, -2:-1])
    gate, up = np.split(X.astype(np.float32) @ values[0].swapaxes(1, 2), 2, axis=2)
    terms = (gate / (1 + np.exp(-gate)) * up) @ values[1].swapaxes(1, 2)
    expected = np.einsum("te,eth->th", scores / scores.sum(axis=1, keepdims=True), terms)
    assert relative_error(actual.astype(np.float32), expected, axis=1).max() < BOUNDS[kind]


def test_importing_the_package_or_the_plug_in_imports_no_fastdeploy(tmp_path):
    (tmp_path / "fastdeploy.py").write_text("raise SystemExit(3)")
    code = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import paddle_moe.integrations.fastdeploy"
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"version": "2.3.0"}, "not 2.3.0"),
        ({"version": "2.40.0"}, "not 2.40.0"),
        ({"version": "Unknown"}, "not Unknown"),
        ({"is_cuda": False}, "NVIDIA"),
        ({"FD_DETERMINISTIC_MODE": True}, "FD_DETERMINISTIC_MODE"),
    ],
)
def test_an_engine_that_we_do_not_know_keeps_everything(monkeypatch, options, reason):
    engine = stand_in.install(monkeypatch, **options)
    assert moe_layer(engine, "fp8", *matrices())[0].quant_method.apply() == engines_own()
    assert engine.top_k_top_p_sampling is engines_own and attention_backend(engine).forward_mixed() == engines_own()
    assert [line.split()[3] for line in engine.log if reason in line] == ["experts", "attention", "sampler"]


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("wint2", {}, "CutlassWint2FusedMoeMethod"),
        ("bf16", {"with_bias": True}, "biases"),
        ("fp8", {"activation": "swigluoai"}, "swigluoai"),
        ("bf16", {"_dtype": "float16"}, "float16"),
        ("fp8", {"top_k": 33, "num_experts": 64}, "top_k"),
        ("fp8", {"fd_config": settings(graph_opt_level=1)}, "static graph"),
        ("bf16", {"fd_config": settings(dynamic_load_weight=True)}, "trainer's memory"),
        ("int8", {"fd_config": settings(enable_eplb=True)}, "rebalanced"),
    ],
)
def test_experts_with_an_option_that_we_lack_stay_the_engine_s(engine, kind, changes, reason):
    for _ in range(2):
        assert moe_layer(engine, kind, *matrices(), **changes)[0].quant_method.apply() == engines_own()
    (line,) = (line for line in engine.log if "experts" in line)
    assert line.startswith("paddle_moe leaves the experts to FastDeploy") and reason in line


@pytest.mark.parametrize(("kind", "width"), [("fp8", 128), ("fp8", 192), ("bf16", 192), ("int8", 128), ("nvfp4", 128)])
def test_experts_before_and_after_new_weights(engine, device, kind, width):
    (layer, values), chosen = moe_layer(engine, kind, *matrices(width), device), []
    apply = layer.quant_method.apply
    assert_is_the_layer(to_numpy(apply(layer, *inputs(device), lambda topk_ids: chosen.append(topk_ids))), values, kind)
    assert_same_bits(chosen[0], np.argsort(-LOGITS)[:, :2].copy())
    assert layer.down_proj_weight._is_initialized() == (kind == "fp8"), "the weights must be held once"
    assert apply(layer, paddle.empty([0, HIDDEN], "bfloat16"), None).shape == [0, HIDDEN]

    trained, values = moe_layer(engine, kind, *matrices(width, seed=9), device)
    vars(layer).update((name, value) for name, value in vars(trained).items() if "_proj_" in name)
    assert_is_the_layer(to_numpy(apply(layer, *inputs(device))), values, kind)
    assert sum("runs the experts" in line for line in engine.log) == 1


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "width"), [("fp8", 128), ("fp8", 192), ("bf16", 192), ("int8", 128), ("nvfp4", 128)])
def test_a_graph_captures_the_experts(engine, gpu, kind, width):
    (layer, values), (x, gate) = moe_layer(engine, kind, *matrices(width), gpu), inputs(gpu)
    logits, gate.logits = gate.logits, to_paddle(-LOGITS, gpu)
    layer.quant_method.apply(layer, x, gate)
    (actual,) = replayed(gpu, lambda: layer.quant_method.apply(layer, x, gate), lambda: gate.logits.copy_(logits, True))
    assert_is_the_layer(actual, values, kind)


def test_deepseek_s_routing(engine):
    rule = {"topk_method": "noaux_tc", "n_group": 1, "topk_group": 1, "routed_scaling_factor": 2.0, "renormalize": True}
    layer, values = moe_layer(engine, "bf16", *matrices(), gate_correction_bias=paddle.zeros([1, EXPERTS]), **rule)
    actual = to_numpy(layer.quant_method.apply(layer, *inputs())).astype(np.float32)
    assert_is_the_layer(actual / 2, values, "bf16", 1 / (1 + np.exp(-LOGITS)))


@pytest.mark.parametrize("phase", ["prefill", "decode"])
@pytest.mark.parametrize("kind", BOUNDS)
def test_two_expert_parallel_ranks_add_up_to_the_layer(engine, device, kind, phase):
    layers, values = zip(*(moe_layer(engine, kind, *matrices(), device, 2, rank) for rank in range(2)), strict=True)
    with useless_default_device() if device == "cpu" else contextlib.nullcontext():
        parts = [getattr(layer.quant_method, f"apply_ep_{phase}")(layer, *inputs(device)) for layer in layers]
    total = sum(to_numpy(part).astype(np.float32) for part in parts)
    assert_is_the_layer(total, [np.concatenate(each) for each in zip(*values, strict=True)], kind)


@pytest.mark.parametrize(
    ("worst", "order"), [(0, "turn dispatch wait turn combine wait"), (64, "dispatch turn wait combine turn wait")]
)
def test_prefill_waits_and_takes_turns_as_the_engine_does(engine, worst, order):
    layer, _ = moe_layer(engine, "fp8", *matrices(), ep_size=2)
    runner = layer.quant_method.ep_prefill_runner
    runner.num_worst_tokens, runner.ep_engine.calls = worst, engine.turns
    layer.quant_method.apply_ep_prefill(layer, *inputs())
    assert engine.turns == order.split()


def attention_backend(engine, **changes):
    sizes = {"num_heads": 4, "kv_num_heads": 2, "head_dim": 64, "block_size": 16, "fd_config": settings()}
    options = {"causal": True, "rope_3d": False, "speculative_method": None, "pd_disaggregation_mode": "None"}
    return engine.AppendAttentionBackend(**sizes | options | changes)


def attention_layer(layer_id=0, **changes):
    absent = dict.fromkeys(["qkv_bias", "qkv_scale", "linear_shift", "linear_smooth"])
    return Bag(**absent | {"layer_id": layer_id, "out_scale": -1.0, "use_neox_rotary_style": True} | changes)


def attend(backend, qkv, layer, meta):
    return backend.forward_mixed(None, None, None, qkv, None, None, layer, meta)


def step(device="cpu"):
    """Slots 0 and 2 decode. Slot 3 has ended and the last token is padding, but `cu_seqlens_q` still lists them."""
    tensors = {
        "batch_id_per_token": np.int32([0, 2, -1]),
        "cu_seqlens_q": np.int32([0, 1, 1, 2, 3]),
        "seq_lens_this_time": np.int32([[1], [0], [1], [0]]),
        "seq_lens_decoder": np.int32([[20], [0], [7], [3]]),
        "block_tables": np.int32([[2, 0], [-1, -1], [1, -1], [2, -1]]),
        "rotary_embs": np.tile(rotary_table(32, 64), 2).reshape(2, 1, 32, 1, 64),
    }
    meta = Bag(**{name: to_paddle(value, device) for name, value in tensors.items()})
    meta.caches = [to_paddle(normal(3, 2, 16, 64, seed=seed).astype(BF16), device) for seed in range(4)]
    meta.attn_mask, meta.attn_mask_offsets, meta.step_use_cudagraph = None, None, True
    return to_paddle(normal(3, 8 * 64).astype(BF16), device), meta


def test_attention_leaves_out_the_padding_of_a_graph(engine, device):
    (qkv, meta), (_, plain), backend = step(device), step(device), attention_backend(engine)

    def both_layers():
        return [attend(backend, qkv, attention_layer(index), meta) for index in range(2)]

    outputs = map(to_numpy, both_layers()) if device == "cpu" else replayed(device, both_layers, lambda: None)
    offsets, layer = (
        to_paddle(np.int32([0, 1, 1, 2, 2]), device),
        PagedAttention(4, 2, 64, rope_style="neox", layout="HND"),
    )
    for index, actual in enumerate(outputs):
        caches, lengths = plain.caches[2 * index :][:2], (offsets, plain.seq_lens_decoder)
        expected = layer(qkv, *caches, plain.block_tables, *lengths, plain.rotary_embs, max_seqlen_q=1)
        assert_same_bits(actual, expected)
    for actual, expected in zip(meta.caches, plain.caches, strict=True):
        assert_same_bits(actual, expected)
    assert engine.log.count("paddle_moe runs the attention.") == 1


def test_attention_with_an_option_that_we_lack_stays_the_engine_s(engine):
    (qkv, meta), backend = step(), attention_backend(engine)
    assert attention_backend(engine, speculative_method="mtp").forward_mixed() == engines_own()
    assert attend(backend, qkv, attention_layer(sinks=qkv), meta) == engines_own()
    assert attend(backend, qkv, attention_layer(1), meta) == engines_own()
    assert [line.partition(": ")[2] for line in engine.log[1:]] == [
        "speculative decoding is on.",
        "the model has attention sinks.",
    ]
    attend(backend, qkv, attention_layer(), meta)
    with pytest.raises(ValueError, match="but not layer 1: the cache is quantised"):
        attend(backend, qkv, attention_layer(1, cache_quant_type_str="cache_int8"), meta)


def test_the_sampler_takes_an_entry_for_every_slot_and_seeds_on_the_host(engine, device):
    probs, seeds = to_paddle(np.full((16, 500), 0.002, np.float32), device), np.arange(20)[:, None] + 5
    top_p, top_k = to_paddle(np.ones((20, 1), np.float32), device), to_paddle(seeds * 0, device)
    expected = ops.rejection_top_p_sampling(probs, 1.0, seeds=to_paddle(seeds[:16], device))
    assert_same_bits(
        engine.top_k_top_p_sampling(probs, top_p, top_k, [0] * 20, topp_seed=to_paddle(seeds))[1], expected
    )
    assert_same_bits(engine._random_sample(probs, topp_seed=to_paddle(seeds)), expected)


def test_another_choice_of_the_user_s_is_kept(monkeypatch):
    engine = stand_in.install(monkeypatch, FD_SAMPLING_CLASS="base_non_truncated", FD_ATTENTION_BACKEND="MLA_ATTN")
    assert engine.top_k_top_p_sampling is engines_own and attention_backend(engine).forward_mixed() == engines_own()
    assert "MLA_ATTN" in engine.log[0] and "base_non_truncated" in engine.log[1]
