"""Work on a thread of its own. An executor would refuse it once the program's main thread has ended."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")


def start(work: Callable[..., T], *arguments: Any) -> "Future[T]":
    def run() -> None:
        try:
            future.set_result(work(*arguments))
        except BaseException as error:
            future.set_exception(error)

    future: Future[T] = Future()
    threading.Thread(target=run, name="pinpool-offload").start()
    return future
