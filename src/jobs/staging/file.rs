//! Copies between files and the device.

use std::{fs::File, ops::Range, ptr, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaStream, DevicePtr, DevicePtrMut};

use super::{
    file_io::Named,
    pieces::{self, Extent, Piece},
    ring::{MAX_PIECE, Ring, Shape},
};
use crate::base::{
    error::{Error, Result},
    os,
};
use crate::cuda::{Direction, Rows, order::Submission};
use crate::heap::carve::PAGE;
use crate::pools::host::Pool;

impl Pool {
    /// Copies a range of a file's bytes to the start of `dst`. It blocks until the copy has ended.
    ///
    /// Several threads read straight into leases, as in [`upload_slice`](Self::upload_slice).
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
        check_buffer::<T>(&bytes, dst.len())?;
        check_file(file.into(), &bytes)?;
        let (mut submission, span) = (Submission::open(stream)?, span(&bytes));
        if bytes.is_empty() {
            return Ok(());
        }
        let extent = Extent { file: file.into(), bytes, device: submission.write(dst)? };
        let ring = match Ring::from_pool(self, span, Shape::FILE)? {
            Some(ring) => ring,
            None if span > MAX_PIECE => Ring::ordinary(span)?,
            // SAFETY: the extent fits `dst`, which the submission has taken.
            None => return unsafe { upload_without_ring(extent, &submission) },
        };
        // SAFETY: as above.
        unsafe { upload(ring, [Ok(extent)].into_iter(), stream, |_| Ok(())) }
    }

    /// As [`upload_file`](Self::upload_file), for many ranges of any files, each with a buffer of its
    /// own. The link stays busy from the first to the last, and neighbours are read together.
    ///
    /// ```no_run
    /// # let ctx = pinpool::context(0)?;
    /// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
    /// let file = std::fs::File::open("weights.bin")?;
    /// let (mut bias, mut matrix) = (stream.alloc_zeros::<f32>(64)?, stream.alloc_zeros(4096)?);
    /// pool.upload_files([(&file, 0..256, &mut bias), (&file, 256..16_640, &mut matrix)], &stream)?;
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn upload_files<'a, T: Pod, D: DevicePtrMut<T> + 'a>(
        &self,
        ranges: impl IntoIterator<Item = (&'a File, Range<u64>, &'a mut D)>,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        let mut ranges = Vec::from_iter(ranges);
        for (index, (_, bytes, dst)) in ranges.iter().enumerate() {
            check_buffer::<T>(bytes, dst.len()).map_err(|error| match error {
                Error::Invalid { problem, .. } => {
                    Error::invalid(format!("in range {index}, {problem}"))
                }
                error => error.in_range(index, index),
            })?;
        }
        ranges.sort_by_key(|(file, bytes, _)| (ptr::from_ref(*file), bytes.start));
        for of_one_file in ranges.chunk_by(|first, second| ptr::eq(first.0, second.0)) {
            let furthest = of_one_file.iter().max_by_key(|(_, bytes, _)| bytes.end);
            furthest.map_or(Ok(()), |&(file, ref bytes, _)| check_file(file.into(), bytes))?;
        }
        let total = ranges.iter().map(|(_, bytes, _)| bytes.end - bytes.start).sum::<u64>();
        let ranges = ranges.into_iter().map(|(file, bytes, dst)| Ok((file.into(), bytes, dst)));
        self.upload_each(ranges, total as usize, stream, |_| Ok(()))
    }

    /// Uploads ranges of `total` bytes in all. Each is asked for only when its turn is near, so the
    /// caller can allocate meanwhile. `progress` gets the length of each piece as it is queued.
    pub(crate) fn upload_each<'a, T: Pod, D: DevicePtrMut<T> + 'a>(
        &self,
        mut ranges: impl Iterator<Item = Result<(Named<'a>, Range<u64>, &'a mut D)>>,
        total: usize,
        stream: &Arc<CudaStream>,
        progress: impl FnMut(usize) -> Result<()>,
    ) -> Result<()> {
        let mut submission = Submission::open(stream)?;
        if total == 0 {
            return ranges.try_for_each(|range| range.map(drop));
        }
        let extents = ranges.map(|range| {
            let (file, bytes, dst) = range?;
            check_buffer::<T>(&bytes, dst.len())?;
            Ok(Extent { file, bytes, device: submission.write(dst)? })
        });
        // SAFETY: each extent fits a buffer of its own, which the submission has taken.
        unsafe { upload(Ring::new(self, total)?, extents, stream, progress) }
    }

    /// Writes all of `src` to a file, from `offset` on. It blocks until the last write has returned,
    /// and leaves the rest of the file as it was. As with any write, [`File::sync_all`] makes it last.
    ///
    /// The bytes pass through a few leases, so any size fits through any pool. A file from
    /// [`create_direct`](crate::create_direct) works at any offset and length.
    ///
    /// # Errors
    ///
    /// [`Error::File`] if the disk is full or the file cannot be written. All bytes before its offset
    /// were written. [`Error::Invalid`] for a file that appends, which ignores offsets.
    pub fn download_file<T: Pod, D: DevicePtr<T>>(
        &self,
        src: &D,
        file: &File,
        offset: u64,
        stream: &Arc<CudaStream>,
    ) -> Result<()> {
        self.download_each(&[src], file.into(), offset, stream, |_| ())
    }

    /// Writes the buffers one after the other. `written` gets each range of the file, in order, once it
    /// is written.
    pub(crate) fn download_each<T: Pod, D: DevicePtr<T>>(
        &self,
        buffers: &[&D],
        file: Named<'_>,
        offset: u64,
        stream: &Arc<CudaStream>,
        written: impl Fn(Range<u64>) + Sync,
    ) -> Result<()> {
        let total: usize = buffers.iter().map(|src| src.num_bytes()).sum();
        if offset.checked_add(total as u64).is_none_or(|end| end > i64::MAX as u64) {
            return Err(Error::invalid(format!(
                "no file has room for {total} bytes at offset {offset}"
            )));
        }
        if os::file::appends(file.file).map_err(|cause| file.error("write", offset, cause))? {
            return Err(Error::invalid(
                "the file was opened to append, so it ignores offsets; open it to write",
            ));
        }
        let (mut submission, mut end) = (Submission::open(stream)?, offset);
        if total == 0 {
            return Ok(());
        }
        let extents = buffers.iter().map(|&src| {
            let start = end;
            end += src.num_bytes() as u64;
            Ok(Extent { file, bytes: start..end, device: submission.read(src)? })
        });
        // Writes to one file take turns in the kernel, so more threads would gain nothing.
        let ring = Ring::without_workers(self, span(&(offset..offset + total as u64)))?;
        let pieces = pieces::cut(extents, ring.piece);
        let write = |piece: &mut Piece<'_>, lease: &mut [u8]| {
            piece.windows.iter().try_for_each(|window| {
                let Range { start, end } = window.bytes;
                window.file.write(start, &lease[window.place(start)..window.place(end)])?;
                written(start..end);
                Ok(())
            })
        };
        // SAFETY: the pieces were cut for this ring, and each extent is a whole buffer that the
        // submission has taken.
        ring.run(Direction::Down, stream, pieces, write, |piece, launch| unsafe {
            piece.queue(Direction::Down, launch)
        })
    }
}

