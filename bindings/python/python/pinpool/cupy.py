"""pinpool as CuPy's pinned allocator."""

import threading
from typing import Any

import cupy

from . import _native
from ._pools import owner
from ._pools.settings import Installation, Size

_installation = Installation()
_lock = threading.RLock()


class _OutOfMemory(cupy.cuda.runtime.CUDARuntimeError, MemoryError):  # type: ignore[misc]
    """CuPy copies from pageable memory instead, but only if it gets the runtime's own error."""

    def __init__(self, text: str) -> None:
        cuda_error_memory_allocation = 2
        super().__init__(cuda_error_memory_allocation)
        self.args = (text,)

    def __reduce__(self) -> Any:
        return type(self), self.args


def install(
    limit: Size | None = None,
    *,
    reserve: Size | None = None,
    source: str | None = None,
    device: int | None = None,
    **settings: Any,
) -> None:
    """Makes pinpool CuPy's pinned allocator, for `cupyx.empty_pinned` and for CuPy's own copies.

    It takes the settings of `Pool`, and makes no CUDA call. By default, the limit is all of the machine's
    memory, the source is "auto", and the device is the one that is current at the first allocation.
    Calling it again does no harm.
    """
    with _lock:
        chosen = _installation.check(
            device, {"limit": limit, "reserve": reserve, "source": source, **settings}
        )
        _installation.chosen = _installation.chosen or chosen
        cupy.cuda.set_pinned_memory_allocator(_allocate)


def stats() -> dict[str, Any]:
    """The pool's figures, as from `Pool.stats`. There are none until the first allocation."""
    return next((pool.stats() for pool in owner.made_for("cupy")), {})


def trim() -> int:
    """Unpins the pool's wholly free chunks, and returns their bytes."""
    return sum(pool.trim(0) for pool in owner.made_for("cupy"))


@owner.per_process
def _pool() -> _native.NativePool:
    assert _installation.chosen
    settings, device = _installation.chosen
    return _native.NativePool(settings, cupy.cuda.Device().id if device is None else device, "cupy")


def _allocate(size: int) -> Any:
    try:
        # CuPy keeps a block that it stages through until that copy has ended.
        return cupy.cuda.PinnedMemoryPointer(_pool().allocate(size, None), 0)
    except MemoryError as error:
        raise _OutOfMemory(str(error)) from None
