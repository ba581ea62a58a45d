"""Outside Linux, `install` and the `DataLoader` say once what they leave to PyTorch, and change nothing."""

import sys

import pytest
from conftest import DRIVER, run

pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(sys.platform == "linux", reason="it needs another system than Linux")

# `said` has pinpool's warnings, each with the file that it points at.
PROLOGUE = """
        import warnings, torch, pinpool.torch
        from torch.utils.data import dataloader
        said, stock_init = [], dataloader._BaseDataLoaderIter.__init__
        warnings.simplefilter("always")
        def note(text, category, file, *_):
            if "pinpool" in str(text):
                said.append(f"{file} {text}")
        warnings.showwarning = note
"""
EPILOGUE = """
        assert dataloader._BaseDataLoaderIter.__init__ is stock_init and pinpool.torch.stats() == {}
        assert set(pinpool.torch.activity().values()) == {0}
        print(*said, sep="\\n")
"""


def test_install_says_so_once_and_the_program_runs_as_it_would_without():
    program = """
        pinpool.torch.install(limit="1GiB"), pinpool.torch.install()
        loader = torch.utils.data.DataLoader(range(4), batch_size=2, num_workers=1, pin_memory=True)
        assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]]
    """
    assert run(PROLOGUE + program + EPILOGUE) == (
        "<string> pinpool leaves pinned tensors and pageable copies and loaders to PyTorch: "
        "its own need Linux"
    )


def test_install_still_refuses_a_wrong_setting_and_names_only_the_parts_that_were_asked_for():
    program = """
        try:
            pinpool.torch.install(limit="lots")
        except ValueError:
            pinpool.torch.install(copies=False, loaders=False)
    """
    assert run(PROLOGUE + program + EPILOGUE) == (
        "<string> pinpool leaves pinned tensors to PyTorch: its own need Linux"
    )


def test_the_first_loader_that_has_workers_says_so_and_all_give_pytorchs_batches():
    program = """
        assert list(pinpool.torch.DataLoader(range(2))) == [0, 1] and not said
        for _ in range(2):
            loader = pinpool.torch.DataLoader(range(4), 2, num_workers=1, pin_memory=True, limit="1MiB")
            assert [batch.tolist() for batch in loader] == [[0, 1], [2, 3]] and loader.stats() == {}
    """
    assert (
        run(PROLOGUE + program + EPILOGUE) == "<string> pinpool leaves loaders to PyTorch: its own need Linux"
    )


def test_the_check_of_an_installation_names_those_parts_and_succeeds():
    report = run("import runpy; runpy.run_module('pinpool', run_name='__main__')")
    for part in ("pinned tensors", "pageable copies", "loaders"):
        assert f"{part}: left to PyTorch" in report
    assert "pools: work" in report and ("driver: for CUDA" in report) == (DRIVER is not None)
