"""Work on a thread of its own, where no mode of the program's holds, and which Ctrl-C does not cut short.

An executor would refuse it once the program's main thread has ended.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait

Work = Callable[[], object]


def start(work: Work) -> "Future[object]":
    _start(work, future := Future[object]())
    return future


def run(*works: Work) -> None:
    """Does them side by side. If this raises, each has ended or will never start."""
    futures = [Future[object]() for _ in works]
    try:
        for work, future in zip(works, futures, strict=True):
            _start(work, future)
        for future in futures:
            future.result()
    finally:
        wait([future for future in futures if not future.cancel()])


def _start(work: Work, future: "Future[object]") -> None:
    def do() -> None:
        try:
            if future.set_running_or_notify_cancel():
                # What the work has a name for must be gone before its caller goes on.
                future.set_result(waiting.pop()())
        except BaseException as error:
            future.set_exception(error)

    waiting = [work]
    threading.Thread(target=do, name="pinpool-offload").start()
