"""`python -m pinpool` says which parts work here, and what they gain. It fails if one is broken."""

import argparse
import ctypes
import importlib.util
import platform
import statistics
import sys
import time
import warnings
from collections.abc import Callable

import numpy as np

import pinpool

SIZE = 256 << 20


def describe_gpus() -> list[str]:
    """Prints the driver's version and the GPUs, and returns their names."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")
    except OSError:
        print("driver: none is installed, so there is no GPU")
        return []
    version, count, name, names = ctypes.c_int(), ctypes.c_int(), ctypes.create_string_buffer(256), []
    driver.cuDriverGetVersion(ctypes.byref(version))
    print(f"driver: for CUDA {version.value // 1000}.{version.value % 1000 // 10}")
    status = driver.cuInit(0) or driver.cuDeviceGetCount(ctypes.byref(count))
    for ordinal in range(count.value):
        driver.cuDeviceGetName(name, len(name), ordinal)
        names.append(name.value.decode())
        print(f"GPU {ordinal}: {names[-1]}")
    if not names:
        print(f"The driver sees no GPU (its status is {status}); check CUDA_VISIBLE_DEVICES.")
    return names


def milliseconds() -> dict[str, float]:
    """The time of each job under PyTorch as it is now."""
    import torch

    def median(job: Callable[[], object]) -> float:
        times = []
        for _ in range(3):
            start = time.perf_counter()
            job()
            times.append(1e3 * (time.perf_counter() - start))
        return statistics.median(times)

    on_host = torch.randint(256, (SIZE,), dtype=torch.uint8)
    on_gpu, kept = on_host.cuda(), []
    times = {
        "a new pinned tensor": median(lambda: kept.append(torch.empty_like(on_host, pin_memory=True))),
        "a copy to the GPU": median(on_host.cuda),
        "a copy from the GPU": median(on_gpu.cpu),
    }
    if not torch.equal(on_gpu.cpu(), on_host):
        raise SystemExit("A copy came back wrong.")
    return times


def check_pytorch(has_gpu: bool) -> bool:
    """Prints which parts work, and times them if there is a GPU."""
    import torch

    from . import _install
    from ._pytorch.shims import build

    print(
        f"PyTorch {torch.__version__}, "
        + (f"for CUDA {torch.version.cuda}" if torch.version.cuda else "without CUDA")
    )
    if sys.platform != "linux":
        for part in (_install.TENSORS, _install.COPIES, _install.LOADERS):
            print(f"{part}: left to PyTorch, since pinpool's own need Linux")
        print("load_file, save_file, save_async and offload need none of these.")
        return True
    stock = milliseconds() if has_gpu and torch.cuda.is_available() else None
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            _install.install()
    except RuntimeError as error:
        print(f"No part works: {error}")
        return False
    shims = {_install.TENSORS: "allocator", _install.COPIES: "copies"}
    for part, fault in _install.faults.items():
        how = f" (its shim is {build.origin(shims[part])})" if part in shims and not fault else ""
        print(f"{part}: does not work: {fault}" if fault else f"{part}: works{how}")
    if stock:
        print(f"\n{f'{SIZE >> 20} MiB, in ms':24}{'PyTorch':>8}{'pinpool':>9}")
        for job, ours in milliseconds().items():
            print(f"{job:24}{stock[job]:8.1f}{ours:9.1f}{stock[job] / ours:7.1f}x")
    else:
        print("PyTorch has no GPU here, so nothing is timed.")
    return not any(_install.faults.values())


def main() -> int:
    print(f"pinpool {pinpool.__version__}, Python {platform.python_version()}, NumPy {np.__version__}")
    has_gpu = bool(describe_gpus())
    try:
        pinpool.Pool(pinned=has_gpu).zeros(1024)
    except (MemoryError, RuntimeError, ValueError) as error:
        print(f"pools: do not work: {error}")
        return 1
    print("pools: work" if has_gpu else "pools: work, unpinned")
    if not importlib.util.find_spec("torch"):
        print("PyTorch is not installed, so its parts are not checked.")
        return 0
    return int(not check_pytorch(has_gpu))


if __name__ == "__main__":
    argparse.ArgumentParser("python -m pinpool", description=__doc__).parse_args()
    sys.exit(main())
