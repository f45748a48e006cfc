"""What an entry of the catalogue is made of."""

import dataclasses
import functools
import inspect
import itertools
import random
from collections.abc import Callable
from typing import NamedTuple

import ml_dtypes
import numpy as np

from tests.equipment.catalogue.backends import chosen
from tests.equipment.op_checks import as_list, assert_same_bits, to_numpy, to_paddle
from tests.equipment.tolerances import assert_within

BF16, E4M3 = ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn
FEW, SOME, MANY, THOUSANDS = range(1, 9), range(9, 70), range(70, 400), range(4096, 4200)


@functools.cache
def _normal_pool(dtype, size):
    return (np.random.default_rng(0).standard_normal(100003, np.float32) * size).astype(dtype)


class Dice:
    """`pick` decides shapes, dtypes and options. `values` decides what tensors hold, and never changes a shape."""

    def __init__(self, seed=0, values=None, choose=None, **fixed):
        self.values = np.random.default_rng(seed if values is None else values)
        self.fixed, self.picked = fixed, {}
        self._choose = choose or random.Random(seed).choice

    def pick(self, name, *options):
        """One of `options`, or a member of it if it is a range; unless `name` was fixed."""
        value = self.fixed[name] if name in self.fixed else self._choose(options)
        self.picked[name] = self._choose(value) if isinstance(value, range) else value
        return self.picked[name]

    def flag(self, name):
        return self.pick(name, False, True)

    def tokens(self, *more):
        return self.pick("tokens", FEW, SOME, MANY, *more)

    def half_type(self):
        return self.pick("dtype", BF16, np.float16)

    def index_type(self):
        return self.pick("index_type", np.int32, np.int64)

    def top_k(self, experts):
        return self.pick("top_k", *(range(1, min(most, experts) + 1) for most in (2, 8, 8, 32)))

    def normal(self, *shape, dtype=np.float32, size=1.0):
        """Cut from a pool, since drawing and rounding would take longer than most calls."""
        pool = _normal_pool(dtype, size)
        return np.resize(np.roll(pool, self.values.integers(len(pool))), shape)

    def positive(self, *shape, size=1.0):
        return (self.values.uniform(0.4, 1.6, shape) * size).astype(np.float32)

    def orders(self, rows, count):
        return self.values.permuted(np.tile(np.arange(count), (rows, 1)), axis=1)

    def logits(self, tokens, experts):
        """No two of a row are so close that rounding could swap them."""
        levels = (np.arange(experts) + self.values.uniform(0, 0.5, experts)) * 4 / experts - 2
        return levels.astype(np.float32)[self.orders(tokens, experts)]

    def ids(self, tokens, top_k, experts, dtype=np.int64):
        """Distinct in each row. They are uniform, or the same for all tokens, or partly -1."""
        ids = self.orders(tokens, experts)[:, :top_k]
        kind = self.values.integers(3)
        if kind == 1:
            ids[:] = ids[:1]
        elif kind == 2:
            ids[self.values.random(ids.shape) < 0.4] = -1
        return np.ascontiguousarray(ids, dtype)

    def counts(self, groups, capacity, dtype=np.int32):
        """Often none, and often all."""
        return self.values.integers(-capacity // 3, capacity * 4 // 3 + 1, groups).clip(0, capacity).astype(dtype)

    def offsets(self, parts, total):
        """Where `parts` runs of any lengths start, and where the last ends."""
        return np.int32([0, *np.sort(self.counts(parts - 1, total)), total])


@dataclasses.dataclass
class Call:
    """
    bind: From a device to the function, which takes `tensors` by name.
    tolerances: Against the reference, by output. The others have the reference's bits.
    defined: By output, which entries of its leading axes are. The others are defined throughout.
    written: Tensors that the function fills. They count as further outputs.
    by_row: Tensors whose rows each make one row of the first output, whatever the other rows hold.
    near_ties: Whether a rare row may choose other ids than the reference's.
    """

    bind: Callable
    tensors: dict
    tolerances: dict = dataclasses.field(default_factory=dict)
    defined: dict = dataclasses.field(default_factory=dict)
    written: tuple = ()
    by_row: tuple = ()
    near_ties: bool = False
    backend: str = "auto"

    def __post_init__(self):
        self.tensors = {name: value for name, value in self.tensors.items() if value is not None}

    def upload(self, device, **replaced):
        return {name: to_paddle(value, device) for name, value in (self.tensors | replaced).items()}

    def launch(self, device, tensors):
        with chosen(self.backend, device):
            outputs = [output for output in as_list(self.bind(device)(**tensors)) if output is not None]
        return outputs + [tensors[name] for name in self.written]

    def download(self, outputs):
        """With zeros for what is undefined."""
        arrays = [to_numpy(output).copy() for output in outputs]
        for index, defined in self.defined.items():
            arrays[index][~defined] = 0
        return arrays

    def run(self, device, **replaced):
        return self.download(self.launch(device, self.upload(device, **replaced)))

    def without_near_ties(self, actual, expected):
        """Both lists of outputs, less the few rows that chose other ids."""
        if not self.near_ties:
            return actual, expected
        (ids,) = (index for index, output in enumerate(expected) if output.dtype.kind == "i")
        same = (actual[ids] == expected[ids]).all(axis=-1)
        assert (~same).sum() <= same.size // 32
        return [[output[same] for output in outputs] for outputs in (actual, expected)]

    def assert_close(self, actual, expected):
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
        actual, expected = self.without_near_ties(actual, expected)
        for index, pair in enumerate(zip(actual, expected, strict=True)):
            if index in self.tolerances:
                assert_within(*pair, self.tolerances[index])
            else:
                assert_same_bits(*pair)


def assert_all_same_bits(actual, expected):
    for pair in zip(actual, expected, strict=True):
        assert_same_bits(*pair)


class Entry(NamedTuple):
    name: str
    describe: Callable[[Dice], Call]
    backend: str
    only_kernels: bool  # It neither waits for the device nor uses Paddle's own arithmetic.

    @property
    def devices(self):
        return {"auto": ("cpu", "gpu"), "reference": ("cpu",)}.get(self.backend, ("gpu",))

    def make(self, dice):
        return dataclasses.replace(self.describe(dice), backend=self.backend)

    @functools.cache  # noqa: B019
    def _sample(self):
        dice = Dice(tokens=2, experts=2)
        return self.make(dice), set(dice.picked)

    def example(self):
        return self._sample()[0]

    def picks(self):
        return self._sample()[1]


ENTRIES = {}


def entry(*names, only_kernels=True, **variants):
    """Lists a function `(dice, [name], **variant)` under each name, for every combination of the variants."""

    def register(make):
        for name, *values in itertools.product(names, *variants.values()):
            options = dict(zip(variants, values, strict=True)) | ({"name": name} if len(names) > 1 else {})
            backend, name = options.get("backend", "auto"), "-".join([name, *values])
            options = {key: value for key, value in options.items() if key in inspect.signature(make).parameters}
            ENTRIES[name] = Entry(name, functools.partial(make, **options), backend, only_kernels)
        return make

    return register


def op(function, **options):
    """A `Call.bind` for a plain function. Its other arguments without a default are None."""
    parameters = inspect.signature(function).parameters.values()
    required = {parameter.name: None for parameter in parameters if parameter.default is parameter.empty}
    return lambda device: functools.partial(function, **required | options)


def live_rows(counts, capacity):
    return np.arange(capacity) < counts[:, None]


def round_up(value, multiple):
    return value + -value % multiple
