"""`pinpool.torch.DataLoader` beside PyTorch's. With no GPU, both run unpinned."""

import copy
import dataclasses
import gc
import os
import pickle
import random
import time

import numpy as np
import pytest
from conftest import HERE, needs_driver, needs_gpu, needs_loaders, run

torch = pytest.importorskip("torch")

import samples  # noqa: E402
from pinpool.torch import DataLoader  # noqa: E402

PINS = torch.cuda.is_available()
pytestmark = [
    needs_loaders,
    pytest.mark.filterwarnings("ignore:.*(worker processes in total|multi-threaded)", "error:.*route"),
]


def assert_same(ours, theirs):
    assert type(ours) is type(theirs)
    if isinstance(ours, torch.Tensor):
        describe = lambda t: (t.dtype, t.shape, t.requires_grad, vars(t), t.tolist())  # noqa: E731
        assert describe(ours) == describe(theirs)
        assert ours.is_pinned() == theirs.is_pinned()
    elif isinstance(ours, dict):
        assert_same(list(ours.items()), list(theirs.items()))
    elif isinstance(ours, list | tuple):
        for pair in zip(ours, theirs, strict=True):
            assert_same(*pair)
    elif dataclasses.is_dataclass(ours):
        assert_same(vars(ours), vars(theirs))
    else:
        assert np.array_equal(ours, theirs)


def compare(dataset, epochs=2, **options):
    """Returns our last epoch."""

    def epochs_of(loader):
        torch.manual_seed(1), random.seed(2), np.random.seed(3)
        return [list(loader) for _ in range(epochs)], torch.rand(1)

    for pinning in [{"pin_memory": True}] * PINS + [{}]:
        ours = epochs_of(loader := DataLoader(dataset, **options, **pinning))
        assert_same(ours, epochs_of(torch.utils.data.DataLoader(dataset, **options, **pinning)))
    assert loader.num_workers == 0 or loader.stats()["leased"] > 0
    return ours[0][-1]


def assert_all_come_back(loader):
    gc.collect()
    deadline = time.monotonic() + 10
    while loader.stats()["leased"] and time.monotonic() < deadline:
        time.sleep(0.01)
    assert loader.stats()["leased"] == 0


def descriptors():
    return len(os.listdir("/proc/self/fd"))


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 4},
        {"batch_size": 4, "num_workers": 2, "drop_last": True},
        {"batch_size": None, "num_workers": 2},
        {"batch_size": 5, "num_workers": 3, "persistent_workers": True, "multiprocessing_context": "fork"},
        {"batch_size": 5, "num_workers": 2, "persistent_workers": True, "multiprocessing_context": "spawn"},
        {
            "batch_size": 5,
            "num_workers": 1,
            "persistent_workers": True,
            "multiprocessing_context": "forkserver",
        },
    ],
    ids=str,
)
def test_batches_of_any_structure_equal_pytorchs(options):
    compare(samples.Mixed(), shuffle=True, **options)


@pytest.mark.parametrize("workers", [0, 3])
def test_an_iterable_dataset_with_a_custom_collate_and_varying_shapes(workers):
    tensors = compare(samples.Stream(), batch_size=4, num_workers=workers, collate_fn=samples.pad)[0].tensors
    assert tensors["again"] is tensors["tokens"]
    assert tensors["last"].is_contiguous(memory_format=torch.channels_last)


def test_a_batch_that_the_collate_function_keeps_is_not_shared_with_the_consumer():
    loader = DataLoader(samples.Rows(20, 1000), num_workers=1, collate_fn=samples.AddThePrevious())
    for index, (batch, mixed) in enumerate(loader):
        assert (batch.unique().tolist(), mixed.unique().tolist()) == ([index], [max(2 * index - 1, 0)])
        batch.fill_(-100)


def test_a_lazy_conjugate_keeps_its_value():
    conjugate = lambda batch: torch.utils.data.default_collate(batch).conj()  # noqa: E731
    (batch,) = DataLoader(torch.tensor([1 + 2j]), num_workers=1, collate_fn=conjugate)
    assert batch.tolist() == [1 - 2j]


def test_the_default_collate_takes_one_block_and_nothing_of_dev_shm():
    loader = DataLoader(samples.Rows(4, 1 << 16), 4, num_workers=1, limit="1MiB", persistent_workers=True)
    (batch,) = loader
    assert loader.stats()["leased"] == 1 << 20 and not batch.is_shared()


def test_a_view_keeps_its_batch_and_outlives_the_loader():
    views = [batch[1, 5:7].numpy() for batch in DataLoader(samples.Rows(200, 5000), 2, num_workers=2)]
    gc.collect()
    assert [view.tolist() for view in views] == [[row, row] for row in range(1, 200, 2)]


@pytest.mark.parametrize("limit", ["4KiB", "1MiB"])
def test_batches_beyond_the_limit_take_pytorchs_route_with_one_warning(limit):
    loader = DataLoader(samples.Rows(40, 1 << 15), 2, num_workers=2, limit=limit, pin_memory=PINS)
    with pytest.warns(UserWarning, match="slower route.*limit") as caught:
        epochs = [list(loader), list(loader)]
    assert sum("route" in str(warning.message) for warning in caught) == 1
    for batches in epochs:
        assert torch.equal(
            torch.cat(batches), torch.arange(40, dtype=torch.int32)[:, None].expand(40, 1 << 15)
        )


