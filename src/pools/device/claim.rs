//! Ownership of one device block, with no element type.

use std::{
    mem::{self, ManuallyDrop},
    ptr,
    sync::Arc,
};

use cudarc::driver::{CudaStream, DriverError, SyncOnDrop, sys::CUresult};
use parking_lot::Mutex;

use super::{
    Core,
    tier::{DeviceBlock, lifetime_of},
    uses::{Retired, Uses},
};
use crate::cuda::{
    driver::{RestoreContextOnDrop, StreamId, StreamState},
    flight::direct::Reading,
    order::{Access, Pending, Recorder},
};
use crate::heap::carve::Block;

/// Ends the pool when the last handle and lease are gone.
pub(super) struct Owner {
    pub(super) core: Arc<Core>,
    pub(super) recorder: Arc<Recorder>,
    /// Copies from cudarc's slices into leases.
    readings: Mutex<Pending<Reading>>,
}

impl Owner {
    pub(super) fn new(core: Arc<Core>, recorder: Arc<Recorder>) -> Owner {
        Owner { core, recorder, readings: Mutex::default() }
    }

    /// Keeps `reading` until its copy has ended. The pool's own end waits for all such copies.
    pub(super) fn keep(&self, reading: Reading) {
        let mut readings = self.readings.lock();
        if readings.is_crowded() {
            readings.prune(Reading::is_done);
        }
        readings.of_mut(Access::Read).push(reading);
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if self.core.process.forked() {
            return mem::forget((Arc::clone(&self.core), Arc::clone(&self.recorder)));
        }
        self.core.tier.captured.lock().clear();
        self.core.tear_down();
    }
}

/// A reference to the owner. Each shard has its own, on its own cache line, so that leases on
/// different streams do not all update one reference count.
#[repr(align(128))]
pub(super) struct Share(pub(super) Arc<Owner>);

pub(super) struct Claim {
    /// `None` for an empty lease.
    pub(super) block: Option<Block>,
    pub(super) rounding: usize,
    pub(super) uses: Mutex<ManuallyDrop<Box<Uses>>>,
    pub(super) stream: RestoreContextOnDrop<CudaStream>,
    pub(super) home: StreamId,
    pub(super) share: Arc<Share>,
}

impl Claim {
    #[inline]
    pub(super) fn owner(&self) -> &Owner {
        &self.share.0
    }

    /// Begins a use on behalf of cudarc's `DevicePtr` and `DevicePtrMut`, which cannot fail. An
    /// error is parked in the stream's context instead, as cudarc does with its own.
    pub(super) fn guard<'a>(&'a self, stream: &'a CudaStream, access: Access) -> SyncOnDrop<'a> {
        let Owner { core, recorder, .. } = self.owner();
        let park = |code| {
            stream.context().record_err::<()>(Err(DriverError(code)));
            SyncOnDrop::Sync(None)
        };
        if core.process.forked() {
            return park(CUresult::CUDA_ERROR_NOT_INITIALIZED);
        }
        let mut uses = self.uses.lock();
        uses.expect_guard(recorder);
        match uses.begin(recorder, stream, access).map(|fence| fence.map(|fence| fence.stream)) {
            Ok(Some(id)) => {
                let fence = ptr::from_ref(uses.current.add_guard(access, id));
                // SAFETY: the fence is on the heap, and a lent one is kept until the guard is known
                // to be gone: it was handed back, or its borrow of the lease or the stream ended.
                unsafe { &*fence }.guard(stream)
            }
            Ok(None) if matches!(StreamState::of(stream), Ok(StreamState::Capturing)) => {
                SyncOnDrop::Sync(None)
            }
            // No event of ours can be recorded in another context.
            Ok(None) => SyncOnDrop::sync_stream(stream),
            Err(fault) => {
                tracing::error!(%fault, "cannot order a use of a device lease");
                uses.retired = Some(Retired::Lost(Some(fault)));
                park(CUresult::CUDA_ERROR_UNKNOWN)
            }
        }
    }
}

impl Drop for Claim {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        let mut uses = unsafe { ManuallyDrop::take(self.uses.get_mut()) };
        let Owner { core, recorder, .. } = self.owner();
        if core.process.forked() {
            return mem::forget(uses);
        }
        let Some(block) = self.block else { return };
        uses.end(recorder, &self.stream, self.home);
        let mut shard = core.tier.shard(self.home);
        shard.rounding -= self.rounding;
        let lifetime = || lifetime_of(&self.stream);
        if let Some(entry) =
            core.cache(&mut shard, self.home, lifetime, DeviceBlock { block, uses })
        {
            drop(shard);
            core.uncache(vec![entry], None);
        }
    }
}
