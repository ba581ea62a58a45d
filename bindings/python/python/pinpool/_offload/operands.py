"""Finding what another thread's current operation may have been given, from the statement that it is in."""

import contextlib
import ctypes
import dis
import functools
import inspect
import itertools
import os
import sys
import types
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

# In an older Python, a look at a thread's variables keeps their values alive until its function returns.
LEAVES_NO_TRACE = sys.version_info >= (3, 12)
# Stands for a value that only running the statement would give, such as the result of a call.
UNKNOWN = object()

# A thread whose innermost frame is in one of these files may be waiting for us, and is in no operation.
_OURS = ("attach", "uses", "link", "stores", "mapped", "watch", "threads")
_WAITING = (os.path.join("autograd", "graph.py"), *(os.path.join("_offload", f"{it}.py") for it in _OURS))
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL", "STORE_FAST_LOAD")
# Looking through a longer list would cost more than a layer's copy does.
_MOST_ITEMS = 10_000


def of(innermost: types.FrameType) -> list[Any]:
    """What a thread's current operation may have been given: tensors, modules, and perhaps `UNKNOWN`.

    They are the values that the program's statement names, and those of PyTorch's own code below that.
    """
    if innermost.f_code.co_filename.endswith(_WAITING):
        return []
    values: list[Any] = []
    frame: types.FrameType | None = innermost
    while frame:
        values += _evaluate(frame)
        frame = frame.f_back if frame.f_code.co_filename.startswith(_PYTORCH) else None
    found = [each for each in _unpack(values, 2) if _is(each, torch.Tensor, nn.Module)]
    is_pytorchs = found or any(each is torch for each in values)
    return found + [UNKNOWN] * bool(is_pytorchs and any(each is UNKNOWN for each in values))


@functools.lru_cache(256)
def _statement(code: types.CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions of a statement that come before this one. It may have some of the statement before."""
    steps = [step for step in dis.get_instructions(code) if step.offset <= offset]
    lines = {at: line for start, end, line in code.co_lines() for at in range(start, end, 2)}
    start = 0
    for at, (before, step) in enumerate(itertools.pairwise(steps[:-1]), 2):
        # Comprehensions and `or` store and drop values in the middle of a statement.
        is_stored = step.opname.startswith("STORE_") and lines[step.offset] != lines[steps[-1].offset]
        is_dropped = step.opname == "POP_TOP" and not before.opname.startswith(
            ("POP_JUMP", "NOT_TAKEN", "END_FOR")
        )
        if is_stored or is_dropped or step.opname.startswith(("RETURN_", "RAISE_", "RERAISE")):
            start = at
    return steps[start:-1]


def _evaluate(frame: types.FrameType) -> list[Any]:
    """Follows variables, attributes and subscripts, and runs none of the program's code."""
    values: list[Any] = []
    for step in _statement(frame.f_code, frame.f_lasti):
        if step.opname.startswith(_VARIABLES):
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            values += (_variable(frame, name) for name in names)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            values.append(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and values:
            values += _attribute(values.pop(), step.argval)
        elif (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]") and len(values) > 1:
            values[-2:] = _item(*values[-2:])
        elif step.opname.startswith("CALL") and not step.opname.startswith("CALL_INTRINSIC"):
            values.append(UNKNOWN)
    return values


def _variable(frame: types.FrameType, name: str) -> Any:
    if sys.version_info[:2] != (3, 12):
        return frame.f_locals.get(name, frame.f_globals.get(name))
    try:
        get = ctypes.PYFUNCTYPE(*[ctypes.py_object] * 3)(("PyFrame_GetVar", ctypes.pythonapi))
        return get(frame, name)
    except NameError:
        return frame.f_globals.get(name)


def _attribute(holder: Any, name: str) -> list[Any]:
    """It gives `torch` too, if this shows that the statement uses PyTorch."""
    if _is(holder, torch.Tensor):
        return [holder]
    found = UNKNOWN if holder is UNKNOWN else inspect.getattr_static(holder, name, UNKNOWN)
    if found is UNKNOWN and _is(holder, nn.Module):
        with contextlib.suppress(AttributeError):
            found = nn.Module.__getattr__(holder, name)
    if _is(holder, types.ModuleType):
        return [torch, found] if holder.__name__.split(".")[0] == "torch" else [found]
    if found is UNKNOWN:
        return [holder, torch, UNKNOWN] if hasattr(torch.Tensor, name) else [holder, UNKNOWN]
    if hasattr(type(found), "__get__"):
        return [holder] if callable(found) else [holder, UNKNOWN]
    return [found]


def _item(holder: Any, key: Any) -> list[Any]:
    if type(holder) in (list, tuple, dict, nn.ModuleList, nn.Sequential) and type(key) in (int, str):
        with contextlib.suppress(LookupError, TypeError):
            return [holder[key]]
    return [holder, key]


def _unpack(values: Any, depth: int) -> Iterator[Any]:
    for value in values:
        if not _is(value, list, tuple, dict):
            yield value
        elif depth:
            kind: Any = list if _is(value, list) else tuple
            items = dict.values(value) if _is(value, dict) else kind.__iter__(value)
            yield from _unpack(list(itertools.islice(items, _MOST_ITEMS)), depth - 1)


def _is(value: Any, *kinds: type) -> bool:
    """`isinstance` would ask a proxy for its class."""
    return issubclass(type(value), kinds)
