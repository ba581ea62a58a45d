"""PyTorch's `DataLoader`, with batches that workers write straight into pinned memory."""

import inspect
import sys
import warnings
from typing import Any, TypeVar

from torch.utils.data import dataloader

from .._pools.settings import Size, choose
from . import route

T = TypeVar("T", covariant=True)
_INIT = inspect.signature(dataloader.DataLoader.__init__)
_has_said_it_needs_linux = False


class DataLoader(dataloader.DataLoader[T]):
    """PyTorch's `DataLoader`, with the same arguments, batches and order, and without its two slow copies.

    Workers collate into shared memory, which with `pin_memory=True` is pinned too. A batch's memory is reused
    once every view of it has died and its `non_blocking` copies have ended.

    That takes Linux. Elsewhere this is PyTorch's own loader, and the first one that has workers says so.

    Args:
        limit: The most memory that the loader may hold for batches, as for `Pool`. Batches beyond it take
            PyTorch's own route, with one warning.
    """

    # The names are unusual so that a subclass's own attributes cannot be taken for them.
    _pinpool_limit: Size | None = None

    def __init__(self, *args: Any, limit: Size | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        choose({"limit": limit})
        self._pinpool_limit = limit
        if not hasattr(self, "limit"):
            self.limit = limit

    # Lightning rebuilds a loader from its signature and its attributes, and leaves out what equals a default.
    __init__.__signature__ = _INIT.replace(  # type: ignore[attr-defined]
        parameters=[
            *_INIT.parameters.values(),
            inspect.Parameter("limit", inspect.Parameter.KEYWORD_ONLY, default=None),
        ]
    )

    def stats(self) -> dict[str, Any]:
        """The figures of the loader's pool, as from `Pool.stats`. There are none until workers start."""
        receiver = vars(self).get("_pinpool_keeper", route.Keeper()).receiver
        return receiver.consumer.pool.stats() if receiver else {}

    def __iter__(self) -> Any:
        global _has_said_it_needs_linux
        if sys.platform != "linux":
            if self.num_workers and not _has_said_it_needs_linux:
                _has_said_it_needs_linux = True
                warnings.warn("pinpool leaves loaders to PyTorch: its own need Linux", stacklevel=2)
            return super().__iter__()
        vars(self).setdefault("_pinpool_keeper", route.Keeper())
        try:
            route.watch()
        except RuntimeError as error:
            warnings.warn(f"this loader takes PyTorch's own, slower route: {error}", stacklevel=2)
        return super().__iter__()
