"""Sends a checked call to its kernel or to its reference, eagerly or into a static graph."""

import enum
import functools
import inspect
from collections.abc import Callable
from typing import Any

import paddle
from paddle import Tensor
from paddle.base.core import AmpLevel, _get_amp_attrs, set_eval_frame
from paddle.jit.marker import force_dynamic, unified
from paddle.jit.sot.utils.exceptions import SotExtraInfo

from paddle_moe import extension, places


class Backend(str, enum.Enum):
    """The set of kernels that runs a call. A member compares equal to its string."""

    SM90 = "sm90"
    PORTABLE = "portable"
    SM100 = "sm100"
    CPU = "cpu"
    REFERENCE = "reference"


# The backends that have CUDA kernels, and the numbers that bindings take for them.
CUDA_BACKENDS = {Backend.SM90: 0, Backend.PORTABLE: 1, Backend.SM100: 2}


@unified
def run(
    kernel: str | Callable[..., Any],
    reference: Callable[..., Any],
    *args: Any,
    backend: Backend | None = None,
    cpu: Callable[..., Any] | None = None,
) -> Any:
    """Call the one of three functions that suits `backend`, or else the device of the first argument.

    Args:
        kernel: For a CUDA backend: a kernel's name, or a function that calls one.
        reference: Paddle ops, for any device and for static graphs.
        cpu: What the cpu backend runs in place of the reference, in eager calls.
    """
    if backend in CUDA_BACKENDS if backend else extension.capability(args[0]):
        if isinstance(kernel, str):
            return without_backward(call_kernel, kernel, *args)
        return without_backward(kernel, *args)
    has_own = cpu and backend is Backend.CPU and isinstance(args[0], Tensor)
    return without_backward(call_reference, cpu if has_own else reference, *args)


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
    return outputs[0] if outputs and len(outputs) == 1 else outputs


def call_reference(reference: Callable[..., Any], *args: Any) -> Any:
    with places.as_default(places.place_of(args[0])):
        # Entering `auto_cast` takes as long as a dozen ops.
        if paddle.in_dynamic_mode() and not paddle.is_grad_enabled() and _get_amp_attrs()._amp_level == AmpLevel.O0:
            return reference(*args)
        with paddle.no_grad(), paddle.amp.auto_cast(enable=False):
            return reference(*args)


def without_backward(function: Callable[..., Any], *args: Any) -> Any:
    """`function(*args)`, whose outputs raise if a gradient is ever sent back through them."""
    for arg in args:
        if isinstance(arg, Tensor) and not arg.stop_gradient and paddle.is_grad_enabled():
            tracked = [arg for arg in args if isinstance(arg, Tensor) and not arg.stop_gradient]
            return _NoBackward.apply(functools.partial(function, *args), *tracked)
    return function(*args)


def traced(function: Callable[..., Any]) -> Callable[..., Any]:
    """Have `to_static` put `function` into the graph as it is.

    Without `full_graph`, Paddle leaves open every axis that it has seen change. If `function` cannot take that, it runs
    eagerly between graphs.
    """

    @unified
    @functools.wraps(function)
    def call(*args: Any, **options: Any) -> Any:
        tracer = set_eval_frame(None)  # It would otherwise trace the steps of an eager call, and skip their checks.
        try:
            return function(*args, **options)
        except ValueError as error:
            if not paddle.in_dynamic_mode():
                SotExtraInfo(need_breakgraph=True).attach(error)
            raise
        finally:
            set_eval_frame(tracer)

    vars(call)["__signature__"] = inspect.signature(function)  # `to_static` does not look through wrappers.
    return call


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
