//! Pointing PyTorch's storages at a copy of their bytes, and back.
//!
//! Each step keeps the GIL throughout, so no other thread starts an operation halfway through it.

use std::{
    ptr, slice,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use pinpool::Result;
use pyo3::prelude::*;

use crate::{exception, stream_of};

/// A device and one of its streams, or nothing if the copy is on the host.
type Stream = Option<(usize, usize)>;

/// The caller keeps the original, the copy, the memo and the storages for as long as this is engaged.
#[pyclass(module = "pinpool._native")]
pub struct Mirror {
    /// On the host, `digests` is a second copy.
    core: pinpool::Mirror,
    /// Where each storage keeps its address, and the offset of its bytes.
    storages: Vec<(usize, usize)>,
    #[pyo3(get)]
    is_engaged: bool,
}

#[pymethods]
impl Mirror {
    #[new]
    fn new(
        original: u64,
        copy: u64,
        memo: u64,
        bytes: usize,
        storages: Vec<(usize, usize)>,
    ) -> Mirror {
        Mirror {
            core: pinpool::Mirror { original, copy, bytes, digests: memo },
            storages,
            is_engaged: false,
        }
    }

    /// How long the memo must be.
    #[staticmethod]
    fn memo_bytes(bytes: usize, is_on_gpu: bool) -> usize {
        if is_on_gpu { 8 * bytes.div_ceil(pinpool::Mirror::TILE) } else { bytes }
    }

    /// From this point of the stream, the storages' bytes are the copy.
    ///
    /// This and `release` first call `is_safe`, and do nothing but return `false` if it does.
    fn engage(&mut self, stream: Stream, is_safe: &Bound<'_, PyAny>) -> PyResult<bool> {
        if !self.is_engaged && is_safe.call0()?.is_truthy()? {
            self.compare(stream, false).map_err(exception)?;
            self.point(self.core.original, self.core.copy);
            self.is_engaged = true;
        }
        Ok(self.is_engaged)
    }

    /// From this point of the stream, they are the original, which has all that was written to the copy.
    fn release(&mut self, stream: Stream, is_safe: &Bound<'_, PyAny>) -> PyResult<bool> {
        if self.is_engaged && is_safe.call0()?.is_truthy()? {
            let written = self.compare(stream, true);
            self.point(self.core.copy, self.core.original);
            self.is_engaged = false;
            written.map_err(exception)?;
        }
        Ok(!self.is_engaged)
    }
}

impl Mirror {
    /// A storage that PyTorch has given other memory, as `share_memory_` does, is left alone.
    fn point(&self, from: u64, to: u64) {
        for &(slot, offset) in &self.storages {
            // SAFETY: the caller has found that this aligned word is the storage's address, and keeps the
            // storage. That owns no memory, and both addresses have the same bytes.
            let address = unsafe { AtomicUsize::from_ptr(ptr::with_exposed_provenance_mut(slot)) };
            _ = address.compare_exchange(
                from as usize + offset,
                to as usize + offset,
                SeqCst,
                SeqCst,
            );
        }
    }

    fn compare(&self, stream: Stream, writes_back: bool) -> Result<()> {
        let pinpool::Mirror { original, copy, bytes, digests } = self.core;
        let at = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
        // SAFETY: the caller keeps all three, which are apart, and has ordered the copy's uses on this stream.
        unsafe {
            match stream.map(|(device, stream)| stream_of(device, stream)).transpose()? {
                Some(stream) if writes_back => self.core.write_back(&stream)?,
                Some(stream) => self.core.remember(&stream)?,
                None if writes_back => {
                    let tiles =
                        |all| slice::from_raw_parts(at(all), bytes).chunks(pinpool::Mirror::TILE);
                    let pairs = tiles(copy).zip(tiles(digests)).enumerate();
                    for (tile, (now, _)) in pairs.filter(|(_, (now, then))| now != then) {
                        at(original)
                            .add(tile * pinpool::Mirror::TILE)
                            .copy_from(now.as_ptr(), now.len());
                    }
                }
                None => at(digests).copy_from(at(copy), bytes),
            }
        }
        Ok(())
    }
}
