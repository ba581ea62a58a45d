"""PyTorch's `DataLoader`, with batches that workers write straight into pinned memory."""

import functools
import inspect
from typing import Any, TypeVar

from torch.utils.data import dataloader

from . import _collate, _route
from ._receiver import Receiver
from ._route import Keeper, Pinning
from ._settings import Size, choose

T = TypeVar("T", covariant=True)
_INIT = inspect.signature(dataloader.DataLoader.__init__)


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
            self.pin_memory = Pinning.ONCE_A_GPU_IS_USED  # type: ignore[assignment]

    # Lightning rebuilds a loader from its signature and its attributes, and leaves out what equals a default.
    __init__.__signature__ = _INIT.replace(  # type: ignore[attr-defined]
        parameters=[
            *(
                p.replace(default=Pinning.ONCE_A_GPU_IS_USED) if p.name == "pin_memory" else p
                for p in _INIT.parameters.values()
            ),
            inspect.Parameter("limit", inspect.Parameter.KEYWORD_ONLY, default=None),
        ]
    )

    def stats(self) -> dict[str, Any]:
        """The figures of the loader's pool, as from `Pool.stats`. There are none until workers start."""
        receiver = _keeper(self).receiver
        return receiver.consumer.pool.stats() if receiver else {}

    def _pinpool_receiver(self) -> Receiver | None:
        pins = bool(self.pin_memory) or isinstance(self.pin_memory, Pinning)
        return _keeper(self).get(choose({"limit": self._pinpool_limit}), pins)

    def _get_iterator(self) -> dataloader._BaseDataLoaderIter:
        _route.watch_iterators()
        batches: Any = super()._get_iterator()
        if self.num_workers == 0 and isinstance(self.pin_memory, Pinning):
            batches._dataset_fetcher.collate_fn = functools.partial(_collate.pinning, self.collate_fn)
        return batches  # type: ignore[no-any-return]


def _keeper(loader: DataLoader[Any]) -> Keeper:
    return vars(loader).setdefault("_pinpool_keeper", Keeper())  # type: ignore[no-any-return]
