"""What an offloaded model's modules are given: a way into their calls, forward and backward."""

import functools
import math
import operator
import sys
import weakref
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .._pytorch import layouts, private
from .._pytorch.once import once
from .._pytorch.private import graphs, modules
from .._pytorch.private.storages import plainly
from . import casts, state, weights
from .streamer import Streamer, Visit


class Call(modules.Interceptor):
    """The call of a layer, or of a module that holds layers.

    It has its module weakly, and the modules are all that keeps the streamer alive. So a model that is
    dropped is freed at once. `review` is called when nothing of the model is running, and is told if that is
    a capture.
    """

    is_root = False
    # For a module that routes tokens to experts, how many are a crowd.
    crowd: float | None = None

    def __init__(self, module: nn.Module, streamer: Streamer, review: Callable[[bool], None]) -> None:
        self.module, self.key, self.streamer, self.review = weakref.ref(module), id(module), streamer, review
        _keep_compiler_out()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        visits: list[Visit] = []
        caches_casts = torch.is_autocast_cache_enabled()
        try:
            self.begin(visits, args, kwargs)
            result = (
                self.inner(*args, **kwargs)
                if self.inner
                else private.call_module(self.module(), *args, **kwargs)
            )
            self.follow(visits, result, args, kwargs)
            return result
        finally:
            # Ctrl-C may strike in the first of these.
            try:
                self.end(visits, caches_casts)
            except BaseException:
                self.end(visits, caches_casts)
                raise

    def begin(self, visits: list[Visit], args: Any, kwargs: dict[str, Any]) -> None:
        streamer, is_backward = self.streamer, private.backward_pass() != -1
        # What is recorded runs later without us, and so must have the weights' lasting addresses.
        if streamer.link.is_capturing() or torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined]
            return self.review(True)
        with streamer.lock:
            if not is_backward:
                # A backward pass that raised has not ended by itself.
                streamer.end_backward()
                if self.is_root:
                    streamer.wait_for_turn()
                if not streamer.visits:
                    # A loop over bare layers is reviewed once a round.
                    stage, last = None if self.is_root else streamer.stages.get(self.key), streamer.last_bare
                    streamer.last_bare = stage.number if stage else sys.maxsize
                    if not stage or stage.number <= last:
                        self.review(False)
            visits.append(visit := Visit(takes_turn=self.is_root and not is_backward))
            streamer.visits[visit] = None
            if isinstance(module := self.module(), nn.TransformerEncoder):
                # It takes another path, with other results, if its first layer's weights are of a subclass.
                for first in filter(None, (streamer.stages.get(id(it)) for it in module.layers[:1])):
                    for bundle in first.bundles:
                        plainly(functools.partial(streamer.make_plain, bundle))
            if self.crowd is not None:
                streamer.is_crowded = _tokens((*args, *kwargs.values())) >= self.crowd
            stage = streamer.stages.get(self.key)
            if not stage or stage.is_in_place and not streamer.is_crowded:
                if not stage and not is_backward:
                    plainly(lambda: streamer.open_scope(visit, self.key))
                return
            plainly(
                lambda: (
                    streamer.hold_for_backward(stage) if is_backward else streamer.hold(visit, stage, False)
                )
            )
            state.guard_views(visit.bundles, True)
            # Recomputation keeps its views out of our sight, until the layer's turn in the backward pass.
            streamer.allow_views(dict.fromkeys(stage.bundles if is_backward else (), math.inf))
            if torch.is_grad_enabled():
                visit.first_node = private.next_node()
                visit.users = {bundle: bundle.users() for bundle in stage.bundles}
            # Autocast would keep a converted copy of each trainable weight. Gradients are summed through
            # those. A compiled layer needs another graph for this, so it is done only where it matters.
            elif _is_in_autocast(streamer.link.device) and any(
                top.requires_grad for bundle in stage.bundles for top in bundle.tops
            ):
                torch.set_autocast_cache_enabled(False)

    def follow(self, visits: list[Visit], result: Any, args: Any, kwargs: dict[str, Any]) -> None:
        """Has the layer's weights mirrored again when a backward pass comes to its outputs."""
        stage = self.streamer.stages.get(self.key)
        if (
            visits
            and stage
            and torch.is_grad_enabled()
            and (self.streamer.is_crowded or not stage.is_in_place)
        ):
            hook, nodes = _Backward(self.streamer, self.key), _nodes(result) - _nodes((args, kwargs))
            nodes |= plainly(lambda: self.look_at_saved(visits[0], nodes))
            hook.views = {id(it): it.users() - users for it, users in visits[0].users.items()}
            for node in nodes:
                node.register_prehook(hook)
            for bundle in stage.bundles:
                bundle.hooks.add(hook)

    def look_at_saved(self, visit: Visit, outputs: set[Any]) -> set[Any]:
        """Returns the call's nodes that will read stowed weights, and so cannot do without their mirrors."""
        leaves = [leaf for bundle in visit.users for leaf in bundle.leaves]
        stowed = {
            storage: bundle for bundle in visit.users if not bundle.is_plain for storage in bundle.storages
        }
        readers, views = set(), {}
        for node in graphs.nodes_since(visit.first_node, outputs):
            saved = list(graphs.saved_by(node))
            # A custom function may keep tensors as attributes, as those of bitsandbytes do.
            kept = (
                [each.data for each in saved] + private.leaves(getattr(node, "__dict__", ()))
                if stowed
                else []
            )
            for each in kept + casts.forget(saved, leaves):
                for leaf in (
                    weights.leaves_of(each, None) if stowed and isinstance(each, torch.Tensor) else ()
                ):
                    if (
                        not private.is_transformed(each)
                        and layouts.is_only_bytes(leaf.tensor)
                        and (bundle := stowed.get(leaf.tensor.untyped_storage()))
                    ):
                        readers.add(node)
                        views[id(leaf.tensor)] = bundle, leaf.tensor
        for each in leaves:
            views.pop(id(each), None)
        self.streamer.allow_views(Counter(bundle for bundle, _ in views.values()))
        return readers

    def end(self, visits: list[Visit], caches_casts: bool) -> None:
        torch.set_autocast_cache_enabled(caches_casts)
        for visit in visits:
            with self.streamer.lock:
                self.streamer.leave(visit)
                state.guard_views(visit.bundles, False)
            if visit.is_scope and any(it.has_host_views() for it in list(self.streamer.housing.by_store)):
                # The program may write the host's views as soon as the call has returned.
                self.streamer.link.current().synchronize()


