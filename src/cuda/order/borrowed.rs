//! Streams and device memory that another library owns, in the forms that every copy takes.

use std::{marker::PhantomData, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{
    CudaContext, CudaStream, DevicePtr, DevicePtrMut, DeviceSlice, SyncOnDrop, sys::CUstream,
};

use super::alias;
use crate::base::error::{Error, Result};

/// Another library's stream, such as PyTorch's, for any call that takes one. Dropping the result does
/// not destroy the stream. [`DeviceSpan`] has an example.
///
/// # Errors
///
/// [`Error::Unsupported`] for any but a default stream, if the program uses a cudarc before 0.19.10.
///
/// # Safety
///
/// `handle` is a stream of `context`, or a default stream. It is not destroyed while the result or a
/// clone of it is in use, or while a [`DevicePool`](crate::DevicePool) that has leased on it exists.
pub unsafe fn borrow_stream(
    context: &Arc<CudaContext>,
    handle: CUstream,
) -> Result<Arc<CudaStream>> {
    // SAFETY: the handle is of this context, and the caller keeps it valid.
    unsafe { alias::of(context, handle) }.ok_or_else(|| {
        Error::unsupported("borrowing another library's stream needs cudarc 0.19.10 or later")
    })
}

/// Device memory that another library owns, such as a PyTorch tensor's. It goes wherever a copy takes
/// a device buffer, and owns nothing.
///
/// The pool's copies on any other stream follow all that is queued on the span's own stream, and that
/// stream then waits for them.
///
/// ```no_run
/// # let (handle, address) = (std::ptr::null_mut(), 0);
/// # let ctx = pinpool::context(0)?;
/// # let pool = pinpool::Pool::new(&ctx)?;
/// // SAFETY: `handle` and `address` are the other library's stream and its 1,024 floats, which it keeps.
/// let stream = unsafe { pinpool::borrow_stream(&ctx, handle) }?;
/// let mut tensor = unsafe { pinpool::DeviceSpan::<f32>::from_raw_parts(address, 1024, &stream) };
/// pool.upload_slice(&[1.5; 1024], &mut tensor, &stream)?;
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Debug)]
pub struct DeviceSpan<T: Pod> {
    address: u64,
    len: usize,
    stream: Arc<CudaStream>,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> DeviceSpan<T> {
    /// Names `len` elements at `address`, whose owner uses and frees them in the order of `stream`.
    ///
    /// # Safety
    ///
    /// They are device memory of the stream's context, and stay valid until all work that is queued
    /// through this span has ended. Every other use of them is ordered with `stream`. So is any call of
    /// cudarc's own that is given the span, since cudarc adds no order for it.
    pub unsafe fn from_raw_parts(address: u64, len: usize, stream: &Arc<CudaStream>) -> Self {
        DeviceSpan { address, len, stream: Arc::clone(stream), element: PhantomData }
    }
}

impl<T: Pod> DeviceSlice<T> for DeviceSpan<T> {
    fn len(&self) -> usize {
        self.len
    }

    fn stream(&self) -> &Arc<CudaStream> {
        &self.stream
    }
}

impl<T: Pod> DevicePtr<T> for DeviceSpan<T> {
    fn device_ptr<'a>(&'a self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Sync(None))
    }
}

impl<T: Pod> DevicePtrMut<T> for DeviceSpan<T> {
    fn device_ptr_mut<'a>(&'a mut self, _: &'a CudaStream) -> (u64, SyncOnDrop<'a>) {
        (self.address, SyncOnDrop::Sync(None))
    }
}
