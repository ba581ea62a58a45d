"""The one door to PyTorch's private names, which any release may change.

Each is an attribute of this module, and is looked up when it is first used. So a name that has gone stops
only the job that needs it.
"""

import functools
import pkgutil
from typing import Any

import torch

_NAMES = {
    "BaseIterator": "torch.utils.data.dataloader:_BaseDataLoaderIter",
    "WorkersIterator": "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter",
    "collate_table": "torch.utils.data._utils.collate:default_collate_fn_map",
    "collate_tensors": "torch.utils.data._utils.collate:collate_tensor_fn",
    "get_state": "torch._utils:_get_obj_state",
    "set_state": "torch._utils:_set_obj_state",
    "has_context": "torch._C:_cuda_hasPrimaryContext",
    "leaves": "torch.utils._pytree:tree_leaves",
    "open_archive": "torch.serialization:_open_zipfile_writer_buffer",
    "save": "torch.serialization:_save",
    "is_wrapper": "torch.utils._python_dispatch:is_traceable_wrapper_subclass",
    "storage_at": "torch._C:_construct_storage_from_data_pointer",
    "shut_storage": "torch._C:_set_storage_data_ptr_access_error_msg",
    "refuse_writes": "torch._C:_set_throw_on_mutable_data_ptr",
    "address": "torch._C:TensorBase.data_ptr",
    "is_transformed": "torch._C._functorch:is_functorch_wrapped_tensor",
    "buckets": "torch.distributed:_compute_bucket_assignment_by_size",
    "use_count": "torch._C:_storage_Use_Count",
    "storage_handle": "torch._C:StorageBase._cdata.__get__",
    "tensor_count": "torch._C:TensorBase._use_count",
    "version": "torch._C:TensorBase._version.__get__",
    "set_data": "torch._C:TensorBase.data.__set__",
    "backward_pass": "torch._C:_current_graph_task_id",
    "after_backward_pass": "torch.autograd:Variable._execution_engine.queue_callback",
    "next_node": "torch._C._autograd:_get_sequence_nr",
    "saved_data": "torch._C._autograd:SavedTensor.data",
    "saved_hook": "torch._C._autograd:SavedTensor.unpack_hook",
    "skip_frame": "torch._dynamo.decorators:skip",
    "load_module": "torch.nn:Module._load_from_state_dict",
    "call_module": "torch.nn:Module._call_impl",
    "convert_module": "torch.nn:Module._apply",
    "NoFunctionModes": "torch._C:DisableTorchFunction",
    "NoDispatchModes": "torch._C:_DisableTorchDispatch",
    "NoTransforms": "torch._C:_DisableFuncTorch",
    "InferenceMode": "torch._C:_InferenceMode",
}


def __getattr__(name: str) -> Any:
    if name not in _NAMES:
        raise AttributeError(name)
    try:
        return globals().setdefault(name, pkgutil.resolve_name(_NAMES[name]))
    except (AttributeError, ImportError):
        raise missing(_NAMES[name].replace(":", ".")) from None


def require(*names: str) -> None:
    """Raises `RuntimeError` now, so that a job does not fail halfway."""
    for name in names:
        __getattr__(name)


@functools.cache
def has(name: str) -> bool:
    try:
        require(name)
    except RuntimeError:
        return False
    return True


def missing(name: str) -> RuntimeError:
    return RuntimeError(f"this needs {name}, which PyTorch {torch.__version__} lacks; upgrade pinpool")


def named_as(wrapper: Any, holder: Any, name: str) -> Any:
    """Gives a wrapper the name under which a class or a module will have it, so that it can be pickled."""
    is_class = isinstance(holder, type)
    wrapper.__module__ = holder.__module__ if is_class else holder.__name__
    wrapper.__qualname__ = f"{holder.__qualname__}.{name}" if is_class else name
    return wrapper


def untyped(storage: Any) -> Any:
    """The public way to unwrap a `TypedStorage` gives a warning."""
    return storage._untyped_storage if hasattr(storage, "_untyped_storage") else storage.untyped()
