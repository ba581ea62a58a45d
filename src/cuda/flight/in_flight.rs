//! The handle of a buffer that the GPU is using.

use std::{
    fmt, mem,
    pin::Pin,
    task::{Context, Poll},
    time::{Duration, Instant},
};

use cudarc::driver::CudaStream;

use super::{Buffer, watcher::Interest};
use crate::base::{
    error::{Error, Result},
    os::backoff::Backoff,
};
use crate::cuda::{
    driver::{self, Fault, Scope, StreamState},
    order::Marker,
};

/// A buffer that queued work is using. It gives no access to the bytes until that work has ended.
///
/// Get the buffer back with [`wait`](Self::wait) or `.await`, under any executor. Or just drop
/// this: a lease then goes back to its pool when the work ends, and the drop does not block.
/// Only a [`Registered`](crate::Registered) buffer's drop waits. `mem::forget` leaks the buffer.
///
/// ```no_run
/// # let ctx = pinpool::context(0)?;
/// # let (pool, stream) = (pinpool::Pool::new(&ctx)?, ctx.new_stream()?);
/// let mut on_gpu = stream.alloc_zeros::<f32>(3)?;
/// let copy = pool.lease_from_slice(&[1.0, 2.0, 3.0])?.upload(&mut on_gpu, &stream)?;
/// let mut lease = copy.wait()?;
/// lease.fill(0.0); // the GPU has finished with it
/// # Ok::<(), pinpool::Error>(())
/// ```
pub struct InFlight<B: Buffer> {
    /// `None` once the buffer has been handed back.
    queued: Option<(B, Marker)>,
    interest: Option<Interest>,
}

impl<B: Buffer> InFlight<B> {
    #[inline]
    pub(super) fn new(buffer: B, marker: Marker) -> Self {
        InFlight { queued: Some((buffer, marker)), interest: None }
    }

    /// Whether the work has ended. It never blocks.
    pub fn is_done(&self) -> Result<bool> {
        driver::check_process()?;
        let marker = self.marker();
        marker.map_or(Ok(true), |marker| marker.event.get().is_done()).map_err(Fault::lost)
    }

    /// Blocks until the work has ended, and returns the buffer.
    ///
    /// # Errors
    ///
    /// [`Error::Lost`] if the driver cannot say, in which case the buffer is written off.
    pub fn wait(mut self) -> Result<B> {
        driver::check_process()?;
        let ended = self.marker().map_or(Ok(()), |marker| marker.event.get().wait());
        self.finish(ended)
    }

    /// Blocks until the work has ended or `timeout` has passed, and says whether it has ended.
    /// If so, [`wait`](Self::wait) returns the buffer at once.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<bool> {
        let (started, backoff) = (Instant::now(), Backoff::new());
        while !self.is_done()? {
            if started.elapsed() >= timeout {
                return Ok(false);
            }
            backoff.pause_for_result();
        }
        Ok(true)
    }

    /// Makes later work on `stream`, of any device, wait for this work. The host does not wait.
    pub fn make_wait(&self, stream: &CudaStream) -> Result<()> {
        StreamState::of(stream)?.refuse_capture()?;
        let scope = Scope::enter(stream.context())?;
        Ok(self.marker().map_or(Ok(()), |marker| marker.event.get().hold_back(stream, &scope))?)
    }

    /// What the flight owns, for work that is ordered after it on the device.
    pub(crate) fn owned(&self) -> Result<&B> {
        self.queued.as_ref().map(|(buffer, _)| buffer).ok_or_else(already_awaited)
    }

    fn marker(&self) -> Option<&Marker> {
        self.queued.as_ref().map(|(_, marker)| marker)
    }

    fn finish(&mut self, ended: Result<(), Fault>) -> Result<B> {
        self.interest = None;
        let Some((buffer, marker)) = self.queued.take() else {
            return Err(already_awaited());
        };
        match ended {
            Ok(()) => {
                buffer.work_ended(marker.into_event());
                Ok(buffer)
            }
            Err(fault) => {
                buffer.lose(fault);
                Err(fault.lost())
            }
        }
    }
}

fn already_awaited() -> Error {
    Error::invalid("this copy has already been awaited for its buffer")
}

impl<B: Buffer> Future for InFlight<B> {
    type Output = Result<B>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Result<B>> {
        driver::check_process()?;
        let this = self.get_mut();
        let Some((_, marker)) = &this.queued else { return Poll::Ready(this.finish(Ok(()))) };
        match marker.event.get().is_done() {
            Ok(false) => {
                let registered =
                    this.interest.get_or_insert_default().register(marker, context.waker());
                registered.map_err(|cause| Error::Thread { cause })?;
                Poll::Pending
            }
            ended => Poll::Ready(this.finish(ended.map(drop))),
        }
    }
}

impl<B: Buffer> Drop for InFlight<B> {
    #[inline]
    fn drop(&mut self) {
        let (queued, interest) = (self.queued.take(), self.interest.take());
        if driver::check_process().is_err() {
            return mem::forget((queued, interest));
        }
        drop(interest);
        if let Some((buffer, marker)) = queued {
            buffer.abandon(marker);
        }
    }
}

impl<B: Buffer> fmt::Debug for InFlight<B> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let len = self.queued.as_ref().map(|(buffer, _)| buffer.elements());
        f.debug_struct("InFlight").field("len", &len.unwrap_or(0)).finish_non_exhaustive()
    }
}
