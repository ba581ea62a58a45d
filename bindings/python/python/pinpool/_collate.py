"""Having `default_collate` put its tensors where they are wanted.

Its table of functions is PyTorch's own way to extend it, so a `collate_fn` that calls it gains too. Our
entries there do as PyTorch's do, except on a thread that is collating for one of our loaders.
"""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch.utils.data._utils import collate

from ._storages import is_plain

Empty = Callable[[torch.dtype, Sequence[int]], torch.Tensor | None]
_MAKERS = [getattr(collate, f"collate_{kind}_fn") for kind in ("tensor", "numpy_scalar", "float", "int")]


class _Wanted(threading.local):
    # In a worker, where to get the tensor to stack into.
    empty: Empty | None = None


_wanted = _Wanted()


@contextlib.contextmanager
def placing(empty: Empty) -> Iterator[None]:
    for kind, make in collate.default_collate_fn_map.items():
        if make in _MAKERS:
            collate.default_collate_fn_map[kind] = functools.partial(_make, make)
    before, _wanted.empty = _wanted.empty, empty
    try:
        yield
    finally:
        _wanted.empty = before


def _make(make: Callable[..., Any], samples: Any, *, collate_fn_map: Any = None) -> Any:
    first = samples[0]
    if _wanted.empty and make is collate.collate_tensor_fn and is_plain(first):
        if (out := _wanted.empty(first.dtype, (len(samples), *first.shape))) is not None:
            return torch.stack(samples, out=out)
    return make(samples, collate_fn_map=collate_fn_map)
