//! A pool and its blocks, as Python objects.

use std::{
    pin::pin,
    ptr,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, Thread},
    time::{Duration, Instant},
};

use pinpool::{Error, Lease, Pool, RawBlocks};
use pyo3::{exceptions::PyValueError, prelude::*, types::PyDict};

use crate::{builder, exception};

/// A wait looks for Ctrl-C this often.
const SIGNAL_CHECK: Duration = Duration::from_millis(50);

#[pyclass(frozen, module = "pinpool._native")]
pub struct NativePool(pub Pool);

/// Bytes that go back to their pool when this object dies. NumPy and CuPy both keep it as their base.
#[pyclass(frozen, module = "pinpool._native")]
pub struct Block {
    #[pyo3(get)]
    ptr: usize,
    #[pyo3(get)]
    size: usize,
    /// In a forked child, this is the parent's, and refuses the free.
    table: &'static RawBlocks,
}

#[pymethods]
impl NativePool {
    /// With no device, the pool is unpinned.
    #[new]
    fn new(py: Python<'_>, settings: &str, device: Option<usize>) -> PyResult<NativePool> {
        let builder = builder(settings)?;
        let build = || match device {
            Some(device) => builder.build(&RawBlocks::global().context(device)?),
            None => builder.build_unpinned(),
        };
        py.detach(build).map(NativePool).map_err(exception)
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
        match py.detach(|| table.lease_on_host(&self.0, size.max(1), Some(Duration::ZERO))) {
            Err(Error::Timeout { .. }) => Block::new(size, self.wait(py, size.max(1), timeout)?),
            leased => Ok(Block { ptr: leased.map_err(exception)?, size, table }),
        }
    }

    fn trim(&self, py: Python<'_>, keep: usize) -> PyResult<usize> {
        py.detach(|| self.reclaimed().trim_to(keep)).map_err(exception)
    }

    /// The fields of `Stats`, as JSON.
    fn stats(&self, py: Python<'_>) -> String {
        let stats = py.detach(|| self.reclaimed().stats());
        let mut fields = serde_json::json!(stats);
        fields["pin_time"] = stats.pin_time.as_secs_f64().into();
        fields.to_string()
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl NativePool {
    /// The pool, once it has the blocks back that only a graph or a child that is now gone was using.
    pub fn reclaimed(&self) -> &Pool {
        RawBlocks::global().reclaim();
        &self.0
    }

    /// Waits in the pool's queue, and keeps its place there while it looks for signals. With no
    /// timeout, it waits only while freed blocks are still in flight.
    fn wait(&self, py: Python<'_>, size: usize, timeout: Option<Duration>) -> PyResult<Lease<u8>> {
        let (started, waker) = (Instant::now(), Waker::from(Arc::new(Unpark(thread::current()))));
        let time_left = || match timeout {
            Some(timeout) => timeout.saturating_sub(started.elapsed()),
            None => Some(self.0.stats())
                .filter(|stats| stats.in_flight > stats.written_off)
                .map_or(Duration::ZERO, |_| SIGNAL_CHECK),
        };
        {
            let mut request = pin!(self.0.lease_async(size));
            while let left = time_left()
                && !left.is_zero()
            {
                if let Poll::Ready(lease) = request.as_mut().poll(&mut Context::from_waker(&waker))
                {
                    return lease.map_err(exception);
                }
                py.detach(|| thread::park_timeout(left.min(SIGNAL_CHECK)));
                py.detach(|| RawBlocks::global().reclaim());
                py.check_signals()?;
            }
        }
        // A last try, whose error has the numbers.
        let last_try = || match timeout {
            Some(waited) => self.0.lease_timeout(size, Duration::ZERO).map_err(|mut error| {
                if let Error::Timeout { timeout, .. } = &mut error {
                    *timeout = waited;
                }
                error
            }),
            None => self.0.lease(size),
        };
        py.detach(last_try).map_err(exception)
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
    pub fn new(size: usize, lease: Lease<u8>) -> PyResult<Block> {
        let table = RawBlocks::global();
        Ok(Block { ptr: table.insert(lease).map_err(exception)?, size, table })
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
        let (address, table) = (self.ptr, self.table);
        // SAFETY: this object owns the block, and no view of it is left. Python cannot be made to
        // note its uses, so the manual asks for that.
        let free = move || _ = unsafe { table.free(address) };
        // The last block of a pool that is gone waits for that pool's copies.
        Python::try_attach(|py| py.detach(free));
    }
}

#[pyfunction]
pub fn note_use(address: usize, device: usize, stream: usize) -> PyResult<()> {
    // SAFETY: Python's libraries give streams as bare handles, so the caller must be believed.
    unsafe {
        RawBlocks::global().note_use(address, device, ptr::with_exposed_provenance_mut(stream))
    }
    .map_err(exception)
}
