//! Pointing PyTorch's storages at a copy of their bytes, and back.
//!
//! Each step keeps the GIL throughout, so no other thread starts an operation halfway through it.

use std::{
    ptr, slice,
    sync::atomic::{AtomicUsize, Ordering::SeqCst},
};

use pinpool::Result;
use pyo3::prelude::*;

use crate::{Stream, exception, stores::Packed, stream_of};

/// The caller keeps the copy, the memo and the storages for as long as this is engaged. The original need
/// be memory only for `release`.
#[pyclass(module = "pinpool._native")]
pub struct Mirror {
    /// On the host, `digests` is a second copy.
    core: pinpool::Mirror,
    /// Where each storage keeps its address, and the offset of its bytes.
    storages: Vec<(usize, usize)>,
    #[pyo3(get)]
    is_engaged: bool,
    is_unpacked: bool,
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
            is_unpacked: false,
        }
    }

    /// How long the memo must be.
    #[staticmethod]
    fn memo_bytes(bytes: usize, is_on_gpu: bool) -> usize {
        if is_on_gpu { 8 * bytes.div_ceil(pinpool::Mirror::TILE) } else { bytes }
    }

    /// From this point of the stream, the storages' bytes are the copy.
    ///
    /// This, `release` and `take_memo` first call `is_safe`, and do nothing but return `false` if it does.
    /// They follow all that is queued on the `others`, which then wait for them.
    fn engage(
        &mut self,
        stream: Stream,
        others: Vec<usize>,
        is_safe: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        if !self.is_engaged && is_safe.call0()?.is_truthy()? {
            compare(self.core, stream, &others, false).map_err(exception)?;
            self.point(self.core.original, self.core.copy);
            self.is_engaged = true;
        }
        Ok(self.is_engaged)
    }

    /// From this point of the stream, they are the original, which has all that was written to the copy.
    fn release(
        &mut self,
        stream: Stream,
        others: Vec<usize>,
        is_safe: &Bound<'_, PyAny>,
    ) -> PyResult<bool> {
        if self.is_engaged && is_safe.call0()?.is_truthy()? {
            let written = compare(self.core, stream, &others, true);
            self.leave();
            written.map_err(exception)?;
        }
        Ok(!self.is_engaged)
    }

    /// Points the storages at the original, and writes nothing there.
    fn leave(&mut self) {
        self.point(self.core.copy, self.core.original);
        self.is_engaged = false;
    }

    /// For a copy that had no original when it was engaged.
    fn set_original(&mut self, original: u64) {
        self.core.original = original;
    }

    /// Fills a second memo, which equals the first if nothing has been written to the copy.
    fn take_memo(
        &self,
        stream: Stream,
        others: Vec<usize>,
        is_safe: &Bound<'_, PyAny>,
        digests: u64,
    ) -> PyResult<bool> {
        let is_safe = is_safe.call0()?.is_truthy()?;
        if is_safe {
            compare(pinpool::Mirror { digests, ..self.core }, stream, &others, false)
                .map_err(exception)?;
        }
        Ok(is_safe)
    }

    /// Unpacks the copy, unless that has been done.
    fn unpack(&mut self, stream: Stream, packed: &Packed, table: u64) -> PyResult<()> {
        if !self.is_unpacked {
            let stream = stream
                .map(|(device, stream)| stream_of(device, stream))
                .transpose()
                .map_err(exception)?;
            // SAFETY: the caller has uploaded both parts before this point of the stream, and keeps them.
            unsafe { packed.0.unpack_in_place(self.core.copy, table, stream.as_ref()) }
                .map_err(exception)?;
            self.is_unpacked = true;
        }
        Ok(())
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
}

fn compare(
    mirror: pinpool::Mirror,
    stream: Stream,
    others: &[usize],
    writes_back: bool,
) -> Result<()> {
    let pinpool::Mirror { original, copy, bytes, digests } = mirror;
    let at = |address: u64| ptr::with_exposed_provenance_mut::<u8>(address as usize);
    // SAFETY: the caller keeps the copy and the memo, and has ordered the copy's uses on this stream. Only
    // writing back touches the original, which the caller has by then. All three are apart.
    unsafe {
        match stream {
            Some((device, stream)) => {
                let stream = stream_of(device, stream)?;
                let others: Vec<_> =
                    others.iter().map(|&it| stream_of(device, it)).collect::<Result<_>>()?;
                others.iter().try_for_each(|other| pinpool::Mirror::order(other, &stream))?;
                if writes_back { mirror.write_back(&stream) } else { mirror.remember(&stream) }?;
                others.iter().try_for_each(|other| pinpool::Mirror::order(&stream, other))?;
            }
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
