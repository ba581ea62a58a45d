"""The saves that are under way: writing them in order, and making sure that no failure goes unnoticed."""

import atexit
import collections
import contextlib
import logging
import multiprocessing.util
import os
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor

from .. import _native
from .._pools.owner import per_process

Work = Callable[[], None]
_log = logging.getLogger("pinpool")


class Job(Future[None]):
    """A change to one path. It has landed once that is made or has failed, and is then announced."""

    def __init__(self, path: str, size: int, work: Work) -> None:
        super().__init__()
        self.set_running_or_notify_cancel()
        self.path, self.size = path, size
        # On Windows, names that differ only in case are one file.
        self.key = os.path.normcase(path)
        self.work: Work | None = work
        self.failure: Exception | None = None
        # Whether the program has been given the failure.
        self.is_seen = False

    def exception(self, timeout: float | None = None) -> BaseException | None:
        failure = super().exception(timeout)
        self.is_seen = True
        return failure

    def result(self, timeout: float | None = None) -> None:
        self.exception(timeout)
        super().result()


class Queue:
    """One thread lands the jobs and runs their callbacks, both in order.

    A caller that must wait for a job lands it itself, so it never depends on a callback. Every lock can be
    taken again by its holder, since a signal handler may save in the middle of anything.
    """

    def __init__(self) -> None:
        self.unlanded: collections.deque[Job] = collections.deque()
        self.unannounced: collections.deque[Job] = collections.deque()
        self.failed: list[Job] = []
        self.adding, self.landing, self.announcing = (threading.RLock() for _ in range(3))
        self.announcer: int | None = None
        self.thread = ThreadPoolExecutor(1, "pinpool-save")
        if multiprocessing.parent_process():
            # A forked process of `multiprocessing` may end without running any other handler.
            multiprocessing.util.Finalize(None, self.end_child, exitpriority=-sys.maxsize)

    def add(self, path: str, size: int, bound: float, prepare: Callable[[], Work]) -> Job:
        """Calls `prepare` once no job has this path, and the others leave `size` bytes within `bound`."""
        job = None
        while not job:
            self.raise_unseen()
            with self.adding:
                self.land_while(lambda jobs: any(each.key == os.path.normcase(path) for each in jobs))
                self.land_while(lambda jobs: sum(each.size for each in jobs) + size > bound)
                if not self.unseen():
                    job = Job(path, size, prepare())
                    self.unlanded.append(job)
                    self.unannounced.append(job)
        # A daemon, such as a worker of `multiprocessing.Pool`, is killed without notice. Nothing waits for
        # a thread that starts during exit. And a callback that waits for this job holds up that thread.
        is_doomed = multiprocessing.current_process().daemon or not threading.main_thread().is_alive()
        if not is_doomed and self.announcer != threading.get_ident():
            with contextlib.suppress(RuntimeError):
                self.thread.submit(self.finish)
                return job
        self.finish()
        job.result()
        return job

    def land_while(self, is_needed: Callable[[list[Job]], bool]) -> None:
        while (jobs := list(self.unlanded)) and is_needed(jobs):
            self.off_the_main_thread(self.land, jobs[0])

    def off_the_main_thread(self, work: Callable[..., None], *arguments: object) -> None:
        """A signal's handler may wait for a save, so the code that it interrupts must not be landing one."""
        thread = threading.Thread(target=work, args=arguments, name="pinpool-save", daemon=False)
        if threading.current_thread() is threading.main_thread() and self.announcer != threading.get_ident():
            with contextlib.suppress(RuntimeError):
                thread.start()
        thread.join() if thread.ident else work(*arguments)

    def land(self, job: Job) -> None:
        with self.landing:
            try:
                if job.work:
                    job.work()
            except Exception as error:
                _log.error("pinpool could not save %s: %s", job.path, error)
                # Its frames would keep the snapshot's memory.
                job.failure = error.with_traceback(None)
                self.failed.append(job)
            job.work = None
            if self.unlanded and self.unlanded[0] is job:
                self.unlanded.popleft()

    def finish(self) -> None:
        with self.announcing:
            outer, self.announcer = self.announcer, threading.get_ident()
            try:
                while self.unannounced:
                    self.land(self.unannounced[0])
                    job = self.unannounced.popleft()
                    job.set_exception(job.failure) if job.failure else job.set_result(None)
            finally:
                self.announcer = outer

    def unseen(self) -> list[Job]:
        return [job for job in self.failed if not job.is_seen]

    def raise_unseen(self) -> None:
        """Raises the first failure that neither the program nor a callback has asked for. All were logged."""
        if self.unseen():
            self.off_the_main_thread(self.finish)
            jobs, self.failed = self.unseen(), []
            for job in jobs:
                job.result()

    def ends_badly(self) -> bool:
        self.finish()
        for job in self.unseen():
            _log.error("the program ends with a failure, since %s was not saved", job.path)
        return bool(self.unseen())

    def end_child(self) -> None:
        if self.ends_badly():
            for stream in filter(None, (sys.stdout, sys.stderr)):
                stream.flush()
            os._exit(1)


current = per_process(Queue)


def wait_for(path: str | os.PathLike[str]) -> None:
    """Returns once every job has landed that changes this file, or a file in this folder."""
    if current().unlanded:
        places = {os.path.normcase(each) for each in (os.path.realpath(path), entry(path))}
        current().land_while(lambda jobs: any(places & {job.key, os.path.dirname(job.key)} for job in jobs))


def entry(path: str | os.PathLike[str]) -> str:
    """The one name of a folder's entry, which may itself be a link."""
    folder, name = os.path.split(os.fsdecode(path))
    return os.path.join(os.path.realpath(folder), name)


@atexit.register
def _end() -> None:
    if current().ends_badly():
        _native.fail_at_exit()
