"""Having another thread run a function at its next step, which each version of Python does in its own way."""

import contextlib
import functools
import operator
import os
import queue
import sys
import threading
import time

import pytest

pytest.importorskip("torch")

from conftest import HERE, run  # noqa: E402
from pinpool._offload import threads  # noqa: E402

needs_monitoring = pytest.mark.skipif(not hasattr(sys, "monitoring"), reason="it needs Python 3.12")


def waiting(work):
    """Returns once `work(wait)` is inside `wait()`, which is C code. The second result ends that."""
    entries, items = queue.SimpleQueue(), queue.SimpleQueue()
    wait = map(items.get, map(operator.not_, map(entries.put, [0]))).__next__
    (thread := threading.Thread(target=work, args=[wait], daemon=True)).start(), entries.get()
    return thread.ident, lambda: (items.put(0), thread.join(20))


def test_the_work_comes_before_the_next_operation_of_the_same_line():
    seen = []

    def work(wait):
        seen[:] += [wait(), len(seen)]

    thread, finish = waiting(work)
    threads.ask(thread, "first", lambda: seen.append("replaced"))
    threads.ask(thread, "first", lambda: seen.append(ran.append(threading.get_ident())))
    threads.ask(thread, "second", lambda: seen.append(ran.append(None)))
    ran = []
    finish()
    assert seen == [0, 2] and ran == [thread, None]


def test_a_thread_that_raises_does_the_work_first():
    seen = []

    def work(wait):
        try:
            list(map(divmod, [1], iter(wait, None)))
        except ZeroDivisionError:
            seen.append("caught")

    thread, finish = waiting(work)
    threads.ask(thread, "note", lambda: seen.append("asked")), finish()
    assert seen == ["asked", "caught"]


@pytest.mark.parametrize("how", ["call", "resume", "throw"])
def test_a_thread_whose_loop_is_in_c_does_the_work_before_its_next_callback(how):
    def coroutine():
        with contextlib.suppress(KeyError):
            yield
        yield seen.append("callback")

    def work(wait):
        next(map(callback, map({0: KeyError if how == "throw" else None}.get, iter(wait, None))))

    seen = []
    next(task := coroutine())
    callback = {"call": lambda _: seen.append("callback"), "resume": task.send, "throw": task.throw}[how]
    thread, finish = waiting(work)
    threads.ask(thread, "note", lambda: seen.append("asked")), finish()
    assert seen == ["asked", "callback"]


@pytest.mark.parametrize("part", ["target", "run"])
def test_a_thread_that_is_only_a_loop_in_c(part):
    seen, items = [], queue.SimpleQueue()
    loop = map(lambda _: seen.append("callback"), iter(items.get, None))
    thread = threading.Thread(target=list, args=[loop])
    if part == "run":
        thread.run = functools.partial(list, loop)
    thread.start(), time.sleep(0.3)
    threads.ask(thread.ident, "note", lambda: seen.append("asked"))
    items.put(0), items.put(None), thread.join()
    assert seen == ["asked", "callback"]


def test_an_error_in_the_work_is_that_threads_own():
    seen = []

    def work(wait):
        try:
            seen.append(wait())
        except KeyboardInterrupt:
            seen.append("caught")

    def interrupt():
        raise KeyboardInterrupt

    thread, finish = waiting(work)
    threads.ask(thread, "interrupt", interrupt), finish()
    assert seen == ["caught"]


def test_a_debugger_sees_what_it_would_have_seen():
    def events(is_asked):
        seen, ran = [], []

        def trace(frame, event, _):
            if frame.f_code is work.__code__:
                seen.append((event, frame.f_lineno))
            return trace

        def work(wait):
            wait()
            seen.append((sys.gettrace() is trace, sys._getframe().f_trace_opcodes))

        threading.settrace(trace)
        try:
            thread, finish = waiting(work)
        finally:
            threading.settrace(None)
        if is_asked:
            threads.ask(thread, "note", lambda: ran.append(True))
        finish()
        assert len(ran) == is_asked
        return seen

    assert (True, False) in (expected := events(False)) and events(True) == expected


