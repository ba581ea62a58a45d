"""Running and fine-tuning a model whose weights do not all fit on the GPU."""

import contextlib
import threading
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from .. import _native
from .._pools.settings import Size
from .._pytorch import devices, private
from .._pytorch.devices import Device
from .._pytorch.private import graphs, modules, storages
from . import weights
from .arrangement import Arrangement
from .census import Census, Subject, offloaded
from .housing import Housing

# In a pipeline of diffusers, these run at every step, and the others once.
_DENOISERS = ("transformer", "unet")


def offload(
    model: Any,
    device: Device = "cuda",
    budget: Size | None = None,
    *,
    blocks: Iterable[type[nn.Module] | nn.Module] = (),
    host_budget: Size | None = None,
    pack: bool = False,
) -> "Offloaded":
    """Has a model run on `device` with at most `budget` bytes of its weights there.

    What fits lives on the device. The rest lives in pinned memory, and crosses a layer at a time, ahead of
    its use. Every parameter stays an ordinary one on that device, so the program runs, changes and fine-tunes
    the model as before, and gets the same bits.

    Args:
        model: A module, a list of modules, or a pipeline of diffusers. All share the one budget.
        budget: Bytes, text such as "4GiB", or a share of the device's memory such as "60%". Buffers count
            too, and always stay on the device. The default is the least that lets copies overlap with
            compute.
        blocks: The classes or modules that are to cross as a whole, where pinpool's own guess is wrong.
        host_budget: How much of the model may be pinned, in bytes, as text, or as a share of the host's
            memory. The rest stays in ordinary memory or in its mapped files, and is staged ahead of its use.
            The default is what the machine can spare. If the driver refuses sooner, that is the limit.
        pack: Whether to pack the pinned weights, with no loss. Those in bfloat16 then take two thirds of the
            memory, and cross the link in two thirds of the time.

    Raises:
        ValueError: The budget is too small, and the message has the least. Or the model has no values yet,
            or is offloaded already. It is left as it was.
        MemoryError: The host has no room for the weights that leave the GPU. The model is left on the host.
    """
    target, models, blocks = devices.resolve(device), _parts(model), list(blocks)
    if target.type not in ("cuda", "cpu"):
        raise ValueError(f'a model can be offloaded for a GPU or for "cpu", but not for "{target}"')
    devices.refuse_capture(target, "offloading a model")
    graphs.require()
    modules.require()
    private.require(
        "is_wrapper",
        "use_count",
        "tensor_count",
        "version",
        "set_data",
        "backward_pass",
        "after_backward_pass",
        "leaves",
        "address",
        "is_transformed",
    )
    storages.plainly(
        lambda: (storages.address_slot(probe := torch.UntypedStorage()), storages.is_shut(probe))
    )

    classes = tuple(each for each in blocks if isinstance(each, type))
    named, unmatched = weakref.WeakSet(each for each in blocks if isinstance(each, nn.Module)), blocks
    for prefix, module in (pair for each in models for pair in each.named_modules()):
        if module in offloaded:
            raise ValueError(
                f"{prefix or 'the model'} is offloaded already; call that handle's remove() first"
            )
        for name, tensor in weights.own_tensors(module):
            if nn.parameter.is_lazy(tensor) or tensor.is_meta:
                raise ValueError(
                    f"the weight {f'{prefix}.{name}'.lstrip('.')!r} has no values yet; load the model first"
                )
        unmatched = [
            it for it in unmatched if not (isinstance(module, it) if it in classes else module is it)
        ]
    if unmatched:
        raise ValueError(f"`blocks` names {unmatched[0]!r:.80}, which is no module or class of the model")

    housing = Housing(target, _bytes("host_budget", host_budget, torch.device("cpu")), bool(pack))
    subject = Subject(
        models, target, _bytes("budget", budget, target), lambda it: isinstance(it, classes) or it in named
    )
    subject.host_budget = housing.most
    storages.plainly(lambda: Census(subject, True).check_budget())
    arrangement = Arrangement(subject)
    try:
        arrangement.start(housing)
    except BaseException:
        arrangement.remove()
        raise
    return Offloaded(arrangement)


def _parts(model: Any) -> list[nn.Module]:
    """The most used first, as far as that can be guessed."""
    if isinstance(model, nn.Module):
        return [model]
    components = model if isinstance(model, list | tuple) else getattr(model, "components", {}).values()
    found = list(dict.fromkeys(each for each in components if isinstance(each, nn.Module)))
    if (
        not found
        or isinstance(model, list | tuple)
        and not all(isinstance(each, nn.Module) for each in model)
    ):
        raise TypeError(f"offload takes a module, a list of modules or a pipeline, and not {model!r:.80}")
    denoisers = [getattr(model, name, None) for name in _DENOISERS]
    return sorted(found, key=lambda it: (it not in denoisers, -sum(each.numel() for each in it.parameters())))


def _bytes(name: str, budget: Size | None, device: torch.device) -> int | None:
    if budget is None:
        return None
    size = _native.parse_size(text := str(budget).strip())
    if size is None:
        raise ValueError(f'the {name} {budget!r} is not a size; give it in bytes, or like "4GiB" or "60%"')
    if text.endswith("%") and device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory * float(text[:-1]) / 100)
    return size


class Offloaded:
    """The handle of an offloaded model. It does not keep the model, which stays offloaded without it."""

    def __init__(self, arrangement: Arrangement) -> None:
        self._arrangement, self._is_removed = arrangement, False

    def stats(self) -> dict[str, int]:
        """Bytes: the "budget", those "on_device" and at their "peak", all "uploaded", and those "pinned"."""
        arrangement, pinned, on_device = self._arrangement, 0, 0
        if streamer := arrangement.streamer():
            with streamer.lock:
                if not streamer.visits:
                    arrangement.refresh(streamer)
                pinned = streamer.housing.pinned()
                on_device = streamer.figures.staying + streamer.figures.mirrored
        figures = {
            "on_device": on_device,
            "peak": arrangement.figures.peak,
            "uploaded": arrangement.figures.uploaded,
        }
        return {"budget": arrangement.budget, **figures, "pinned": pinned}

    def remove(self) -> None:
        """Leaves an ordinary model on the host, in ordinary memory. Calling it again does nothing."""
        streamer = self._arrangement.streamer()
        with streamer.lock if streamer else contextlib.nullcontext():
            if streamer:
                streamer.end_backward()
                if any(visit.thread == threading.get_ident() for visit in streamer.visits):
                    raise RuntimeError("a model cannot be taken out of offloading while it runs")
                while streamer.visits:
                    streamer.turn.wait(0.01)
            if not self._is_removed:
                self._arrangement.remove()
                self._is_removed = True
