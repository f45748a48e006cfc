"""FlashMLA from the wheel of vLLM on our cases, if $PADDLE_MOE_PEERS names the folder of `--fetch-peers`."""

import functools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from benchmarks.gpu import attention_mixes, peers
from benchmarks.gpu.harness import Case, Row, as_torch, to_paddle


def _run(library: Path, heads: int, queries: int, lengths: Sequence[int]) -> Row:
    torch.ops.load_library(str(library))
    workload = attention_mixes.latent_decode(heads, queries, lengths)

    def decode(q: torch.Tensor, cache: torch.Tensor, table: torch.Tensor, counts: torch.Tensor, *plan: Any) -> Any:
        return torch.ops._flashmla_C.dense_decode_fwd(q, cache, 512, counts, table, 576**-0.5, True, *plan, None)

    inputs = [[as_torch(tensor) for tensor in call.args[:4]] for call in workload.calls]
    # An engine plans once for all its layers, so that is not timed. Ours plans in every call.
    plan = decode(*inputs[0], None, None)[2:]
    calls = [functools.partial(decode, *tensors, *plan) for tensors in inputs]
    return peers.measure(calls, lambda outputs: workload.check([to_paddle(outputs[0])]), flush_cache=True)


def cases() -> Iterator[Case]:
    if folder := os.environ.get("PADDLE_MOE_PEERS"):
        for name, sizes in attention_mixes.LATENT_DECODES.items():
            yield Case(
                f"peer/flashmla/{name}", functools.partial(_run, Path(folder, "vllm/_flashmla_C.abi3.so"), *sizes)
            )
