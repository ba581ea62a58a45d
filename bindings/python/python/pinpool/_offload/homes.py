"""Where a streamed weight lives: in pinned memory, as an ordinary tensor of the device.

The GPU reaches that memory over the link, so any code can read and write the weight there, slowly and
rightly. A weight that is packed or not pinned is *stowed*. It is made plain before any such use.
"""

import dataclasses
import operator
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from .. import _native
from .._pytorch import private
from .._pytorch.layouts import Layout
from .._pytorch.private import storages
from . import guards
from .mapped import Mappings
from .stores import Part, Store
from .weights import Leaf, Weight


class Home(NamedTuple):
    """A streamed weight's storage has this as an attribute, which lasts while any tensor has that storage."""

    store: Store
    number: int

    @property
    def address(self) -> int:
        return self.store.address + self.store.offsets[self.number]


def home(storage: torch.UntypedStorage) -> Home | None:
    """Its home, if its bytes are there now."""
    found: Home | None = getattr(storage, "_pinpool_home", None)
    return found if found and (storages.is_shut(storage) or storage.data_ptr() == found.address) else None


def is_home(weight: Weight) -> bool:
    return home(weight.storage) is not None


def is_in_file(weight: Weight, mappings: Mappings) -> bool:
    if at := home(weight.storage):
        return bool((part := at.store.parts.get(at.number)) and part.file)
    return mappings.region(weight.bytes()) is not None


def part_of(weight: Weight, mappings: Mappings) -> Part:
    """Its bytes, wherever they are."""
    if at := home(weight.storage):
        whole = at.store.part(at.number)
        return dataclasses.replace(whole, bytes=whole.bytes[weight.start : weight.end])
    values = weight.bytes()
    is_ours = values.is_cpu and weight.storage.resizable() and not weight.is_aliased
    return Part(values, is_ours, mappings.region(values))


def move_out(weight: Weight, device: torch.device) -> None:
    """Makes it an ordinary weight there. One that is in a file stays mapped if that is the host."""
    if not is_home(weight):
        storage = weight.bytes().to(device, copy=True).untyped_storage()
    elif (part := part_of(weight, Mappings())).file and device.type == "cpu":
        storage = part.bytes.untyped_storage()[part.bytes.storage_offset() :][: len(part.bytes)]
    else:
        part.read_into(values := torch.empty_like(part.bytes, device=device))
        storage = values.untyped_storage()
    weight.rebind(storage, guards.lift)


def open_at_home(storage: torch.UntypedStorage) -> None:
    """It is for one whose store has been made plain."""
    if storages.is_shut(storage) and (at := home(storage)):
        storages.point(storage, at.address)
        storages.reopen(storage)


class Bundle:
    """Weights that the same layers need. They lie together, and so cross the link in one copy.

    Making one, and changing its store's form, are errands, since they must not be left half done.
    """

    def __init__(self, weights: list[Weight], store: Store) -> None:
        self.store, self.size, self.storages = store, store.size, list[torch.UntypedStorage]()
        leaves: list[Leaf] = []
        for number, weight in enumerate(weights):
            at = Home(store, number)
            self.storages.append(
                storage := private.storage_at(at.address, store.device, store.lengths[number])
            )
            storage._pinpool_home = at
            store.host_storages[number]._pinpool_of = weakref.ref(store)
            leaves += weight.rebind(storage, guards.lift if self.is_plain else guards.stow)
        self.slots = list(zip(map(storages.address_slot, self.storages), store.offsets, strict=True))
        # The hooks that its layers have in autograd's graphs, for as long as those live.
        self.hooks: weakref.WeakSet[Any] = weakref.WeakSet()
        self.adopt(leaves)

    @property
    def is_plain(self) -> bool:
        return self.store.plain is not None

    def adopt(self, found: list[Leaf]) -> None:
        """Notes the leaves that have its storages now."""
        leaves = {id(leaf.tensor): leaf for leaf in found}.values()
        self.leaves = [leaf.tensor for leaf in leaves]
        self.tops = list({id(leaf.top): leaf.top for leaf in leaves if leaf.top is not None}.values())
        self.own_storages = [leaf.untyped_storage() for leaf in self.leaves]
        self.parameters = [
            (leaf, leaf.tensor.untyped_storage(), Layout.of(leaf.tensor))
            for leaf in leaves
            if leaf.holder is None
        ]
        if not self.is_plain:
            self.guard()

    def versions(self) -> list[Any]:
        return [private.version(each) for each in self.leaves + self.tops if not each.is_inference()]

    def users(self) -> int:
        return storages.users(self.storages)

    def views(self) -> list[torch.Tensor]:
        """Those of the program's that it knows, and so can guard."""
        leaves, known = set(map(id, self.leaves)), list(self.store.views.values())
        return [it for it in known if id(it) not in leaves and it.untyped_storage() in self.storages]

    def unknown_users(self) -> int:
        return self.users() - len(self.views())

    def is_aliased(self) -> bool:
        """Whether there is a view of a weight that autograd has not saved."""
        saved: int = sum(hook.views.get(id(self), 0) for hook in self.hooks)
        return self.users() > len(self.leaves) + saved

    def has_its_leaves(self) -> bool:
        return all(map(operator.is_, map(torch.Tensor.untyped_storage, self.leaves), self.own_storages))

    def is_held(self) -> bool:
        """Whether C++ has one of its tensors, as autograd and DLPack do."""
        return any(private.tensor_count(leaf) > 1 for leaf in self.leaves + self.views())

    def can_stow(self) -> bool:
        """Whether nothing could reach its weights but through tensors that can be guarded."""
        is_viewed = self.unknown_users() > len(self.leaves) or self.store.has_host_views()
        is_here = all(map(home, self.storages)) and self.has_its_leaves()
        return is_here and not (self.is_held() or is_viewed or self.store.is_fixed or self.store.is_claimed())

    def guard(self) -> None:
        for tensor in self.leaves + self.tops + self.views():
            guards.guard(tensor)

    def shut(self) -> None:
        self.guard()
        for storage in self.storages:
            guards.shut(storage)

    def open(self) -> None:
        for storage in self.storages:
            storages.reopen(storage)
        for tensor in self.leaves + self.tops:
            guards.unguard(tensor)

    def make_plain(self, keeps_files: bool, engaged: _native.Mirror | None) -> None:
        if not engaged:
            return self.change(lambda store: store.pin(keeps_files))
        self.store.pin(keeps_files)
        engaged.set_original(self.store.address)
        self.open()

    def change(self, change: Callable[[Store], object]) -> None:
        """Has its store take another form."""
        self.shut()
        try:
            change(self.store)
        finally:
            for storage, offset in zip(self.storages, self.store.offsets, strict=True):
                storages.point(storage, self.store.address + offset)
            if self.is_plain:
                self.open()

    def take_up_rebound(self) -> None:
        """Brings back each parameter that a call has given new memory of the same form, which nothing else
        has.

        Layerwise casting does that to every weight, which would all stay on the device.
        """
        for leaf, own, layout in self.parameters:
            if (now := leaf.tensor.untyped_storage()) is not own and _can_return(leaf, now, own, layout):
                layout.over(own).copy_(leaf.tensor.detach())
                leaf.rebind(leaf.over(layout, own))


def _can_return(leaf: Leaf, now: torch.UntypedStorage, own: torch.UntypedStorage, layout: Layout) -> bool:
    is_alone = (storages.users([now]), storages.users([own])) == (1, 0) and now.resizable()
    return is_alone and now.device == own.device and Layout.of(leaf.tensor) == layout
