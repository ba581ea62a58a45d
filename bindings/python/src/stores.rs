//! Weights that have no plain pinned copy: those that are packed, in ordinary memory, or in a file.
//!
//! The Python half gives all memory by address, and keeps it for as long as it is used.

use std::{fs::File, path::PathBuf, ptr, slice};

use pinpool::{DeviceSpan, RawCopy};
use pyo3::prelude::*;

use crate::{Stream, exception, pool::NativePool, stream_of};

#[pyclass(frozen, module = "pinpool._native")]
pub struct Packed(pub pinpool::Packed<u8>);

#[pymethods]
impl Packed {
    #[new]
    fn new(
        py: Python<'_>,
        address: usize,
        len: usize,
        pool: &NativePool,
        stream: Stream,
    ) -> PyResult<Packed> {
        // SAFETY: the caller keeps the bytes, which are on the stream's GPU and ordered on it, or else on the host.
        let pack = || unsafe {
            match stream.map(|(device, stream)| stream_of(device, stream)).transpose()? {
                Some(stream) => pool
                    .0
                    .pool
                    .pack(&DeviceSpan::from_raw_parts(address as u64, len, &stream), &stream),
                None => pool
                    .0
                    .pool
                    .pack_slice(slice::from_raw_parts(ptr::with_exposed_provenance(address), len)),
            }
        };
        py.detach(pack).map(Packed).map_err(exception)
    }

    /// The address and length of the table, and of the rest.
    #[getter]
    fn parts(&self) -> [(usize, usize); 2] {
        <[_; 2]>::from(self.0.parts()).map(|part| (part.as_ptr().expose_provenance(), part.len()))
    }

    fn unpack(&self, py: Python<'_>, address: usize) -> PyResult<()> {
        // SAFETY: the caller has that much memory of the host there, which nothing else uses yet.
        let plain = unsafe {
            slice::from_raw_parts_mut(ptr::with_exposed_provenance_mut(address), self.0.len())
        };
        py.detach(|| self.0.unpack(plain)).map_err(exception)
    }
}

#[pyclass(frozen, module = "pinpool._native")]
pub struct OpenFile(File);

#[pymethods]
impl OpenFile {
    #[new]
    fn new(path: PathBuf, is_direct: bool) -> PyResult<OpenFile> {
        Ok(OpenFile(if is_direct { pinpool::open_direct(path) } else { File::open(path) }?))
    }
}

/// Uploads through the pool, and blocks until all has arrived. Each part has its file or none, its offset in
/// that or its address, its length, and its address on the GPU.
#[pyfunction]
pub fn upload_parts(
    py: Python<'_>,
    parts: Vec<(Option<Py<OpenFile>>, u64, usize, u64)>,
    pool: &NativePool,
    stream: (usize, usize),
) -> PyResult<()> {
    let upload = || {
        let (pool, stream, mut ranges) = (&pool.0.pool, stream_of(stream.0, stream.1)?, Vec::new());
        for &(ref file, start, bytes, on_device) in &parts {
            // SAFETY: the caller keeps both sides, and has ordered the GPU's other uses of them on this stream.
            unsafe {
                if let Some(file) = file {
                    let span = DeviceSpan::<u8>::from_raw_parts(on_device, bytes, &stream);
                    ranges.push((&file.get().0, start..start + bytes as u64, span));
                } else {
                    let host = ptr::with_exposed_provenance_mut(start as usize);
                    RawCopy { host, on_device, bytes, stream: stream.cu_stream(), is_upload: true }
                        .run(pool, stream.context())?;
                }
            }
        }
        pool.upload_files(
            ranges.iter_mut().map(|(file, bytes, span)| (*file, bytes.clone(), span)),
            &stream,
        )
    };
    py.detach(upload).map_err(exception)
}

#[pyfunction]
pub fn available_memory(shared: usize) -> Option<usize> {
    pinpool::available_memory(shared)
}
