"""Putting pinpool behind PyTorch's pinned tensors, its copies of ordinary memory, and its loaders."""

import sys
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from .. import _native
from .._loader import route
from .._pools import owner
from .._pools.settings import Installation, Size
from .._pytorch.shims import attach, build

TENSORS, COPIES, LOADERS = "pinned tensors", "pageable copies", "loaders"
NEEDS_LINUX = "its own need Linux"
# For each part that was asked for, why it does not work, or None if it does.
faults: dict[str, str | None] = {}

_installation = Installation()
_lock = threading.Lock()


def install(
    limit: Size | None = None,
    *,
    reserve: Size | None = None,
    source: str | None = None,
    device: int | None = None,
    copies: bool = True,
    loaders: bool = True,
    **settings: Any,
) -> None:
    """Speeds up a whole PyTorch program. Nothing else in it has to change.

    From here on, pinned tensors come from a pool, and large copies between ordinary memory and a GPU pass
    through that pool on several threads. Every loader that has workers and `pin_memory=True` collates
    straight into a second pool, which they all share. `copies=False` and `loaders=False` leave those out.

    It takes the settings of `Pool`, and makes no CUDA call: each pool is made when it is first needed.
    `limit` bounds each of the two. By default the first may take all of the machine's memory, and the
    loaders a quarter of it, divided by the ranks on the host. The source is "auto", and the device is one
    that the program uses already. `source="huge_pages"` is no faster than "shared" from Linux 6.1 on,
    and a forked child, such as a `DataLoader` worker, crashes if it reads such a tensor.

    Tensors that were pinned before stay valid. Calling it again does no harm, and adds any part that was
    left out. If a part cannot work with this PyTorch, one warning says why, and the others go on.

    All three parts need Linux. Elsewhere it says so once, and the program runs as it would without it.

    Raises:
        ValueError: A setting is wrong.
        RuntimeError: This PyTorch is not supported, or no part can work. PyTorch is left as it was.
    """
    given = {"limit": limit, "reserve": reserve, "source": source, **settings}
    with _lock:
        chosen = _installation.check(device, given)
        parts = [
            part for part, is_wanted in [(TENSORS, True), (COPIES, copies), (LOADERS, loaders)] if is_wanted
        ]
        found = _start(parts, chosen, given) if sys.platform == "linux" else dict.fromkeys(parts, NEEDS_LINUX)
        new = {part: fault for part, fault in found.items() if fault and part not in faults}
        faults.update(found)
        attach.has_warned = bool(faults[TENSORS])
        _installation.chosen = _installation.chosen or chosen
    if new:
        warnings.warn(_describe(new), stacklevel=2)


def _start(
    parts: list[str], chosen: tuple[_native.Settings, int | None] | None, given: dict[str, Any]
) -> Mapping[str, str | None]:
    """Returns each part's fault, or raises `RuntimeError` if no part works."""
    build.check_pytorch()
    if chosen:
        _native.configure_torch(*chosen)
        _installation.given = {name: value for name, value in given.items() if name != "pinned"}
    for_loaders = _installation.given | {"reserve": None, "source": None}
    starts: dict[str, Callable[[], None]] = {
        TENSORS: lambda: attach.allocator(allocates=True),
        COPIES: attach.copies,
        LOADERS: lambda: route.take_over(for_loaders),
    }
    build.prepare(["allocator", "copies"] if COPIES in parts else ["allocator"])
    found = {part: _fault_of(starts[part]) for part in parts}
    if all((faults | found).values()):
        raise RuntimeError(_describe(found))
    return found


def _fault_of(start: Callable[[], None]) -> str | None:
    try:
        start()
    except RuntimeError as error:
        return str(error)
    return None


def _describe(found: Mapping[str, str | None]) -> str:
    by_fault = {fault: [part for part in found if found[part] == fault] for fault in found.values()}
    return "\n".join(
        f"pinpool leaves {' and '.join(parts)} to PyTorch: {fault}" for fault, parts in by_fault.items()
    )


def activity() -> dict[str, int]:
    """What each part has done so far in this process.

    Returns:
        "pinned_tensors": How many pinned tensors have come from the pool.
        "staged_bytes": The bytes of the copies that have passed through it.
        "loader_batches": How many batches have crossed from workers through a pool.
        "loader_fallbacks": How many have taken PyTorch's own route instead, in whole or in part.
    """
    return {
        "pinned_tensors": attach.pinned_tensors() if faults.get(TENSORS, "") is None else 0,
        "staged_bytes": _native.staged_bytes(),
        **route.counts,
    }


def stats() -> dict[str, Any]:
    """The figures of the pool for pinned tensors and copies, as from `Pool.stats`, once it has been made."""
    return next((pool.stats() for pool in owner.made_for("tensors")), {})
