"""Standing between a module and its callers.

`Module.compile` keeps its result in an attribute that every call goes through. That is outside the module's
hooks and its compiled code, and inside transformers' recomputation. Copies and pickles leave it out. Unlike a
hook, it does not turn off the fused path of PyTorch's own transformer layers.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import private
from ..once import once

_SLOT = "_compiled_call_impl"
# No hook has this number.
_NO_HOOK = -1
# For some modules, what runs their `to`, `half` and the like. It is given the module and that work.
around_conversion: "weakref.WeakKeyDictionary[nn.Module, Callable[[nn.Module, Any], None]]" = (
    weakref.WeakKeyDictionary()
)


class Interceptor:
    """`inner` is what the module's calls went to before, if it was compiled."""

    inner: Callable[..., Any] | None = None

    def __reduce__(self) -> Any:
        """It is left out of a copy of its module, even if that module's class keeps compiled code in one."""
        return type(None), ()


def require() -> None:
    private.require("call_module", "convert_module", "load_module", "skip_frame")
    for name in {_SLOT, "_forward_hooks_with_kwargs", "_replicate_for_data_parallel"}.difference(
        dir(nn.Identity())
    ):
        raise private.missing(f"torch.nn.Module.{name}")


def intercept(module: nn.Module, interceptor: Interceptor | None, stops_compiler: bool = False) -> None:
    """Puts this in place of any earlier one. With `stops_compiler`, a compiled caller goes through it too."""
    _wrap_methods()
    earlier = vars(module).get(_SLOT)
    inner = earlier.inner if isinstance(earlier, Interceptor) else earlier
    if interceptor:
        interceptor.inner = inner
    vars(module)[_SLOT] = interceptor or inner
    if vars(module)[_SLOT] is None:
        del vars(module)[_SLOT]
    # The compiler goes straight to `forward`, unless one of the tables of hooks has an entry.
    marks = vars(module).get("_forward_hooks_with_kwargs", {})
    marks.update({_NO_HOOK: True}) if stops_compiler else marks.pop(_NO_HOOK, None)


def forget_compiled(model: nn.Module) -> None:
    """Has the compiler start afresh if it has traced this model, since its graphs would skip our calls."""
    if any(hasattr(each, "_dynamo_static_input_type") for each in model.parameters()):
        torch.compiler.reset()


@once
def _wrap_methods() -> None:
    """Modules that are not intercepted notice nothing of this."""
    kind: Any = nn.Module
    stock_compile, stock_apply, stock_replicate = kind.compile, kind._apply, kind._replicate_for_data_parallel

    @functools.wraps(stock_compile)
    def compile(self: nn.Module, *args: Any, **kwargs: Any) -> None:
        earlier = vars(self).get(_SLOT)
        stock_compile(self, *args, **kwargs)
        if isinstance(earlier, Interceptor) and vars(self)[_SLOT] is not earlier:
            earlier.inner, vars(self)[_SLOT] = vars(self)[_SLOT], earlier

    @functools.wraps(stock_apply)
    def apply(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or self not in around_conversion:
            return stock_apply(self, *args, **kwargs)
        around_conversion[self](self, functools.partial(stock_apply, self, *args, **kwargs))
        return self

    @functools.wraps(stock_replicate)
    def replicate(self: nn.Module) -> Any:
        if isinstance(vars(replica := stock_replicate(self)).get(_SLOT), Interceptor):
            del vars(replica)[_SLOT]
        return replica

    kind.compile, kind._apply, kind._replicate_for_data_parallel = compile, apply, replicate
