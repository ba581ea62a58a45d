"""An offloaded model's `state_dict`, which has views of the streamed weights as tensors of the host."""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .._pytorch import layouts, private
from .._pytorch.private.storages import plainly
from . import stores, uses
from .homes import Bundle
from .weights import own_class, own_tensors


def hook(module: nn.Module) -> list[torch.utils.hooks.RemovableHandle]:
    # A scripted module refuses this as its own method, though it runs the hook.
    hooks = [nn.Module.register_state_dict_post_hook(module, _give_host_views)]
    if not isinstance(module, torch.jit.ScriptModule):
        hooks.append(module.register_load_state_dict_pre_hook(_keep_device))
    return hooks


def _give_host_views(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in (prefix + name for name, _ in module.named_parameters(recurse=False, remove_duplicate=False)):
        tensor = state.get(key)
        if (
            isinstance(tensor, torch.Tensor)
            and own_class(tensor) is torch.Tensor
            and layouts.is_only_bytes(tensor)
        ):
            storage = plainly(functools.partial(torch.Tensor.untyped_storage, tensor))
            if (view := uses.host_view(storage, layouts.Layout.of(tensor))) is not None:
                stores.synchronize(storage.device)
                state[key] = view


def _keep_device(
    module: nn.Module, state: dict[str, Any], prefix: str, options: dict[str, Any], *_: object
) -> None:
    """With `assign=True`, tensors from another device are still copied, so that the model goes on running."""
    if options.get("assign_to_params_buffers"):
        pairs = ((own, state.get(prefix + name, own)) for name, own in own_tensors(module))
        if any(getattr(new, "device", None) != own.device for own, new in pairs):
            del options["assign_to_params_buffers"]


def guard_views(bundles: Iterable[Bundle], is_in_call: bool) -> None:
    """During its own layer's call, a view must meet the layer's work at home, and in the program's order."""
    for view in [view for bundle in bundles for view in bundle.store.host_views.values()]:
        view.__class__ = _InCall if is_in_call else torch.Tensor


class _InCall(torch.Tensor):
    __slots__ = ()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        for view in (each for each in private.leaves((args, kwargs)) if isinstance(each, cls)):
            storage = plainly(functools.partial(torch.Tensor.untyped_storage, view))
            if store := uses.store_of_host_view(storage):
                uses.send_home(store)
                stores.synchronize(store.device)
        return nn.Parameter.__torch_function__(func, types, args, kwargs or {})
