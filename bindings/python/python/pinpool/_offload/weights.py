"""The two states of an offloaded parameter, each a class that it takes on in turn.

While its module runs it is `Present`: an ordinary tensor on the device, so every kernel is the resident
model's. Otherwise it is `Absent`. Its data is then the host's copy, so whatever bypasses Python reads the
right values, and any operation on it fetches its block first.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils._pytree import tree_leaves, tree_map_only

from .._pytorch.layouts import Layout
from .blocks import plainly, set_data
from .streamer import Frame, Home, Loan, Streamer, refuse, refuse_backward

# Questions about the device, those that the tensor answers as it is, and those for the host's copy.
_OF_DEVICE = {"device", "is_cuda", "is_cpu", "get_device"}
_OF_FORM = {
    *("shape", "size", "dim", "ndim", "numel", "nelement", "__len__", "stride", "is_contiguous", "layout"),
    *("dtype", "itemsize", "element_size", "nbytes", "is_floating_point", "is_complex", "is_conj", "is_neg"),
    *("is_meta", "is_sparse", "is_quantized", "is_nested", "is_inference", "is_leaf", "_is_view", "_version"),
    *("requires_grad", "requires_grad_", "grad", "grad_fn", "_has_compatible_shallow_copy_type", "__hash__"),
    *("register_hook", "register_post_accumulate_grad_hook", "_backward_hooks", "retains_grad"),
}
_OF_HOST = {"data_ptr", "untyped_storage", "storage", "storage_offset", "numpy", "__array__"}
_DIFFERENTIATING = (torch.autograd.grad, torch.autograd.backward, torch.Tensor.backward, torch._make_dual)


def _is_same(weight: Any, values: torch.Tensor) -> bool:
    if (values.shape, values.dtype, values.device) != (weight.shape, weight.dtype, weight.device):
        refuse("be moved or converted")
    return (values.data_ptr(), values.stride()) == (weight.data_ptr(), weight.stride())


class Present(nn.Parameter):
    """The usual `data` would hide writes from the parameter's version."""

    def _rebind(self, values: torch.Tensor) -> None:
        if not _is_same(self, values):
            set_data(self, values.detach().clone() if isinstance(values, Absent) else values)

    data = property(lambda self: self.detach(), _rebind)


class Absent(torch.Tensor):
    """A weight, or a view of one, that stands for a tensor on the device."""

    _pinpool_home: Home

    def _rebind(self, values: torch.Tensor) -> None:
        if not _is_same(self, values):
            refuse_if_viewed(self)
            self.detach().copy_(values.detach())

    data = property(lambda self: self.detach(), _rebind)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _apply(func, args, kwargs or {})

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._like(self._pinpool_home.on_host()).__reduce_ex__(protocol)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return memo.setdefault(id(self), self._like(self.detach().clone()))

    def _like(self, data: torch.Tensor) -> torch.Tensor:
        return nn.Parameter(data, self.requires_grad) if isinstance(self, nn.Parameter) else data


class AbsentParameter(Absent, nn.Parameter):
    pass


def refuse_if_viewed(weight: Absent) -> None:
    """New data for a weight goes into its old memory, where PyTorch would leave older views as they were."""
    extent = weight._pinpool_home.extent
    if extent.has_views() or len(extent.places) > 1:
        refuse("be given new data while a view or a state_dict has the old, unless that is cloned")


def hand_out(weight: Absent) -> torch.Tensor:
    """An ordinary view of the host's copy. Its block is fetched anew, since some writes raise no version."""
    home = weight._pinpool_home
    home.block.handouts += 1
    home.streamer.cache.handed_out.add(home.block)
    return home.on_host()


