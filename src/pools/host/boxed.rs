//! A lease of one value.

use std::{
    fmt,
    ops::{Deref, DerefMut},
    sync::Arc,
};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream, DevicePtr, HostSlice, SyncOnDrop};

use super::{Lease, Pool};
use crate::base::error::Result;
use crate::cuda::{
    driver::{Event, Fault},
    flight::{Exclusive, HostBuffer, Owned, Tables, download_methods, upload_methods},
    order::Marker,
};

/// One pinned value from a [`Pool`]. It derefs to `T`, and copies as a [`Lease`] of one element.
///
/// [With cudarc's own copies](crate::Lease#with-cudarcs-own-copies) applies to this type too.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let mut step = pool.lease_box(41_u32)?;
/// *step += 1;
/// assert_eq!(*step, 42);
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct LeaseBox<T: Pod>(Lease<T>);

impl Pool {
    /// Leases a box that holds `value`. It grows and waits as [`lease`](Self::lease) does.
    pub fn lease_box<T: Pod>(&self, value: T) -> Result<LeaseBox<T>> {
        self.lease_from_slice(&[value]).map(LeaseBox)
    }

    /// Leases a box without clearing it. It is safe to read, since any bytes are a valid `T`.
    pub fn lease_box_uninit<T: Pod>(&self) -> Result<LeaseBox<T>> {
        self.lease(1).map(LeaseBox)
    }

    /// Reads back the first element of `src`, such as a loss. It blocks until the work queued on
    /// `stream` so far has ended.
    pub fn download_value<T: Pod, D: DevicePtr<T>>(
        &self,
        src: &D,
        stream: &Arc<CudaStream>,
    ) -> Result<T> {
        let copy = self.lease_box_uninit::<T>()?.download(src, stream);
        Ok(*copy.map_err(crate::base::error::Error::without_buffer)?.wait()?)
    }
}

impl<T: Pod> LeaseBox<T> {
    upload_methods!();
    download_methods!();

    /// As [`Lease::into_raw`].
    #[must_use = "the block leaks unless this pointer is passed to `from_raw`"]
    pub fn into_raw(self) -> *mut T {
        self.0.into_raw()
    }

    /// As [`Lease::from_raw`]. A lease too short for one `T` is an error too.
    ///
    /// # Safety
    ///
    /// As for [`Lease::from_raw`].
    pub unsafe fn from_raw(pointer: *mut T) -> Result<LeaseBox<T>> {
        let mut lease = Lease::reclaim(pointer.addr(), 1)?;
        lease.truncate(1);
        Ok(LeaseBox(lease))
    }
}

/// These keep `len` and `is_empty` the array's own, even where [`HostSlice`] is imported.
impl<T, const N: usize> LeaseBox<[T; N]>
where
    [T; N]: Pod,
{
    /// The length of the array in the box.
    pub fn len(&self) -> usize {
        N
    }

    /// Whether the array in the box has no elements.
    pub fn is_empty(&self) -> bool {
        N == 0
    }
}

/// To cudarc the box is a slice of one `T`. The stream is synchronised when the copy returns.
///
/// Where this trait is imported, write `(*value).len()` to call a `len` method of your own `T`.
impl<T: Pod> HostSlice<T> for LeaseBox<T> {
    fn len(&self) -> usize {
        1
    }

    unsafe fn stream_synced_slice<'a>(
        &'a self,
        stream: &'a CudaStream,
    ) -> (&'a [T], SyncOnDrop<'a>) {
        (&self.0, SyncOnDrop::sync_stream(stream))
    }

    unsafe fn stream_synced_mut_slice<'a>(
        &'a mut self,
        stream: &'a CudaStream,
    ) -> (&'a mut [T], SyncOnDrop<'a>) {
        (&mut self.0, SyncOnDrop::sync_stream(stream))
    }
}

impl<T: Pod> From<LeaseBox<T>> for Lease<T> {
    fn from(value: LeaseBox<T>) -> Lease<T> {
        value.0
    }
}

impl<T: Pod> Deref for LeaseBox<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0[0]
    }
}

impl<T: Pod> DerefMut for LeaseBox<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0[0]
    }
}

impl<T: Pod + fmt::Debug> fmt::Debug for LeaseBox<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("LeaseBox").field(&**self).finish()
    }
}

impl<T: Pod> HostBuffer for LeaseBox<T> {
    type Item = T;

    fn is_managed(&self) -> bool {
        self.0.is_managed()
    }

    fn extent(&self) -> (usize, usize) {
        self.0.extent()
    }

    fn tables(&self) -> Option<&dyn Tables> {
        self.0.tables()
    }

    fn device_address(&self, context: &CudaContext) -> Option<u64> {
        self.0.device_address(context)
    }
}

impl<T: Pod> Owned for LeaseBox<T> {
    fn elements(&self) -> usize {
        1
    }

    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>> {
        self.0.prepare(context)
    }

    fn work_queued(&self) {
        self.0.work_queued();
    }

    fn work_ended(&self, event: Arc<Event>) {
        self.0.work_ended(event);
    }

    fn abandon(self, marker: Marker) {
        self.0.abandon(marker);
    }

    fn lose(self, fault: Fault) {
        self.0.lose(fault);
    }
}

// SAFETY: the box holds a lease, which is the one owner of its writable block.
unsafe impl<T: Pod> Exclusive for LeaseBox<T> {}
