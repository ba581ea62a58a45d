"""PyTorch's devices, and the ranks that share this host."""

import os

import torch

from . import private

Device = str | int | torch.device
# The variables in which torchrun, Slurm, Open MPI and MPICH give the number of ranks on one host.
_RANKS = ["LOCAL_WORLD_SIZE", "SLURM_NTASKS_PER_NODE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS"]


def default_limit() -> str:
    """A quarter of the memory, shared out among the ranks on this host."""
    return f"{25 / ranks():f}%"


def ranks() -> int:
    told = (os.environ.get(name, "") for name in _RANKS)
    count = max((int(text) for text in told if text.isdecimal()), default=0)
    if not count and torch.distributed.is_available() and torch.distributed.is_initialized():
        count = min(torch.distributed.get_world_size(), torch.cuda.device_count() or os.cpu_count() or 1)
    return max(count, 1)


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


def gpu_in_use() -> int | None:
    """A GPU on which the program has a context already, so that pinning changes nothing else."""
    if not torch.cuda.is_initialized():
        return None
    devices = torch.cuda.current_device(), *range(torch.cuda.device_count())
    return next(filter(private.has_context, devices), None)
