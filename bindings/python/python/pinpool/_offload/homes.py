"""Where a streamed weight lives: in pinned memory, as an ordinary tensor of the device.

The GPU reaches that memory over the link, so any code can read and write the weight there, slowly and
rightly.
"""

import ctypes
import itertools
import os
import sys
import weakref
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._pools import owner
from .._pytorch import private
from .._pytorch.layouts import Layout
from .._pytorch.private import storages
from . import errand
from .weights import Leaf, Weight


class _Memory:
    """It goes back to the system, and not just to its pool, when the last tensor over it dies."""

    def __init__(self, size: int, device: torch.device) -> None:
        self.pool, self.device, self.process = owner.pool("models", device.index), device, os.getpid()
        self.block = self.pool.allocate(size, None)
        self.__array_interface__ = self.block.__array_interface__

    def __del__(self) -> None:
        if "block" in vars(self) and not sys.is_finalizing() and self.process == os.getpid():
            # Nothing tells us of the kernels that use it in place.
            synchronize(self.device)
            del self.block
            self.pool.trim(0)


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def return_freed_memory() -> None:
    """glibc keeps the memory of freed tensors of up to 32 MiB, which can be a fifth of a model."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)


class Bundle:
    """Weights that the same layers need. They lie together, and so cross the link in one copy."""

    def __init__(self, weights: list[Weight], device: torch.device, pinned: _Memory) -> None:
        *self.offsets, self.size = itertools.accumulate((weight.size for weight in weights), initial=0)
        memory = np.asarray(pinned)
        self.host, self.storages = torch.from_numpy(memory), list[torch.UntypedStorage]()
        # The same bytes as tensors of the host have them, for `state_dict`.
        self.host_storages: list[torch.UntypedStorage] = []
        for weight, offset in zip(weights, self.offsets, strict=True):
            on_host = torch.from_numpy(memory[offset:][: weight.end - weight.start]).copy_(weight.bytes())
            storage = private.storage_at(on_host.data_ptr(), device, len(on_host))
            # This lasts for as long as any tensor has the storage.
            storage._pinpool_on_host = on_host.untyped_storage(), on_host.data_ptr()
            self.storages.append(storage)
            self.host_storages.append(on_host.untyped_storage())
            weight.rebind(storage)
        self.slots = list(zip(map(storages.address_slot, self.storages), self.offsets, strict=True))
        # The hooks that its layers have in autograd's graphs, for as long as those live.
        self.hooks: weakref.WeakSet[Any] = weakref.WeakSet()
        self.adopt([])

    def adopt(self, weights: list[Weight]) -> None:
        """Notes the leaves that have its storages now."""
        leaves = {id(leaf.tensor): leaf for weight in weights for leaf in weight.leaves}.values()
        self.leaves = [leaf.tensor for leaf in leaves]
        self.tops = list({id(leaf.top): leaf.top for leaf in leaves if leaf.top is not None}.values())
        self.parameters = [
            (leaf, leaf.tensor.untyped_storage(), Layout.of(leaf.tensor))
            for leaf in leaves
            if leaf.holder is None
        ]

    def versions(self) -> list[Any]:
        return [private.version(each) for each in self.leaves + self.tops if not each.is_inference()]

    def is_aliased(self) -> bool:
        """Whether there is a view of a weight that autograd has not saved."""
        saved: int = sum(hook.views.get(id(self), 0) for hook in self.hooks)
        return storages.users(self.storages) > len(self.leaves) + saved

    def has_host_views(self) -> bool:
        return storages.users(self.host_storages) > 0

    def take_up_rebound(self) -> None:
        """Brings back each parameter that a call has given new memory of the same form, which nothing else
        has.

        Layerwise casting does that to every weight, which would all stay on the device.
        """
        for leaf, home, layout in self.parameters:
            if (now := leaf.tensor.untyped_storage()) is not home and _can_return(leaf, now, home, layout):
                layout.over(home).copy_(leaf.tensor.detach())
                leaf.rebind(layout, home)


def bundles(groups: list[list[Weight]], device: torch.device) -> Iterator[Bundle]:
    """Another thread pins the memory of each while the one before is filled."""
    pinning = (errand.start(_Memory, sum(weight.size for weight in group), device) for group in groups)
    following = next(pinning, None)
    for group in groups:
        assert following
        pinned, following = following.result(), next(pinning, None)
        yield Bundle(group, device, pinned)


def _can_return(leaf: Leaf, now: torch.UntypedStorage, home: torch.UntypedStorage, layout: Layout) -> bool:
    is_alone = (storages.users([now]), storages.users([home])) == (1, 0) and now.resizable()
    return is_alone and now.device == home.device and Layout.of(leaf.tensor) == layout


def host_storage(storage: torch.UntypedStorage) -> torch.UntypedStorage | None:
    """The same bytes as a storage of the host, if they are at home now."""
    on_host, address = getattr(storage, "_pinpool_on_host", (None, None))
    return on_host if address == storage.data_ptr() else None


def is_home(weight: Weight) -> bool:
    return host_storage(weight.storage) is not None
