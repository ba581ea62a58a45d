//! Starting a flight: the one place where a host buffer is handed to a stream.

use std::sync::Arc;

use cudarc::driver::CudaStream;

use super::{Buffer, HostBuffer, InFlight};
use crate::base::error::Result;
use crate::cuda::{
    driver::{
        Event,
        copy::{self, Direction, Rows},
    },
    order::{Marker, Submission},
};

/// A buffer whose work is being queued. If that stops half way, by an error or a panic, the
/// buffer still outlasts whatever was queued.
pub(crate) struct Launch<'a, B: Buffer> {
    held: Option<(B, Arc<Event>)>,
    /// Whether any work that uses the buffer may have been queued.
    pub(crate) queued: bool,
    pub(crate) submission: Submission<'a>,
}

/// Lets `queue` put work for `buffer` on the stream, and marks its end. If nothing was queued, an
/// error carries the buffer.
#[inline]
pub(crate) fn launch<'a, B: Buffer>(
    buffer: B,
    stream: &'a Arc<CudaStream>,
    queue: impl FnOnce(&mut Launch<'a, B>) -> Result<()>,
) -> Result<InFlight<B>> {
    let ready = Submission::open(stream).and_then(|s| Ok((buffer.prepare(stream.context())?, s)));
    let (event, submission) = match ready {
        Ok(ready) => ready,
        Err(error) => return Err(error.with_buffer(buffer)),
    };
    let mut launch = Launch { held: Some((buffer, event)), queued: false, submission };
    match queue(&mut launch) {
        Ok(()) => launch.mark(),
        Err(error) if launch.queued => Err(error),
        Err(error) => Err(error.with_buffer(launch.held.take().expect("not marked yet").0)),
    }
}

impl<B: HostBuffer> Launch<'_, B> {
    /// The address of the buffer's first element, and the number of elements.
    #[inline]
    pub(crate) fn extent(&self) -> (usize, usize) {
        self.buffer().extent()
    }

    /// Queues a copy.
    ///
    /// # Safety
    ///
    /// The host rows lie in the buffer, which is writable if they are copied down. The device rows
    /// lie in a buffer that the submission has taken for this direction, or that outlasts the copy.
    #[inline]
    pub(crate) unsafe fn copy(&mut self, direction: Direction, rows: Rows) -> Result<()> {
        let Submission { stream, scope, .. } = &self.submission;
        let managed = self.buffer().is_managed();
        // SAFETY: the rows lie in the host buffer, which the flight owns from here on, and in a
        // device buffer that is kept until the copy has ended.
        unsafe { copy::transfer(direction, Rows { managed, ..rows }, *stream, scope)? };
        self.queued = true;
        Ok(())
    }
}

impl<'a, B: Buffer> Launch<'a, B> {
    #[inline]
    pub(crate) fn buffer(&self) -> &B {
        &self.held.as_ref().expect("not marked yet").0
    }

    /// For work that needs the buffer, the submission and the flag `queued` all at once.
    pub(crate) fn parts(&mut self) -> (&mut B, &Submission<'a>, &mut bool) {
        (&mut self.held.as_mut().expect("not marked yet").0, &self.submission, &mut self.queued)
    }

    #[inline]
    fn mark(&mut self) -> Result<InFlight<B>> {
        let (buffer, event) = self.held.take().expect("marked once");
        buffer.work_queued();
        match Marker::record(event, &self.submission) {
            Ok(marker) => {
                buffer.work_marked(&marker);
                Ok(InFlight::new(buffer, marker))
            }
            Err(fault) => {
                buffer.lose(fault);
                Err(fault.lost())
            }
        }
    }
}

impl<B: Buffer> Drop for Launch<'_, B> {
    #[inline]
    fn drop(&mut self) {
        if self.queued && self.held.is_some() {
            _ = self.mark();
        }
    }
}
