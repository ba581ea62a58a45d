//! Streams: who they are, and whether they can take work.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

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

    #[inline]
    fn ask(stream: &CudaStream) -> Result<Option<StreamId>, Fault> {
        let (handle, mut capturing, mut key) = (stream.cu_stream().cast(), 0, 0);
        // SAFETY: the stream is alive, and `capturing` outlives the call.
        match unsafe { cuStreamIsCapturing(handle, &mut capturing) } {
            Ok(()) if capturing == 0 => {}
            Ok(()) | Err(Fault { code: Fault::CAPTURE_IMPLICIT, .. }) => return Ok(None),
            Err(fault) => return Err(fault),
        }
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

/// Waits for all that is queued on the stream. Unlike cudarc's, no parked error can skip it.
pub(crate) fn synchronize(stream: &CudaStream) -> Result<(), Fault> {
    let _scope = Scope::relaxed(stream.context())?;
    // SAFETY: the stream is alive.
    unsafe { cuStreamSynchronize(stream.cu_stream().cast()) }
}
