"""Random copies on a GPU under `install()`, beside stock PyTorch's. See `copy_search.py`."""

import pathlib
import shutil

import pytest
from conftest import needs_gpu, needs_shims, run

pytest.importorskip("torch")
pytestmark = [needs_shims, needs_gpu]
SEARCH = pathlib.Path(__file__).with_name("copy_search.py").read_text()


def test_copies_have_pytorchs_bytes_and_errors_and_planted_faults_show(tmp_path):
    from concurrent.futures import ThreadPoolExecutor

    from pinpool._pytorch.shims import build

    faults = [("to.is_conj() == from.is_conj()", "true"), ("stream.native_handle()", "nullptr")]
    for number, (right, wrong) in enumerate(faults):
        source = shutil.copytree(build.SOURCES, tmp_path / str(number)) / "copies.cpp"
        source.write_text(source.read_text().replace(right, wrong))
    arguments = [["stock"], ["installed"], ["installed", tmp_path / "0"], ["installed", tmp_path / "1"]]
    stock, ours, *faulty = ThreadPoolExecutor().map(lambda given: run(SEARCH, *given).splitlines(), arguments)
    assert ours[:-1] == stock[:-1] and int(ours[-1]) > 2 * len(ours)
    assert [lines[:-2] != stock[:-2] for lines in faulty] == [True, True]


def test_a_fault_on_the_gpu_is_raised_as_pytorchs_own():
    program = """
        import os, sys, torch, pinpool.torch
        if sys.argv[1] == "installed":
            pinpool.torch.install()
        on_host = torch.ones(8 << 20)
        on_gpu = on_host.cuda()
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        torch._assert_async(on_gpu[0] == 0)
        for non_blocking in (False, True):
            for to, source in [(on_host, on_gpu), (on_gpu, on_host)]:
                try:
                    to.copy_(source, non_blocking)
                except RuntimeError as error:
                    print(type(error).__name__, str(error).splitlines()[0], flush=True)
        os._exit(0)
    """
    stock = run(program, "stock")
    assert run(program, "installed") == stock and stock.count("device-side assert") == 4
