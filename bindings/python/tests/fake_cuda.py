"""Tensors that carry the CUDA key, in a PyTorch without CUDA. See `fake_cuda.cpp`."""

import ctypes
import sys
from ctypes import byref, c_bool, c_int, c_size_t, c_void_p

import pinpool.torch
import torch
from conftest import DRIVER

MIB = 1 << 20


class State(ctypes.Structure):
    _fields_ = [("stream", c_void_p), ("stock_copies", c_int), ("waits", c_int), ("refuses_waits", c_bool)]


library = ctypes.CDLL(sys.argv[1])
library.start.restype = ctypes.POINTER(State)
state, context, stream = library.start().contents, c_void_p(), c_void_p()
assert DRIVER.cuInit(0) == DRIVER.cuDevicePrimaryCtxRetain(byref(context), 0) == 0
assert DRIVER.cuCtxSetCurrent(context) == DRIVER.cuStreamCreate(byref(stream), 1) == 0
state.stream = stream


def gpu_like(tensor, view=lambda whole: whole):
    """This PyTorch cannot make a view of the result, so that is done first."""
    made, address = view(torch.empty_like(tensor)).detach(), c_void_p()
    assert DRIVER.cuMemAlloc_v2(byref(address), c_size_t(tensor.nbytes)) == 0
    library.move_to_gpu(c_void_p(made._cdata), address)
    return made


def read(on_gpu):
    back = torch.empty_strided(on_gpu.shape, on_gpu.stride(), dtype=on_gpu.dtype)
    to, start = c_void_p(back.data_ptr()), c_void_p(on_gpu.data_ptr())
    assert DRIVER.cuMemcpyDtoHAsync_v2(to, start, c_size_t(back.nbytes), stream) == 0
    assert DRIVER.cuStreamSynchronize(stream) == 0
    return back


def is_staged(to, source, non_blocking=False):
    """Makes a copy, which exactly one of pinpool and PyTorch must take. Ours must have the right bytes."""
    figures = lambda: (pinpool.torch.activity()["staged_bytes"], state.stock_copies, state.waits)  # noqa: E731
    before = figures()
    to.copy_(source, non_blocking=non_blocking)
    moved = tuple(now - then for now, then in zip(figures(), before, strict=True))
    if moved == (0, 1, 0):
        return False
    assert moved == (to.nbytes, 0, not non_blocking), moved
    assert torch.equal(read(to), source) if source.is_cpu else torch.equal(to, read(source))
    return True
