"""Which of PyTorch's copies `install()` takes. These run on the stand-in, in a PyTorch without CUDA."""

import os
import pathlib
import sys
import textwrap

import pytest
from conftest import DRIVER, HERE, needs_shims, run

torch = pytest.importorskip("torch")
pytestmark = [
    needs_shims,
    pytest.mark.skipif(not hasattr(DRIVER, "sim_control"), reason="it needs the stand-in driver"),
    pytest.mark.skipif(torch.backends.cuda.is_built(), reason="it needs a PyTorch without CUDA"),
    pytest.mark.skipif(
        sys.platform == "linux" and len(os.sched_getaffinity(0)) < 2, reason="one core stages nothing"
    ),
]


@pytest.fixture(scope="module")
def faked(tmp_path_factory):
    from pinpool._pytorch.shims import build

    library = tmp_path_factory.mktemp("fake") / "fake_cuda.so"
    build.compile_library(pathlib.Path(__file__).with_name("fake_cuda.cpp"), library, ["-O0"])
    start = "from fake_cuda import *\nlarge = torch.rand(2, 8, 256, 257)\non_gpu = gpu_like(large)\n"
    return lambda program: run(start + textwrap.dedent(program), library, env=HERE).split()


def test_large_plain_copies_of_ordinary_memory_are_taken_and_no_others(faked):
    program = """
        assert not is_staged(on_gpu, large)
        pinpool.torch.install()
        last, pairs = large.to(memory_format=torch.channels_last), torch.rand(MIB, dtype=torch.complex64)
        pinned = torch.from_numpy(pinpool.Pool().empty(large.shape, "float32"))
        assert is_staged(on_gpu, large) and is_staged(gpu_like(last), last)
        assert is_staged(gpu_like(large, lambda t: t.view(-1)[3:-1]), large.view(-1)[1:-3], non_blocking=True)
        assert is_staged(gpu_like(pairs), pairs)
        for to, source in [
            (gpu_like(large[0]), large[0]),
            (on_gpu, last),
            (on_gpu, large.int()),
            (on_gpu, large[:1]),
            (gpu_like(large, lambda t: t[..., 1:]), large[..., 1:]),
            (on_gpu, torch._neg_view(large)),
            (gpu_like(pairs), pairs.conj()),
            (on_gpu, pinned),
            (pinned, on_gpu),
            (on_gpu, gpu_like(large)),
        ]:
            print(is_staged(to, source))
        # That needs four cores, and is right either way.
        is_staged(torch.empty_like(large), on_gpu)
        print(pinpool.torch.stats()["leased"])
    """
    assert faked(program) == ["False"] * 10 + ["0"]


def test_only_a_blocking_copy_counts_as_a_wait_and_it_raises_before_it_writes(faked):
    program = """
        pinpool.torch.install()
        state.refuses_waits = True
        print(is_staged(on_gpu, large, non_blocking=True))
        try:
            on_gpu.copy_(large + 1)
        except RuntimeError as error:
            print("synchronizing" in str(error), torch.equal(read(on_gpu), large))
    """
    assert faked(program) == ["True"] * 3


def test_pytorch_copies_in_a_capture_in_a_forked_child_and_when_asked_to(faked):
    program = """
        import os, warnings
        pinpool.torch.install(copies=False)
        print(is_staged(on_gpu, large))
        pinpool.torch.install()
        assert DRIVER.cuStreamBeginCapture_v2(stream, 0) == 0
        print(is_staged(on_gpu, large))
        assert DRIVER.cuStreamEndCapture(stream, byref(c_void_p())) == 0
        print(is_staged(on_gpu, large), flush=True)
        warnings.simplefilter("ignore")
        if os.fork() == 0:
            print(is_staged(on_gpu, large), flush=True)
            os._exit(0)
        os.wait()
    """
    assert faked(program) == ["False", "False", "True", "False"]


@pytest.mark.parametrize("settings", ["limit='4KiB'", "device=99"])
def test_pytorch_copies_when_no_pinned_memory_can_be_had(faked, settings):
    assert faked(f"pinpool.torch.install({settings}); print(is_staged(on_gpu, large))") == ["False"]
