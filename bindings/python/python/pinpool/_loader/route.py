"""Choosing which loaders send their batches through a pool, and through which."""

import os
import threading
import warnings
from collections.abc import Callable
from typing import Any

from .._pools.owner import per_process
from .._pools.settings import choose
from .._pytorch import devices, private
from .._pytorch.private import iterators
from .parcel import Sender
from .receiver import Receiver
from .receiver import counts as counts

# The settings that `install` was given, once it has taken loaders over.
_given: dict[str, Any] | None = None


class Keeper:
    """Keeps a receiver from one epoch to the next, so that its memory is pinned once.

    A pickled loader starts without one, and so does a deep copy.
    """

    def __init__(self) -> None:
        self.choice: object = None
        self.receiver: Receiver | None = None
        self.lock = threading.Lock()

    def __reduce__(self) -> Any:
        return Keeper, ()

    def get(self, given: dict[str, Any], pins: bool, is_shared: bool) -> Receiver | None:
        """It is None if there can be none."""
        with self.lock:
            settings = choose(given, {"limit": devices.default_limit()} if is_shared else {})
            if self.choice != (choice := (settings, pins, os.getpid())) and not (is_shared and self.receiver):
                self.choice, self.receiver = choice, None
                try:
                    self.receiver = Receiver(settings, pins, is_shared)
                except (MemoryError, RuntimeError) as error:
                    warnings.warn(f"this loader takes PyTorch's own, slower route: {error}", stacklevel=7)
            return self.receiver


_shared_keeper = per_process(Keeper)


def take_over(given: dict[str, Any]) -> None:
    """From now on, every loader that has workers and pins takes our route, with these settings."""
    global _given
    watch()
    _given = given


def watch() -> None:
    """Raises `RuntimeError` if this PyTorch's loader is not built as we expect."""
    private.require("collate_table", "collate_tensors", "get_state", "set_state", "leaves")
    iterators.watch(_choose)


def _choose(loader: Any, collate_fn: Callable[[Any], Any], is_pinned_after: bool) -> iterators.Route | None:
    if keeper := getattr(loader, "__dict__", {}).get("_pinpool_keeper"):
        receiver = keeper.get({"limit": loader._pinpool_limit}, is_pinned_after, False)
    elif _given is not None and loader.pin_memory:
        receiver = _shared_keeper().get(_given, True, True)
    else:
        return None
    if not receiver:
        return iterators.Route(collate_fn, lambda: counts.update(["loader_fallbacks"]), lambda _: None)
    receiver.prepare(is_pinned_after)
    sender = Sender(collate_fn, receiver.consumer.address, is_pinned_after)
    return iterators.Route(sender, receiver.warn_once, receiver.revoke)