@needs_gpu
def test_batches_beyond_the_limit_are_pinned_all_the_same():
    loader = DataLoader(samples.Rows(40, 1 << 15), 2, num_workers=2, limit="1MiB", pin_memory=True)
    with pytest.warns(UserWarning, match="slower route"):
        assert all(batch.is_pinned() for batch in list(loader))


def test_bad_arguments_are_refused_at_once_and_a_used_loader_can_be_copied():
    with pytest.raises(ValueError, match="not a size"):
        DataLoader(range(3), limit="lots")
    with pytest.raises(TypeError, match="batchsize"):
        DataLoader(range(3), batchsize=2)
    loader = DataLoader(range(3), 3, num_workers=1, pin_memory=False)
    for each in (lambda: loader, lambda: copy.deepcopy(loader), lambda: pickle.loads(pickle.dumps(loader))):
        (batch,) = each()
        assert batch.tolist() == [0, 1, 2]


def test_a_workers_exception_arrives_at_its_batch_and_the_epoch_goes_on():
    loader = DataLoader(samples.Rows(8, 1000, 3, "raise"), 2, num_workers=2)
    batches = iter(loader)
    assert next(batches)[0, 0] == 0
    with pytest.raises(KeyError, match="no row 3"):
        next(batches)
    assert [int(batch[0, 0]) for batch in batches] == [4, 6]
    assert_all_come_back(loader)
    with pytest.raises(RuntimeError, match="equal size"):
        list(DataLoader(samples.Stream(), 2, num_workers=1))


@pytest.mark.parametrize(("how", "error"), [("die", "RuntimeError"), ("interrupt", "KeyboardInterrupt")])
def test_a_workers_death_and_ctrl_c_stop_the_loop_and_leak_nothing(how, error):
    program = """
        import gc, sys, warnings, samples, pinpool.torch
        warnings.simplefilter("ignore")
        loader = pinpool.torch.DataLoader(samples.Rows(400, 9000, 41, sys.argv[1]), 2, num_workers=2)
        try:
            for batch in loader:
                pass
        except (RuntimeError, KeyboardInterrupt) as error:
            print(type(error).__name__)
        batch = None
        gc.collect()
        print(loader.stats()["leased"], loader.stats()["reserved"] > 0)
    """
    assert run(program, how, env=HERE, start_new_session=True).split() == [error, "0", "True"]


@pytest.mark.parametrize("persistent", [False, True])
def test_memory_and_descriptors_stay_flat_over_epochs_that_break_half_way(persistent):
    gc.collect()
    loader, counts = DataLoader(samples.Rows(60, 9000), 2, num_workers=2, persistent_workers=persistent), []
    for _ in range(12):
        # The old iterator ends only after the new one has started.
        batches = iter(loader)
        assert [int(next(batches)[0, 0]) for _ in range(5)] == [0, 2, 4, 6, 8]
        counts.append(descriptors())
    assert max(counts[6:]) <= max(counts[:6]) + 6 and loader.stats()["peak_reserved"] <= 2 << 20
    assert sum(1 for _ in batches) == 25
    assert_all_come_back(loader)


def test_a_loader_that_is_dropped_leaves_nothing_and_one_that_is_not_exits_quietly():
    program = """
        import gc, pathlib, warnings, samples, pinpool.torch
        warnings.simplefilter("ignore")
        rows = samples.Rows(40, 9000)
        make = lambda: pinpool.torch.DataLoader(rows, num_workers=2, persistent_workers=True)
        is_mapped = lambda: "memfd:pinpool" in pathlib.Path("/proc/self/maps").read_text()
        batch = next(iter(make()))
        print(is_mapped())
        del batch
        gc.collect()
        print(is_mapped())
        at_exit = iter(make())
        batch = next(at_exit)
    """
    assert run(program, env=HERE).split() == ["True", "False"]


def test_a_tensor_that_outlives_its_loader_keeps_only_its_own_chunk():
    program = """
        import gc, pathlib, warnings, samples, pinpool.torch
        warnings.simplefilter("ignore")
        loader = pinpool.torch.DataLoader(samples.Rows(16, 1 << 20), num_workers=1)
        kept, *rest = loader
        files = [path for path in pathlib.Path("/proc/self/fd").iterdir() if path.exists()]
        memory = next(path for path in files if "memfd:pinpool" in str(path.readlink()))
        before = memory.stat().st_blocks * 512
        del rest, loader
        gc.collect()
        print(before >= 64 << 20, memory.stat().st_blocks * 512 <= 8 << 20, kept.unique().tolist())
    """
    assert run(program, env=HERE) == "True True [0]"


