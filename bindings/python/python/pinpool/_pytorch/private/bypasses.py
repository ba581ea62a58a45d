"""Hearing of what PyTorch does with a tensor's bytes, or with their file, without asking its subclass.

Each wraps something for the whole process, so none is called until it is needed.
"""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from .. import private

_COLLECTIVES = (
    "broadcast",
    "allreduce",
    "allgather",
    "reduce",
    "gather",
    "scatter",
    "alltoall",
    "send",
    "recv",
)


def _wrap(holder: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` is given the stock function, and then its arguments."""

    @functools.wraps(stock := getattr(holder, name))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(holder, name, private.skip_frame(wrapper))
    private.skip_frame(around)


def before_rebinding(tell: Callable[[torch.Tensor, Any], None]) -> None:
    """In `tensor.data = value`, only the first is asked."""

    def set_attribute(stock: Any, tensor: torch.Tensor, name: str, value: Any) -> None:
        if name == "data":
            tell(tensor, value)
        stock(tensor, name, value)

    _wrap(torch.Tensor, "__setattr__", set_attribute)


def after_taking_address(tell: Callable[[torch.UntypedStorage], None]) -> None:
    def data_ptr(stock: Any, tensor: torch.Tensor) -> Any:
        if address := stock(tensor):
            with private.NoFunctionModes():
                storage = tensor.untyped_storage()
            tell(storage)
        return address

    _wrap(torch.Tensor, "data_ptr", data_ptr)
    private.skip_frame(tell)


def before_capture(tell: Callable[[], None]) -> None:
    def begin(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        tell()
        return stock(*args, **kwargs)

    _wrap(torch.cuda.CUDAGraph, "capture_begin", begin)


def before_collectives(tell: Callable[[list[Any]], None]) -> None:
    """`tell` is given all the arguments."""

    def collective(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        tell(private.leaves((args, kwargs)))
        return stock(*args, **kwargs)

    # This is how DDP shares the whole model. These are its own buckets, so other ranks see no difference.
    def bucket_by_bucket(stock: Any, group: Any, tensors: list[torch.Tensor], size: int, *more: Any) -> None:
        for bucket in private.buckets(tensors, [size])[0] if tensors else ():
            collective(stock, group, [tensors[index] for index in bucket], size, *more)

    if torch.distributed.is_available():
        for name in dir(torch.distributed.ProcessGroup):
            if any(map(name.replace("_", "").startswith, _COLLECTIVES)) and not name.startswith("__"):
                _wrap(torch.distributed.ProcessGroup, name, collective)
        _wrap(torch.distributed, "_broadcast_coalesced", bucket_by_bucket)


def before_emptying_a_file(tell: Callable[[Any], None]) -> None:
    """`tell` is given its path. `torch.save` opens one in C++."""

    def audit(event: str, arguments: Any) -> None:
        if event == "open" and arguments[2] & os.O_TRUNC:
            tell(arguments[0])

    def open_archive(stock: Any, target: Any) -> Any:
        tell(target)
        return stock(target)

    sys.addaudithook(private.skip_frame(audit))
    _wrap(torch.serialization, "_open_zipfile_writer", open_archive)
