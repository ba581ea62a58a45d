"""The streams on which the program could queue a use of a weight, in any of its threads.

Such work needs no order with a resident model. But here it has whichever address the weight has at that
moment, so each change of that address is ordered with all of these streams.
"""

import functools
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from .._pytorch.once import once
from .._pytorch.private import current_stream
from . import threads


class Streams:
    """With `lock` held, no thread changes its stream."""

    def __init__(self, device: torch.device) -> None:
        self.device, self.lock, self.is_started = device, threading.RLock(), False
        # The default stream counts as current at all times, and the others by their threads.
        self.standing: list[Any] = []
        self.current: dict[int, Any] = {}
        # For each stream that is current no longer, the end of its work.
        self.left: dict[Any, Any] = {}
        # The latest change of an address.
        self.latest: Any = None

    def start(self) -> None:
        if self.device.type != "cuda" or self.is_started:
            return
        self.standing = [torch.cuda.default_stream(self.device)]
        _all[self] = None
        _listen()
        self.enter()
        for thread in threads.others():
            threads.ask(thread, "stream", _enter)
        self.is_started = True

    def enter(self) -> None:
        stream = torch.cuda.current_stream(self.device)
        # What is being captured does not run yet, and has the weights' lasting addresses.
        if stream not in self.standing and not torch.cuda.is_current_stream_capturing():
            with self.lock:
                self.current[threading.get_ident()] = stream
                if self.latest:
                    stream.wait_event(self.latest)

    def leave(self, thread: int) -> None:
        with self.lock:
            if thread in self.current and not torch.cuda.is_current_stream_capturing():
                self.left[self.current[thread]] = self.current[thread].record_event()
            self.current.pop(thread, None)

    def gather(self, stream: Any) -> list[Any]:
        """Has the caller's stream wait for those that were left, and returns the others that are current."""
        with self.lock:
            for thread in self.current.keys() - {threading.get_ident(), *threads.others()}:
                self.leave(thread)
            for event in self.left.values():
                stream.wait_event(event)
            self.left = {}
            return [each for each in (*self.standing, *self.current.values()) if each != stream]


_all: "weakref.WeakKeyDictionary[Streams, None]" = weakref.WeakKeyDictionary()


def _tell_all(work: Callable[[Streams], None]) -> None:
    for each in _all.keyrefs():
        if streams := each():
            work(streams)


_enter = functools.partial(_tell_all, Streams.enter)
_leave = functools.partial(_tell_all, lambda streams: streams.leave(threading.get_ident()))


@once
def _listen() -> None:
    current_stream.around_each_change(_leave, _enter)
