"""`save_async`, beside `torch.save` and `save_file`."""

import collections
import contextlib
import errno
import glob
import io
import os
import random
import signal
import subprocess
import sys
import textwrap
import threading
import time
import weakref
import zipfile

import numpy as np
import pinpool
import pytest
from conftest import IS_WINDOWS, needs_fork, needs_gpu, needs_shims, run

torch = pytest.importorskip("torch")
reference = pytest.importorskip("safetensors.torch")

from pinpool._checkpoint import background, files, queue  # noqa: E402
from pinpool.torch import load_file, save_async, save_file  # noqa: E402

ENDINGS = pytest.mark.parametrize("name", ["state.safetensors", "state.pt"])


def load(path):
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu")


class SavesItself:
    def __getstate__(self):
        torch.save(torch.arange(5), file := io.BytesIO())
        return {"bytes": file.getvalue()}


@pytest.mark.filterwarnings("ignore:.*(quantiz|TypedStorage)")
def test_the_file_has_what_torch_save_wrote_though_all_changes_at_once(tmp_path, device, disk):
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 4, 3), torch.nn.BatchNorm2d(4))
    model.to(device, memory_format=torch.channels_last)
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.rand(2, 3, 5, 5, device=device)).sum().backward(), optimizer.step()
    base = torch.rand(1000, 1001, device=device)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "steps": [1], "whole": model}
    state["views"] = collections.deque([base, base[3:, ::2].T, base[:1].expand(4, -1), base[:0]])
    state["odd"] = [np.arange(4), torch.eye(3).to_sparse(), torch.ones(3, dtype=torch.bool), torch.ones(0)]
    state["odd"] += [
        torch.quantize_per_tensor(torch.ones(2), 1, 0, torch.quint8),
        torch.ones(2, device="meta"),
    ]
    state["odd"] += [torch.ones(2, dtype=torch.cfloat, device=device).conj(), SavesItself()]
    torch.save(state, expected := io.BytesIO())

    saving = save_async(state, tmp_path / "state.pt")
    optimizer.step(), base.zero_(), state["steps"].append(2), state["odd"][0].fill(9), state.clear()
    base = weakref.ref(base.untyped_storage())
    assert not saving.done() and not saving.cancel() and base() is None
    disk.set()
    assert saving.result() is None
    # Reading a record checks its CRC. The id is a hash in the order of the records, or random.
    ours, theirs = (
        {name: archive.read(name) for name in archive.namelist() if "serialization_id" not in name}
        for archive in map(zipfile.ZipFile, [tmp_path / "state.pt", expected])
    )
    assert ours == theirs
    views = torch.load(tmp_path / "state.pt", weights_only=False, mmap=True)["views"]
    assert views[1].device.type == device and views[1].data_ptr() == views[0][3].data_ptr()


def test_a_safetensors_file_is_that_of_save_file(tmp_path, device, disk, monkeypatch):
    state = {"a": torch.rand(3 << 20, device=device), "b": torch.arange(3).byte(), "c": torch.ones(0, 2)}
    disk.set(), save_file(state, tmp_path / "expected", {"format": "pt"}), disk.clear()
    monkeypatch.chdir(tmp_path)
    saving = save_async(state, "state.safetensors", {"format": "pt"})
    state["a"].zero_(), state.pop("b").zero_(), monkeypatch.chdir("/"), disk.set(), saving.result()
    assert (tmp_path / "state.safetensors").read_bytes() == (tmp_path / "expected").read_bytes()


def reserved(device):
    return pinpool.stats()["saves"]["pinned" if device == "cuda" else "reserved"]


def waits_for(disk, call):
    """Whether a call returns only once the disk is ready, which it is afterwards."""
    (timer := threading.Timer(0.3, disk.set)).start()
    call(), timer.cancel()
    return disk.is_set()


@ENDINGS
def test_a_save_waits_for_its_own_path_and_uses_that_memory_again(tmp_path, device, disk, name):
    tensor, path = torch.zeros(20 << 20, device=device), tmp_path / name
    if device == "cuda":
        before = torch.cuda.reset_peak_memory_stats() or torch.cuda.max_memory_allocated()
    first, held = save_async({"a": tensor}, path), reserved(device)
    assert waits_for(disk, lambda: save_async({"a": tensor.add_(1)}, tmp_path / "." / name))
    later = [save_async({"a": tensor.add_(1)}, path) for _ in range(4)]
    assert first.exception(1) is None and later[-1].result() is None and reserved(device) == held > 0
    assert load(path)["a"].unique().tolist() == [5]
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() == before


