"""Our sampling kernel in place of FastDeploy's. The engine still handles penalties, temperature and logprobs."""

from typing import Any

import paddle

from paddle_moe import ops, places
from paddle_moe.integrations.fastdeploy.engine import Engine

_NUCLEUS_SAMPLERS = ("base", "air", "rejection")


def take_over(engine: Engine, module: Any) -> None:
    if (chosen := engine.envs.FD_SAMPLING_CLASS.lower()) not in _NUCLEUS_SAMPLERS:
        return engine.keeps("sampler", f"FD_SAMPLING_CLASS is {chosen}")
    module.top_k_top_p_sampling = top_k_top_p_sampling
    # FastDeploy 2.6 calls this if no request limits top_p. Replace it too, or a request's tokens would depend on the
    # others' limits.
    if hasattr(module, "_random_sample"):
        module._random_sample = random_sample
    engine.hands_over("sampler")


def top_k_top_p_sampling(
    x: paddle.Tensor,
    top_p: paddle.Tensor,
    top_k: paddle.Tensor | None = None,
    top_k_list: list[int] | None = None,
    *,
    topp_seed: paddle.Tensor | None = None,
    **options: Any,
) -> tuple[None, paddle.Tensor]:
    top_p, top_k, topp_seed = (_for_rows(values, x) for values in (top_p, top_k, topp_seed))
    return ops.top_k_top_p_sampling(x, top_p, top_k, top_k_list, topp_seed=topp_seed, **options)


def random_sample(probs: paddle.Tensor, topp_seed: paddle.Tensor | None = None) -> paddle.Tensor:
    return ops.rejection_top_p_sampling(probs, 1.0, seeds=_for_rows(topp_seed, probs))


def _for_rows(values: paddle.Tensor | None, rows: paddle.Tensor) -> paddle.Tensor | None:
    """The engine has an entry for every slot, running or not, and until 2.5 it keeps the seeds on the host."""
    if values is None:
        return None
    values = values[: rows.shape[0]]
    return values if str(values.place) == str(rows.place) else places.moved(values, rows.place)
