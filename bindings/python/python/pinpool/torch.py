"""One line that speeds up a whole PyTorch program, a faster `DataLoader`, and calls for whole models."""

from ._checkpoint.background import save_async
from ._checkpoint.files import load_file, save_file
from ._install import activity, install, stats
from ._loader import DataLoader
from ._offload import offload

__all__ = ["DataLoader", "activity", "install", "load_file", "offload", "save_async", "save_file", "stats"]
