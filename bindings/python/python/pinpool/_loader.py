"""PyTorch's `DataLoader`, with batches that workers write straight into pinned memory."""

import functools
import inspect
import os
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch.utils.data import dataloader

from . import _collate
from ._parcel import Sender
from ._receiver import Receiver
from ._settings import Size, choose

T = TypeVar("T", covariant=True)
_INIT = inspect.signature(dataloader.DataLoader.__init__)


class _Kept:
    """A loader's receiver, which serves every epoch so that memory is pinned once.

    A pickled loader starts without one, and so does a deep copy.
    """

    choice: object = None
    receiver: Receiver | None = None

    def __reduce__(self) -> Any:
        return _Kept, ()


class DataLoader(dataloader.DataLoader[T]):
    """PyTorch's `DataLoader`, with the same arguments, batches and order, and without its two slow copies.

    Workers collate into memory that is both shared and pinned. A batch's memory is reused once every view of
    it has died and its `non_blocking` copies have ended.

    Args:
        pin_memory: True and False are as in PyTorch. By default the batches are those of an unpinned loader,
            but lie in pinned memory from the moment that the program uses a GPU. That never starts CUDA,
            and never fails a batch.
        limit: The most memory that the loader may hold for batches, as for `Pool`. Batches beyond it take
            PyTorch's own route, with one warning.
    """

    # The names are unusual so that a subclass's own attributes cannot be taken for them.
    _pinpool_limit: Size | None = None

    def __init__(self, *args: Any, limit: Size | None = None, **kwargs: Any) -> None:
        given = _INIT.bind(self, *args, **kwargs).arguments
        super().__init__(*args, **kwargs)
        choose({"limit": limit})
        self._pinpool_limit = limit
        if not hasattr(self, "limit"):
            self.limit = limit
        if "pin_memory" not in given:
            self.pin_memory = None  # type: ignore[assignment]

    # Lightning rebuilds a loader from its signature and its attributes, and leaves out what equals a default.
    __init__.__signature__ = _INIT.replace(  # type: ignore[attr-defined]
        parameters=[
            *(p.replace(default=None) if p.name == "pin_memory" else p for p in _INIT.parameters.values()),
            inspect.Parameter("limit", inspect.Parameter.KEYWORD_ONLY, default=None),
        ]
    )

    def stats(self) -> dict[str, Any]:
        """The figures of the loader's pool, as from `Pool.stats`. There are none until workers start."""
        receiver = _kept(self).receiver
        return receiver.consumer.pool.stats() if receiver else {}

    def _get_iterator(self) -> dataloader._BaseDataLoaderIter:
        if self.num_workers > 0 and (receiver := _receiver(self)):
            self.check_worker_number_rationality()
            return _Iterator(self, receiver)
        batches: Any = super()._get_iterator()
        if self.num_workers == 0 and self.pin_memory is None:
            batches._dataset_fetcher.collate_fn = functools.partial(_collate.pinning, self.collate_fn)
        return batches  # type: ignore[no-any-return]


def _kept(loader: DataLoader[Any]) -> _Kept:
    return vars(loader).setdefault("_pinpool_kept", _Kept())  # type: ignore[no-any-return]


def _receiver(loader: DataLoader[Any]) -> Receiver | None:
    """It is None if there can be none."""
    kept, settings = _kept(loader), choose({"limit": loader._pinpool_limit})
    pins = None if loader.pin_memory is None else bool(loader.pin_memory)
    if kept.choice != (choice := (settings, pins, os.getpid())):
        kept.choice, kept.receiver = choice, None
        try:
            kept.receiver = Receiver(settings, pins)
        except (MemoryError, RuntimeError) as error:
            warnings.warn(f"this loader takes PyTorch's own, slower route: {error}", stacklevel=4)
    return kept.receiver


class _Iterator(dataloader._MultiProcessingDataLoaderIter):
    def __init__(self, loader: DataLoader[Any], receiver: Receiver) -> None:
        self._receiver = receiver
        receiver.pin_if_gpu_in_use()
        super().__init__(loader)

    # PyTorch sets this from the loader, and then gives it to the workers.
    @property
    def _collate_fn(self) -> Sender:
        return self._sender

    @_collate_fn.setter
    def _collate_fn(self, collate: Callable[[Any], Any]) -> None:
        self._sender = Sender(collate, self._receiver.consumer.address, bool(self._pin_memory))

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
