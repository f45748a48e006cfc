"""FastDeploy's own configuration, loader, models and sampler on a CPU. It patches Paddle, so give it a process.

Whatever needs a GPU, or another process, gets a stand-in. The plug-in itself comes in through its entry point.
"""

import dataclasses
import functools
import importlib
import inspect
import os
import socket
import sys
from pathlib import Path
from types import ModuleType, SimpleNamespace
from unittest import mock

import numpy as np
import paddle
from paddle.distributed import fleet

from paddle_moe import ops
from tests.equipment.fastdeploy.played_deepep import PlayedDeepEp

SLOTS, BLOCK, LONGEST = 4, 16, 64
COMPILED = "fastdeploy.model_executor.ops.gpu"
LOG = []


class CompiledOps(ModuleType):
    """Anything can be imported from it, but only what we set can be called."""

    __path__ = ()

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        return CompiledOps(f"{self.__name__}.{name}")

    def __call__(self, *_, **__):
        raise AssertionError(f"FastDeploy ran its own {self.__name__}")


def engine(name):
    return importlib.import_module(f"fastdeploy.{name}")


def in_float32(function):
    """The CPU lacks many bf16 kernels."""

    def wide(x):
        return x.astype("float32") if getattr(x, "dtype", None) == paddle.bfloat16 else x

    def call(*args, **options):
        result = function(*map(wide, args), **{name: wide(value) for name, value in options.items()})
        return result.astype("bfloat16") if (*args, *options.values())[0].dtype == paddle.bfloat16 else result

    return call


def rms_norm(x, norm_weight, norm_bias, epsilon, begin_norm_axis, bias=None, residual=None, **_):
    total = x.astype("float32") + (0 if residual is None else residual.astype("float32"))
    scaled = total * paddle.rsqrt(total.square().mean(-1, keepdim=True) + epsilon) * norm_weight.astype("float32")
    return scaled.astype(x.dtype), total.astype(x.dtype)


def swiglu(x, *_, **__):
    gate, up = x.astype("float32").split(2, axis=-1)
    return (paddle.nn.functional.silu(gate) * up).astype(x.dtype)


def refuse_connection(*_):
    raise AssertionError("FastDeploy must not use the network")


