"""Readying a streamed weight for a use that a mirror, or a stowed form, cannot serve."""

import functools
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from .._pytorch import layouts
from .._pytorch.once import once
from .._pytorch.private import bypasses
from .._pytorch.private.storages import plainly
from . import errand, guards, homes
from .homes import Bundle, Home
from .stores import Store
from .streamer import Streamer, streamers

# It is for the stores that have outlived their bundles.
_lock = threading.RLock()


def listen() -> None:
    guards.listener = _Listener()


class _Listener:
    def start(self) -> None:
        _watch_rebinding()

    def make_plain(self, tensors: list[torch.Tensor], is_for_good: bool) -> None:
        make_plain(tensors, is_for_good)

    def copy_on_host(self, target: torch.Tensor, source: Any) -> bool:
        """A bundle cannot be unpinned again while the program has its `state_dict`, as many loaders do."""

        def copy(streamer: Streamer, bundles: list[Bundle]) -> None:
            is_stuck = not bundles[0].is_plain and bundles[0].store.has_host_views()
            if is_stuck and not streamer.link.is_capturing():
                if (view := host_view(storage, layouts.Layout.of(target))) is not None:
                    done.append(view.copy_(source.detach()))
                    torch.autograd.graph.increment_version(target)

        done: list[torch.Tensor] = []
        is_simple = type(source) is torch.Tensor and source.dtype == target.dtype
        is_recorded = is_simple and torch.is_grad_enabled() and (target.requires_grad or source.requires_grad)
        if is_simple and not is_recorded and layouts.is_only_bytes(target):
            with_bundles([store_of(storage := guards.storages_of(target)[0])], copy)
        return bool(done)


@once
def _watch_rebinding() -> None:
    bypasses.before_rebinding(guards.before_rebinding)


def store_of(storage: torch.UntypedStorage) -> Store | None:
    home: Home | None = getattr(storage, "_pinpool_home", None)
    return home.store if home else None


def store_of_host_view(storage: torch.UntypedStorage) -> Store | None:
    return getattr(storage, "_pinpool_of", lambda: None)()


def with_bundles(stores: Iterable[Store | None], work: Callable[[Streamer, list[Bundle]], None]) -> None:
    """Each streamer that has any of these is given its own, under its lock."""
    for streamer in streamers():
        with streamer.lock:
            tenants = (streamer.housing.by_store.get(store) for store in stores if store)
            if bundles := [tenant.bundle for tenant in tenants if tenant and tenant.bundle]:
                plainly(functools.partial(work, streamer, bundles))


def make_plain(tensors: list[torch.Tensor], is_for_good: bool) -> None:
    storages = [storage for tensor in tensors for storage in guards.storages_of(tensor)]
    left = pin(set(filter(None, map(store_of, storages))), is_for_good)
    for storage in storages:
        if store_of(storage) in left:
            homes.open_at_home(storage)
    for tensor in tensors:
        if not any(map(guards.is_stowed, guards.storages_of(tensor))):
            guards.unguard(tensor)


def pin(stores: set[Store], is_for_good: bool) -> set[Store]:
    """Returns those that have no bundle."""

    def pin_own(streamer: Streamer, bundles: list[Bundle]) -> None:
        for bundle in bundles:
            streamer.make_plain(bundle, bundles, is_for_good)
            left.discard(bundle.store)

    left = set(stores)
    with_bundles(stores, pin_own)
    with _lock:
        for store in left:
            if store.plain is None:
                errand.run(store.pin, False)
    return left


def send_home(store: Store) -> None:
    """The rest of its layer's call reads it at home."""

    def close(streamer: Streamer, bundles: list[Bundle]) -> None:
        streamer.make_plain(bundles[0])
        streamer.close(bundles[0])

    with_bundles([store], close)


def host_view(storage: torch.UntypedStorage, layout: layouts.Layout) -> torch.Tensor | None:
    """A view of the same bytes as a tensor of the host, if they are at home. Packed ones are unpacked."""

    def look(streamer: Streamer | None, bundles: list[Bundle]) -> None:
        if not views and (home := homes.home(storage)):
            if home.store.plain is None:
                if streamer:
                    streamer.close(bundles[0])
                    streamer.housing.is_unsettled = True
                errand.run(home.store.expose, home.number)
            views.append(view := layout.over(home.store.host_storages[home.number]))
            home.store.host_views[id(view)] = view

    views: list[torch.Tensor] = []
    with_bundles([store_of(storage)], look)
    with _lock:
        plainly(lambda: look(None, []))
    return views[0] if views else None
