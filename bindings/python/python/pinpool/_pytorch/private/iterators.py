"""Taking part in the iterators over a loader's workers, whichever library built the loader.

Every such iterator, torchdata's too, starts in one `__init__` of PyTorch's. That is wrapped in place, so it
does not matter when a loader's class was imported.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

from .. import private
from ..once import once

_METHODS = "_next_data", "_shutdown_workers"
_FIELDS = "_num_workers", "_pin_memory", "_collate_fn", "_shutdown", "_workers"


class Route(NamedTuple):
    collate_fn: Callable[[Any], Any]
    after_batch: Callable[[], None]
    # It is given the workers.
    after_shutdown: Callable[[list[Any]], None]


@once
def watch(choose: Callable[[Any, Callable[[Any], Any], bool], Route | None]) -> None:
    """`choose` is given each new iterator's loader, its `collate_fn`, and whether it pins."""
    base, workers = private.BaseIterator, private.WorkersIterator
    stock = base.__init__
    source = (inspect.unwrap(kind.__init__).__code__.co_names for kind in (base, workers))
    for name in {*_METHODS, *_FIELDS}.difference(vars(workers), *source):
        raise private.missing(f"the iterator's {name}")

    @functools.wraps(stock)
    def __init__(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        stock(self, loader, *args, **kwargs)
        has_workers = self._num_workers > 0 and all(hasattr(self, name) for name in _METHODS)
        if has_workers and not hasattr(self, "_pinpool_route"):
            if route := choose(loader, self._collate_fn, bool(self._pin_memory)):
                self.__class__, self._pinpool_route = _rerouted(self.__class__), route
                self._collate_fn = route.collate_fn

    base.__init__ = __init__


@functools.cache
def _rerouted(kind: Any) -> type:
    class Rerouted(kind):  # type: ignore[misc]
        def _next_data(self) -> Any:
            batch = super()._next_data()
            self._pinpool_route.after_batch()
            return batch

        def _shutdown_workers(self) -> None:
            is_running = not getattr(self, "_shutdown", True)
            super()._shutdown_workers()
            # PyTorch leaves the workers alone if the interpreter is exiting.
            if is_running and self._shutdown:
                self._pinpool_route.after_shutdown(self._workers)

    Rerouted.__name__, Rerouted.__qualname__ = kind.__name__, kind.__qualname__
    return Rerouted
