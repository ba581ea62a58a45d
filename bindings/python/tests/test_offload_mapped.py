"""`offload` of weights that are left in their files."""

import contextlib
import ctypes
import functools
import os
import sys

import numpy as np
import pytest

torch = pytest.importorskip("torch")

from conftest import DRIVER, needs_driver  # noqa: E402
from offloading import (  # noqa: E402
    LAYER,
    WIDTH,
    Stack,
    assert_same_state,
    housing_of,
    twins,
)
from offloading import late_link as late_link  # noqa: E402
from pinpool import _native  # noqa: E402
from pinpool._offload import mapped  # noqa: E402
from pinpool._pools import owner  # noqa: E402
from pinpool.torch import offload, save_async  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore")
needs_proc = pytest.mark.skipif(
    sys.platform != "linux" or not os.path.exists("/proc/self/pagemap"), reason="it needs Linux's pagemap"
)


def mapped_twins(make, device, folder):
    model, resident, x = twins(make, device)
    torch.save(model.state_dict(), path := folder / "model.pt")
    model.load_state_dict(torch.load(path, mmap=True), assign=True)
    return model, resident, x, path


def memory_in_use():
    """The process's own memory, less what glibc has only kept. That can be 64 MiB for each thread."""
    with open("/proc/self/status") as lines:
        shared = sum(1024 * int(line.split()[1]) for line in lines if line.startswith("RssShmem"))
    if not (report := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("it needs glibc 2.33")
    report.restype = type("Report", (ctypes.Structure,), {"_fields_": [("sizes", ctypes.c_size_t * 10)]})
    mapped_blocks, other_blocks = (report().sizes[at] for at in (4, 7))
    return shared + mapped_blocks + other_blocks


@needs_proc
@pytest.mark.parametrize("opens", [False, True])
def test_a_model_can_be_saved_onto_its_own_file(device, tmp_path, opens):
    model, resident, x, path = mapped_twins(Stack, device, tmp_path)
    offload(model, device, host_budget=0), path.chmod(0o600)
    with open(path, "wb") if opens else contextlib.nullcontext(path) as target:
        torch.save(model.state_dict(), target)
    (loaded := Stack()).load_state_dict(torch.load(path)), assert_same_state(loaded, resident)
    assert torch.equal(model(x), resident(x)) and path.stat().st_mode & 0o777 == 0o600


@needs_proc
@pytest.mark.parametrize("way", ["another folder", "an opener", "exclusive", "no links", "a full disk"])
def test_an_open_that_does_not_empty_the_checkpoint_leaves_it_whole(device, tmp_path, monkeypatch, way):
    resource = pytest.importorskip("resource")
    model, resident, x, path = mapped_twins(Stack, device, tmp_path)
    offload(model, device, host_budget=0), monkeypatch.chdir(tmp_path)
    os.mkdir("other"), os.symlink(path, "link")
    saved, flags, other = path.read_bytes(), os.O_WRONLY | os.O_CREAT | os.O_TRUNC, os.open("other", 0)
    if way == "another folder":
        os.close(os.open(path.name, flags, dir_fd=other))
    elif way == "an opener":
        open(path.name, "wb", opener=functools.partial(os.open, dir_fd=other)).close()
    elif way == "a full disk":
        limits = resource.getrlimit(resource.RLIMIT_FSIZE)
        with contextlib.ExitStack() as stack:
            stack.callback(resource.setrlimit, resource.RLIMIT_FSIZE, limits)
            resource.setrlimit(resource.RLIMIT_FSIZE, (LAYER, limits[1]))
            pytest.raises(OSError, open, path, "wb")
    else:
        name, more = (path, os.O_EXCL) if way == "exclusive" else ("link", os.O_NOFOLLOW)
        pytest.raises(OSError, os.open, name, flags | more)
    os.close(other)
    assert path.read_bytes() == saved and sorted(os.listdir()) == ["link", path.name, "other"]
    assert torch.equal(model(x), resident(x))


@needs_proc
@pytest.mark.parametrize("ranks, layers", [(1, 6), (2, 3)])
def test_by_default_files_are_pinned_as_far_as_the_machine_can_spare(
    device, tmp_path, monkeypatch, ranks, layers
):
    monkeypatch.setattr(_native, "available_memory", lambda _: 13 * LAYER)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", str(ranks))
    model, resident, x, _ = mapped_twins(Stack, device, tmp_path)
    assert offload(model, device).stats()["pinned"] == layers * LAYER and torch.equal(model(x), resident(x))
    # Pinning weights that are in memory already takes no more of it.
    assert offload(model := Stack(), device).stats()["pinned"] == 8 * LAYER


@needs_proc
def test_a_steady_part_of_the_files_goes_through_the_cache(device, tmp_path, monkeypatch):
    monkeypatch.setattr(_native, "available_memory", lambda _: 7 * LAYER)
    model, resident, x, _ = mapped_twins(Stack, device, tmp_path)
    homes = housing_of(offload(model, device, host_budget=0))
    assert [it.store.is_cached for it in homes.bundles()] == [True] * 3 + [False] * 5
    assert all(torch.equal(model(x), resident(x)) for _ in range(2))


@needs_proc
def test_a_mapped_model_is_run_saved_and_given_back_without_a_copy(device, tmp_path):
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 12, "vocab_size": 64}
    resident = transformers.LlamaModel(transformers.LlamaConfig(**sizes)).eval().to(device)
    resident.save_pretrained(tmp_path / "first")
    model, tokens = (
        transformers.LlamaModel.from_pretrained(tmp_path / "first"),
        torch.arange(4, device=device)[None],
    )
    size, expected = sum(it.nbytes for it in model.parameters()), resident(tokens)[0]
    # The pool to stage through, and the code of each kernel, are paid for once by the process.
    offload(earlier := transformers.LlamaModel.from_pretrained(tmp_path / "first"), device, host_budget=0)
    earlier(tokens), sum(it.sum() for it in resident.parameters()).isfinite()
    del earlier
    before, handle = memory_in_use(), offload(model, device, host_budget=0)
    assert torch.equal(model(tokens)[0], expected) and sum(it.sum() for it in model.parameters()).isfinite()
    model.save_pretrained(tmp_path / "second")
    assert torch.equal(model(tokens)[0], expected) and handle.stats()["pinned"] == 0
    handle.remove()
    assert memory_in_use() - before < size / 2
    assert all(
        mapped.is_unwritten(it.detach().flatten().view(torch.uint8)) for it in model.layers.parameters()
    )
    assert len({(tmp_path / it / "model.safetensors").read_bytes() for it in ("first", "second")}) == 1


