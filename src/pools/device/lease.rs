//! The guard that a device pool hands out.

use std::{marker::PhantomData, sync::Arc};

use bytemuck::Pod;

use super::{
    claim::Claim,
    uses::Retired,
    view::{Span, readable, writable},
};
use crate::base::error::{Error, Result};
use crate::cuda::{
    driver::{Fault, StreamRef, StreamState},
    order::{Access, Fence},
};
use crate::pools::raw::RawTable;

/// Each claim, with the length of its lease in bytes.
static OUT: RawTable<(Claim, usize)> = RawTable::new();

/// Device memory from a [`DevicePool`](crate::DevicePool), aligned to 256 bytes and to `T`.
///
/// Use it on any streams of its context, in any order: each use waits on the device for earlier
/// conflicting uses, and the block's next owner waits for them all. That holds whether or not
/// cudarc is tracking events. Dropping it never blocks.
///
/// It goes wherever cudarc takes a `DevicePtr` or a `DevicePtrMut`, cuBLAS included. A kernel takes
/// it through [`read_on`](Self::read_on) or [`write_on`](Self::write_on).
///
/// # Graphs
///
/// A use on a capturing stream first waits, on the host, for the lease's earlier work. The pool
/// cannot see the graph being launched, so order those launches yourself. The block is never
/// reused, unless you call [`release_captured`](crate::DevicePool::release_captured).
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (device, stream) = (pinpool::DevicePool::new(&ctx)?, ctx.new_stream()?);
/// let mut lease = device.lease::<u8>(4, &stream)?;
/// lease.fill_bytes(7, &stream)?;
/// assert_eq!(lease.to_vec(&ctx.new_stream()?)?, [7; 4]); // the other stream waits by itself
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct DeviceLease<T: Pod> {
    claim: Claim,
    address: u64,
    len: usize,
    element: PhantomData<fn() -> T>,
}

impl<T: Pod> DeviceLease<T> {
    #[inline]
    pub(super) fn new(claim: Claim, address: u64, len: usize) -> DeviceLease<T> {
        DeviceLease { claim, address, len, element: PhantomData }
    }

    #[inline]
    pub(super) fn span(&self) -> Span<'_> {
        Span { claim: &self.claim, address: self.address, len: self.len }
    }

    pub(super) fn span_mut(&mut self) -> Span<'_> {
        if !self.claim.owner().core.process.forked() {
            self.claim.uses.get_mut().current.unshare();
        }
        self.span()
    }

    pub(crate) fn into_bytes(self) -> DeviceLease<u8> {
        DeviceLease::new(self.claim, self.address, self.len * size_of::<T>())
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    /// A fence after all that is queued on `stream` now, for leases of any pool of this context.
    pub(crate) fn fence_after(&self, stream: StreamRef<'_>) -> Result<Arc<Fence>, Fault> {
        self.claim.owner().recorder.mark(stream)?.ok_or(Fault::capturing("cuEventRecord"))
    }

    /// Makes the block's later uses follow work that was queued without the lease's knowledge.
    pub(crate) fn follow(&self, work: Result<Arc<Fence>, Fault>) {
        self.claim.uses.lock().follow_fence(work);
    }

    /// Makes a stream that may write the block wait for all earlier work on it.
    pub(crate) fn hold_back(&mut self, stream: StreamRef<'_>) -> Result<(), Fault> {
        let recorder = Arc::clone(&self.claim.owner().recorder);
        self.claim.uses.get_mut().begin(&recorder, stream, Access::Write).map(drop)
    }

    /// Gives up the guard but keeps the block, until [`from_raw`](Self::from_raw) is given this
    /// address. Work queued on the lease's own stream from now on follows all its earlier uses.
    ///
    /// # Errors
    ///
    /// [`Error::Invalid`] for an empty lease, which has no address, and [`Error::Capturing`].
    /// The lease is then [in the error](Error::take_buffer).
    pub fn into_raw(mut self) -> Result<u64> {
        let stream = Arc::clone(&*self.claim.stream);
        let mut join_uses = || {
            if self.claim.block.is_none() {
                let problem = "an empty device lease has no address; lease at least a byte";
                return Err(Error::invalid(problem));
            }
            StreamState::of(&stream)?.refuse_capture()?;
            self.write_on(&stream).map(drop)
        };
        let ready = join_uses();
        drop(stream);
        if let Err(error) = ready {
            return Err(error.with_buffer(self));
        }
        OUT.insert(self.address as usize, (self.claim, self.len * size_of::<T>()));
        Ok(self.address)
    }

    /// Takes back a lease from any device pool by its address alone. Its later uses follow all
    /// that is queued on its own stream now. Its length is as many `T` as fit in its bytes.
    ///
    /// # Errors
    ///
    /// [`Error::UnknownPointer`] for an address that is null, foreign or already taken back, and
    /// [`Error::Invalid`] for one not aligned for `T`, or on the wrong thread (see below).
    ///
    /// # Safety
    ///
    /// The caller owns the address, and every use of it has ended or is ordered before the end of
    /// the stream that it was leased on. For a per-thread stream, that needs the same thread.
    pub unsafe fn from_raw(address: u64) -> Result<DeviceLease<T>> {
        let (mut claim, bytes) = OUT.remove(address as usize, |(claim, _)| {
            if !address.is_multiple_of(align_of::<T>() as u64) {
                return Err(Error::invalid(format!("{address:#x} is not aligned to {}", align_of::<T>())));
            }
            match StreamState::of(&*claim.stream)? {
                StreamState::Running(now) if now != claim.home => Err(Error::invalid(
                    "this lease is of another thread's per-thread stream; take it back on that thread",
                )),
                StreamState::Running(_) => Ok(()),
                StreamState::Capturing => {
                    claim.uses.lock().retired.get_or_insert(Retired::Captured);
                    Ok(())
                }
            }
        })?;
        let (recorder, stream) = (Arc::clone(&claim.owner().recorder), Arc::clone(&*claim.stream));
        claim.uses.get_mut().follow(&recorder, &stream);
        Ok(DeviceLease::new(claim, address, bytes.checked_div(size_of::<T>()).unwrap_or(0)))
    }
}

readable!(DeviceLease, '_);
writable!(DeviceLease);
