//! Staged copies for callers in other languages, who know memory by address and streams by handle.

use std::{ffi::c_void, slice, sync::Arc};

use cudarc::driver::{CudaContext, sys::CUstream};

use super::slices::ring_for;
use crate::base::{
    error::{Error, Result},
    os,
};
use crate::cuda::{
    Direction, Rows,
    flight::direct,
    order::{DeviceSpan, Submission, borrow_stream},
};
use crate::pools::host::Pool;

/// A copy between ordinary memory and a GPU, where another library owns both sides and the stream.
///
/// ```no_run
/// # let (on_device, stream) = (0, std::ptr::null_mut());
/// # let ctx = pinpool::context(0)?;
/// # let pool = pinpool::Pool::new(&ctx)?;
/// let mut data = vec![7_u8; 64 << 20];
/// let (host, bytes) = (data.as_mut_ptr().cast(), data.len());
/// let copy = pinpool::RawCopy { host, on_device, bytes, stream, is_upload: true };
/// // SAFETY: `on_device` has room for the data, and is used only on `stream`, which is of `ctx`.
/// unsafe { copy.run(&pool, &ctx) }?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[repr(C)]
pub struct RawCopy {
    /// The first byte on the host.
    pub host: *mut c_void,
    /// The first byte on the GPU.
    pub on_device: u64,
    /// How many bytes to copy.
    pub bytes: usize,
    /// The copy follows all that is queued on this stream.
    pub stream: CUstream,
    /// Whether the bytes go to the GPU.
    pub is_upload: bool,
}

impl RawCopy {
    /// Whether [`run`](Self::run) would be faster than the driver now. It would not be if the host's
    /// side is pinned, if the pool is full, or where [`Pool::upload_slice`] leaves a copy to the driver.
    /// It is also false on a capturing stream.
    ///
    /// # Safety
    ///
    /// The stream is one of `context`'s, or a default stream, during this call.
    pub unsafe fn is_worth_staging(&self, pool: &Pool, context: &Arc<CudaContext>) -> bool {
        let ask = || {
            // Copies of pinned memory are the commonest, so they are told apart first.
            if !direct::is_pageable(self.host.addr(), context)? {
                return Ok(false);
            }
            // SAFETY: the caller keeps the stream for this call.
            Submission::open(&unsafe { borrow_stream(context, self.stream) }?)?;
            Ok::<_, Error>(ring_for(pool, context, self.bytes, self.direction())?.is_some())
        };
        ask().unwrap_or(false)
    }

    /// Makes the copy through `pool`, as [`Pool::upload_slice`] does, and blocks until it has ended.
    /// A large download asks for huge pages on the host, since filling new memory is otherwise bound by page faults.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] if either side is not the memory that it should be, and [`Error::Capturing`].
    ///
    /// # Safety
    ///
    /// The stream is one of `context`'s, or a default stream, and both sides are `bytes` long. All three
    /// stay valid during this call. Any other use of either side has ended or is queued on the stream.
    pub unsafe fn run(&self, pool: &Pool, context: &Arc<CudaContext>) -> Result<()> {
        // SAFETY: the caller keeps the stream for this call.
        let (stream, bytes) = (unsafe { borrow_stream(context, self.stream) }?, self.bytes);
        if bytes == 0 {
            return Ok(());
        }
        let rows = Rows::one(self.host.expose_provenance(), self.on_device, bytes);
        let is_pageable = direct::check_sides(self.host.addr(), self.on_device, bytes, context)?;
        if !is_pageable {
            // Work on the stream can be using such memory, and the workers would not wait for it.
            // SAFETY: the caller keeps both sides, and orders their other uses on this stream.
            return unsafe { Submission::open(&stream)?.copy_and_wait(self.direction(), rows) };
        }
        // SAFETY: the caller keeps both sides, and nothing else uses the host's from here on. Its bytes
        // are only ever copied, so it does not matter if C has left them unset.
        unsafe {
            let mut span = DeviceSpan::<u8>::from_raw_parts(self.on_device, bytes, &stream);
            if self.is_upload {
                pool.upload_slice(
                    slice::from_raw_parts(self.host.cast(), bytes),
                    &mut span,
                    &stream,
                )
            } else {
                os::memory::prefer_huge_pages(self.host.addr()..self.host.addr() + bytes);
                pool.download_slice(
                    &span,
                    slice::from_raw_parts_mut(self.host.cast(), bytes),
                    &stream,
                )
            }
        }
    }

    fn direction(&self) -> Direction {
        if self.is_upload { Direction::Up } else { Direction::Down }
    }
}
