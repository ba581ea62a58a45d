"""A batch on its way from a worker to the main process, with its tensors in shared blocks.

The worker pickles the batch as PyTorch would, but each tensor becomes a number. So batches of any structure
work. The parcel that goes on PyTorch's queue turns back into the batch when it is read.
"""

import io
import math
import os
import weakref
from collections import Counter, UserString
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from .. import _native
from .._pytorch import private
from .._pytorch.layouts import Layout, by_storage, whole
from . import collate, receiver, storages
from .receiver import Piece, View

# A shorter array crosses as quickly in the pickle.
_LARGE_ARRAY = 128 << 10
# Sequences that hold no tensors.
_FLAT = (str, bytes, bytearray, range, UserString)


class Sender:
    """A worker's `collate_fn`, which wraps the user's.

    `is_pinned_after` says whether PyTorch's own pinning follows in the main process.
    """

    def __init__(self, collate: Callable[[Any], Any], address: str, is_pinned_after: bool) -> None:
        self.collate, self.address, self.is_pinned_after = collate, address, is_pinned_after
        self.producer: _native.Producer | None = None
        self.main_process = os.getpid()

    def __call__(self, samples: Any) -> Any:
        # Some libraries run workers as threads, whose batches are never pickled.
        if os.getpid() == self.main_process:
            return self.collate(samples)
        packer = _Packer(self)
        batch = packer.pack(samples)
        pieces = [packer.hand_over(piece) if isinstance(piece, int) else piece for piece in packer.pieces]
        return _Parcel(self.address, pieces, packer.unpinned, packer.views, batch, packer.refusal)


class _Parcel:
    def __init__(self, *contents: Any) -> None:
        self.contents = contents

    def __reduce__(self) -> Any:
        return receiver.open_parcel, self.contents


def _is_plain(dtype: np.dtype[Any]) -> bool:
    """Whether a pickle would keep the bytes of such an array as they are."""
    return dtype.isnative and not dtype.hasobject and dtype.kind != "T"


class _Pickler(ForkingPickler):
    """Sets the plain tensors aside."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[torch.Tensor] = []
        # The plain tensor that stands in the pickle for the latest one of a subclass.
        self.base: torch.Tensor | None = None
        # The storages that must take PyTorch's own route.
        self.left_to_pytorch: set[torch.UntypedStorage] = set()

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, torch.UntypedStorage):
            self.left_to_pytorch.add(value)
        if type(value) is np.ndarray and value.nbytes >= _LARGE_ARRAY and _is_plain(value.dtype):
            # A pickle keeps Fortran's order, and gives any other array C's.
            order: Any = "F" if value.flags.fnc else "C"
            flat = np.require(value.ravel(order), requirements="W").view(np.uint8)
            return receiver.array_from, (torch.from_numpy(flat), value.dtype, value.shape, order)
        if not isinstance(value, torch.Tensor) or not storages.is_plain(value):
            return NotImplemented
        if type(value) is not torch.Tensor:
            self.base = value.as_subclass(torch.Tensor)
            return receiver.subclass, (self.base, type(value), private.get_state(value))
        self.tensors.append(value.resolve_conj().resolve_neg())
        return receiver.tensor_numbered, (len(self.tensors) - 1,)


class _CountingPickler(_Pickler):
    """Counts how often a batch mentions each storage."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.mentions: Counter[torch.UntypedStorage] = Counter()

    def persistent_id(self, value: Any) -> None:
        if isinstance(value, torch.Tensor) and value is not self.base and storages.is_plain(value):
            self.mentions[value.untyped_storage()] += 1


def _sure_to_be_pinned(batch: Any) -> Iterator[torch.UntypedStorage]:
    """The storage of each tensor that PyTorch's pinning reaches with no help from the batch's own code."""
    if isinstance(batch, torch.Tensor):
        if storages.is_plain(batch):
            yield batch.untyped_storage()
    elif isinstance(batch, Mapping | Sequence) and not (
        isinstance(batch, _FLAT) or hasattr(batch, "pin_memory")
    ):
        for part in batch.values() if isinstance(batch, Mapping) else batch:
            yield from _sure_to_be_pinned(part)


