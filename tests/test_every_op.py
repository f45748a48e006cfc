"""What every op and layer promises about odd shapes, bad arguments and Paddle's global settings."""

import re

import numpy as np
import paddle
import pytest

from paddle_moe import ops
from tests.equipment import probes
from tests.equipment.catalogue import ENTRIES, ORACLE, Call, Dice, everywhere, on_the_cpu, on_the_gpu
from tests.equipment.catalogue.calls import BF16, assert_all_same_bits
from tests.equipment.catalogue.rubbish import laid_out
from tests.equipment.op_checks import assert_same_bits, to_numpy, to_paddle, useless_default_device
from tests.equipment.tolerances import HALF, assert_within

pytestmark = pytest.mark.cpu_kernels
# Picks that bring in every optional tensor.
OPTIONS = dict.fromkeys(["bias", "appends", "paged", "fp8_cache", "filled", "gathered", "with_top_k"], True)


def example(name, seed=0, **fixed):
    return ENTRIES[name].make(Dice(seed, **fixed))


def small(name, **fixed):
    return example(name, **OPTIONS | {"tokens": 5, "experts": 4, "addend": BF16, "pairs": 8} | fixed)


def picks(*names):
    """For entries that pick all of `names`."""
    return lambda entry: set(names) <= entry.picks()


def assert_matches_the_reference(call, device):
    with probes.fenced(device):
        actual = call.run(device)
    call.assert_close(actual, call.run(ORACLE))
    return actual


@everywhere(picks("tokens"))
def test_nothing_to_do(device, name):
    dice = Dice(**OPTIONS, tokens=11, experts=4)
    usual, empty = ENTRIES[name].make(dice), example(name, **dice.picked | {"tokens": 0})
    outputs = assert_matches_the_reference(empty, device)
    for output, full in zip(outputs, assert_matches_the_reference(usual, device), strict=True):
        assert output.dtype == full.dtype
        assert all(size == 0 for size, other in zip(output.shape, full.shape, strict=True) if other == 11)


@on_the_gpu(lambda entry: picks("experts", "top_k")(entry) and "from_weights" not in entry.name)
def test_any_number_of_experts(gpu, name):
    width = 128 if re.search("deepep|dispatch_fp8|to_masked", name) else 16
    for experts, top_k in (3, 2), (20, 6), (384, 8), (896, 16):
        fixed = {"experts": experts, "top_k": top_k, "num_groups": 1, "hidden": width, "intermediate": 16}
        if experts < 100 or "low_latency" not in name:  # There the reference would run every expert.
            assert_matches_the_reference(example(name, tokens=5 if experts < 100 else 2, **fixed), gpu)


@on_the_gpu(
    lambda entry: picks("hidden", "intermediate")(entry) and not re.search("deepep|from_weights-nv", entry.name)
)
def test_widths_that_fill_no_tile(gpu, name):
    call = example(name, tokens=3, hidden=2880, intermediate=192, experts=1, shared=0)
    assert_matches_the_reference(call, gpu)


@everywhere(lambda entry: entry.example().by_row)
def test_rubbish_rows_leave_the_others_alone(device, name):
    for count in (8,) if device == "cpu" else (3, 8, 70):
        call = example(name, count, tokens=count, groups=min(count, 8))
        expected = call.run(device)[0]
        for rubbish in np.nan, np.inf:
            rows = call.tensors[call.by_row[0]].copy()
            rows[1::3] = rubbish
            clean = np.arange(len(rows)) % 3 != 1
            assert_same_bits(call.run(device, **{call.by_row[0]: rows})[0][: len(rows)][clean], expected[clean])


@everywhere(lambda entry: entry.example().by_row)
def test_zero_and_tiny_rows_give_finite_results(device, name):
    call = small(name, dtype=BF16, groups=5)
    rows = call.tensors[call.by_row[0]].copy()
    rows[1], rows[3] = 0, 1e-37
    for output in call.run(device, **{call.by_row[0]: rows}):
        assert np.isfinite(output.astype(np.float32)).all()


def assert_refused(call, device, tensors, error, argument):
    with pytest.raises(error, match=re.escape(argument)):
        call.launch(device, tensors)


@everywhere()
def test_a_wrong_type_is_named(device, name):
    call = small(name)
    tensors = call.upload(device)
    for key, value in call.tensors.items():
        assert_refused(
            call, device, tensors | {key: to_paddle(np.zeros(value.shape, np.int16), device)}, TypeError, key
        )
        assert_refused(call, device, tensors | {key: value}, TypeError, key)


@everywhere()
def test_a_wrong_shape_is_refused_or_does_no_harm(device, name):
    """A longer axis may be the one that sets a size, and so be right."""
    call = small(name)
    with probes.fenced(device):
        tensors, refusals = call.upload(device), 0
        for key, value in call.tensors.items():
            shapes = [
                (*value.shape[:axis], size + 1, *value.shape[axis + 1 :]) for axis, size in enumerate(value.shape)
            ]
            shapes += [(*value.shape[:axis], 0, *value.shape[axis + 1 :]) for axis in range(value.ndim)]
            for shape in *shapes, (*value.shape, 2), ():
                try:
                    call.launch(device, tensors | {key: to_paddle(np.resize(value, shape), device)})
                except ValueError as error:
                    assert re.search(r"\b(must|needs)\b", str(error)) and len(str(error)) < 200, (key, shape)
                    refusals += 1
    assert refusals


