"""Deciding which bytes of a storage cross to the main process, for the tensors that a batch has in it.

PyTorch shares a whole storage, so its batches keep their strides and their overlaps. Copying the stretch
that the tensors span keeps both too. That is given up only for a small part of a large storage.
"""

import itertools
import math
from collections.abc import Sequence
from typing import TypeVar

import numpy as np
import torch

from ._memory import whole

# A stretch is copied, gaps and all, if it is short, or at most this many times the bytes of its tensors.
_SHORT, _SPARSEST = 64 << 10, 8
# Asking whether tensors have an element in common takes time for each pair.
_MOST_COMPARED = 16
# No type is aligned to more.
_ALIGNMENT = 16

Group = list[torch.Tensor]
T = TypeVar("T", bound=torch.Tensor)


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is only its bytes, its class and its attributes. Others take PyTorch's own route."""
    return (
        type(tensor).__reduce_ex__ is torch.Tensor.__reduce_ex__
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and tensor.numel() > 0
    )


def stretch(tensors: Sequence[torch.Tensor]) -> slice:
    """The bytes of their storage from the first that they use, rounded down, to the last."""
    spans = [span(tensor) for tensor in tensors]
    return slice(min(start for start, _ in spans) // _ALIGNMENT * _ALIGNMENT, max(end for _, end in spans))


def is_dense(tensors: Sequence[torch.Tensor]) -> bool:
    """Whether their stretch is worth copying whole."""
    part = stretch(tensors)
    used = sum(math.prod(_unexpanded(tensor)) * tensor.itemsize for tensor in tensors)
    return bool(part.stop - part.start <= max(_SHORT, _SPARSEST * used))


def split(tensors: Group) -> list[Group] | None:
    """Groups that have no element in common, each dense or of one tensor. It is None if there are none."""
    if len(tensors) == 1 or is_dense(tensors):
        return [tensors]
    groups = []
    for run in overlapping(tensors):
        if is_dense(run):
            groups.append(run)
        elif len(run) <= _MOST_COMPARED and not any(itertools.starmap(_meet, itertools.combinations(run, 2))):
            groups.extend([tensor] for tensor in run)
        else:
            return None
    return groups


def overlapping(tensors: Sequence[T]) -> list[list[T]]:
    """The tensors of one storage, in runs whose stretches do not meet."""
    runs: list[list[T]] = []
    reach = 0
    for tensor in sorted(tensors, key=span):
        start, end = span(tensor)
        if start >= reach:
            runs.append([])
        runs[-1].append(tensor)
        reach = max(reach, end)
    return runs


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The view of an expanded tensor that `expand` turns back into it."""
    return tensor.as_strided(_unexpanded(tensor), tensor.stride())


def _unexpanded(tensor: torch.Tensor) -> list[int]:
    return [length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]


def span(tensor: torch.Tensor) -> tuple[int, int]:
    first = int(tensor.storage_offset())
    steps = sum((length - 1) * stride for length, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return first * tensor.itemsize, (first + steps + 1) * tensor.itemsize


def _meet(*pair: torch.Tensor) -> bool:
    """Whether two tensors may have a byte in common."""
    first, second = (
        np.lib.stride_tricks.as_strided(
            np.from_dlpack(whole(tensor.untyped_storage()))[span(tensor)[0] :],
            (*tensor.shape, tensor.itemsize),
            (*(stride * tensor.itemsize for stride in tensor.stride()), 1),
        )
        for tensor in pair
    )
    return bool(np.may_share_memory(first, second, max_work=10_000))  # type: ignore[arg-type, unused-ignore]
