import numpy as np
import paddle
import pytest

from paddle_moe import copies


@pytest.mark.parametrize(("count", "width"), [(1, 16), (300, 48), (3, 50_000)])
def test_stack_keeps_every_byte(rng, device, count, width):
    """The kernel takes 128 tensors in a launch. One tensor starts off a 16-byte boundary."""
    values = rng.integers(256, size=(count, width), dtype=np.uint8)
    tensors = [paddle.to_tensor(row).to(device) for row in values]
    tensors[0] = paddle.to_tensor(np.pad(values[0], (3, 0))).to(device)[3:]
    np.testing.assert_array_equal(copies.stack(tensors).cpu().numpy(), values)