def start(folder, entry_point):
    """Imports FastDeploy with two plug-ins: `pretend_to_have_a_gpu`, and then ours."""
    os.environ.update(DO_NOT_TRACK="1", HF_HUB_OFFLINE="1", FD_PLUGINS="pretend,paddle_moe", FD_LOG_DIR=f"{folder}/log")
    os.environ.update(FD_MOE_BACKEND="cutlass", PROMETHEUS_MULTIPROC_DIR=str(folder), FD_USE_PHI_FP8_QUANT="0")
    socket.gethostbyname, socket.socket.connect = lambda _: "127.0.0.1", refuse_connection
    info = Path(folder, "plug_ins-0.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Name: plug-ins\nVersion: 0\n")
    lines = "[fastdeploy.model_register_plugins]", f"pretend = {__name__}:pretend_to_have_a_gpu"
    (info / "entry_points.txt").write_text("\n".join([*lines, f"paddle_moe = {entry_point}"]))
    sys.path.insert(0, str(folder))

    compiled = sys.modules[COMPILED] = CompiledOps(COMPILED)
    compiled.moe_topk_select = ops.moe_topk_select  # for the engine's routing under expert parallelism
    compiled.deep_gemm = sys.modules[f"{COMPILED}.deep_gemm"] = CompiledOps("deep_gemm")
    compiled.deep_gemm.ceil_div = lambda size, step: -(-size // step)
    deep_ep = sys.modules["paddle.distributed.communication.deep_ep"] = CompiledOps("deep_ep")
    deep_ep.Buffer = SimpleNamespace(capture=lambda: None)
    paddle.distributed.communication.deep_ep = deep_ep
    importlib.import_module("triton.runtime.driver")
    sys.modules["triton.runtime.driver"]._create_driver = mock.MagicMock()
    hopper = SimpleNamespace(major=9, minor=0, multi_processor_count=132)
    paddle.device.get_device_properties = paddle.device.cuda.get_device_properties = lambda *_: hopper
    paddle.device.empty_cache = paddle.device.synchronize = lambda *_: None
    paddle.Tensor.cuda = lambda self, *_, **__: self
    paddle.matmul, paddle.abs = in_float32(paddle.matmul), in_float32(paddle.abs)
    paddle.nn.functional.linear = in_float32(paddle.nn.functional.linear)
    paddle.Tensor.__add__ = in_float32(paddle.Tensor.__add__)
    paddle.incubate.nn.functional.fused_rms_norm = rms_norm
    paddle.incubate.nn.functional.fused_bias_act = paddle.nn.functional.swiglu = swiglu
    paddle.nn.quant.weight_quantize = functools.partial(paddle.nn.quant.weight_quantize, arch=90)
    alone = mock.Mock(get_model_parallel_rank=lambda: 0, get_model_parallel_world_size=lambda: 1)
    fleet.get_hybrid_communicate_group, fleet.base.topology._HYBRID_PARALLEL_GROUP = lambda: alone, alone
    fleet.fleet._user_defined_strategy = fleet.DistributedStrategy()
    engine("model_executor.models")
    engine("model_executor.ops").gpu = compiled
    engine("model_executor.layers.moe.ep").DeepEPEngine = PlayedDeepEp
    if quantizer := sys.modules.get("fastdeploy.model_executor.layers.quantization.fp8_utils"):
        quantizer.deep_gemm = compiled.deep_gemm
    engine("config").ParallelConfig.set_communicate_group = lambda self: vars(self).update(tp_group=None, ep_group=None)
    paddle.set_grad_enabled(False)


def pretend_to_have_a_gpu():
    """After the models' imports, which on a GPU would want its libraries."""
    platforms = engine("platforms")
    platform = platforms.current_platform
    platform.__class__ = platforms.CUDAPlatform
    platform.is_cuda = platform.available = lambda: True
    engine("utils").console_logger.info = LOG.append


def release():
    return engine("utils").current_package_version()[:3]


def log():
    return [line for line in LOG if line.startswith("paddle_moe")]


def configure(folder, experts):
    """As a worker does. Only the experts are quantised, since the engine's quantised linear layers need a GPU."""
    worker = engine("worker.worker_process")
    options = {"model": folder, "max_model_len": LONGEST, "block_size": BLOCK, "max_num_seqs": SLOTS}
    options |= {"max_num_batched_tokens": LONGEST, "speculative_config": "{}"}
    options |= {"load_choices": "default_v1", "graph_optimization_config": '{"use_cudagraph": false}'}
    with mock.patch.object(sys, "argv", ["worker", *(f"--{name}={value}" for name, value in options.items())]):
        config = worker.initialize_fd_config(worker.parse_args())
    config.model_config.ori_vocab_size = config.model_config.vocab_size
    quantizations = "model_executor.layers.quantization"
    if experts in ("nvfp4", "stored block_wise_fp8"):
        if experts == "nvfp4":
            config.quant_config = engine(f"{quantizations}.nvfp4").ModelOptNvFp4Config(True, None, [])
        else:
            config.quant_config = engine(f"{quantizations}.block_wise_fp8").BlockWiseFP8Config([128, 128], False)
        own = config.quant_config.get_quant_method
        config.quant_config.get_quant_method = lambda layer: own(layer) if hasattr(layer, "top_k") else None
    elif experts != "bf16":
        config.quant_config = engine(f"{quantizations}.mix_quant").MixQuantConfig.from_config(
            {"moe_quant_type": experts}
        )
    return config


def load(folder, experts):
    config = configure(folder, experts)
    with mock.patch.dict(os.environ, {"FD_MOE_BACKEND": "flashinfer-cutlass"} if experts == "nvfp4" else {}):
        model = engine("model_executor.model_loader").get_model_loader(config.load_config).load_model(config)
    for layer in model.sublayers():
        if hasattr(layer, "qk_norm_fused"):
            layer.qk_norm_fused = False  # a Triton kernel
    return model


def run_steps(model, sequences, steps):
    """Each sequence's logits. `sequences` are by slot, and a step says how many tokens each slot brings."""
    config, sizes = model.fd_config, model.fd_config.model_config
    heads = sizes.num_key_value_heads, sizes.num_attention_heads, sizes.head_dim
    backend = engine("model_executor.layers.attention").get_attention_backend()(config, *heads, 64, 16)
    shape = backend.get_kv_cache_shape(SLOTS * LONGEST // BLOCK)[0]
    caches = [paddle.full(shape, np.nan, "bfloat16") for _ in range(2 * sizes.num_hidden_layers)]
    table = paddle.to_tensor(np.random.default_rng(0).permutation(shape[0]).reshape(SLOTS, -1), "int32")
    positions = paddle.arange(LONGEST).reshape([1, -1])
    rope = engine("model_executor.layers.rotary_embedding").get_rope(sizes.head_dim, sizes.rope_theta, positions, sizes)
    done, logits = np.zeros(SLOTS, int), {slot: [] for slot in sequences}
    for step in steps:
        counts = np.array([step.get(slot, 0) for slot in range(max(step) + 1)])
        slots = np.repeat(range(len(counts)), counts)
        ids = paddle.to_tensor(np.concatenate([sequences[slot][done[slot] :][: step[slot]] for slot in sorted(step)]))
        lengths = {"seq_lens_decoder": done[:, None], "seq_lens_this_time": counts[:, None]}
        lengths |= {"batch_id_per_token": slots, "cu_seqlens_q": np.cumsum([0, *counts])}
        meta = engine("model_executor.forward_meta").ForwardMeta(
            ids,
            **{"rotary_embs": rope, "attn_backend": backend, "block_tables": table, "caches": caches},
            **{name: paddle.to_tensor(values, "int32") for name, values in lengths.items()},
        )
        backend.init_attention_metadata(meta)
        inputs = {"ids_remove_padding": ids}
        hidden = model(inputs, meta) if "inputs" in model.forward.__code__.co_varnames else model(ids, meta)
        rows = model.compute_logits(hidden).numpy()
        for slot in step:
            logits[slot].append(rows[slots == slot])
        done[: len(counts)] += counts
    return {slot: np.concatenate(parts) for slot, parts in logits.items()}


def logits_before_and_after_an_update(folders, experts, sequences, steps):
    model, trained = (load(folder, experts) for folder in folders)
    before = run_steps(model, sequences, steps)
    # As the engine does for reinforcement learning.
    for old, new in zip(model.state_dict().values(), trained.state_dict().values(), strict=True):
        old._clear_data()
        new._share_buffer_to(old)
    return before, run_steps(model, sequences, steps)


def sum_over_two_ranks(folder, experts, mode, matrices, router, x):
    """One of the engine's `FusedMoE` layers, which its own loader cuts for "tensor", "prefill" or "decode"."""
    total = 0
    for rank in range(2):
        config, kind = configure(folder, experts), "tensor" if mode == "tensor" else "expert"
        vars(config.parallel_config).update({f"{kind}_parallel_size": 2, f"{kind}_parallel_rank": rank})
        config.model_config.moe_phase = SimpleNamespace(phase=mode)
        count, width, _ = matrices["gate"].shape
        sizes = {"moe_intermediate_size": width, "num_experts": count, "top_k": 2}
        make_layer = engine("model_executor.layers.moe.moe").FusedMoE
        sizes |= (
            {"hidden_size": len(router)} if "hidden_size" in inspect.signature(make_layer.__init__).parameters else {}
        )
        layer = make_layer(config, reduce_results=False, layer_idx=0, **sizes)
        for shards in (["gate", "up"], ["down"]):
            parameter = layer.down_proj_weight if shards == ["down"] else layer.up_gate_proj_weight
            for shard in shards:
                for expert, matrix in enumerate(paddle.to_tensor(matrices[shard]).astype("bfloat16")):
                    layer.weight_loader(parameter, matrix, expert, shard)
            if experts != "bf16" or shards == ["down"]:
                layer.quant_method.process_weights_after_loading(layer)
        gate = paddle.nn.Linear(*router.shape, bias_attr=False).float()
        gate.weight.set_value(router)
        total += layer(paddle.to_tensor(x).astype("bfloat16"), gate).astype("float32").numpy()
    return total


def sample(folder, logits, seeds, top_p):
    """The engine's sampler, with one entry for each slot and more slots than requests."""
    module = engine("model_executor.layers.sample.sampler")
    kind = engine("model_executor.layers.sample.meta_data").SamplingMetadata
    metadata = kind(**{field.name: None for field in dataclasses.fields(kind)})
    metadata.top_p = paddle.to_tensor([*top_p, 0.0], "float32")[:, None]
    metadata.top_k, metadata.top_k_list = paddle.full([len(seeds) + 1, 1], 200, "int64"), [200] * (len(seeds) + 1)
    metadata.seed, metadata.top_p_list, metadata.min_p_list = paddle.to_tensor([*seeds, 0])[:, None], top_p, [0.0]
    logits = paddle.to_tensor(logits)
    sys.modules[COMPILED].top_k_renorm_probs = lambda probs, top_k: ops.top_k_renorm_probs(probs, top_k[: len(probs)])
    with mock.patch.object(module, "apply_penalty_multi_scores", lambda *_, **__: logits):
        return module.Sampler(configure(folder, "bf16")).forward_cuda(logits, metadata).sampled_token_ids.numpy()
