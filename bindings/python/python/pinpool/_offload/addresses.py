"""Keeping a weight at home while something has its bare address, which cannot follow it to a mirror."""

import contextlib
import sys
import threading
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from .._pytorch.once import once
from .._pytorch.private import bypasses, exports
from . import guards, uses, weights
from .homes import Bundle
from .stores import Claim, Store
from .streamer import Streamer, latest_thread, streamers

_SLOW = (
    "the program has taken the data_ptr() of an offloaded weight, so that layer now reads its weights in "
    "pinned memory, which is slow for long batches; compare weights with `is` or id(), or before offload"
)


@once
def watch() -> None:
    """It is for when a process first streams a weight."""
    exports.watch(_export)
    bypasses.around_taking_address(torch.compiler.disable(_take_address), latest_thread)
    bypasses.before_capture(_before_capture)
    bypasses.around_collectives(_run_collective)


@contextlib.contextmanager
def _claiming(stores: Iterable[Store]) -> Iterator[Claim]:
    """These are plain and at home until it ends, and then for as long as the claim is told to last."""

    def send_home(streamer: Streamer, bundles: list[Bundle]) -> None:
        for bundle in bundles:
            bundle.store.add_claim(claim)
            streamer.make_plain(bundle, bundles)
            streamer.close(bundle)

    claim = Claim()
    try:
        uses.with_bundles(stores, send_home)
        yield claim
    finally:
        claim.is_being_made = False


def _called(streamer: Streamer) -> set[Store]:
    """Those of the layers that this thread is in."""
    visits = (visit for visit in list(streamer.visits) if visit.thread == threading.get_ident())
    return {bundle.store for visit in visits for bundle in visit.bundles}


def _take_address(storage: torch.UntypedStorage, take: Callable[[], int], may_keep: bool) -> int:
    store = uses.store_of(storage)
    if may_keep:
        weights.addressed.add(storage)
        # The program may keep the number in any form, and write through it at any time.
        if store := store or uses.store_of_host_view(storage):
            store.is_fixed = store.stays_home = True
            warnings.warn(_SLOW, stacklevel=1)
    if not store or not may_keep and any(store in _called(each) for each in streamers()):
        return take()
    with _claiming([store]) as claim:
        address = take()
        # Those two references are this function's and the argument.
        claim.lasts = lambda: sys.getrefcount(address) > 2
    return address


def _export(tensor: torch.Tensor, export: Callable[[], Any], is_held: bool) -> Any:
    if not (storages := guards.storages_of(tensor)):
        return export()
    if store := uses.store_of_host_view(storages[0]):
        # What the other library gets is one more view, which keeps it at home.
        uses.pin({store}, False)
    if not (store := uses.store_of(storages[0])):
        exported = export()
    else:
        uses.make_plain([tensor], True)
        with _claiming([store]) as claim:
            bundles: weakref.WeakSet[Bundle] = weakref.WeakSet()
            uses.with_bundles([store], lambda _, own: bundles.update(own))
            claim.lasts = lambda: any(bundle.is_aliased() or bundle.is_held() for bundle in bundles)
            exported = export()
            store.stays_home |= not is_held
    # A view would keep its weight from moving by itself.
    if isinstance(tensor, torch.nn.Parameter):
        weights.addressed.add(storages[0])
    return exported


def _run_collective(arguments: list[Any], start: Callable[[], Any]) -> Any:
    """It goes on by itself, on threads and streams that Python cannot see."""
    tensors = [each for each in arguments if isinstance(each, torch.Tensor)]
    storages = [storage for tensor in tensors for storage in guards.storages_of(tensor)]
    if not (stores := set(filter(None, map(uses.store_of, storages)))):
        return start()
    uses.make_plain(tensors, False)
    with _claiming(stores) as claim:
        if (work := start()) is not None:
            kept = weakref.ref(work)
            claim.lasts = lambda: (it := kept()) is not None and not it.is_completed()
    return work


def _before_capture(is_checked: bool) -> None:
    """The graph may have the address of any plain weight, and cannot wait for an earlier upload."""
    for streamer in streamers():
        with streamer.lock:
            if not streamer.visits:
                streamer.clear()
            elif not is_checked:
                for store in _called(streamer):
                    store.stays_home = True
                for bundle in [it for visit in streamer.visits for it in visit.bundles]:
                    uses.send_home(bundle.store)
            for bundle in streamer.housing.bundles():
                bundle.store.is_fixed |= bundle.is_plain
