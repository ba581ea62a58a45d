"""A pool that hands out NumPy arrays."""

import math
import operator
import sys
from collections.abc import Sequence
from typing import Any, SupportsIndex

import numpy as np
from numpy.typing import DTypeLike, NDArray

from .. import _native
from .settings import Size, check_device, choose

Shape = SupportsIndex | Sequence[SupportsIndex]


class Pool:
    """A pool of pinned host memory. Any thread may use it, and its arrays may outlive it.

    Args:
        limit: The most that it may ever pin, in bytes or as text such as "4GiB" or "25%". The default
            is a quarter of the memory that the process may use.
        reserve: How much to pin at once.
        source: "alloc_host", which is the default, "huge_pages", "shared", "expandable", "auto" or "managed".
        device: The GPU whose context it opens. Its memory is pinned for all of them.
        pinned: False gives the same pool over ordinary memory, which needs no GPU.
        **settings: `numa_node`, `release_idle_after` in seconds, `check` and `scrub`, as in Rust.

    A setting that is not given is read from its variable, such as `PINPOOL_LIMIT`.

    Raises:
        ValueError: A setting is wrong.
        RuntimeError: There is no driver, or no such GPU.
    """

    def __init__(
        self,
        limit: Size | None = None,
        *,
        reserve: Size | None = None,
        source: str | None = None,
        device: int = 0,
        pinned: bool = True,
        **settings: Any,
    ) -> None:
        chosen = choose({"limit": limit, "reserve": reserve, "source": source, **settings})
        self._native = _native.NativePool(chosen, check_device(device) if pinned else None, "arrays")

    def empty(self, shape: Shape, dtype: DTypeLike = float, *, timeout: float | None = None) -> NDArray[Any]:
        """An array that is not cleared. Its block goes back when its last view dies.

        At the limit, it waits for freed blocks whose copies are ending. With a `timeout` in seconds,
        which may be `math.inf`, it waits that long for other threads to let go of arrays too.

        Raises:
            MemoryError: There is no room. The message has the pool's figures.
        """
        dtype = np.dtype(dtype)
        if dtype.hasobject:
            raise TypeError(f"{dtype} holds Python objects, which cannot be in pinned memory")
        if dtype.itemsize == 0:
            raise TypeError(f"{dtype} has no size; give it a length, such as 'U10'")
        axes = shape if isinstance(shape, Sequence) or np.ndim(shape) else [shape]  # type: ignore[arg-type]
        lengths = [operator.index(length) for length in axes]  # type: ignore[union-attr]
        if any(length < 0 for length in lengths):
            raise ValueError(f"the shape {shape} has a negative length")
        size = math.prod(lengths) * dtype.itemsize
        if size > sys.maxsize:
            raise MemoryError(f"cannot lease {size} bytes: no machine has that many")
        return np.ndarray(lengths, dtype, buffer=np.asarray(self._native.allocate(size, timeout)))

    def zeros(self, shape: Shape, dtype: DTypeLike = float, *, timeout: float | None = None) -> NDArray[Any]:
        """As `empty`, with every byte set to zero."""
        array = self.empty(shape, dtype, timeout=timeout)
        array.reshape(-1).view(np.uint8).fill(0)
        return array

    def trim(self, keep: int = 0) -> int:
        """Unpins wholly free chunks until at most `keep` bytes are reserved, and returns their bytes.

        That can wait for all work on the GPU.
        """
        return self._native.trim(keep)

    def stats(self) -> dict[str, Any]:
        """What the pool holds and has done: the fields of Rust's `Stats`, with `pin_time` in seconds."""
        return self._native.stats()


def note_use(array: Any, stream: Any, device: int = 0) -> None:
    """Keeps an array's block from being reused until all that is now queued on a stream has ended.

    Call it after queuing a copy or a kernel that uses the array.

    Args:
        array: An array from a `Pool`, or any view of it: a NumPy array, a tensor or a `memoryview`.
        stream: A stream of PyTorch's or CuPy's, any object with `__cuda_stream__`, or a bare handle.
        device: The stream's GPU, if the stream does not say.

    Raises:
        ValueError: The array is not from a pool, or the stream is not a CUDA stream of that GPU.
    """
    handle, device = _handle_and_device(stream, device)
    if hasattr(array, "data_ptr"):
        address, size = array.data_ptr(), array.numel()
    else:
        array = np.asarray(array)
        address, size = array.ctypes.data, array.size
    if size:
        _native.note_use(address, check_device(device), handle)


def _handle_and_device(stream: Any, device: int) -> tuple[int, int]:
    torch = sys.modules.get("torch")
    if torch and isinstance(stream, torch.Stream):
        if stream.device.type != "cuda":
            raise ValueError(f"{stream} is not a CUDA stream")
        # Only this subclass has the handle in every version.
        identity = {name: getattr(stream, name) for name in ("stream_id", "device_index", "device_type")}
        return torch.cuda.Stream(**identity).cuda_stream, stream.device_index
    if hasattr(stream, "device_id"):
        return stream.ptr, stream.device_id if stream.device_id >= 0 else device
    if hasattr(stream, "__cuda_stream__"):
        return stream.__cuda_stream__()[1], device
    return operator.index(stream), device
