"""Devices, and long-lived host memory for whole models."""

import os
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from ._pool import Pool

Device = str | int | torch.device
# A pool rounds a large block up by no more than this.
_ROUNDING = 2 << 20
# The variables in which torchrun, Slurm, Open MPI and MPICH give the number of ranks on one host.
_RANKS = ["LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]


def default_limit() -> str:
    """A quarter of the memory, shared out among the ranks on this host."""
    told = (os.environ.get(name, "") for name in _RANKS)
    ranks = max((int(text) for text in told if text.isdecimal()), default=0)
    if not ranks and torch.distributed.is_available() and torch.distributed.is_initialized():
        ranks = min(torch.distributed.get_world_size(), torch.cuda.device_count() or os.cpu_count() or 1)
    return f"{25 / max(ranks, 1):f}%"


def resolve(device: Device) -> torch.device:
    """A bare number is a GPU's, and a GPU with no number is the current one."""
    chosen = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
    if chosen.type != "cuda":
        return torch.device("cpu") if chosen.type == "cpu" else chosen
    if not torch.cuda.is_available() or (chosen.index or 0) >= torch.cuda.device_count():
        raise RuntimeError(f'PyTorch has no device "{chosen}" here; device="cpu" needs no GPU')
    return torch.device("cuda", torch.cuda.current_device() if chosen.index is None else chosen.index)


def refuse_capture(device: torch.device, what: str) -> None:
    if device.type == "cuda":
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():
                raise RuntimeError(f"{what} cannot be captured in a CUDA graph")


def host_bytes(size: int, device: torch.device) -> NDArray[np.uint8]:
    """It is pinned if `device` is a GPU, and has a pool of its own, so it all goes when its views do."""
    is_pinned = device.type == "cuda"
    settings: dict[str, Any] = {"source": "auto", "device": device.index} if is_pinned else {}
    limit = -(-max(size, 1) // _ROUNDING) * _ROUNDING
    return Pool(limit, reserve=limit, pinned=is_pinned, **settings).empty(size, np.uint8)


def bytes_of(tensor: torch.Tensor) -> torch.Tensor:
    """The bytes of a contiguous tensor, on its own device."""
    start = tensor.storage_offset() * tensor.itemsize if tensor.numel() else 0
    return whole(tensor.untyped_storage())[start : start + tensor.nbytes]


def whole(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
