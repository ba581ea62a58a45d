"""Noticing the program's uses of weights at the two moments when they matter."""

import functools
import itertools
import operator
import sys
import threading
import time
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._pytorch import private
from .homes import Bundle

# A thread whose innermost frame is in one of these files is waiting, and is in no operation.
_WAITING = ("threading.py", "queue.py", "selectors.py", "connection.py", "futures/thread.py", "attach.py")
# Longer than a thread is kept off its core, and short enough to pay once for a reference that stays.
_PATIENCE = 0.1
# Autograd's references come and go in every call.
_PATIENCE_IN_A_GRAPH = 0.005


class Tripwire:
    """Tells whether anything has used a bundle's weights since their upload was queued.

    One layer may write the next layer's weights, and through `.data` that raises no version. So each leaf
    takes on a subclass, whose only difference is that the first use of the leaf gives it its own class back.
    """

    def __init__(self, bundle: Bundle) -> None:
        self.bundle, self.versions = bundle, bundle.versions()

    def set(self) -> None:
        for leaf in self.bundle.leaves:
            if not isinstance(leaf, _Watched):
                leaf.__class__ = _watched(type(leaf))

    def check(self) -> Callable[[], bool]:
        """A function, for one call, that says whether it is still intact. It runs no Python."""
        watched = map(isinstance, self.bundle.leaves, itertools.repeat(_Watched))
        return functools.partial(all, itertools.chain([self.versions == self.bundle.versions()], watched))

    def clear(self) -> None:
        watched = [leaf for leaf in self.bundle.leaves if isinstance(leaf, _Watched)]
        for leaf in watched:
            leaf.__class__ = getattr(leaf, "_pinpool_class", type(leaf))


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


def when_unused(
    bundle: Bundle, step: Callable[[Callable[[], bool]], bool], is_in_graph: bool, moment: str
) -> None:
    """Takes a step at a moment when no other thread is in an operation on the bundle's weights.

    PyTorch releases the GIL between reading a tensor's address and using it, but whoever does that holds a
    reference meanwhile. So this waits until there are no more references than is usual at this `moment`. The
    step is given a check of that, which runs no Python and so keeps the GIL. A reference can also be there to
    stay, so the wait is bounded, except for a `load_state_dict`.
    """
    deadline, fewest = time.monotonic() + (_PATIENCE_IN_A_GRAPH if is_in_graph else _PATIENCE), sys.maxsize
    usual = bundle.usual_references.get((moment, is_in_graph), bundle.fewest_references)
    while True:
        fewest = min(fewest, now := next(bundle.references()))
        frames = [it for thread, it in sys._current_frames().items() if thread != threading.get_ident()]
        if all(frame.f_code.co_filename.endswith(_WAITING) for frame in frames):
            usual = now
        elif time.monotonic() > deadline:
            usual, fewest, deadline = fewest, sys.maxsize, time.monotonic() + _PATIENCE_IN_A_GRAPH
        usual, is_loading = min(usual, now), any(_is_loading(frame, bundle) for frame in frames)
        del frames
        if not is_loading and step(functools.partial(any, map(usual.__ge__, bundle.references()))):
            bundle.usual_references[moment, is_in_graph] = usual
            return
        time.sleep(5e-5)


def _is_loading(frame: types.FrameType, bundle: Bundle) -> bool:
    """A copy from the host waits for the GPU before it writes, which can take any time."""
    is_load = frame.f_code is private.load_module.__code__
    return is_load and any(map(operator.is_, bundle.tops, itertools.repeat(frame.f_locals.get("param"))))