@pytest.mark.skipif(not IS_WINDOWS, reason="it needs names that ignore case")
def test_names_that_differ_only_in_case_are_one_path(tmp_path, disk):
    save_async({"a": torch.tensor(1)}, tmp_path / "state.safetensors")
    assert waits_for(disk, lambda: save_async({"a": torch.tensor(2)}, tmp_path / "State.safetensors"))
    assert load_file(tmp_path / "STATE.safetensors")["a"] == 2


def test_saves_queue_up_to_the_bound_and_land_in_order(tmp_path, device, disk, monkeypatch):
    monkeypatch.setattr(background, "_bound", lambda: 5 * 4000)
    landed, tensor = [], torch.zeros(1000, device=device)

    def save(number, state):
        saving = save_async(state, tmp_path / str(number))
        saving.add_done_callback(lambda _: landed.append(number))
        return saving

    assert not waits_for(disk, lambda: [save(number, tensor.add_(1)) for number in range(5)])
    assert waits_for(disk, lambda: save(5, tensor.add_(1)))
    save(6, torch.full((100_000,), 7.0, device=device)).result(), queue.current().finish()
    assert landed == list(range(7))
    assert [load(tmp_path / str(number))[0].item() for number in range(7)] == list(range(1, 8))


@pytest.mark.parametrize("has_older", [False, True])
@pytest.mark.parametrize(
    "name, save",
    [("a.pt", torch.save), ("a.safetensors", save_file), ("a.safetensors", reference.save_file)],
)
def test_a_later_save_by_other_means_stays_on_top(tmp_path, disk, has_older, name, save):
    path, state = tmp_path / name, lambda value: {"a": torch.tensor([value])}
    if has_older:
        disk.set(), save(state(0), path), disk.clear()
    saving = save_async(state(1), path)
    waits_for(disk, lambda: save(state(2), path)), disk.set(), saving.result()
    assert load(path)["a"].item() == 2 and os.listdir(tmp_path) == [name]


def test_torch_save_wins_wherever_it_falls_in_the_earlier_save(tmp_path):
    path, draw = tmp_path / "a.pt", random.Random(0)
    for turn in range(60):
        saving = save_async(-1, path)
        time.sleep(draw.random() / 300), torch.save(turn, path), saving.result()
        assert load(path) == turn


def test_load_file_waits_for_a_save_of_its_file_or_folder(tmp_path, disk):
    for value, path in enumerate([tmp_path / "model.safetensors", tmp_path]):
        disk.clear(), save_async({"a": torch.tensor(value)}, tmp_path / "model.safetensors")
        threading.Timer(0.05, disk.set).start()
        assert load_file(path)["a"] == value


@pytest.mark.parametrize("has_target", [False, True])
@pytest.mark.parametrize("name, save", [("link.pt", torch.save), ("link.safetensors", reference.save_file)])
def test_a_link_is_treated_as_the_formats_own_library_treats_it(tmp_path, has_target, name, save):
    with contextlib.suppress(OSError):
        (tmp_path / "probe").symlink_to("target")
    if not (tmp_path / "probe").is_symlink():
        pytest.skip("it needs symbolic links")

    def outcome(folder, save):
        (
            folder.mkdir(),
            (folder / name).symlink_to("target"),
            has_target and (folder / "target").write_text(""),
        )
        save({"a": torch.ones(1)}, folder / name)
        assert load(folder / name)["a"] == 1
        return {path.name: (path.is_symlink(), path.stat().st_size > 0) for path in folder.iterdir()}

    assert outcome(tmp_path / "a", lambda *both: save_async(*both).result()) == outcome(tmp_path / "b", save)


def test_callbacks_run_in_the_order_of_the_saves_and_may_wait_for_a_save_of_their_own(tmp_path, disk):
    order = []
    for number, delay in enumerate([0.2, 0, 0]):
        saving = save_async(number, tmp_path / str(number))
        saving.add_done_callback(lambda _, n=number, delay=delay: time.sleep(delay) or order.append(n))
    saving.add_done_callback(lambda _: order.append(save_async(3, tmp_path / "2").result(5)))
    disk.set(), saving.result(), queue.current().finish()
    assert order == [0, 1, 2, None] and load(tmp_path / "2") == 3


@ENDINGS
def test_a_path_that_cannot_be_written_raises_in_the_call(tmp_path, name):
    (tmp_path / "file").touch(), (tmp_path / name).mkdir()
    for folder, kind in [
        ("absent", FileNotFoundError),
        ("file", NotADirectoryError),
        ("", IsADirectoryError),
    ]:
        with pytest.raises(kind):
            save_async({}, tmp_path / folder / name)


@pytest.mark.skipif(IS_WINDOWS, reason="it needs a working directory that can be removed")
@ENDINGS
def test_an_absolute_path_needs_no_working_directory(tmp_path, monkeypatch, name):
    (tmp_path / "gone").mkdir(), monkeypatch.chdir(tmp_path / "gone"), (tmp_path / "gone").rmdir()
    save_async({}, tmp_path / name).result()
    assert load(tmp_path / name) == {}


