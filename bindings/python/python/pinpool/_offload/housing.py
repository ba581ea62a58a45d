"""Choosing which streamed weights are pinned, which of those are packed, and which stay where they are."""

import contextlib
import dataclasses
import enum
import functools
import math
import time
from collections.abc import Callable, Container, Iterator
from typing import Any

import torch

from .. import _native
from .._pools import owner
from .._pytorch import devices
from .._pytorch.private.storages import plainly
from . import errand, homes, stores
from .homes import Bundle
from .mapped import Mappings
from .stores import Store
from .watch import Users
from .weights import Weight

# No data packs to less than this share of its size.
_BEST = 5 / 8
# A bundle that is used outside its layer again and again stays plain for ever more calls, up to this many.
_MOST_PATIENCE = 4096
# A set-up shows its progress once it has taken this many seconds.
_LONG = 2.0


class Form(enum.Enum):
    PLAIN = enum.auto()
    PACKED = enum.auto()
    UNPINNED = enum.auto()


@dataclasses.dataclass(eq=False)
class Tenant:
    """A bundle, or the weights that are to be one."""

    weights: list[Weight]
    size: int
    # How many of its bytes came from files, and so need no memory unless they are pinned.
    in_files: int
    bundle: Bundle | None = None
    is_read_in_place: bool = False
    # That of its part, in a pipeline.
    rank: int = 0
    packed_size: int = 0
    granted: Form = Form.UNPINNED
    # A use outside its layer asks that it be plain until this call, and for this many calls.
    due: float = -math.inf
    patience: int = 0

    @property
    def form(self) -> Form | None:
        if not self.bundle:
            return None
        return (
            Form.PLAIN if self.bundle.is_plain else Form.PACKED if self.bundle.store.packed else Form.UNPINNED
        )

    @property
    def is_fixed(self) -> bool:
        return bool(self.bundle and self.bundle.store.is_fixed)

    @property
    def pinned(self) -> int:
        return self.bundle.store.pinned if self.bundle else 0


