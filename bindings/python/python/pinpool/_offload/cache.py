"""Which blocks are on the device, and getting the next ones there in time."""

import itertools
from collections import Counter, OrderedDict
from collections.abc import Iterator

import torch

from .._pools.pool import note_use
from .blocks import Block, Need, plainly

# Looking further ahead would cost more than a small block's copy does.
_FURTHEST = 16


class Order:
    """Which need came next the last time, after the same two or else after the same one."""

    def __init__(self, needs: list[Need]) -> None:
        self.after: dict[tuple[Need, ...], Need] = {
            (first,): second for first, second in itertools.pairwise(needs + needs[:1])
        }
        self.before: Need = ()
        self.last: Need = ()

    def note(self, need: Need) -> None:
        if need != self.last:
            self.after[self.last,] = self.after[self.before, self.last] = need
            self.before, self.last = self.last, need

    def ahead(self, horizon: int) -> list[Block]:
        """The blocks that are expected next, up to the need with which they reach `horizon` bytes."""
        before, last, blocks = self.before, self.last, {}
        for _ in range(_FURTHEST):
            before, last = last, self.after.get((before, last)) or self.after.get((last,), ())
            blocks.update(dict.fromkeys(last))
            horizon -= sum(block.size for block in last)
            if horizon <= 0 or not last:
                break
        return list(blocks)


class Copy:
    """A block on the device, in memory of PyTorch's. A view that outlives it keeps its values."""

    ready: torch.cuda.Event | None = None

    def __init__(self, block: Block, device: torch.device, link: torch.cuda.Stream | None) -> None:
        self.version = block.version()
        self.memory = torch.empty(block.size, dtype=torch.uint8, device=device)
        if link is None:
            self.memory.copy_(block.host)
            return
        # Work that is queued on the stream that allocates may still be using this memory.
        self.stream = torch.cuda.current_stream(device)
        link.wait_stream(self.stream)
        try:
            with link:
                self.memory.copy_(block.host, non_blocking=True)
            self.ready = link.record_event()
            note_use(block.host, link)
        except BaseException:
            link.synchronize()
            raise

    def hold_back(self) -> None:
        """Makes the current stream wait for the bytes."""
        if self.ready:
            stream = torch.cuda.current_stream(self.memory.device)
            stream.wait_event(self.ready)
            if stream != self.stream:
                self.memory.record_stream(stream)

    def prepare_to_drop(self) -> None:
        """If nothing has used it, its upload may still run when PyTorch gives the memory to other work."""
        if self.ready:
            self.stream.wait_event(self.ready)


class Cache:
    """Keeps at most `room` bytes of blocks on the device, unless more than that are held at once.

    A model goes round its blocks, so the one that was used last is the one to evict: it is needed latest.
    """

    def __init__(self, device: torch.device, room: int, needs: list[Need]) -> None:
        self.device, self.room, self.order = device, room, Order(needs)
        self.horizon = max((sum(block.size for block in need) for need in needs), default=0) // 2
        # In the order of their last uses. One that is fetched ahead starts as the oldest.
        self.copies: OrderedDict[Block, Copy] = OrderedDict()
        self.link = torch.cuda.Stream(device) if device.type == "cuda" else None
        self.held: set[Block] = set()
        self.used_at: Counter[Block] = Counter()
        self.clock = self.size = self.peak = self.uploaded = 0
        # The uploads that queued work reads, and that may not have ended.
        self.unsettled: set[torch.cuda.Event] = set()
        # The blocks of which the program may have ordinary views, and so may write without a trace.
        self.handed_out: set[Block] = set()

    def hold(self, need: Need, outer: set[Block]) -> None:
        """Has these blocks on the device for work on the current stream, and starts on the next ones.

        `outer` has the blocks of the work that this is a part of, which must stay.
        """
        self.order.note(need)
        self.held = outer.union(need)
        for block in set(need) - outer:
            if block in self.copies and self.copies[block].version != block.version():
                self.evict(block)
        for block in need:
            if block not in self.copies:
                self.fetch(block, [], is_needed=True)
            self.clock += 1
            self.used_at[block] = self.clock
            self.copies.move_to_end(block)
            self.copies[block].hold_back()
            self.unsettled.update(filter(None, [self.copies[block].ready]))
        ahead = self.order.ahead(self.horizon)
        for position, block in enumerate(ahead):
            if block not in self.copies and not self.fetch(block, ahead[:position], is_needed=False):
                break

    def wait_for_uploads(self) -> None:
        """Waits until no queued work depends on the host's copy, which the program may then change."""
        while self.unsettled:
            self.unsettled.pop().synchronize()

    def settle(self) -> None:
        """Ends a call. A block that the program can still write unseen is fetched anew for the next."""
        self.wait_for_uploads()
        for block in list(self.handed_out):
            if any(extent.has_views() for extent in block.extents):
                block.handouts += 1
            else:
                self.handed_out.remove(block)

    def trim(self) -> None:
        """Goes back within the room, after work that needed more at once."""
        while self.size > self.room:
            self.evict(next(reversed(self.copies)))

    def recount(self) -> None:
        self.size = sum(block.size for block in self.copies)

    def fetch(self, block: Block, sooner: list[Block], is_needed: bool) -> bool:
        victims: dict[Block, None] = {}
        candidates, lacking = self.victims(block, sooner), self.size + block.size - self.room
        while lacking > 0 and (victim := next(candidates, None)):
            if victim not in victims:
                victims[victim] = None
                lacking -= victim.size
        if lacking > 0 and not is_needed:
            return False
        # A small block is spared if the larger ones that go have made room for it.
        for victim in reversed(victims):
            if lacking + victim.size <= 0:
                lacking += victim.size
            else:
                self.evict(victim)
        self.copies[block] = plainly(lambda: Copy(block, self.device, self.link))
        self.copies.move_to_end(block, last=False)
        self.size, self.uploaded = self.size + block.size, self.uploaded + block.size
        self.peak = max(self.peak, self.size)
        return True

    def victims(self, wanted: Block, sooner: list[Block]) -> Iterator[Block]:
        """First those that a whole round has passed by, and then the most recently used."""

        def can_go(block: Block) -> bool:
            return block not in self.held and block not in sooner

        def is_passed_by(block: Block) -> bool:
            return self.used_at[block] < self.used_at[wanted]

        yield from itertools.takewhile(is_passed_by, filter(can_go, self.copies))
        yield from filter(can_go, reversed(self.copies))

    def clear(self) -> None:
        """Forgets every block, so that none keeps the host's copy alive."""
        self.wait_for_uploads()
        while self.copies:
            self.evict(next(iter(self.copies)))
        for table in (self.held, self.used_at, self.handed_out):
            table.clear()
        self.order = Order([])

    def evict(self, block: Block) -> None:
        self.copies[block].prepare_to_drop()
        del self.copies[block]
        self.size -= block.size

    def __del__(self) -> None:
        for copy in self.copies.values():
            copy.prepare_to_drop()