/// # Safety
///
/// Each extent lies in a buffer that an open submission on `stream` has taken for writing, and no
/// two overlap.
unsafe fn upload<'a>(
    ring: Ring,
    extents: impl Iterator<Item = Result<Extent<'a>>>,
    stream: &Arc<CudaStream>,
    mut progress: impl FnMut(usize) -> Result<()>,
) -> Result<()> {
    let pieces = pieces::cut(extents, ring.piece);
    let read = |piece: &mut Piece<'_>, lease: &mut [u8]| {
        piece.windows.iter().try_for_each(|window| {
            let (first, pages) = (window.first_page(), &mut lease[window.pages()]);
            window.file.read(first, pages, (window.bytes.end - first) as usize, window.extent_end)
        })
    };
    ring.run(Direction::Up, stream, pieces, read, |piece, launch| {
        // SAFETY: the pieces were cut for this ring, and the caller answers for the extents.
        unsafe { piece.queue(Direction::Up, launch) }.and_then(|()| progress(piece.len()))
    })
}

/// For one piece, a ring of ordinary memory would cost more than the copy.
///
/// # Safety
///
/// The extent lies in a buffer that the submission has taken for writing.
unsafe fn upload_without_ring(extent: Extent<'_>, submission: &Submission<'_>) -> Result<()> {
    let (Range { start, end }, span) = (extent.bytes.clone(), span(&extent.bytes));
    let (mut buffer, len) = (Vec::new(), span.next_multiple_of(PAGE));
    let failed = |error| Error::out_of_memory("allocating a buffer for a file", len, error);
    buffer.try_reserve_exact(len + PAGE).map_err(failed)?;
    buffer.resize(len + PAGE, 0);
    // Direct reads need whole, aligned pages.
    let skipped = buffer.as_ptr().addr().wrapping_neg() % PAGE;
    let pages = &mut buffer[skipped..][..len];
    extent.file.read(end - span as u64, pages, span, end)?;
    let bytes = &pages[start as usize % PAGE..span];
    let rows = Rows::one(bytes.as_ptr().expose_provenance(), extent.device, bytes.len());
    // SAFETY: the caller answers for the device's side, and `buffer` outlives the wait for the copy.
    unsafe { submission.copy_and_wait(Direction::Up, rows) }
}

/// The length of a range, counted from the start of its first page.
fn span(bytes: &Range<u64>) -> usize {
    (bytes.end - bytes.start + bytes.start % PAGE as u64) as usize
}

/// Fails unless the bytes are whole elements, and no more than `len` of them.
fn check_buffer<T>(&Range { start, end }: &Range<u64>, len: usize) -> Result<()> {
    let size = size_of::<T>();
    let total = (end.checked_sub(start).and_then(|total| usize::try_from(total).ok()))
        .filter(|total| total.is_multiple_of(size) && end <= i64::MAX as u64)
        .ok_or_else(|| {
            Error::invalid(format!(
                "bytes {start}..{end} are not whole elements of {size} bytes in a file"
            ))
        })?;
    Error::check_len("device buffer", len, total.checked_div(size).unwrap_or(0))
}

fn check_file(file: Named<'_>, bytes: &Range<u64>) -> Result<()> {
    let metadata = file.file.metadata().map_err(|cause| file.error("read", bytes.start, cause))?;
    match metadata.is_file() && metadata.len() < bytes.end {
        true => Err(file.too_short(metadata.len(), bytes.end)),
        false => Ok(()),
    }
}
