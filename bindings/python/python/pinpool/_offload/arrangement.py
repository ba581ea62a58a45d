"""Putting a model's weights where the plan wants them, at the start and whenever the program changes them."""

import functools
import itertools
import operator
import sys
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import torch
from torch import nn

from .._pytorch import private
from .._pytorch.private import modules, storages
from .._pytorch.private.storages import plainly
from . import attach, homes, layers, weights
from .homes import Bundle
from .layers import Division, Layer
from .link import Link
from .plan import Item, Kind, Plan, Ranking
from .streamer import Figures, Stage, Streamer
from .weights import Survey, Weight

# Each offloaded module, and the hooks that it has been given.
offloaded: "weakref.WeakKeyDictionary[nn.Module, list[Any]]" = weakref.WeakKeyDictionary()
# How often such a module has been given a parameter or a child.
_additions = [0]


class Census:
    """A model's weights and layers as they are now, and a plan for them."""

    def __init__(self, arrangement: "Arrangement", is_first: bool) -> None:
        parts, device = arrangement.parts(), arrangement.device
        named = {
            module: (name, parts[model])
            for model in reversed(parts)
            for name, module in model.named_modules()
        }
        self.modules, self.survey = list(named), Survey((name, module) for module, (name, _) in named.items())
        # A weight that the program has moved to another device stays there, as it would in any model.
        self.weights = [each for each in self.survey.weights if is_first or each.storage.device == device]
        staying = [
            it for it in self.weights if it.must_stay or not is_first and not arrangement.can_leave(it)
        ]
        self.staying = {it.name: it.size for it in staying if not _is_home(it)}
        self.staying |= {name: it.numel() * it.itemsize for name, it in self.survey.others.items()}
        self.fixed = sum(self.staying.values())

        left_out, own = {it for it in staying if not _is_home(it)}, Counter[nn.Module]()
        streamable = [each for each in self.weights if each not in left_out]
        for weight in streamable:
            own.update(dict.fromkeys(weight.modules, weight.size))
        room = float("inf") if arrangement.given is None else arrangement.given - self.fixed
        self.layers: dict[nn.Module, Layer] = {}
        for model in parts:
            self.layers |= Division(model, own.__getitem__, arrangement.is_named, room).layers
        holders = defaultdict(list)
        for layer in self.layers.values():
            for member in layer.members:
                holders[member].append(layer)

        self.items: dict[Weight, Item] = {}
        for weight in streamable:
            users = {layer for module in weight.modules for layer in holders[module]}
            kind = next((kind for kind in Kind if any(layer.kind == kind for layer in users)), Kind.LOOSE)
            keys = frozenset(id(layer.module) for layer in users if layer.kind == kind != Kind.TABLE)
            is_trainable = any(leaf.top is not None and leaf.top.requires_grad for leaf in weight.leaves)
            self.items[weight] = Item(weight.size, kind, keys, named[weight.modules[0]][1], is_trainable)
        self.parts = {module: part for module, (_, part) in named.items()}
        self.new_plan = lambda items=self.items, order=list(arrangement.ranking.parts): Plan(
            list(items.values()), order
        )


def _is_home(weight: Weight) -> bool:
    return homes.host_storage(weight.storage) is not None


