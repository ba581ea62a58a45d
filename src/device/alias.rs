//! Naming a stream through another context object, in each version of cudarc.
//!
//! | cudarc | A guard records | A created stream can have an alias |
//! |---|---|---|
//! | 0.19.8 | always | no |
//! | 0.19.9 | while its stream's object is tracking | no |
//! | 0.19.10 | while its stream's object is tracking | yes |
//!
//! A library cannot `cfg` on a dependency's version, so the differences are found here.

use std::sync::Arc;

use cudarc::driver::{
    CudaContext, CudaStream, DriverError, SyncOnDrop,
    sys::{CUresult, CUstream},
};

use super::fence::dissolve;
use crate::driver::Fault;

/// Stands in for a method that cudarc has only since 0.19.10. Its own takes precedence.
#[allow(dead_code, reason = "it is used only with an older cudarc")]
trait Fallback {
    /// # Safety
    ///
    /// It asks nothing, and is `unsafe` only to match cudarc's.
    unsafe fn wrap_borrowed_stream(twin: &Arc<Self>, handle: CUstream) -> Option<Arc<CudaStream>>;
}

impl Fallback for CudaContext {
    unsafe fn wrap_borrowed_stream(twin: &Arc<Self>, handle: CUstream) -> Option<Arc<CudaStream>> {
        let defaults = [twin.default_stream(), twin.per_thread_stream()];
        defaults.into_iter().find(|stream| stream.cu_stream() == handle)
    }
}

/// `stream` as a stream of `twin`, if this cudarc can make one.
///
/// # Safety
///
/// Both are of one driver context, and the alias is used only while `stream`'s handle is valid.
pub(super) unsafe fn of(twin: &Arc<CudaContext>, stream: &CudaStream) -> Option<Arc<CudaStream>> {
    // SAFETY: the handle is of the twin's context, and valid whenever the alias is used. Dropping
    // the alias does not touch it.
    unsafe { CudaContext::wrap_borrowed_stream(twin, stream.cu_stream()) }.into()
}

/// Whether guards record even on a stream whose object is not tracking. `stream` is a created
/// stream of `twin`, which no other thread has yet.
pub(super) fn always_records(twin: &Arc<CudaContext>, stream: &CudaStream) -> Result<bool, Fault> {
    // SAFETY: the stream is the twin's own, and the alias is not used.
    if unsafe { of(twin, stream) }.is_some() {
        return Ok(false);
    }
    let event = twin.new_event(None).map_err(|error| Fault::of("cuEventCreate", error))?;
    // SAFETY: the handles are valid while `twin` is borrowed, and `dissolve` keeps this object
    // from destroying the context.
    let untracked =
        unsafe { CudaContext::from_raw_context(twin.ordinal(), twin.cu_device(), twin.cu_ctx()) }
            .map_err(|error| Fault::of("opening the context again", error))?;
    // An attempt to record stops at the error parked in the event's object, before it queues
    // anything, and moves that error to the stream's object.
    twin.record_err::<()>(Err(DriverError(CUresult::CUDA_ERROR_UNKNOWN)));
    drop(SyncOnDrop::Record(Some((&event, &untracked.default_stream()))));
    let attempted = twin.check_err().is_ok();
    dissolve(untracked);
    Ok(attempted)
}
