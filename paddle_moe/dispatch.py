"""Sends a checked call to its kernel or to its reference, eagerly or into a static graph."""

import functools
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.core import set_eval_frame
from paddle.jit.marker import force_dynamic, unified

from paddle_moe import extension, places


class _NoBackward(paddle.autograd.PyLayer):
    """Keeps outputs in the autograd graph, so that `backward` fails instead of skipping this op."""

    @staticmethod
    def forward(context: Any, compute: Callable[[], Any], *tracked: Tensor) -> Any:
        outputs = compute()
        # An op that only fills its caller's tensor returns nothing, which PyLayer refuses.
        return outputs if isinstance(outputs, Tensor) or outputs else paddle.empty([0])

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> None:
        raise RuntimeError("paddle_moe is for inference: its ops and layers have no gradients.")


def call_kernel(name: str, *args: Any) -> Any:
    """Run the op registered as `paddle_moe_<name>`: a tensor comes back bare, several as a list."""
    module = extension.kernels()
    if isinstance(args[0], Tensor):
        outputs = getattr(module, name)(*args)
    else:
        outputs = paddle._C_ops._run_custom_op(f"paddle_moe_{name}", *args)
    return outputs[0] if len(outputs) == 1 else outputs


def call_reference(reference: Callable[..., Any], *args: Any) -> Any:
    with places.as_default(places.place_of(args[0])), paddle.no_grad(), paddle.amp.auto_cast(enable=False):
        return reference(*args)


def without_backward(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, whose outputs raise if a gradient is ever sent back through them."""
    for arg in args:
        if isinstance(arg, Tensor) and not arg.stop_gradient and paddle.is_grad_enabled():
            tracked = [arg for arg in args if isinstance(arg, Tensor) and not arg.stop_gradient]
            return _NoBackward.apply(functools.partial(function, *args), *tracked)
    return function(*args)


@unified
def run(name: str, reference: Callable[..., Any], *args: Any) -> Any:
    """Run kernel `name` if the first argument is on an NVIDIA GPU, else `reference`, with the same arguments."""
    if extension.capability(args[0]):
        return without_backward(call_kernel, name, *args)
    return without_backward(call_reference, reference, *args)


def untraced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have `to_static` run `function` as it is: into the graph with `full_graph`, else eagerly between graphs.

    Its bytecode tracer cannot follow argument checks, and fails on frozen dataclasses.
    """

    @force_dynamic
    @unified(for_sot=False)
    def call(*args: Any, **options: Any) -> Any:
        tracer = set_eval_frame(None)
        try:
            return function(*args, **options)
        finally:
            set_eval_frame(tracer)

    return call
