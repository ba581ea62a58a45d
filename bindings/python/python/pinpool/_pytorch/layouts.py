"""Where the bytes of tensors lie."""

from collections.abc import Iterable
from typing import NamedTuple, TypeVar

import torch

T = TypeVar("T", bound=torch.Tensor)


class Layout(NamedTuple):
    """Where a view lies in a storage. The offset counts bytes."""

    dtype: torch.dtype
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]

    @staticmethod
    def of(tensor: torch.Tensor, skipped: int = 0) -> "Layout":
        """`skipped` is how many bytes at the start of the tensor's storage are left out."""
        offset = int(tensor.storage_offset()) * tensor.itemsize - skipped
        return Layout(tensor.dtype, offset, tuple(tensor.shape), tensor.stride())

    def over(self, storage: torch.UntypedStorage, start: int = 0) -> torch.Tensor:
        empty = torch.empty(0, dtype=self.dtype, device=storage.device)
        return empty.set_(storage, (start + self.offset) // self.dtype.itemsize, self.shape, self.strides)


def is_only_bytes(tensor: torch.Tensor) -> bool:
    """Whether a tensor has values, and they lie in its own storage as its `Layout` says."""
    return (
        type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.is_meta)
        and tensor.numel() > 0
    )


def whole(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def span(tensor: torch.Tensor) -> tuple[int, int]:
    """The bytes of its storage from its first element to the end of its last."""
    first = int(tensor.storage_offset())
    steps = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (first + steps + 1) * tensor.itemsize


def by_storage(tensors: Iterable[T]) -> dict[torch.UntypedStorage, list[T]]:
    """A storage has one Python object for all its life, even if its bytes move."""
    groups: dict[torch.UntypedStorage, list[T]] = {}
    for tensor in tensors:
        groups.setdefault(tensor.untyped_storage(), []).append(tensor)
    return groups


def overlapping(tensors: Iterable[T]) -> list[list[T]]:
    """The tensors of one storage, in runs whose spans do not meet."""
    runs: list[list[T]] = []
    reach = 0
    for tensor in sorted(tensors, key=span):
        start, end = span(tensor)
        if start >= reach:
            runs.append([])
        runs[-1].append(tensor)
        reach = max(reach, end)
    return runs
