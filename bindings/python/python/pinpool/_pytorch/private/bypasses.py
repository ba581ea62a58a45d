"""Hearing of what PyTorch does with a tensor's bytes, or with their file, without asking its subclass.

Each wraps something for the whole process, so none is called until it is needed.
"""

import functools
import itertools
import os
import sys
from collections.abc import Callable
from threading import get_ident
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
# These only compare the addresses that they take, or launch a kernel with them at once.
_KEEP_NO_ADDRESS = {
    *("torch", "triton", "bitsandbytes", "torchao"),
    *("transformers", "diffusers", "peft", "accelerate", "safetensors", "huggingface_hub"),
}
# Modules that only pass a call on. Generated code may have no module.
_FRONTS = {
    None,
    __name__,
    f"{__package__}.current_stream",
    "contextlib",
    "torch.storage",
    "torch.cuda.graphs",
}


def _wrap(holder: Any, name: str, around: Callable[..., Any]) -> None:
    """`around` is given the stock function, and then its arguments."""

    @functools.wraps(stock := getattr(holder, name))
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return around(stock, *args, **kwargs)

    setattr(holder, name, private.skip_frame(private.named_as(wrapper, holder, name)))
    private.skip_frame(around)


def before_rebinding(tell: Callable[[torch.Tensor, Any], None]) -> None:
    """In `tensor.data = value`, only the first is asked."""

    def set_attribute(stock: Any, tensor: torch.Tensor, name: str, value: Any) -> None:
        if name == "data":
            tell(tensor, value)
        stock(tensor, name, value)

    _wrap(torch.Tensor, "__setattr__", set_attribute)


def _package(frame: Any) -> str:
    """That of the code which runs there, or which has called it if that only passes calls on."""
    while (name := frame.f_globals.get("__name__")) in _FRONTS and frame.f_back:
        frame = frame.f_back
    return str(name).partition(".")[0]


def around_taking_address(
    take: Callable[[torch.UntypedStorage, Callable[[], int], bool], int], trusted_thread: list[int]
) -> None:
    """`take` is given the storage, the stock call, and whether the caller may keep the address.

    It is left out for a caller that will not, on that one thread. Each launch of Triton's comes through here.
    """

    def telling(stock: Any) -> Any:
        @functools.wraps(stock)
        def data_ptr(holder: Any) -> Any:
            address, caller = stock(holder), _package(sys._getframe())
            may_keep = caller not in _KEEP_NO_ADDRESS
            if not address or caller == "pinpool" or not may_keep and get_ident() in trusted_thread:
                return address
            with private.NoFunctionModes():
                storage = holder.untyped_storage() if isinstance(holder, torch.Tensor) else holder
            return take(storage, functools.partial(stock, holder), may_keep)

        return private.skip_frame(data_ptr)

    for kind, name in itertools.product((torch.Tensor, torch.UntypedStorage), ("data_ptr", "const_data_ptr")):
        if hasattr(kind, name):
            setattr(kind, name, private.named_as(telling(getattr(kind, name)), kind, name))
    private.skip_frame(_package)


def before_capture(tell: Callable[[bool], None]) -> None:
    """`tell` hears whether it is the compiler's, which checks the graph's addresses before each replay."""

    def begin(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        tell(_package(sys._getframe()) == "torch")
        return stock(*args, **kwargs)

    _wrap(torch.cuda.CUDAGraph, "capture_begin", begin)


def around_collectives(run: Callable[[list[Any], Callable[[], Any]], Any]) -> None:
    """`run` is given all the arguments, and the stock call."""

    def collective(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        return run(private.leaves((args, kwargs)), functools.partial(stock, *args, **kwargs))

    # This is how DDP shares the whole model. These are its own buckets, so other ranks see no difference.
    def bucket_by_bucket(
        stock: Any, process_group: Any, tensors: list[torch.Tensor], buffer_size: int, src: int = 0
    ) -> None:
        for bucket in private.buckets(tensors, [buffer_size])[0] if tensors else ():
            collective(stock, process_group, [tensors[index] for index in bucket], buffer_size, src)

    if torch.distributed.is_available():
        for name in dir(group := torch.distributed.ProcessGroup):
            if any(map(name.replace("_", "").startswith, _COLLECTIVES)) and not name.startswith("__"):
                stock = vars(group)[name]
                _wrap(group, name, collective)
                setattr(group, name, _NotInherited(group, vars(group)[name], stock))
        _wrap(torch.distributed, "_broadcast_coalesced", bucket_by_bucket)


class _NotInherited:
    """C++ would take an inherited wrapper for the subclass's own method, and call it without end."""

    def __init__(self, kind: type, wrapper: Any, stock: Any) -> None:
        self.kind, self.wrapper, self.stock = kind, wrapper, stock

    def __get__(self, instance: object, kind: type) -> Any:
        return (self.wrapper if kind is self.kind else self.stock).__get__(instance, kind)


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
