"""Programs that work with PyTorch's `DataLoader`, and must work the same once the import is changed."""

import dataclasses
import gc
import importlib.util
import inspect
import multiprocessing
import pickle

import numpy as np
import pytest
from conftest import HERE, needs_gpu, needs_loaders, run

torch = pytest.importorskip("torch")

import samples  # noqa: E402
from pinpool.torch import DataLoader  # noqa: E402
from torch.utils.data import default_collate  # noqa: E402

MIB = 1 << 20
QUIET = HERE | {"PYTHONWARNINGS": "ignore"}
pytestmark = [
    needs_loaders,
    pytest.mark.filterwarnings("ignore:.*(worker processes in total|multi-threaded)", "error:.*route"),
]


def only_batch(collate):
    """What `collate` returns in a worker, and the bytes that it takes of the pool."""
    loader = DataLoader(range(1), num_workers=1, collate_fn=lambda _: collate())
    (batch,) = loader
    return batch, loader.stats()["leased"]


def test_a_forked_child_reads_its_own_batch_and_the_block_comes_back_when_it_ends():
    loader, readers = DataLoader(samples.Rows(40, 9000), num_workers=2), []
    for index, batch in enumerate(loader):
        if index in (3, 4, 20):
            readers.append(samples.Reader(batch.tolist))
    del batch
    assert loader.stats()["leased"] >= 3 * 36_000
    assert [reader.sees_the_same() for reader in readers] == [True] * 3
    assert loader.stats()["leased"] == 0


def test_a_child_reads_its_batch_after_the_loader_is_gone():
    (batch,) = DataLoader(samples.Rows(2, MIB), sampler=[1], num_workers=1)
    reader = samples.Reader(batch.numpy().sum)
    del batch
    gc.collect()
    assert reader.sees_the_same()


@pytest.mark.parametrize("how", ["queue", "in place"])
def test_a_view_keeps_its_values_when_its_batch_is_shared(how):
    queue, views = multiprocessing.Queue(), []
    for batch in DataLoader(samples.Rows(30, 9000), num_workers=1):
        views.append(batch.numpy())
        if how == "queue":
            queue.put(batch)
            assert torch.equal(queue.get(), batch)
        else:
            batch.share_memory_()
    del batch
    gc.collect()
    assert [set(view.flat) for view in views] == [{row} for row in range(30)]


def test_an_expanded_tensor_keeps_its_strides_over_its_own_bytes():
    mask, leased = only_batch(lambda: torch.ones(1024, 1024).tril().expand(128, -1, -1))
    assert (mask.stride(), leased) == ((0, 1024, 1), 4 * MIB)
    assert torch.equal(mask[127], torch.ones(1024, 1024).tril())


