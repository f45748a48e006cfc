import paddle
import pytest

from paddle_moe import dispatch


@pytest.mark.gpu
def test_a_reference_stays_on_the_cpu_when_the_default_device_is_a_gpu(gpu):
    x = paddle.ones([2])
    paddle.set_device(gpu)
    assert dispatch.call_reference(lambda _: paddle.zeros([2]), x).place.is_cpu_place()
    assert not paddle.zeros([2]).place.is_cpu_place()
