"""What a model is made of now, and whether that has changed."""

import itertools
import math
import operator
import sys
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn

from .._pytorch import private
from .._pytorch.once import once
from .._pytorch.private import storages
from .homes import Bundle, is_home
from .layers import Division, Layer
from .plan import Item, Kind, Plan, Ranking
from .weights import Survey, Weight

# Each offloaded module, and the hooks that it has been given.
offloaded: "weakref.WeakKeyDictionary[nn.Module, list[Any]]" = weakref.WeakKeyDictionary()
# How often such a module has been given a parameter or a child.
_additions = [0]


class Subject:
    """What has been offloaded, and how. It has the modules weakly, so that a handle keeps no memory."""

    def __init__(
        self,
        models: list[nn.Module],
        device: torch.device,
        budget: int | None,
        is_named: Callable[[nn.Module], bool],
    ) -> None:
        self.models, self.ranking = list(map(weakref.ref, models)), Ranking(len(models))
        self.device, self.budget, self.is_named = device, budget, is_named
        # Each module that has been part of the model, and of which part.
        self.members: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        # Once a graph or a trace has the weights' addresses, no weight may move.
        self.is_recorded = False
        # The most that may be pinned.
        self.host_budget = math.inf
        _count_additions()

    def parts(self) -> dict[nn.Module, int]:
        """The outermost modules, and the part of each. What outlives its model, as after a merge, goes on."""
        alive = {model: part for part, each in enumerate(self.models) if (model := each()) is not None}
        if len(alive) < len(self.models):
            left = {module: part for module, part in self.members.items() if part not in alive.values()}
            inner = {child for module in (*left, *alive) for child in module.children()}
            alive |= {module: part for module, part in left.items() if module not in inner}
        return alive

    def can_leave(self, weight: Weight) -> bool:
        """Memory that PyTorch cannot resize is another library's."""
        return not (self.is_recorded or weight.is_aliased) and (is_home(weight) or weight.storage.resizable())


class Census:
    """A model's weights and layers. At first, every weight can move, whatever its device and its aliases."""

    def __init__(self, subject: Subject, is_first: bool) -> None:
        self.subject, roots = subject, subject.parts()
        named = {each: (name, root) for root in reversed(roots) for name, each in root.named_modules()}
        self.parts = {module: roots[root] for module, (_, root) in named.items()}
        self.survey = Survey((name, module) for module, (name, _) in named.items())
        # A weight that the program has moved to another device stays there, as it would in any model.
        self.weights = [it for it in self.survey.weights if is_first or it.storage.device == subject.device]
        held = {it for it in self.weights if it.must_stay or not (is_first or subject.can_leave(it))}
        streamable = [it for it in self.weights if it not in held or is_home(it)]
        # The leaves of a quantized weight all have its name.
        self.staying = Counter[str]()
        for name, size in itertools.chain(
            ((it.name, it.size) for it in held if not is_home(it)),
            ((name, it.numel() * it.itemsize) for name, it in self.survey.others),
        ):
            self.staying[name] += size
        self.fixed = sum(self.staying.values())

        own = Counter[nn.Module]()
        for weight in streamable:
            own.update(dict.fromkeys(weight.modules, weight.size))
        room = float("inf") if subject.budget is None else subject.budget - self.fixed
        self.layers: dict[nn.Module, Layer] = {}
        for root in roots:
            self.layers |= Division(root, own.__getitem__, subject.is_named, room, subject.host_budget).layers
        holders = defaultdict(list)
        for layer in self.layers.values():
            for member in layer.members:
                holders[member].append(layer)

        self.items: dict[Weight, Item] = {}
        self.is_read_in_place: dict[Weight, bool] = {}
        for weight in streamable:
            users = {layer for module in weight.modules for layer in holders[module]}
            kind = next((kind for kind in Kind if any(layer.kind == kind for layer in users)), Kind.LOOSE)
            keys = frozenset(id(layer.module) for layer in users if layer.kind == kind != Kind.TABLE)
            self.is_read_in_place[weight] = {layer.kind for layer in users} != {Kind.DENSE}
            is_trainable = any(leaf.top is not None and leaf.top.requires_grad for leaf in weight.leaves)
            self.items[weight] = Item(
                weight.size, kind, keys, self.parts[weight.modules[0]], is_trainable, weight not in held
            )

    def plan(self) -> Plan:
        return Plan(list(self.items.values()), self.subject.ranking.parts)

    def check_budget(self) -> None:
        least = self.fixed + self.plan().least()
        if self.subject.budget is not None and self.subject.budget < least:
            largest = sorted(self.staying, key=lambda name: (-self.staying[name], name))
            names = ", ".join(largest[:5]) + ", and others" * (len(largest) > 5)
            raise ValueError(
                f"this model needs a budget of at least {least} bytes, "
                + f"and {self.fixed + self.plan().usual()} for copies to overlap with compute"
                + f"; {self.fixed} of them are for what cannot be streamed: {names}" * bool(largest)
            )

    def by_bundle(self, bundles: list[Bundle]) -> dict[Bundle, list[Weight]]:
        holders = {storage: bundle for bundle in bundles for storage in bundle.storages}
        found = defaultdict(list)
        for weight in self.items:
            if weight.storage in holders and is_home(weight):
                found[holders[weight.storage]].append(weight)
        return dict(found)


class Changes:
    """Tells in microseconds whether the model may have changed, since a census takes milliseconds."""

    def __init__(self, census: Census, bundles: list[Bundle]) -> None:
        self.subject, self.tops = census.subject, census.survey.tops
        self.stores, self.leaves = [bundle.store for bundle in bundles], [it.leaves for it in bundles]
        self.aliased = [it.storage for it in census.weights if it.is_aliased and not is_home(it)]

    def start(self) -> None:
        """Call it once the census is gone, whose references would count."""
        self.form, self.references = self.now(), list(self.counts())

    def counts(self) -> Iterator[int]:
        """One falls when a weight is replaced, or when the alias dies that kept a weight on the device."""
        return itertools.chain(map(sys.getrefcount, self.tops), storages.counts(self.aliased))

    def now(self) -> object:
        forms = list(map(operator.attrgetter("dtype", "requires_grad", "is_cpu"), self.tops))
        # The program cannot rebind a stowed weight without making it plain.
        are_plain = [store.plain is not None for store in self.stores]
        leaves = itertools.chain.from_iterable(itertools.compress(self.leaves, are_plain))
        addresses = are_plain, list(map(private.address, leaves))
        return _additions[0], len(self.subject.members), list(self.subject.ranking.parts), forms, addresses

    def __call__(self) -> bool:
        return any(map(operator.lt, self.counts(), self.references)) or self.now() != self.form


@once
def _count_additions() -> None:
    def count(module: nn.Module, *_: object) -> None:
        _additions[0] += module in offloaded

    nn.modules.module.register_module_parameter_registration_hook(count)
    nn.modules.module.register_module_module_registration_hook(count)
