"""FlashInfer's deterministic samplers: Cake if there is a top k, and otherwise the rejection sampler."""

import functools
from typing import Any

import torch
from flashinfer import cake_sampling
from flashinfer.jit.sampling import gen_sampling_module


@functools.cache
def _kernels() -> Any:
    return gen_sampling_module().build_and_load()


def sample(probs: torch.Tensor, top_k: int, top_p: float, seed: int) -> torch.Tensor:
    if top_k:
        return cake_sampling.top_k_top_p_sampling_from_probs(probs, top_k, top_p, philox_seed=seed, philox_offset=0)
    ids, valid = (probs.new_empty(len(probs), dtype=dtype) for dtype in (torch.int32, torch.bool))
    _kernels().top_p_sampling_from_probs(probs, ids, valid, None, None, top_p, True, None, seed, None, 0)
    return ids
