"""A batch on its way from a worker to the main process, with its tensors in shared blocks.

The worker pickles the batch as PyTorch would, but each tensor becomes a reference to a block. So batches
of any structure work. The parcel that goes on PyTorch's queue turns back into the batch when it is read.
"""

import io
import math
import os
import pickle
import threading
import weakref
from collections.abc import Callable, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch.utils.data._utils.collate import collate_tensor_fn, default_collate_fn_map

from . import _native

# In a worker, the `packer` of the batch that this thread is collating. In the main process, the
# `storages` of the parcel that this thread is opening.
_current = threading.local()
_receivers: "weakref.WeakValueDictionary[str, Receiver]" = weakref.WeakValueDictionary()


class Receiver:
    """The main process's end, which owns the memory."""

    def __init__(self, settings: str, device: int | None) -> None:
        self.consumer = _native.Consumer(settings, device)
        self.choice = (settings, device, os.getpid())
        # Why a tensor first took PyTorch's own route, and whether the user has been told.
        self.refusal: str | None = None
        self.has_warned = False
        _receivers[self.consumer.address] = self


class Sender:
    """A worker's `collate_fn`, which wraps the user's."""

    def __init__(self, collate: Callable[[Any], Any], address: str) -> None:
        self.collate, self.address = collate, address
        self.producer: _native.Producer | None = None

    def __call__(self, samples: Any) -> "_Parcel":
        # This is PyTorch's own way to extend `default_collate`, so a `collate_fn` that calls it gains too.
        if default_collate_fn_map.get(torch.Tensor) is collate_tensor_fn:
            default_collate_fn_map[torch.Tensor] = _stack
        packer = _current.packer = _Packer(self)
        try:
            payload = packer.pickle(self.collate(samples))
        finally:
            _current.packer = None
        blocks = [packer.hand_over(address) for address in packer.sent]
        return _Parcel(self.address, blocks, payload, packer.refusal)


class _Packer:
    """The blocks of one batch."""

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.refusal: str | None = None
        # By address, each block and the array that its tensors keep alive.
        self.blocks: dict[int, tuple[_native.Outgoing, weakref.ref[NDArray[np.uint8]]]] = {}
        # By address, the number in the parcel of each block that the pickle refers to.
        self.sent: dict[int, int] = {}

    def lease(self, size: int) -> "_native.Outgoing | None":
        try:
            self.sender.producer = self.sender.producer or _native.Producer(self.sender.address)
            return self.sender.producer.lease(size)
        except (MemoryError, RuntimeError) as error:
            self.refusal = str(error)
            return None

    def empty(self, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor | None:
        block = self.lease(math.prod(shape) * dtype.itemsize)
        if block is None:
            return None
        array = np.asarray(block)
        self.blocks[block.ptr] = block, weakref.ref(array)
        return torch.from_numpy(array).view(dtype).view(shape)

    def pickle(self, batch: Any) -> bytes:
        payload = io.BytesIO()
        _Pickler(payload).dump(batch)
        return payload.getvalue()

    def reduce(self, tensor: torch.Tensor) -> Any:
        shared = tensor
        if tensor.untyped_storage().data_ptr() not in self.blocks or tensor.is_conj() or tensor.is_neg():
            block = self.empty(tensor.dtype, [tensor.numel()])
            if block is None:
                return NotImplemented
            # These strides keep a layout such as channels last, and close any gaps.
            strides = torch.empty_like(tensor, device="meta").stride()
            shared = block.as_strided(tensor.shape, strides).copy_(tensor)
        number = self.sent.setdefault(shared.untyped_storage().data_ptr(), len(self.sent))
        return _view, (number, shared.dtype, shared.storage_offset(), tuple(shared.shape), shared.stride())

    def hand_over(self, address: int) -> bytes | torch.Tensor:
        block, reference = self.blocks[address]
        if (kept := reference()) is None:
            return block.hand_over()
        # The user's code still has a tensor of this block, so the main process gets a copy.
        copy = self.lease(kept.size)
        if copy is None:
            return torch.from_numpy(kept.copy())
        np.asarray(copy)[:] = kept
        return copy.hand_over()


def _is_plain(tensor: torch.Tensor) -> bool:
    """Whether a tensor is only its bytes, its class and its attributes. Others take PyTorch's own route."""
    return (
        type(tensor).__reduce_ex__ is torch.Tensor.__reduce_ex__
        and type(tensor).__torch_dispatch__ is torch.Tensor.__torch_dispatch__
        and tensor.is_cpu
        and tensor.layout == torch.strided
        and not (tensor.is_nested or tensor.is_quantized or tensor.requires_grad)
        and tensor.numel() > 0
    )


def _stack(samples: Any, *, collate_fn_map: Any = None) -> Any:
    packer, first = getattr(_current, "packer", None), samples[0]
    out = packer.empty(first.dtype, (len(samples), *first.shape)) if packer and _is_plain(first) else None
    if out is None:
        return collate_tensor_fn(samples, collate_fn_map=collate_fn_map)
    return torch.stack(samples, out=out)


class _Pickler(ForkingPickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor) or not _is_plain(value):
            return NotImplemented
        if type(value) is torch.Tensor:
            return _current.packer.reduce(value)
        return _subclass, (value.as_subclass(torch.Tensor), type(value), torch._utils._get_obj_state(value))


class _Parcel:
    def __init__(self, *contents: Any) -> None:
        self.contents = contents

    def __reduce__(self) -> Any:
        return _open, self.contents


def _open(address: str, blocks: list[bytes | torch.Tensor], payload: bytes, refusal: str | None) -> Any:
    receiver = _receivers[address]
    receiver.refusal = receiver.refusal or refusal
    redeem = receiver.consumer.redeem
    tensors = [torch.from_numpy(np.asarray(redeem(b))) if isinstance(b, bytes) else b for b in blocks]
    _current.storages = [tensor.untyped_storage() for tensor in tensors]
    try:
        return pickle.loads(payload)
    finally:
        _current.storages = None


def _view(number: int, dtype: torch.dtype, offset: int, shape: Any, strides: Any) -> torch.Tensor:
    return torch.empty(0, dtype=dtype, device="cpu").set_(_current.storages[number], offset, shape, strides)


def _subclass(tensor: torch.Tensor, kind: type[torch.Tensor], state: Any) -> Any:
    return torch._utils._set_obj_state(tensor.as_subclass(kind), state)
