"""One rank's side of DeepEP, in the calls that FastDeploy makes. Only this rank has tokens.

Each combine returns what this rank's experts add, so the results of all ranks sum to the layer's.
"""

from types import SimpleNamespace

import numpy as np
import paddle

from paddle_moe import ops
from tests.equipment.op_checks import to_numpy, to_paddle

CAPACITY = 16


class PlayedDeepEp:
    async_finish, ep_config = True, None

    def __init__(self, num_experts, ep_size, ep_rank, **_):
        self.deepep_engine, self.calls = self, []
        self._count = num_experts // ep_size
        self._first = ep_rank * self._count

    def _event(self, name):
        self.calls.append(name)
        return SimpleNamespace(current_stream_wait=lambda: self.calls.append("wait"))

    def _local(self, ids):
        ids = to_numpy(ids) - self._first
        return np.where((ids >= 0) & (ids < self._count), ids, -1)

    def get_dispatch_layout(self, *_, **__):
        return [None] * 5

    def dispatch(self, x, topk_idx, topk_weights, **_):
        ids, place = self._local(topk_idx), topk_idx.place
        mine = (ids >= 0).any(axis=1)

        def rows(tensor):
            return to_paddle(to_numpy(tensor)[mine], place)

        received = tuple(map(rows, x)) if isinstance(x, tuple) else rows(x)
        counts = np.bincount(ids[ids >= 0], minlength=self._count).tolist()
        return received, to_paddle(ids[mine], place), rows(topk_weights), counts, mine, self._event("dispatch")

    def combine(self, x, handle, **_):
        out = np.zeros((len(handle), x.shape[1]), to_numpy(x).dtype)
        out[handle] = to_numpy(x)
        return to_paddle(out, x.place), None, self._event("combine")

    def clean_low_latency_buffer(self):
        self.calls.append("clean")

    def low_latency_dispatch(self, x, topk_idx, expertwise_scale, use_fp8, quant_group_size=128, use_ue8m0=False):
        ids, values = self._local(topk_idx), to_numpy(x)
        pairs = [np.nonzero(ids == expert) for expert in range(self._count)]
        rows = np.full((self._count, CAPACITY, x.shape[1]), np.nan, values.dtype)
        for own, (tokens, _) in zip(rows, pairs, strict=True):
            own[: len(tokens)] = values[tokens]
        rows, counts = to_paddle(rows, x.place), to_paddle(np.int32([len(pair[0]) for pair in pairs]), x.place)
        received = tuple(ops.masked_per_token_quant(rows, counts, 128, use_ue8m0)) if use_fp8 else rows
        return received, counts, pairs, None

    def low_latency_combine(self, rows, topk_idx, topk_weights, handle):
        assert rows.dtype == paddle.bfloat16
        values, weights = to_numpy(rows), to_numpy(topk_weights)
        out = np.zeros((len(weights), rows.shape[2]), np.float32)
        for own, (tokens, slots) in zip(values, handle, strict=True):
            out[tokens] += own[: len(tokens)].astype(np.float32) * weights[tokens, slots, None]
        return to_paddle(out.astype(values.dtype), rows.place), None
