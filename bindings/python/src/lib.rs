//! The compiled half of the Python package. `python/pinpool` is the half that users see.

mod allocator;
mod checkpoint;
mod copies;
mod interrupt;
#[cfg(target_os = "linux")]
mod ipc;
mod mirror;
mod owner;
mod pool;
mod settings;
mod stores;

use std::{io, ptr, sync::Arc};

use pinpool::{Error, ErrorKind, RawBlocks, borrow_stream, cudarc::driver::CudaStream};
use pyo3::{
    exceptions::{PyMemoryError, PyOSError, PyRuntimeError, PyValueError},
    prelude::*,
};

/// Which of Python's exceptions an error is. The shim `allocator.cpp` has the same numbers.
#[repr(C)]
#[derive(Clone, Copy)]
enum Class {
    Runtime = 0,
    Memory = 1,
    Value = 2,
}

fn describe(error: &Error) -> (Class, String) {
    const ADVICE: &str = "or give a Pool pinned=False";
    let class = match error.kind() {
        ErrorKind::OutOfMemory | ErrorKind::Timeout => Class::Memory,
        ErrorKind::Invalid | ErrorKind::UnknownPointer => Class::Value,
        _ => Class::Runtime,
    };
    // These two messages name a method that only Rust has.
    let text = match error {
        Error::NoDriver { reason, .. } => {
            format!("no CUDA driver: {reason}; install NVIDIA's driver, {ADVICE}")
        }
        Error::NoDevice { ordinal, count, .. } => format!(
            "no CUDA device {ordinal}: the driver sees {count}; check CUDA_VISIBLE_DEVICES, {ADVICE}"
        ),
        error => error.to_string(),
    };
    (class, text)
}

fn exception(error: Error) -> PyErr {
    match (describe(&error), error) {
        ((_, text), Error::Work { cause, .. }) => {
            cause.downcast().map_or_else(|_| PyRuntimeError::new_err(text), |raised| *raised)
        }
        ((_, text), Error::File { cause, .. } | Error::Checkpoint { cause, .. }) => {
            match (cause.raw_os_error(), cause.kind()) {
                // Python chooses the subclass by the number. Windows' numbers are not those of `errno`,
                // and Python translates one that is given as `winerror`.
                (Some(number), _) if cfg!(windows) => {
                    PyOSError::new_err((0, text, None::<String>, number))
                }
                (Some(number), _) => PyOSError::new_err((number, text)),
                (None, io::ErrorKind::InvalidData) => PyValueError::new_err(text),
                (None, kind) => io::Error::new(kind, text).into(),
            }
        }
        ((Class::Memory, text), _) => PyMemoryError::new_err(text),
        ((Class::Value, text), _) => PyValueError::new_err(text),
        ((Class::Runtime, text), _) => PyRuntimeError::new_err(text),
    }
}

/// A device and one of its streams, or nothing for work on the host.
type Stream = Option<(usize, usize)>;

/// One of PyTorch's streams, by its handle.
fn stream_of(device: usize, handle: usize) -> pinpool::Result<Arc<CudaStream>> {
    let context = RawBlocks::global().context(device)?;
    // SAFETY: PyTorch's streams are of the primary context, and a program keeps one while it is current.
    unsafe { borrow_stream(&context, ptr::with_exposed_provenance_mut(handle)) }
}

#[pymodule]
mod _native {
    #[cfg(target_os = "linux")]
    #[pymodule_export]
    use super::ipc::{Consumer, Outgoing, Producer, Unpinned};
    #[pymodule_export]
    use super::{
        allocator::{configure_torch, torch_hooks},
        checkpoint::{Checkpoint, Occupant, Replacement, fail_at_exit, header, snapshot},
        copies::{copy_hooks, staged_bytes},
        interrupt::{interrupt, once_in_each_thread},
        mirror::Mirror,
        pool::{Block, NativePool, note_use, pools},
        settings::{Settings, parse_size},
        stores::{OpenFile, Packed, available_memory, upload_parts},
    };
    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
}
