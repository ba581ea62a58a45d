"""Who uses a storage, and where it keeps the address of its bytes."""

import contextlib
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


def point(storage: torch.UntypedStorage, address: int) -> None:
    """It is only for a storage that owns no memory."""
    ctypes.c_size_t.from_address(address_slot(storage)).value = address


def shut(storage: torch.UntypedStorage, message: str) -> None:
    """Makes every use of its bytes an error, which has this message where PyTorch can give one."""
    if private.has("shut_storage"):
        private.shut_storage(private.storage_handle(storage), message)
    else:
        _set_flags(storage, _shut_offsets(), True)


def is_shut(storage: torch.UntypedStorage) -> bool:
    return ctypes.c_bool.from_address(private.storage_handle(storage) + _shut_offsets()[0]).value


def reopen(storage: torch.UntypedStorage) -> None:
    _set_flags(storage, _shut_offsets(), False)


def is_from_shut(error: RuntimeError, message: str) -> bool:
    return message in str(error) or "Cannot access data pointer of Storage that is invalid" in str(error)


def _set_flags(storage: torch.UntypedStorage, offsets: list[int], value: bool) -> None:
    for offset in offsets:
        ctypes.c_bool.from_address(private.storage_handle(storage) + offset).value = value


@functools.cache
def _shut_offsets() -> list[int]:
    """2.11 has no call that opens a storage, and a build without CUDA before 2.14 has none that shuts one.

    So this finds the flags. The one that refuses reads follows the one that refuses writes.
    """
    probe = (tensor := torch.empty(1, device="cpu")).untyped_storage()
    start = (ctypes.c_uint8 * 72).from_address(private.storage_handle(probe))
    before = list(start)
    if can_shut := private.has("shut_storage"):
        private.shut_storage(private.storage_handle(probe), "")
    else:
        private.refuse_writes(tensor)
    offsets = [at for at, byte in enumerate(start) if byte != before[at]]
    if offsets and all((before[at], start[at]) == (0, 1) for at in offsets):
        _set_flags(probe, offsets, False)
        offsets[-1] += not can_shut
        with contextlib.suppress(RuntimeError):
            probe.data_ptr()
            _set_flags(probe, offsets, True)
            try:
                tensor.clone()
            except RuntimeError:
                return offsets
    raise private.missing("a storage that can be shut and opened")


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
