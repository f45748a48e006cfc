"""Attention, RoPE and paged caches in NumPy, and the tolerance that the attention tests share."""

import numpy as np
import paddle
import pytest

from tests.equipment.op_checks import NUMPY_TYPES

FP8 = "float8_e4m3fn"
TOP_LEFT = "top left"  # in place of a window: Paddle's causal mask

# On Hopper "auto" is "sm90", so the two GPU entries reach both prefill kernels.
BACKENDS = pytest.mark.parametrize(
    ("device", "backend"),
    [("cpu", "auto"), *(pytest.param("gpu", name, marks=pytest.mark.gpu) for name in ("auto", "portable"))],
    indirect=["device"],
)


def rounded(values, dtype):
    return values.astype(np.float32).astype(NUMPY_TYPES[dtype]).astype(np.float32)


def normal(rng, shape, dtype):
    return rounded(rng.standard_normal(shape, np.float32), dtype)


def tensor(values, dtype, device):
    if dtype == FP8:  # Paddle's own cast loses NaN.
        return paddle.to_tensor(values.astype(NUMPY_TYPES[FP8]).view(np.uint8)).to(device).view(FP8)
    values = np.asarray(values, np.int32 if dtype == "int32" else np.float32)
    return paddle.to_tensor(values, place="cpu").astype(dtype).to(device)


def array(value):
    if value.dtype == paddle.float8_e4m3fn:
        return value.view("uint8").cpu().numpy().view(NUMPY_TYPES[FP8]).astype(np.float32)
    return value.cpu().astype("float32").numpy()


def offsets(lengths):
    return np.cumsum([0, *lengths])


def attention(q, k, v, window=(-1, -1), scale=None, dtype=None, sinks=None):
    """One sequence's output and log-sum-exp [heads, queries]: in float64, or with every step rounded to `dtype`."""

    def step(values):
        return (values if dtype is None else rounded(values, dtype)).astype(np.float64)

    group = q.shape[1] // k.shape[1] if k.shape[1] > 1 else 1  # One KV head is broadcast.
    q, k, v = (step(x).transpose(1, 0, 2) for x in (q, k.repeat(group, 1), v.repeat(group, 1)))
    distance = np.arange(k.shape[1]) - (np.arange(q.shape[1]) + k.shape[1] - q.shape[1])[:, None]
    if window == TOP_LEFT:
        visible = np.tri(*distance.shape, dtype=bool)
    else:
        visible = ((window[0] < 0) | (distance >= -window[0])) & ((window[1] < 0) | (distance <= window[1]))
    scores = np.where(visible, step(q @ k.transpose(0, 2, 1) * (scale or q.shape[2] ** -0.5)), -np.inf)
    top = scores.max(-1, keepdims=True, initial=-1e300)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    with np.errstate(divide="ignore", over="ignore"):
        beside = 0 if sinks is None else np.exp(sinks[:, None, None] - top)
        return step(step(weights / np.maximum(total + beside, 1)) @ v).transpose(1, 0, 2), (top + np.log(total))[..., 0]


def assert_twice_plain_error(out, exact, plain):
    error, allowed = abs(out - exact), 2 * abs(plain - exact)
    assert out.shape == exact.shape
    assert error.max(initial=0) <= allowed.max(initial=0) + 1e-7
    assert (np.linalg.norm(error, axis=(1, 2)) <= np.linalg.norm(allowed, axis=(1, 2)) + 1e-7).all()


def assert_attention(out, q, k, v, dtype, window=(-1, -1), scale=None, lse=None, sinks=None):
    """The error against float64 is at most twice that of plain 16-bit attention: at its worst, and for each query."""
    exact, exact_lse = attention(q, k, v, window, scale, sinks=sinks)
    assert_twice_plain_error(out, exact, attention(q, k, v, window, scale, dtype, sinks)[0])
    if lse is not None:
        np.testing.assert_allclose(lse, exact_lse, atol=1e-4, rtol=1e-5)


def rotary_table(num_positions, rotary_dim, theta=1e4):
    """Float32 [2, positions, rotary_dim / 2]: cosines, then sines."""
    angles = np.arange(num_positions)[:, None] * theta ** (-np.arange(0, rotary_dim, 2) / rotary_dim)
    return np.stack([np.cos(angles), np.sin(angles)]).astype(np.float32)


def rotate(x, table, positions, neox, dtype):
    cos, sin = table[:, positions, None]
    pairs = np.arange(table.shape[2])
    first, second = (pairs, pairs + len(pairs)) if neox else (2 * pairs, 2 * pairs + 1)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., second] * cos + x[..., first] * sin
    return rounded(out, dtype)


class Pages:
    """Shuffled blocks for sequences of the given lengths, with one spare; unallocated table entries are -1."""

    def __init__(self, rng, lengths, block_size, layout="NHD"):
        counts = [-(-length // block_size) for length in lengths]
        self.block_size, self.layout, self.num_blocks = block_size, layout, sum(counts) + 1
        self.table = np.full((len(lengths), max(counts) + 2), -1)
        for row, blocks in zip(self.table, np.split(rng.permutation(self.num_blocks), np.cumsum(counts)), strict=False):
            row[: len(blocks)] = blocks

    def cache(self, sequences):
        """A cache that holds each [tokens, heads, head_dim], and NaN everywhere else."""
        cache = np.full((self.num_blocks, self.block_size, *sequences[0].shape[1:]), np.nan, np.float32)
        for blocks, rows in zip(self.table, sequences, strict=True):
            position = np.arange(len(rows))
            cache[blocks[position // self.block_size], position % self.block_size] = rows
        return cache if self.layout == "NHD" else np.ascontiguousarray(cache.transpose(0, 2, 1, 3))


class CacheFormat:
    """How K (0) and V (1) are stored: as they are, or as FP8 with a different scale for every head."""

    def __init__(self, dtype, is_fp8, kv_heads):
        self.dtype, self.is_fp8 = FP8 if is_fp8 else dtype, is_fp8
        self.scales = np.linspace(0.007, 0.09, 2 * kv_heads, dtype=np.float32).reshape(2, kv_heads, 1)

    def encode(self, which, values):
        return rounded(np.clip(values / self.scales[which], -448, 448), FP8) if self.is_fp8 else values

    def stored(self, which, values):
        return self.encode(which, values) * self.scales[which].astype(np.float64) if self.is_fp8 else values

    def keywords(self, device):
        names = ("k_scale", "v_scale") if self.is_fp8 else ()
        return {name: tensor(self.scales[which, :, 0], "float32", device) for which, name in enumerate(names)}
