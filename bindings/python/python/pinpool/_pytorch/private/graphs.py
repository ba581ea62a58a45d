"""The tensors that autograd has saved for a backward pass."""

import functools
from collections.abc import Iterator
from typing import Any

from .. import private


def nodes_since(start: int, nodes: set[Any]) -> Iterator[Any]:
    """The nodes that lead to these and are from `start` on."""
    waiting, seen = list(nodes), {None, *nodes}
    for node in waiting:
        if node._sequence_nr() >= start:
            waiting += (new := {each for each, _ in node.next_functions} - seen)
            seen |= new
            yield node


def saved_by(node: Any) -> Iterator[Any]:
    """Each `SavedTensor` of its that has no hooks yet, and is no wrapper of `torch.func`."""
    for name in _saved_names(node.__class__):
        found = getattr(node, name, ())
        for saved in found if isinstance(found, tuple) else (found,):
            if saved is not None and saved.unpack_hook is None and saved.data is not None:
                if not private.is_transformed(saved.data):
                    yield saved


@functools.cache
def _saved_names(kind: Any) -> list[str]:
    return [name for name in dir(kind) if name.startswith("_raw_saved_")]


def require() -> None:
    private.require("next_node", "saved_data", "saved_hook")
