"""Pools and their arrays."""

import gc
import math
import os
import signal
import threading

import numpy as np
import pinpool
import pytest
from conftest import needs_driver, needs_fork, run

MIB = 1 << 20


def test_importing_needs_no_gpu_pytorch_or_cupy():
    program = """
        import ctypes, sys, pinpool
        if sys.platform == "win32":
            has_driver = ctypes.windll.kernel32.GetModuleHandleW("nvcuda.dll") != 0
        else:
            has_driver = "libcuda" in open("/proc/self/maps").read()
        print({"torch", "cupy"} & set(sys.modules), has_driver)
        try:
            pinpool.Pool()
        except RuntimeError as error:
            print(error)
    """
    no_gpu = {"LD_LIBRARY_PATH": "", "CUDA_VISIBLE_DEVICES": "", "SIM_CUDA_INIT": "100"}
    lines = run(program, env=os.environ | no_gpu).splitlines()
    assert lines[0] == "set() False" and "no CUDA" in lines[1] and "pinned=False" in lines[1]


@pytest.mark.parametrize(
    "shape, dtype",
    [
        ((256, 3), "float32"),
        (7, np.int8),
        ((), "c16"),
        ((0, 5), bool),
        ([2], [("durée", ">i4")]),
        (np.array([2, 3]), "U3"),
    ],
)
def test_an_array_is_like_numpys_own(shape, dtype):
    pool = pinpool.Pool(MIB, pinned=False)
    pool.empty(shape, dtype).reshape(-1).view(np.uint8).fill(0xAB)
    ours, theirs = pool.zeros(shape, dtype), np.zeros(shape, dtype)
    assert (type(ours), ours.shape, ours.dtype, ours.tobytes()) == (
        np.ndarray,
        theirs.shape,
        theirs.dtype,
        theirs.tobytes(),
    )
    assert ours.flags.writeable and ours.flags.c_contiguous and ours.ctypes.data % 64 == 0


@pytest.mark.parametrize("view", [lambda a: a[5:].reshape(-1, 1), memoryview, np.from_dlpack])
def test_a_block_lives_as_long_as_any_view_of_it(view):
    pool = pinpool.Pool("1MiB", pinned=False)
    array = pool.empty(1024, "float32")
    kept = view(array)
    array[-1] = 7
    del array
    gc.collect()
    assert pool.stats()["leased"] == 4096 and np.asarray(kept).flat[-1] == 7
    del kept
    assert pool.stats()["leased"] == 0
    assert pool.trim() == MIB and pool.stats()["reserved"] == 0


def test_an_array_outlives_its_pool():
    array = pinpool.Pool(pinned=False).zeros(MIB, "uint8")
    gc.collect()
    assert not array.any()


@pytest.mark.parametrize(
    "settings, words",
    [
        ({"limit": "four"}, "limit.*four"),
        ({"limit": -1}, "limit"),
        ({"limit": "1MiB", "reserve": np.int64(2 * MIB)}, "reserve"),
        ({"source": "magic"}, "magic.*huge_pages"),
        ({"limmit": 5}, "limmit"),
    ],
)
def test_a_bad_setting_is_named(settings, words):
    with pytest.raises(ValueError, match=words):
        pinpool.Pool(pinned=False, **settings)


def test_a_setting_comes_from_its_variable_unless_it_is_given(monkeypatch):
    monkeypatch.setenv("PINPOOL_LIMIT", "2MiB")
    monkeypatch.setenv("PINPOOL_SCRUB", "1")
    pool = pinpool.Pool(pinned=False)
    pool.empty(100).fill(7)
    assert pool.stats()["limit"] == 2 * MIB and not pool.empty(100).any()
    assert pinpool.Pool(MIB, pinned=False).stats()["limit"] == MIB
    monkeypatch.setenv("PINPOOL_CHECK", "perhaps")
    with pytest.raises(ValueError, match="PINPOOL_CHECK.*perhaps"):
        pinpool.Pool(pinned=False)


def test_a_bad_request_is_refused():
    pool = pinpool.Pool("1MiB", pinned=False)
    for error, arguments in [
        (ValueError, [(-1, -1)]),
        (TypeError, [3, object]),
        (TypeError, [1.5]),
        (MemoryError, [(2**40, 2**40)]),
    ]:
        with pytest.raises(error):
            pool.empty(*arguments)
    for timeout in (-1, math.nan):
        with pytest.raises(ValueError, match="timeout"):
            pool.empty(1, timeout=timeout)
    with pytest.raises(ValueError, match="no block"):
        pinpool.note_use(np.zeros(3), 0)


def test_exhaustion_is_a_memory_error_with_the_numbers():
    pool = pinpool.Pool("1MiB", pinned=False)
    with pytest.raises(MemoryError, match="1048577 bytes.*limit of 1048576"):
        pool.empty(MIB + 1, "uint8")
    _all = pool.empty(MIB, "uint8")
    with pytest.raises(MemoryError, match="80 bytes.*full.*limit 1048576"):
        pool.empty(10)
    with pytest.raises(MemoryError, match="80 bytes.*within 20ms"):
        pool.empty(10, timeout=0.02)


def test_a_wait_releases_the_gil_and_answers_ctrl_c():
    pool = pinpool.Pool("1MiB", pinned=False)
    held = [pool.empty(MIB, "uint8")]
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        pool.empty(1, timeout=math.inf)
    threading.Timer(0.1, held.clear).start()
    assert pool.empty(MIB, "uint8", timeout=60).size == MIB


@needs_driver
@pytest.mark.parametrize(
    "view", [np.asarray, memoryview, lambda a: pytest.importorskip("torch").from_numpy(a)]
)
def test_a_noted_block_is_not_reused_until_its_stream_has_run(pool_and_shut_stream, view):
    pool, stream = pool_and_shut_stream
    pinpool.note_use(view(pool.empty(MIB, "uint8")[1000:]), stream.handle)
    assert pool.stats()["in_flight"] == MIB
    with pytest.raises(KeyboardInterrupt):
        threading.Timer(0.1, signal.raise_signal, [signal.SIGINT]).start()
        pool.empty(1)
    threading.Timer(0.1, stream.flag.fill, [1]).start()
    assert pool.empty(MIB, "uint8").size == MIB


@needs_fork
def test_a_forked_child_gets_an_error_and_harms_nothing():
    program = """
        import os, pinpool
        pool = pinpool.Pool("1MiB", pinned=False)
        array = pool.zeros(5)
        if os.fork() == 0:
            del array
            try:
                pool.empty(5)
            except RuntimeError as error:
                print("fork" in str(error), flush=True)
            os._exit(0)
        os.wait()
        print(pool.stats()["leased"])
    """
    assert run(program, env=os.environ | {"PYTHONWARNINGS": "ignore"}).split() == ["True", "64"]
