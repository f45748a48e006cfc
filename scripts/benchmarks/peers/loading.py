"""Makes the files that `fetch_peers.py` took importable, by standing in for the rest of their packages."""

import contextlib
import functools
import sys
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType, SimpleNamespace
from typing import Any, NoReturn

import torch
import triton
import triton.language as tl


def _returning(value: Any) -> Any:
    return lambda *args, **kwargs: value


_NO, _YES = _returning(False), _returning(True)
_UNDECORATED = _returning(lambda function: function)

# What the kernels' Python asks of its engine, as one Hopper GPU with default settings would answer.
_ANSWERS = {
    "ceil_align": lambda value, step: triton.cdiv(value, step) * step,
    "cpu_has_amx_support": _NO,
    "current_platform": SimpleNamespace(
        fp8_dtype=_returning(torch.float8_e4m3fn), is_fp8_fnuz=_NO, simple_compile_backend="eager"
    ),
    "debug_kernel_api": lambda function: function,
    "direct_register_custom_op": _returning(None),
    "flashinfer_api": lambda function: function,
    "get_bool_env_var": _NO,
    "get_device_capability": _returning((9, 0)),
    "get_exec": _returning(SimpleNamespace(moe=SimpleNamespace(enable_fused_moe_sum_all_reduce=False))),
    "get_moe_padding_size": _returning(0),
    "get_parallel": _returning(SimpleNamespace(tp_group=None)),
    "init_logger": _returning(None),
    "is_allocation_symmetric": _NO,
    "is_batch_invariant_mode_enabled": _NO,
    "is_cpu": _NO,
    "is_cuda": _YES,
    "is_hip": _NO,
    "is_musa": _NO,
    "is_sm90_supported": _YES,
    "is_xpu": _NO,
    "register_custom_op": _UNDECORATED,
    "tl": tl,
    "triton": triton,
    "use_symmetric_memory": _returning(contextlib.nullcontext()),
}


class _LeftOut:
    """Can be imported and named in annotations, but not called."""

    def __init__(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"a peer called {type(self).__name__}, which fetch_peers.py leaves out")


def _look_up(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    return _ANSWERS[name] if name in _ANSWERS else type(name, (_LeftOut,), {})


class _StandIns:
    """The last importer to be asked, so it sees only the modules that the folder lacks."""

    def find_spec(self, name: str, path: Any, target: Any = None) -> ModuleSpec | None:
        if name.startswith(("flashinfer.", "sglang.", "vllm.")) and not name.startswith("vllm.third_party."):
            return ModuleSpec(name, self, is_package=True)  # type: ignore[arg-type]
        return None

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = _look_up


@functools.cache
def install(folder: Path) -> None:
    if not (folder / "vllm/third_party/deep_gemm").is_dir():
        raise FileNotFoundError(f"{folder} holds no peers: run `python scripts/benchmark.py --fetch-peers {folder}`")
    sys.path.insert(0, str(folder.resolve()))
    sys.meta_path.append(_StandIns())

    from sglang.kernels.ops import moe
    from sglang.kernels.ops.moe import moe_align, moe_topk_sum
    from sglang.srt.layers.moe import moe_runner

    moe_runner.MoeRunnerConfig = dict  # Made once, as the default argument of a function that we do not call.
    # SGLang takes two kernels from a prebuilt wheel that is tied to one PyTorch. It also ships both as source.
    moe.moe_align_block_size = lambda *args: moe_align.moe_align_block_size(*args[:8])
    sys.modules["sgl_kernel"] = prebuilt = ModuleType("sgl_kernel")
    vars(prebuilt)["moe_sum_reduce"] = lambda rows, out, unit_factor: moe_topk_sum.moe_topk_sum(rows, out)
