"""The loaders that `install()` takes over. With no GPU they run unpinned."""

import importlib.util
import pathlib
from concurrent.futures import ThreadPoolExecutor

import pytest
from conftest import HERE, needs_driver, needs_loaders, run

pytest.importorskip("torch")
pytestmark = needs_loaders
QUIET = HERE | {"PYTHONWARNINGS": "ignore"}
FRAMEWORKS = pathlib.Path(__file__).with_name("frameworks.py").read_text()


@pytest.mark.parametrize(
    "framework", ["accelerate", "torchdata", "trainer", "lightning", "timm", "webdataset", "torch_geometric"]
)
def test_a_frameworks_loader_gives_the_same_through_the_pool(framework):
    if not importlib.util.find_spec(package := framework.replace("trainer", "transformers")):
        pytest.skip(f"it needs {package}")
    results = ThreadPoolExecutor().map(
        lambda how: run(FRAMEWORKS, how, framework, env=QUIET), ["stock", "installed"]
    )
    stock, ours = results
    assert ours == stock and len(stock) > len(framework) + 5


def test_only_loaders_that_have_workers_and_pin_are_taken_and_they_share_a_limit():
    program = """
        import samples, torch, pinpool.torch
        from torch.utils.data import DataLoader
        rows, kept = samples.Rows(6, 1 << 15), []
        def counts(loader):
            kept.append(list(loader))
            assert torch.cat(kept[-1])[:, -1].tolist() == list(range(6))
            print("{loader_batches},{loader_fallbacks}".format(**pinpool.torch.activity()))
        early = DataLoader(rows, num_workers=1, pin_memory=True)
        pinpool.torch.install("1MiB", loaders=False)
        counts(early), kept.clear()
        pinpool.torch.install()
        for options in [{"pin_memory": True}, {"num_workers": 1}, {"num_workers": 1, "pin_memory": None}]:
            counts(DataLoader(rows, **options)), kept.clear()
        counts(early)
        counts(DataLoader(rows, num_workers=1, pin_memory=True, multiprocessing_context="spawn"))
    """
    # The limit holds eight of these batches.
    assert run(program, env=QUIET).split() == ["0,0"] * 4 + ["6,0", "8,4"]


@needs_driver
def test_an_objects_own_pinning_is_called():
    program = """
        import samples, torch, pinpool.torch
        samples.pretend_to_have_a_gpu(), pinpool.torch.install()
        class Batch:
            def __init__(self, rows):
                self.rows, self.pinnings = torch.tensor(rows), 0
            def pin_memory(self):
                self.pinnings += 1
                return self
        loader = torch.utils.data.DataLoader(range(4), 2, num_workers=1, pin_memory=True, collate_fn=Batch)
        print([(it.rows.tolist(), it.pinnings) for it in loader], pinpool.torch.activity()["loader_batches"])
    """
    assert run(program, env=QUIET) == "[([0, 1], 1), ([2, 3], 1)] 2"


def test_a_forked_child_has_its_own_pool():
    program = """
        import os, torch, pinpool.torch
        def epoch():
            batches = list(torch.utils.data.DataLoader(range(4), 2, num_workers=1, pin_memory=True))
            print(torch.cat(batches).tolist(), pinpool.torch.activity()["loader_batches"], flush=True)
        pinpool.torch.install(), epoch()
        if os.fork() == 0:
            print(pinpool.stats()["loaders"]["reserved"]), epoch(), os._exit(0)
        os.wait()
    """
    lines = run(program, env=QUIET | {"CUDA_VISIBLE_DEVICES": ""}).splitlines()
    assert lines == ["[0, 1, 2, 3] 2", "0", "[0, 1, 2, 3] 4"]


@pytest.mark.parametrize(
    "variables, share",
    [
        ({}, 25),
        ({"LOCAL_WORLD_SIZE": "8"}, 25 / 8),
        ({"SLURM_NTASKS_PER_NODE": "2", "LOCAL_WORLD_SIZE": ""}, 12.5),
    ],
)
def test_the_default_limit_is_shared_out_among_the_ranks_of_the_host(monkeypatch, variables, share):
    import pinpool
    from pinpool._pytorch import devices

    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    limit = lambda text: pinpool.Pool(text, pinned=False).stats()["limit"]  # noqa: E731
    assert limit(devices.default_limit()) == limit(f"{share}%")
