"""`pinpool.cupy.install()`."""

import importlib.util

import pytest
from conftest import needs_driver, needs_gpu, run

needs_cupy = pytest.mark.skipif(not importlib.util.find_spec("cupy"), reason="it needs CuPy")


@needs_gpu
@needs_cupy
def test_cupy_pins_through_the_pool_and_its_copies_stay_right():
    program = """
        import cupy, cupyx, numpy, pinpool
        before = cupyx.zeros_pinned(5)
        pinpool.cupy.install()
        pinpool.cupy.install()
        assert pinpool.cupy.stats() == {}
        array = cupyx.empty_pinned(300 << 20, "uint8")
        assert pinpool.cupy.stats()["leased"] == 300 << 20 and cupyx.empty_pinned(0).size == 0
        assert cupy.cuda.runtime.pointerGetAttributes(array.ctypes.data).type == 1
        del array
        with cupy.cuda.Stream(non_blocking=True) as stream:
            busy = cupy.zeros(1 << 30, "float32")
            for _ in range(100):
                busy.fill(0)
            copies = [cupy.asarray(numpy.full(1 << 18, value)) for value in range(50)]
            ours = pinpool.Pool().zeros(1000)
            pinpool.note_use(ours, stream)
            print(all((copy.get() == value).all() for value, copy in enumerate(copies)), before.sum())
        print(pinpool.cupy.stats()["cache_misses"] > 2)
    """
    assert run(program).split() == ["True", "0.0", "True"]


@needs_gpu
@needs_cupy
def test_a_copy_beyond_the_limit_takes_cupys_pageable_route():
    program = """
        import warnings, cupy, cupyx, numpy, pinpool
        warnings.simplefilter("ignore")
        pinpool.cupy.install(limit="4MiB")
        data, held = numpy.arange(1 << 20), cupyx.empty_pinned(4 << 20, "uint8")
        print((cupy.asarray(data).get() == data).all(), cupy.array([cupy.asarray(data[:3])]).sum())
        try:
            cupyx.empty_pinned(1)
        except MemoryError as error:
            print(error.status, "limit" in str(error))
    """
    assert run(program).split() == ["True", "3", "2", "True"]


@needs_driver
def test_the_allocator_that_cupy_is_given_pins_frees_and_refuses():
    """CuPy itself needs a GPU, so a mock takes its place."""
    program = """
        import sys, unittest.mock
        cupy = sys.modules["cupy"] = unittest.mock.Mock()
        cupy.cuda.runtime.CUDARuntimeError = type("CUDARuntimeError", (RuntimeError,), {})
        cupy.cuda.PinnedMemoryPointer, cupy.cuda.Device().id = lambda memory, offset: memory, 0
        import pinpool.cupy
        pinpool.cupy.install(limit="4MiB")
        (allocate,) = cupy.cuda.set_pinned_memory_allocator.call_args.args
        block = allocate(4 << 20)
        print(block.size >> 20, pinpool.stats()["cupy"]["pinned"] >> 20)
        try:
            allocate(1)
        except cupy.cuda.runtime.CUDARuntimeError as error:
            print("limit" in str(error))
        del block
        print(pinpool.cupy.trim() >> 20)
    """
    assert run(program).split() == ["4", "4", "True", "4"]