class _Packer:
    """The blocks of one batch."""

    def __init__(self, sender: Sender) -> None:
        self.sender = sender
        self.refusal: str | None = None
        # By address, each block and the array that its tensors keep alive.
        self.blocks: dict[int, tuple[_native.Outgoing, weakref.ref[NDArray[np.uint8]]]] = {}
        self.unsent: set[int] = set()
        # What crosses: the address of a block, or bytes that take PyTorch's own route.
        self.pieces: list[int | torch.Tensor] = []
        self.views: list[View] = []
        # The numbers of the pieces that must not look pinned.
        self.unpinned: set[int] = set()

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
        self.unsent.add(block.ptr)
        return receiver.tensor_over(array).view(dtype).view(shape)

    def pack(self, samples: Any) -> bytes:
        """Collates and pickles a batch. When it returns, only the user's code can still have its tensors."""
        with collate.placing(self.empty):
            batch, file = self.sender.collate(samples), io.BytesIO()
        pickler = (_CountingPickler if self.sender.is_pinned_after else _Pickler)(file)
        pickler.dump(batch)
        groups = by_storage(pickler.tensors)
        if not self.sender.is_pinned_after and any(storage.is_shared() for storage in groups):
            # The main process may have a dataset's shared tensor too, and write to it through a batch.
            leaves = (leaf for leaf in private.leaves(samples) if isinstance(leaf, torch.Tensor))
            shared = (leaf for leaf in leaves if storages.is_plain(leaf) and leaf.is_shared())
            pickler.left_to_pytorch.update(leaf.untyped_storage() for leaf in shared)
        # A `non_blocking` copy of pinned memory returns before it has read it, so only what PyTorch would
        # pin may arrive so. And PyTorch gives each mention of an unpinned tensor a pinned copy of its own.
        pinned: Iterable[torch.UntypedStorage] = groups
        if isinstance(pickler, _CountingPickler):
            reached = Counter(_sure_to_be_pinned(batch))
            pinned = {storage for storage in reached if reached[storage] == pickler.mentions[storage] == 1}
        views: dict[int, View] = {}
        for storage, tensors in groups.items():
            first = len(self.pieces)
            views |= self.send(tensors, storage in pickler.left_to_pytorch)
            self.unpinned.update(() if storage in pinned else range(first, len(self.pieces)))
        self.views = [views[id(tensor)] for tensor in pickler.tensors]
        return file.getvalue()

    def send(self, tensors: storages.Group, is_left_to_pytorch: bool) -> dict[int, View]:
        """Adds pieces for the tensors of one storage, and returns their views by the id of each."""
        storage = tensors[0].untyped_storage()
        # A second storage can start at a block too, if it was made from a NumPy view. That one is copied.
        if not is_left_to_pytorch and storage.data_ptr() in self.unsent:
            return self.add(storage.data_ptr(), tensors)
        groups = None if is_left_to_pytorch else storages.split(tensors)
        views: dict[int, View] = {}
        left = [] if groups else tensors
        for group in groups or []:
            views |= (copied := self.copy(group))
            left += [] if copied else group
        return views | self.add(whole(storage), left) if left else views

    def copy(self, group: storages.Group) -> dict[int, View]:
        """Copies a group into a block, if there is room for one."""
        if storages.is_dense(group):
            part = storages.stretch(group)
            if (block := self.empty(torch.uint8, [part.stop - part.start])) is None:
                return {}
            block.copy_(whole(group[0].untyped_storage())[part])
            return self.add(block.data_ptr(), group, skipped=part.start)
        (tensor,) = group
        values = storages.without_repeats(tensor)
        if (block := self.empty(values.dtype, [values.numel()])) is None:
            return {}
        # These strides keep a layout such as channels last, and close the gaps.
        strides = torch.empty_like(values, device="meta").stride()
        packed = block.as_strided(values.shape, strides).copy_(values).expand(tensor.shape)
        return {id(tensor): self.add(block.data_ptr(), [packed])[id(packed)]}

    def add(self, piece: int | torch.Tensor, tensors: storages.Group, skipped: int = 0) -> dict[int, View]:
        self.pieces.append(piece)
        if isinstance(piece, int):
            self.unsent.remove(piece)
        return {id(tensor): (len(self.pieces) - 1, Layout.of(tensor, skipped)) for tensor in tensors}

    def hand_over(self, address: int) -> Piece:
        block, reference = self.blocks[address]
        if (kept := reference()) is None:
            return block.hand_over()
        # The user's code still has a tensor of this block, so the main process gets a copy.
        copy = self.lease(kept.size)
        if copy is None:
            return torch.from_numpy(kept.copy())
        np.asarray(copy)[:] = kept
        return copy.hand_over()
