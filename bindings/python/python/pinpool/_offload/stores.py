"""The bytes of streamed weights on the host: plain in pinned memory, packed there, or not pinned at all."""

import ctypes
import dataclasses
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from .. import _native
from .._pools import owner
from .._pytorch import private
from .._pytorch.private import storages
from . import guards, mapped
from .weights import aligned

# The address of bytes that the GPU cannot reach. No memory has it, so nothing can be read there by mistake.
_AWAY = 1 << 62
# A GPU and one of its streams, or nothing for work on the host.
Stream = tuple[int, int] | None


class _Pinned:
    """It goes back to the system, and not just to its pool, when the last tensor over it dies."""

    def __init__(self, held: Any, device: torch.device) -> None:
        self.held, self.device, self.process = held, device, os.getpid()

    def tensor(self, address: int, size: int) -> torch.Tensor:
        (view := _View()).pinned = self
        view.__array_interface__ = {
            "version": 3,
            "typestr": "|u1",
            "shape": (size,),
            "data": (address, False),
        }
        return torch.from_numpy(np.asarray(view))

    def __del__(self) -> None:
        if "process" in vars(self) and not sys.is_finalizing() and self.process == os.getpid():
            # Nothing tells us of the kernels that use it in place.
            synchronize(self.device)
            del self.held
            owner.pool("models", self.device.index).trim(0)


class _View:
    pinned: _Pinned
    __array_interface__: dict[str, Any]


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def return_freed_memory() -> None:
    """glibc keeps the memory of freed tensors of up to 32 MiB, which can be a fifth of a model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


@dataclasses.dataclass(eq=False)
class Part:
    """One weight's bytes, outside pinned memory. Unless they are ours, they are only there to be copied."""

    bytes: torch.Tensor
    is_ours: bool = False
    # The program's mapping that they lie in, and the file if they lie in our own mapping of that.
    region: mapped.Region | None = None
    file: mapped.File | None = None
    # Whether the program may have written them through a view on the host.
    is_exposed: bool = False

    def in_file(self) -> "Part | None":
        """The same bytes in our own mapping, if they are a file's."""
        if self.region and self.region.file and mapped.is_unwritten(self.bytes):
            start, file = self.bytes.data_ptr() - self.region.start + self.region.offset, self.region.file
            return Part(file.bytes[start:][: len(self.bytes)], True, file=file)
        return self if self.file else None

    def own(self) -> "Part":
        return self if self.is_ours else self.in_file() or Part(self.bytes.to("cpu", copy=True), True)

    def offset(self) -> int | None:
        """Where the file has these bytes, if it does."""
        is_there = self.file and (not self.is_exposed or mapped.is_unwritten(self.bytes))
        return int(self.bytes.storage_offset()) if is_there else None

    def read_into(self, target: torch.Tensor) -> None:
        """Reading a file leaves none of its pages in our mapping, and does not crash if it has shrunk."""
        self.check()
        if self.file and target.is_cpu and (offset := self.offset()) is not None:
            left = target.numpy().data
            while left and (count := os.preadv(self.file.descriptor, [left], offset)):
                left, offset = left[count:], offset + count
        else:
            target.copy_(self.bytes)
        self.check()

    def check(self) -> None:
        if self.file:
            self.file.check()


def read_parts(pairs: list[tuple[Part, torch.Tensor]], stream: Stream, is_cached: bool = True) -> None:
    """Fills each part's target, and blocks until that has ended. With a stream, they are on its GPU."""
    if not stream or not all(part.bytes.is_cpu for part, _ in pairs):
        for part, target in pairs:
            part.read_into(target)
        return
    jobs: list[tuple[_native.OpenFile | None, int, int, int]] = []
    for part, target in pairs:
        part.check()
        if part.file and (offset := part.offset()) is not None:
            jobs.append((part.file.reader(is_cached), offset, len(target), target.data_ptr()))
        else:
            jobs.append((None, part.bytes.data_ptr(), len(target), target.data_ptr()))
    _native.upload_parts(jobs, owner.pool("files", stream[0]), stream)
    for part, _ in pairs:
        part.check()


def _current_stream(tensor: torch.Tensor) -> Stream:
    return (
        (tensor.device.index, torch.cuda.current_stream(tensor.device).cuda_stream)
        if tensor.is_cuda
        else None
    )


class Claim:
    """While it is true, something may use a bundle at home, and so that gets no mirror."""

    def __init__(self) -> None:
        self.is_being_made = True
        self.lasts: Callable[[], bool] = bool

    def __bool__(self) -> bool:
        return self.is_being_made or self.lasts()


