//! Checkpoints' files, for tensors that the Python half gives by address and keeps alive.

use std::{
    borrow::Cow,
    collections::{HashMap, HashSet},
    path::PathBuf,
    ptr, slice,
    sync::Arc,
    time::{Duration, Instant},
};

use pinpool::{
    DeviceSpan, Pool, Result, WorkResult,
    checkpoint::{self, Dtype, Tensor},
    cudarc::driver::CudaStream,
};
use pyo3::{exceptions::PyValueError, prelude::*};

use crate::{
    exception,
    pool::{Block, NativePool},
    stream_of,
};

/// How long Ctrl-C may go unanswered, and a progress bar stand still.
const REPORT_EVERY: Duration = Duration::from_millis(50);

/// A pool to stage through, a device, and PyTorch's current stream there.
type Link = (Py<NativePool>, usize, usize);

/// An address and a length.
type Part = (usize, usize);

fn open((pool, device, stream): &Link) -> Result<(&Pool, Arc<CudaStream>)> {
    Ok((&pool.get().0.pool, stream_of(*device, *stream)?))
}

/// PyTorch gives an empty tensor no address, and a slice needs one.
fn bytes_at(address: usize, len: usize) -> *mut u8 {
    if len == 0 { ptr::dangling_mut() } else { ptr::with_exposed_provenance_mut(address) }
}

#[pyclass(module = "pinpool._native")]
pub struct Checkpoint(checkpoint::Checkpoint);

#[pymethods]
impl Checkpoint {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Checkpoint> {
        py.detach(|| checkpoint::Checkpoint::open(path)).map(Checkpoint).map_err(exception)
    }

    fn tensors(&self) -> Vec<(&str, String, Vec<usize>)> {
        self.0
            .tensors()
            .map(|(name, dtype, shape)| (name, dtype.to_string(), shape.into()))
            .collect()
    }

    /// Returns the bytes that are left to load.
    fn retain(&mut self, names: HashSet<String>) -> usize {
        self.0.retain(|name| names.contains(name));
        self.0.bytes()
    }

    /// `allocate` gives the address and length of a new tensor: on the link's GPU, or on the host if there is none.
    fn load(
        &self,
        py: Python<'_>,
        allocate: Py<PyAny>,
        link: Option<Link>,
        progress: Py<PyAny>,
    ) -> PyResult<()> {
        let address = |name: &str, len| -> WorkResult<usize> {
            let made: (usize, usize) =
                Python::attach(|py| allocate.call1(py, (name,))?.extract(py))?;
            if made.1 == len {
                Ok(made.0)
            } else {
                Err(format!("{name:?} has another length").into())
            }
        };
        let mut reported = Instant::now();
        let report = |done: usize| {
            if reported.elapsed() >= REPORT_EVERY {
                Python::attach(|py| {
                    py.check_signals().and_then(|()| progress.call1(py, (done,)).map(drop))
                })?;
                reported = Instant::now();
            }
            Ok(())
        };
        let load = || match link.as_ref().map(open).transpose()? {
            Some((pool, stream)) => {
                // SAFETY: the tensor has that many bytes, and PyTorch has just allocated it on this stream.
                let span = |name: &str, len| unsafe {
                    Ok(DeviceSpan::from_raw_parts(address(name, len)? as u64, len, &stream))
                };
                self.0.load_into(span, pool, &stream, report).map(drop)
            }
            None => {
                // SAFETY: the tensor has that many bytes, and nothing else has it until the load has ended.
                let bytes = |name: &str, len| unsafe {
                    Ok(slice::from_raw_parts_mut(bytes_at(address(name, len)?, len), len))
                };
                self.0.load_on_host(bytes, report).map(drop)
            }
        };
        py.detach(load).map_err(exception)
    }
}

