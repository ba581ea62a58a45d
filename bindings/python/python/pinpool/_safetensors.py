"""PyTorch's tensors in the terms of the safetensors format, as the reference library has them."""

import itertools
import math
from collections import defaultdict
from typing import Any

import torch

from . import _native
from ._memory import bytes_of

_IN_PYTORCH = {
    "BOOL": "bool",
    "U8": "uint8",
    "U16": "uint16",
    "U32": "uint32",
    "U64": "uint64",
    "I8": "int8",
    "I16": "int16",
    "I32": "int32",
    "I64": "int64",
    "F4": "float4_e2m1fn_x2",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F16": "float16",
    "BF16": "bfloat16",
    "F32": "float32",
    "F64": "float64",
    "C64": "complex64",
}
# An older PyTorch lacks some of them.
TYPES = {name: getattr(torch, own) for name, own in _IN_PYTORCH.items() if hasattr(torch, own)}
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
        parts.append(bytes_of(values if values.is_cuda else values.cpu()))
        if parts[-1].nbytes != tensor.nbytes:
            raise RuntimeError(f"the tensor {name!r} has no values, since its storage has been freed")
    header, order = _native.header(entries, metadata)
    return header, [parts[position] for position in order]


def _refuse_shared(tensors: dict[str, torch.Tensor]) -> None:
    by_storage = defaultdict(list)
    for name, tensor in tensors.items():
        if tensor.numel() and not tensor.is_meta and tensor.is_contiguous():
            span = tensor.data_ptr(), tensor.data_ptr() + tensor.nbytes, str(name)
            by_storage[tensor.device, tensor.untyped_storage().data_ptr()].append(span)
    for spans in by_storage.values():
        for (_, end, first), (start, _, second) in itertools.pairwise(sorted(spans)):
            if start < end:
                raise RuntimeError(
                    f"the tensors {first!r} and {second!r} share memory, which a safetensors file cannot "
                    "say; leave one out, or clone it"
                )
