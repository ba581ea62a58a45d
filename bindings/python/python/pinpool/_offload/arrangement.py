"""Setting a model up to stream, again whenever the program has changed it, and undoing that."""

import functools
import warnings
import weakref
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import nn

from .._pytorch.private import modules
from .._pytorch.private.storages import plainly
from . import addresses, attach, layers, moving, state, stores, uses, weights
from .census import Census, Changes, Subject, offloaded
from .homes import Bundle, is_home
from .housing import Housing
from .link import Link
from .mapped import Mappings
from .plan import Kind
from .streamer import Figures, Stage, Streamer


class Arrangement:
    """The model's own modules keep its streamer alive, so this has that weakly."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.figures, self.budget, self.has_warned = subject, Figures(), 0, False
        self.streamer: Callable[[], Streamer | None] = lambda: None

    def start(self, housing: Housing) -> None:
        streamer = Streamer(Link(self.subject.device), housing, self.figures)
        self.streamer = weakref.ref(streamer)
        uses.listen()
        moving.convert(self.subject, self.subject.device)
        self.arrange(streamer, True)
        if housing.most < self.subject.host_budget:
            # The driver has refused, so fewer weights may be read in place.
            self.arrange(streamer, False)
        stores.return_freed_memory()
        for root in self.subject.parts() if streamer.stages else ():
            modules.forget_compiled(root)

    def around_conversion(self, module: nn.Module, conversion: Callable[[], object]) -> None:
        if (streamer := self.streamer()) and not streamer.visits:
            moving.within_budget(self.subject, streamer, module, conversion)
        else:
            conversion()

    def review(self, part: int, is_recording: bool) -> None:
        self.subject.is_recorded |= is_recording
        if not (streamer := self.streamer()):
            return
        if is_recording:
            with streamer.lock:
                for bundle in streamer.housing.bundles():
                    plainly(functools.partial(streamer.make_plain, bundle, is_for_good=True))
            return
        self.subject.ranking.note(part)
        streamer.housing.calls += 1
        self.refresh(streamer)
        if streamer.housing.is_due():
            streamer.clear()
            plainly(lambda: streamer.housing.settle(Mappings()))
            self.refresh(streamer)

    def refresh(self, streamer: Streamer) -> None:
        if plainly(streamer.has_changed):
            self.arrange(streamer, False)

    def arrange(self, streamer: Streamer, is_first: bool) -> None:
        streamer.reset(has_changed=True)
        self.subject.host_budget = streamer.housing.most
        self.budget = (
            plainly(lambda: moving.follow_plan(self.subject, streamer.housing, is_first)) or self.budget
        )
        changes = plainly(lambda: self.attach(streamer))
        plainly(changes.start)
        streamer.has_changed = changes

    def attach(self, streamer: Streamer) -> Changes:
        subject, census = self.subject, Census(self.subject, False)
        needs: dict[Hashable, dict[Bundle, None]] = defaultdict(dict)
        for bundle, own in census.by_bundle(streamer.housing.bundles()).items():
            bundle.adopt([leaf for weight in own for leaf in weight.leaves])
            for key in {key for weight in own for key in census.items[weight].layers}:
                needs[key][bundle] = None
        resident = sum(weight.size for weight in census.items if not is_home(weight))
        self.figures.staying = census.fixed + resident
        streamer.count()

        stages: list[Stage] = []
        below: dict[Hashable, list[Stage]] = defaultdict(list)
        # The modules whose calls are intercepted, and whether any weight in each is streamed.
        calls = dict.fromkeys(subject.parts(), False)
        experts: Counter[nn.Module] = Counter()
        for layer in census.layers.values():
            parents = [it for it in layer.parents if not isinstance(it, nn.ModuleList | nn.ModuleDict)]
            if (key := id(layer.module)) in needs:
                stages.append(Stage(key, len(stages), list(needs[key]), layer.kind == Kind.EXPERTS))
                calls |= dict.fromkeys([*parents, layer.module], True)
                for parent in parents:
                    below[id(parent)].append(stages[-1])
            elif len(subject.models) > 1:
                # The calls of a part that is all on the device still count for its rank.
                calls = dict.fromkeys(parents[:2], False) | calls
            if layer.kind == Kind.EXPERTS and parents:
                stacked = (len(each) for each in layer.module.parameters(recurse=False) if each.dim() > 2)
                experts[parents[-1]] += next(stacked, 1)
        if stages:
            addresses.watch()
            streamer.link.streams.start()
        streamer.assign(stages, dict(below), self.budget - self.figures.staying)

        for module in {*subject.members, *census.parts}:
            call = None
            if module in calls:
                call = attach.Call(module, streamer, functools.partial(self.review, census.parts[module]))
                call.is_root = any(module is model() for model in subject.models)
                call.crowd = layers.crowd(module, experts[module]) if module in experts else None
            modules.intercept(module, call, calls.get(module, False))
            subject.members[module] = (
                census.parts[module] if module in census.parts else subject.members[module]
            )
            if module in census.parts:
                modules.around_conversion[module] = self.around_conversion
            if module not in offloaded:
                offloaded[module] = state.hook(module) if weights.own_tensors(module) else []

        lacking = any(
            sum(it.size for it in stage.bundles) > streamer.room for stage in stages if not stage.is_in_place
        )
        if (lacking or streamer.room < 0) and not self.has_warned:
            self.has_warned = True
            warnings.warn(
                "the offloaded model has outgrown its budget, so it reads some weights slowly", stacklevel=2
            )
        return Changes(census, streamer.housing.bundles())

    def remove(self) -> None:
        """Each step looks at the model as it is, so this can be called again after Ctrl-C."""
        if streamer := self.streamer():
            streamer.reset(has_changed=False)
            streamer.housing.retain(lambda _: False)
        for module in list(self.subject.members):
            modules.intercept(module, None)
            modules.around_conversion.pop(module, None)
            for hook in offloaded.get(module, ()):
                hook.remove()
        stores.synchronize(self.subject.device)
        moving.convert(self.subject, torch.device("cpu"))
        plainly(lambda: moving.to_host(self.subject))
        for module in list(self.subject.members):
            offloaded.pop(module, None)
