"""Deciding which bytes of a storage cross to the main process, for the tensors that a batch has in it.

PyTorch shares a whole storage, so its batches keep their strides and their overlaps. Copying the stretch
that the tensors span keeps both too. That is given up only for a small part of a large storage.
"""

import itertools
import math
from collections.abc import Sequence

import numpy as np
import torch

from .._pytorch.layouts import is_only_bytes, overlapping, span, whole

# A stretch is copied, gaps and all, if it is short, or at most this many times the bytes of its tensors.
_SHORT, _SPARSEST = 64 << 10, 8
# Asking whether tensors have an element in common takes time for each pair.
_MOST_COMPARED = 16
# No type is aligned to more.
_ALIGNMENT = 16

Group = list[torch.Tensor]


def is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is only its bytes, its class and its attributes. Others take PyTorch's own route."""
    pickles_as_usual = type(tensor).__reduce_ex__ is torch.Tensor.__reduce_ex__
    return pickles_as_usual and is_only_bytes(tensor) and tensor.is_cpu and not tensor.requires_grad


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


def without_repeats(tensor: torch.Tensor) -> torch.Tensor:
    """The view of an expanded tensor that `expand` turns back into it."""
    return tensor.as_strided(_unexpanded(tensor), tensor.stride())


def _unexpanded(tensor: torch.Tensor) -> list[int]:
    return [length if stride else 1 for length, stride in zip(tensor.shape, tensor.stride(), strict=True)]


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
