"""pinpool as PyTorch's pinned allocator, and a faster `DataLoader`."""

import threading
from typing import Any

from . import _native, _shim
from ._loader import DataLoader
from ._settings import Installation, Size

__all__ = ["DataLoader", "install", "stats"]

_installation = Installation()
_lock = threading.Lock()


def install(
    limit: Size | None = None,
    *,
    reserve: Size | None = None,
    source: str | None = None,
    device: int | None = None,
    **settings: Any,
) -> None:
    """Makes pinpool PyTorch's pinned allocator. Nothing else in the program has to change.

    It takes the settings of `Pool`, and makes no CUDA call: the pool is made for the first pinned tensor.
    By default, the limit is all of the machine's memory, the source is "auto", and the device is one
    that the program uses already. `source="huge_pages"` is no faster than "shared" from Linux 6.1 on,
    and a forked child, such as a `DataLoader` worker, crashes if it reads such a tensor.

    Tensors that were pinned before stay valid, and calling it again does no harm. The first call with a
    version of PyTorch compiles a small shim, which is then kept in PyTorch's folder for extensions.

    Raises:
        ValueError: A setting is wrong.
        RuntimeError: There is no C++ compiler, or this PyTorch is not supported. PyTorch is left as it was.
    """
    with _lock:
        chosen = _installation.check(
            device, {"limit": limit, "reserve": reserve, "source": source, **settings}
        )
        if chosen:
            _native.configure_torch(*chosen)
            _shim.attach(allocates=True)
            _installation.chosen = chosen


def stats() -> dict[str, Any]:
    """The pool's figures, as from `Pool.stats`. There are none until the first pinned tensor."""
    pool = _native.torch_pool()
    return pool.stats() if pool else {}
