//! The guard that a host pool hands out.

use std::{
    alloc::Layout,
    borrow::{Borrow, BorrowMut},
    fmt,
    marker::PhantomData,
    ops::{Deref, DerefMut},
    ptr, slice,
    sync::Arc,
};

use bytemuck::Pod;
use cudarc::driver::{CudaContext, CudaStream};

use super::claim::Claim;
use crate::base::error::{Error, Result};
use crate::cuda::{
    driver::{
        Event, Fault,
        copy::{self, Direction},
    },
    flight::{
        self, Exclusive, HostBuffer, InFlight, Owned, Tables, download_methods, host_slice,
        upload_methods,
    },
    order::Marker,
};
use crate::heap::{carve::PAGE, source::Source};

/// A buffer of `T` from a [`Pool`](crate::Pool). It derefs to `[T]`, and goes back when dropped.
///
/// **A new lease is not cleared**: it holds zeros or an earlier lease's data. It may outlive its
/// pool, and be dropped on any thread. A forked child must not touch a lease that it inherited.
///
/// The block is aligned to `T`, to 64 bytes at least, to 256 bytes from 4 KiB up, and to 4 KiB
/// when its length in bytes is a multiple of 4 KiB. That is the length that was leased:
/// [`truncate`](Self::truncate) never moves a lease, so it gains no alignment.
///
/// # With cudarc's own copies
///
/// `stream.memcpy_htod(&lease, ..)` and `memcpy_dtoh` work, and wait for the stream. **Never pass
/// them a bare slice** such as `&lease[..n]`: cudarc does not wait for slices, so on pinned memory
/// it returns with the copy still running. Use [`upload_range`](Self::upload_range) instead.
/// Nor use them on a stream that is capturing a graph, since their wait ruins the capture.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let mut lease = pool.lease::<u16>(4)?;
/// lease.copy_from_slice(&[1, 2, 3, 4]);
/// assert_eq!(lease.iter().sum::<u16>(), 10);
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct Lease<T: Pod> {
    pub(super) claim: Claim,
    len: usize,
    /// `Pod` values can be made from bytes on any thread, so `T` need not be `Send` or `Sync`.
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> Lease<T> {
    /// # Safety
    ///
    /// The claim's address is aligned for `T`, with room for `len` of them.
    #[inline(always)]
    pub(super) unsafe fn new(claim: Claim, len: usize) -> Lease<T> {
        Lease { claim, len, element: PhantomData }
    }

    /// Shortens the lease to at most `len` elements, as after a short read. It keeps its block,
    /// and with it the alignment of the length that was leased, whatever the new length is.
    /// [`shrink_to_fit`](Self::shrink_to_fit) gives the rest back.
    pub fn truncate(&mut self, len: usize) {
        self.len = self.len.min(len);
    }

    /// Gives the memory beyond the lease's length back to the pool. It never pins and never waits.
    ///
    /// A lease that fills half of its block or less may move to a smaller one, so that the block
    /// is whole for the next lease of its size. It is then aligned as a new lease of its length is.
    ///
    /// ```
    /// # let pool = pinpool::Pool::builder().limit(64 * pinpool::MIB).build_unpinned()?;
    /// let mut image = pool.lease::<u8>(16 * pinpool::MIB)?; // the most that it could take
    /// image.truncate(100_000);
    /// image.shrink_to_fit();
    /// assert_eq!(pool.stats().leased, 102_400);
    /// # Ok::<(), pinpool::Error>(())
    /// ```
    pub fn shrink_to_fit(&mut self) {
        let (bytes, capacity) = (self.len * size_of::<T>(), self.claim.capacity());
        if bytes == 0 {
            self.claim = Claim::empty(align_of::<T>());
            return;
        }
        // Shrinking in place would split the block for nothing, unless a free run follows it. Then
        // the tail joins that run, and the next lease of this size fits there.
        let spoils_block = || self.claim.reach().is_none_or(|reach| reach - bytes < capacity);
        let smaller = (bytes <= capacity / 2 && spoils_block())
            .then(|| self.claim.sibling(Layout::new::<T>(), self.len));
        match smaller.flatten().filter(|claim| claim.capacity() < capacity) {
            Some(claim) => {
                // SAFETY: the claim was made for this many of `T`.
                let mut moved = unsafe { Lease::new(claim, self.len) };
                moved.copy_from_slice(self);
                *self = moved;
            }
            None if bytes.next_multiple_of(PAGE) < capacity => _ = self.claim.resize(bytes),
            None => {}
        }
    }

    /// Reinterprets the bytes as another type.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`], with the lease in it, if the bytes are not a whole number of `U` or
    /// are not aligned for it.
    pub fn cast<U: Pod>(self) -> Result<Lease<U>> {
        if self.claim.is_empty() {
            let len = if size_of::<U>() == 0 { self.len } else { 0 };
            // SAFETY: the lease has no bytes, and the empty claim is aligned as asked.
            return Ok(unsafe { Lease::new(Claim::empty(align_of::<U>()), len) });
        }
        match bytemuck::try_cast_slice::<T, U>(&self).map(<[U]>::len) {
            // SAFETY: bytemuck has checked the alignment and worked out the length.
            Ok(len) => Ok(unsafe { Lease::new(self.claim, len) }),
            Err(_) => Err(Error::invalid(format!(
                "{} bytes at {:p} cannot be cast to `{}`, whose size is {} and alignment {}; \
                 truncate the lease, or lease that type",
                size_of_val(&*self),
                self.as_ptr(),
                std::any::type_name::<U>(),
                size_of::<U>(),
                align_of::<U>(),
            ))
            .with_buffer(self)),
        }
    }

    /// Readies the memory for work in this context, for a flight that has an event of its own.
    pub(crate) fn admit(&self, context: &CudaContext) -> Result<()> {
        self.claim.admit(context)
    }

    /// Whether the byte before the lease is in another chunk, or in none. No one copy can hold both.
    pub(crate) fn starts_chunk(&self) -> bool {
        self.claim.starts_chunk()
    }

    pub(crate) fn is_unpinned(&self) -> bool {
        !self.claim.is_empty() && self.claim.source().is_none()
    }

    upload_methods!();
    download_methods!();

    /// Moves a [managed](Source::Managed) lease's pages to the stream's device, ahead of use.
    pub fn prefetch_to_device(self, stream: &Arc<CudaStream>) -> Result<InFlight<Self>> {
        self.prefetch(Direction::Up, stream)
    }

    /// Moves a [managed](Source::Managed) lease's pages to the host, ahead of use.
    pub fn prefetch_to_host(self, stream: &Arc<CudaStream>) -> Result<InFlight<Self>> {
        self.prefetch(Direction::Down, stream)
    }

    fn prefetch(self, direction: Direction, stream: &Arc<CudaStream>) -> Result<InFlight<Self>> {
        let (bytes, managed) = (size_of_val(&*self), self.is_managed());
        flight::launch(self, stream, |launch| match bytes {
            0 => Ok(()),
            _ if managed => {
                let (addr, scope) = (launch.extent().0, &launch.submission.scope);
                // SAFETY: the range is the lease's, which the flight owns from here on.
                Ok(unsafe { copy::prefetch(direction, addr, bytes, stream.into(), scope) }?)
            }
            _ => Err(Error::unsupported("only a lease from Source::Managed can be prefetched")),
        })
    }
}

impl Lease<u8> {
    pub(crate) fn empty() -> Lease<u8> {
        // SAFETY: it has no elements.
        unsafe { Lease::new(Claim::empty(1), 0) }
    }

    /// Changes the length with no move, and says whether there was room. New bytes are not cleared.
    pub(super) fn resize_in_place(&mut self, len: usize) -> Result<bool> {
        let resized = self.claim.reach().is_some() && self.claim.resize(len)?;
        if resized {
            self.len = len;
        }
        Ok(resized)
    }
}

impl<T: Pod> Deref for Lease<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        // SAFETY: the claim owns these bytes, and no work is queued on a lease that can be
        // reached. Every chunk was initialised, and any bytes are a valid `Pod`.
        unsafe { slice::from_raw_parts(ptr::with_exposed_provenance(self.claim.addr()), self.len) }
    }
}

