//! Naming a stream through another context object, in each version of cudarc.
//!
//! | cudarc | A guard records | A created stream can have an alias |
//! |---|---|---|
//! | 0.19.8 | always | no |
//! | 0.19.9 | while its stream's object is tracking | no |
//! | 0.19.10 | while its stream's object is tracking | yes |
//!
//! A library cannot `cfg` on a dependency's version, so the differences are found here.

use std::{mem, sync::Arc};

use cudarc::driver::{
    CudaContext, CudaStream, DriverError, SyncOnDrop,
    sys::{CUresult, CUstream},
};

use crate::cuda::driver::Fault;

/// Drops a second object for a context. Only a primary context counts its owners, so for any other
/// an ordinary drop would destroy the context.
pub(super) fn drop_without_destroying(tracker: Arc<CudaContext>) {
    if !tracker.is_primary() {
        mem::forget(Arc::try_unwrap(tracker));
    }
}

/// Stands in for a method that cudarc has only since 0.19.10. Its own takes precedence.
#[allow(dead_code, reason = "it is used only with an older cudarc")]
trait Fallback {
    /// # Safety
    ///
    /// It asks nothing, and is `unsafe` only to match cudarc's.
    unsafe fn wrap_borrowed_stream(
        tracker: &Arc<Self>,
        handle: CUstream,
    ) -> Option<Arc<CudaStream>>;
}

impl Fallback for CudaContext {
    unsafe fn wrap_borrowed_stream(
        tracker: &Arc<Self>,
        handle: CUstream,
    ) -> Option<Arc<CudaStream>> {
        let defaults = [tracker.default_stream(), tracker.per_thread_stream()];
        defaults.into_iter().find(|stream| stream.cu_stream() == handle)
    }
}

/// `handle` as a stream of `tracker`, if this cudarc can make one.
///
/// # Safety
///
/// Both are of one driver context, and the alias is used only while the handle is valid.
pub(super) unsafe fn of(tracker: &Arc<CudaContext>, handle: CUstream) -> Option<Arc<CudaStream>> {
    // SAFETY: the handle is of the tracker's context, and valid whenever the alias is used. Dropping
    // the alias does not touch it.
    unsafe { CudaContext::wrap_borrowed_stream(tracker, handle) }.into()
}

/// Whether guards record even on a stream whose object is not tracking. `stream` is a created
/// stream of `tracker`, which no other thread has yet.
pub(super) fn always_records(
    tracker: &Arc<CudaContext>,
    stream: &CudaStream,
) -> Result<bool, Fault> {
    // SAFETY: the stream is the tracker's own, and the alias is not used.
    if unsafe { of(tracker, stream.cu_stream()) }.is_some() {
        return Ok(false);
    }
    let event = tracker.new_event(None).map_err(|error| Fault::of("cuEventCreate", error))?;
    // SAFETY: the handles are valid while `tracker` is borrowed, and this object is dropped below
    // in a way that leaves the context alone.
    let untracked = unsafe {
        CudaContext::from_raw_context(tracker.ordinal(), tracker.cu_device(), tracker.cu_ctx())
    }
    .map_err(|error| Fault::of("opening the context again", error))?;
    // An attempt to record stops at the error parked in the event's object, before it queues
    // anything, and moves that error to the stream's object.
    tracker.record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
    drop(SyncOnDrop::Record(Some((&event, &untracked.default_stream()))));
    let attempted = tracker.check_err().is_ok();
    drop_without_destroying(untracked);
    Ok(attempted)
}
