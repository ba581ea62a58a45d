"""Finding the file behind a mapped weight, so that it can be read from there. That takes Linux's /proc.

Elsewhere no file is found, so a mapped weight is copied as any other is, and its file is let go. That suits
Windows, which reserves memory for all of a private mapping, and lets nobody remove or empty a mapped file.
"""

import bisect
import contextlib
import dataclasses
import functools
import mmap
import os
import sys
import weakref
from typing import Any

import numpy as np
import torch

from .. import _native
from .._pytorch.once import once
from .._pytorch.private import bypasses

# In /proc/self/pagemap, these bits say that a page is in memory, is swapped out, and is a file's.
_PRESENT, _SWAPPED, _OF_A_FILE = (np.uint64(1 << bit) for bit in (63, 62, 61))


class File:
    """It stays open, so it may be removed or replaced. What is written to `bytes` never reaches it."""

    def __init__(self, path: str) -> None:
        self.path, self.descriptor = path, os.open(path, os.O_RDONLY)
        self.stamp = self.now()
        self.bytes = torch.frombuffer(
            mmap.mmap(self.descriptor, 0, access=mmap.ACCESS_COPY), dtype=torch.uint8
        )
        self.readers: dict[bool, _native.OpenFile] = {}
        _open_files().add(self)

    def now(self) -> tuple[int, int, int]:
        found = os.fstat(self.descriptor)
        return found.st_ino, found.st_size, found.st_mtime_ns

    def check(self) -> None:
        if self.now() != self.stamp:
            raise RuntimeError(
                f"{self.path} was overwritten while an offloaded model had its weights there; "
                "load the model again, and save under another name"
            )

    def reader(self, is_cached: bool) -> _native.OpenFile:
        """Some file systems cannot read past the page cache."""
        if is_cached not in self.readers:
            try:
                self.readers[is_cached] = _native.OpenFile(f"/proc/self/fd/{self.descriptor}", not is_cached)
            except OSError:
                if is_cached:
                    raise
                self.readers[is_cached] = self.reader(True)
        return self.readers[is_cached]

    def __del__(self, close: object = os.close) -> None:
        if "descriptor" in vars(self) and callable(close):
            close(self.descriptor)


@once
def _open_files() -> "weakref.WeakSet[File]":
    bypasses.before_emptying_a_file(_step_aside)
    return weakref.WeakSet()


def _step_aside(path: Any) -> None:
    """A program that saves a model onto its own file empties a copy, since its weights are in the original.

    The copy is whole, because that `open` may yet fail, or may mean this name in another folder.
    """
    if not (_open_files() and isinstance(path, str | bytes | os.PathLike) and os.access(path, os.W_OK)):
        return
    found = os.stat(path := os.path.realpath(path))
    if any(os.path.samestat(found, os.fstat(file.descriptor)) for file in list(_open_files())):
        with open(path, "rb") as original, contextlib.closing(_native.Replacement(os.fsdecode(path))) as copy:
            while (piece := np.frombuffer(original.read(16 << 20), np.uint8)).size:
                copy.write([(piece.ctypes.data, piece.size)], None)
            copy.commit(None)


@dataclasses.dataclass(eq=False)
class Region:
    start: int
    end: int
    offset: int
    inode: int
    path: str

    @functools.cached_property
    def file(self) -> File | None:
        """There is none if the path now leads elsewhere."""
        with contextlib.suppress(OSError, ValueError):
            return file if (file := File(self.path)).stamp[0] == self.inode else None
        return None


class Mappings:
    """The files that are mapped now, but for those that the program can write through its mapping."""

    @functools.cached_property
    def regions(self) -> list[Region]:
        found: list[Region] = []
        if sys.platform != "linux":
            return found
        with contextlib.suppress(OSError), open("/proc/self/maps", "rb") as lines:
            for span, mode, offset, _, inode, *path in (line.rstrip(b"\n").split(None, 5) for line in lines):
                if int(inode) and path and mode[1::2] != b"ws" and not path[0].endswith(b" (deleted)"):
                    start, end = (int(each, 16) for each in span.split(b"-"))
                    found.append(Region(start, end, int(offset, 16), int(inode), os.fsdecode(path[0])))
        return found

    def region(self, values: torch.Tensor) -> Region | None:
        if not values.is_cpu or values.untyped_storage().resizable():
            return None
        start = values.data_ptr()
        at = bisect.bisect(self.regions, start, key=lambda it: it.start)
        return self.regions[at - 1] if at and start + len(values) <= self.regions[at - 1].end else None


def is_unwritten(values: torch.Tensor) -> bool:
    """Whether these bytes of a private mapping are known to be their file's. A write makes a page our own."""
    first, last = (at // mmap.PAGESIZE for at in (values.data_ptr(), values.data_ptr() + len(values) - 1))
    try:
        with open("/proc/self/pagemap", "rb", buffering=0) as file:
            pages = np.frombuffer(os.pread(file.fileno(), 8 * (last + 1 - first), 8 * first), np.uint64)
    except OSError:
        return False
    is_own = (pages & (_PRESENT | _SWAPPED) != 0) & (pages & _OF_A_FILE == 0)
    return len(pages) > last - first and not is_own.any()
