"""`save_async`, beside `torch.save` and `save_file`."""

import collections
import io
import os
import random
import signal
import threading
import time
import weakref
import zipfile

import numpy as np
import pytest
from conftest import run

torch = pytest.importorskip("torch")

from pinpool import _background, _files  # noqa: E402
from pinpool.torch import load_file, save_async, save_file  # noqa: E402

ENDINGS = pytest.mark.parametrize("name", ["state.safetensors", "state.pt"])


def load(path):
    return load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu")


@pytest.fixture
def disk(monkeypatch):
    """No save writes anything until this is set."""
    is_ready, replacing = threading.Event(), _files.replacing
    monkeypatch.setattr(_files, "replacing", lambda path: is_ready.wait(20) and replacing(path))
    yield is_ready
    is_ready.set()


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


@ENDINGS
def test_a_save_waits_for_the_one_before_and_uses_its_memory(tmp_path, device, disk, name):
    tensor, path = torch.zeros(1 << 20, device=device), tmp_path / name
    if device == "cuda":
        before = torch.cuda.reset_peak_memory_stats() or torch.cuda.max_memory_allocated()
    first, stage = save_async({"a": tensor}, path), _background._stage_of(os.getpid())
    memory = stage.memory
    threading.Timer(0.05, disk.set).start()
    later = [save_async({"a": tensor.add_(1)}, path) for _ in range(5)]
    assert first.exception(1) is None and later[-1].result() is None and stage.memory is memory
    assert load(path)["a"].unique().tolist() == [5]
    if device == "cuda":
        assert torch.cuda.max_memory_allocated() == before and torch.from_numpy(memory).is_pinned()


@ENDINGS
def test_a_state_that_cannot_be_saved_raises_at_once_and_the_next_save_works(tmp_path, name):
    with pytest.raises((ValueError, TypeError), match="lock"):
        save_async({"a": threading.Lock()}, tmp_path / name)
    save_async({}, tmp_path / name).result()
    assert load(tmp_path / name) == {}


@ENDINGS
def test_a_failure_reaches_the_future_and_the_log_and_the_older_file_stays(tmp_path, name):
    program = """
        import logging, resource, sys, torch, pinpool.torch
        logging.basicConfig(stream=sys.stdout, format="%(levelname)s")
        pinpool.torch.save_async({"a": torch.ones(3)}, sys.argv[1]).result()
        print(type(pinpool.torch.save_async({}, "absent/" + sys.argv[1]).exception()).__name__)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))
        print(pinpool.torch.save_async({"a": torch.ones(1 << 20)}, sys.argv[1]).exception().errno)
    """
    assert run(program, name, cwd=tmp_path).split() == ["ERROR", "FileNotFoundError", "ERROR", "27"]
    assert os.listdir(tmp_path) == [name] and load(tmp_path / name)["a"].tolist() == [1, 1, 1]


def test_a_save_goes_through_ordinary_memory_if_none_can_be_pinned(tmp_path, device, monkeypatch):
    def refuse(*_):
        raise MemoryError

    monkeypatch.setattr(_background._memory, "host_bytes", refuse), _background._stage_of.cache_clear()
    save_async(torch.arange(5, device=device), tmp_path / "state.pt").result()
    assert load(tmp_path / "state.pt").tolist() == [0, 1, 2, 3, 4]


def test_after_ctrl_c_at_the_start_of_its_thread_the_next_save_writes_both(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(threading.Thread, "start", lambda _: signal.raise_signal(signal.SIGINT))
        save_async(1, tmp_path / "first")
    save_async(2, tmp_path / "second").result()
    assert [load(tmp_path / name) for name in ("first", "second")] == [1, 2]


def test_exit_waits_for_saves_and_they_may_come_from_anywhere(tmp_path):
    program = """
        import atexit, multiprocessing, signal, time, warnings, torch, pinpool.torch
        warnings.simplefilter("ignore")
        save = lambda name, *_: pinpool.torch.save_async({"name": name}, name)
        replacing = pinpool._files.replacing
        pinpool._files.replacing = lambda path: time.sleep(0.1) or replacing(path)
        class Interrupted:
            def __reduce__(self):
                signal.raise_signal(signal.SIGTERM)
                return str, ("outer",)
        signal.signal(signal.SIGTERM, lambda *_: save("handler"))
        pinpool.torch.save_async({"name": Interrupted()}, "outer")
        child = multiprocessing.get_context("fork").Process(target=save, args=["child"])
        child.start(), child.join(), atexit.register(save, "atexit")
        save("last").add_done_callback(lambda _: save("callback"))
    """
    run(program, cwd=tmp_path)
    names = {torch.load(path, weights_only=False)["name"] for path in tmp_path.iterdir()}
    assert names == {"outer", "handler", "child", "atexit", "last", "callback"}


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
