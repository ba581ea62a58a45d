"""Hearing of each use of a stowed weight, before it is made.

Its tensors take on a subclass, which PyTorch asks first. Code that passes that by, as C++ can, finds the
storage shut, and gets an error.
"""

import functools
import inspect
import sys
from collections.abc import Sequence
from typing import Any, Protocol, cast

import torch
from torch import nn

from .._pytorch import layouts, private
from .._pytorch.private import storages
from .weights import leaves_of, own_class

_REFUSAL = (
    "this offloaded weight is packed or not pinned, and was used outside its layer's call in a way that "
    "pinpool cannot see; call its data_ptr() first, or offload without `pack` and with a larger `host_budget`"
)
# These change no bytes. They are tried as things are, since most need none, and can be tried again.
_HARMLESS = {
    *("__get__", "__set__", "__len__", "__dir__", "size", "dim", "numel", "nelement", "ndimension", "stride"),
    *("element_size", "storage_offset", "get_device", "is_floating_point", "is_complex", "is_contiguous"),
    *("is_inference", "is_conj", "is_neg", "requires_grad_", "register_hook", "detach", "__hash__"),
    *("to", "cuda", "type", "half", "bfloat16", "float", "_has_compatible_shallow_copy_type"),
}
# Whoever calls one of these may keep the address.
_TAKE_ADDRESS = {"data_ptr", "untyped_storage", "storage", "_typed_storage"}


class Listener(Protocol):
    def start(self) -> None:
        """The first tensor of some class is about to be guarded."""

    def make_plain(self, tensors: list[torch.Tensor], is_for_good: bool) -> None: ...

    def copy_on_host(self, target: torch.Tensor, source: Any) -> bool:
        """Makes the copy if it can do so with no pinning."""


# `uses` sets it.
listener: Listener = cast(Listener, None)


class Guarded:
    __slots__ = ()


def guard(tensor: torch.Tensor) -> None:
    if not isinstance(tensor, Guarded):
        tensor.__class__ = _guarded(own_class(tensor))


def unguard(tensor: torch.Tensor) -> None:
    if isinstance(tensor, Guarded):
        tensor.__class__ = own_class(tensor)


def shut(storage: torch.UntypedStorage) -> None:
    storages.shut(storage, _REFUSAL)


def stow(storage: torch.UntypedStorage, tensors: list[torch.Tensor]) -> None:
    shut(storage)
    for tensor in tensors:
        guard(tensor)


def lift(_: torch.UntypedStorage, tensors: list[torch.Tensor]) -> None:
    """The opposite of `stow`, for tensors that are about to get plain bytes."""
    for tensor in tensors:
        unguard(tensor)


def storages_of(tensor: torch.Tensor) -> list[torch.UntypedStorage]:
    """Those of its leaves. It asks no subclass."""
    with private.NoFunctionModes():
        leaves = (it.tensor for it in leaves_of(tensor, None) if not private.is_transformed(it.tensor))
        return [leaf.untyped_storage() for leaf in leaves if layouts.is_only_bytes(leaf)]


@functools.cache
def _guarded(kind: Any) -> Any:
    # `Parameter(leaf)` takes it for a subclass, whose `detach` must then keep its class.
    def detach(tensor: Any) -> Any:
        if kind in (nn.Parameter, torch.Tensor) and sys._getframe(1).f_code is nn.Parameter.__new__.__code__:
            listener.make_plain([tensor], False)
            return nn.Parameter(tensor, False) if kind is nn.Parameter else tensor.detach()
        return kind.detach(tensor)

    # A library's own methods may ask for the exact class, as those of quanto do.
    def as_its_own(tensor: Any, name: str, /, *args: Any, **kwargs: Any) -> Any:
        listener.make_plain([tensor], False)
        return getattr(kind, name)(tensor, *args, **kwargs)

    listener.start()
    own = {name for name in set(dir(kind)) - set(dir(nn.Parameter)) if not name.startswith("_")}
    methods = [name for name in own if inspect.isfunction(inspect.getattr_static(kind, name))]
    members: dict[str, Any] = {name: functools.partialmethod(as_its_own, name) for name in methods}
    members |= {
        "__slots__": (),
        "__module__": kind.__module__,
        "_pinpool_class": kind,
        "__torch_function__": classmethod(torch.compiler.disable(_use, reason="its weight is offloaded")),
        # A copy that is made by its type is an ordinary one.
        "__new__": lambda _, *args, **kwargs: kind(*args, **kwargs),
        "detach": detach,
    }
    return type(kind)(kind.__name__, (kind, Guarded), members)


def before_rebinding(tensor: torch.Tensor, value: Any) -> None:
    if isinstance(value, torch.Tensor) and (isinstance(tensor, Guarded) or isinstance(value, Guarded)):
        # `Module.to` gives each parameter its own bytes again.
        if not isinstance(tensor, Guarded) or storages_of(tensor) != storages_of(value):
            listener.make_plain([tensor, value], False)


def _use(_: Any, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
    name, kwargs = getattr(func, "__name__", ""), kwargs or {}
    tensors = [each for each in private.leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
    guarded = [each for each in tensors if isinstance(each, Guarded)]
    if not guarded:
        return nn.Parameter.__torch_function__(func, types, args, kwargs)
    if name in _HARMLESS:
        try:
            return _try(func, args, kwargs, guarded)
        except RuntimeError as error:
            if not storages.is_from_shut(error, _REFUSAL):
                raise
    if (
        name == "copy_"
        and isinstance(args[0], Guarded)
        and len(args) > 1
        and listener.copy_on_host(*args[:2])
    ):
        return args[0]
    listener.make_plain(tensors, name in _TAKE_ADDRESS)
    return func(*args, **kwargs)


def _try(func: Any, args: Any, kwargs: Any, guarded: Sequence[torch.Tensor]) -> Any:
    """Any view that it makes is guarded too."""
    special = [each for each in guarded if own_class(each) not in (nn.Parameter, torch.Tensor)]
    try:
        # Another library's class has its own say in the call.
        for each in special:
            unguard(each)
        if len(special) == len(guarded):
            result = func(*args, **kwargs)
        else:
            result = nn.Parameter.__torch_function__(func, (), args, kwargs)
    finally:
        for each in special:
            guard(each)
    # Its bundle may be plain at this moment, and be stowed by another thread at the next.
    with private.NoFunctionModes():
        for leaf in leaves_of(result, None) if isinstance(result, torch.Tensor) else ():
            if layouts.is_only_bytes(leaf.tensor) and (
                home := getattr(leaf.tensor.untyped_storage(), "_pinpool_home", None)
            ):
                if own_class(result) is torch.Tensor and not isinstance(result, Guarded):
                    home.store.views[id(result)] = result
                guard(result)
                guard(leaf.tensor)
    return result


def is_stowed(storage: torch.UntypedStorage) -> bool:
    home = getattr(storage, "_pinpool_home", None)
    return home is not None and home.store.plain is None