@needs_gpu
def test_a_captured_batch_comes_back_once_its_graph_is_gone():
    program = """
        import gc, warnings, samples, torch, pinpool.torch
        warnings.simplefilter("ignore")
        loader = pinpool.torch.DataLoader(samples.Rows(1, 9000), num_workers=1, pin_memory=True)
        on_gpu = torch.zeros(1, 9000, dtype=torch.int32).cuda()
        (batch,), graph = loader, torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            on_gpu.copy_(batch, non_blocking=True)
        for name in ("batch", "graph"):
            del globals()[name]
            gc.collect()
            torch._C._host_emptyCache()
            print(loader.stats()["leased"] > 0)
    """
    assert run(program, env=HERE).split() == ["True", "False"]


@needs_gpu
@pytest.mark.parametrize("mode", ["alone", "installed", "blind"])
def test_a_batch_is_not_reused_while_a_copy_of_it_runs(mode):
    program = """
        import sys, warnings, samples, torch, pinpool.torch
        warnings.simplefilter("ignore")
        if sys.argv[1] == "installed":
            pinpool.torch.install()
        if sys.argv[1] == "blind":
            pinpool._pytorch.shims.attach.allocator = lambda allocates: None
        streams = [torch.cuda.Stream() for _ in range(3)]
        on_gpu = torch.zeros(60, 50_000, dtype=torch.int32).cuda()
        torch.cuda._sleep(1), torch.cuda.synchronize()
        loader = pinpool.torch.DataLoader(samples.Rows(60, 50_001), num_workers=2, pin_memory=True)
        for index, batch in enumerate(loader):
            with torch.cuda.stream(streams[index % 3]):
                torch.cuda._sleep(50_000_000)
                on_gpu[index].copy_(batch[0, 1:], non_blocking=True)
        torch.cuda.synchronize()
        print(bool((on_gpu.cpu() == torch.arange(60)[:, None]).all()))
    """
    # Without the shim it must go wrong, or this test would show nothing.
    assert run(program, mode, env=HERE) == str(mode != "blind")


@needs_gpu
def test_with_no_shim_it_warns_once_and_leaves_the_pinning_to_pytorch(tmp_path):
    program = """
        import warnings, torch, pinpool.torch
        pinpool._pytorch.shims.build.PREBUILT /= "none"
        loader = pinpool.torch.DataLoader(range(4), 4, num_workers=1, pin_memory=True)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            batches = [*loader, *loader]
        print([(batch.tolist(), batch.is_pinned()) for batch in batches])
        print(sum("C++ compiler" in str(warning.message) for warning in caught))
    """
    environment = os.environ | {"CXX": "no-such-compiler", "TORCH_EXTENSIONS_DIR": str(tmp_path)}
    assert run(program, env=environment).splitlines() == [f"{[([0, 1, 2, 3], True)] * 2}", "1"]


@needs_gpu
@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize("options", [{}, {"pin_memory": True, "collate_fn": samples.in_a_dataclass}], ids=len)
def test_a_batch_that_pytorch_would_not_pin_may_be_written_once_its_upload_is_queued(workers, options):
    on_gpu, _ = [], torch.cuda._sleep(1)
    for batch in DataLoader(samples.Rows(32, 1000), num_workers=workers, **options):
        x = batch.tensors["x"] if options else batch
        torch.cuda._sleep(20_000_000), on_gpu.append(x.cuda(non_blocking=True)), x.fill_(-1)
    assert [x.unique().tolist() for x in on_gpu] == [[row] for row in range(32)]


@needs_driver
@pytest.mark.parametrize("asked, pinned", [("{}", "none"), ("{'pin_memory': True}", "list mapping")])
def test_the_driver_takes_only_those_tensors_for_pinned_that_pytorch_would_pin(asked, pinned):
    program = """
        import collections, ctypes, sys, types, warnings, samples, torch, pinpool.torch
        from conftest import DRIVER
        from torch.utils.data import default_collate
        warnings.simplefilter("ignore")
        samples.pretend_to_have_a_gpu()
        def collate(rows):
            new = lambda: default_collate(rows)
            twice = new()
            mapping, methods = collections.UserDict(x=(new(),)), samples.PinsNothing([new()])
            return [new()], mapping, types.SimpleNamespace(x=new()), methods, twice, twice
        loader = pinpool.torch.DataLoader(
            samples.Rows(2, 1000), 2, num_workers=1, collate_fn=collate, **eval(sys.argv[1])
        )
        ((listed, mapping, plain, methods, twice, _),) = loader
        found = dict(list=listed[0], mapping=mapping["x"][0], object=plain.x, method=methods[0], twice=twice)
        def is_pinned(tensor):
            assert tensor[:, -1].tolist() == [0, 1]
            kind = ctypes.c_uint()
            asked = ctypes.byref(ctypes.c_uint(2)), ctypes.byref(ctypes.pointer(kind))
            DRIVER.cuInit(0), DRIVER.cuPointerGetAttributes(1, *asked, ctypes.c_void_p(tensor.data_ptr()))
            return kind.value == 1
        print(*[name for name in found if is_pinned(found[name])] or ["none"])
        assert loader.stats()["leased"] >= 5 * 8000
    """
    assert run(program, asked, env=HERE) == pinned