def call(streamer: Streamer, frame: Frame, forward: Callable[[], Any]) -> Any:
    """Calls a module with its parameters present, or the whole model, which holds none by itself.

    A backward pass is refused at the outputs, since a custom function reads weights past all our hooks.
    """

    def lend(parameter: Any) -> None:
        home = parameter._pinpool_home
        view = home.on_device()
        frame.loans.append(Loan(parameter, plainly(lambda: parameter._version), view, home, AbsentParameter))
        set_data(parameter, view)
        parameter.__class__ = Present

    def lend_and_call() -> Any:
        for extent in (extent for block in frame.need for extent in block.extents):
            for parameter, _ in extent.places:
                if isinstance(parameter, Absent):
                    lend(parameter)
        return forward()

    # Autograd numbers the nodes of a thread as it makes them, so a lower number is of an input passed on.
    first_node = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
    result = streamer.run(frame, lend_and_call) if frame.need else streamer.run_whole(forward)
    for output in tree_leaves(result) if torch.is_grad_enabled() else ():
        node: Any = output.grad_fn if isinstance(output, torch.Tensor) else None
        if node is not None and node._sequence_nr() >= first_node:
            node.register_prehook(refuse_backward)
    return result


def _absent(home: Home, requires_grad: bool) -> Absent:
    view = plainly(lambda: torch.Tensor._make_subclass(Absent, home.on_host(), requires_grad))
    view._pinpool_home = home
    if requires_grad:
        view.register_hook(refuse_backward)
    return view


def _apply(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if func in _DIFFERENTIATING:
        refuse_backward(None)
    name = getattr(func, "__name__", "")
    name = func.__self__.__name__ if name in ("__get__", "__set__") else name
    if name in _OF_FORM:
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)
    weights = {id(leaf): leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Absent)}
    first = next(iter(weights.values()))
    home = first._pinpool_home
    streamer = home.streamer
    if name in _OF_DEVICE and not streamer.is_removed:
        return func(streamer.probe)
    if name in ("data", "detach") and not streamer.is_removed:
        return _absent(home, False)
    is_load = name == "copy_" and args[0] is first and not torch.is_grad_enabled()
    if name in _OF_HOST or streamer.is_removed or is_load and not streamer.holds(home.block):
        with streamer.lock:
            streamer.cache.wait_for_uploads()
            view = (
                hand_out if name in ("numpy", "__array__") else lambda weight: weight._pinpool_home.on_host()
            )
            result = _with({key: view(weight) for key, weight in weights.items()}, func, args, kwargs)
        return first if is_load else result
    # The weights of another model come here again, and are fetched by their own streamer.
    return _on_device(
        [w for w in weights.values() if w._pinpool_home.streamer is streamer], func, args, kwargs
    )


def _with(stand_ins: dict[int, torch.Tensor], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    args, kwargs = tree_map_only(Absent, lambda weight: stand_ins.get(id(weight), weight), (args, kwargs))
    return func(*args, **kwargs)


def _on_device(weights: list[Absent], func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    frame = Frame(tuple(dict.fromkeys(weight._pinpool_home.block for weight in weights)))

    def keep_absent(tensor: torch.Tensor) -> torch.Tensor:
        """A view of a weight must not keep its block on the device, and a write through it must last."""
        for weight, (stand_in, _, view, home, _) in zip(weights, frame.loans, strict=True):
            if tensor is stand_in:
                return weight
            is_view = type(tensor) is torch.Tensor and torch._C._is_alias_of(tensor, view)  # type: ignore[attr-defined]
            if is_view and tensor.numel() and not (tensor.is_conj() or tensor.is_neg()):
                place = Layout.of(tensor, home.extent.offset)
                if 0 <= place.offset < len(home.extent.memory):
                    return _absent(home._replace(place=place), tensor.requires_grad)
        return tensor

    def lend(weight: Absent) -> torch.Tensor:
        view = weight._pinpool_home.on_device()
        tensor = plainly(lambda: view.detach().requires_grad_(weight.requires_grad))
        if tensor.requires_grad:
            tensor.register_hook(refuse_backward)
        frame.loans.append(Loan(tensor, tensor._version, view, weight._pinpool_home, None))
        return tensor

    def lend_and_apply() -> Any:
        stand_ins = {id(weight): lend(weight) for weight in weights}
        return tree_map_only(torch.Tensor, keep_absent, _with(stand_ins, func, args, kwargs))

    return weights[0]._pinpool_home.streamer.run(frame, lend_and_apply)


@functools.cache
def keep_compiler_out() -> None:
    """`torch.compile` must run these as they are. It is called late, since it imports the compiler."""
    global _apply, call
    _apply, call = (torch.compiler.disable(each, reason="the model is offloaded") for each in (_apply, call))
