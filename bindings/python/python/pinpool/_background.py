"""Saving a snapshot of the state while the program goes on."""

import contextlib
import errno
import functools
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

from . import _files, _memory, _native, _queue, _safetensors, _shim
from ._files import Path
from ._pickled import Pickled
from ._settings import choose

Append = Callable[[Any], None]
# Makes a file's bytes from a snapshot, which it is given both whole and part by part.
Fill = Callable[[NDArray[np.uint8], list[torch.Tensor], Append], None]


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
        header, parts = _safetensors.lay_out(state, metadata)

        def write(memory: NDArray[np.uint8], _: list[torch.Tensor], append: Append) -> None:
            append(header)
            append(memory)

        return _start(_queue.entry(path), parts, write)
    if metadata is not None:
        raise ValueError("only a .safetensors file has metadata; put it in the state")
    # `torch.save` writes through a link, where the safetensors library replaces it.
    return save_pickled(state, os.path.realpath(os.fsdecode(path)))


def save_pickled(state: Any, path: str) -> Future[None]:
    pickled = Pickled(state)
    return _start(path, pickled.parts, lambda _, copies, append: pickled.write(copies, append))


def _start(path: str, parts: list[torch.Tensor], fill: Fill) -> Future[None]:
    """It empties `parts`, so that the save keeps none of the program's tensors alive."""
    _check_path(path)
    gpus = {part.device for part in parts if part.is_cuda}
    for gpu in gpus:
        _memory.refuse_capture(gpu, "a save")
    size, bound = sum(part.nbytes for part in parts), _bound()

    def snapshot() -> _queue.Work:
        earlier, memory = _native.Occupant(path), _allocate(size, bound, next(iter(gpus), None))
        copies = _copy(parts, memory, gpus)
        parts.clear()

        def write() -> None:
            with contextlib.closing(_native.Replacement(path)) as file:
                fill(memory, copies, functools.partial(_files.write_bytes, file))
                if not file.commit(earlier):
                    logging.getLogger("pinpool").info("pinpool keeps %s, which has a later state", path)
            if gpus:
                # Only the shim hears that PyTorch's cache is emptied. Compiling it must not stop the caller.
                with contextlib.suppress(RuntimeError):
                    _shim.attach(allocates=False)

        return write

    return _queue.queue().add(path, size, bound, snapshot)


def _bound() -> int:
    return _native.parse_size(_memory.default_limit()) or 0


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


@functools.cache
def _pool(device: int | None, _process: int) -> _native.NativePool:
    pool = _native.NativePool(choose({"limit": "100%", "reserve": 0}, {"source": "auto"}), device)
    _native.empty_with_torch(pool)
    return pool


def _allocate(size: int, bound: int, gpu: torch.device | None) -> NDArray[np.uint8]:
    try:
        pool = _pool(gpu.index if gpu else None, os.getpid())
        if (figures := pool.stats())["largest_free_run"] < size and figures["reserved"] + size > bound:
            pool.trim(max(bound - size, 0))
        return np.asarray(pool.allocate(size, None))
    except MemoryError:
        # A slower save is better than none.
        return np.empty(size, np.uint8)


def _copy(
    parts: list[torch.Tensor], memory: NDArray[np.uint8], gpus: set[torch.device]
) -> list[torch.Tensor]:
    """Copies the parts into the memory, one after the other, and returns the copies."""
    ends = [0, *itertools.accumulate(part.nbytes for part in parts)]
    copies = [torch.from_numpy(memory[start:end]) for start, end in itertools.pairwise(ends)]
    try:
        # The host's own parts are copied while the link is busy with the others.
        for copy, part in sorted(zip(copies, parts, strict=True), key=lambda pair: pair[1].is_cpu):
            copy.copy_(part, non_blocking=True)
    finally:
        for gpu in gpus:
            torch.cuda.current_stream(gpu).synchronize()
    return copies
