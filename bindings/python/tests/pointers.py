"""Prints what the driver and the runtime say of seven pinned tensors, at three bytes of each.

pointers.py stock|installed LARGEST_FILE
"""

import ctypes
import pathlib
import resource
import sys
from ctypes import byref, c_size_t, c_void_p

import pinpool.torch
import torch

if sys.argv[1] == "installed":
    pinpool.torch.install()
torch.zeros(1).cuda()
if sys.argv[2] != "unlimited":
    resource.setrlimit(resource.RLIMIT_FSIZE, (int(sys.argv[2]),) * 2)
loaded = pathlib.Path("/proc/self/maps").read_text().split()
runtime, driver = (
    ctypes.CDLL(next(name for name in loaded if "libcudart" in name)),
    ctypes.CDLL("libcuda.so.1"),
)
driver.cuCtxGetCurrent(byref(context := c_size_t()))

# The numbers of `CUpointer_attribute`.
ATTRIBUTES = {
    "context": 1,
    "type": 2,
    "device": 3,
    "host": 4,
    "sync": 6,
    "managed": 8,
    "ordinal": 9,
    "ipc": 10,
}
ATTRIBUTES |= {"start": 11, "size": 12, "mapped": 13, "handles": 14, "rdma": 15, "access": 16, "pool": 17}


def ask(call, *arguments):
    """The status, and the answer that the call writes through its first argument."""
    return call(byref(answer := c_size_t()), *arguments), answer.value


def answers(tensor, at):
    pointer, first, end = c_void_p(at), tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes
    found = {name: ask(driver.cuPointerGetAttribute, number, pointer) for name, number in ATTRIBUTES.items()}
    found["runtime's device"] = ask(runtime.cudaHostGetDevicePointer, pointer, 0)
    found["driver's device"] = ask(driver.cuMemHostGetDevicePointer_v2, pointer, 0)
    found["base"] = ask(driver.cuMemGetAddressRange_v2, byref(length := c_size_t()), pointer)
    # The driver's own memory is pinned for every GPU as it is. Registered memory needs the flag 1 for that.
    status, flags = ask(runtime.cudaHostGetFlags, pointer)
    found["flags"] = status, flags | 1
    found["block"] = ask(driver.cuPointerGetAttribute, 7, pointer)[0], 0
    status = runtime.cudaPointerGetAttributes(record := (c_size_t * 16)(), pointer)
    found |= {f"record {field}": (status, record[field]) for field in range(3)}
    # Addresses differ between processes, and so do the bounds of the allocation around a tensor.
    for start, size in [("start", found.pop("size")[1]), ("base", length.value)]:
        found[start] = found[start][0], found[start][1] <= first and end <= found[start][1] + size
    names = {at: "itself", context.value: "the context"}
    return {name: (status, names.get(value, value)) for name, (status, value) in found.items()}


sizes = [100, 4096, 300_000, 1 << 20, 5 << 20, 40 << 20, 600 << 20]
for tensor in [torch.empty(size, dtype=torch.uint8, pin_memory=True) for size in sizes]:
    for offset in (0, len(tensor) // 2, len(tensor) - 1):
        print(len(tensor), offset, answers(tensor, tensor.data_ptr() + offset))
assert pinpool.torch.activity()["pinned_tensors"] == 7 * (sys.argv[1] == "installed")
