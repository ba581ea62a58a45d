"""Making a change to the whole process, such as wrapping a function of PyTorch's, only once."""

import functools
import threading
from collections.abc import Callable
from typing import TypeVar

_T = TypeVar("_T")


def once(change: Callable[..., _T]) -> Callable[..., _T]:
    """Unlike `functools.cache` alone, it has threads that come together wait for the first."""
    lock, cached = threading.RLock(), functools.cache(change)

    @functools.cache
    def in_turn(*arguments: object) -> _T:
        with lock:
            return cached(*arguments)

    return in_turn
