//! The compiled half of the Python package. `python/pinpool` is the half that users see.

mod allocator;
#[cfg(target_os = "linux")]
mod ipc;
mod pool;

use pinpool::{Builder, Config, Error, ErrorKind, Pool};
use pyo3::{
    exceptions::{PyMemoryError, PyRuntimeError, PyValueError},
    prelude::*,
};

fn exception(error: Error) -> PyErr {
    match error.kind() {
        ErrorKind::NoGpu => {
            PyRuntimeError::new_err(error.to_string().replace("`build_unpinned`", "`pinned=False`"))
        }
        ErrorKind::OutOfMemory | ErrorKind::Timeout => PyMemoryError::new_err(error.to_string()),
        ErrorKind::Invalid | ErrorKind::UnknownPointer => PyValueError::new_err(error.to_string()),
        _ => PyRuntimeError::new_err(error.to_string()),
    }
}

/// A builder with the settings in this JSON object.
fn builder(settings: &str) -> PyResult<Builder> {
    let refused = |error: serde_json::Error| PyValueError::new_err(error.to_string());
    // By way of a value, so that an error names no line of JSON that the user never wrote.
    let config: Config =
        serde_json::from_str(settings).and_then(serde_json::from_value).map_err(refused)?;
    // Nothing here copies many ranges, and loading their kernel would wait for the GPU.
    Ok(Pool::builder().copy_kernel(false).config(config))
}

/// Fails if these settings could make no pool. It makes no CUDA call.
#[pyfunction]
fn check_settings(settings: &str) -> PyResult<()> {
    builder(settings)?.check(false).build_unpinned().map(drop).map_err(exception)
}

#[pymodule]
mod _native {
    #[cfg(target_os = "linux")]
    #[pymodule_export]
    use super::ipc::{Consumer, Outgoing, Producer};
    #[pymodule_export]
    use super::{
        allocator::{configure_torch, torch_hooks, torch_pool},
        check_settings,
        pool::{Block, NativePool, note_use},
    };
}
