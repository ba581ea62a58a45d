"""Saving a snapshot of the state while the program goes on."""

import contextlib
import errno
import itertools
import logging
import os
import stat
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _native
from .._pools import owner
from .._pytorch import devices
from .._pytorch.shims import attach
from . import files, queue, safetensors
from .files import Path
from .pickled import Pickled

# Writes a file's bytes, from a copy of each part.
Fill = Callable[[list[NDArray[np.uint8]], _native.Replacement], None]


def save_async(state: Any, path: Path, metadata: dict[str, str] | None = None) -> Future[None]:
    """Takes the state as it is now, and writes it in the background. The program may change it all at once.

    The caller stops for one download of the tensors, into pinned memory that later saves use again. It waits
    for the disk only if this path is still being saved, or if the unwritten snapshots would pass a quarter
    of the memory, divided by the ranks on the host. Saves land in order. The new file replaces an older one
    only when it is whole and synced, and the interpreter waits for that before it exits.

    Args:
        state: What `save_file` takes, if `path` ends in ".safetensors". Otherwise, what `torch.save` does.
        metadata: As for `save_file`. No other file has any.

    Returns:
        A future that ends when the file is in place. A failure to write reaches it, and is logged too.

    Raises:
        OSError: No file can be made at this path. Or an earlier save has failed, and the program has not
            asked its future. This state is then not saved.
        Exception: What `save_file` or `torch.save` raises for a state that cannot be saved.
    """
    if os.fsdecode(path).endswith(".safetensors"):
        header, parts = safetensors.lay_out(state, metadata)
        return _start(queue.entry(path), parts, lambda copies, file: files.write_bytes(file, header, *copies))
    if metadata is not None:
        raise ValueError("only a .safetensors file has metadata; put it in the state")
    # `torch.save` writes through a link, where the safetensors library replaces it.
    return save_pickled(state, os.path.realpath(os.fsdecode(path)))


def save_pickled(state: Any, path: str) -> Future[None]:
    pickled = Pickled(state)
    return _start(path, pickled.parts, pickled.write)


def _start(path: str, parts: list[torch.Tensor], fill: Fill) -> Future[None]:
    """It empties `parts`, so that the save keeps none of the program's tensors alive."""
    _check_path(path)
    gpus = {part.device for part in parts if part.is_cuda}
    for gpu in gpus:
        devices.refuse_capture(gpu, "a save")
    size, bound = sum(part.nbytes for part in parts), _bound()

    def snapshot() -> queue.Work:
        earlier, copies = _native.Occupant(path), [np.empty(0, np.uint8)] * len(parts)
        for device in {part.device for part in parts}:
            numbers = [number for number, part in enumerate(parts) if part.device == device]
            memory = _copy([parts[number] for number in numbers], bound)
            ends = itertools.accumulate(parts[number].nbytes for number in numbers)
            for number, end in zip(numbers, ends, strict=True):
                copies[number] = memory[end - parts[number].nbytes : end]
        parts.clear()

        def write() -> None:
            with contextlib.closing(_native.Replacement(path)) as file:
                fill(copies, file)
                if not file.commit(earlier):
                    logging.getLogger("pinpool").info("pinpool keeps %s, which has a later state", path)
            if gpus:
                # Only the shim hears that PyTorch's cache is emptied. Compiling it must not stop the caller.
                with contextlib.suppress(RuntimeError):
                    attach.allocator(allocates=False)

        return write

    return queue.current().add(path, size, bound, snapshot)


def _bound() -> int:
    return _native.parse_size(devices.default_limit()) or 0


def _check_path(path: str) -> None:
    """It makes no file, which could wait for the disk behind an earlier save."""
    folder, number = os.path.dirname(path), 0
    if not stat.S_ISDIR(os.stat(folder).st_mode):
        number = errno.ENOTDIR
    elif not os.access(folder, os.W_OK | os.X_OK):
        number = errno.EACCES
    elif os.path.isdir(path):
        number = errno.EISDIR
    if number:
        raise OSError(number, os.strerror(number), path)


def _copy(parts: list[torch.Tensor], bound: int) -> NDArray[np.uint8]:
    """The bytes of these parts of one device, one after the other."""
    device, size = parts[0].device, sum(part.nbytes for part in parts)
    # A slower save is better than none.
    with contextlib.suppress(MemoryError):
        pool = owner.pool("saves", device.index)
        if (figures := pool.stats())["largest_free_run"] < size and figures["reserved"] + size > bound:
            pool.trim(max(bound - size, 0))
        if link := files.link(device, "saves"):
            memory = np.asarray(_native.snapshot([(part.data_ptr(), part.nbytes) for part in parts], link))
            return memory[len(memory) - size :]
        return torch.cat(parts, out=torch.from_numpy(np.asarray(pool.allocate(size, None)))).numpy()
    return torch.cat([part.cpu() for part in parts]).numpy()
