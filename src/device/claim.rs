//! Ownership of one device block, with no element type.

use std::{
    mem::{self, ManuallyDrop},
    sync::Arc,
};

use cudarc::driver::{CudaStream, DriverError, SyncOnDrop, sys::CUresult};
use parking_lot::Mutex;

use super::{
    Core,
    fence::Recorder,
    tier::Idle,
    uses::{Access, Retired, Uses},
};
use crate::{
    carve::Block,
    driver::{Kept, StreamId},
};

/// Ends the pool when the last handle and lease are gone.
pub(super) struct Owner {
    pub(super) core: Arc<Core>,
    pub(super) recorder: Arc<Recorder>,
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

/// A share in the owner. There is one for each shard, on a line of its own, so that leases on
/// different streams count their references apart.
#[repr(align(128))]
pub(super) struct Share(pub(super) Arc<Owner>);

pub(super) struct Claim {
    /// `None` for an empty lease.
    pub(super) block: Option<Block>,
    pub(super) rounding: usize,
    pub(super) uses: Mutex<ManuallyDrop<Box<Uses>>>,
    pub(super) stream: Kept<CudaStream>,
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
        let Owner { core, recorder } = self.owner();
        let park = |code| {
            stream.context().record_err::<()>(Err(DriverError(code)));
            SyncOnDrop::Sync(None)
        };
        if core.process.forked() {
            return park(CUresult::CUDA_ERROR_NOT_INITIALIZED);
        }
        let mut uses = self.uses.lock();
        uses.expect_guard(recorder);
        match uses.begin(recorder, stream, access).map(|fence| fence.map(Arc::as_ptr)) {
            // SAFETY: `uses` keeps the fence for as long as the lease is borrowed.
            Ok(Some(fence)) => unsafe { &*fence }.guard(stream),
            Ok(None) if matches!(StreamId::unless_capturing(stream), Ok(None)) => {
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
        let Owner { core, recorder } = self.owner();
        if core.process.forked() {
            return mem::forget(uses);
        }
        let Some(block) = self.block else { return };
        uses.end(recorder, &self.stream, self.home);
        let mut shard = core.tier.shard(self.home);
        shard.rounding -= self.rounding;
        if let Some(idle) = core.cache(&mut shard, self.home, Idle { block, uses }) {
            drop(shard);
            core.uncache(vec![idle], None);
        }
    }
}
