//! Uploads that end in an ordinary `CudaSlice`, for libraries that must own one.

use std::{fmt, marker::PhantomData, panic, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, DeviceRepr};

use crate::base::error::{Error, Result};
use crate::cuda::driver::{self, Event, Scope, StreamState, memory};
use crate::pools::host::Lease;

/// An upload on its way into a `CudaSlice`, from [`Lease::upload_to_slice`]. Send it to the thread
/// that will use the data, and call [`into_slice`](Self::into_slice) there.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// let pending = pool.lease_from_slice(&[1.0_f32; 1024])?.upload_to_slice(&stream)?;
/// let slice = pending.into_slice(&ctx.default_stream())?;
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct PendingSlice<T> {
    /// One whole allocation of cudarc's, or 0 once it has been handed over.
    address: u64,
    len: usize,
    copied: Event,
    element: PhantomData<fn() -> T>,
}

/// # Safety
///
/// No element is read before it is set, unless any bytes are a valid `T`.
unsafe fn allocate<T: DeviceRepr>(len: usize, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>> {
    StreamState::of(stream)?.refuse_capture()?;
    let _scope = Scope::relaxed(stream.context())?;
    // SAFETY: the caller answers for the elements.
    unsafe { stream.alloc::<T>(len) }.map_err(|error| {
        let fault = driver::Fault::of("cuMemAllocAsync", error);
        fault.allocating("allocating device memory", len * size_of::<T>())
    })
}

/// A slice of cudarc's that is not cleared.
pub(crate) fn allocate_bytes(len: usize, stream: &Arc<CudaStream>) -> Result<CudaSlice<u8>> {
    // SAFETY: any byte is a valid `u8`.
    unsafe { allocate(len, stream) }
}

/// The same allocation as a slice of as many `T` as fit, on the same stream.
#[cfg(feature = "safetensors")]
pub(crate) fn retype<T: Pod>(mut slice: CudaSlice<u8>) -> Result<CudaSlice<T>> {
    let (stream, len) = (Arc::clone(slice.stream()), slice.len() / size_of::<T>());
    let (mut submission, copied) =
        (crate::cuda::order::Submission::open(&stream)?, Event::new(stream.context())?);
    submission.write(&mut slice)?;
    copied.get().record(&stream, &submission.scope)?;
    drop(submission);
    let _scope = Scope::relaxed(stream.context())?;
    PendingSlice { address: slice.leak(), len, copied, element: PhantomData }.hand_over(&stream)
}

impl<T: Pod + DeviceRepr> Lease<T> {
    /// Queues a copy into new device memory that cudarc allocates and will free. The host block
    /// goes back to its pool by itself when the copy ends.
    ///
    /// # Errors
    ///
    /// As for [`upload`](Self::upload), or want of device memory.
    pub fn upload_to_slice(self, stream: &Arc<CudaStream>) -> Result<PendingSlice<T>> {
        let len = self.len();
        let allocate = || {
            // SAFETY: the copy below sets every element before the slice is handed over.
            let slice = unsafe { allocate::<T>(len, stream) }?;
            Ok::<_, Error>((
                Scope::relaxed(stream.context())?,
                Event::new(stream.context())?,
                slice,
            ))
        };
        let (scope, copied, mut slice) = match allocate() {
            Ok(allocated) => allocated,
            Err(error) => return Err(error.with_buffer(self)),
        };
        self.upload(&mut slice, stream)?;
        copied.get().record(stream, &scope)?;
        Ok(PendingSlice { address: slice.leak(), len, copied, element: PhantomData })
    }
}

impl<T: 'static> PendingSlice<T> {
    /// Makes `stream` wait for the copy, and returns the memory as a slice of that stream. The
    /// host does not wait. For a per-thread stream, call this on the thread that will use it.
    ///
    /// # Errors
    ///
    /// [`Error::WrongContext`] or [`Error::Capturing`], with this [in it](Error::take_buffer).
    pub fn into_slice(mut self, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>> {
        self.hand_over(stream).map_err(|error| error.with_buffer(self))
    }

    fn hand_over(&mut self, stream: &Arc<CudaStream>) -> Result<CudaSlice<T>> {
        driver::same_context(self.copied.get().context, stream)?;
        StreamState::of(stream)?.refuse_capture()?;
        let scope = Scope::relaxed(stream.context())?;
        self.copied.get().hold_back(stream, &scope)?;
        stream.context().check_err()?;

        // cudarc unwraps the creation of the new slice's events.
        // SAFETY: the range is one whole allocation, which this gives up just below.
        let upgrade = || unsafe { stream.upgrade_device_ptr::<T>(self.address, self.len) };
        let mut slice = panic::catch_unwind(panic::AssertUnwindSafe(upgrade))
            .map_err(|_| Error::invalid("cudarc could not create the events of a slice"))?;
        self.address = 0;
        // If cudarc is tracking, this makes uses on yet other streams wait as well.
        drop(slice.device_ptr_mut(stream));
        Ok(slice)
    }
}

impl<T> Drop for PendingSlice<T> {
    fn drop(&mut self) {
        if self.address != 0 && driver::check_process().is_ok() {
            // SAFETY: the allocation was never handed over, so the copy is its only use.
            if let Err(fault) = unsafe { memory::free_after(self.address, self.copied.get()) } {
                tracing::warn!(%fault, "an unclaimed upload's device memory leaks");
            }
        }
    }
}

impl<T> fmt::Debug for PendingSlice<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("PendingSlice").field("len", &self.len).finish_non_exhaustive()
    }
}
