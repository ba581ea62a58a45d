"""Sending the batches of a loader's workers through a pool, whichever library built the loader.

Every iterator over workers, torchdata's too, starts in one `__init__` of PyTorch's. That is wrapped in
place, so it does not matter when a loader's class was imported. The iterators that are ours then get
another `collate_fn`, and a subclass of their own class. The others are not touched.
"""

import functools
import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from . import _native
from ._memory import default_limit
from ._parcel import Sender
from ._receiver import Receiver, counts
from ._settings import choose


class Keeper:
    """Keeps a receiver from one epoch to the next, so that its memory is pinned once.

    A pickled loader starts without one, and so does a deep copy.
    """

    def __init__(self) -> None:
        self.choice: object = None
        self.receiver: Receiver | None = None

    def __reduce__(self) -> Any:
        return Keeper, ()

    def get(self, settings: _native.Settings, pins: bool) -> Receiver | None:
        """It is None if there can be none."""
        if self.choice != (choice := (settings, pins, os.getpid())):
            self.choice, self.receiver = choice, None
            try:
                self.receiver = Receiver(settings, pins)
            except (MemoryError, RuntimeError) as error:
                warnings.warn(f"this loader takes PyTorch's own, slower route: {error}", stacklevel=6)
        return self.receiver


class _Shared:
    """The receiver of all the loaders that `install` takes over in one process."""

    # The settings that `install` was given, once it has taken loaders over.
    given: dict[str, Any] | None = None

    def __init__(self) -> None:
        self.keeper, self.lock = Keeper(), threading.Lock()

    def get(self) -> Receiver | None:
        with self.lock:
            if not self.keeper.receiver:
                settings = choose(self.given or {}, {"limit": default_limit()})
                if receiver := self.keeper.get(settings, pins=True):
                    _native.empty_with_torch(receiver.consumer.pool)
            return self.keeper.receiver


@functools.cache
def _shared_by(_process: int) -> _Shared:
    return _Shared()


def take_over(given: dict[str, Any]) -> None:
    """From now on, every loader that has workers and pins takes our route, with these settings."""
    watch_iterators()
    _Shared.given = given


@functools.cache
def watch_iterators() -> None:
    """Raises `RuntimeError` if this PyTorch's loader is not built as we expect."""
    base: Any = getattr(dataloader, "_BaseDataLoaderIter", None)
    workers: Any = getattr(dataloader, "_MultiProcessingDataLoaderIter", object)
    if not (base and issubclass(workers, base) and _has_workers(workers)):
        raise RuntimeError("this PyTorch's DataLoader has changed; upgrade pinpool")
    stock: Callable[..., None] = base.__init__

    @functools.wraps(stock)
    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, loader, *args, **kwargs)
        if self._num_workers > 0 and _has_workers(type(self)) and not hasattr(self, "_pinpool_receiver"):
            _reroute(self, loader)

    base.__init__ = __init__


def _has_workers(kind: type) -> bool:
    return hasattr(kind, "_shutdown_workers") and hasattr(kind, "_next_data")


def _reroute(iterator: Any, loader: Any) -> None:
    if hasattr(type(loader), "_pinpool_receiver"):
        receiver = loader._pinpool_receiver()
    elif _Shared.given is not None and loader.pin_memory:
        receiver = _shared_by(os.getpid()).get()
    else:
        return
    iterator.__class__, iterator._pinpool_receiver = _rerouted(iterator.__class__), receiver
    if receiver:
        is_pinned_after = bool(iterator._pin_memory)
        receiver.prepare(is_pinned_after)
        iterator._collate_fn = Sender(iterator._collate_fn, receiver.consumer.address, is_pinned_after)


@functools.cache
def _rerouted(kind: Any) -> type:
    class Rerouted(kind):  # type: ignore[misc]
        def _next_data(self) -> Any:
            batch, receiver = super()._next_data(), self._pinpool_receiver
            if not receiver:
                counts["loader_fallbacks"] += 1
            elif receiver.refusal and not receiver.has_warned:
                receiver.has_warned = True
                message = f"some batches take PyTorch's own, slower route: {receiver.refusal}"
                warnings.warn(message, stacklevel=3)
            return batch

        def _shutdown_workers(self) -> None:
            is_running = not getattr(self, "_shutdown", True)
            super()._shutdown_workers()
            receiver = self._pinpool_receiver
            # PyTorch leaves the workers alone if the interpreter is exiting.
            if is_running and self._shutdown and receiver and receiver.process == os.getpid():
                for worker in self._workers:
                    worker.join(1)
                    # Its batches that are still in the queue will never be read.
                    receiver.consumer.revoke(getattr(worker, "pid", None) or 0)

    Rerouted.__name__, Rerouted.__qualname__ = kind.__name__, kind.__qualname__
    return Rerouted
