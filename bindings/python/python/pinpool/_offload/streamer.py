"""Running work with the blocks that it needs, and keeping what it writes to them."""

import contextlib
import dataclasses
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch

from .._pytorch import devices
from .._pytorch.layouts import Layout
from .blocks import Block, Extent, Need, plainly, set_data, within
from .cache import Cache

T = TypeVar("T")


def refuse(what: str) -> NoReturn:
    raise RuntimeError(
        f"an offloaded model is for inference, and cannot {what}; call its handle's remove() first"
    )


def refuse_backward(_: object) -> NoReturn:
    refuse("have a backward pass")


class Home(NamedTuple):
    """Where a weight, or a view of one, belongs."""

    streamer: "Streamer"
    block: Block
    extent: Extent
    place: Layout

    def on_host(self) -> torch.Tensor:
        return plainly(lambda: within(self.place, self.extent.memory))

    def on_device(self) -> torch.Tensor:
        storage = self.streamer.cache.copies[self.block].memory.untyped_storage()
        return plainly(lambda: self.place.over(storage, self.extent.offset))


class Loan(NamedTuple):
    """A tensor on the device that the program has for a while."""

    tensor: torch.Tensor
    version: int
    # What the tensor was at the start.
    view: torch.Tensor
    home: Home
    # The class that a parameter takes on afterwards. Other tensors are just dropped.
    then: type[torch.Tensor] | None


@dataclasses.dataclass
class Frame:
    """Work that is under way. A brief one gives its blocks up when the first work inside it starts."""

    need: Need
    is_brief: bool = False
    loans: list[Loan] = dataclasses.field(default_factory=list)


class Streamer:
    """Ctrl-C can strike anywhere, so all cleaning up here can be done again.

    Calls of the whole model take `turn`, so none reads a parameter that another is taking back. Work on
    blocks takes only `lock`, so a model can run its layers on threads of its own.
    """

    def __init__(self, cache: Cache) -> None:
        self.cache, self.lock, self.is_removed = cache, threading.RLock(), False
        self.turn = threading.RLock()
        self.frames: list[Frame] = []
        self.probe = torch.empty(0, device=cache.device)

    def __reduce__(self) -> NoReturn:
        refuse("be copied or pickled, except as its state_dict")

    def is_running_here(self) -> bool:
        return _is_mine(self.turn) or _is_mine(self.lock)

    def holds(self, block: Block) -> bool:
        return any(block in frame.need for frame in self.frames)

    def run(self, frame: Frame, work: Callable[[], T]) -> T:
        devices.refuse_capture(self.cache.device, "an offloaded model")
        if torch.jit.is_tracing() or torch.compiler.is_exporting():  # type: ignore[attr-defined]
            refuse("be traced or exported")
        is_outermost = not _is_mine(self.lock)
        with self.lock:
            if is_outermost:
                self.unwind(0)
            elif self.frames and self.frames[-1].is_brief:
                plainly(lambda: _take_back(self.frames[-1]))
            level = len(self.frames)
            try:
                outer = {block for each in self.frames for block in each.need}
                self.frames.append(frame)
                self.cache.hold(frame.need, outer)
                return _keeping_no_weights(work)
            except BaseException:
                self.cache.recount()
                raise
            finally:
                self.unwind(level)
                if is_outermost:
                    self.cache.trim()
                    if not _is_mine(self.turn):
                        self.cache.settle()

    def run_whole(self, work: Callable[[], T]) -> T:
        with self.turn:
            try:
                return work()
            finally:
                with self.lock:
                    self.cache.settle()

    def unwind(self, level: int) -> None:
        while len(self.frames) > level:
            plainly(lambda: _take_back(self.frames[-1]))
            self.frames.pop()


def _is_mine(lock: Any) -> bool:
    return bool(lock._is_owned())


def _keeping_no_weights(work: Callable[[], T]) -> T:
    """Autograd would keep blocks alive for a backward pass, and autocast a converted copy of each weight."""
    caches_casts = torch.is_autocast_cache_enabled()
    saving_nothing = torch.autograd.graph.saved_tensors_hooks(lambda _: None, refuse_backward)
    try:
        torch.set_autocast_cache_enabled(False)
        with saving_nothing if torch.is_grad_enabled() else contextlib.nullcontext():
            return work()
    finally:
        torch.set_autocast_cache_enabled(caches_casts)


def _take_back(frame: Frame) -> None:
    """Has the host's copy follow any weight that the program has changed, and makes the parameters absent."""
    is_reshaped = False
    for tensor, version, view, home, _ in frame.loans:
        is_moved = (tensor.data_ptr(), tensor.stride()) != (view.data_ptr(), view.stride())
        is_reshaped |= tensor.shape != view.shape
        if tensor.shape == view.shape and (is_moved or tensor._version != version):
            home.on_host().copy_(tensor.detach())
    while frame.loans:
        tensor, _, _, home, then = frame.loans[-1]
        if then:
            set_data(tensor, home.on_host())
            tensor.__class__ = then
        frame.loans.pop()
    frame.need = ()
    if is_reshaped:
        refuse("reshape a weight in place")
