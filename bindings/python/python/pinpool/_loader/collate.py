"""Having `default_collate` put its tensors where they are wanted.

Its table of functions is PyTorch's own way to extend it, so a `collate_fn` that calls it gains too. Our
entry there does as PyTorch's does, except on a thread that is collating for one of our loaders.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from .._pytorch import private
from .storages import is_plain

Empty = Callable[[torch.dtype, Sequence[int]], torch.Tensor | None]


class _Wanted(threading.local):
    # In a worker, where to get the tensor to stack into.
    empty: Empty | None = None


_wanted = _Wanted()


@contextlib.contextmanager
def placing(empty: Empty) -> Iterator[None]:
    if (table := private.collate_table).get(torch.Tensor) is private.collate_tensors:
        table[torch.Tensor] = _stack
    before, _wanted.empty = _wanted.empty, empty
    try:
        yield
    finally:
        _wanted.empty = before


def _stack(samples: Any, *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    if _wanted.empty and is_plain(first):
        if (out := _wanted.empty(first.dtype, (len(samples), *first.shape))) is not None:
            return torch.stack(samples, out=out)
    return private.collate_tensors(samples, collate_fn_map=collate_fn_map)