# `obstruct` has large saves to a path fail, until what it returns is closed. Windows has no limit on the
# length of a file, but refuses to replace one that is open.
OBSTRUCT = """
import io, sys
def obstruct(path):
    if sys.platform == "win32":
        return open(path, "ab")
    import resource
    resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
    return io.BytesIO()
def kind_of(error):
    return type(error).__name__ if sys.platform == "win32" else error.errno
"""
OBSTRUCTED = "PermissionError" if IS_WINDOWS else str(errno.EFBIG)

FULL_DISK = f"""{OBSTRUCT}
import atexit, logging, multiprocessing, time, torch, pinpool.torch
atexit.register(print, "handlers ran"), logging.disable()
obstacle = obstruct("large.pt")
save = lambda name="large.pt": pinpool.torch.save_async(torch.ones(1 << 20), name)
def next_save_raises():
    try:
        save()
    except OSError as error:
        print(kind_of(error)), obstacle.close(), pinpool.torch.save_async(1, "large.pt")
def in_a_child():
    child = multiprocessing.get_context("fork").Process(target=save)
    child.start(), child.join(), print(child.exitcode)
"""


@pytest.mark.parametrize(
    "program, status, printed",
    [
        ("save()", 1, ""),
        ("save().add_done_callback(lambda _: None)", 1, ""),
        ("save().exception()", 0, ""),
        ("save().add_done_callback(lambda future: time.sleep(0.1) or future.exception())", 0, ""),
        ("save(), next_save_raises()", 0, OBSTRUCTED),
        pytest.param("in_a_child()", 0, "1", marks=needs_fork),
    ],
)
def test_a_failure_that_nobody_asks_for_fails_the_next_save_or_the_program(
    tmp_path, program, status, printed
):
    command = [sys.executable, "-c", FULL_DISK + program]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=100)
    assert result.returncode == status and "handlers ran" in result.stdout
    assert result.stdout.replace("handlers ran", "").strip() == printed


@pytest.mark.skipif(not hasattr(signal, "setitimer"), reason="it needs a signal that interrupts a wait")
def test_a_signals_handler_may_wait_for_a_save_while_the_program_waits_for_another(tmp_path):
    program = """
        import os, signal, time, pinpool.torch
        from pinpool.torch import save_async
        write, hold_up = pinpool._checkpoint.files.write_bytes, lambda _: time.sleep(0.3)
        pinpool._checkpoint.files.write_bytes = lambda *both: time.sleep(0.01) or write(*both)
        signal.signal(signal.SIGALRM, lambda *_: print(save_async(0, "handler").result(20)))
        save_async(1, "first").add_done_callback(hold_up), save_async(2, "second")
        while not os.path.exists("first"):
            time.sleep(0.005)
        signal.setitimer(signal.ITIMER_REAL, 0.05), save_async(3, "second")
    """
    assert run(program, cwd=tmp_path) == "None" and load(tmp_path / "second") == 3


def test_a_save_in_a_worker_that_is_then_killed_has_landed(tmp_path):
    program = """
        import multiprocessing, os, time, torch, pinpool.torch
        write = pinpool._checkpoint.files.write_bytes
        pinpool._checkpoint.files.write_bytes = lambda *both: time.sleep(0.01) or write(*both)
        def save(name):
            pinpool.torch.save_async(torch.ones(9), name)
        if __name__ == "__main__":
            with multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn").Pool(2) as workers:
                workers.map(save, "abc")
    """
    (tmp_path / "main.py").write_text(textwrap.dedent(program))
    run("import runpy; runpy.run_path('main.py', run_name='__main__')", cwd=tmp_path)
    assert sorted(os.listdir(tmp_path)) == [*"abc", "main.py"]


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
def test_a_child_that_is_forked_during_a_save_does_not_keep_its_file(tmp_path, monkeypatch):
    meeting, write = threading.Barrier(2, timeout=20), files.write_bytes
    monkeypatch.setattr(files, "write_bytes", lambda *both: (write(*both), meeting.wait(), meeting.wait()))
    saving = save_async({}, tmp_path / "a.safetensors")
    has_it = lambda: any(str(tmp_path) in os.path.realpath(each) for each in glob.glob("/proc/self/fd/*"))  # noqa: E731
    meeting.wait(), monkeypatch.undo()
    if (child := os.fork()) == 0:
        os._exit(has_it())
    assert has_it() and os.waitpid(child, 0)[1] == 0
    meeting.wait(), saving.result()


