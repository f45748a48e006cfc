"""Every op and layer in a busy process: in graphs, on two streams and threads, short of SMs, after a slow kernel."""

import functools
import resource
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import paddle
import pytest

from paddle_moe import extension, timing
from tests.equipment import probes
from tests.equipment.catalogue import ENTRIES, Dice, everywhere, on_the_gpu
from tests.equipment.catalogue.calls import assert_all_same_bits
from tests.equipment.op_checks import to_numpy, to_paddle

pytestmark = pytest.mark.cpu_kernels
LONG_REPLAYS = 100_000
on_a_stream = on_the_gpu(lambda entry: entry.only_kernels)


def twins(name, **fixed):
    """Two calls of one function on tensors of the same shapes, with other values, ids and counts."""
    first, second = (ENTRIES[name].make(Dice(1, values, **fixed)) for values in (1, 2))
    second.bind = first.bind
    return first, second


def resident_bytes():
    with open("/proc/self/statm") as status:
        return int(status.read().split()[1]) * resource.getpagesize()


def assert_replays_repeat(gpu, name, count, tokens):
    """Every replay is compared on the device, so that nothing waits between them."""
    calls = twins(name, tokens=tokens)
    inputs = calls[0].upload(gpu)

    def loader(call):
        sources = call.upload(gpu)
        return lambda: [inputs[key].copy_(source, False) for key, source in sources.items()]

    def checker(call):
        outputs, wanted = call.launch(gpu, call.upload(gpu)), []
        for index, output in enumerate(outputs):
            mask = np.full((*output.shape, output.element_size()), 255, np.uint8)
            if index in call.defined:
                mask[~call.defined[index]] = 0
            wanted.append((to_paddle(to_numpy(output), gpu), to_paddle(mask, gpu)))

        def check(actual):
            for output, (expected, mask) in zip(actual, wanted, strict=True):
                # Of a new view, since `contiguous` changes the tensor that it is called on.
                view = paddle.as_strided(output, output.shape, output.strides, output.offset)
                probes.compare(gpu, view.contiguous(), expected, mask)

        return check

    loads, checks = [loader(call) for call in calls], [checker(call) for call in calls]
    probes.take_differences()
    paddle.set_device(gpu)
    with timing.captured([lambda: calls[0].launch(gpu, inputs)]) as (graph, (outputs,)):
        # The graph's scratch must not be what a larger call, or new tensors, get next.
        ENTRIES[name].make(Dice(1, tokens=2 * tokens)).run(gpu)
        bystanders = [paddle.full([size], 7, "uint8") for size in (1 << 8, 1 << 12, 1 << 16, 1 << 20)]
        # Each checks one replay, and brings the inputs of the next.
        with (
            timing.captured([lambda: checks[0](outputs), loads[1]]) as (after_first, _),
            timing.captured([lambda: checks[1](outputs), loads[0]]) as (after_second, _),
        ):

            def replay(times):
                for _ in range(times // 2):
                    for step in graph, after_first, graph, after_second:
                        step.replay()
                assert probes.take_differences() == 0
                return paddle.device.memory_reserved(gpu), resident_bytes()

            (reserved, resident), (reserved_later, resident_later) = replay(max(count // 5, 2)), replay(count * 4 // 5)
    assert 0 < reserved == reserved_later and resident_later - resident < 16 << 20
    assert all((to_numpy(tensor) == 7).all() for tensor in bystanders)


@on_a_stream
def test_replays_follow_their_inputs_and_repeat_their_bits(gpu, name, long):
    for tokens in 3, 77:
        assert_replays_repeat(gpu, name, 200 if long else 10, tokens)


@pytest.mark.gpu
@pytest.mark.long
def test_a_layer_replays_for_long(gpu):
    assert_replays_repeat(gpu, "FusedMoE-fp8-auto", LONG_REPLAYS, 20)


@functools.cache
def side_streams(gpu):
    return [paddle.device.Stream(gpu) for _ in range(2)]


@on_a_stream
def test_two_threads_on_two_streams_give_the_bits_of_one(gpu, name):
    turn = threading.Lock()  # Paddle's current stream belongs to the device, not to a thread.
    calls = twins(name, tokens=150)
    expected, inputs = [call.run(gpu) for call in calls], [call.upload(gpu) for call in calls]
    paddle.set_device(gpu)

    def work(call, tensors, stream):
        outputs = []
        for _ in range(4):
            with turn, paddle.device.stream_guard(stream):
                outputs.append(call.launch(gpu, tensors))
        return outputs

    for attempt in zip(calls, inputs, side_streams(gpu), strict=True):
        work(*attempt)  # Each stream gets its memory now, which may wait for the device.
    paddle.device.synchronize(gpu)
    # Nothing can start until all is queued, so the two streams do run at once.
    with probes.sms_held(spared=0), ThreadPoolExecutor(2) as pool:
        results = list(pool.map(work, calls, inputs, side_streams(gpu)))
    for call, runs, wanted in zip(calls, results, expected, strict=True):
        for outputs in runs:
            assert_all_same_bits(call.download(outputs), wanted)


@everywhere(lambda entry: "FusedMoE" not in entry.name or "-fp8-auto" in entry.name)
def test_two_threads_give_the_bits_of_one(device, name):
    calls = twins(name, tokens=9, experts=4)
    expected, before = [call.run(device) for call in calls], (paddle.get_device(), paddle.is_grad_enabled())
    with ThreadPoolExecutor(2) as pool:
        results = pool.map(lambda call: [call.run(device) for _ in range(2)], calls)
        for runs, wanted in zip(results, expected, strict=True):
            for outputs in runs:
                assert_all_same_bits(outputs, wanted)
    assert (paddle.get_device(), paddle.is_grad_enabled()) == before


@on_a_stream
def test_work_ends_while_another_kernel_holds_most_sms(gpu, name):
    calls = [ENTRIES[name].make(Dice(tokens, tokens=tokens)) for tokens in (1, 6, 60, 390)]
    inputs = [call.upload(gpu) for call in calls]
    expected = [call.run(gpu) for call in calls]
    with probes.sms_held(spared=16):  # as many as the largest cluster takes
        outputs = [call.launch(gpu, tensors) for call, tensors in zip(calls, inputs, strict=True)]
        paddle.device.current_stream(gpu).synchronize()
    for call, actual, wanted in zip(calls, outputs, expected, strict=True):
        assert_all_same_bits(call.download(actual), wanted)


@on_a_stream
def test_no_input_is_read_before_the_previous_kernel_has_ended(gpu, name):
    for tokens in 1, 9, 150:
        stale, call = twins(name, tokens=tokens)
        expected, inputs, fresh = call.run(gpu), stale.upload(gpu), call.upload(gpu)
        probes.copy_late(gpu, [(inputs[key], fresh[key]) for key in inputs])
        assert_all_same_bits(call.download(call.launch(gpu, inputs)), expected)


@pytest.mark.gpu
def test_a_planted_early_read_gets_stale_input(gpu):
    def read_early():
        seen, stale, fresh = (to_paddle(np.full(4, value, np.uint8), gpu) for value in range(3))
        probes.copy_late(gpu, [(stale, fresh)])
        probes.plant_early_read(gpu, seen, stale)
        paddle.device.synchronize(gpu)
        assert (to_numpy(stale) == 2).all()
        return to_numpy(seen)[0]

    if extension.capability(paddle.empty([1], "uint8", device=gpu)) < 90:
        pytest.skip("kernels overlap only from sm90 on")
    assert 1 in [read_early() for _ in range(8)]  # Loading a kernel, or a busy host, can make one launch late.


@on_the_gpu(lambda entry: entry.name.startswith("FusedMoE.experts"))
def test_memory_follows_the_pairs(gpu, name):
    tokens, top_k, experts, hidden, width = 4096, 8, 256, 256, 16
    sizes = {"tokens": tokens, "top_k": top_k, "experts": experts, "hidden": hidden, "intermediate": width}
    call = ENTRIES[name].make(Dice(num_groups=1, shared=0, **sizes))
    tensors = call.upload(gpu)
    call.launch(gpu, tensors)  # It makes the layer.
    with probes.fenced(gpu) as usage:
        call.launch(gpu, tensors)
    # A row for each pair and a tile for each expert, of 16-bit outputs and up to 4 bytes for each padded channel.
    row_bytes = 2 * hidden + 4 * 128
    assert 0 < usage.peak_bytes < (tokens * top_k + 128 * experts) * row_bytes
