"""Moving weights between the device, their homes and ordinary memory."""

import functools
from collections import defaultdict
from collections.abc import Callable, Hashable

import torch
from torch import nn

from .._pytorch import private
from .._pytorch.private.storages import plainly
from . import homes, weights
from .census import Census, Subject
from .homes import Bundle, is_home
from .weights import Survey, Weight


def follow_plan(subject: Subject, bundles: list[Bundle], is_first: bool) -> int:
    """Puts each weight where a new plan wants it, brings `bundles` up to date, and returns the budget."""
    census, device = Census(subject, is_first), subject.device
    members = census.by_bundle(bundles)
    # A bundle stays whole if the program has a view of any weight in it.
    stuck = [it for it, own in members.items() if it.has_host_views() or not all(map(subject.can_leave, own))]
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
    bundles[:] = stuck + [whole[own] for own in map(tuple, leaving.values()) if own in whole]
    regrouped = [own for own in leaving.values() if tuple(own) not in whole]
    # From here on, an old bundle is freed as soon as its last weight has moved.
    del members, whole

    if regrouped or coming:
        homes.synchronize(device)
    if is_first:
        _move_gradients(census.survey.tops, {id(leaf.top) for it in streamed for leaf in it.leaves}, device)
    bundles += homes.bundles(regrouped, device)
    for weight in coming:
        weight.move_to(device)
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
                    plainly(functools.partial(weight.move_to, torch.device("cpu")))


def within_budget(subject: Subject, module: nn.Module, conversion: Callable[[], object]) -> list[Bundle]:
    """`model.half()` makes each new weight on the device, so the streamed ones go home at once."""
    streamed = {weight.name for weight in _own_weights(module) if is_home(weight)}
    conversion()
    now = (it for it in _own_weights(module) if it.name in streamed and it.storage.device == subject.device)
    new = [weight for weight in now if not is_home(weight) and subject.can_leave(weight)]
    return plainly(lambda: list(homes.bundles([new], subject.device))) if new else []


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
            weight.move_to(host)
    for top in survey.tops:
        if top.is_leaf and top.grad is not None:
            private.set_data(top.grad, top.grad.to(host, copy=True))


def _move_gradients(tops: list[torch.Tensor], streamed: set[int], device: torch.device) -> None:
    """A gradient must be on its parameter's device. Those of streamed weights would not fit there."""
    for top in {id(top): top for top in tops if top.is_leaf and top.grad is not None}.values():
        assert top.grad is not None
        if id(top) in streamed and weights.has_bytes(top.grad):
            list(homes.bundles([[Weight.of(top.grad)]], device))
        else:
            private.set_data(top.grad, top.grad.to(device))
