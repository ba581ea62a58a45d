//! A pool and its blocks, as Python objects.

use std::{
    ptr,
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use pinpool::{Lease, Pool, RawBlocks};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::{
    exception,
    owner::{self, Listed},
    settings::Settings,
};

#[pyclass(frozen, module = "pinpool._native")]
pub struct NativePool(pub Arc<Listed>);

/// Bytes that go back to their pool when this object dies. NumPy and CuPy both keep it as their base.
#[pyclass(frozen, module = "pinpool._native")]
pub struct Block {
    #[pyo3(get)]
    ptr: usize,
    #[pyo3(get)]
    size: usize,
    /// In a forked child, this is the parent's, and refuses the free.
    table: &'static RawBlocks,
    /// It is `None` only while this drops.
    owner: Option<Arc<Listed>>,
}

#[pymethods]
impl NativePool {
    /// With no device, the pool is unpinned.
    #[new]
    #[pyo3(signature = (settings, device, purpose, is_cache = false))]
    fn new(
        py: Python<'_>,
        settings: &Settings,
        device: Option<usize>,
        purpose: &str,
        is_cache: bool,
    ) -> PyResult<NativePool> {
        let builder = settings.builder();
        let build = || match device {
            Some(device) => builder.build(&RawBlocks::global().context(device)?),
            None => builder.build_unpinned(),
        };
        let pool = py.detach(build).map_err(exception)?;
        Ok(NativePool(owner::list(pool, purpose, device.is_some(), is_cache)))
    }

    #[getter]
    fn purpose(&self) -> &str {
        &self.0.purpose
    }

    #[getter]
    fn is_pinned(&self) -> bool {
        self.0.is_pinned.load(Relaxed)
    }

    fn allocate(&self, py: Python<'_>, size: usize, timeout: Option<f64>) -> PyResult<Block> {
        let timeout = match timeout {
            Some(seconds) if seconds >= 0.0 => {
                Some(Duration::try_from_secs_f64(seconds).unwrap_or(Duration::MAX))
            }
            Some(seconds) => {
                return Err(PyValueError::new_err(format!(
                    "a timeout of {seconds} is not zero or more"
                )));
            }
            None => None,
        };
        let table = RawBlocks::global();
        let check_signals = || Ok(Python::attach(|py| py.check_signals())?);
        let ptr = py.detach(|| {
            table.lease_interruptibly(&self.0.pool, size.max(1), timeout, check_signals)
        });
        Ok(Block { ptr: ptr.map_err(exception)?, size, table, owner: Some(self.0.clone()) })
    }

    fn trim(&self, py: Python<'_>, keep: usize) -> PyResult<usize> {
        py.detach(|| self.reclaimed().trim_to(keep)).map_err(exception)
    }

    fn stats<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyAny>> {
        let stats = py.detach(|| self.reclaimed().stats());
        let fields = pythonize::pythonize(py, &stats)?;
        fields.set_item("pin_time", stats.pin_time.as_secs_f64())?;
        Ok(fields)
    }
}

impl NativePool {
    /// The pool, once it has the blocks back that only a graph or a child that is now gone was using.
    pub fn reclaimed(&self) -> &Pool {
        RawBlocks::global().reclaim();
        &self.0.pool
    }
}

#[pymethods]
impl Block {
    #[getter]
    fn __array_interface__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyDict>> {
        array_interface(py, self.ptr, self.size)
    }
}

impl Block {
    pub fn new(lease: Lease<u8>, pool: &NativePool) -> PyResult<Block> {
        let (table, size, owner) = (RawBlocks::global(), lease.len(), Some(pool.0.clone()));
        Ok(Block { ptr: table.insert(lease).map_err(exception)?, size, table, owner })
    }
}

/// What makes NumPy see `size` writable bytes at `ptr`.
pub fn array_interface(py: Python<'_>, ptr: usize, size: usize) -> PyResult<Bound<'_, PyDict>> {
    let interface = PyDict::new(py);
    interface.set_item("version", 3)?;
    interface.set_item("typestr", "|u1")?;
    interface.set_item("shape", (size,))?;
    interface.set_item("data", (ptr, false))?;
    Ok(interface)
}

impl Drop for Block {
    fn drop(&mut self) {
        let (address, table, owner) = (self.ptr, self.table, self.owner.take());
        // SAFETY: this object owns the block, and no view of it is left. Python cannot be made to
        // note its uses, so the manual asks for that.
        let free = move || drop((unsafe { table.free(address) }, owner));
        // The last block of a pool that is gone waits for that pool's copies.
        Python::try_attach(|py| py.detach(free));
    }
}

#[pyfunction]
pub fn pools() -> Vec<NativePool> {
    owner::all().into_iter().map(NativePool).collect()
}

#[pyfunction]
pub fn note_use(address: usize, device: usize, stream: usize) -> PyResult<()> {
    // SAFETY: Python's libraries give streams as bare handles, so the caller must be believed.
    unsafe {
        RawBlocks::global().note_use(address, device, ptr::with_exposed_provenance_mut(stream))
    }
    .map_err(exception)
}
