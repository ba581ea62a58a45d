"""Learning the order in which a program goes through its layers."""

from collections.abc import Hashable, Iterator

# Looking further ahead would cost more than a small layer's copy does.
_FURTHEST = 8


class Order:
    """Which step came next the last time, after the same two or else after the same one. None is an end."""

    def __init__(self) -> None:
        self.guesses: dict[Hashable, Hashable] = {}
        self.learnt: dict[tuple[Hashable, ...], Hashable] = {}
        self.before: Hashable = None
        self.last: Hashable = None

    def after(self, before: Hashable, last: Hashable) -> Hashable:
        return self.learnt.get((before, last), self.learnt.get((last,), self.guesses.get(last)))

    def note(self, step: Hashable) -> bool:
        """Returns whether the step was foreseen."""
        if step == self.last:
            return True
        was_foreseen = step == self.after(self.before, self.last)
        # A program with no fixed order would fill this with every pair of layers.
        if len(self.learnt) > 8 * len(self.guesses) + 64:
            self.learnt.clear()
        self.learnt[self.last,] = self.learnt[self.before, self.last] = step
        self.before, self.last = self.last, step
        return was_foreseen

    def ahead(self) -> Iterator[Hashable]:
        before, last = self.before, self.last
        for _ in range(_FURTHEST):
            before, last = last, self.after(before, last)
            if last is None:
                return
            yield last
