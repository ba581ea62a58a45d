"""Dividing a model into layers, each of which has its weights on the device for the whole of its call."""

import dataclasses
import inspect
from collections import Counter
from collections.abc import Callable, Iterator

import torch
from torch import nn

from .plan import Kind

# A smaller table is not worth a rule of its own.
_LARGE_TABLE = 1 << 20
# With this many picks for each expert, reading in place takes as long as the link needs for them all.
_PICKS_PER_EXPERT = 2.25
_TABLES = (nn.Embedding, nn.EmbeddingBag)
_LISTS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
# These give their children's weights to one fused call, and never call those children.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.RNNBase)


@dataclasses.dataclass(eq=False)
class Layer:
    module: nn.Module
    kind: Kind
    # The modules whose own weights it needs, and those that hold it, from the model down.
    members: list[nn.Module]
    parents: tuple[nn.Module, ...]


class Division:
    """`own` gives the bytes of a module's own weights. `is_named` says which the user has named as layers."""

    def __init__(
        self,
        model: nn.Module,
        own: Callable[[nn.Module], int],
        is_named: Callable[[nn.Module], bool],
        room: float,
        host_room: float,
    ) -> None:
        self.own, self.is_named, self.room = own, is_named, room
        self.sizes: dict[nn.Module, int] = {}
        tables = [it for it in model.modules() if isinstance(it, _TABLES) and own(it) >= _LARGE_TABLE]
        # Only pinned memory can be read in place.
        self.tables = set(tables if sum(map(own, tables)) <= host_room else ())
        self.listed_experts = {
            expert
            for name, module in model.named_modules()
            if isinstance(module, nn.ModuleList | nn.ModuleDict) and name.endswith("experts")
            for expert in module.children()
        }
        self.half = self.size(model) / 2
        self.layers: dict[nn.Module, Layer] = {}
        self.divide(model, (), set())

    def kind(self, module: nn.Module) -> Kind:
        if module in self.tables:
            return Kind.TABLE
        is_called_so = "experts" in type(module).__name__.lower() or hasattr(module, "num_experts")
        is_stacked = is_called_so and any(weight.dim() > 2 for weight in module.parameters(recurse=False))
        return Kind.EXPERTS if is_stacked or module in self.listed_experts else Kind.DENSE

    def dense_children(self, module: nn.Module) -> Iterator[nn.Module]:
        return (child for child in module.children() if self.kind(child) == Kind.DENSE)

    def size(self, module: nn.Module) -> int:
        """It leaves out the experts and tables inside."""
        if module not in self.sizes:
            # A module may hold itself.
            self.sizes[module] = 0
            self.sizes[module] = self.own(module) + sum(map(self.size, self.dense_children(module)))
        return self.sizes[module]

    def members(self, module: nn.Module) -> list[nn.Module]:
        found = [module]
        seen = {module}
        for each in found:
            found += (new := [child for child in self.dense_children(each) if child not in seen])
            seen.update(new)
        return found

    def is_stack(self, module: nn.Module) -> bool:
        """Whether this is a list of like layers. The few projections of one layer are not."""
        weighty = filter(self.size, self.dense_children(module)) if isinstance(module, _LISTS) else ()
        alike = Counter((type(each), self.own(each) < self.size(each)) for each in weighty)
        return any(count >= (2 if has_parts else 4) for (_, has_parts), count in alike.items())

    def is_layer(self, module: nn.Module) -> bool:
        if inspect.getattr_static(module, "forward") is nn.Module.forward:
            return False
        if self.is_named(module) or self.kind(module) != Kind.DENSE or isinstance(module, _FUSED):
            return True
        size, members = self.size(module), self.members(module)
        if self.own(module) == size or isinstance(module, torch.jit.ScriptModule):
            return True
        if any(map(self.is_named, members)) or size > self.half:
            return False
        lists = [each for each in members if isinstance(each, _LISTS) and self.size(each)]
        # A list offers a way to divide a layer that would not fit.
        return not (
            lists and size > self.room or any(self.is_stack(it) and 4 * self.size(it) > size for it in lists)
        )

    def divide(
        self, module: nn.Module, parents: tuple[nn.Module, ...], seen: set[nn.Module], is_inside: bool = False
    ) -> None:
        if module in seen:
            return
        seen.add(module)
        kind = self.kind(module)
        if (not is_inside or kind != Kind.DENSE) and self.is_layer(module):
            self.layers[module], is_inside = Layer(module, kind, self.members(module), parents), True
        for child in module.children():
            self.divide(child, (*parents, module), seen, is_inside)


def crowd(router: nn.Module, experts: int) -> float:
    """From how many tokens it is quicker to mirror all of a router's experts than to read those it picks."""
    holders = (it for each in (router, *router.children()) for it in (each, getattr(each, "config", None)))
    told = (getattr(it, name, None) for it in holders for name in ("top_k", "num_experts_per_tok"))
    return _PICKS_PER_EXPERT * experts / next((each for each in told if isinstance(each, int) and each), 2)
