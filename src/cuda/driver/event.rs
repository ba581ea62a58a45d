//! Events: marks in a stream that the host or another stream can wait for.

use std::{ptr, sync::Arc};

use cudarc::driver::{CudaContext, CudaEvent};

use super::{RestoreContextOnDrop, Scope, StreamRef, api::*, sys::*};
use crate::base::os::backoff::Backoff;

/// An event that, unlike cudarc's, leaves the thread's context and any parked error alone.
pub(crate) struct Event {
    handle: Handle,
    context: RestoreContextOnDrop<CudaContext>,
}

// SAFETY: the driver lets any thread use or destroy an event, and locks it by itself.
unsafe impl Send for Event {}
// SAFETY: as above.
unsafe impl Sync for Event {}

impl Event {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Event, Fault> {
        let _scope = Scope::relaxed(context)?;
        let mut handle = ptr::null_mut();
        // SAFETY: `handle` outlives the call.
        unsafe { cuEventCreate(&mut handle, EVENT_DISABLE_TIMING)? };
        Ok(Event { handle, context: RestoreContextOnDrop::new(context) })
    }

    #[inline]
    pub(crate) fn get(&self) -> EventRef<'_> {
        EventRef { handle: self.handle, context: &self.context }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        if check_process().is_ok() {
            let _scope = Scope::relaxed(&self.context);
            // SAFETY: the handle is ours, and the driver defers freeing a pending event.
            _ = unsafe { cuEventDestroy_v2(self.handle) };
        }
    }
}

/// A live event of ours or of cudarc's.
#[derive(Clone, Copy)]
pub(crate) struct EventRef<'a> {
    pub(super) handle: Handle,
    pub(crate) context: &'a CudaContext,
}

impl<'a> From<&'a CudaEvent> for EventRef<'a> {
    fn from(event: &'a CudaEvent) -> EventRef<'a> {
        EventRef { handle: event.cu_event().cast(), context: event.context() }
    }
}

impl EventRef<'_> {
    /// Marks the end of all that is queued on `stream`, a stream of this event's context.
    #[inline]
    pub(crate) fn record<'s>(
        self,
        stream: impl Into<StreamRef<'s>>,
        _: &Scope<'_>,
    ) -> Result<(), Fault> {
        // SAFETY: both handles are borrowed from live owners.
        unsafe { cuEventRecord(self.handle, stream.into().handle) }
    }

    /// Holds back later work on `stream` until the mark that the event has now is reached.
    pub(crate) fn hold_back<'s>(
        self,
        stream: impl Into<StreamRef<'s>>,
        _: &Scope<'_>,
    ) -> Result<(), Fault> {
        // SAFETY: both handles are borrowed from live owners.
        unsafe { cuStreamWaitEvent(stream.into().handle, self.handle, EVENT_WAIT_DEFAULT) }
    }

    pub(crate) fn is_done(self) -> Result<bool, Fault> {
        let _scope = Scope::relaxed(self.context)?;
        // SAFETY: the handle is borrowed from a live owner.
        match unsafe { cuEventQuery(self.handle) } {
            Err(Fault { code: Fault::NOT_READY, .. }) => Ok(false),
            result => result.map(|()| true),
        }
    }

    /// Waits by spinning, so it is for a mark that is known to have been reached.
    pub(crate) fn synchronize(self) -> Result<(), Fault> {
        let _scope = Scope::relaxed(self.context)?;
        // SAFETY: the handle is borrowed from a live owner.
        unsafe { cuEventSynchronize(self.handle) }
    }

    /// Whether the work has ended, for a caller that will then free its device memory. If the driver
    /// cannot say, it has not. compute-sanitizer learns of the order from a wait, but not from a query.
    pub(crate) fn confirm_done(self) -> bool {
        matches!(self.is_done(), Ok(true)) && self.synchronize().is_ok()
    }

    pub(crate) fn wait(self) -> Result<(), Fault> {
        let backoff = Backoff::new();
        while !self.is_done()? {
            backoff.pause_for_result();
        }
        Ok(())
    }
}
