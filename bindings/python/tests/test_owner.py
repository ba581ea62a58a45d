"""`pinpool.stats` and `pinpool.trim` see every pool of the process."""

import sys

import pytest
from conftest import needs_driver, run

pytest.importorskip("torch")


def test_each_use_is_counted_while_it_holds_memory_and_the_idle_part_can_be_given_back(tmp_path, device):
    program = """
        import gc, sys, warnings, torch, pinpool.torch
        warnings.simplefilter("ignore")
        device = sys.argv[1]
        def show(figure="pinned" if device == "cuda" else "reserved"):
            print(*[use for use, held in pinpool.stats().items() if held[figure]], "|")
        array = pinpool.Pool(pinned=device == "cuda").zeros(1000)
        model = torch.nn.Sequential(*(torch.nn.Linear(1024, 1024) for _ in range(4))).to(device)
        pinpool.torch.save_async(model.state_dict(), "a.safetensors").result()
        handle = pinpool.torch.offload(model, device)
        (batch,) = pinpool.torch.DataLoader(range(1), num_workers=1, pin_memory=device == "cuda")
        gc.collect(), show()
        saves = pinpool.stats()["saves"]
        assert pinpool.trim() == saves["idle"] == saves["reserved"] > 16 << 20
        show(), handle.remove(), show()
        del array, batch
        show("reserved")
    """
    expected = ["loaders saves models arrays", "loaders models arrays", "loaders arrays", "", ""]
    if sys.platform != "linux":
        expected = [part.removeprefix("loaders ") for part in expected]
    assert [part.strip() for part in run(program, device, cwd=tmp_path).split("|")] == expected


@needs_driver
def test_only_pinned_memory_counts_as_that():
    program = """
        import pinpool
        pools = pinpool.Pool("1MiB", reserve="1MiB"), pinpool.Pool("2MiB", reserve="2MiB", pinned=False)
        array = pools[0].empty(4096, "uint8")
        print(pinpool.stats()["arrays"])
    """
    assert run(program) == str({"reserved": 3 << 20, "pinned": 1 << 20, "idle": (3 << 20) - 4096})