class Arrangement:
    """It has the model and its streamer weakly, so that a handle keeps no memory."""

    def __init__(
        self,
        models: list[nn.Module],
        device: torch.device,
        budget: int | None,
        is_named: Callable[[nn.Module], bool],
    ) -> None:
        self.models, self.device, self.given, self.is_named = (
            list(map(weakref.ref, models)),
            device,
            budget,
            is_named,
        )
        self.ranking, self.figures, self.budget = Ranking(len(models)), Figures(), budget or 0
        self.streamer: Callable[[], Streamer | None] = lambda: None
        # Each module that has been part of the model, and of which part.
        self.members: weakref.WeakKeyDictionary[nn.Module, int] = weakref.WeakKeyDictionary()
        # Once a graph or a trace has the weights' addresses, no weight may move.
        self.is_recorded = False
        self.has_warned = False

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
        return not (self.is_recorded or weight.is_aliased) and (
            _is_home(weight) or weight.storage.resizable()
        )

    def check_budget(self) -> None:
        census = Census(self, True)
        least = census.fixed + census.new_plan().least()
        if self.given is not None and self.given < least:
            usual = census.fixed + census.new_plan().usual()
            largest = sorted(census.staying, key=census.staying.__getitem__, reverse=True)
            names = ", ".join(largest[:5]) + ", and others" * (len(largest) > 5)
            raise ValueError(
                f"this model needs a budget of at least {least} bytes, "
                + f"and {usual} for copies to overlap with compute"
                + f"; {census.fixed} of them are for what cannot be streamed: {names}" * bool(largest)
            )

    def start(self) -> None:
        _count_additions()
        streamer = Streamer(Link(self.device), self.figures)
        self.streamer = weakref.ref(streamer)
        self.convert(self.device)
        self.arrange(streamer, True)
        homes.return_freed_memory()
        for model in self.parts() if streamer.stages else ():
            modules.forget_compiled(model)

    def convert(self, device: torch.device) -> None:
        """Has tensors that must move themselves do so, a module at a time, since they may not all fit."""
        for module in dict.fromkeys(each for model in self.parts() for each in model.modules()):
            if any(weights.moves_itself(tensor) for _, tensor in weights.own_tensors(module)):
                private.convert_module(module, functools.partial(_moved, device), recurse=False)
                for weight in plainly(lambda: Survey([("", module)])).weights:  # noqa: B023
                    if weight.storage.device.type != "cpu":
                        plainly(functools.partial(weight.move_to, torch.device("cpu")))

    def convert_within_budget(self, module: nn.Module, convert: Callable[[], object]) -> None:
        """`model.half()` makes each new weight on the device, so the streamed ones go home at once."""
        streamer = self.streamer()
        own = lambda: plainly(lambda: Survey([("", module)]).weights)  # noqa: E731
        streamed = (
            {weight.name for weight in own() if _is_home(weight)} if streamer and not streamer.visits else ()
        )
        convert()
        if streamer and streamed:
            new = [
                it
                for it in own()
                if it.name in streamed and it.storage.device == self.device and not _is_home(it)
            ]
            if new := list(filter(self.can_leave, new)):
                streamer.bundles.append(plainly(lambda: Bundle(new, self.device)))

    def review(self, part: int, is_recording: bool) -> None:
        self.is_recorded |= is_recording
        if not is_recording and (streamer := self.streamer()):
            self.ranking.note(part)
            self.refresh(streamer)

    def refresh(self, streamer: Streamer) -> None:
        if plainly(lambda: streamer.has_changed(self)):
            self.arrange(streamer, False)

    def arrange(self, streamer: Streamer, is_first: bool) -> None:
        streamer.clear()
        streamer.has_changed = lambda _: True
        streamer.assign([], {}, 0)
        plainly(lambda: self.move(streamer, is_first))
        plainly(lambda: self.attach(streamer))
        streamer.has_changed = plainly(lambda: _Changes(self, streamer))

    def move(self, streamer: Streamer, is_first: bool) -> None:
        # The leaves that the program has replaced would count as its aliases.
        streamer.tops, streamer.held_back = [], []
        for number in range(len(streamer.bundles)):
            streamer.bundles[number].adopt([])
        census = Census(self, is_first)
        bundles = _bundles(streamer, census)
        stuck = {
            it for it, own in bundles.items() if it.has_host_views() or not all(map(self.can_leave, own))
        }
        homes_of = {weight: bundle for bundle, own in bundles.items() for weight in own}
        for weight, item in census.items.items():
            item.can_move = homes_of.get(weight) not in stuck
        plan = census.new_plan()
        if self.given is None:
            self.budget = census.fixed + plan.usual() or self.budget
        else:
            plan.fill(self.given - census.fixed)

        leaving: dict[Hashable, list[Weight]] = defaultdict(list)
        for weight, item in census.items.items():
            if item.can_move and item not in plan.resident:
                leaving[item.layers or weight].append(weight)
        streamed = {weight for own in leaving.values() for weight in own}
        coming = [
            weight
            for weight in census.weights
            if weight not in streamed and homes_of.get(weight) not in stuck
            if weight.storage.device != self.device or weight in homes_of
        ]
        kept = [*stuck]
        for key, own in list(leaving.items()):
            if (
                own[0] in homes_of
                and bundles[homes_of[own[0]]] == own
                and len(own) == len(homes_of[own[0]].storages)
            ):
                kept.append(homes_of[own[0]])
                del leaving[key]
        # Each old bundle, and each of the program's own tensors, is freed as soon as its last weight has
        # moved.
        streamer.bundles, tops = kept, census.survey.tops
        bundles, homes_of = {}, {}
        if leaving or coming:
            homes.synchronize(self.device)
        if is_first:
            _move_gradients(tops, {id(leaf.top) for it in streamed for leaf in it.leaves}, self.device)
        for own in leaving.values():
            streamer.bundles.append(Bundle(own, self.device))
        for weight in coming:
            weight.move_to(self.device)

    def attach(self, streamer: Streamer) -> None:
        census = Census(self, False)
        needs: dict[Hashable, dict[Bundle, None]] = defaultdict(dict)
        bundles = _bundles(streamer, census)
        for bundle, own in bundles.items():
            bundle.adopt(own)
            for key in {key for weight in own for key in census.items[weight].layers}:
                needs[key][bundle] = None
        resident = sum(weight.size for weight in census.items if not _is_home(weight))
        self.figures.staying = census.fixed + resident
        streamer.count()

        stages: list[Stage] = []
        below: dict[Hashable, list[Stage]] = defaultdict(list)
        # The modules whose calls are intercepted, and whether any weight in each is streamed.
        calls = dict.fromkeys(self.parts(), False)
        experts: Counter[nn.Module] = Counter()
        for layer in census.layers.values():
            parents = [it for it in layer.parents if not isinstance(it, nn.ModuleList | nn.ModuleDict)]
            if (key := id(layer.module)) in needs:
                stages.append(Stage(key, len(stages), list(needs[key]), layer.kind == Kind.EXPERTS))
                calls |= dict.fromkeys([*parents, layer.module], True)
                for parent in parents:
                    below[id(parent)].append(stages[-1])
            elif len(self.models) > 1:
                # The calls of a part that is all on the device still count for its rank.
                calls = dict.fromkeys(parents[:2], False) | calls
            if layer.kind == Kind.EXPERTS and parents:
                stacked = (len(each) for each in layer.module.parameters(recurse=False) if each.dim() > 2)
                experts[parents[-1]] += next(stacked, 1)
        streamer.assign(stages, dict(below), self.budget - self.figures.staying)
        streamer.tops = census.survey.tops
        streamer.held_back = [
            weight.storage for weight in census.weights if weight.is_aliased and not _is_home(weight)
        ]

        for module in {*self.members, *census.modules}:
            call = None
            if module in calls:
                call = attach.Call(module, streamer, functools.partial(self.review, census.parts[module]))
                call.is_root = any(module is model() for model in self.models)
                call.crowd = layers.crowd(module, experts[module]) if module in experts else None
            modules.intercept(module, call, calls.get(module, False))
            self.members[module] = census.parts[module] if module in census.parts else self.members[module]
            if module in census.parts:
                modules.around_conversion[module] = self.convert_within_budget
            if module not in offloaded:
                offloaded[module] = attach.hook_state(module) if weights.own_tensors(module) else []

        lacking = any(
            sum(it.size for it in stage.bundles) > streamer.room for stage in stages if not stage.is_expert
        )
        if (lacking or streamer.room < 0) and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                "the offloaded model has outgrown its budget, so it reads some weights slowly", stacklevel=2
            )

    def remove(self) -> None:
        """Each step looks at the model as it is, so this can be called again after Ctrl-C."""
        if streamer := self.streamer():
            streamer.clear()
            streamer.assign([], {}, 0)
            streamer.bundles, streamer.tops, streamer.held_back = [], [], []
            streamer.has_changed = lambda _: False
        for module in list(self.members):
            modules.intercept(module, None)
            modules.around_conversion.pop(module, None)
            for hook in offloaded.get(module, ()):
                hook.remove()
        homes.synchronize(self.device)
        host = torch.device("cpu")
        self.convert(host)
        plainly(lambda: _bring_to(host, self.parts()))
        for module in list(self.members):
            offloaded.pop(module, None)
        self.figures.staying = 0


