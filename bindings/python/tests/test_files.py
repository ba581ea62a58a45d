"""`load_file` and `save_file`, beside the reference library's."""

import gc
import json
import os
import random
import signal
import threading
import time
import weakref

import pytest
from conftest import IS_WINDOWS, needs_gpu

torch = pytest.importorskip("torch")
reference = pytest.importorskip("safetensors.torch")

import safetensors  # noqa: E402
from pinpool._checkpoint.safetensors import TYPES  # noqa: E402
from pinpool.torch import load_file, save_file  # noqa: E402


def bytes_of(tensor):
    return tensor.cpu().reshape(-1).view(torch.uint8).numpy().tobytes()


def described(tensors):
    return [(name, t.dtype, t.shape, t.device, t.stride(), bytes_of(t)) for name, t in tensors.items()]


def every_kind(device):
    """Every other tensor is on the host."""
    noise = lambda *shape: torch.randint(2, shape, dtype=torch.uint8)  # noqa: E731
    tensors = {name: noise(3, 16).view(dtype) for name, dtype in TYPES.items()}
    base = torch.rand(100)
    tensors |= {"scalar": torch.tensor(2.5), "nothing": torch.ones(0, 3), 'é "\n': torch.rand(5, 1_000_003)}
    tensors |= {"odd": noise(9_000_001), "learnt": torch.nn.Parameter(torch.rand(3))}
    tensors = {name: t.to(device if n % 2 == 0 else "cpu") for n, (name, t) in enumerate(tensors.items())}
    return tensors | dict(zip(("first", "second"), base.to(device).split([7, 93]), strict=True))


@pytest.mark.parametrize("metadata", [None, {}, {"format": "pt"}])
def test_every_type_is_saved_and_loaded_as_the_reference_does(tmp_path, device, metadata):
    tensors, ours, theirs = every_kind(device), tmp_path / "ours", tmp_path / "theirs"
    assert set(TYPES.values()) == set(reference._SIZE)
    save_file(tensors, ours, metadata), reference.save_file(tensors, theirs, metadata)
    assert ours.read_bytes() == theirs.read_bytes()
    assert described(load_file(ours, device)) == described(reference.load_file(ours, device))


def test_a_lazy_conjugate_is_saved_by_its_values(tmp_path, device):
    save_file({"z": torch.tensor([1 + 2j], device=device).conj()}, tmp_path / "file")
    assert load_file(tmp_path / "file")["z"].tolist() == [1 - 2j]


@pytest.mark.parametrize(
    "make",
    [
        lambda t: ([t], None),
        lambda t: ({"a": {"b": t}}, None),
        lambda t: ({"a": t.to_sparse()}, None),
        lambda t: ({"a": t.T}, None),
        lambda t: ({"a": t, "b": t}, None),
        lambda t: ({"a": t[:2], "b": t[1:]}, None),
        lambda t: ({"a": t.to(torch.complex128)}, None),
        lambda t: ({"a": t.to("meta")}, None),
        lambda t: ({1: t}, None),
        lambda t: ({"a": t}, {"step": 1}),
    ],
)
def test_what_the_reference_refuses_is_refused_and_the_older_file_stays(tmp_path, device, make):
    (path := tmp_path / "file").write_text("older")
    tensors, metadata = make(torch.rand(3, 4, device=device))
    with pytest.raises(Exception) as theirs:  # noqa: B017
        reference.save_file(tensors, tmp_path / "theirs", metadata)
    with pytest.raises(theirs.type):
        save_file(tensors, path, metadata)
    assert (os.listdir(tmp_path), path.read_text()) == (["file"], "older")


def test_a_tensor_whose_storage_was_freed_is_refused(tmp_path, device):
    (freed := torch.ones(9, device=device)).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match="freed"):
        save_file({"a": freed}, tmp_path / "file")


def test_a_folder_an_index_and_a_choice_of_tensors(tmp_path, device):
    shards = {f"model-0000{n}-of-00002.safetensors": {f"t{n}": torch.full((3,), n)} for n in (1, 2)}
    [save_file(tensors, tmp_path / name) for name, tensors in shards.items()]
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(json.dumps({"weight_map": {min(tensors): name for name, tensors in shards.items()}}))
    values = lambda path, **how: {k: int(t[0]) for k, t in load_file(path, device, **how).items()}  # noqa: E731
    assert values(tmp_path) == values(str(index)) == {"t1": 1, "t2": 2}
    assert values(index, select=iter(["t2"])) == values(index, select=lambda name: "2" in name) == {"t2": 2}
    assert values(index, select=[]) == {}
    with pytest.raises(KeyError, match="t3"):
        values(index, select=["t1", "t3"])
    (tmp_path / min(shards)).unlink()
    with pytest.raises(FileNotFoundError, match=min(shards)):
        values(tmp_path)


