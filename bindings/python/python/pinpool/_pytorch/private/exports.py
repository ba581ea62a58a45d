"""Hearing of a tensor just before its address goes to another library."""

import ctypes
import functools
import types
from collections.abc import Callable
from typing import Any

import torch

from .. import private

# The flags of a built-in function that takes a tuple and a dictionary of arguments.
_TAKES_BOTH = 3


class _Definition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = [
        ("name", ctypes.c_char_p),
        ("code", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    ]


class _BuiltIn(ctypes.Structure):
    """The start of CPython's `PyCFunctionObject`, after its header. A call is `code(first, args, kwargs)`."""

    _fields_ = [("definition", ctypes.POINTER(_Definition)), ("first", ctypes.c_void_p)]


def watch(around: Callable[[torch.Tensor, Callable[[], Any], bool], Any]) -> None:
    """`around` is given the tensor, the stock call, and whether its result will hold the tensor in C++."""

    def telling(export: Callable[..., Any], holds: bool = True) -> Any:
        @functools.wraps(export)
        def tell(*args: Any, **kwargs: Any) -> Any:
            stock, tensor = functools.partial(export, *args, **kwargs), [*args, *kwargs.values(), None][0]
            # NumPy gets a copy of what is on a GPU, or else nothing.
            is_shared = isinstance(tensor, torch.Tensor) and (export is not numpy or tensor.is_cpu)
            return around(tensor, stock, holds) if is_shared else stock()

        return private.named_as(torch.compiler.disable(tell), torch.Tensor, export.__name__)

    kind: Any = torch.Tensor
    kind.numpy, kind.__dlpack__ = telling(numpy := kind.numpy), telling(kind.__dlpack__)
    kind.__cuda_array_interface__ = property(telling(kind.__cuda_array_interface__.fget, False))
    _wrap_in_place(vars(torch)["to_dlpack"], telling)


def _wrap_in_place(function: Any, wrap: Callable[[Any], Any]) -> None:
    """Programs import `to_dlpack` by name, so the built-in function itself must change."""
    fields, api = _BuiltIn.from_address(id(function) + object.__basicsize__), ctypes.pythonapi
    if fields.first != id(function.__self__) or (old := fields.definition[0]).flags != _TAKES_BOTH:
        raise private.missing("a built-in torch.to_dlpack")
    make = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.py_object)
    wrapper = wrap(make(("PyCFunction_NewEx", api))(ctypes.addressof(old), function.__self__, None))
    # A built-in function is printed and pickled by its name only if its first argument is a module.
    wrapper = type("module", (types.ModuleType,), {"__call__": staticmethod(wrapper)})(
        function.__self__.__name__
    )
    new = _Definition(old.name, ctypes.cast(api.PyObject_Call, ctypes.c_void_p), _TAKES_BOTH, old.doc)
    # The function owns its first argument, and its definition must never be freed.
    for each in (wrapper, new):
        api.Py_IncRef(ctypes.py_object(each))
    # One copy changes both, so no other thread calls it halfway.
    changed = _BuiltIn(ctypes.pointer(new), id(wrapper))
    memoryview(fields).cast("B")[:] = bytes(changed)