@needs_gpu
@needs_shims
def test_emptying_pytorchs_pinned_cache_frees_what_idle_saves_keep(tmp_path):
    program = """
        import torch, pinpool.torch
        pinpool.torch.save_async(torch.ones(63 << 18).cuda(), "a.pt").result()
        for _ in range(2):
            print(pinpool.stats()["saves"]["pinned"] >> 20)
            torch._C._host_emptyCache()
    """
    assert run(program, cwd=tmp_path).split() == ["64", "0"]


@ENDINGS
def test_a_state_that_cannot_be_saved_raises_at_once_and_the_next_save_works(tmp_path, name):
    with pytest.raises((ValueError, TypeError), match="lock"):
        save_async({"a": threading.Lock()}, tmp_path / name)
    save_async({}, tmp_path / name).result()
    assert load(tmp_path / name) == {}


@ENDINGS
def test_a_failure_reaches_the_future_and_the_log_and_the_older_file_stays(tmp_path, name):
    program = """
        import logging, sys, torch, pinpool.torch
        logging.basicConfig(stream=sys.stdout, format="%(levelname)s")
        pinpool.torch.save_async({"a": torch.ones(3)}, sys.argv[1]).result()
        obstacle = obstruct(sys.argv[1])
        print(kind_of(pinpool.torch.save_async({"a": torch.ones(1 << 20)}, sys.argv[1]).exception()))
    """
    assert run(OBSTRUCT + textwrap.dedent(program), name, cwd=tmp_path).split() == ["ERROR", OBSTRUCTED]
    assert os.listdir(tmp_path) == [name] and load(tmp_path / name)["a"].tolist() == [1, 1, 1]


def test_a_save_goes_through_ordinary_memory_if_none_can_be_pinned(tmp_path, device, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(background.owner, "pool", refuse)
    save_async(torch.arange(5, device=device), tmp_path / "state.pt").result()
    assert load(tmp_path / "state.pt").tolist() == [0, 1, 2, 3, 4]


def test_after_ctrl_c_at_the_start_of_its_thread_the_next_save_writes_both(tmp_path, monkeypatch):
    monkeypatch.setattr(queue, "current", queue.per_process(queue.Queue))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", lambda _: signal.raise_signal(signal.SIGINT))
        save_async(1, tmp_path / "first")
    save_async(2, tmp_path / "second").result()
    assert [load(tmp_path / name) for name in ("first", "second")] == [1, 2]


def test_exit_waits_for_saves_and_they_may_come_from_anywhere(tmp_path):
    program = """
        import atexit, multiprocessing, os, signal, time, warnings, torch, pinpool.torch
        warnings.simplefilter("ignore")
        save = lambda name, *_: pinpool.torch.save_async({"name": name}, name)
        land = pinpool._checkpoint.queue.Queue.land
        pinpool._checkpoint.queue.Queue.land = lambda *both: time.sleep(0.1) or land(*both)
        class Interrupted:
            def __reduce__(self):
                signal.raise_signal(signal.SIGTERM)
                return str, ("outer",)
        signal.signal(signal.SIGTERM, lambda *_: save("handler"))
        pinpool.torch.save_async({"name": Interrupted()}, "outer")
        start = multiprocessing.get_context("fork" if hasattr(os, "fork") else "spawn").Process
        child = start(target=pinpool.torch.save_async, args=[{"name": "child"}, "child"])
        child.start(), child.join(), atexit.register(save, "atexit")
        save("last").add_done_callback(lambda _: save("callback"))
    """
    run(program, cwd=tmp_path)
    names = {torch.load(path, weights_only=False)["name"] for path in tmp_path.iterdir()}
    assert names == {"outer", "handler", "child", "atexit", "last", "callback"}


@needs_fork
@pytest.mark.filterwarnings("ignore:.*multi-threaded")
@ENDINGS
def test_after_each_of_fifty_kills_the_path_holds_one_whole_checkpoint(tmp_path, name):
    path, steps = tmp_path / name, set()
    state = lambda step: {str(n): torch.from_numpy(np.full(4000, step)) for n in range(40)}  # noqa: E731
    save_async(state(0), path).result()
    for kill in range(50):
        ready, tell = os.pipe()
        if (child := os.fork()) == 0:
            try:
                for step in range(1000 * kill, 1000 * kill + 999):
                    save_async(state(step), path), os.write(tell, b".")
            finally:
                os._exit(1)
        os.close(tell), os.read(ready, 1), time.sleep(random.Random(kill).random() / 50)
        os.kill(child, signal.SIGKILL), os.close(ready)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        tensors = load(path)
        (step,) = torch.cat(list(tensors.values())).unique().tolist()
        assert len(tensors) == 40
        steps.add(step)
    assert len(steps) > 1
