"""Having another of the program's threads run a function between two of its steps."""

import functools
import os
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from .._pytorch import private


def others() -> dict[int, types.FrameType]:
    """The innermost frame of each."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


class _Requests:
    """Python's hooks for debuggers tell of a thread's next step in the code that it was seen in."""

    def __init__(self, monitoring: Any, tool: int) -> None:
        self.monitoring, self.tool = monitoring, tool
        self.forget()
        self.codes: set[types.CodeType] = set()
        monitoring.use_tool_id(tool, "pinpool")
        private.skip_frame(_Requests.step)
        for event in (monitoring.events.INSTRUCTION, monitoring.events.PY_UNWIND):
            monitoring.register_callback(tool, event, self.step)
        self.answer_uncompiled = torch.compiler.disable(self.answer)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.lock = threading.RLock()
        self.waiting: dict[int, tuple[types.CodeType, dict[str, Callable[[], object]]]] = {}

    def add(self, thread: int, purpose: str, work: Callable[[], object]) -> None:
        with self.lock:
            works, code = self.waiting.get(thread, (None, {}))[1] | {purpose: work}, None
            # A thread that moves before the hook is set might never come back to that code.
            while (now := _code_of(thread)) and now is not code:
                self.waiting[thread] = (code := now), works
                self.set_hooks()

    def set_hooks(self) -> None:
        living, events = set(sys._current_frames()), self.monitoring.events
        self.waiting = {thread: request for thread, request in self.waiting.items() if thread in living}
        wanted = {code for code, _ in self.waiting.values()}
        self.codes |= wanted
        for code in self.codes:
            self.monitoring.set_local_events(self.tool, code, events.INSTRUCTION * (code in wanted))
        self.monitoring.set_events(self.tool, events.PY_UNWIND * bool(wanted))
        self.codes = wanted

    def step(self, code: types.CodeType, *_: object) -> None:
        if (request := self.waiting.get(threading.get_ident())) and request[0] is code:
            self.answer_uncompiled()

    def answer(self) -> None:
        with self.lock:
            _, works = self.waiting.pop(threading.get_ident())
            self.set_hooks()
        for work in works.values():
            work()


def _code_of(thread: int) -> types.CodeType | None:
    """What it is running. If that is an earlier request, it is what it will go back to."""
    found = frame = others().get(thread)
    while frame:
        if frame.f_code is _Requests.step.__code__:
            found = frame.f_back
        frame = frame.f_back
    return found and found.f_code


@functools.cache
def _requests() -> _Requests | None:
    """Two of the tools' numbers have no set use."""
    monitoring = getattr(sys, "monitoring", None)
    free = [tool for tool in (4, 3) if monitoring and not monitoring.get_tool(tool)]
    return _Requests(monitoring, free[0]) if free else None


def ask(thread: int, purpose: str, work: Callable[[], object]) -> bool:
    """Has another thread do this before its next step, in place of earlier work for the same purpose.

    Returns False if this Python cannot do that.
    """
    if requests := _requests():
        requests.add(thread, purpose, work)
    return bool(requests)
