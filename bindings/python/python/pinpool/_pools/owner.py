"""The one place that makes the package's pools, and that counts what they hold."""

import functools
import os
from collections.abc import Callable, Hashable
from typing import ParamSpec, TypeVar

from .. import _native
from .settings import choose

P = ParamSpec("P")
T = TypeVar("T")


def per_process(make: Callable[P, T]) -> Callable[P, T]:
    """Keeps the first result for each set of arguments. A forked child makes its own."""
    made: dict[Hashable, T] = {}

    @functools.wraps(make)
    def get(*arguments: P.args, **none: P.kwargs) -> T:
        key = os.getpid(), arguments
        return made[key] if key in made else made.setdefault(key, make(*arguments, **none))

    return get


@per_process
def pool(use: str, device: int | None) -> _native.NativePool:
    """The pool for "files", "saves" or "models", pinned unless `device` is None.

    The first holds only a staging ring of up to 32 MiB for each thread. Jobs bound the others themselves.
    """
    given = {"reserve": 0, "source": "auto", "limit": None if use == "files" else "100%"}
    return _native.NativePool(choose(given, {"limit": "256MiB"}), device, use, is_cache=True)


def made_for(use: str) -> list[_native.NativePool]:
    return [each for each in _native.pools() if each.purpose == use]


def stats() -> dict[str, dict[str, int]]:
    """The bytes that this process holds in pools, by what they are for.

    Returns:
        For each of "tensors", "loaders", "files", "saves", "models", "arrays" and "cupy": the bytes
        "reserved", the part of those that is "pinned", and the part that is "idle".
    """
    uses = "tensors", "loaders", "files", "saves", "models", "arrays", "cupy"
    totals = {use: {"reserved": 0, "pinned": 0, "idle": 0} for use in uses}
    for each in _native.pools():
        figures, total = each.stats(), totals[each.purpose]
        total["reserved"] += figures["reserved"]
        total["pinned"] += figures["reserved"] * each.is_pinned
        total["idle"] += figures["cached"] + figures["free"]
    return totals


def trim() -> int:
    """Gives back every pool's wholly free chunks, and returns their bytes. It can wait for the GPU's work."""
    return sum(each.trim(0) for each in _native.pools())
