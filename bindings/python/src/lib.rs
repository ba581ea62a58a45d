//! The compiled half of the Python package. `python/pinpool` is the half that users see.

mod allocator;
#[cfg(target_os = "linux")]
mod ipc;
mod pool;
mod settings;

use pinpool::{Error, ErrorKind};
use pyo3::{
    exceptions::{PyMemoryError, PyRuntimeError, PyValueError},
    prelude::*,
};

/// Which of Python's exceptions an error is. `shim.cpp` has the same numbers.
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
        ((Class::Memory, text), _) => PyMemoryError::new_err(text),
        ((Class::Value, text), _) => PyValueError::new_err(text),
        ((Class::Runtime, text), _) => PyRuntimeError::new_err(text),
    }
}

#[pymodule]
mod _native {
    #[cfg(target_os = "linux")]
    #[pymodule_export]
    use super::ipc::{Consumer, Outgoing, Producer};
    #[pymodule_export]
    use super::{
        allocator::{configure_torch, torch_hooks, torch_pool},
        pool::{Block, NativePool, note_use},
        settings::Settings,
    };
}
