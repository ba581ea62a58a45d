"""PyTorch's `DataLoader`, with batches that workers write straight into pinned memory."""

import copy
import functools
import inspect
import json
import os
import sys
import warnings
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.utils._pytree import tree_leaves
from torch.utils.data import dataloader
from torch.utils.data._utils.pin_memory import pin_memory

from . import _native, _shim
from ._parcel import Receiver, Sender
from ._settings import Size, encode

T = TypeVar("T", covariant=True)
_INIT = inspect.signature(dataloader.DataLoader.__init__)
# They are kept apart from the loaders, which can then be copied and pickled as PyTorch's can.
_receivers: "weakref.WeakKeyDictionary[DataLoader[Any], Receiver | None]" = weakref.WeakKeyDictionary()


class DataLoader(dataloader.DataLoader[T]):
    """PyTorch's `DataLoader`, with the same arguments, batches and order, and without its two slow copies.

    Workers collate into memory that is both shared and pinned. A batch's memory is reused once every view of
    it has died and its `non_blocking` copies have ended. Batches are pinned if there is a GPU, unless
    `pin_memory=False`.

    Args:
        limit: The most memory that the loader may hold for batches, as for `Pool`. Batches beyond it take
            PyTorch's own route, with one warning.
    """

    def __init__(self, *args: Any, limit: Size | None = None, **kwargs: Any) -> None:
        given = _INIT.bind(self, *args, **kwargs).arguments
        super().__init__(*args, **kwargs)
        _native.check_settings(encode({"limit": limit}))
        self.limit = limit
        if "pin_memory" not in given:
            self.pin_memory = torch.cuda.is_available()

    # So that `help`, and any library that rebuilds a loader from its signature, sees PyTorch's arguments.
    __init__.__signature__ = _INIT.replace(  # type: ignore[attr-defined]
        parameters=[
            *_INIT.parameters.values(),
            inspect.Parameter("limit", inspect.Parameter.KEYWORD_ONLY, default=None),
        ]
    )

    def stats(self) -> dict[str, Any]:
        """The figures of the loader's pool, as from `Pool.stats`. There are none until workers start."""
        receiver = _receivers.get(self)
        return dict(json.loads(receiver.consumer.pool.stats())) if receiver else {}

    def _get_iterator(self) -> dataloader._BaseDataLoaderIter:
        pins = bool(self.pin_memory) and torch.cuda.is_available()
        wrapped = copy.copy(self)
        if self.num_workers == 0 and pins:
            wrapped.collate_fn, wrapped.pin_memory = functools.partial(_pin, self.collate_fn), False
        elif self.num_workers > 0 and (receiver := self._receiver(pins)):
            self.check_worker_number_rationality()
            wrapped.collate_fn = Sender(self.collate_fn, receiver.consumer.address)
            return _Iterator(wrapped, receiver)
        return dataloader.DataLoader._get_iterator(wrapped)

    def _receiver(self, pins: bool) -> Receiver | None:
        """One serves every epoch, so that memory is pinned once. It is None if there can be none."""
        settings, device = encode({"limit": self.limit}), torch.cuda.current_device() if pins else None
        known = _receivers.get(self)
        if self not in _receivers or (known and known.choice != (settings, device, os.getpid())):
            try:
                if sys.platform != "linux":
                    raise RuntimeError("sharing pinned memory needs Linux")
                if pins:
                    _shim.attach(allocates=False)
                _receivers[self] = Receiver(settings, device)
            except RuntimeError as error:
                _receivers[self] = None
                warnings.warn(f"this loader takes PyTorch's own, slower route: {error}", stacklevel=4)
        return _receivers[self]


def _pin(collate: Callable[[Any], Any], samples: Any) -> Any:
    """Pinning is the default here, so a dataset that is on the GPU already must not fail for it."""
    batch = collate(samples)
    is_on_gpu = any(isinstance(leaf, torch.Tensor) and not leaf.is_cpu for leaf in tree_leaves(batch))
    return batch if is_on_gpu else pin_memory(batch)


class _Iterator(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], receiver: Receiver) -> None:
        self._receiver = receiver
        super().__init__(loader)

    def _next_data(self) -> Any:
        batch, receiver = super()._next_data(), self._receiver
        if receiver.refusal and not receiver.has_warned:
            receiver.has_warned = True
            warnings.warn(f"some batches take PyTorch's own, slower route: {receiver.refusal}", stacklevel=3)
        return batch

    def _shutdown_workers(self) -> None:
        is_running = not getattr(self, "_shutdown", True)
        super()._shutdown_workers()
        # PyTorch leaves the workers alone if the interpreter is exiting.
        if is_running and self._shutdown:
            for worker in self._workers:
                worker.join(1)
                # Its batches that are still in the queue will never be read.
                self._receiver.consumer.revoke(worker.pid or 0)