class _Backward:
    """A hook on a layer's outputs. A loss that the program keeps must not keep the model."""

    def __init__(self, streamer: Streamer, key: int) -> None:
        self.streamer, self.key, self.is_crowded = weakref.ref(streamer), key, streamer.is_crowded
        # For each bundle's id, how many views of it the call has left with autograd.
        self.views: dict[int, int] = {}

    def __call__(self, _gradients: object) -> None:
        self.views = {}
        if (streamer := self.streamer()) and not streamer.link.is_capturing():
            with streamer.lock:
                if stage := streamer.stages.get(self.key):
                    streamer.is_crowded = self.is_crowded
                    # A graph that this pass makes will read the weights with no hook of ours, and an
                    # optimizer chooses its kernels by their class.
                    for bundle in (it for it in stage.bundles if not it.is_plain):
                        if torch.is_grad_enabled() or any(top.requires_grad for top in bundle.tops):
                            plainly(functools.partial(streamer.make_plain, bundle))
                    plainly(lambda: streamer.hold_for_backward(stage))


def _is_in_autocast(device: torch.device) -> bool:
    """Whether its cache would outlast a layer's call, which it does in any block, even one that is off."""
    # Only these tell the depth. No Python runs between them, so Ctrl-C cannot leave it raised.
    steps = torch.autocast_increment_nesting, torch.autocast_decrement_nesting
    _, depth = map(operator.methodcaller("__call__"), steps)
    return depth > 0 or torch.is_autocast_enabled(device.type)


def _nodes(values: Any) -> set[Any]:
    return {each.grad_fn for each in private.leaves(values) if isinstance(each, torch.Tensor)} - {None}


def _tokens(values: tuple[Any, ...]) -> float:
    first = next((each for each in values if isinstance(each, torch.Tensor)), None)
    return math.inf if first is None else math.prod(first.shape[:-1])


@once
def _keep_compiler_out() -> None:
    """It skips these, and still compiles what `__call__` calls. This is done late, since it imports the
    compiler.
    """
    private.skip_frame(Call.__call__)
    for name in ("begin", "follow", "end"):
        setattr(Call, name, torch.compiler.disable(getattr(Call, name), reason="its weights are offloaded"))
