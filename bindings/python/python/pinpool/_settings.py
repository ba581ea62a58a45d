"""A pool's settings, on their way to the compiled half."""

import json
import operator
import sys
import warnings
from typing import Any

from . import _native

Size = int | str
"""A number of bytes, or text such as "4GiB", "1.5G" or "25%"."""


def encode(settings: dict[str, Any]) -> str:
    """Leaves out those that are None."""
    given = {key: value for key, value in settings.items() if value is not None}
    return json.dumps(given, default=operator.index)


def check_device(device: int) -> int:
    if operator.index(device) < 0:
        raise ValueError(f"{device} is no device's number")
    return device


class Installation:
    """The settings of the pool behind another library, which only the first `install` chooses."""

    def __init__(self) -> None:
        self.chosen: tuple[str, int | None] | None = None

    def check(self, device: int | None, settings: dict[str, Any]) -> tuple[str, int | None] | None:
        """Returns the settings, or None if the library has a pool already. It makes no CUDA call."""
        given = {key: value for key, value in settings.items() if value is not None}
        if given.pop("pinned", True) is not True or str(given.get("source")).lower() == "managed":
            raise ValueError("the memory behind a library's pinned allocator must be pinned")
        # As for the libraries' own allocators, only the machine bounds it, and forked children can read it.
        defaults = {"limit": "100%", "source": "shared" if sys.platform == "linux" else "alloc_host"}
        wanted = encode(defaults | given), None if device is None else check_device(device)
        _native.check_settings(wanted[0])
        if self.chosen is None:
            return wanted
        if (given or device is not None) and wanted != self.chosen:
            warnings.warn("pinpool is installed already, so these settings are ignored", stacklevel=3)
        return None
