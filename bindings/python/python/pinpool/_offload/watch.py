"""Noticing the program's uses of weights at the two moments when they matter."""

import functools
import itertools
import operator
import os
import sys
import threading
import time
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._pytorch import private
from .._pytorch.private import storages
from . import guards
from .homes import Bundle
from .weights import own_class

# A thread whose innermost frame is in one of these files is waiting, and is in no operation.
_OURS = (
    os.path.join("_offload", f"{name}.py")
    for name in ("attach", "uses", "link", "stores", "mapped", "errand")
)
_FUTURES = os.path.join("futures", "thread.py")
_WAITING = ("threading.py", "queue.py", "selectors.py", "connection.py", _FUTURES, *_OURS)
# How long a new name is waited out, and a new view: far longer than an operation takes, even on a busy
# machine. A program names all weights at once, so that is paid once. Views are paid for by each layer.
_FOR_A_NAME, _FOR_A_VIEW, _LOOKS = 0.5, 0.03, 30


class Tripwire:
    """Tells whether anything has used a bundle's weights since their upload was queued.

    One layer may write the next layer's weights, and through `.data` that raises no version. So each leaf
    takes on a subclass, whose only difference is that the first use of the leaf gives it its own class back.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.versions = bundle, bundle.versions()
        # Any use of a stowed bundle closes its mirror.
        self.leaves = bundle.leaves if bundle.is_plain else []

    def set(self) -> None:
        for leaf in self.leaves:
            guards.unguard(leaf)
            if not isinstance(leaf, _Watched):
                leaf.__class__ = _watched(type(leaf))

    def check(self) -> Callable[[], bool]:
        """A function, for one call, that says whether it is still intact. It runs no Python."""
        watched = map(isinstance, self.leaves, itertools.repeat(_Watched))
        return functools.partial(all, itertools.chain([self.versions == self.bundle.versions()], watched))

    def clear(self) -> None:
        watched = [leaf for leaf in self.leaves if isinstance(leaf, _Watched)]
        for leaf in watched:
            leaf.__class__ = own_class(leaf)


class _Watched:
    __slots__ = ()


@functools.cache
def _watched(kind: Any) -> Any:
    # PyTorch asks each operand for this before it does anything with it.
    def trip(leaf: Any) -> Any:
        leaf.__class__ = kind
        return (nn.Parameter if kind is torch.Tensor else kind).__torch_function__

    def harmless(name: str) -> property:
        def get(leaf: Any) -> Any:
            with private.NoFunctionModes():
                return getattr(kind, name).__get__(leaf)

        return property(get)

    # `Parameter(leaf)` takes it for a subclass, whose `detach` must then keep its class.
    def detach(leaf: Any) -> Any:
        leaf.__class__ = kind
        is_asked_so = kind is nn.Parameter and sys._getframe(1).f_code is nn.Parameter.__new__.__code__
        return nn.Parameter(leaf, False) if is_asked_so else leaf.detach()

    members = {name: harmless(name) for name in ("device", "dtype", "shape")}
    fixed = {"__slots__": (), "__module__": kind.__module__, "_pinpool_class": kind}
    return type(kind)(
        kind.__name__,
        (kind, _Watched),
        members | fixed | {"__torch_function__": property(trip), "detach": detach},
    )


class Users:
    """Finds moments at which no other thread is in an operation on a bundle's weights.

    PyTorch releases the GIL between reading a tensor's address and using it, but whoever does that has a name
    for the tensor meanwhile, or a view of it. So this waits until there are only the usual numbers of both.
    Autograd's views come and go, so several numbers of those are usual. A new name or view may be there to
    stay, and becomes usual if it outlasts the wait.
    """

    def __init__(self, bundle: Bundle, all_of_the_model: "weakref.WeakSet[Users]") -> None:
        self.tensors, self.storages, self.all = bundle.leaves + bundle.tops, bundle.storages, all_of_the_model
        self.all.add(self)
        self.names, self.views = sys.maxsize, set[int]()

    def count(self) -> tuple[int, int, int]:
        """The names, the views, and the sum that `unchanged` checks."""
        counters = (
            map(sys.getrefcount, self.tensors),
            map(private.tensor_count, self.tensors),
            storages.counts(self.storages),
        )
        # No Python runs in this call, so all three are of one moment.
        references, holders, views = map(list, counters)
        # PyTorch keeps one reference for all its own holders, such as autograd.
        return sum(references) - sum(count > 1 for count in holders), sum(views), sum(references) + sum(views)

    def unchanged(self, total: int) -> Callable[[], bool]:
        """A function for one call. It runs no Python, and so its caller keeps the GIL."""
        counts = itertools.chain(map(sys.getrefcount, self.tensors), storages.counts(self.storages))
        return functools.partial(any, map(total.__eq__, map(sum, [counts])))

    def when_gone(self, step: Callable[[Callable[[], bool]], bool]) -> None:
        """Tries a step until it succeeds. It is given a last check to make."""
        start, seen = time.monotonic(), []
        while True:
            names, views, total = self.count()
            frames = [frame for thread, frame in sys._current_frames().items() if _may_be_busy(thread, frame)]
            is_alone = not frames
            is_loading = any(_is_loading(frame, self.tensors) for frame in frames)
            del frames
            seen.append((names, views))
            if is_alone:
                self.names = names
                self.views.add(views)
            elif len(seen) > _LOOKS and not is_loading:
                is_named, waited = min(seen)[0] > self.names, time.monotonic() - start
                if waited > (_FOR_A_NAME if is_named else _FOR_A_VIEW):
                    for each in self.all if is_named else ():
                        each.names, each.views = sys.maxsize, set()
                    self.names = min(seen)[0]
                    self.views.add(min(seen)[1])
                    start, seen = time.monotonic(), []
            self.names = min(self.names, names)
            if names == self.names and views in self.views and not is_loading and step(self.unchanged(total)):
                return
            time.sleep(5e-5)


# For each thread, its CPU time when that last changed, and when that was seen.
_clocks: dict[int, tuple[float, float]] = {}


def _may_be_busy(thread: int, frame: types.FrameType) -> bool:
    if thread == threading.get_ident() or frame.f_code.co_filename.endswith(_WAITING):
        return False
    if frame.f_code is private.load_module.__code__:
        return True
    try:
        used, now = time.clock_gettime(_clock_of(thread)), time.monotonic()
    except (AttributeError, OSError, StopIteration):
        # Windows and macOS have no such clock. That only makes a new name or view wait its time out.
        return True
    if _clocks.get(thread, (None,))[0] != used:
        _clocks[thread] = used, now
    return now - _clocks[thread][1] < _FOR_A_NAME


def _clock_of(thread: int) -> int:
    """Asking for the clock of a thread that has ended could crash, so no Python runs after the look."""
    frames = itertools.starmap(sys._current_frames, [()])
    return next(map(time.pthread_getcpuclockid, filter(thread.__eq__, itertools.chain.from_iterable(frames))))


def _is_loading(frame: types.FrameType, tensors: list[torch.Tensor]) -> bool:
    """A copy from the host waits for the GPU before it writes, which can take any time."""
    is_load = frame.f_code is private.load_module.__code__
    return is_load and any(map(operator.is_, tensors, itertools.repeat(frame.f_locals.get("param"))))
