"""The main process's end of a loader, which owns the memory and turns parcels back into batches."""

import functools
import os
import pickle
import threading
import types
import warnings
import weakref
from collections import Counter
from typing import Any

import numpy as np
import torch

from .. import _native
from .._pytorch import devices, private
from .._pytorch.layouts import Layout
from .._pytorch.shims import attach, build

_receivers: "weakref.WeakValueDictionary[str, Receiver]" = weakref.WeakValueDictionary()
# The `tensors` of the parcel that this thread is opening.
_opening = threading.local()
counts = Counter(loader_batches=0, loader_fallbacks=0)

# A tensor's piece by number, and where it lies there.
View = tuple[int, Layout]
# A block's token, or bytes that take PyTorch's own route.
Piece = bytes | torch.Tensor


class Receiver:
    """Its memory starts unpinned, since a worker that is forked after CUDA has started cannot use CUDA."""

    def __init__(self, settings: _native.Settings, pins: bool, is_cache: bool) -> None:
        self.consumer = _native.Consumer(settings, is_cache)
        self.process, self.awaits_gpu = os.getpid(), pins
        # Why a tensor first took PyTorch's own route, and whether the user has been told.
        self.refusal: str | None = None
        self.has_warned = False
        _receivers[self.consumer.address] = self

    def prepare(self, will_pin: bool) -> None:
        """Does before the workers start what must not count against the loader's timeout."""
        if will_pin and self.awaits_gpu:
            build.prepare(["allocator"])
        self.pin_if_gpu_in_use()

    def pin_if_gpu_in_use(self) -> None:
        try:
            if self.awaits_gpu and (device := devices.gpu_in_use()) is not None:
                self.awaits_gpu = False
                # PyTorch must report its copies before any of them can outlast its call.
                attach.allocator(allocates=False)
                self.consumer.pin(device)
        except (MemoryError, RuntimeError) as error:
            if not attach.has_warned:
                self.refusal = self.refusal or f"their memory cannot be pinned: {error}"

    def warn_once(self) -> None:
        if self.refusal and not self.has_warned:
            self.has_warned = True
            warnings.warn(f"some batches take PyTorch's own, slower route: {self.refusal}", stacklevel=4)

    def revoke(self, workers: list[Any]) -> None:
        """Takes back the batches that are still in the queue, and that will never be read."""
        for worker in workers if self.process == os.getpid() else ():
            worker.join(1)
            self.consumer.revoke(getattr(worker, "pid", None) or 0)

    @functools.cached_property
    def unpinned(self) -> "_native.Unpinned":
        return self.consumer.map_unpinned()

    def open(self, token: bytes, is_pinned: bool) -> torch.Tensor:
        block = self.consumer.redeem(token)
        if is_pinned:
            return tensor_over(block)
        moved = block.__array_interface__ | {"data": (block.ptr + self.unpinned.shift, False)}
        return tensor_over(types.SimpleNamespace(__array_interface__=moved, keeps=(block, self.unpinned)))


def tensor_over(block: Any) -> torch.Tensor:
    """The bytes of a block, which stays for as long as the tensor's storage does.

    PyTorch moves a storage's bytes when it first shares them with another process. A NumPy view keeps only
    the storage, and goes on reading the old place.
    """
    tensor = torch.from_numpy(np.asarray(block))
    tensor.untyped_storage()._pinpool_block = block  # type: ignore[attr-defined]
    return tensor


def open_parcel(
    address: str,
    pieces: list[Piece],
    unpinned: set[int],
    views: list[View],
    batch: bytes,
    refusal: str | None,
) -> Any:
    receiver = _receivers[address]
    receiver.refusal = receiver.refusal or refusal
    counts["loader_fallbacks" if refusal else "loader_batches"] += 1
    receiver.pin_if_gpu_in_use()
    storages = [
        (
            receiver.open(piece, number not in unpinned) if isinstance(piece, bytes) else piece
        ).untyped_storage()
        for number, piece in enumerate(pieces)
    ]
    _opening.tensors = [layout.over(storages[piece]) for piece, layout in views]
    try:
        return pickle.loads(batch)
    finally:
        _opening.tensors = None


def tensor_numbered(number: int) -> Any:
    return _opening.tensors[number]


def array_from(tensor: torch.Tensor, dtype: Any, shape: tuple[int, ...], order: Any) -> Any:
    """An array of its own. In pinned memory, other libraries' copies of it would return before they end."""
    return np.ndarray(shape, dtype, tensor.numpy(), order=order).copy(order)


def subclass(tensor: torch.Tensor, kind: type[torch.Tensor], state: Any) -> Any:
    return private.set_state(tensor.as_subclass(kind), state)
