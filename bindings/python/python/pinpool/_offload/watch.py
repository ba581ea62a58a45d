"""Noticing the program's uses of weights at the two moments when they matter."""

import functools
import itertools
import math
import operator
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._pytorch import private
from .._pytorch.private import storages
from . import guards, operands, threads
from .homes import Bundle
from .weights import own_class

# How many seconds another thread's operation is waited for, if the layer could read its weights at home
# instead, and if it could not.
_BRIEFLY, _AT_LENGTH = 0.1, 60.0

Step = Callable[[Callable[[], bool]], bool]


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

    PyTorch releases the GIL between reading a tensor's address and using it. So this waits for each thread
    whose expression names one of the tensors. It may also get one in a way that cannot be followed, such as
    a call. That adds a name or a view, so such a thread is waited for only if their numbers are unusual.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle = bundle
        # Autograd's views come and go, so several numbers of those are usual.
        self.names, self.views = 0, set[int]()
        # The threads that the last look found in the way, and since when there have been some.
        self.suspects: list[int] = []
        self.since = math.inf

    def are_gone(self) -> bool:
        return self.attempt(lambda is_safe: is_safe(), _BRIEFLY)

    def when_gone(self, step: Step) -> None:
        if not self.attempt(step, _AT_LENGTH):
            names = [it.name for it in threading.enumerate() if it.ident in self.suspects] or self.suspects
            raise RuntimeError(
                f"an offloaded layer cannot finish its call, since an operation on its weights has taken "
                f"over {_AT_LENGTH:.0f} s in the threads {names}; have those and its calls take a lock"
            )

    def attempt(self, step: Step, patience: float) -> bool:
        """Tries a step until it succeeds. It is given a last check to make."""
        gate, places = threading.Lock(), dict[int, tuple[types.FrameType, int]]()
        with gate:
            while not step(self.check(places)):
                self.since = min(self.since, time.monotonic())
                self.suspects = self.suspects or [
                    it for it, (frame, at) in places.items() if frame.f_lasti != at
                ]
                places.clear()
                if time.monotonic() - self.since > patience:
                    return False
                # A thread may go from one operation straight to the next.
                for thread in self.suspects:
                    threads.ask(thread, "pause", functools.partial(_pass_through, gate))
                time.sleep(5e-5)
        self.since = math.inf
        return True

    def check(self, places: dict[int, tuple[types.FrameType, int]]) -> Callable[[], bool]:
        """A function for one call. It looks, and then runs no Python to confirm that nothing has moved."""
        bundle, frames, seen = self.bundle, list[types.FrameType](), list[int]()
        tensors = [*bundle.leaves, *bundle.tops, *bundle.views(), *bundle.store.host_views.values()]

        def state() -> Iterator[int]:
            counts = map(sys.getrefcount, tensors), map(private.tensor_count, tensors)
            at = map(operator.attrgetter("f_lasti"), frames)
            return itertools.chain(*counts, storages.counts(bundle.storages), at)

        def look(_: None) -> bool:
            frames.extend((others := threads.others()).values())
            seen.extend(state())
            places.update((thread, (frame, frame.f_lasti)) for thread, frame in others.items())
            names, holders = seen[: len(tensors)], seen[len(tensors) : 2 * len(tensors)]
            views = seen[2 * len(tensors) :][: len(bundle.storages)]
            # PyTorch keeps one reference for all its own holders, such as autograd.
            numbers = sum(names) - sum(count > 1 for count in holders), sum(views)
            is_usual = numbers[0] <= self.names and numbers[1] in self.views
            self.suspects = [it for it, frame in others.items() if self.may_use(frame, is_usual)]
            if not self.suspects:
                self.names = numbers[0]
                self.views.add(numbers[1])
            return not self.suspects

        return functools.partial(all, itertools.chain(map(look, [None]), map(operator.eq, state(), seen)))

    def may_use(self, frame: types.FrameType, is_usual: bool) -> bool:
        found = operands.of(frame)
        tensors = [each for each in found if isinstance(each, torch.Tensor)]
        return len(tensors) < len(found) and not is_usual or any(map(self.has, tensors))

    def has(self, tensor: torch.Tensor) -> bool:
        try:
            found = guards.storages_of(tensor)
        except AttributeError:
            # It is a subclass that is still being made.
            return False
        return any(it in self.bundle.storages or it in self.bundle.store.host_storages for it in found)


def _pass_through(gate: threading.Lock) -> None:
    """The thread may hold a lock that the step needs, so it does not wait for long."""
    if gate.acquire(timeout=_BRIEFLY):
        gate.release()
