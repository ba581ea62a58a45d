//! Copies from a file to the device.

use std::{fs::File, io, ops::Range, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtrMut};

use super::ring::{MAX_PIECE, Offsets, Ring};
use crate::{
    Error, Pool, Result,
    carve::PAGE,
    driver::{
        self,
        copy::{self, Direction, Rows},
    },
    flight::Submission,
    os,
};

impl Pool {
    /// Copies a range of a file's bytes to the start of `dst`. It blocks until the copy has ended.
    ///
    /// Up to twelve threads read straight into leases, as in [`upload_slice`](Self::upload_slice).
    /// Reads are whole pages, so a file from [`open_direct`](crate::open_direct) works at any
    /// offset and length. It never waits for room: if the pool is full, the bytes go through
    /// ordinary memory.
    ///
    /// # Errors
    ///
    /// [`Error::File`], with the offset, if the file is short or cannot be read; part of `dst` may
    /// have been written. [`Error::Invalid`] if the range is not a whole number of `T`.
    pub fn upload_file<T: Pod, D: DevicePtrMut<T>>(
        &self,
        file: &File,
        bytes: Range<u64>,
        dst: &mut D,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let Range { start, end } = bytes;
        let total = (end.checked_sub(start).and_then(|total| usize::try_from(total).ok()))
            .filter(|total| total.is_multiple_of(size_of::<T>()))
            .ok_or_else(|| {
                let size = size_of::<T>();
                Error::invalid(format!(
                    "bytes {start}..{end} are not whole elements of {size} bytes"
                ))
            })?;
        Error::check_len(
            "device buffer",
            dst.len(),
            total.checked_div(size_of::<T>()).unwrap_or(0),
        )?;
        let metadata = file.metadata().map_err(|cause| Error::File { offset: start, cause })?;
        if metadata.is_file() && metadata.len() < end {
            return Err(too_short(metadata.len(), end));
        }
        let mut submission = Submission::open(stream)?;
        if total == 0 {
            return Ok(());
        }

        let first = start - start % PAGE as u64;
        let (device, span) = (submission.write(dst)?, (end - first) as usize);
        let ring = match Ring::from_pool(self, span)? {
            Some(ring) => ring,
            None if span > MAX_PIECE => Ring::ordinary(span)?,
            None => {
                // For one piece, a ring of ordinary memory would cost more than the copy.
                let mut buffer = Vec::new();
                let pages = whole_pages(&mut buffer, span)?;
                read(file, first, pages, span, end)?;
                let host = pages[span - total..].as_ptr().expose_provenance();
                let rows = Rows::one(host, device, total);
                // SAFETY: `pages` and `dst` both have `total` bytes from these addresses. The
                // submission keeps `dst` in order, and `buffer` outlives the wait for the copy.
                unsafe { copy::transfer(Direction::Up, rows, stream, &submission.scope)? };
                return Ok(driver::stream::synchronize(stream)?);
            }
        };
        let size = ring.piece;
        let pieces = (first..end).step_by(size).map(|offset| {
            let host = start.saturating_sub(offset) as usize..size.min((end - offset) as usize);
            let needed = host.end;
            (Offsets { host, device: offset.saturating_sub(start) as usize }, (offset, needed))
        });
        let fill = |(offset, needed): (u64, usize), lease: &mut [u8]| {
            read(file, offset, &mut lease[..needed.next_multiple_of(PAGE)], needed, end)
        };
        // SAFETY: each piece is within a lease, and together they cover `total` bytes of `dst`.
        unsafe { ring.run(Direction::Up, device, stream, pieces, fill) }
    }
}

/// Grows `buffer` to hold `len` bytes in whole, aligned pages, as direct reads need.
fn whole_pages(buffer: &mut Vec<u8>, len: usize) -> Result<&mut [u8]> {
    let len = len.next_multiple_of(PAGE);
    let failed = |error| Error::out_of_memory("allocating a buffer for a file", len, error);
    buffer.try_reserve_exact(len + PAGE).map_err(failed)?;
    buffer.resize(len + PAGE, 0);
    let address = buffer.as_ptr().addr();
    Ok(&mut buffer[address.next_multiple_of(PAGE) - address..][..len])
}

/// Reads at least `needed` bytes, of a job that goes on to `end`.
fn read(file: &File, start: u64, buffer: &mut [u8], needed: usize, end: u64) -> Result<()> {
    let mut filled = 0;
    while filled < needed {
        let offset = start + filled as u64;
        match os::file::read_at(file, &mut buffer[filled..], offset) {
            Ok(0) => return Err(too_short(offset, end)),
            Ok(count) => filled += count,
            Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
            Err(cause) => return Err(Error::File { offset, cause }),
        }
    }
    Ok(())
}

fn too_short(offset: u64, end: u64) -> Error {
    let message = format!("it ends there, but the range goes on to {end}");
    Error::File { offset, cause: io::Error::new(io::ErrorKind::UnexpectedEof, message) }
}
