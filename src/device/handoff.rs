//! Uploads that end in an ordinary `CudaSlice`, for libraries that must own one.

use std::{fmt, marker::PhantomData, panic, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::{CudaSlice, CudaStream, DevicePtrMut, DeviceRepr};

use crate::{
    Error, Lease, Result,
    driver::{self, Event, Scope, StreamState, memory},
};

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

impl<T: Pod + DeviceRepr> Lease<T> {
    /// Queues a copy into new device memory that cudarc allocates and will free. The host block
    /// goes back to its pool by itself when the copy ends.
    ///
    /// # Errors
    ///
    /// As for [`upload`](Self::upload), or want of device memory.
    pub fn upload_to_slice(self, stream: &Arc<CudaStream>) -> Result<PendingSlice<T>> {
        let (len, bytes) = (self.len(), size_of_val(&*self));
        let allocate = || {
            StreamState::of(stream)?.refuse_capture()?;
            let (scope, copied) =
                (Scope::relaxed(stream.context())?, Event::new(stream.context())?);
            // SAFETY: the copy below sets every element before the slice is handed over.
            let slice = unsafe { stream.alloc::<T>(len) }.map_err(|error| {
                driver::Fault::of("cuMemAllocAsync", error)
                    .allocating("allocating device memory", bytes)
            })?;
            Ok::<_, Error>((scope, copied, slice))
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