def test_changes_last_and_never_reach_the_checkpoint(device, tmp_path):
    model, resident, x, path = mapped_twins(Stack, device, tmp_path)
    saved, both = path.read_bytes(), (model, resident)
    [each.layers[0].up.weight[9].neg_() for each in both]
    handle = offload(model, device, host_budget=0)
    for each in both:
        each.layers[1].up.weight.neg_(), each.state_dict()["layers.2.up.weight"].neg_()
        each.layers[3].up.register_forward_hook(lambda it, *_: it.weight.data.neg_() is None or None)
    assert all(torch.equal(model(x), resident(x)) for _ in range(3))
    handle.remove(), model.layers[4].up.weight.neg_(), resident.layers[4].up.weight.neg_()
    assert_same_state(model, resident)
    assert path.read_bytes() == saved


def test_a_mapping_that_writes_through_is_copied(device, tmp_path):
    model, resident, x = twins(Stack, device)
    array = np.memmap(tmp_path / "weight", np.float32, "w+", shape=(WIDTH, WIDTH))
    model.layers[0].up.weight.data = torch.from_numpy(array).copy_(model.layers[0].up.weight)
    offload(model, device, host_budget=0)
    model.state_dict()["layers.0.up.weight"].zero_()
    assert torch.equal(torch.from_numpy(array), resident.layers[0].up.weight.cpu())


@needs_proc
@pytest.mark.parametrize("size", [0, None])
def test_a_file_may_be_replaced_but_one_that_is_overwritten_is_an_error(device, tmp_path, size):
    model, resident, x, path = mapped_twins(Stack, device, tmp_path)
    offload(model, device, host_budget=0)
    os.link(path, other := tmp_path / "other"), path.unlink(), path.write_bytes(b"new")
    assert torch.equal(model(x), resident(x))
    stamp = other.stat()
    os.truncate(other, 0), os.truncate(other, stamp.st_size if size is None else size)
    os.utime(other, (0, stamp.st_mtime + 1))
    for use in (lambda: model(x), model.layers[0].up.weight.sum, model.state_dict):
        with pytest.raises(RuntimeError, match="model.pt was overwritten"):
            use()


@pytest.mark.parametrize("options", [{}, {"host_budget": 0}, {"pack": True}], ids=str)
def test_the_file_of_an_offloaded_model_may_be_replaced_and_removed(device, tmp_path, options):
    """Windows allows neither while the file is mapped."""
    model, resident, x, path = mapped_twins(Stack, device, tmp_path)
    offload(model, device, **options)
    torch.save(model.state_dict(), path), save_async(model.state_dict(), path).result()
    (loaded := Stack()).load_state_dict(torch.load(path)), assert_same_state(loaded, resident)
    path.unlink()
    assert torch.equal(model(x), resident(x))


@needs_driver
@pytest.mark.parametrize("is_direct", [False, True][: 1 + (sys.platform == "linux")])
def test_parts_of_files_and_of_memory_reach_the_device(tmp_path, is_direct):
    data, pool = np.random.default_rng(0).integers(256, size=5 << 20, dtype=np.uint8), owner.pool("files", 0)
    data.tofile(tmp_path / "data")
    context, memory, back = ctypes.c_void_p(), ctypes.c_uint64(), np.zeros(len(data) - 1, np.uint8)
    assert DRIVER.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == DRIVER.cuCtxSetCurrent(context) == 0
    assert DRIVER.cuMemAlloc_v2(ctypes.byref(memory), ctypes.c_size_t(len(back))) == 0
    file, cuts = _native.OpenFile(str(tmp_path / "data"), is_direct), [0, 5001, 3 << 20, len(back)]
    parts = [(file, 1 + start, end - start, memory.value + start) for start, end in zip(cuts, cuts[1:])]  # noqa: B905
    parts[1] = (None, data.ctypes.data + parts[1][1], *parts[1][2:])
    _native.upload_parts(parts, pool, (0, 0))
    fetch = functools.partial(DRIVER.cuMemcpyDtoHAsync_v2, ctypes.c_void_p(back.ctypes.data), memory)
    assert fetch(ctypes.c_size_t(len(back)), None) == DRIVER.cuStreamSynchronize(None) == 0
    assert DRIVER.cuMemFree_v2(memory) == 0 and np.array_equal(back, data[1:])
