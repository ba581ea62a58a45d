"""Choosing which weights live on the device. It knows only sizes.

A weight is chosen by itself, and not with its whole layer. When every layer keeps a part, the link has the
same work for each, and the two mirrors that it needs are smaller.
"""

import bisect
import dataclasses
import enum
import heapq
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterable


class Kind(enum.Enum):
    # All of it is read in each call of its layer.
    DENSE = enum.auto()
    # A call with few tokens reads a small part, in place. One with many has it mirrored.
    EXPERTS = enum.auto()
    # It is always read in place.
    TABLE = enum.auto()
    # No layer has it, so it can only be read in place, though all of it may be needed.
    LOOSE = enum.auto()


@dataclasses.dataclass(eq=False)
class Item:
    size: int
    kind: Kind
    # The layers whose calls need it.
    layers: frozenset[Hashable]
    part: int = 0
    is_trainable: bool = False
    can_move: bool = True


class _Loads:
    """The bytes that each layer streams."""

    def __init__(self, items: Iterable[Item]) -> None:
        self.of: Counter[Hashable] = Counter()
        for item in items:
            self.of.update(dict.fromkeys(item.layers, item.size))
        self.sorted = sorted(self.of.values())

    def add(self, item: Item, sign: int) -> None:
        for layer in item.layers:
            del self.sorted[bisect.bisect_left(self.sorted, self.of[layer])]
            self.of[layer] += sign * item.size
            bisect.insort(self.sorted, self.of[layer])

    def largest(self, count: int) -> int:
        return sum(self.sorted[-count:])


class Plan:
    """It starts with everything streamed. `parts` has the parts of a pipeline, the most used first."""

    def __init__(self, items: list[Item], parts: list[int]) -> None:
        self.items, self.resident, self.spent = items, set[Item](), 0
        self.dense = {part: _Loads(it for it in self.of(Kind.DENSE) if it.part == part) for part in parts}
        self.experts = _Loads(self.of(Kind.EXPERTS))
        self.total = sum(item.size for item in items)
        self.trainable = [item for item in items if item.is_trainable]

    def of(self, kind: Kind) -> list[Item]:
        return [item for item in self.items if item.kind == kind]

    def least(self) -> int:
        """Room for the largest layer."""
        return max(loads.largest(1) for loads in self.dense.values())

    def overlapping(self) -> int:
        """Room for two layers of the most used part that streams, and for one of any other."""
        return max(self.least(), next(filter(None, (it.largest(2) for it in self.dense.values())), 0))

    def small(self) -> list[Item]:
        """The layers and tables that are so small that one between two others would only stall the link."""
        sizes = {it: max(self.dense[it.part].of[each] for each in it.layers) for it in self.of(Kind.DENSE)}
        sizes |= {item: item.size for item in self.of(Kind.TABLE)}
        most, chosen = self.least() // 4, []
        left = most
        for item in sorted(sizes, key=sizes.__getitem__):
            if item not in self.resident and sizes[item] <= most and (left := left - item.size) >= 0:
                chosen.append(item)
        return chosen

    def keep(self, items: list[Item], sign: int = 1) -> None:
        for item in (item for item in items if item.can_move and (item in self.resident) != (sign > 0)):
            self.resident ^= {item}
            self.spent += sign * item.size
            if item.kind in (Kind.DENSE, Kind.EXPERTS):
                (self.experts if item.kind == Kind.EXPERTS else self.dense[item.part]).add(item, -sign)

    def usual(self) -> int:
        """Keeps only what it must for speed, and returns the room that this plan takes."""
        # A model in which most weights are trainable is usually only run, and must still stream.
        if sum(item.size for item in self.trainable) <= self.total // 4:
            self.keep(self.trainable)
        self.keep(self.of(Kind.LOOSE) + self.small())
        return self.spent + max(it.largest(2) for it in self.dense.values()) + self.experts.largest(2)

    def fill(self, room: int) -> None:
        """Spends the room on what is trained, then on what every call reads, and last on what few do."""
        if self.total <= room:
            return self.keep(self.items)

        def try_to_keep(items: list[Item], needs: Callable[[], int]) -> None:
            items = [item for item in items if item not in self.resident]
            self.keep(items)
            if self.spent + needs() > room:
                self.keep(items, -1)

        def level(items: list[Item], loads: _Loads, needs: Callable[[], int]) -> None:
            """Always takes from the layer that streams most."""
            waiting = defaultdict(list)
            for item in sorted(items, key=lambda item: item.size):
                waiting[max(item.layers, key=loads.of.__getitem__)].append(item)
            heap = sorted((-loads.of[layer], number, layer) for number, layer in enumerate(waiting))
            while heap:
                _, number, layer = heapq.heappop(heap)
                try_to_keep([waiting[layer].pop()], needs)
                if waiting[layer]:
                    heapq.heappush(heap, (-loads.of[layer], number, layer))

        try_to_keep(self.trainable, self.least)
        for item in self.of(Kind.LOOSE) + self.small():
            try_to_keep([item], self.overlapping)
        try_to_keep(self.of(Kind.DENSE), lambda: 0)
        # Dense layers that must stream anyway leave room for one layer's experts, for long prompts.
        spare = self.experts.largest(1) if self.experts.largest(1) <= room // 2 else 0
        for part, loads in self.dense.items():
            own = [item for item in self.of(Kind.DENSE) if item.part == part]
            try_to_keep(own, lambda: self.overlapping() + spare)
            level(own, loads, lambda: self.overlapping() + spare)
        level(self.of(Kind.EXPERTS), self.experts, lambda: self.overlapping() + self.experts.largest(2))
        for item in self.of(Kind.TABLE):
            try_to_keep([item], lambda: self.overlapping() + self.experts.largest(2))


class Ranking:
    """The parts of a pipeline, the most used first."""

    def __init__(self, count: int) -> None:
        self.parts, self.calls = list(range(count)), [0.0] * count

    def note(self, part: int) -> None:
        """Moving weights is slow, so a part passes another only when it is called twice as often."""
        self.calls = [calls * 0.99 + (each == part) for each, calls in enumerate(self.calls)]
        at = self.parts.index(part)
        if at and self.calls[part] > 2 * self.calls[self.parts[at - 1]] + 2:
            self.parts[at - 1 : at + 1] = part, self.parts[at - 1]
