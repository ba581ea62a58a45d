"""Putting the shims between PyTorch and the pool. Each call raises `RuntimeError` if its shim cannot work."""

import ctypes
import threading

from ... import _native
from . import build

# Whether `install` has said that the allocator's shim does not work, so that a loader need not.
has_warned = False
_lock = threading.RLock()


def allocator(allocates: bool) -> None:
    """Has PyTorch report its copies of our blocks. With `allocates`, its pinned tensors are ours too."""
    hooks = ctypes.c_void_p(_native.torch_hooks())
    library = build.library("allocator")
    with _lock:
        library.pinpool_attach(hooks, ctypes.c_bool(allocates))


def copies() -> None:
    """Has PyTorch offer us its large copies of ordinary memory."""
    build.library("copies").pinpool_attach_copies(ctypes.c_void_p(_native.copy_hooks()))


def pinned_tensors() -> int:
    """How many the allocator has made."""
    count = build.library("allocator").pinpool_tensors
    count.restype = ctypes.c_int64
    return int(count())
