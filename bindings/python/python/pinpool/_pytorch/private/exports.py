"""Hearing of a tensor just before its address goes to another library, or its bytes to another tensor."""

import functools
from collections.abc import Callable
from typing import Any

import torch

from .. import private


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


@functools.cache
def watch_rebinding(before: Callable[[torch.Tensor, Any], None]) -> None:
    """In `tensor.data = value`, PyTorch asks only the first whether it is a subclass."""

    def tell_and_set(tensor: torch.Tensor, name: str, value: Any) -> None:
        if name == "data":
            before(tensor, value)
        stock(tensor, name, value)

    kind: Any = torch.Tensor
    stock, kind.__setattr__ = kind.__setattr__, private.skip_frame(tell_and_set)