def test_overlapping_views_have_one_storage():
    def shifted():
        tokens = torch.arange(MIB).view(64, -1)
        return tokens[:, :-1], tokens[:, 1:]

    (inputs, labels), leased = only_batch(shifted)
    assert (labels.data_ptr() - inputs.data_ptr(), labels.stride(), leased) == (8, (MIB // 64, 1), 8 * MIB)


@pytest.mark.parametrize(
    "parts",
    [
        lambda t: [t[5]],
        lambda t: [t[:, 7]],
        lambda t: [t[:, 7].expand(50, -1)],
        lambda t: [t[0], t[-1], t[0, 1:]],
        lambda t: [t[:, :2], t[:, 2]],
    ],
)
def test_a_small_slice_of_a_large_tensor_crosses_alone(parts):
    large = torch.arange(4 * MIB, dtype=torch.int32).view(2048, -1)
    batch, leased = only_batch(lambda: parts(large))
    assert 0 < leased <= 32 << 10 and all(map(torch.equal, batch, parts(large)))
    assert [0 in tensor.stride() for tensor in batch] == [0 in tensor.stride() for tensor in parts(large)]


def test_small_slices_that_overlap_still_do():
    large = torch.zeros(2048, 2048)
    (first, second), _ = only_batch(lambda: (large[:, :2], large[:, 1:3]))
    first.fill_(1)
    assert second.sum(0).tolist() == [2048, 0]


@pytest.mark.parametrize(
    "form, crosses",
    [
        (lambda a: a, True),
        (lambda a: a.T, True),
        (lambda a: a[::-1, ::2], True),
        (lambda a: a.view("datetime64[s]"), True),
        (lambda a: a.view([("x", "i4"), ("y", "f4")]), True),
        (lambda a: np.broadcast_to(a[0], a.shape), True),
        (lambda a: a[:2], False),
        (lambda a: a.astype(">i8"), False),
        (lambda a: a.astype(object), False),
        (np.ma.masked_array, False),
    ],
)
def test_a_large_array_crosses_through_the_pool_and_arrives_as_a_pickle_of_it_would(form, crosses):
    array = form(np.arange(120_000).reshape(300, 400))
    loader = DataLoader(range(1), num_workers=1, collate_fn=lambda _: [array, array])
    ((first, second),), expected = loader, pickle.loads(pickle.dumps(array, 4))
    describe = lambda a: (type(a), a.dtype, a.strides, a.flags.writeable, a.tolist())  # noqa: E731
    assert describe(first) == describe(expected) and second is first
    assert (loader.stats()["peak_reserved"] > 0, loader.stats()["leased"]) == (crosses, 0)


def test_a_tensor_and_numpys_view_of_it_both_arrive():
    def both():
        tensor = default_collate([torch.arange(50_000)])
        return tensor, tensor.numpy(), torch.from_numpy(tensor.numpy())

    batch, _ = only_batch(both)
    assert [part.tolist() for part in batch] == [[list(range(50_000))]] * 3


def test_a_worker_that_is_a_thread_of_the_main_process_gives_its_batch_directly():
    batches = iter(DataLoader(range(1), num_workers=1))
    assert batches._collate_fn([1, 2]).tolist() == [1, 2]


def test_a_sample_in_shared_memory_is_still_a_view_of_the_dataset():
    scores = torch.zeros(4, 3).share_memory_()
    for row in DataLoader(scores, batch_size=None, num_workers=1):
        row += 1
    assert scores.sum() == 12


@pytest.mark.parametrize("workers", [0, 1])
def test_a_subclass_is_finalised_once_and_may_have_any_attributes(workers):
    ends = []

    @dataclasses.dataclass
    class Closing(DataLoader):
        limit: str

        def __post_init__(self):
            super().__init__(range(2), num_workers=workers)

        def __del__(self):
            ends.append(self.limit)

    loader = Closing("its own")
    assert [int(batch) for _ in range(2) for batch in loader] == [0, 1, 0, 1] and not ends
    del loader
    gc.collect()
    assert ends == ["its own"]


@pytest.mark.parametrize("given", [{}, {"pin_memory": True}, {"limit": "1MiB"}])
def test_a_loader_rebuilt_from_what_differs_from_its_signature_is_the_same(given):
    loader = DataLoader(range(2), **given)
    parameters = inspect.signature(loader.__init__).parameters
    changed = {
        name: value
        for name in ("pin_memory", "limit")
        if (value := vars(loader)[name]) is not parameters[name].default
    }
    assert changed == given


@pytest.mark.skipif(not importlib.util.find_spec("lightning"), reason="it needs Lightning")
def test_lightning_keeps_pin_memory_off():
    from lightning.fabric.utilities.data import _update_dataloader

    loader = DataLoader(range(2), pin_memory=False)
    assert _update_dataloader(loader, torch.utils.data.SequentialSampler(range(2))).pin_memory is False


@pytest.mark.parametrize("uses_gpu", [False, pytest.param(True, marks=needs_gpu)])
def test_a_forked_child_makes_its_own_loader_and_pool(uses_gpu):
    program = """
        import os, sys, torch, pinpool.torch
        if sys.argv[1] == "True":
            torch.zeros(1).cuda()
        inherited = pinpool.torch.DataLoader(range(4), 2, num_workers=1)
        def work():
            loaders = inherited, pinpool.torch.DataLoader(range(4), 2, num_workers=1)
            batches, pool = [batch for loader in loaders for batch in loader], pinpool.Pool(pinned=False)
            array = pool.zeros(3)
            print(torch.cat(batches).sum().item(), array.sum(), loaders[1].stats()["leased"] > 0, flush=True)
            return batches, array
        kept = work()
        if os.fork() == 0:
            kept = work()
            os._exit(0)
        os.wait()
    """
    assert run(program, uses_gpu, env=QUIET).splitlines() == ["12 0.0 True"] * 2


@needs_gpu
def test_a_loader_starts_no_cuda_and_pins_nothing_unasked():
    program = """
        import os, torch, pinpool.torch
        def collate(samples):
            return torch.tensor(samples).cuda().add(1).cpu()
        loader = pinpool.torch.DataLoader(range(4), 2, num_workers=1, collate_fn=collate)
        print([batch.tolist() for _ in range(2) for batch in loader], flush=True)
        list(pinpool.torch.DataLoader(range(4)))
        if os.fork() == 0:
            print(torch.ones(2).cuda().sum().item(), flush=True)
            os._exit(0)
        os.wait()
        for workers in (1, 0):
            batches = pinpool.torch.DataLoader(range(3), num_workers=workers)
            print(*[(batch.is_pinned(), batch.cuda(non_blocking=True).item()) for batch in batches])
    """
    assert run(program, env=QUIET).splitlines() == [
        "[[1, 2], [3, 4], [1, 2], [3, 4]]",
        "2.0",
        "(False, 0) (False, 1) (False, 2)",
        "(False, 0) (False, 1) (False, 2)",
    ]


@needs_gpu
def test_workers_may_return_tensors_on_the_gpu():
    program = """
        import torch, pinpool.torch
        collate = lambda samples: (torch.tensor(samples).cuda(), torch.tensor(samples))
        options = dict(num_workers=1, collate_fn=collate, persistent_workers=True)
        loader = pinpool.torch.DataLoader(range(4), 2, **options)
        print([(on_gpu + on_host.cuda()).tolist() for on_gpu, on_host in loader])
    """
    assert run(program, env=QUIET | {"TORCH_CPP_LOG_LEVEL": "ERROR"}) == "[[0, 2], [4, 6]]"
