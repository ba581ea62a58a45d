//! Fences, and the means to have cudarc record them whether or not it is tracking.

use std::{
    mem::{self, ManuallyDrop},
    sync::Arc,
};

use crossbeam::queue::SegQueue;
use cudarc::driver::{CudaContext, CudaEvent, CudaStream, SyncOnDrop};
use parking_lot::Mutex;

use super::alias;
use crate::cuda::{
    driver::{
        self, EventRef, Fault, RestoreContextOnDrop, Scope, StreamId, StreamRef, StreamState,
    },
    order::Guards,
};

/// Owns a second cudarc object for the pool's context, the *tracker*.
///
/// cudarc's `DevicePtr` ends a use by dropping a `SyncOnDrop`, which records an event only if its
/// stream's context object is tracking, has a created stream, and has no parked error. The tracker
/// always meets those terms, whatever the program does to its own objects, so guards record through it.
pub(crate) struct Recorder {
    tracker: ManuallyDrop<Arc<CudaContext>>,
    /// Keeps the tracker tracking. Chunks are allocated and freed on it.
    stream: ManuallyDrop<Arc<CudaStream>>,
    unused_events: SegQueue<CudaEvent>,
    /// How many errors have been found parked in the tracker, and the latest.
    failures: Mutex<(u32, Option<Fault>)>,
    /// Whether a guard records on a stream with no alias even if that stream is not tracked.
    always_records: bool,
    pub(crate) context: RestoreContextOnDrop<CudaContext>,
}

impl Recorder {
    pub(crate) fn new(context: &Arc<CudaContext>) -> Result<Arc<Recorder>, Fault> {
        let _scope = Scope::relaxed(context)?;
        let (ordinal, device) = (context.ordinal(), context.cu_device());
        let tracker = match context.is_primary() {
            true => CudaContext::new(ordinal),
            // SAFETY: the handles are valid while `context` is kept, and this is never dropped.
            false => unsafe { CudaContext::from_raw_context(ordinal, device, context.cu_ctx()) },
        };
        let tracker = tracker.map_err(|error| Fault::of("opening the context again", error))?;
        // SAFETY: the tracker has no slices to leave untracked. With tracking on, its first stream
        // would wait for the whole context.
        let stream = unsafe {
            tracker.disable_event_tracking();
            let stream = tracker.new_stream();
            tracker.enable_event_tracking();
            stream
        };
        let stream = stream.map_err(|error| Fault::of("cuStreamCreate", error));
        match stream.and_then(|stream| Ok((alias::always_records(&tracker, &stream)?, stream))) {
            Ok((always_records, stream)) => Ok(Arc::new(Recorder {
                tracker: ManuallyDrop::new(tracker),
                stream: ManuallyDrop::new(stream),
                unused_events: SegQueue::new(),
                failures: Mutex::default(),
                always_records,
                context: RestoreContextOnDrop::new(context),
            })),
            Err(fault) => {
                alias::drop_without_destroying(tracker);
                Err(fault)
            }
        }
    }

    pub(crate) fn stream(&self) -> &CudaStream {
        &self.stream
    }

    /// A count that rises whenever a guard may have failed to record, and the latest cause.
    pub(crate) fn failures(&self) -> (u32, Option<Fault>) {
        let mut failures = self.failures.lock();
        if let Err(error) = self.tracker.check_err() {
            *failures = (failures.0 + 1, Some(Fault::of("cuEventRecord", error)));
        }
        *failures
    }

    /// A fence for `stream`, of this context, that has not been recorded yet.
    pub(crate) fn fence(
        self: &Arc<Self>,
        stream: StreamRef<'_>,
        id: StreamId,
    ) -> Result<Arc<Fence>, Fault> {
        // SAFETY: the stream is of this context. The alias is used only in `Fence::guard`, while
        // the caller borrows a stream with this handle.
        let alias = unsafe { alias::of(&self.tracker, stream.cu_stream()) };
        let event = match self.unused_events.pop() {
            Some(event) => event,
            None => {
                let (_scope, mut failures) = (Scope::relaxed(&self.context)?, self.failures.lock());
                self.tracker.new_event(None).map_err(|error| {
                    // This may be a guard's parked error, which the call has taken.
                    let fault = Fault::of("cuEventCreate", error);
                    *failures = (failures.0 + 1, Some(fault));
                    fault
                })?
            }
        };
        let (event, recorder) = (ManuallyDrop::new(event), Arc::clone(self));
        Ok(Arc::new(Fence { event, stream: id, alias, recorder }))
    }

    /// A fence after all that is queued on `stream` now. There is none if it is capturing.
    pub(crate) fn mark<'s>(
        self: &Arc<Self>,
        stream: impl Into<StreamRef<'s>>,
    ) -> Result<Option<Arc<Fence>>, Fault> {
        let stream = stream.into();
        let StreamState::Running(id) = StreamState::of(stream)? else { return Ok(None) };
        let fence = self.fence(stream, id)?;
        fence.event().record(stream, &Scope::enter(&self.context)?)?;
        // Another thread may have begun a capture just before. The record added nothing to its
        // graph, but asking about that event would ruin it.
        Ok(StreamState::of(stream)?.id().map(|_| fence))
    }
}

impl Drop for Recorder {
    fn drop(&mut self) {
        if driver::check_process().is_err() {
            return mem::forget(mem::take(&mut self.unused_events));
        }
        let _scope = Scope::relaxed(&self.context);
        drop(mem::take(&mut self.unused_events));
        // SAFETY: neither field is used again.
        unsafe {
            ManuallyDrop::drop(&mut self.stream);
            alias::drop_without_destroying(ManuallyDrop::take(&mut self.tracker));
        }
    }
}

/// An event that follows some work on one stream.
pub(crate) struct Fence {
    event: ManuallyDrop<CudaEvent>,
    pub(crate) stream: StreamId,
    /// That stream, as the tracker's. It is declared before the recorder so as to drop first.
    alias: Option<Arc<CudaStream>>,
    recorder: Arc<Recorder>,
}

impl Fence {
    pub(crate) fn event(&self) -> EventRef<'_> {
        EventRef::from(&*self.event)
    }

    pub(crate) fn cudarc_event(&self) -> &CudaEvent {
        &self.event
    }

    /// Whether the work has ended. If the driver cannot say, it has not.
    pub(crate) fn is_done(&self) -> bool {
        self.event().confirm_done()
    }

    /// A guard that records this fence when dropped. `stream` is the fence's own.
    pub(crate) fn guard<'a>(&'a self, stream: &'a CudaStream) -> SyncOnDrop<'a> {
        let will_record = self.alias.is_some()
            || self.recorder.always_records
            || stream.context().is_managing_stream_synchronization()
            || Guards::are_for_the_pool();
        match will_record {
            true => {
                SyncOnDrop::Record(Some((&self.event, self.alias.as_deref().unwrap_or(stream))))
            }
            // Only cudarc 0.19.9 comes here. Work that has ended needs no fence.
            false => SyncOnDrop::sync_stream(stream),
        }
    }
}

impl Drop for Fence {
    fn drop(&mut self) {
        // SAFETY: the field is not used again.
        self.recorder.unused_events.push(unsafe { ManuallyDrop::take(&mut self.event) });
    }
}
