"""Moving weights between the device, their homes and ordinary memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import nn

from .._pytorch import private
from .._pytorch.private.storages import plainly
from . import homes, stores, weights
from .census import Census, Subject
from .homes import Bundle, Home, is_home
from .housing import Housing
from .mapped import Mappings
from .stores import Store
from .streamer import Streamer
from .weights import Survey, Weight


def follow_plan(subject: Subject, housing: Housing, is_first: bool) -> int:
    """Puts each weight where a new plan wants it, and returns the budget."""
    census, device, mappings = Census(subject, is_first), subject.device, Mappings()
    members = census.by_bundle(housing.bundles())
    # A bundle stays whole if the program has a view of any weight in it.
    stuck = [
        it for it, own in members.items() if it.store.has_host_views() or not all(map(subject.can_leave, own))
    ]
    for weight in (weight for it in stuck for weight in members[it]):
        census.items[weight].can_move = False
    plan = census.plan()
    if (budget := subject.budget) is None:
        budget = census.fixed + plan.usual()
    else:
        plan.fill(budget - census.fixed)

    streamed = {weight for weight, item in census.items.items() if item not in plan.resident}
    coming = [
        it for it in census.weights if it not in streamed and (it.storage.device != device or is_home(it))
    ]
    leaving: dict[Hashable, list[Weight]] = defaultdict(list)
    for weight, item in census.items.items():
        if item.can_move and weight in streamed:
            leaving[item.layers or weight].append(weight)
    whole = {tuple(own): it for it, own in members.items() if len(own) == len(it.storages)}
    kept = {*stuck, *(whole[own] for own in map(tuple, leaving.values()) if own in whole)}
    housing.retain(kept.__contains__)
    for own in (own for own in leaving.values() if tuple(own) not in whole):
        housing.admit(own, mappings)
    for tenant in housing.tenants:
        own = members[tenant.bundle] if tenant.bundle else tenant.weights
        tenant.is_read_in_place = any(census.is_read_in_place[weight] for weight in own)
        tenant.rank = min(subject.ranking.parts.index(census.items[weight].part) for weight in own)
        if tenant.bundle:
            tenant.bundle.adopt([leaf for weight in own for leaf in weight.leaves])
    # From here on, an old bundle is freed as soon as its last weight has moved.
    del members, whole, kept, stuck

    if coming or is_first:
        stores.synchronize(device)
    if is_first:
        _move_gradients(census.survey.tops, {id(leaf.top) for it in streamed for leaf in it.leaves}, device)
    housing.settle(mappings, is_first)
    for weight in coming:
        homes.move_out(weight, device)
    return budget


def _own_weights(module: nn.Module) -> list[Weight]:
    return plainly(lambda: Survey([("", module)]).weights)


def convert(subject: Subject, device: torch.device) -> None:
    """Has tensors that must move themselves do so, a module at a time, since they may not all fit."""
    for module in dict.fromkeys(each for root in subject.parts() for each in root.modules()):
        if any(weights.moves_itself(tensor) for _, tensor in weights.own_tensors(module)):
            private.convert_module(module, functools.partial(_moved, device), recurse=False)
            for weight in _own_weights(module):
                if weight.storage.device.type != "cpu":
                    plainly(functools.partial(homes.move_out, weight, torch.device("cpu")))


def within_budget(
    subject: Subject, streamer: Streamer, module: nn.Module, conversion: Callable[[], object]
) -> None:
    """`model.half()` makes each new weight on the device, so the streamed ones go home at once."""

    def streamed() -> list[tuple[str, Home, list[int]]]:
        found = ((it, homes.home(it.storage)) for it in _own_weights(module))
        return [(it.name, home, [id(leaf.tensor) for leaf in it.leaves]) for it, home in found if home]

    before, housing = streamed(), streamer.housing
    conversion()
    if streamed() == before:
        return
    with streamer.lock:
        if streamer.stages:
            streamer.reset(has_changed=True)
        old = (housing.by_store.get(home.store) for _, home, _ in before)
        if any(tenant and tenant.bundle and not tenant.bundle.users() for tenant in old):
            housing.retain(lambda bundle: bundle.users() > 0)
        names = {name for name, _, _ in before}
        now = (it for it in _own_weights(module) if it.name in names and it.storage.device == subject.device)
        if new := [it for it in now if not (it.must_stay or is_home(it)) and subject.can_leave(it)]:
            plainly(lambda: housing.add(new))


def _moved(device: torch.device, tensor: torch.Tensor) -> torch.Tensor:
    """It leaves alone the plain tensors, which may be tied to another module's."""
    return tensor.to(device) if weights.moves_itself(tensor) else tensor


def to_host(subject: Subject) -> None:
    host, survey = (
        torch.device("cpu"),
        Survey(pair for root in subject.parts() for pair in root.named_modules()),
    )
    for weight in survey.weights:
        if weight.storage.device != host or is_home(weight):
            homes.move_out(weight, host)
    for top in survey.tops:
        if top.is_leaf and top.grad is not None:
            private.set_data(top.grad, top.grad.to(host, copy=True))


def _move_gradients(tops: list[torch.Tensor], streamed: set[int], device: torch.device) -> None:
    """A gradient must be on its parameter's device. Those of streamed weights would not fit there."""
    for top in {id(top): top for top in tops if top.is_leaf and top.grad is not None}.values():
        assert top.grad is not None
        if id(top) in streamed and weights.has_bytes(top.grad):
            store = Store([homes.part_of(weight := Weight.of(top.grad), Mappings())], device)
            store.pin(False)
            Bundle([weight], store)
        else:
            private.set_data(top.grad, top.grad.to(device))