class Housing:
    """It is used under the streamer's lock, and changes no bundle that has a mirror."""

    def __init__(self, device: torch.device, budget: int | None, packs: bool) -> None:
        self.device, self.packs, self.calls = device, packs, 0
        # A refusal by the driver lowers `most`. Without a budget, `spare` is what may come out of files.
        self.most: float = math.inf if budget is None else budget
        self.spare = _spare() if budget is None else math.inf
        self.tenants: list[Tenant] = []
        self.by_store: dict[Store, Tenant] = {}
        # Whether some tenant may not have the form that it should.
        self.is_unsettled = False

    def retain(self, keeps: Callable[[Bundle], bool] = bool) -> None:
        """Forgets the tenants that have no bundle, or one that is not to be kept."""
        self.tenants = [tenant for tenant in self.tenants if tenant.bundle and keeps(tenant.bundle)]
        self.by_store = {tenant.bundle.store: tenant for tenant in self.tenants if tenant.bundle}

    def bundles(self) -> list[Bundle]:
        return [tenant.bundle for tenant in self.tenants if tenant.bundle]

    def pinned(self) -> int:
        return sum(tenant.pinned for tenant in self.tenants)

    def limit(self) -> float:
        return min(self.most, self.spare + sum(tenant.size - tenant.in_files for tenant in self.tenants))

    def is_short(self) -> bool:
        return sum(tenant.size for tenant in self.tenants) > self.limit()

    def is_due(self) -> bool:
        """Whether a bundle that a use has taken out of its form should now go back."""
        return self.is_unsettled and any(it.form != it.granted or it.due == self.calls for it in self.tenants)

    def admit(self, weights: list[Weight], mappings: Mappings) -> Tenant:
        in_files = sum(weight.size for weight in weights if homes.is_in_file(weight, mappings))
        self.tenants.append(tenant := Tenant(weights, sum(weight.size for weight in weights), in_files))
        return tenant

    def add(self, weights: list[Weight]) -> None:
        """Houses these in the room that is left, until the next plan."""
        tenant = self.admit(weights, mappings := Mappings())
        room = self.most if self.most == math.inf else self.most - self.pinned()
        try:
            self.run(self.move, tenant, room, False, mappings)
        except MemoryError:
            self.run(self.move, tenant, 0, False, mappings)
        finally:
            if not tenant.bundle:
                self.retain()

    def settle(self, mappings: Mappings, shows_progress: bool = False) -> None:
        """Gives each tenant its form. If that fails, the new ones' weights stay as they were."""
        try:
            with _progress(self.tenants if shows_progress else []) as report:
                while not self.share_out(mappings, report):
                    pass
        finally:
            self.retain()
        # Going round more files than the cache holds would evict each just before its turn.
        in_files = [tenant for tenant in self.tenants if tenant.in_files and tenant.form == Form.UNPINNED]
        room = _spare() if in_files else 0
        for tenant in in_files:
            assert tenant.bundle
            tenant.bundle.store.is_cached = (room := room - tenant.in_files) >= 0

    def share_out(self, mappings: Mappings, report: Callable[[Tenant], None]) -> bool:
        """Returns False if the driver has refused, and so lowered the limit."""
        room, keeps_files = self.limit(), self.is_short()
        self.is_unsettled = True
        try:
            for tenant in sorted(self.tenants, key=self.priority):
                if self.form_for(tenant, room) != tenant.form and self.can_move(tenant):
                    self.run(self.move, tenant, room, keeps_files, mappings)
                    report(tenant)
                # What a packed one takes is known only now.
                tenant.granted = form = self.form_for(tenant, room)
                room -= {Form.PLAIN: tenant.size, Form.PACKED: tenant.packed_size, Form.UNPINNED: 0}[form]
        except MemoryError:
            if not self.most:
                raise
            # This leaves room to stage through, and for one bundle to be made plain.
            self.most = max(
                0, min(self.most - 1, self.pinned() - max(tenant.size for tenant in self.tenants))
            )
            return False
        self.is_unsettled = any(it.form != it.granted or it.due > self.calls for it in self.tenants)
        return True

    def priority(self, tenant: Tenant) -> tuple[object, ...]:
        return (
            not tenant.is_fixed,
            not tenant.is_read_in_place,
            tenant.due <= self.calls or tenant.patience == 1,
            tenant.rank,
            tenant.granted == Form.UNPINNED,
        )

    def form_for(self, tenant: Tenant, room: float) -> Form:
        if tenant.is_fixed:
            return Form.PLAIN
        is_wanted_plain = tenant.is_read_in_place or tenant.due > self.calls
        if self.packs and not is_wanted_plain and tenant.packed_size < tenant.size:
            return Form.PACKED if (tenant.packed_size or _BEST * tenant.size) <= room else Form.UNPINNED
        return Form.PLAIN if tenant.size <= room else Form.UNPINNED

    def can_move(self, tenant: Tenant) -> bool:
        """A plain one is left guarded, and with no other thread in an operation on it."""
        if not (bundle := tenant.bundle):
            return True
        if not bundle.is_plain:
            return not bundle.store.has_host_views()
        if bundle.can_stow():
            bundle.guard()
            return Users(bundle).are_gone() and bundle.can_stow()
        return False

    def run(self, move: Callable[..., None], *arguments: Any) -> None:
        stores.synchronize(self.device)
        errand.run(plainly, functools.partial(move, *arguments))

    def move(self, tenant: Tenant, room: float, keeps_files: bool, mappings: Mappings) -> None:
        def change(store: Store) -> None:
            if self.form_for(tenant, room) == Form.PACKED:
                tenant.packed_size = store.pack(keeps_files)
            if (form := self.form_for(tenant, room)) != Form.PACKED:
                store.pin(keeps_files) if form == Form.PLAIN else store.unpin()

        if tenant.bundle:
            tenant.bundle.change(change)
        else:
            store = Store([homes.part_of(weight, mappings) for weight in tenant.weights], self.device)
            change(store)
            tenant.bundle, tenant.weights = Bundle(tenant.weights, store), []
            self.by_store[store] = tenant

    def make_plain(
        self, bundle: Bundle, engaged: _native.Mirror | None, busy: Container[Bundle] | None
    ) -> None:
        """Those that were made plain earlier give way to it, unless they are `busy`. With None, all are."""
        tenant = self.by_store[bundle.store]
        is_again = self.calls - tenant.due <= tenant.patience
        if tenant.due <= self.calls:
            tenant.patience = min(8 * tenant.patience, _MOST_PATIENCE) if is_again else 1
        tenant.due, self.is_unsettled = self.calls + tenant.patience, True
        others = [
            it
            for it in self.tenants
            if it.pinned and it is not tenant and busy is not None and it.bundle not in busy
        ]
        for other in others:
            is_astray = other.form == Form.PLAIN != other.granted
            if is_astray and self.pinned() - tenant.pinned + tenant.size > self.limit():
                self.unpin(other)
        while True:
            try:
                return errand.run(plainly, lambda: bundle.make_plain(self.is_short(), engaged))
            except MemoryError:
                if not any(self.unpin(other) for other in reversed(others) if other.pinned):
                    raise

    def unpin(self, tenant: Tenant) -> bool:
        if can_move := self.can_move(tenant):
            assert tenant.bundle
            self.is_unsettled = True
            self.run(tenant.bundle.change, Store.unpin)
        return can_move


def _spare() -> float:
    """This rank's share of what is free, less a quarter of all memory or half of what is free."""
    available = _native.available_memory(sum(each["pinned"] for each in owner.stats().values()))
    if available is None:
        return math.inf
    return (available - min(_native.parse_size("25%") or 0, available // 2)) // devices.ranks()


@contextlib.contextmanager
def _progress(tenants: list[Tenant]) -> Iterator[Callable[[Tenant], None]]:
    waiting, total = {id(it): it.size for it in tenants if not it.bundle}, sum(it.size for it in tenants)
    done = total - sum(waiting.values())

    def report(moved: Tenant) -> None:
        nonlocal done
        done += waiting.pop(id(moved), 0)
        if tenants and time.monotonic() - start > _LONG:
            from tqdm.auto import tqdm

            if not bars:
                bar = tqdm(desc="offloading", total=total, initial=done, unit="B", unit_scale=True)
                bars.append(stack.enter_context(bar))
            bars[0].update(done - bars[0].n)

    start, bars = time.monotonic(), list[Any]()
    with contextlib.ExitStack() as stack:
        yield report
