"""Pinned host memory with little waste and a fast start.

`Pool` hands out NumPy arrays. `pinpool.torch.install()` and `pinpool.cupy.install()` put such a pool
behind those libraries' own pinned memory. Importing this package needs no GPU, PyTorch or CuPy.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from ._native import VERSION as __version__
from ._pools.owner import stats, trim
from ._pools.pool import Pool, note_use

if TYPE_CHECKING:
    from . import cupy as cupy
    from . import lightning as lightning
    from . import torch as torch

__all__ = ["Pool", "__version__", "note_use", "stats", "trim"]


def __getattr__(name: str) -> ModuleType:
    if name in ("torch", "cupy", "lightning"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
