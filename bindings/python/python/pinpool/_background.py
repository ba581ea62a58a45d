"""Saving a snapshot of the state while the program goes on."""

import contextlib
import functools
import itertools
import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

import numpy as np
import torch

from . import _files, _memory, _safetensors
from ._files import Path
from ._pickled import Pickled

Write = Callable[[Any], None]
_CPU = torch.device("cpu")


class _Save:
    """A snapshot that is to be written. Whoever calls `finish` first does that, and the others wait."""

    def __init__(self, path: str, write: Callable[[Write], None]) -> None:
        self.path, self.lock, self.unwritten = path, threading.RLock(), [write]
        self.future: Future[None] = Future()
        self.future.set_running_or_notify_cancel()

    def finish(self) -> None:
        with self.lock:
            if not self.unwritten:
                return
            failure = self.write()
        # A callback may start another save, so this one must not hold its lock.
        self.future.set_exception(failure) if failure else self.future.set_result(None)
        if isinstance(failure, KeyboardInterrupt):
            raise failure

    def write(self) -> BaseException | None:
        try:
            write = self.unwritten.pop()
            with _files.replacing(self.path) as file:
                write(functools.partial(_files.write_bytes, file))
        except BaseException as error:
            logging.getLogger("pinpool").error("pinpool could not save %s: %s", self.path, error)
            # Its frames would keep memory that the next save may want to give up.
            return error.with_traceback(None)
        return None


class _Stage:
    """The memory that holds a snapshot. One save has it at a time, so saves land in order."""

    def __init__(self) -> None:
        self.memory, self.is_pinned = np.empty(0, np.uint8), False
        self.lock = threading.RLock()
        self.last: _Save | None = None

    def take(self, parts: list[torch.Tensor]) -> list[torch.Tensor]:
        """Copies the parts to the start of the memory, one after the other, and returns the copies."""
        gpus = {part.device for part in parts if part.is_cuda}
        for gpu in gpus:
            _memory.refuse_capture(gpu, "a save")
        ends = [0, *itertools.accumulate(part.nbytes for part in parts)]
        if ends[-1] > self.memory.size or gpus and not self.is_pinned:
            # The old memory goes before the new comes.
            self.memory, self.is_pinned = np.empty(0, np.uint8), False
            try:
                self.memory = _memory.host_bytes(ends[-1], next(iter(gpus), _CPU))
                self.is_pinned = bool(gpus)
            except MemoryError:
                # A slower save is better than none.
                self.memory = np.empty(ends[-1], np.uint8)
        copies = [torch.from_numpy(self.memory[start:end]) for start, end in itertools.pairwise(ends)]
        try:
            # The host's own parts are copied while the link is busy with the others.
            for copy, part in sorted(zip(copies, parts, strict=True), key=lambda pair: pair[1].is_cpu):
                copy.copy_(part, non_blocking=True)
        finally:
            for gpu in gpus:
                torch.cuda.current_stream(gpu).synchronize()
        return copies


@functools.cache
def _stage_of(_process: int) -> _Stage:
    return _Stage()


def save_async(state: Any, path: Path, metadata: dict[str, str] | None = None) -> Future[None]:
    """Takes the state as it is now, and writes it in the background. The program may change it all at once.

    The caller stops for one download of the tensors, into pinned memory that the next save uses again. It
    first waits for any earlier save. The new file replaces an older one only when it is whole and synced,
    and the interpreter waits for that before it exits.

    Args:
        state: What `save_file` takes, if `path` ends in ".safetensors". Otherwise, what `torch.save` does.
        metadata: As for `save_file`. No other file has any.

    Returns:
        A future that ends when the file is in place. A failure to write reaches it, and is logged too.
        A state that cannot be saved raises here, as it would in `save_file` or `torch.save`.
    """
    path = os.path.join(os.getcwd(), os.fsdecode(path))
    if metadata is not None and not path.endswith(".safetensors"):
        raise ValueError("only a .safetensors file has metadata; put it in the state")
    shared = _stage_of(os.getpid())
    # A signal handler can save in the middle of its own thread's snapshot, which needs the memory.
    stage = _Stage() if shared.lock._is_owned() else shared  # type: ignore[attr-defined]
    with shared.lock:
        if shared.last:
            shared.last.finish()
        save = stage.last = _Save(path, _snapshot(stage, state, path, metadata))
    # Nothing would wait for a thread that starts while the interpreter is exiting.
    if stage is shared and threading.main_thread().is_alive():
        with contextlib.suppress(RuntimeError):
            threading.Thread(target=save.finish, name="pinpool-save", daemon=False).start()
            return save.future
    save.finish()
    return save.future


def _snapshot(
    stage: _Stage, state: Any, path: str, metadata: dict[str, str] | None
) -> Callable[[Write], None]:
    """Returns what writes the snapshot, which keeps none of the program's tensors alive."""
    if not path.endswith(".safetensors"):
        pickled = Pickled(state)
        copies = stage.take(pickled.parts)
        pickled.parts.clear()
        return functools.partial(pickled.write, copies)
    header, parts = _safetensors.lay_out(state, metadata)
    size = sum(copy.nbytes for copy in stage.take(parts))

    def write_both(write: Write) -> None:
        write(header)
        write(stage.memory[:size])

    return write_both