def _moved(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """It leaves alone the plain tensors, which may be tied to another module's."""
    return tensor.to(device) if weights.moves_itself(tensor) else tensor


def _bring_to(host: torch.device, models: Any) -> None:
    survey = Survey(pair for model in models for pair in model.named_modules())
    for weight in survey.weights:
        if weight.storage.device != host or _is_home(weight):
            weight.move_to(host)
    for top in survey.tops:
        if top.is_leaf and top.grad is not None:
            private.set_data(top.grad, top.grad.to(host, copy=True))


def _move_gradients(tops: list[torch.Tensor], streamed: set[int], device: torch.device) -> None:
    """A gradient must be on its parameter's device. Those of streamed weights would not fit there."""
    for top in {id(top): top for top in tops if top.is_leaf and top.grad is not None}.values():
        assert top.grad is not None
        if id(top) in streamed and weights.has_bytes(top.grad):
            Bundle([Weight.of(top.grad)], device)
        else:
            private.set_data(top.grad, top.grad.to(device))


def _bundles(streamer: Streamer, census: Census) -> dict[Bundle, list[Weight]]:
    holders = {storage: bundle for bundle in streamer.bundles for storage in bundle.storages}
    found = defaultdict(list)
    for weight in census.items:
        if weight.storage in holders and _is_home(weight):
            found[holders[weight.storage]].append(weight)
    return dict(found)


class _Changes:
    """Tells in microseconds whether the model may have changed, since a census takes milliseconds."""

    def __init__(self, arrangement: Arrangement, streamer: Streamer) -> None:
        self.tops, self.leaves = (
            streamer.tops,
            [leaf for bundle in streamer.bundles for leaf in bundle.leaves],
        )
        self.held_back = streamer.held_back
        self.form, self.references = self.now(arrangement), list(self.counts())

    def counts(self) -> Iterator[int]:
        """One falls when a weight is replaced, or when the alias dies that kept a weight on the device."""
        return itertools.chain(map(sys.getrefcount, self.tops), storages.counts(self.held_back))

    def now(self, arrangement: Arrangement) -> object:
        forms = list(map(operator.attrgetter("dtype", "requires_grad", "is_cpu"), self.tops))
        return (
            _additions[0],
            len(arrangement.members),
            list(arrangement.ranking.parts),
            forms,
            list(map(torch.Tensor.data_ptr, self.leaves)),
        )

    def __call__(self, arrangement: Arrangement) -> bool:
        is_dropped = any(map(operator.lt, self.counts(), self.references))
        return is_dropped or self.now(arrangement) != self.form


@functools.cache
def _count_additions() -> None:
    def count(module: nn.Module, *_: object) -> None:
        _additions[0] += module in offloaded

    nn.modules.module.register_module_parameter_registration_hook(count)
    nn.modules.module.register_module_module_registration_hook(count)
