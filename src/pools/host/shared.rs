//! A read-only lease with many holders.

use std::{fmt, ops::Deref, sync::Arc};

use bytemuck::Pod;
use cudarc::driver::CudaContext;
use parking_lot::Mutex;

use super::Lease;
use crate::base::error::Result;
use crate::cuda::{
    driver::{Event, Fault},
    flight::{HostBuffer, Owned, Tables, host_slice, upload_methods},
    order::{Access, Marker, Pending, Submission},
};

/// A [`Lease`] that has become shared and read-only. Clones of it can be uploaded on several
/// streams or GPUs at once, while the CPU reads it.
///
/// The block goes back when the last clone has been dropped and the last copy has ended. Until the
/// last clone is gone, statistics count it as leased.
///
/// [With cudarc's own copies](Lease#with-cudarcs-own-copies) applies to this type too.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// let (mut first, mut second) = (stream.alloc_zeros(2)?, stream.alloc_zeros(2)?);
/// let shared = pool.lease_from_slice(&[1_u32, 2])?.into_shared();
/// shared.clone().upload(&mut first, &stream)?;
/// shared.clone().upload(&mut second, &ctx.new_stream()?)?;
/// assert_eq!(shared[1], 2); // it may be read while the copies run
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct SharedLease<T: Pod>(Arc<Inner<T>>);

struct Inner<T: Pod> {
    /// `None` only while this drops.
    lease: Option<Lease<T>>,
    abandoned: Mutex<Abandoned>,
}

/// What the block must outlast, of the copies that nobody waits for.
#[derive(Default)]
struct Abandoned {
    markers: Pending<Marker>,
    lost: Option<Fault>,
}

impl<T: Pod> Lease<T> {
    /// Makes the lease shared and read-only.
    pub fn into_shared(self) -> SharedLease<T> {
        SharedLease(Arc::new(Inner { lease: Some(self), abandoned: Mutex::default() }))
    }
}

impl<T: Pod> SharedLease<T> {
    upload_methods!();

    /// Keeps the block until all that is queued on the submission's stream has ended.
    pub(crate) fn outlast(&self, work: &Submission<'_>) -> Result<()> {
        let marker = Marker::record(self.prepare(work.stream.context())?, work)?;
        let position = marker.position;
        let follows = |old: &Marker| old.position.precedes(position);
        let earlier = self.0.abandoned.lock().markers.add(Access::Read, marker, follows);
        earlier.into_iter().for_each(|old| self.work_ended(old.event));
        Ok(())
    }

    /// Whether a forked child goes on seeing what this process writes to the block.
    pub(crate) fn is_shared_with_children(&self) -> bool {
        self.lease().claim.is_shared_with_children()
    }

    fn lease(&self) -> &Lease<T> {
        self.0.lease.as_ref().expect("present until dropped")
    }
}

impl<T: Pod> HostBuffer for SharedLease<T> {
    type Item = T;

    fn is_managed(&self) -> bool {
        self.lease().is_managed()
    }

    fn extent(&self) -> (usize, usize) {
        self.lease().extent()
    }

    fn tables(&self) -> Option<&dyn Tables> {
        self.lease().tables()
    }

    fn device_address(&self, context: &CudaContext) -> Option<u64> {
        self.lease().device_address(context)
    }
}

impl<T: Pod> Owned for SharedLease<T> {
    fn elements(&self) -> usize {
        self.extent().1
    }

    /// Also forgets copies that have ended, so that a lease that is uploaded for ever stays small.
    /// That happens here because a drop must not ask the driver.
    fn prepare(&self, context: &Arc<CudaContext>) -> Result<Arc<Event>> {
        let event = self.lease().prepare(context)?;
        let mut abandoned = self.0.abandoned.lock();
        if abandoned.markers.is_crowded() {
            let mut markers = std::mem::take(&mut abandoned.markers);
            drop(abandoned);
            let ended = markers.prune(|marker| matches!(marker.event.get().is_done(), Ok(true)));
            ended.into_iter().for_each(|marker| self.work_ended(marker.event));
            self.0.abandoned.lock().markers.merge(markers);
        }
        Ok(event)
    }

    fn work_ended(&self, event: Arc<Event>) {
        self.lease().claim.recycle(event);
    }

    fn abandon(self, marker: Marker) {
        self.0.abandoned.lock().markers.of_mut(Access::Read).push(marker);
    }

    fn lose(self, fault: Fault) {
        self.0.abandoned.lock().lost = Some(fault);
    }
}

impl<T: Pod> Drop for Inner<T> {
    fn drop(&mut self) {
        let Abandoned { markers, lost } = self.abandoned.get_mut();
        let mut markers = std::mem::take(markers.of_mut(Access::Read));
        match (self.lease.take(), *lost, markers.pop()) {
            (Some(lease), Some(fault), _) => lease.claim.write_off(fault),
            (Some(lease), None, Some(marker)) => lease.claim.drop_after(marker, markers),
            _ => {}
        }
    }
}

impl<T: Pod> Clone for SharedLease<T> {
    fn clone(&self) -> Self {
        SharedLease(Arc::clone(&self.0))
    }
}

impl<T: Pod> Deref for SharedLease<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        self.lease()
    }
}

host_slice!(SharedLease<T>, read_only: "a `SharedLease` is read-only; use a `Lease`");

impl<T: Pod> AsRef<[T]> for SharedLease<T> {
    fn as_ref(&self) -> &[T] {
        self
    }
}

impl<T: Pod> fmt::Debug for SharedLease<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedLease").field(self.lease()).finish()
    }
}
