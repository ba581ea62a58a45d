"""Running a model whose weights do not all fit on the GPU."""

import functools
import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from .. import _native
from .._pools.settings import Size
from .._pytorch import devices
from .._pytorch.devices import Device
from . import blocks, weights
from .blocks import Block, Need
from .cache import Cache
from .streamer import Frame, Home, Streamer
from .weights import Absent, AbsentParameter


def offload(model: nn.Module, device: Device = "cuda", budget: Size | None = None) -> "Offloaded":
    """Has a model run on `device`, for inference, with at most `budget` bytes of its weights there.

    The weights move to one pinned copy on the host. They cross a block at a time, ahead of their use, and
    what fits stays on the device. Call the model as before, with inputs on that device. A backward pass,
    a graph capture, and moving or converting the model are refused until `remove` is called.

    Args:
        budget: Bytes, or text such as "4GiB". Buffers count too, and always stay on the device. The default
            is the least that lets copies overlap with compute, which is about the two largest blocks.

    Raises:
        ValueError: The budget is too small, and the message has the least. Or the model has no values yet,
            or is offloaded already. It is left as it was.
        MemoryError: Its weights cannot be pinned. It is left on the host.
    """
    target = devices.resolve(device)
    if target.type not in ("cuda", "cpu"):
        raise ValueError(f'a model can be offloaded for a GPU or for "cpu", but not for "{target}"')
    tensors = dict(itertools.chain(model.named_parameters(), model.named_buffers()))
    for name, tensor in tensors.items():
        if hasattr(tensor, "_pinpool_home"):
            raise ValueError(f"the weight {name!r} is offloaded already; call that handle's remove() first")
        if nn.parameter.is_lazy(tensor) or tensor.is_meta:
            raise ValueError(f"the weight {name!r} has no values yet; load the model first")
    devices.refuse_capture(target, "offloading a model")

    with torch.inference_mode(False), torch.no_grad():
        units, all_blocks = blocks.divide(model)
        owned = {block for need in units.values() for block in need}
        needs = [*units.values(), *((block,) for block in all_blocks if block not in owned)]
        staying = sum(t.numel() * t.itemsize for t in tensors.values() if not blocks.can_stream(t))
        least, usual = (staying + size for size in _rooms(needs))
        chosen = usual if budget is None else _native.parse_size(str(budget))
        if chosen is None or "%" in str(budget):
            raise ValueError(f'the budget {budget!r} is not a size; give it in bytes, or like "4GiB"')
        if chosen < least:
            raise ValueError(
                f"this model needs a budget of at least {least} bytes, and {usual} for copies to overlap "
                "with compute"
            )
        return Offloaded(model, units, all_blocks, Cache(target, chosen - staying, needs), chosen)


