"""Work on a device that is not the default one, which Paddle shares between all threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import paddle
import pytest
from paddle.base import framework

from paddle_moe import places
from paddle_moe.ops.placement import beside_first_tensor
from tests.equipment.op_checks import NamedPlace, useless_default_device


def current():
    return str(framework._current_expected_place_())


@pytest.fixture
def three_gpus(monkeypatch):
    monkeypatch.setattr(places, "_place_named", lambda name: NamedPlace(name[len("Place(") : -1]))
    with useless_default_device():
        yield [NamedPlace(f"gpu:{index}") for index in range(3)]
        assert current() == "Place(gpu:0)"


def test_paddle_ops_run_where_the_first_tensor_is():
    tensor = paddle.ones([1])
    with useless_default_device():
        assert beside_first_tensor(lambda _: current())(tensor) == "Place(cpu)"
        assert current() == "Place(gpu:0)"


def test_a_device_stays_the_default_until_its_last_thread_has_left(three_gpus):
    entered, left = threading.Event(), threading.Event()

    def second():
        assert str(places.default_place()) == "Place(gpu:0)"
        with places.as_default(three_gpus[1]):
            entered.set()
            assert left.wait(60)
            return current()

    with ThreadPoolExecutor(1) as pool:
        with places.as_default(three_gpus[1]):
            seen = pool.submit(second)
            assert entered.wait(60)
        left.set()
        assert seen.result() == "Place(gpu:1)"


def test_threads_on_different_devices_never_see_each_other_s(three_gpus):
    def work(index):
        own, inner, seen = three_gpus[index % 3], three_gpus[(index + 1) % 3], set()
        for _ in range(20):
            with places.as_default(own):
                with places.as_default(inner):
                    threading.Event().wait(1e-4)
                    seen.add(current() == str(inner))
                threading.Event().wait(1e-4)
                seen.add(current() == str(own))
        return seen

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(6))) == [{True}] * 6
