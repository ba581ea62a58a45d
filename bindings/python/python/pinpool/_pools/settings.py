"""A pool's settings, on their way to the compiled half."""

import numbers
import operator
import warnings
from typing import Any

from .._native import Settings

Size = int | str
"""A number of bytes, or text such as "4GiB", "1.5G" or "25%"."""


def choose(given: dict[str, Any], defaults: dict[str, Any] | None = None) -> Settings:
    """An argument that is not None wins over its `PINPOOL_` variable, and that over a default."""
    return Settings({name: _plain(value) for name, value in given.items()}, defaults or {})


def _plain(value: Any) -> Any:
    """NumPy's integers, as Python's."""
    return int(value) if isinstance(value, numbers.Integral) and not isinstance(value, bool) else value


def check_device(device: int) -> int:
    if operator.index(device) < 0:
        raise ValueError(f"{device} is no device's number")
    return device


class Installation:
    """The settings of the pool behind another library, which only the first `install` chooses."""

    def __init__(self) -> None:
        self.chosen: tuple[Settings, int | None] | None = None
        self.given: dict[str, Any] = {}

    def check(self, device: int | None, settings: dict[str, Any]) -> tuple[Settings, int | None] | None:
        """Returns the settings, or None if the library has a pool already. It makes no CUDA call."""
        given = {key: value for key, value in settings.items() if value is not None}
        is_pinned = given.pop("pinned", True) is True
        # As for the libraries' own allocators, only the machine bounds it, and forked children can read it.
        defaults = {"limit": "100%", "source": "auto"}
        wanted = choose(given, defaults), None if device is None else check_device(device)
        if not is_pinned or wanted[0].is_managed:
            raise ValueError("the memory behind a library's pinned allocator must be pinned")
        if self.chosen is None:
            return wanted
        if (given or device is not None) and wanted != self.chosen:
            warnings.warn("pinpool is installed already, so these settings are ignored", stacklevel=3)
        return None
