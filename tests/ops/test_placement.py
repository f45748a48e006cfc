import paddle
from paddle.base import framework

from paddle_moe.ops.placement import beside_first_tensor


def test_paddle_ops_run_where_the_first_tensor_is(monkeypatch):
    tensor = paddle.ones([1])
    monkeypatch.setattr(framework, "_set_dygraph_tracer_expected_place", lambda place: None)
    monkeypatch.setattr(framework, "_global_expected_place_", "another GPU")
    assert beside_first_tensor(lambda _: framework._current_expected_place_())(tensor) != "another GPU"
    assert framework._current_expected_place_() == "another GPU"
