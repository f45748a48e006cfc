"""As much of FastDeploy as the plug-in touches, with tensors laid out as the engine holds them after loading."""

import importlib
import sys
from types import SimpleNamespace as Bag

import ml_dtypes
import numpy as np
import paddle

from paddle_moe import ops
from paddle_moe.formats import FORMATS
from tests.equipment.fastdeploy import entry_point
from tests.equipment.fastdeploy.played_deepep import PlayedDeepEp
from tests.equipment.op_checks import to_numpy, to_paddle

METHODS = {
    "fp8": ("DeepGemmFusedMoeMethod", {"quant_config": Bag(weight_block_size=[128, 128])}),
    "bf16": ("CutlassMoEMethod", {"moe_quant_type": "w16a16"}),
    "int8": ("CutlassWeightOnlyMoEMethod", {"moe_quant_type": "weight_only_int8"}),
    "nvfp4": ("ModelOptNvFp4FusedMoE", {"quant_config": Bag(group_size=16), "load_up_proj_weight_first": True}),
    "wint2": ("CutlassWint2FusedMoeMethod", {}),
}


def engines_own(*_, **__):
    return "the engine's own"


def install(monkeypatch, version="2.6.0", is_cuda=True, **envs):
    """Runs the plug-in's entry point on fresh modules, and returns their names with the log."""
    engine = Bag(log=[], turns=[], top_k_top_p_sampling=engines_own, _random_sample=engines_own)

    class Configured:
        def __init__(self, **attributes):
            vars(self).update(attributes)

    engine.FusedMoE = type("FusedMoE", (Configured,), {})
    engine.AppendAttentionBackend = type("AppendAttentionBackend", (Configured,), {"forward_mixed": engines_own})
    modules = {
        "utils": Bag(current_package_version=lambda: version, console_logger=Bag(info=engine.log.append)),
        "envs": Bag(**{"FD_ATTENTION_BACKEND": "APPEND_ATTN", "FD_SAMPLING_CLASS": "base"} | envs),
        "platforms": Bag(current_platform=Bag(is_cuda=lambda: is_cuda)),
        "worker.tbo": Bag(let_another_thread_run=lambda: engine.turns.append("turn")),
        "model_executor.layers.moe.ep": Bag(deep_ep=Bag(Buffer=Bag(capture=lambda: None))),
    }
    for name in ("moe.moe", "attention.append_attn_backend", "sample.sampler"):
        modules[f"model_executor.layers.{name}"] = engine
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, f"fastdeploy.{name}", module)
    module, function = entry_point().split(":")
    getattr(importlib.import_module(module), function)()
    return engine


def settings(**changes):
    """An `FDConfig` whose sections are all one object."""
    values = {"graph_opt_level": 0, "cudagraph_only_prefill": False, "max_num_seqs": 4, "enable_eplb": False}
    section = Bag(**values | {"dynamic_load_weight": False, "use_internode_ll_two_stage": False} | changes)
    return Bag(
        **{f"{name}_config": section for name in ("graph_opt", "scheduler", "eplb", "load", "parallel", "model")}
    )


def held(kind, name, matrices, up_first):
    """Parameters for float32 [experts, out, in] matrices, and the values that they stand for."""
    if kind in ("bf16", "wint2"):
        values = matrices.astype(ml_dtypes.bfloat16)
        return {"weight": np.ascontiguousarray(values.swapaxes(1, 2))}, values.astype(np.float32)
    if kind == "int8":
        halves = [to_paddle(np.ascontiguousarray(matrix.T, np.float16)) for matrix in matrices]
        codes, scales = zip(*(map(to_numpy, paddle.nn.quant.weight_quantize(m, arch=90)) for m in halves), strict=True)
        return {"weight": np.stack(codes), "weight_scale": np.stack(scales).astype(ml_dtypes.bfloat16)}, matrices
    stack = FORMATS[kind].quantize(to_paddle(matrices))
    tensors = {part: to_numpy(tensor) for part, tensor in stack.items()}
    e4m3 = "weight" if kind == "fp8" else "weight_scale"
    tensors[e4m3] = tensors[e4m3].view(ml_dtypes.float8_e4m3fn)
    if kind == "nvfp4":
        tensors["weight_scale_2"] = tensors["weight_scale_2"][:, 0]
        if name == "up_gate_proj":
            tensors["weight_scale_2"] = np.stack([tensors["weight_scale_2"]] * 2, axis=1)
            shift = up_first * matrices.shape[1] // 2
            tensors |= {part: np.roll(tensors[part], shift, 1) for part in ("weight", "weight_scale")}
        tensors["input_scale"] = np.full_like(tensors["weight_scale_2"], 0.005)
    return tensors, to_numpy(FORMATS[kind].dequantize(stack))


def moe_layer(engine, kind, gate_up, down, device="cpu", ep_size=1, ep_rank=0, **changes):
    """A rank's layer for all the experts' matrices, and the values of its own."""
    name, attributes = METHODS[kind]
    own = dict.fromkeys(["apply", "apply_ep_prefill", "apply_ep_decode"], engines_own)
    method, (experts, hidden, width) = type(name, (), own | attributes)(), down.shape
    method.ep_prefill_runner = method.ep_decoder_runner = Runner(PlayedDeepEp(experts, ep_size, ep_rank))
    attributes = {"hidden_size": hidden, "moe_intermediate_size": width, "top_k": 2, "ep_size": ep_size}
    attributes |= {"num_experts": experts, "num_local_experts": experts // ep_size, "fd_config": settings()}
    attributes |= {"_dtype": "bfloat16", "with_bias": False, "activation": "swiglu", "topk_method": ""}
    layer, values = engine.FusedMoE(**attributes | {"gate_correction_bias": None} | changes, quant_method=method), []
    for projection, matrices in (("up_gate_proj", gate_up), ("down_proj", down)):
        up_first = getattr(method, "load_up_proj_weight_first", False)
        tensors, exact = held(kind, projection, np.split(matrices, ep_size)[ep_rank], up_first)
        vars(layer).update((f"{projection}_{part}", to_paddle(tensor, device)) for part, tensor in tensors.items())
        values.append(exact)
    return layer, values


class Gate(Bag):
    """Gives stored logits, so that a graph can capture it on any device."""

    def __call__(self, x):
        return self.logits


class Runner:
    """Serves both phases. The first argument of `combine` tells them apart."""

    def __init__(self, deep_ep):
        self.ep_engine = deep_ep

    def moe_select(self, layer, logits):
        return ops.moe_topk_select(logits, None, layer.top_k, True)

    def dispatch(self, x, ids, weights, x_scale_tensor=None, previous_event=None, use_fp8=None, use_ue8m0=False):
        if use_fp8 is None:
            return self.ep_engine.dispatch(x if x_scale_tensor is None else (x, x_scale_tensor), ids, weights)
        return self.ep_engine.low_latency_dispatch(x, ids, None, use_fp8, use_ue8m0=use_ue8m0)[:3]

    def combine(self, rows, *rest):
        if rows.ndim == 2:
            return self.ep_engine.combine(rows, rest[0])[::2]
        return self.ep_engine.low_latency_combine(rows, *rest)[0]