def test_errors_have_pythons_classes_and_the_references(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent"):
        load_file(tmp_path / "absent")
    torch.save({}, tmp_path / "pickle")
    for kind in (ValueError, safetensors.SafetensorError):
        with pytest.raises(kind, match="torch.save"):
            load_file(tmp_path / "pickle")
    for kind in (FileNotFoundError, safetensors.SafetensorError):
        with pytest.raises(kind, match="absent"):
            save_file({}, tmp_path / "absent" / "file")
    with pytest.raises(RuntimeError, match="cuda:99"):
        load_file(tmp_path / "pickle", 99)


def test_a_path_may_be_long_and_outside_ascii(tmp_path):
    folder = tmp_path.joinpath(*["模型 é🙂" + "x" * 90] * 3)
    # Python itself needs this prefix, unless Windows has been set to allow long paths.
    os.makedirs(f"\\\\?\\{folder}" if IS_WINDOWS else folder)
    save_file({"a": torch.tensor([10, 13, 26], dtype=torch.uint8)}, folder / "model.safetensors")
    assert load_file(folder)["a"].tolist() == [10, 13, 26]


def test_a_damaged_header_is_always_a_value_error(tmp_path):
    draw, refused = random.Random(0), 0
    lengths = [0, 0, 1, 2, 3, 4, -1, 2**31, 2**32, 2**62, 2**63, 2**64 - 1, 2**64, 1.5, None]
    for number in range(4000):
        size = draw.choice([0, 0, 1, 4])
        entry = {"dtype": draw.choice([*TYPES, "F4", "F6_E2M3", "F7"]), "data_offsets": [0, size]}
        entry["shape"] = draw.choices(lengths, k=draw.choice([0, 1, 2, 2, 3])) + [1] * draw.choice([0, 0, 99])
        header = bytearray(json.dumps({draw.choice(["a", "\0", "\ud800"]): entry}).encode())
        if draw.random() < 0.2:
            header[draw.randrange(len(header))] = draw.randrange(256)
        stated = draw.choice([len(header)] * 9 + [draw.getrandbits(draw.choice([7, 30, 64]))])
        (tmp_path / str(number)).write_bytes(stated.to_bytes(8, "little") + header + bytes(size))
    for path in tmp_path.iterdir():
        try:
            load_file(path)
        except ValueError:
            refused += 1
    assert 2000 < refused < 3950


def test_progress_is_reported_and_shown(tmp_path, device, capsys):
    path, seen = tmp_path / "file", []
    save_file({"a": torch.ones(1000, device=device)}, path, progress=lambda *both: seen.append(both))
    load_file(path, device, progress=lambda *both: seen.append(both))
    assert set(seen) == {(4000, 4000)} and capsys.readouterr().err == ""
    load_file(path, device, progress=True)
    assert "100%" in capsys.readouterr().err


def memory_in_use():
    if IS_WINDOWS:
        return pytest.importorskip("psutil").Process().memory_info().rss
    return int(open("/proc/self/statm").read().split()[0]) * os.sysconf("SC_PAGESIZE")


def test_ctrl_c_stops_a_load_of_one_large_tensor_while_python_runs_and_nothing_stays(tmp_path, device):
    # The file has no bytes on the disk, and is long enough that its load is still running.
    size, path, seen = (24 if device == "cuda" else 4) << 30, tmp_path / "file", []
    header = json.dumps({"a": {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}}).encode()
    path.write_bytes(len(header).to_bytes(8, "little") + header), os.truncate(path, 8 + len(header) + size)

    def press():
        while not seen:
            time.sleep(0.001)
        signal.raise_signal(signal.SIGINT)

    gc.collect(), torch.cuda.empty_cache(), threading.Thread(target=press, daemon=True).start()
    held = torch.cuda.memory_reserved if device == "cuda" else memory_in_use
    before = held()
    with pytest.raises(KeyboardInterrupt) as raised:
        load_file(path, device, progress=lambda done, _: seen.append(done))
    assert raised.traceback and max(seen) < size and held() - before < size / 4


def test_the_error_of_a_failed_load_keeps_none_of_its_tensors(tmp_path, device, monkeypatch):
    save_file({"a": torch.ones(9), "b": torch.ones(9)}, path := tmp_path / "file")
    made, empty = [], torch.empty

    def noting(*args, **kwargs):
        made.append(weakref.ref(tensor := empty(*args, **kwargs)))
        return tensor

    monkeypatch.setattr(torch, "empty", noting)
    with pytest.raises(ZeroDivisionError) as raised:
        load_file(path, device, progress=lambda *_: 1 / 0)
    assert raised.traceback and [each() for each in made] == [None, None]


def test_an_interrupted_save_leaves_the_older_file(tmp_path, device):
    (path := tmp_path / "file").write_text("older")
    with pytest.raises(KeyboardInterrupt):
        save_file({"a": torch.ones(9, device=device)}, path, progress=lambda *_: signal.raise_signal(2))
    assert (os.listdir(tmp_path), path.read_text()) == (["file"], "older")


@needs_gpu
def test_both_follow_the_current_stream(tmp_path):
    with torch.cuda.stream(torch.cuda.Stream()):
        tensor = torch.zeros(8 << 20, device="cuda")
        torch.cuda._sleep(100_000_000), tensor.fill_(1)
        save_file({"a": tensor}, tmp_path / "file")
        # The load gets this memory, which a late kernel still writes.
        torch.cuda._sleep(100_000_000), tensor.fill_(2)
        address, tensor = tensor.data_ptr(), None
        loaded = load_file(tmp_path / "file", "cuda")["a"]
        assert loaded.data_ptr() == address and loaded.unique().tolist() == [1]