class Store:
    """The bytes of one bundle, which are `plain`, or else `packed`, or else only in `parts`.

    Each weight's storage keeps its store alive, so this has no tensor of the model.
    """

    def __init__(self, parts: list[Part], device: torch.device) -> None:
        self.device, self.lengths = device, [len(part.bytes) for part in parts]
        *self.offsets, self.size = itertools.accumulate(map(aligned, self.lengths), initial=0)
        self.plain: torch.Tensor | None = None
        self.packed: _native.Packed | None = None
        # The table of the packed form and the rest, which keep it alive.
        self.packed_parts: list[torch.Tensor] = []
        # While it is pinned, this has only those in files, to go back to.
        self.parts = dict(enumerate(parts))
        # The same bytes as tensors of the host have them, for `state_dict`.
        self.host_storages = [private.storage_at(_AWAY, torch.device("cpu"), each) for each in self.lengths]
        # The views of those that `state_dict` has given, by their ids.
        self.host_views: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        # The plain views that were made while it was stowed, by their ids. They can be guarded again.
        self.views: weakref.WeakValueDictionary[int, torch.Tensor] = weakref.WeakValueDictionary()
        # Whether something may have kept an address, which must then last; and what that may point into.
        self.is_fixed, self.former = False, list[object]()
        # Whether it may never have a mirror again, and what keeps it from one for now.
        self.stays_home, self.claims = False, list[Claim]()
        # Whether its files are to be read through the page cache.
        self.is_cached = True

    @property
    def pinned(self) -> int:
        return self.size if self.plain is not None else sum(map(len, self.packed_parts))

    @property
    def address(self) -> int:
        return _AWAY if self.plain is None else self.plain.data_ptr()

    def slices(self, whole: torch.Tensor) -> list[torch.Tensor]:
        return [whole[offset:][:length] for offset, length in zip(self.offsets, self.lengths, strict=True)]

    def pair_with(self, whole: torch.Tensor) -> list[tuple[Part, torch.Tensor]]:
        return [(self.parts[index], target) for index, target in enumerate(self.slices(whole))]

    def has_host_views(self) -> bool:
        return storages.users(self.host_storages) > 0

    def is_claimed(self) -> bool:
        while self.claims and not self.claims[-1]:
            self.claims.pop()
        return self.stays_home or bool(self.claims)

    def add_claim(self, claim: Claim) -> None:
        """Each time that there are twice as many, it drops those that have ended."""
        if len(self.claims).bit_count() == 1:
            self.claims = list(filter(None, self.claims))
        self.claims.append(claim)

    def has_unknown_host_views(self) -> bool:
        """Such as a slice, or an array of NumPy."""
        known: int = sum(private.tensor_count(view) == 1 for view in list(self.host_views.values()))
        return storages.users(self.host_storages) > known

    def part(self, index: int) -> Part:
        if self.plain is not None:
            return Part(self.slices(self.plain)[index])
        if self.packed:
            self.unpin()
        self.parts[index].check()
        return self.parts[index]

    def expose(self, index: int) -> None:
        """The program is about to get a view of this weight on the host."""
        self.part(index).is_exposed = True

    def read_into(self, whole: torch.Tensor) -> None:
        if self.plain is not None:
            whole.copy_(self.plain)
        elif self.packed:
            self.packed.unpack(whole.data_ptr())
        else:
            read_parts(self.pair_with(whole), _current_stream(whole))

    def pin(self, keeps_files: bool) -> None:
        """It does no work on the GPU for a store that was made earlier, and so is safe during a capture."""
        if self.plain is None:
            block = owner.pool("models", self.device.index).allocate(self.size, None)
            self.read_into(plain := _Pinned(block, self.device).tensor(block.ptr, self.size))
            # Freeing pinned memory would break a capture, and another thread may be reading a host view.
            if self.is_fixed or self.has_host_views():
                self.former = [self.packed_parts, self.parts if self.has_host_views() else None]
            self.plain, self.packed, self.packed_parts = plain, None, []
            self.keep(keeps_files, self.slices(plain))

    def pack(self, keeps_files: bool) -> int:
        """Returns the packed size. If that is no less than the plain one, nothing changes."""
        self.read_into(whole := torch.zeros(self.size, dtype=torch.uint8, device=self.device))
        pool = owner.pool("models", self.device.index)
        packed = _native.Packed(whole.data_ptr(), self.size, pool, _current_stream(whole))
        pinned = _Pinned(packed, self.device)
        if (size := sum(length for _, length in packed.parts)) < self.size:
            self.forget_changed()
            self.plain, self.packed = None, packed
            self.packed_parts = [pinned.tensor(*part) for part in packed.parts]
            self.keep(keeps_files, ())
        del packed
        return size

    def unpin(self) -> None:
        """Leaves the bytes in their files, or else in ordinary memory."""
        self.forget_changed()
        if len(self.parts) < len(self.lengths):
            if (whole := self.plain) is None:
                self.read_into(whole := torch.empty(self.size, dtype=torch.uint8))
            is_ours = self.plain is None
            self.parts = {n: Part(each, is_ours) for n, each in enumerate(self.slices(whole))} | self.parts
        self.parts = {index: part.own() for index, part in self.parts.items()}
        self.plain, self.packed, self.packed_parts = None, None, []
        self.show([self.parts[index].bytes for index in range(len(self.lengths))])

    def forget_changed(self) -> None:
        """A weight that has been written while it was plain cannot go back to its file."""
        self.former = []
        for index, now in enumerate(self.slices(self.plain)) if self.plain is not None else ():
            if (part := self.parts.pop(index, None)) and part.file and part.file.now() == part.file.stamp:
                part.read_into(then := torch.empty_like(now))
                self.parts |= {index: part} if torch.equal(now, then) else {}

    def keep(self, keeps_files: bool, on_host: Iterable[torch.Tensor]) -> None:
        found = {index: part.in_file() for index, part in self.parts.items() if keeps_files}
        self.parts = {index: part for index, part in found.items() if part}
        self.show(on_host)

    def show(self, on_host: Iterable[torch.Tensor]) -> None:
        """Points the host's storages at these bytes."""
        for storage, values in itertools.zip_longest(self.host_storages, on_host):
            storages.reopen(storage)
            # `share_memory_` gives a view memory of its own.
            if not storage.is_shared():
                storages.point(storage, _AWAY if values is None else values.data_ptr())
                storage._pinpool_bytes = values
                if values is None:
                    guards.shut(storage)
