"""Where tensors are, and how to work on a device that is not the default one."""

import contextlib
import threading
from contextlib import AbstractContextManager

import paddle
from paddle.base import framework
from paddle.base.core import Place


class _Turns:
    """Paddle has one default device for all threads. Those that need the same one share it, and the others wait.

    Attributes:
        holders: The name of the device, for each thread that relies on it.
        displaced: The user's own default, while another stands in for it.
    """

    def __init__(self) -> None:
        self.changed = threading.Condition()
        self.holders: dict[int, str] = {}
        self.displaced: Place | None = None

    def hold(self, name: str | None) -> None:
        """Replace this thread's claim with a new one. It releases the old one first, so threads cannot deadlock."""
        with self.changed:
            self.holders.pop(threading.get_ident(), None)
            if not self.holders:
                self._restore()
                self.changed.notify_all()
            if name is None:
                return
            self.changed.wait_for(lambda: set(self.holders.values()) <= {name})
            self.holders[threading.get_ident()] = name
            if name != str(current := framework._current_expected_place_()):
                self.displaced = current if self.displaced is None else self.displaced
                framework._set_expected_place(_place_named(name))

    def _restore(self) -> None:
        if self.displaced is not None:
            framework._set_expected_place(self.displaced)
            self.displaced = None


_turns = _Turns()


class _AsDefault(AbstractContextManager[None]):
    def __init__(self, name: str) -> None:
        self._name = name

    def __enter__(self) -> None:
        self._outer = _turns.holders.get(threading.get_ident())
        if self._outer != self._name:
            _turns.hold(self._name)

    def __exit__(self, *_: object) -> None:
        if self._outer != self._name:
            _turns.hold(self._outer)


def default_place() -> Place:
    """This thread's default place, ignoring what `as_default` has set for other threads."""
    with _turns.changed:
        if _turns.displaced is None or threading.get_ident() in _turns.holders:
            return framework._current_expected_place_()
        return _turns.displaced


def place_of(tensor: paddle.Tensor) -> Place:
    """While a static graph is traced, tensors have no place and the default device counts."""
    return tensor.place if isinstance(tensor, paddle.Tensor) else default_place()


def named(place: Place) -> Place:
    """The place as a CPUPlace, CUDAPlace or CustomPlace. Some Paddle functions refuse or ignore `tensor.place`."""
    return _place_named(str(place))


def _place_named(name: str) -> Place:
    return paddle.device._convert_to_place(name[len("Place(") : -1])


def synchronize(place: Place) -> None:
    """Wait for the device."""
    if not isinstance(place := named(place), paddle.CPUPlace):
        paddle.device.synchronize(place)


def as_default(place: Place) -> AbstractContextManager[None]:
    """Makes `place` the default device for a while, once no other thread is in such a block for another.

    Paddle runs an eager op on the default GPU wherever its inputs are, and ignores the number in `device=`.
    """
    if "pinned" in (name := str(place)):
        raise ValueError(f'Tensors must be on a device, not in pinned memory ({name}): use .cpu() or .to("gpu").')
    return _AsDefault(name)


def eagerly() -> AbstractContextManager[None]:
    """Runs ops at once, even while a static graph is traced."""
    return contextlib.nullcontext() if paddle.in_dynamic_mode() else paddle.base.dygraph.guard()


def moved(tensor: paddle.Tensor, place: Place) -> paddle.Tensor:
    """`tensor` on `place`, copied only if it is elsewhere."""
    # Paddle empties the tensor that it moves off a nearly full GPU. After a copy that does not block, it frees the
    # source on a thread that can deadlock with Python's.
    return tensor.detach().to(place, blocking=True)
