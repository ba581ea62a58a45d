"""Hearing of a tensor just before its address goes to another library."""

import functools
from collections.abc import Callable
from typing import Any

import torch


@functools.cache
def watch(before: Callable[[torch.Tensor], None]) -> None:
    def telling(export: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(export)
        def tell_and_export(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            before(tensor)
            return export(tensor, *args, **kwargs)

        return tell_and_export

    kind: Any = torch.Tensor
    kind.numpy, kind.__dlpack__ = telling(kind.numpy), telling(kind.__dlpack__)
    kind.__cuda_array_interface__ = property(telling(kind.__cuda_array_interface__.fget))
    for module in (torch, torch.utils.dlpack):
        vars(module)["to_dlpack"] = telling(module.to_dlpack)