/// The start of a file, and the order of its tensors, from the name, type, shape and length of each.
#[pyfunction]
pub fn header(
    tensors: Vec<(String, Bound<'_, PyAny>, Vec<usize>, usize)>,
    metadata: Option<HashMap<String, String>>,
) -> PyResult<(Cow<'static, [u8]>, Vec<usize>)> {
    let sized = tensors.iter().map(|(name, dtype, shape, len)| {
        Ok((
            &**name,
            Tensor { dtype: pythonize::depythonize(dtype)?, shape: shape.clone(), data: *len },
        ))
    });
    let sized = sized.collect::<PyResult<Vec<_>>>()?;
    let (bytes, order) = checkpoint::header(sized, metadata.as_ref()).map_err(exception)?;
    Ok((bytes.into(), order))
}

/// A block that ends with these ranges of the link's GPU, one after the other.
#[pyfunction]
pub fn snapshot(py: Python<'_>, parts: Vec<Part>, link: Link) -> PyResult<Block> {
    let take = || {
        let (pool, stream) = open(&link)?;
        let tensors = Vec::from_iter(parts.iter().enumerate().map(|(number, &(address, len))| {
            // SAFETY: the caller keeps the bytes until this returns, and they are ordered on that stream.
            let data = unsafe { DeviceSpan::from_raw_parts(address as u64, len, &stream) };
            // Tensors of one type are laid out in the order of their names.
            (format!("{number:010}"), Tensor { dtype: Dtype::U8, shape: vec![len], data })
        }));
        checkpoint::snapshot(tensors.iter().map(|(name, it)| (name, it)), None, pool, &stream)?
            .wait()
    };
    Block::new(py.detach(take).map_err(exception)?, link.0.get())
}

/// It is `None` once it is closed.
#[pyclass(module = "pinpool._native")]
pub struct Replacement(Option<checkpoint::Replacement>);

#[pymethods]
impl Replacement {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> PyResult<Replacement> {
        Ok(Replacement(Some(py.detach(|| checkpoint::Replacement::new(path)).map_err(exception)?)))
    }

    /// Adds ranges of the link's GPU, or of the host if there is none.
    fn write(&mut self, py: Python<'_>, parts: Vec<Part>, link: Option<Link>) -> PyResult<()> {
        let file = self.0.as_mut().ok_or_else(closed)?;
        // SAFETY: the caller keeps the bytes, and those on a GPU are ordered on the link's stream.
        let write = |(address, size): Part| unsafe {
            match link.as_ref().map(open).transpose()? {
                Some((pool, stream)) => file.download(
                    &[&DeviceSpan::from_raw_parts(address as u64, size, &stream)],
                    pool,
                    &stream,
                ),
                None => file.write(slice::from_raw_parts(bytes_at(address, size), size)),
            }
        };
        py.detach(|| parts.into_iter().try_for_each(write)).map_err(exception)
    }

    /// Says whether the file took its place, which it does unless the path has changed since `earlier`.
    fn commit(&mut self, py: Python<'_>, earlier: Option<&Occupant>) -> PyResult<bool> {
        let file = self.0.take().ok_or_else(closed)?;
        let commit = || match earlier {
            Some(earlier) => file.commit_over(&earlier.0),
            None => file.commit().map(|()| true),
        };
        py.detach(commit).map_err(exception)
    }

    fn close(&mut self, py: Python<'_>) {
        py.detach(|| self.0 = None);
    }
}

fn closed() -> PyErr {
    PyValueError::new_err("the file is closed")
}

#[pyclass(frozen, module = "pinpool._native")]
pub struct Occupant(checkpoint::Occupant);

#[pymethods]
impl Occupant {
    #[new]
    fn new(py: Python<'_>, path: PathBuf) -> Occupant {
        Occupant(py.detach(|| checkpoint::Occupant::of(path)))
    }
}

/// Has the process end with the status 1, but only once all other handlers have run and Python has shut down.
#[pyfunction]
pub fn fail_at_exit() {
    extern "C" fn fail() {
        std::process::exit(1)
    }
    // SAFETY: this thread is attached, and the function makes no call into Python.
    unsafe { pyo3::ffi::Py_AtExit(Some(fail)) };
}
