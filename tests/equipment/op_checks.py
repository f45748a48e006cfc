"""Exact conversions between NumPy and Paddle, and the checks that the operators' tests share."""

import contextlib

import ml_dtypes
import numpy as np
import paddle
import pytest
from paddle.base import framework

from paddle_moe import extension, timing
from paddle_moe.checks import dtype_name

NUMPY_TYPES = {"bfloat16": ml_dtypes.bfloat16, "float16": np.float16, "float8_e4m3fn": ml_dtypes.float8_e4m3fn}


def to_paddle(array, device="cpu"):
    if array.dtype == ml_dtypes.float8_e4m3fn:
        if array.size == 0:
            return paddle.empty(array.shape, "float8_e4m3fn").to(device)
        return paddle.to_tensor(array.view(np.uint8), place="cpu").to(device, blocking=True).view("float8_e4m3fn")
    bits = array.view(np.uint16) if array.dtype == ml_dtypes.bfloat16 else array
    return paddle.to_tensor(bits, place="cpu").to(device, blocking=True)


def to_numpy(tensor):
    array = np.ascontiguousarray(tensor.cpu().numpy())
    return array.view(NUMPY_TYPES.get(dtype_name(tensor.dtype), array.dtype))


def assert_same_bits(actual, expected):
    actual, expected = (to_numpy(x) if isinstance(x, paddle.Tensor) else np.asarray(x) for x in (actual, expected))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_array_equal(actual.view(f"u{actual.itemsize}"), expected.view(f"u{expected.itemsize}"))


def as_list(outputs):
    return list(outputs) if isinstance(outputs, (list, tuple)) else [outputs]


class NamedPlace:
    def __init__(self, name):
        self.name = name

    def __str__(self):
        return f"Place({self.name})"


@contextlib.contextmanager
def useless_default_device():
    """Paddle ignores which GPU an op's inputs, or its `device=`, name. Here the default one fails every use."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(framework, "_set_dygraph_tracer_expected_place", lambda place: None)
        patch.setattr(framework, "_global_expected_place_", NamedPlace("gpu:0"))
        with pytest.raises((TypeError, ValueError)):
            paddle.zeros([1])
        yield


def poison_free_memory(device):
    """Leave 0xFF (NaN as a float, -1 as an int) in what the allocator hands out next."""
    blocks = [paddle.full([size], 255, "uint8", device=device) for size in (1 << 8, 1 << 12, 1 << 16, 1 << 22) * 4]
    del blocks


def replayed(gpu, call, change_inputs):
    """The outputs of a captured `call`, replayed after `change_inputs`."""
    paddle.set_device(gpu)
    with timing.captured([call]) as (graph, outputs):
        change_inputs()
        graph.replay()
        return [to_numpy(output) for output in as_list(outputs[0])]


def input_specs(inputs, open_axes):
    """`open_axes` has, for each input, the axis whose length the graph leaves open, or None."""
    return [
        paddle.static.InputSpec([-1 if axis == open_axis else size for axis, size in enumerate(x.shape)], x.dtype)
        for x, open_axis in zip(inputs, open_axes, strict=True)
    ]


def assert_static_matches_eager(function, inputs, open_axes):
    for options in ({"full_graph": True, "input_spec": input_specs(inputs, open_axes)}, {"full_graph": False}):
        outputs = paddle.jit.to_static(function, backend=None, **options)(*inputs)
        for actual, expected in zip(as_list(outputs), as_list(function(*inputs)), strict=True):
            assert_same_bits(actual, expected)


def assert_inference_matches_eager(function, inputs, open_axes, monkeypatch):
    """Trace `function` as for a GPU, and compare what the registered op infers with the eager outputs."""
    expected = as_list(function(*inputs))
    monkeypatch.setattr(extension, "capability", lambda tensor: 90)

    def traced(axes):
        program = paddle.static.Program()
        with paddle.base.framework._dygraph_guard(None), paddle.static.program_guard(program):
            specs = input_specs(inputs, axes)
            outputs = as_list(function(*(paddle.static.data(f"x{i}", x.shape, x.dtype) for i, x in enumerate(specs))))
            assert all("paddle_moe_" in output.get_defining_op().name() for output in outputs)
            return [(list(output.shape), output.dtype.name) for output in outputs]

    assert traced([None] * len(inputs)) == [(list(x.shape), x.dtype.name) for x in expected]
    opened = [shape for shape, _ in traced(open_axes)]
    for shape, output in zip(opened, expected, strict=True):
        assert all(size in (-1, actual) for size, actual in zip(shape, output.shape, strict=True))
    return opened
