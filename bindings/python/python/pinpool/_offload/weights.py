"""Finding the bytes behind a module's parameters and buffers, and giving them other bytes."""

import dataclasses
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from .._pytorch import layouts, private
from .._pytorch.layouts import Layout
from .._pytorch.private import storages

# Kernels are chosen by their operands' alignment up to this, so keeping it keeps their results.
ALIGNMENT = 256
# A quantized weight's scale or table of codes this small is often shared, and is not worth streaming.
_TINY = 1024
# The storages whose addresses the program has taken, and may have kept.
addressed: "weakref.WeakSet[torch.UntypedStorage]" = weakref.WeakSet()


class Leaf(NamedTuple):
    """A tensor with bytes of its own. It is a parameter or a buffer, or else an attribute of `holder`."""

    tensor: torch.Tensor
    top: torch.Tensor | None
    holder: object = None
    name: str = ""

    def over(self, layout: Layout, storage: torch.UntypedStorage) -> torch.Tensor:
        with private.InferenceMode(self.tensor.is_inference()):
            return layout.over(storage)

    def rebind(self, values: torch.Tensor) -> "Leaf":
        if self.holder is not None and own_class(self.tensor) is torch.Tensor:
            # It may be a view, which would keep its base alive.
            setattr(self.holder, self.name, values)
            return self._replace(tensor=values)
        private.set_data(self.tensor, values)
        return self


@dataclasses.dataclass(eq=False)
class Weight:
    """Bytes of one storage that some leaves share. It moves as a whole, so those stay tied."""

    name: str
    storage: torch.UntypedStorage
    start: int
    end: int
    leaves: list[Leaf]
    modules: list[nn.Module]
    must_stay: bool
    # Whether the program has a view of its own or an address, which would be left behind if the weight moved.
    is_aliased: bool

    @staticmethod
    def of(tensor: torch.Tensor) -> "Weight":
        return Weight(
            "", tensor.untyped_storage(), *layouts.span(tensor), [Leaf(tensor, None)], [], False, False
        )

    @property
    def size(self) -> int:
        return aligned(self.end - self.start)

    def bytes(self) -> torch.Tensor:
        return layouts.whole(self.storage)[self.start : self.end]

    def rebind(
        self,
        storage: torch.UntypedStorage,
        before: Callable[[torch.UntypedStorage, list[torch.Tensor]], None],
    ) -> list[Leaf]:
        """The storage has a copy of the bytes. The weight is of no more use afterwards.

        `before` is given the storage and every tensor that will have it, just before any does.
        """
        views = [leaf.over(Layout.of(leaf.tensor, self.start), storage) for leaf in self.leaves]
        before(
            storage, [it for leaf in self.leaves for it in (leaf.tensor, leaf.top) if it is not None] + views
        )
        leaves = list(map(Leaf.rebind, self.leaves, views))
        self.leaves.clear()
        del self.storage
        return leaves


def aligned(size: int) -> int:
    return -(-size // ALIGNMENT) * ALIGNMENT


def own_class(tensor: torch.Tensor) -> Any:
    """A tensor that is being watched has a subclass of this."""
    return getattr(type(tensor), "_pinpool_class", type(tensor))


def own_tensors(module: nn.Module) -> list[tuple[str, torch.Tensor]]:
    return [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False)]


def has_bytes(tensor: torch.Tensor) -> bool:
    return layouts.is_only_bytes(tensor) and not (tensor.is_conj() or tensor.is_neg())


def moves_itself(tensor: torch.Tensor) -> bool:
    """Whether only its own `to` can move it. That is when bitsandbytes quantizes, and quanto packs."""
    is_unquantized = _is_bitsandbytes(tensor) and tensor.is_floating_point() and not hasattr(tensor, "absmax")
    return not has_bytes(tensor) or is_unquantized


def _is_bitsandbytes(value: object) -> bool:
    return type(value).__module__.startswith("bitsandbytes")


def leaves_of(value: Any, top: torch.Tensor | None, holder: object = None, name: str = "") -> Iterator[Leaf]:
    if isinstance(value, torch.Tensor) and private.is_wrapper(value):
        for inner in value.__tensor_flatten__()[0]:  # type: ignore[attr-defined]
            yield from leaves_of(getattr(value, inner), top, value, inner)
    elif isinstance(value, torch.Tensor):
        yield Leaf(value, top, holder, name)
    # bitsandbytes does not follow that protocol. It keeps scales and aliases in plain attributes.
    if _is_bitsandbytes(value) and (holder is None or not isinstance(value, nn.Module)):
        for key, inner in list(vars(value).items()):
            yield from leaves_of(inner, top, value, key)


class Survey:
    """The weights of some modules, as they are now. `others` has the leaves that are not plain bytes."""

    def __init__(self, modules: Iterable[tuple[str, nn.Module]]) -> None:
        found: dict[int, list[tuple[Leaf, str, nn.Module, bool]]] = {}
        self.tops: list[torch.Tensor] = []
        for prefix, module in modules:
            own, parameters = own_tensors(module), set(map(id, module.parameters(recurse=False)))
            self.tops += (tensor for _, tensor in own)
            for name, top in (*own, ("state", None)):
                for leaf in leaves_of(module if top is None else top, top):
                    is_tiny = leaf.holder is not None and leaf.tensor.numel() * leaf.tensor.itemsize <= _TINY
                    stays = is_tiny or top is not None and id(top) not in parameters
                    mention = leaf, f"{prefix}.{name}".lstrip("."), module, stays
                    found.setdefault(id(leaf.tensor), []).append(mention)
        tensors = [mentions[0][0].tensor for mentions in found.values()]
        self.others = [(found[id(each)][0][1], each) for each in tensors if not has_bytes(each)]
        self.weights: list[Weight] = []
        for storage, group in layouts.by_storage(filter(has_bytes, tensors)).items():
            is_aliased = storages.users([storage]) > len(group) or storage in addressed
            for run in layouts.overlapping(group):
                widest, (starts, ends) = (
                    max(each.itemsize for each in run),
                    zip(*map(layouts.span, run), strict=True),
                )
                leaves, names, holders, staying = zip(
                    *(it for each in run for it in found[id(each)]), strict=True
                )
                start = min(starts) // widest * widest
                self.weights.append(
                    Weight(
                        names[0],
                        storage,
                        start,
                        max(ends),
                        list(leaves),
                        list(holders),
                        any(staying),
                        is_aliased,
                    )
                )
