"""Finding what another thread's current operation may have been given, from the expression that it is in."""

import contextlib
import dis
import functools
import gc
import inspect
import os
import sys
import threading
import types
from typing import Any

import torch
from torch import nn

# Stands for a value that only running the expression would give, such as the result of a call.
UNKNOWN = object()

# A thread whose innermost frame is in one of these files may be waiting for us, and is in no operation.
_OURS = ("attach", "uses", "link", "stores", "mapped", "watch", "threads")
_WAITING = (os.path.join("autograd", "graph.py"), *(os.path.join("_offload", f"{it}.py") for it in _OURS))
# Most idle threads are here, and a server may have hundreds.
_IDLE = threading.Condition.wait.__code__
_PYTORCH = os.path.dirname(torch.__file__) + os.sep
_VARIABLES = ("LOAD_FAST", "LOAD_DEREF", "LOAD_NAME", "LOAD_GLOBAL", "STORE_FAST_LOAD")
# What an operation can find its tensors in.
_LISTS = (list, tuple, dict, set)
_BOUND = (types.BuiltinMethodType, types.MethodType, types.MethodWrapperType, functools.partial, map)
_HOLDERS = (*_LISTS, *_BOUND)
# A look goes through no more items than this, so that it ends well within a thread's turn at the GIL.
_MOST_ITEMS = 5_000


def of(innermost: types.FrameType) -> list[Any]:
    """What a thread's current operation may have been given: tensors, modules, and perhaps `UNKNOWN`.

    They are the values that the program's expression names, and those of PyTorch's own code below that.
    """
    if innermost.f_code is _IDLE or innermost.f_code.co_filename.endswith(_WAITING):
        return []
    values: list[Any] = []
    frame: types.FrameType | None = innermost
    while frame:
        values += _evaluate(frame)
        frame = frame.f_back if frame.f_code.co_filename.startswith(_PYTORCH) else None
    # The list grows as it is read.
    for holder in (each for each in values if issubclass(type(each), _HOLDERS)):
        size = len(holder) if type(holder) in _LISTS else 0
        values += gc.get_referents(holder) if len(values) + size < _MOST_ITEMS else [UNKNOWN]
    found = [each for each in values if _is(each, torch.Tensor, nn.Module)]
    is_pytorchs = found or any(each is torch for each in values)
    return found + [UNKNOWN] * bool(is_pytorchs and any(each is UNKNOWN for each in values))


@functools.lru_cache(256)
def _expression(code: types.CodeType, offset: int) -> list[dis.Instruction]:
    """The instructions that have put the operands of this one on the stack."""
    steps, depths, depth, at_jumps = list[dis.Instruction](), list[int](), 0, dict[int, int]()
    for step in dis.get_instructions(code):
        # Python 3.11 has two instructions for a call.
        if step.offset > offset and steps[-1].opname != "PRECALL":
            break
        steps.append(step)
        depths.append(depth := at_jumps.get(step.offset, depth))
        if step.opcode in dis.hasjrel or step.opcode in dis.hasjabs:
            at_jumps[step.argval] = depth + dis.stack_effect(step.opcode, step.arg, jump=True)
        depth += dis.stack_effect(step.opcode, step.arg, jump=False)
    floor = depth if steps[-1].opname.startswith(("STORE_", "POP_")) else depth - 1
    for start in reversed(range(len(steps))):
        if depths[start] <= floor:
            # In `a.b += c`, the first operand starts as a copy of what is below it.
            if not steps[start].opname.startswith(("COPY", "DUP_TOP")):
                break
            floor = depths[start] - (steps[start].arg or 1 + steps[start].opname.endswith("TWO"))
    return [step for step in steps[start:-1] if step.opname != "PRECALL"]


def _evaluate(frame: types.FrameType) -> list[Any]:
    """Follows variables, attributes and subscripts, and runs none of the program's code."""
    values, variables = list[Any](), _variables(frame)
    for step in _expression(frame.f_code, max(frame.f_lasti, 0)):
        if step.opname.startswith(_VARIABLES):
            names = step.argval if isinstance(step.argval, tuple) else [step.argval]
            values += (variables.get(name, frame.f_globals.get(name)) for name in names)
        elif step.opname in ("LOAD_CONST", "LOAD_SMALL_INT"):
            values.append(step.argval)
        elif step.opname in ("LOAD_ATTR", "LOAD_METHOD") and values:
            values += _attribute(values.pop(), step.argval)
        elif (step.opname == "BINARY_SUBSCR" or step.argrepr == "[]") and len(values) > 1:
            values[-2:] = _item(*values[-2:])
        elif step.opname.startswith("CALL") and not step.opname.startswith("CALL_INTRINSIC"):
            values.append(UNKNOWN)
    return values


def _variables(frame: types.FrameType) -> dict[str, Any]:
    """Before Python 3.13, the look leaves a copy in the frame, which would keep the values alive."""
    copy, code = frame.f_locals, frame.f_code
    found = dict(copy)
    # A debugger or a profiler writes that copy back, and `locals()` shares it with the program.
    is_ours = not (frame.f_trace or threading.getprofile()) and sys.getrefcount(copy) <= 3
    if type(copy) is dict and code.co_flags & inspect.CO_OPTIMIZED and is_ours:
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return found


def _attribute(holder: Any, name: str) -> list[Any]:
    """It gives `torch` too, if this shows that the expression uses PyTorch."""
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
    if hasattr(type(found), "__get__") and not _is(found, *_BOUND):
        return [holder] if callable(found) else [holder, UNKNOWN]
    return [found]


def _item(holder: Any, key: Any) -> list[Any]:
    if type(holder) in (list, tuple, dict, nn.ModuleList, nn.Sequential) and type(key) in (int, str):
        with contextlib.suppress(LookupError, TypeError, RuntimeError):
            return [holder[key]]
    return [holder, key]


def _is(value: Any, *kinds: type) -> bool:
    """`isinstance` would ask a proxy for its class."""
    return issubclass(type(value), kinds)