impl<T: Pod> DerefMut for Lease<T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut [T] {
        let start = ptr::with_exposed_provenance_mut(self.claim.addr());
        // SAFETY: as for `deref`, and the lease is borrowed exclusively.
        unsafe { slice::from_raw_parts_mut(start, self.len) }
    }
}

impl<T: Pod> HostBuffer for Lease<T> {
    type Item = T;

    fn is_managed(&self) -> bool {
        self.claim.source() == Some(Source::Managed)
    }

    #[inline]
    fn extent(&self) -> (usize, usize) {
        (self.claim.addr(), self.len)
    }

    fn tables(&self) -> Option<&dyn Tables> {
        Some(self.claim.tables()?)
    }

    fn device_address(&self, _: &CudaContext) -> Option<u64> {
        self.claim.is_mapped().then(|| self.claim.addr() as u64)
    }
}

impl<T: Pod> Owned for Lease<T> {
    fn elements(&self) -> usize {
        self.len
    }

    #[inline]
    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>> {
        self.claim.prepare(context)
    }

    #[inline]
    fn work_queued(&self) {
        self.claim.count_in_flight(true);
    }

    fn work_ended(&self, event: Arc<Event>) {
        self.claim.count_in_flight(false);
        self.claim.recycle(event);
    }

    #[inline]
    fn abandon(self, marker: Marker) {
        self.claim.count_in_flight(false);
        self.claim.drop_after(marker, Vec::new());
    }

    fn lose(self, fault: Fault) {
        self.claim.count_in_flight(false);
        self.claim.write_off(fault);
    }
}

// SAFETY: a lease is the one owner of its block, and pool memory is writable.
unsafe impl<T: Pod> Exclusive for Lease<T> {}

host_slice!(Lease<T>);

impl<T: Pod> AsRef<[T]> for Lease<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> AsMut<[T]> for Lease<T> {
    fn as_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<T: Pod> Borrow<[T]> for Lease<T> {
    fn borrow(&self) -> &[T] {
        self
    }
}

impl<T: Pod> BorrowMut<[T]> for Lease<T> {
    fn borrow_mut(&mut self) -> &mut [T] {
        self
    }
}

impl<'a, T: Pod> IntoIterator for &'a Lease<T> {
    type Item = &'a T;
    type IntoIter = slice::Iter<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter()
    }
}

impl<'a, T: Pod> IntoIterator for &'a mut Lease<T> {
    type Item = &'a mut T;
    type IntoIter = slice::IterMut<'a, T>;

    fn into_iter(self) -> Self::IntoIter {
        self.iter_mut()
    }
}

/// Shows the address and the length, never the elements.
impl<T: Pod> fmt::Debug for Lease<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Lease").field("ptr", &self.as_ptr()).field("len", &self.len).finish()
    }
}
