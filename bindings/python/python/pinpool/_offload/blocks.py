"""Dividing a model's weights into blocks, each of which crosses the link in one copy."""

import dataclasses
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from .._pools import owner
from .._pytorch import layouts
from .._pytorch.layouts import Layout

T = TypeVar("T")
# Kernels are chosen by their operands' alignment up to this, so it keeps their results as they were.
_ALIGNMENT = 256
_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential, nn.ParameterList, nn.ParameterDict)
# These give their children's weights to one fused call, which takes only ordinary tensors.
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, torch.jit.ScriptModule)


def within(place: Layout, memory: torch.Tensor) -> torch.Tensor:
    """A view, so that a write to it raises the memory's version."""
    typed = memory[: len(memory) // place.dtype.itemsize * place.dtype.itemsize].view(place.dtype)
    return typed.as_strided(place.shape, place.strides, place.offset // place.dtype.itemsize)


@dataclasses.dataclass(eq=False)
class Extent:
    """The bytes of one parameter, or of several that overlap. They start as the model's own."""

    memory: torch.Tensor
    places: list[tuple[nn.Parameter, Layout]]
    # Where it starts in its block.
    offset: int = 0

    def has_views(self) -> bool:
        """Whether any tensor has these bytes, besides the extent and its parameters."""
        storage = self.memory.untyped_storage()
        # That object counts as one more user.
        return bool(torch._C._storage_Use_Count(storage._cdata) > 2 + len(self.places))

    def move_to(self, memory: torch.Tensor) -> None:
        self.memory = memory.copy_(self.memory)
        for parameter, place in self.places:
            if parameter.is_inference():
                # Such a tensor has no version, so nothing would show that it has been written.
                ordinary = nn.Parameter(within(place, memory), parameter.requires_grad)
                torch._C._swap_tensor_impl(parameter, ordinary)
            set_data(parameter, within(place, memory))


class Block:
    """Extents that the same modules need. `host` has them all, once `move_to_host` has run."""

    host: torch.Tensor

    def __init__(self, extents: list[Extent]) -> None:
        self.extents, self.size, self.handouts = extents, 0, 0
        for extent in extents:
            extent.offset = self.size
            self.size += -(-len(extent.memory) // _ALIGNMENT) * _ALIGNMENT

    def version(self) -> int:
        """It rises with every write to the host's copy, and whenever one might leave no trace."""
        return self.handouts + sum(extent.memory._version for extent in self.extents)


# The blocks that one module, or one operation, needs at once.
Need = tuple[Block, ...]


def plainly(work: Callable[[], T]) -> T:
    """Does work on ordinary tensors, whatever mode or transform the program is in.

    Ctrl-C can strike inside a guard that is written in Python, and leave its mode on for good. These are not.
    """
    modes: Any = torch._C
    with (
        modes._InferenceMode(False),
        modes._DisableFuncTorch(),
        modes._DisableTorchDispatch(),
        modes.DisableTorchFunctionSubclass(),
    ):
        return work()


def set_data(parameter: torch.Tensor, data: torch.Tensor) -> None:
    with torch._C.DisableTorchFunctionSubclass():
        torch._C.TensorBase.data.__set__(parameter, data)  # type: ignore[attr-defined]


def can_stream(tensor: torch.Tensor) -> bool:
    """Whether a tensor is a parameter that is only its bytes. All others stay on the device."""
    return (
        type(tensor) is nn.Parameter
        and layouts.is_only_bytes(tensor)
        and not (tensor.is_conj() or tensor.is_neg())
    )


def divide(model: nn.Module) -> tuple[dict[nn.Module, Need], list[Block]]:
    """The modules that hold their blocks while they run, and all blocks, in the model's own order."""
    half = _bytes(model) / 2
    units = {unit: list(filter(can_stream, unit.parameters())) for unit in _units(model, half, set())}
    users = defaultdict(set)
    for unit, parameters in units.items():
        for parameter in parameters:
            users[id(parameter)].add(unit)
    # A parameter that no unit has is a block by itself, and is fetched when an operation reads it.
    groups: dict[object, list[Extent]] = defaultdict(list)
    for extent in _extents(list(filter(can_stream, model.parameters()))):
        sharers = frozenset(unit for parameter, _ in extent.places for unit in users[id(parameter)])
        groups[sharers or extent].append(extent)
    blocks, needs = [], defaultdict(list)
    for key, extents in groups.items():
        blocks.append(Block(extents))
        for unit in key if isinstance(key, frozenset) else ():
            needs[unit].append(blocks[-1])
    return {unit: tuple(needs[unit]) for unit in units if unit in needs}, blocks


def first_looks(model: nn.Module, units: dict[nn.Module, Need]) -> dict[nn.Module, Need]:
    """The modules that need a child's blocks before they call it.

    PyTorch's encoder leaves out padding only if its first layer's weights are ordinary tensors.
    """
    encoders = (each for each in model.modules() if isinstance(each, nn.TransformerEncoder) and each.layers)
    return {each: units[each.layers[0]] for each in encoders if each.layers[0] in units}


def move_to_host(blocks: list[Block], device: torch.device) -> None:
    """Makes the one host copy, a sixteenth at a time, so that little of the model is ever there twice."""
    least, waiting, size = max(sum(block.size for block in blocks) // 16, 64 << 20), [], 0
    for block in blocks:
        waiting.append(block)
        size += block.size
        if size >= least or block is blocks[-1]:
            memory = np.asarray(owner.Lasting("models", device.index, size))
            for each in waiting:
                own, memory = memory[: each.size], memory[each.size :]
                each.host = torch.from_numpy(own)
                # Each has a storage of its own, so that saving one tensor does not save the others.
                for extent in each.extents:
                    extent.move_to(torch.from_numpy(own[extent.offset :][: len(extent.memory)]))
            waiting, size = [], 0


def _bytes(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters() if can_stream(parameter))


def _units(module: nn.Module, half: float, seen: set[nn.Module]) -> Iterator[nn.Module]:
    """The largest modules that hold no list of layers, and no more than half of the model."""
    if module in seen:
        return
    seen.add(module)
    lists = (part for part in module.modules() if isinstance(part, _CONTAINERS) and _bytes(part))
    is_leaf = not any(map(_bytes, module.children())) and len(module._parameters) <= 2
    is_small = (is_leaf or _bytes(module) <= half) and next(lists, None) is None
    if is_small or isinstance(module, (*_FUSED, nn.RNNBase)):
        yield module
    else:
        for child in module.children():
            yield from _units(child, half, seen)


def _extents(parameters: list[nn.Parameter]) -> list[Extent]:
    extents = []
    for run in (
        run for group in layouts.by_storage(parameters).values() for run in layouts.overlapping(group)
    ):
        widest = max(parameter.itemsize for parameter in run)
        starts, ends = zip(*map(layouts.span, run), strict=True)
        start = min(starts) // widest * widest
        memory = layouts.whole(run[0].untyped_storage())[start : max(ends)]
        extents.append(Extent(memory, [(each, Layout.of(each, start)) for each in run]))
    return extents