def test_threads_that_start_and_end_while_they_are_asked():
    is_over, late = threading.Event(), []

    def check(asked, done):
        for _ in range(3000):
            if asked and not done:
                late.append(True)

    def churn():
        while not is_over.is_set():
            (thread := threading.Thread(target=check, args=(lists := ([], [])))).start()
            # It may have ended, and left its number to another asker's thread.
            threads.ask(thread.ident, thread.name, lambda done=lists[1]: answered.append(done.append(True)))
            lists[0].append(True), thread.join()

    askers = [threading.Thread(target=churn, daemon=True) for _ in "abc"]
    answered, interval = [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5), [each.start() for each in askers]
    deadline = time.monotonic() + 60
    while len(answered) < 300 and time.monotonic() < deadline:
        time.sleep(0.05)
    is_over.set(), [each.join(20) for each in askers], sys.setswitchinterval(interval)
    assert len(answered) >= 300 and not late and not any(each.is_alive() for each in askers)


def test_a_thread_goes_on_if_a_request_is_dropped_just_as_it_is_heard(monkeypatch):
    """That happens to a new thread with the number of one that has ended."""
    seen, frames = [], sys._current_frames
    thread, finish = waiting(lambda wait: seen.append(wait()))
    other, finish_other = waiting(lambda wait: wait())
    threads.ask(thread, "note", lambda: seen.append("dropped"))
    with threads._requests().lock, monkeypatch.context() as patch:
        (finishing := threading.Thread(target=finish)).start(), time.sleep(0.3)
        patch.setattr(sys, "_current_frames", lambda: {k: it for k, it in frames().items() if k != thread})
        threads.ask(other, "note", int), threads.ask(thread, "note", int)
    finishing.join(), finish_other()
    assert seen == [0]


def test_a_thread_that_ends_before_its_hook_is_set_leaves_no_request(monkeypatch):
    (thread, finish), frames = waiting(lambda wait: wait()), sys._current_frames
    looks = [frames(), frames()]
    finish(), time.sleep(0.1)
    monkeypatch.setattr(sys, "_current_frames", lambda: looks.pop() if looks else frames())
    threads.ask(thread, "note", int)
    assert not looks and thread not in threads._requests().waiting


@needs_monitoring
def test_calls_are_watched_only_while_a_thread_might_make_one_unheard():
    program = """
        import sys, threading, time
        from concurrent.futures import ThreadPoolExecutor
        from test_offload_asking import threads, waiting

        are_watched = lambda: bool(sys.monitoring.get_events(4) & sys.monitoring.events.PY_START)
        (pool := ThreadPoolExecutor(1)).submit(int).result()
        threading.Thread(target=threading.Event().wait, daemon=True).start(), time.sleep(0.5)
        [threads.ask(thread, "note", int) for thread in threads.others()]
        print(are_watched())
        thread, finish = waiting(lambda wait: wait())
        threads.ask(thread, "note", int), print(are_watched()), finish(), print(are_watched())
    """
    assert run(program, env=HERE).split() == ["False", "True", "False"]


@needs_monitoring
@pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
def test_a_forked_child_watches_nothing_for_threads_that_it_lacks():
    program = """
        import os, sys, warnings
        from test_offload_asking import threads, waiting

        threads.ask(waiting(lambda wait: wait())[0], "note", int), warnings.simplefilter("ignore")
        if not os.fork():
            os._exit(bool(sys.monitoring.get_events(4)))
        print(bool(sys.monitoring.get_events(4)), os.wait()[1])
    """
    assert run(program, env=HERE) == "True 0"


@needs_monitoring
def test_a_request_is_heard_beside_a_profiler():
    program = """
        import sys
        from test_offload_asking import threads, waiting

        sys.monitoring.use_tool_id(2, "profiler")
        sys.monitoring.set_events(2, sys.monitoring.events.PY_START)
        seen, (thread, finish) = [], waiting(lambda wait: (wait(), seen.append("step")))
        threads.ask(thread, "note", lambda: seen.append("asked")), finish(), print(*seen)
    """
    assert run(program, env=HERE) == "asked step"


@needs_monitoring
def test_other_tools_that_monitor_the_program():
    program = """
        import sys, pytest
        from test_offload_asking import threads, waiting

        for tool in range(6):
            sys.monitoring.use_tool_id(tool, "another")
        seen, (thread, finish) = [], waiting(lambda wait: wait())
        with pytest.raises(RuntimeError, match="sys.monitoring"):
            threads.ask(thread, "note", int)
        sys.monitoring.free_tool_id(1)
        threads.ask(thread, "note", lambda: seen.append(True)), finish()
        assert seen
    """
    run(program, env=HERE)
