"""Loading and saving safetensors files, in place of `safetensors.torch`."""

import contextlib
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from .. import _native
from .._pools import owner
from .._pytorch import devices
from .._pytorch.devices import Device
from . import queue, safetensors

Path = str | os.PathLike[str]
Progress = bool | Callable[[int, int], object]
# A save looks for Ctrl-C after each step of this many bytes.
_STEP = 64 << 20


def load_file(
    filename: Path,
    device: Device | None = "cpu",
    *,
    select: Iterable[str] | Callable[[str], bool] | None = None,
    progress: Progress = False,
    backend: str = "mmap",
) -> dict[str, torch.Tensor]:
    """Loads a checkpoint, as `safetensors.torch.load_file` does, on several threads.

    PyTorch allocates the tensors. On a GPU they are ordered on its current stream.

    Args:
        filename: A file, an index of shards, or a folder, which stands for what transformers would load.
        select: The names of the tensors to load, or a function that says so of each name.
        progress: True shows a bar. A function is called now and then with the bytes done, and their total.
        backend: The reference library's choice of "mmap" or "pread", which makes no difference here.

    Raises:
        FileNotFoundError: The file, or a shard, is missing.
        ValueError: It is not a whole checkpoint, or it changed during the load.
        KeyError: `select` names a tensor that is not there.
    """
    with _also_as_the_references(ValueError):
        if backend not in ("mmap", "pread"):
            raise ValueError(f'the backend {backend!r} is neither "mmap" nor "pread"')
        target = devices.resolve("cpu" if device is None else device)
        devices.refuse_capture(target, "loading a file")
        queue.wait_for(filename)
        checkpoint = _native.Checkpoint(os.fspath(filename))
        listed = {name: (dtype, shape) for name, dtype, shape in checkpoint.tensors()}
        forms = {name: safetensors.in_pytorch(name, *listed[name]) for name in _chosen(listed, select)}
        total, tensors = checkpoint.retain(set(forms)), {}
        home = target if target.type == "cuda" else torch.device("cpu")

        def allocate(name: str) -> tuple[int, int]:
            tensors[name] = torch.empty(forms[name][0], dtype=forms[name][1], device=home)
            return tensors[name].data_ptr(), tensors[name].nbytes

        try:
            with _reporting(progress, total, filename) as report:
                checkpoint.load(allocate, link(home), report)
        except BaseException:
            # The traceback would keep them.
            tensors.clear()
            if home.type == "cuda":
                torch.cuda.empty_cache()
            raise
    return tensors if home == target else {name: tensor.to(target) for name, tensor in tensors.items()}


def save_file(
    tensors: dict[str, torch.Tensor],
    filename: Path,
    metadata: dict[str, str] | None = None,
    *,
    progress: Progress = False,
) -> None:
    """Writes the file that `safetensors.torch.save_file` would, from tensors on any devices.

    The new file replaces an older one only when it is whole and synced. `progress` is as for `load_file`.

    Raises:
        ValueError: It is not a flat dict of dense, contiguous tensors.
        RuntimeError: Two of them share memory.
        OSError: The file cannot be written.
    """
    header, parts = safetensors.lay_out(tensors, metadata)
    queue.wait_for(filename)
    links = {device: link(device) for device in {part.device for part in parts}}
    total, done = sum(part.nbytes for part in parts), 0
    with (
        _also_as_the_references(OSError),
        _reporting(progress, total, filename) as report,
        contextlib.closing(_native.Replacement(os.fspath(filename))) as file,
    ):
        write_bytes(file, header)
        for part in parts:
            for start in range(0, part.nbytes, _STEP):
                size = min(_STEP, part.nbytes - start)
                file.write([(part.data_ptr() + start, size)], links[part.device])
                report(done := done + size)
        file.commit(None)


def write_bytes(file: _native.Replacement, *parts: Any) -> None:
    arrays = [np.frombuffer(part, np.uint8) for part in parts]
    file.write([(array.ctypes.data, array.size) for array in arrays], None)


def _chosen(names: dict[str, Any], select: Iterable[str] | Callable[[str], bool] | None) -> list[str]:
    if select is None or callable(select):
        return list(filter(select, names) if select else names)
    chosen = [select] if isinstance(select, str) else list(select)
    if missing := [name for name in chosen if name not in names]:
        raise KeyError(f"the checkpoint has no tensor {missing[0]!r}")
    return chosen


def link(device: torch.device, use: str = "files") -> tuple[_native.NativePool, int, int] | None:
    if device.type != "cuda":
        return None
    return owner.pool(use, device.index), device.index, torch.cuda.current_stream(device).cuda_stream


@contextlib.contextmanager
def _reporting(progress: Progress, total: int, path: Path) -> Iterator[Callable[[int], object]]:
    with contextlib.ExitStack() as stack:
        report: Callable[[int, int], object] = progress if callable(progress) else lambda _done, _total: None
        if progress is True:
            from tqdm.auto import tqdm

            bar = stack.enter_context(
                tqdm(desc=os.path.basename(path), total=total, unit="B", unit_scale=True)
            )
            report = lambda done, _total: bar.update(done - bar.n)  # noqa: E731
        yield lambda done: report(done, total)
        report(total, total)


@contextlib.contextmanager
def _also_as_the_references(kind: type[Exception]) -> Iterator[None]:
    """A program that has imported the reference library can go on catching its `SafetensorError`."""
    try:
        yield
    except kind as error:
        theirs = getattr(sys.modules.get("safetensors"), "SafetensorError", None)
        if theirs is None or type(error).__module__ != "builtins":
            raise
        both = {"__reduce__": lambda self: (type(self).__bases__[0], self.args)}
        raise type(type(error).__name__, (type(error), theirs), both)(*error.args) from None
