//! Streams: who they are, and whether they can take work.

use std::{
    cell::RefCell,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use cudarc::driver::{CudaContext, CudaStream, sys::CUstream};

use super::{Scope, api::*, sys::*};
use crate::base::error::{Error, Result, Returned};

/// A live stream, whether or not cudarc has an object for it.
#[derive(Clone, Copy)]
pub(crate) struct StreamRef<'a> {
    pub(super) handle: Handle,
    context: &'a Arc<CudaContext>,
    /// cudarc's object, if the caller had it shared. Only then can work keep it, or take buffers.
    pub(crate) object: Option<&'a Arc<CudaStream>>,
}

impl<'a> StreamRef<'a> {
    /// # Safety
    ///
    /// The handle is a live stream, or a default stream, for as long as this is used.
    pub(crate) unsafe fn bare(context: &'a Arc<CudaContext>, handle: CUstream) -> StreamRef<'a> {
        StreamRef { handle: handle.cast(), context, object: None }
    }

    #[inline]
    pub(crate) fn context(self) -> &'a Arc<CudaContext> {
        self.context
    }

    #[inline]
    pub(crate) fn cu_stream(self) -> CUstream {
        self.handle.cast()
    }

    /// Whether the driver says that the handle is some other context's, against the caller's word.
    pub(crate) fn is_of_another_context(self) -> bool {
        let (_scope, mut context) = (Scope::enter(self.context), std::ptr::null_mut());
        // SAFETY: the stream is alive, and `context` outlives the call.
        unsafe { cuStreamGetCtx(self.handle, &mut context) }
            .is_ok_and(|()| context != self.context.cu_ctx().cast())
    }
}

impl<'a> From<&'a CudaStream> for StreamRef<'a> {
    #[inline]
    fn from(stream: &'a CudaStream) -> StreamRef<'a> {
        StreamRef { handle: stream.cu_stream().cast(), context: stream.context(), object: None }
    }
}

impl<'a> From<&'a Arc<CudaStream>> for StreamRef<'a> {
    #[inline]
    fn from(stream: &'a Arc<CudaStream>) -> StreamRef<'a> {
        StreamRef { object: Some(stream), ..StreamRef::from(&**stream) }
    }
}

/// Whether the handle means a different stream on each thread.
pub(crate) fn is_per_thread<'a>(stream: impl Into<StreamRef<'a>>) -> bool {
    stream.into().handle.addr() == STREAM_PER_THREAD
}

/// Whether the handle is the legacy or the per-thread default stream, which belong to whichever
/// context is current.
#[inline]
pub(crate) fn is_default<'a>(stream: impl Into<StreamRef<'a>>) -> bool {
    stream.into().handle.addr() <= STREAM_PER_THREAD
}

/// A stream's identity. Its handle cannot serve, since handles are reused and threads share the
/// per-thread one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct StreamId {
    pub(crate) key: u64,
    /// False on a driver before 12.0, where the key is a guess, good only for grouping.
    pub(crate) exact: bool,
}

impl StreamId {
    /// Whether work on the two is certain to run in the order it was queued.
    pub(crate) fn is(self, other: StreamId) -> bool {
        self == other && self.exact
    }

    /// A key for a driver that has no stream ids.
    fn guess(stream: StreamRef<'_>) -> StreamId {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Relaxed));
        let thread =
            if stream.handle.addr() == STREAM_PER_THREAD { THREAD.with(|n| n << 48) } else { 0 };
        let handles = stream.handle.addr() + stream.context.cu_ctx().addr();
        StreamId { key: thread ^ handles as u64, exact: false }
    }
}

thread_local! {
    /// The stream object that this thread asked about last. The weak reference keeps any other
    /// object from having its address.
    static LAST: RefCell<Option<(Weak<CudaStream>, StreamId)>> = const { RefCell::new(None) };
}

/// What becomes of work that is queued on a stream now. Every such question is asked here.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum StreamState {
    /// The work will run, on the stream that has this identity.
    Running(StreamId),
    /// The work goes into a graph. Asking for the stream's identity would ruin that graph.
    Capturing,
}

impl StreamState {
    #[inline]
    pub(crate) fn of<'a>(stream: impl Into<StreamRef<'a>>) -> Result<StreamState, Fault> {
        let stream = stream.into();
        check_process().map_err(|_| Fault { call: "cuStreamIsCapturing", code: Fault::FORKED })?;
        // Entering a context takes a process-wide lock, and only default streams need one.
        if !is_default(stream)
            && let Ok(state) = Self::ask(stream)
        {
            return Ok(state);
        }
        let _scope = Scope::enter(stream.context)?;
        Self::ask(stream)
    }

    /// As [`Self::of`], with one driver call fewer if this thread asked about that object last.
    #[inline(always)]
    pub(crate) fn of_shared(stream: &Arc<CudaStream>) -> Result<StreamState, Fault> {
        let recall = |last: &RefCell<Option<(Weak<_>, _)>>| {
            last.borrow()
                .as_ref()
                .filter(|(known, _)| known.as_ptr() == Arc::as_ptr(stream))
                .map(|&(_, id)| id)
        };
        if let Ok(Some(id)) = LAST.try_with(recall)
            && check_process().is_ok()
            && let Ok(false) = is_capturing(stream.into())
        {
            return Ok(StreamState::Running(id));
        }
        Self::remember(stream)
    }

    #[cold]
    fn remember(stream: &Arc<CudaStream>) -> Result<StreamState, Fault> {
        let state = StreamState::of(stream)?;
        if let (StreamState::Running(id), false) = (state, is_default(stream)) {
            _ = LAST.try_with(|last| last.replace(Some((Arc::downgrade(stream), id))));
        }
        Ok(state)
    }

    /// The stream's identity, unless it is capturing.
    #[inline]
    pub(crate) fn id(self) -> Option<StreamId> {
        match self {
            StreamState::Running(id) => Some(id),
            StreamState::Capturing => None,
        }
    }

    /// The stream's identity, for a call that cannot go into a graph.
    #[inline]
    pub(crate) fn refuse_capture(self) -> Result<StreamId> {
        self.id().ok_or_else(|| Error::Capturing { buffer: Returned::NONE })
    }

    #[inline]
    fn ask(stream: StreamRef<'_>) -> Result<StreamState, Fault> {
        if is_capturing(stream)? {
            return Ok(StreamState::Capturing);
        }
        let (handle, mut key) = (stream.handle, 0);
        // SAFETY: the stream is alive, and `key` outlives the call.
        match unsafe { cuStreamGetId(handle, &mut key) } {
            Err(Fault { code: Fault::MISSING, .. }) => Ok(StreamId::guess(stream)),
            result => result.map(|()| StreamId { key, exact: true }),
        }
        .map(StreamState::Running)
    }
}

#[inline]
fn is_capturing(stream: StreamRef<'_>) -> Result<bool, Fault> {
    let mut status = 0;
    // SAFETY: the stream is alive, and `status` outlives the call.
    match unsafe { cuStreamIsCapturing(stream.handle, &mut status) } {
        Err(Fault { code: Fault::CAPTURE_IMPLICIT, .. }) => Ok(true),
        result => result.map(|()| status != CAPTURE_STATUS_NONE),
    }
}

/// Waits for all that is queued on the stream. Unlike cudarc's, no parked error can skip it.
pub(crate) fn synchronize<'a>(stream: impl Into<StreamRef<'a>>) -> Result<(), Fault> {
    let stream = stream.into();
    let _scope = Scope::relaxed(stream.context())?;
    // SAFETY: the stream is alive.
    unsafe { cuStreamSynchronize(stream.handle) }
}
