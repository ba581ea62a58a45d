//! Streams: who they are, and whether they can take work.

use std::{
    cell::RefCell,
    sync::{
        Arc, Weak,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use cudarc::driver::CudaStream;

use super::{Fault, Scope, api::*};
use crate::{Error, Result, error::Returned};

const PER_THREAD: usize = 2;

/// Whether the handle means a different stream on each thread.
pub(crate) fn is_per_thread(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() == PER_THREAD
}

/// Whether the handle is the legacy or the per-thread default stream, which belong to whichever
/// context is current.
#[inline]
pub(crate) fn is_default(stream: &CudaStream) -> bool {
    stream.cu_stream().addr() <= PER_THREAD
}

/// A stream's identity. A handle is none: handles are reused, and threads share one.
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

    /// The identity of a stream, or `None` if it is capturing a graph.
    #[inline]
    pub(crate) fn unless_capturing(stream: &CudaStream) -> Result<Option<StreamId>, Fault> {
        // Entering a context takes a process-wide lock, and other streams name their own.
        if !is_default(stream)
            && let Ok(answer) = Self::ask(stream)
        {
            return Ok(answer);
        }
        let _scope = Scope::enter(stream.context())?;
        Self::ask(stream)
    }

    /// The identity of a stream that can take work now.
    #[inline]
    pub(crate) fn of(stream: &CudaStream) -> Result<StreamId> {
        check_process()?;
        match Self::unless_capturing(stream)? {
            Some(id) => Ok(id),
            None => Err(Error::Capturing { buffer: Returned::NONE }),
        }
    }

    /// As [`Self::of`], with one driver call fewer if this thread asked about that object last.
    #[inline]
    pub(crate) fn remembered(stream: &Arc<CudaStream>) -> Result<StreamId> {
        thread_local! {
            /// The weak reference keeps any other object from having that address.
            static LAST: RefCell<Option<(Weak<CudaStream>, StreamId)>> = const { RefCell::new(None) };
        }
        let recall = |last: &RefCell<Option<(Weak<_>, _)>>| {
            last.borrow()
                .as_ref()
                .filter(|(known, _)| known.as_ptr() == Arc::as_ptr(stream))
                .map(|&(_, id)| id)
        };
        check_process()?;
        if let Ok(Some(id)) = LAST.try_with(recall)
            && let Ok(false) = is_capturing(stream)
        {
            return Ok(id);
        }
        let id = StreamId::of(stream)?;
        if !is_default(stream) {
            _ = LAST.try_with(|last| last.replace(Some((Arc::downgrade(stream), id))));
        }
        Ok(id)
    }

    #[inline]
    fn ask(stream: &CudaStream) -> Result<Option<StreamId>, Fault> {
        if is_capturing(stream)? {
            return Ok(None);
        }
        let (handle, mut key) = (stream.cu_stream().cast(), 0);
        // SAFETY: the stream is alive, and `key` outlives the call.
        match unsafe { cuStreamGetId(handle, &mut key) } {
            Err(Fault { code: Fault::MISSING, .. }) => Ok(Some(Self::guess(stream))),
            result => result.map(|()| Some(StreamId { key, exact: true })),
        }
    }

    fn guess(stream: &CudaStream) -> StreamId {
        static THREADS: AtomicU64 = AtomicU64::new(1);
        thread_local!(static THREAD: u64 = THREADS.fetch_add(1, Relaxed));
        let thread = if is_per_thread(stream) { THREAD.with(|n| n << 48) } else { 0 };
        let handles = stream.cu_stream().addr() + stream.context().cu_ctx().addr();
        StreamId { key: thread ^ handles as u64, exact: false }
    }
}

#[inline]
fn is_capturing(stream: &CudaStream) -> Result<bool, Fault> {
    let mut status = 0;
    // SAFETY: the stream is alive, and `status` outlives the call.
    match unsafe { cuStreamIsCapturing(stream.cu_stream().cast(), &mut status) } {
        Err(Fault { code: Fault::CAPTURE_IMPLICIT, .. }) => Ok(true),
        result => result.map(|()| status != 0),
    }
}

/// Waits for all that is queued on the stream. Unlike cudarc's, no parked error can skip it.
pub(crate) fn synchronize(stream: &CudaStream) -> Result<(), Fault> {
    let _scope = Scope::relaxed(stream.context())?;
    // SAFETY: the stream is alive.
    unsafe { cuStreamSynchronize(stream.cu_stream().cast()) }
}
