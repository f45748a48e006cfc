"""What a rank computes by itself."""

import functools
from typing import Any, NamedTuple

import paddle

from paddle_moe.backends import BACKENDS
from paddle_moe.backends.kernels import KernelBackend, swiglu_cap
from paddle_moe.dispatch import call_kernel, call_reference
from paddle_moe.formats import Experts, Fp8Format, WeightFormat
from paddle_moe.parallel.shard import Shard
from paddle_moe.reference import parallel as reference


class LocalExperts(NamedTuple):
    """A rank's weights, as its backend holds them. Their ids count from 0."""

    shard: Shard
    backend: str
    weight_format: WeightFormat
    routed: Experts | None
    shared: Experts | None
    activation_scales: paddle.Tensor | None

    @property
    def takes_fp8(self) -> bool:
        """Whether tokens may come quantised."""
        return isinstance(self.weight_format, Fp8Format)

    @property
    def _on_gpu_kernels(self) -> bool:
        return isinstance(BACKENDS[self.backend], KernelBackend)

    def run(self, name: str, *args: Any) -> Any:
        """Kernel `name` or its reference."""
        if not self._on_gpu_kernels:
            return call_reference(getattr(reference, name), *args)
        return call_kernel(name, *args)

    def experts(self, x: paddle.Tensor, ids: paddle.Tensor, weights: paddle.Tensor) -> paddle.Tensor:
        if self.routed is None:
            return paddle.zeros_like(x)
        rest = self.shard.routed_config, self.weight_format, self.routed, self.activation_scales
        return BACKENDS[self.backend].experts(x, ids, weights, *rest)

    def shared_expert(self, x: paddle.Tensor) -> paddle.Tensor:
        """For `x` [tokens, hidden]."""
        full = functools.partial(paddle.full, [x.shape[0], 1], device=x.place)
        rest = self.shard.shared_config, self.weight_format, self.shared, self.activation_scales
        return BACKENDS[self.backend].experts(x, full(0, "int32"), full(1, "float32"), *rest)

    def quantized_experts(
        self,
        codes: paddle.Tensor,
        scales: paddle.Tensor,
        ids: paddle.Tensor,
        weights: paddle.Tensor,
        expected_rows: int,
    ) -> paddle.Tensor:
        """bf16 [tokens, hidden] for FP8 tokens that fill whole blocks. An expert gets about `expected_rows` of them."""
        return self._run_on_fp8("quantized_experts", (codes, scales, ids, weights), expected_rows)

    def masked_experts(
        self, codes: paddle.Tensor, scales: paddle.Tensor, counts: paddle.Tensor, expected_rows: int
    ) -> paddle.Tensor:
        return self._run_on_fp8("masked_experts", (codes, scales, counts), expected_rows)

    def _run_on_fp8(self, name: str, inputs: tuple[Any, ...], expected_rows: int) -> paddle.Tensor:
        config = self.shard.routed_config
        if not self._on_gpu_kernels:
            on_rounded = BACKENDS[self.backend].experts_on_rounded
            return self.run(name, *inputs, self.routed, config, self.weight_format, on_rounded)
        options = swiglu_cap(config), expected_rows, BACKENDS[self.backend].number
        return self.run(name, *inputs, self.routed, int(self.weight_format.encoding), *options)