def _rooms(needs: list[Need]) -> tuple[int, int]:
    """Room for the largest need; and for the next largest too, with some small ones between the two."""
    sizes = [sum(block.size for block in need) for need in set(needs)]
    first, second, *rest = sorted([*sizes, 0, 0], reverse=True)
    return first, first + second + min(sum(size for size in rest if size <= first // 4), first // 4)


class Offloaded:
    """The handle of an offloaded model, which stays offloaded if this is dropped."""

    def __init__(
        self,
        model: nn.Module,
        units: dict[nn.Module, Need],
        all_blocks: list[Block],
        cache: Cache,
        budget: int,
    ) -> None:
        self._model, self._blocks, self._budget = model, all_blocks, budget
        self._streamer = Streamer(cache)
        self._undo: list[Callable[[], object]] = []
        try:
            _move_the_rest(model, cache.device)
            blocks.move_to_host(all_blocks, cache.device)
            self._take_over(units)
        except BaseException:
            self.remove()
            raise

    def _take_over(self, units: dict[nn.Module, Need]) -> None:
        weights.keep_compiler_out()
        for block in self._blocks:
            for extent in block.extents:
                for parameter, place in extent.places:
                    vars(parameter)["_pinpool_home"] = Home(self._streamer, block, extent, place)
                    parameter.__class__ = AbsentParameter
        # Hooks would turn off the fused path of PyTorch's transformer layers, and miss a bare `forward`.
        looks = blocks.first_looks(self._model, units)
        for unit, need in {self._model: (), **looks, **units}.items():
            earlier = vars(unit).get("forward")
            vars(unit)["forward"] = _Forward(self._streamer, need, unit in looks, unit.forward)
            self._undo.append(functools.partial(_restore_forward, unit, earlier))
        for module in self._model.modules():
            if module._parameters or module._buffers:
                # A scripted module refuses these as its own methods, though it runs the hooks.
                giving = nn.Module._register_state_dict_hook(module, _give_host_copies)
                loading = nn.Module._register_load_state_dict_pre_hook(module, _load_in_place, True)
                self._undo += [giving.remove, loading.remove]

    def stats(self) -> dict[str, int]:
        """Bytes: the "budget", those "on_device" now and at their "peak", and all "uploaded" so far."""
        cache = self._streamer.cache
        staying = self._budget - cache.room
        figures = {
            "on_device": staying + cache.size,
            "peak": staying + cache.peak,
            "uploaded": cache.uploaded,
        }
        return {"budget": self._budget, **figures}

    def remove(self) -> None:
        """Leaves an ordinary model on the host, in ordinary memory. Calling it again does nothing."""
        streamer = self._streamer
        if streamer.is_running_here():
            raise RuntimeError("a model cannot be taken out of offloading while it runs")
        with streamer.turn, streamer.lock, torch.inference_mode(False), torch.no_grad():
            streamer.unwind(0)
            if streamer.is_removed:
                return
            streamer.is_removed = True
            while self._undo:
                self._undo.pop()()
            streamer.cache.clear()
            while self._blocks:
                for extent in self._blocks.pop().extents:
                    for parameter, _ in extent.places:
                        parameter.__class__ = nn.Parameter
                        vars(parameter).pop("_pinpool_home", None)
                    extent.move_to(torch.empty_like(extent.memory, device="cpu"))
            _move_the_rest(self._model, torch.device("cpu"), skips_streamed=False)


class _Forward:
    """A module's `forward`, with the same signature, which has the module's weights present."""

    def __init__(self, streamer: Streamer, need: Need, is_brief: bool, forward: Callable[..., Any]) -> None:
        self._streamer, self._need, self._is_brief, self.__wrapped__ = streamer, need, is_brief, forward

    def __getattr__(self, name: str) -> Any:
        if name not in ("__code__", "__name__", "__qualname__"):
            raise AttributeError(name)
        return getattr(self.__wrapped__, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        forward = functools.partial(self.__wrapped__, *args, **kwargs)
        if self._streamer.is_removed:
            return forward()
        return weights.call(self._streamer, Frame(self._need, self._is_brief), forward)


def _restore_forward(module: nn.Module, earlier: object) -> None:
    # Another library may have wrapped ours since, and ours then only passes the call on.
    if isinstance(vars(module).get("forward"), _Forward):
        del vars(module)["forward"]
        vars(module).update({"forward": earlier} if earlier else {})


def _move_the_rest(model: nn.Module, device: torch.device, skips_streamed: bool = True) -> None:
    """Moves the buffers, and the parameters that cannot be streamed. Those that are tied stay so."""
    streamed = list(filter(blocks.can_stream, model.parameters())) if skips_streamed else []
    # By its id, each tensor, which must stay alive for that to hold, and what it becomes.
    moved: dict[int, tuple[torch.Tensor, torch.Tensor]] = {id(each): (each, each) for each in streamed}
    moved |= {id(each.grad): (each.grad, each.grad.cpu()) for each in streamed if each.grad is not None}

    def move(tensor: torch.Tensor) -> torch.Tensor:
        if id(tensor) not in moved:
            moved[id(tensor)] = tensor, tensor.to(device)
        return moved[id(tensor)][1]

    model._apply(move)


def _give_host_copies(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for key in (prefix + name for name in module._parameters.keys()):
        if type(state.get(key)) is Absent:
            state[key] = weights.hand_out(state[key])


def _load_in_place(
    module: nn.Module, state: dict[str, Any], prefix: str, options: dict[str, Any], *_: object
) -> None:
    """With `assign=True` the values are still copied, since the new tensors would not be offloaded."""
    if options.pop("assign_to_params_buffers", False):
        for name, weight in module._parameters.items():
            if isinstance(weight, Absent) and prefix + name in state:
                weights.refuse_if_viewed(weight)
