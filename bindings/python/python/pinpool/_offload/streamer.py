"""Having each layer's weights mirrored for its call, and starting on the next ones in time.

A layer that gets no mirror reads its weights at home, for which stowed ones are made plain.
"""

import dataclasses
import functools
import os
import sys
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from .._pytorch import private
from .._pytorch.private.storages import plainly
from .homes import Bundle
from .housing import Housing
from .link import Link, Mirror
from .order import Order
from .watch import Tripwire, Users

# A thread stops waiting for its turn if the model has made no step for this many seconds.
_STALLED = 1.0
# The thread that has most recently started a streamed layer, of any model.
latest_thread = [0]


@dataclasses.dataclass(eq=False)
class Stage:
    """What a layer needs. `key` stands for its module, and `number` is its position in the model."""

    key: Hashable
    number: int
    bundles: list[Bundle]
    is_expert: bool

    @functools.cached_property
    def is_in_place(self) -> bool:
        """Whether a call with few tokens needs no mirror."""
        return self.is_expert and all(bundle.is_plain for bundle in self.bundles)


@dataclasses.dataclass(eq=False)
class Visit:
    """A call that is under way, or the part of a backward pass that belongs to one."""

    thread: int = dataclasses.field(default_factory=threading.get_ident)
    stage: Stage | None = None
    bundles: list[Bundle] = dataclasses.field(default_factory=list)
    # If autograd is recording, the number of its next node, and how many tensors had each bundle's storages.
    first_node: int = 0
    users: dict[Bundle, int] = dataclasses.field(default_factory=dict)
    takes_turn: bool = False
    # Whether nothing is fetched past its end.
    is_scope: bool = False


@dataclasses.dataclass
class Figures:
    staying: int = 0
    mirrored: int = 0
    peak: int = 0
    uploaded: int = 0


