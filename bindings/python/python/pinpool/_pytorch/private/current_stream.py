"""Hearing when a thread changes its current stream, or starts or ends a capture on it."""

import ctypes
import functools
import gc
from collections.abc import Callable
from typing import Any

import torch

from .. import private


class Unheard(torch.cuda.Stream):
    """It keeps PyTorch's own guard. That is in C++, so Ctrl-C cannot leave the program on this stream."""

    __enter__, __exit__ = torch.Stream.__enter__, torch.Stream.__exit__


def around_each_change(before: Callable[[], None], after: Callable[[], None]) -> None:
    """Both are called on that thread. This wraps the changes for the whole process."""
    uncompiled = torch.compiler.disable(lambda work: work())

    def telling(stock: Any) -> Any:
        @functools.wraps(stock)
        def change(*args: Any, **kwargs: Any) -> Any:
            try:
                uncompiled(before)
                return stock(*args, **kwargs)
            finally:
                uncompiled(after)

        return private.skip_frame(change)

    for holder, name in (
        (torch._C, "_cuda_setStream"),
        (torch._C, "_accelerator_setStream"),
        (torch.cuda.CUDAGraph, "capture_begin"),
        (torch.cuda.CUDAGraph, "capture_end"),
    ):
        if not hasattr(holder, name):
            raise private.missing(f"{holder.__name__}.{name}")
        setattr(holder, name, telling(getattr(holder, name)))
    # A class that is written in C refuses `setattr`.
    (members,) = gc.get_referents(vars(torch.Stream))
    members |= {name: telling(members[name]) for name in ("__enter__", "__exit__")}
    ctypes.pythonapi.PyType_Modified(ctypes.py_object(torch.Stream))
