"""PyTorch's tensors in the terms of the safetensors format, as the reference library has them."""

import math
from typing import Any

import torch

from .. import _native
from .._pytorch import layouts

_IN_PYTORCH = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "BF16": "bfloat16",
    "C64": "complex64",
}
TYPES = {name: getattr(torch, own) for name, own in _IN_PYTORCH.items()}
_NAMES = {dtype: name for name, dtype in TYPES.items()}


def in_pytorch(name: str, dtype: str, shape: list[int]) -> tuple[list[int], torch.dtype]:
    """The shape and type of a file's tensor. The format counts 4-bit values, and PyTorch their pairs."""
    # The format allows any lengths beside a zero, but PyTorch's strides must fit in 63 bits.
    overflows = math.prod(max(length, 1) for length in shape) >> 63
    if dtype not in TYPES or overflows or dtype == "F4" and (not shape or shape[-1] % 2):
        raise ValueError(f"PyTorch cannot hold the tensor {name!r}, which is {shape} of {dtype}")
    return [*shape[:-1], shape[-1] // 2] if dtype == "F4" else shape, TYPES[dtype]


def lay_out(tensors: Any, metadata: dict[str, str] | None) -> tuple[bytes, list[torch.Tensor]]:
    """A file's header, and the bytes that follow it. Each refusal is of the reference library's class."""
    if not isinstance(tensors, dict):
        raise ValueError(f"a safetensors file takes a flat dict of tensors, not a {type(tensors).__name__}")
    for name, tensor in tensors.items():
        if not isinstance(tensor, torch.Tensor):
            kind = type(tensor).__name__
            raise ValueError(f"a safetensors file takes a flat dict of tensors, but {name!r} is a {kind}")
        if tensor.layout != torch.strided:
            raise ValueError(f"the tensor {name!r} is sparse; call `to_dense` on it")
    _refuse_shared(tensors)
    entries, parts = [], []
    for name, tensor in tensors.items():
        if not tensor.is_contiguous():
            raise ValueError(f"the tensor {name!r} is non contiguous; call `contiguous` on it")
        if tensor.dtype not in _NAMES:
            raise KeyError(f"the format has no type for the tensor {name!r}, which is of {tensor.dtype}")
        dtype, shape = _NAMES[tensor.dtype], list(tensor.shape)
        if dtype == "F4" and shape:
            shape[-1] *= 2
        entries.append((name, dtype, shape, tensor.nbytes))
        values = tensor.detach().resolve_conj().resolve_neg()
        values = values if values.is_cuda else values.cpu()
        parts.append(layouts.whole(values.untyped_storage())[layouts.span(values)[0] :][: values.nbytes])
        if parts[-1].nbytes != tensor.nbytes:
            raise RuntimeError(f"the tensor {name!r} has no values, since its storage has been freed")
    header, order = _native.header(entries, metadata)
    return header, [parts[position] for position in order]


def _refuse_shared(tensors: dict[str, torch.Tensor]) -> None:
    solid = (each for each in tensors.values() if layouts.is_only_bytes(each) and each.is_contiguous())
    for group in layouts.by_storage(solid).values():
        for run in (run for run in layouts.overlapping(group) if len(run) > 1):
            names = [name for name in tensors if any(tensors[name] is each for each in run)]
            raise RuntimeError(
                f"the tensors {names[0]!r} and {names[1]!r} share memory, which a safetensors file cannot "
                "say; leave one out, or clone it"
            )