class Streamer:
    """All its state follows from `visits`, so after Ctrl-C at any point `tidy` puts it right."""

    def __init__(self, link: Link, housing: Housing, figures: Figures) -> None:
        self.link, self.housing, self.figures, self.room = link, housing, figures, 0
        self.stages: dict[Hashable, Stage] = {}
        # It has the model's weights, so it must die with the model.
        self.has_changed: Callable[[], bool] = bool
        self.lock = threading.RLock()
        self.turn = threading.Condition(self.lock)
        self.visits: dict[Visit, None] = {}
        self.mirrors: dict[Bundle, Mirror] = {}
        self.tripwires: dict[Bundle, Tripwire] = {}
        self.users: dict[Bundle, Users] = {}
        self.expected: list[Bundle] = []
        self.steps = 0
        # Whether the link had nothing left to do when the latest stowed layer's work ended.
        self.is_link_ahead = False
        # Whether the latest router had so many tokens that its experts are mirrored. Each way has its order.
        self.is_crowded = False
        self.orders = {False: Order(), True: Order()}
        # Where a backward pass is: in a layer, and perhaps in experts inside it.
        self.cursors: dict[bool, Visit] = {}
        self.backward_turn: object = None
        # The position of the layer that was called last, if no call of the model enclosed that.
        self.last_bare = sys.maxsize
        _all[self] = None

    def assign(self, stages: list[Stage], firsts: dict[Hashable, list[Stage]], room: int) -> None:
        """`firsts` has the stages below each scope. No mirror may be left."""
        self.stages, self.room = {stage.key: stage for stage in stages}, room
        self.users = {bundle: Users(bundle) for stage in stages for bundle in stage.bundles}
        for is_crowded, order in self.orders.items():
            keys = [stage.key for stage in stages if is_crowded or not stage.is_in_place]
            order.guesses = {(key, False): (after, False) for key, after in zip(keys, keys[1:], strict=False)}
            order.guesses |= {(after, True): (key, True) for key, after in zip(keys, keys[1:], strict=False)}
            for scope, below in {None: stages, **firsts}.items():
                first = next((stage.key for stage in below if is_crowded or not stage.is_in_place), None)
                order.guesses[scope and (scope, None)] = first and (first, False)

    def wait_for_turn(self) -> None:
        """Threads take turns at a model, whose budget has room for one. The holder may be waiting for us."""
        steps = -1
        while steps != self.steps and any(
            it.takes_turn and it.thread != threading.get_ident() for it in self.visits
        ):
            steps = self.steps
            if self.turn.wait(_STALLED):
                steps = -1

    def open_scope(self, visit: Visit, key: Hashable) -> None:
        if not any(each.is_scope or each.stage for each in self.visits):
            visit.is_scope = True
            self.orders[self.is_crowded].note((key, None))
            self.look_ahead(None)

    def hold(self, visit: Visit, stage: Stage, is_backward: bool) -> None:
        self.steps += 1
        latest_thread[0] = visit.thread
        was_foreseen = self.orders[self.is_crowded].note((stage.key, is_backward))
        for bundle in stage.bundles:
            if bundle in self.tripwires and not self.tripwires[bundle].check()():
                self.close(bundle)
        visit.stage, visit.bundles = stage, stage.bundles
        if self.lack(stage.bundles):
            self.expected = []
        self.tidy()
        for bundle in filter(self.can_mirror, stage.bundles):
            if not self.lack([bundle]):
                self.fetch(bundle)
        if is_backward or any(each.is_scope for each in self.visits):
            self.look_ahead(None)
        elif was_foreseen:
            self.look_ahead(stage)
        for bundle in filter(self.mirrors.__contains__, stage.bundles):
            tripwire = self.tripwires.get(bundle)
            # If another thread has just used the weights, this call reads them at home.
            if not self.mirrors[bundle].engage(tripwire.check() if tripwire else bool):
                self.close(bundle)
            self.stop_watching(bundle)
        for bundle in stage.bundles:
            if bundle not in self.mirrors:
                self.make_plain(bundle)

    def hold_for_backward(self, stage: Stage) -> None:
        """Autograd runs a layer's nodes together, so they are done when those of another start."""
        if not self.cursors:
            private.after_backward_pass(callback := functools.partial(self.end_backward, turn := object()))
            # A pass that raises calls nothing, but does drop its callbacks.
            weakref.finalize(callback, self.end_backward, turn)
            self.backward_turn = turn
        if (cursor := self.cursors.get(stage.is_expert)) and cursor.stage is stage:
            return
        for level in {True, stage.is_expert} & self.cursors.keys():
            self.visits.pop(self.cursors[level], None)
        self.cursors.pop(True, None)
        visit = self.cursors[stage.is_expert] = Visit()
        self.visits[visit] = None
        self.hold(visit, stage, True)

    def end_backward(self, turn: object = None) -> None:
        with self.lock:
            if self.cursors and turn in (None, self.backward_turn):
                for visit in self.cursors.values():
                    self.visits.pop(visit, None)
                self.orders[self.is_crowded].note(None)
                self.expected = []
                plainly(self.tidy)
                self.cursors.clear()

    def leave(self, visit: Visit) -> None:
        with self.lock:
            self.visits.pop(visit, None)
            if visit.is_scope:
                self.orders[self.is_crowded].note(None)
                self.expected = []
            plainly(self.tidy)
            if visit.takes_turn:
                self.turn.notify_all()

    def lack(self, bundles: list[Bundle]) -> bool:
        return _size({*self.mirrors, *bundles}) > self.room

    def look_ahead(self, bare: Stage | None) -> None:
        """For a `bare` call of a layer, which no call of the model encloses, it never goes round to the
        start.
        """
        wanted = dict.fromkeys(bundle for visit in self.visits for bundle in visit.bundles)
        expected: dict[Bundle, None] = {}
        in_use, worthwhile = _size(wanted), 0
        step: Any
        for step in self.orders[self.is_crowded].ahead():
            stage = self.stages.get(step[0])
            if not stage or step[1] is None or bare and not step[1] and stage.number <= bare.number:
                break
            if _size({*wanted, *expected, *stage.bundles}) > self.room:
                break
            if not all(map(self.can_watch, stage.bundles)):
                break
            # As many bytes as are in use keep the link busy. Only a larger layer gains from an earlier start.
            gains = _size(expected.keys() - wanted.keys()) < in_use or _size(stage.bundles) > in_use
            expected |= dict.fromkeys(stage.bundles)
            if gains or any(bundle in self.mirrors for bundle in stage.bundles):
                worthwhile = len(expected)
        self.expected = list(expected)[:worthwhile]
        self.tidy()
        for bundle in (it for it in self.expected if it not in self.mirrors and it not in wanted):
            self.fetch(bundle)

    def watch(self, bundle: Bundle) -> None:
        self.tripwires[bundle] = Tripwire(bundle)
        self.tripwires[bundle].set()

    def stop_watching(self, bundle: Bundle) -> None:
        if bundle in self.tripwires:
            self.tripwires[bundle].clear()
            del self.tripwires[bundle]

    def fetch(self, bundle: Bundle) -> None:
        if bundle not in self.mirrors:
            self.watch(bundle)
            # An operation that started before the tripwire was set must end before the upload.
            if not self.users[bundle].are_gone():
                return self.stop_watching(bundle)
            self.mirrors[bundle] = Mirror(bundle, self.link)
            self.count()
            self.figures.uploaded += bundle.size
            self.mirrors[bundle].upload()

    def tidy(self) -> None:
        """Releases the mirrors that no visit has, and closes those that none is expected to."""
        wanted = {bundle for visit in self.visits for bundle in visit.bundles}
        for bundle in [bundle for bundle in self.mirrors | self.tripwires if bundle not in wanted]:
            mirror = self.mirrors.get(bundle)
            if mirror and mirror.switch.is_engaged:
                self.stop_watching(bundle)
                bundle.take_up_rebound()
                self.put_away(mirror)
                if bundle in self.expected and self.can_watch(bundle):
                    self.watch(bundle)
                self.users[bundle].when_gone(mirror.release)
                if bundle.store.has_host_views():
                    self.link.current().synchronize()
            if not (mirror and mirror.is_uploaded and bundle in self.expected and bundle in self.tripwires):
                self.close(bundle)
        self.count()

    def allow_views(self, counts: Mapping[Bundle, float]) -> None:
        """Autograd has this many new views of each, which it uses only while the bundle is mirrored."""
        for bundle, count in counts.items():
            if mirror := self.mirrors.get(bundle):
                mirror.most_users += count

    def put_away(self, mirror: Mirror) -> None:
        """A stowed bundle has no home to write to, so the host waits to hear whether it needs one."""
        if (bundle := mirror.bundle).is_plain:
            return
        # An operation that has passed the guards must end before the storages are shut.
        bundle.guard()
        self.users[bundle].when_gone(lambda is_safe: is_safe())
        bundle.shut()
        self.users[bundle].when_gone(mirror.examine)
        following = next(map(self.mirrors.get, self.expected), None)
        # This keeps the GPU at work until the next layer's kernels are queued. But the upload after that one
        # then waits for the unpacking.
        if following and following.packed and following.is_uploaded and self.is_link_ahead:
            following.prepare()
        is_written = mirror.is_written()
        self.is_link_ahead = self.link.is_idle()
        if is_written or bundle.unknown_users() > mirror.most_users or not bundle.has_its_leaves():
            self.make_plain(bundle)
        else:
            mirror.switch.leave()

    def make_plain(self, bundle: Bundle, operands: Iterable[Bundle] = (), is_for_good: bool = False) -> None:
        bundle.store.is_fixed |= is_for_good or self.link.is_capturing()
        if not bundle.is_plain:
            if (mirror := self.mirrors.get(bundle)) and not mirror.switch.is_engaged:
                self.close(bundle)
            busy = {*operands, *self.mirrors, *(each for visit in self.visits for each in visit.bundles)}
            engaged = self.mirrors[bundle].switch if bundle in self.mirrors else None
            self.housing.make_plain(bundle, engaged, None if self.link.is_capturing() else busy)

    def can_watch(self, bundle: Bundle) -> bool:
        """The tripwire does not see the program's own views. Those in autograd's graphs are only read."""
        is_seen = bool(self.cursors) or not (bundle.is_plain and bundle.is_aliased())
        return is_seen and not (bundle.store.has_host_views() or bundle.store.is_claimed())

    def can_mirror(self, bundle: Bundle) -> bool:
        """Nothing tells of a use through an unknown host view, or of another thread's through any view."""
        is_shared = bundle.is_plain and not self.cursors and _has_other_threads() and bundle.is_aliased()
        return not (is_shared or bundle.store.has_unknown_host_views() or bundle.store.is_claimed())

    def close(self, bundle: Bundle) -> None:
        if bundle in self.mirrors:
            if self.mirrors[bundle].switch.is_engaged:
                self.put_away(self.mirrors[bundle])
                self.users[bundle].when_gone(self.mirrors[bundle].release)
            self.mirrors[bundle].close()
            del self.mirrors[bundle]
        self.stop_watching(bundle)

    def count(self) -> None:
        self.figures.mirrored = _size(self.mirrors)
        self.figures.peak = max(self.figures.peak, self.figures.staying + self.figures.mirrored)

    def clear(self) -> None:
        """It is for when no call is under way."""
        self.end_backward()
        self.expected = []
        plainly(self.tidy)

    def reset(self, has_changed: bool) -> None:
        """Lets go of every leaf, since one that the program has replaced would count as its alias."""
        self.clear()
        self.has_changed = lambda: has_changed
        self.assign([], {}, 0)
        for bundle in self.housing.bundles():
            bundle.adopt([])

    def __del__(self) -> None:
        if not sys.is_finalizing() and self.link.process == os.getpid():
            self.clear()


def _has_other_threads() -> bool:
    return len(sys._current_frames()) > 1


def _size(bundles: Iterable[Bundle]) -> int:
    return sum(bundle.size for bundle in bundles)


_all: "weakref.WeakKeyDictionary[Streamer, None]" = weakref.WeakKeyDictionary()


def streamers() -> list[Streamer]:
    """Unlike a loop over a weak set, this is safe while another thread adds one."""
    return [streamer for each in _all.keyrefs() if (streamer := each())]


# Dropping an event is a CUDA call, which a forked child must not make. So it keeps what it inherits.
_inherited: list[object] = []
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: _inherited.extend((it.mirrors, it.link) for it in streamers()))
