"""Making a weight's converted copy again in the backward pass, so that autograd need not keep it.

Autocast makes such copies, and so does a layer that calls `weight.to(x.dtype)`. Together they would put the
whole model on the device.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch

from .._pytorch.layouts import Layout, whole
from .._pytorch.private.storages import plainly


def forget(saved_tensors: Iterable[Any], leaves: list[torch.Tensor]) -> list[torch.Tensor]:
    """Returns the views of weights that it has left in their place.

    Nothing says where a saved tensor came from, so this compares bytes, which waits for the device.
    """
    views = []
    for saved in saved_tensors:
        tensor = saved.data
        if type(tensor) is not torch.Tensor or tensor.requires_grad or tensor.layout != torch.strided:
            continue
        storage = tensor.untyped_storage()
        for leaf in leaves:
            is_other_type = (
                leaf.dtype != tensor.dtype and leaf.is_floating_point() and tensor.is_floating_point()
            )
            if (
                is_other_type
                and storage.nbytes() == leaf.numel() * tensor.itemsize
                and tensor.device == leaf.device
            ):
                weight = Layout.of(leaf).over(leaf.untyped_storage())
                if torch.equal(whole(storage), whole((cast := weight.to(tensor.dtype)).untyped_storage())):
                    remake = functools.partial(_remake, weight, Layout.of(tensor), _sums(cast))
                    saved.register_hooks(lambda _: None, lambda _, remake=remake: plainly(remake))
                    views.append(weight)
                    break
    return views


def _remake(weight: torch.Tensor, layout: Layout, sums: torch.Tensor) -> torch.Tensor:
    if not torch.equal(_sums(cast := weight.to(layout.dtype)), sums):
        raise RuntimeError("an offloaded weight was changed between a forward pass and its backward pass")
    return layout.over(cast.untyped_storage())


def _sums(cast: torch.Tensor) -> torch.Tensor:
    """Those of its bytes' rows and columns, which see a write that raises no version."""
    table = whole(cast.untyped_storage()).view(len(cast) if cast.dim() else 1, -1)
    return torch.cat([table.sum(axis, dtype=torch.uint8) for axis in (0, 1)])
