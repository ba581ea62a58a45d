"""Having another of the program's threads run a function between two of its steps."""

import concurrent.futures.thread
import functools
import itertools
import operator
import os
import selectors
import sys
import threading
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import _native
from .._pytorch import private
from .._pytorch.once import once

# Most idle threads wait in one of these, and come back to it. One that is left out costs only time.
_IDLE = {
    *((threading.__file__, name) for name in ("wait", "join", "_wait_for_tstate_lock", "_shutdown")),
    (selectors.__file__, "select"),
    (concurrent.futures.thread.__file__, "_worker"),
}


def others() -> dict[int, types.FrameType]:
    """The innermost frame of each."""
    frames = sys._current_frames()
    del frames[threading.get_ident()]
    return frames


class _Requests:
    """The work that each thread has yet to do, and the code that it was seen in."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.waiting: dict[int, tuple[types.CodeType, dict[str, Callable[[], object]]]] = {}
        private.skip_frame(_Requests.step)
        self.answer_uncompiled = torch.compiler.disable(self.answer)
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self.forget)

    def forget(self) -> None:
        self.lock, self.waiting = threading.RLock(), {}
        self.set_hooks(threading.get_ident())

    def add(self, thread: int, purpose: str, work: Callable[[], object]) -> None:
        with self.lock:
            works, code = self.waiting.get(thread, (None, {}))[1] | {purpose: work}, None
            # A thread that moves before the hook is set might never come back to that code.
            while (now := _frame_of(thread)) and now.f_code is not code:
                self.waiting[thread] = (code := now.f_code), works
                self.set_hooks(thread)
            if not now:
                self.take(thread)

    def take(self, thread: int) -> list[Callable[[], object]]:
        """There may be none by now, since a new thread can hear what was asked of an ended one."""
        with self.lock:
            _, works = self.waiting.pop(thread, (None, {}))
            self.set_hooks(thread)
        return list(works.values())

    def set_hooks(self, thread: int) -> None:
        """Has Python call `step` for this thread if it is waiting, and not otherwise."""
        raise NotImplementedError

    def step(self, *_: object) -> None:
        if threading.get_ident() in self.waiting:
            self.answer_uncompiled()

    def answer(self) -> None:
        for work in self.take(threading.get_ident()):
            work()


class _Monitored(_Requests):
    """From Python 3.12 on, the hooks for debuggers belong to pieces of code.

    A thread may not go back to the code that it was seen in, as when an event loop in C calls other code. So
    every call is watched too, unless the thread is known to be idle.
    """

    def __init__(self, monitoring: Any) -> None:
        # The first two of the tools' numbers have no set use.
        free = [tool for tool in (4, 3, 5, 2, 1, 0) if not monitoring.get_tool(tool)]
        if not free:
            raise RuntimeError("offload needs one of the six tools of sys.monitoring, and all are in use")
        self.monitoring, self.tool, self.codes = monitoring, free[0], set[types.CodeType]()
        self.rounds = itertools.count(1)
        monitoring.use_tool_id(self.tool, "pinpool")
        super().__init__()
        for event in (monitoring.events.INSTRUCTION, monitoring.events.PY_UNWIND):
            monitoring.register_callback(self.tool, event, self.step)

    def set_hooks(self, thread: int) -> None:
        living, monitoring, events = set(sys._current_frames()), self.monitoring, self.monitoring.events
        self.waiting = {each: request for each, request in self.waiting.items() if each in living}
        wanted = {code for code, _ in self.waiting.values()}
        are_idle = all((code.co_filename, code.co_name) in _IDLE for code in wanted)
        entries = [] if are_idle else [events.PY_START, events.PY_RESUME, events.PY_THROW]
        step_once = functools.partial(_native.once_in_each_thread, next(self.rounds), self.step)
        for event in entries:
            monitoring.register_callback(self.tool, event, step_once)
        # Python drops the hooks of instructions when two tools come to share an event, so they are set anew.
        # No thread runs between these steps, since `starmap` runs no Python.
        self.codes |= wanted
        steps = [
            (monitoring.set_events, self.tool, sum(entries) | events.PY_UNWIND * bool(wanted)),
            *((monitoring.set_local_events, self.tool, code, 0) for code in self.codes),
            *((monitoring.set_local_events, self.tool, code, events.INSTRUCTION) for code in wanted),
        ]
        list(itertools.starmap(operator.call, steps))
        self.codes = wanted


class _Traced(_Requests):
    """Before Python 3.12 they belong to threads, and a frame must ask to be heard within a line."""

    def __init__(self) -> None:
        self.frames: dict[int, types.FrameType] = {}
        super().__init__()

    def set_hooks(self, thread: int) -> None:
        if thread in self.waiting:
            # From here on the thread cannot leave its frame unheard.
            _native.interrupt(thread, self.step)
            if (frame := _frame_of(thread)) and not frame.f_trace_opcodes:
                self.frames[thread], frame.f_trace_opcodes = frame, True
        elif frame := self.frames.pop(thread, None):
            frame.f_trace_opcodes = False


def _frame_of(thread: int) -> types.FrameType | None:
    """What it is running. If that is an earlier request, it is what it will go back to."""
    found = frame = others().get(thread)
    while frame:
        if frame.f_code is _Requests.step.__code__:
            found = frame.f_back
        frame = frame.f_back
    return found


@once
def _requests() -> _Requests:
    monitoring = getattr(sys, "monitoring", None)
    return _Monitored(monitoring) if monitoring else _Traced()


def ask(thread: int, purpose: str, work: Callable[[], object]) -> None:
    """Has another thread do this before its next step, in place of earlier work for the same purpose.

    If that thread ends first, a new one that gets its number may do the work.
    """
    _requests().add(thread, purpose, work)
