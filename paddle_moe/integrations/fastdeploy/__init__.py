"""The plug-in that FastDeploy loads when `FD_PLUGINS` names `paddle_moe`.

FastDeploy has no extension point for these parts. It goes on making its own layers and backends and loading their
weights, and we replace the methods that compute, on each object that we can serve. Only this module imports it.
"""

import functools
import importlib
import re
from collections.abc import Callable
from types import ModuleType
from typing import Any

from paddle_moe.integrations.fastdeploy import attention, experts, sampler
from paddle_moe.integrations.fastdeploy.engine import Engine, first_reason

RELEASES = ("2.4", "2.5", "2.6")


def register() -> None:
    """FastDeploy calls this once in each process, before it makes any layer."""
    utils, envs = _module("utils"), _module("envs")
    engine = Engine(envs, utils.console_logger.info, _module)
    version = utils.current_package_version()
    release = re.match(r"\d+\.\d+", version)
    if reason := first_reason(
        (not release or release[0] not in RELEASES, f"the plug-in knows releases {', '.join(RELEASES)}, not {version}"),
        (not _module("platforms").current_platform.is_cuda(), "it is not running on an NVIDIA GPU"),
        (engine.is_set("FD_DETERMINISTIC_MODE"), "FD_DETERMINISTIC_MODE is set"),
    ):
        for part in ("experts", "attention", "sampler"):
            engine.keeps(part, reason)
        return

    _after_init(_module("model_executor.layers.moe.moe").FusedMoE, functools.partial(experts.take_over, engine))
    if envs.FD_ATTENTION_BACKEND == "APPEND_ATTN":
        backend = _module("model_executor.layers.attention.append_attn_backend").AppendAttentionBackend
        _after_init(backend, functools.partial(attention.take_over, engine))
    else:
        engine.keeps("attention", f"FD_ATTENTION_BACKEND is {envs.FD_ATTENTION_BACKEND}")
    sampler.take_over(engine, _module("model_executor.layers.sample.sampler"))


def _module(name: str) -> ModuleType:
    return importlib.import_module(f"fastdeploy.{name}")


def _after_init(owner: Any, then: Callable[[Any], None]) -> None:
    original = owner.__init__

    @functools.wraps(original)
    def init(self: Any, *args: Any, **options: Any) -> None:
        original(self, *args, **options)
        then(self)

    owner.__init__ = init
