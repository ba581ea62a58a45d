"""Who uses a storage, and where it keeps the address of its bytes."""

import ctypes
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import torch

from .. import private

T = TypeVar("T")


def users(storages: Iterable[torch.UntypedStorage]) -> int:
    """How many tensors have these storages, in all. A storage's Python object counts as one more."""
    return sum(count - 1 for count in counts(storages))


def counts(storages: Iterable[torch.UntypedStorage]) -> Iterator[int]:
    return map(private.use_count, map(private.storage_handle, storages))


def address_slot(storage: torch.UntypedStorage) -> int:
    """Where the storage keeps its address. Changing that word moves every view of the storage at once."""
    return int(private.storage_handle(storage)) + _slot_offset()


@functools.cache
def _slot_offset() -> int:
    """`UntypedStorage._swap_data_ptr_` is missing from 2.11, and is not one store. So this finds the word."""
    marker, moved = 0x5EED0000, 0x5EED1000
    probe = private.storage_at(marker, torch.device("cpu"), 1)
    words = (ctypes.c_size_t * 6).from_address(private.storage_handle(probe))
    if marker in words:
        index = list(words).index(marker)
        words[index] = moved
        if probe.data_ptr() == moved:
            return index * ctypes.sizeof(ctypes.c_size_t)
    raise private.missing("a storage that starts with its address")


def plainly(work: Callable[[], T]) -> T:
    """Does work on ordinary tensors, whatever mode or transform the program is in.

    Ctrl-C can strike inside a guard that is written in Python, and leave its mode on for good. These are not.
    """
    with (
        private.InferenceMode(False),
        private.NoTransforms(),
        private.NoDispatchModes(),
        private.NoFunctionModes(),
    ):
        return work()