@on_the_gpu()
def test_a_tensor_on_the_wrong_device_is_named(gpu, name):
    call = small(name)
    tensors, expected = call.upload(gpu), call.run(gpu)
    if len(tensors) == 1 and not name.startswith(("FusedMoE", "FP8Linear")):
        return call.assert_close(expected, call.run(ORACLE))
    for index, (key, value) in enumerate(call.tensors.items()):
        # The others are told to be where the first is.
        assert_refused(call, gpu, tensors | {key: to_paddle(value)}, ValueError, key if index else " is on ")
    assert_all_same_bits(call.run(gpu), expected)


@on_the_cpu(lambda entry: not entry.name.startswith("FusedMoE"))
def test_nothing_is_made_on_the_default_device(name):
    for call in small(name), small(name, tokens=0), small(name, width=80):
        expected, tensors = call.run("cpu"), call.upload("cpu")
        with useless_default_device():
            outputs = call.launch("cpu", tensors)
        assert_all_same_bits(call.download(outputs), expected)


@everywhere(lambda entry: small(entry.name).written)
@pytest.mark.parametrize("layout", ["columns", "unaligned", "transposed", "rows apart"])
def test_a_view_is_filled_in_place_or_refused(device, name, layout):
    call = small(name)
    views = {key: laid_out(call.tensors[key], layout, device) for key in call.written}
    aliases = [view[:] for view in views.values()]
    try:
        call.launch(device, call.upload(device) | views)
    except ValueError as error:
        assert "contiguous" in str(error)
    else:
        assert_all_same_bits(call.download(aliases), call.run(device)[-len(aliases) :])


@everywhere()
def test_the_default_dtype_amp_and_autograd_change_nothing(device, name):
    expected, call = small(name).run(device), small(name)
    tensors = call.upload(device)
    for tensor in tensors.values():
        tensor.stop_gradient = tensor.dtype not in (paddle.float32, paddle.bfloat16, paddle.float16)
    for key in call.written:
        tensors[key].stop_gradient = True
    paddle.set_device(device)
    paddle.set_default_dtype("bfloat16")
    try:
        with paddle.amp.auto_cast(level="O2", dtype="bfloat16"):
            outputs = call.launch(device, tensors)
    finally:
        paddle.set_default_dtype("float32")
    assert_all_same_bits(call.download(outputs), expected)


@on_the_cpu(lambda entry: "from_weights" not in entry.name)
def test_a_gradient_is_refused_and_not_dropped(name):
    call = small(name)
    tensors = call.upload("cpu")
    floats = paddle.float32, paddle.bfloat16, paddle.float16
    first = next(iter(tensors.values()))
    first.stop_gradient = first.dtype not in floats
    outputs = call.launch("cpu", tensors)
    outputs = [output for output in outputs[: len(outputs) - len(call.written)] if output.dtype in floats]
    if outputs and not first.stop_gradient:
        with pytest.raises((RuntimeError, OSError), match="no gradients"):
            outputs[0].astype("float32").sum().backward()


def repeated(rows, times, device):
    whole = paddle.empty([times, *rows.shape], rows.dtype, device=device)
    whole[:] = rows
    return whole.flatten(0, 1)


def assert_last_rows_match(call, gpu):
    """When the rows are repeated until the first tensor has more than 2^31 entries."""
    tensors, (expected, *_) = call.upload(gpu), call.run(gpu)
    times = (1 << 31) // call.tensors[call.by_row[0]].size + 2
    output = call.launch(gpu, tensors | {key: repeated(tensors[key], times, gpu) for key in call.by_row})[0]
    last = to_numpy(output[-len(expected) :])
    assert_within(last, expected, call.tolerances[0]) if 0 in call.tolerances else assert_same_bits(last, expected)


# The masked ops have too few experts to repeat, and the stand-in for sm100 is too slow.
@pytest.mark.long
@on_the_gpu(
    lambda entry: (
        entry.example().by_row
        and entry.only_kernels
        and (picks("hidden")(entry) or picks("head_dim")(entry))
        and not re.search("mask|sm100", entry.name)
    )
)
def test_offsets_past_two_to_the_31(gpu, name):
    sizes = {"hidden": 7168, "columns": 7168, "intermediate": 128, "experts": 2, "top_k": 1, "shared": 0}
    assert_last_rows_match(example(name, tokens=72, keys=72, dtype=BF16, addend=None, **sizes), gpu)


@pytest.mark.gpu
@pytest.mark.long
def test_the_int8_steps_past_two_to_the_31(gpu):
    def steps(input, logits, **weights):
        rows, ends, places, scores, ids, _ = ops.moe_expert_dispatch(input, logits, None, None, 1)
        return ops.moe_expert_reduce(
            ops.moe_expert_ffn(rows, ends, layout="plain", **{"up_gate_proj_bias": None} | weights), scores, places, ids
        )

    rows, _, *weights = example("moe_expert_ffn", tokens=72, hidden=7168, intermediate=128, experts=2).tensors.items()
    tensors = {"input": rows[1], "logits": Dice().logits(72, 2), **dict(weights)}
    assert_last_rows_match(Call(lambda _: steps, tensors, {0: HALF}, by_row=("input", "logits")), gpu)
