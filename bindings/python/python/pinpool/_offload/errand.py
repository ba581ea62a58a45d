"""Work on a thread of its own, where no mode of the program's holds, and which Ctrl-C does not cut short.

It uses bare threads and locks, since Ctrl-C can leave those of `threading` and of futures broken.
"""

import _thread
import atexit
import functools
import os
from collections.abc import Callable

Work = Callable[[], object]


class Errand:
    def __init__(self, work: Work) -> None:
        self.work: Work | None = work
        self.error: BaseException | None = None
        self.running, self.unfinished = _thread.allocate_lock(), _thread.allocate_lock()
        self.unfinished.acquire()

    def start(self) -> None:
        _started[self] = os.getpid()
        _thread.start_new_thread(self.do, ())

    def do(self) -> None:
        with self.running:
            try:
                if self.work:
                    self.work()
            except BaseException as error:
                self.error = error
            self.work = None
        _started.pop(self, None)
        self.unfinished.release()

    def wait(self) -> None:
        with self.unfinished:
            pass

    def finish(self) -> None:
        """Waits for the work, and raises what it did."""
        self.wait()
        if self.error:
            raise self.error

    def stop(self) -> None:
        """Afterwards the work has ended, or will never start."""
        with self.running:
            self.work = None


def run(work: Callable[..., object], *arguments: object) -> None:
    errand = Errand(functools.partial(work, *arguments))
    try:
        errand.start()
        errand.finish()
    finally:
        errand.stop()
        # Its traceback would keep all that the work had, until the collector runs.
        errand.error = None


# Each has the process that started it, since a forked child inherits these.
_started: dict[Errand, int] = {}


@atexit.register
def _stop_all() -> None:
    for errand, process in list(_started.items()):
        if process == os.getpid():
            errand.stop()
