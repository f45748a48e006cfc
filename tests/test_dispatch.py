import paddle
import pytest

from paddle_moe import checks, dispatch, ops


@pytest.mark.gpu
def test_a_reference_stays_on_the_cpu_when_the_default_device_is_a_gpu(gpu):
    x = paddle.ones([2])
    paddle.set_device(gpu)
    assert dispatch.call_reference(lambda _: paddle.zeros([2]), x).place.is_cpu_place()
    assert not paddle.zeros([2]).place.is_cpu_place()


def test_a_memoized_check_runs_again_for_anything_new(kernels):
    seen = []
    check = checks.memoized(lambda *args: seen.append(args))
    x, flat = paddle.zeros([2, 3]), paddle.zeros([6])
    distinct = [(x, 1), (x, True), (x, 2), (x, None), (x.T, 1), (flat, 1), (x.astype("int32"), 1), (1, x), (x, x), (x,)]
    for args in [*distinct, *distinct, (paddle.ones([2, 3]), 1)]:
        check(*args)
    assert len(seen) == len(distinct)
    for args in [(x, 1.0), (x, 1 << 64), (x, "1")] * 2:
        check(*args)
    assert len(seen) == len(distinct) + 6


def test_a_memoized_check_keeps_refusing(kernels, device):
    check = checks.memoized(lambda x, y: checks.check_tensor("x", x, (paddle.float32,), [2], y))
    x = paddle.zeros([2]).to(device)
    for _ in range(2):
        check(x, x)
        with pytest.raises(ValueError, match="must have shape"):
            check(x[:1], x)
        if device != "cpu":
            with pytest.raises(ValueError, match="is on"):
                check(x.cpu(), x)


@pytest.mark.parametrize("nothing", [None, []])
def test_an_op_without_outputs_takes_inputs_that_need_gradients(nothing):
    x, seen = paddle.to_tensor([1.0], stop_gradient=False), []
    dispatch.without_backward(lambda given: seen.append(given) or nothing, x)
    assert seen == [x]


@pytest.mark.parametrize(
    "call",
    [
        lambda x: ops.swiglu(x),
        lambda x: ops.per_token_quant(x, 128)[1],
        lambda x: ops.rms_norm(x, x[0].astype("float32"), 1e-6),
        lambda x: ops.moe_topk_select(x.astype("float32"), None, 2, True, False)[1],
        lambda x: ops.sample_from_logits(x, 0.0),
        lambda x: ops.flash_attention(*[x.reshape([1, x.shape[0], -1, 64])] * 3)[0],
    ],
    ids=["swiglu", "per_token_quant", "rms_norm", "moe_topk_select", "sample_from_logits", "flash_attention"],
)
def test_to_static_takes_a_function_whose_widths_change(call):
    traced = paddle.jit.to_static(call, full_graph=False, backend=None)
    for blocks in 1, 2, 3, 2:
        x = paddle.randn([3 + blocks, 128 * blocks]).astype("bfloat16")
        actual, expected = (each(x).astype("float32") for each in (traced, call))
        assert actual.shape == expected.shape and (actual == expected).all()
