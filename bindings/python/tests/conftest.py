"""What the tests share. Those that need a GPU, or only some driver, say so when they are skipped."""

import ctypes
import importlib.util
import os
import pathlib
import signal
import subprocess
import sys
import textwrap
import threading

import pinpool
import pytest

# A shell starts a background job with Ctrl-C ignored, and some tests press it.
signal.signal(signal.SIGINT, signal.default_int_handler)

# A test's programs must be quiet, so any shim is compiled before the first of them.
if importlib.util.find_spec("torch"):
    importlib.import_module("pinpool._pytorch.shims.build").prepare(["allocator", "copies"])

# An environment in which `samples` can be imported.
HERE = os.environ | {
    "PYTHONPATH": os.pathsep.join([str(pathlib.Path(__file__).parent), os.environ.get("PYTHONPATH", "")])
}

IS_WINDOWS = sys.platform == "win32"
needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="it needs fork")
needs_shims = pytest.mark.skipif(sys.platform != "linux", reason="it needs the shims, which need Linux")
needs_loaders = pytest.mark.skipif(sys.platform != "linux", reason="it needs our loaders, which need Linux")


def run(program, *arguments, **options):
    """Runs a program in a new interpreter, which must succeed quietly, and returns what it prints."""
    command = [sys.executable, "-c", textwrap.dedent(program), *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300, **options)
    assert (result.returncode, result.stderr) == (0, ""), result.stderr[-3000:]
    return result.stdout.strip()


def load_driver():
    for name in ["nvcuda.dll"] if IS_WINDOWS else ["libcuda.so", "libcuda.so.1"]:
        try:
            return ctypes.CDLL(name)
        except OSError:
            pass
    return None


DRIVER = load_driver()
needs_driver = pytest.mark.skipif(DRIVER is None, reason="it needs a GPU or the stand-in driver")
needs_gpu = pytest.mark.skipif(DRIVER is None or hasattr(DRIVER, "sim_control"), reason="it needs a GPU")


class ShutStream:
    """A bare stream whose work does not run until `open` is called."""

    def __init__(self):
        self.flag = pinpool.Pool("4KiB").zeros(1, "uint32")
        context, stream = ctypes.c_void_p(), ctypes.c_void_p()
        assert DRIVER.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
        assert DRIVER.cuCtxSetCurrent(context) == 0
        assert DRIVER.cuStreamCreate(ctypes.byref(stream), 1) == 0
        assert DRIVER.cuStreamWaitValue32_v2(stream, ctypes.c_void_p(self.flag.ctypes.data), 1, 0) == 0
        self.handle = stream.value

    def open(self):
        self.flag[0] = 1
        assert DRIVER.cuStreamSynchronize(ctypes.c_void_p(self.handle)) == 0


@pytest.fixture
def pool_and_shut_stream():
    pool, stream = pinpool.Pool("1MiB", reserve="1MiB"), ShutStream()
    yield pool, stream
    stream.open()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=needs_gpu)])
def device(request):
    return request.param


@pytest.fixture
def disk(monkeypatch):
    """No save in the background writes anything until this is set."""
    from pinpool._checkpoint import queue

    is_ready, land = threading.Event(), queue.Queue.land
    monkeypatch.setattr(queue.Queue, "land", lambda *both: is_ready.wait(20) and land(*both))
    yield is_ready
    is_ready.set(), queue.current().finish()
