//! Small buffers on the device, through which the copy engine moves ranges that lie together on the host.
//!
//! A kernel that reaches over the link holds up every other kernel's memory traffic. The engine does
//! not, and scattering from one place on the device to another takes a thirtieth of the time.

use std::{
    mem,
    sync::Arc,
    time::{Duration, Instant},
};

use parking_lot::Mutex;

use crate::base::sizes::MIB;
use crate::cuda::{
    driver::{
        Event, Fault, StreamId, check_process,
        memory::{self, MemoryPool},
    },
    order::Submission,
};

/// The least that the driver's pools take from the device. A longer copy uses the buffer in turns.
pub(super) const BUFFER: usize = 32 * MIB;
/// One for each direction of the link.
const BUFFERS_PER_CONTEXT: usize = 2;
/// A device that had no memory for a buffer is not asked again for this long.
const RETRY_AFTER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Bounces(Mutex<Shelf>);

#[derive(Default)]
struct Shelf {
    /// The buffers that no thread is queuing work on.
    spare: Vec<Buffer>,
    /// The context of every buffer that there is.
    contexts: Vec<usize>,
    refused_at: Option<Instant>,
}

struct Buffer {
    address: u64,
    /// It follows all work on the buffer, and was recorded on `stream`.
    event: Event,
    stream: StreamId,
    _memory: MemoryPool,
}

/// A buffer that the submission's stream may use. The work must be queued before this drops.
pub(super) struct Bounce<'a, 's> {
    /// `None` only while this drops.
    buffer: Option<Buffer>,
    home: &'a Bounces,
    submission: &'a Submission<'s>,
}

impl Bounces {
    /// A buffer that needs no wait for another stream, if there is one or there can be.
    pub(super) fn take<'a, 's>(&'a self, submission: &'a Submission<'s>) -> Option<Bounce<'a, 's>> {
        let (context, mut shelf) = (submission.stream.context().cu_ctx().addr(), self.0.lock());
        let is_own =
            |buffer: &Buffer| buffer.context() == context && buffer.stream.is(submission.id);
        let is_idle =
            |buffer: &Buffer| buffer.context() == context && buffer.event.get().confirm_done();
        let found =
            shelf.spare.iter().position(is_own).or_else(|| shelf.spare.iter().position(is_idle));
        let buffer = match found {
            Some(index) => shelf.spare.swap_remove(index),
            None => shelf.add(context, submission)?,
        };
        Some(Bounce { buffer: Some(buffer), home: self, submission })
    }

    /// The bytes of device memory that the buffers take.
    pub(crate) fn bytes(&self) -> usize {
        self.0.lock().contexts.len() * BUFFER
    }

    /// Has each buffer freed once its work has ended.
    pub(crate) fn trim(&self) {
        let mut shelf = self.0.lock();
        let spare = mem::take(&mut shelf.spare);
        for buffer in &spare {
            let index = shelf.contexts.iter().position(|&context| context == buffer.context());
            shelf.contexts.swap_remove(index.expect("every buffer is listed"));
        }
        drop(shelf);
        for buffer in spare {
            // SAFETY: the buffer is ours, and its event follows every use of it.
            if let Err(fault) = unsafe { memory::free_after(buffer.address, buffer.event.get()) } {
                tracing::warn!(%fault, "a buffer on the device leaks");
            }
        }
    }
}

impl Shelf {
    fn add(&mut self, context: usize, submission: &Submission<'_>) -> Option<Buffer> {
        let count = self.contexts.iter().filter(|&&other| other == context).count();
        if count == BUFFERS_PER_CONTEXT
            || self.refused_at.is_some_and(|at| at.elapsed() < RETRY_AFTER)
        {
            return None;
        }
        let made = Buffer::new(submission).inspect_err(|fault| {
            tracing::info!(%fault, "there is no buffer on the device, so the copy kernel crosses the link");
            self.refused_at = Some(Instant::now());
        });
        made.ok().inspect(|_| self.contexts.push(context))
    }
}

impl Buffer {
    fn new(submission: &Submission<'_>) -> Result<Buffer, Fault> {
        let context: &Arc<_> = submission.stream.context();
        let (event, memory) = (Event::new(context)?, MemoryPool::new(context)?);
        let address = memory.alloc(BUFFER, submission.stream)? as u64;
        Ok(Buffer { address, event, stream: submission.id, _memory: memory })
    }

    fn context(&self) -> usize {
        self.event.get().context.cu_ctx().addr()
    }
}

impl Bounce<'_, '_> {
    pub(super) fn address(&self) -> u64 {
        self.buffer.as_ref().expect("present until dropped").address
    }
}

impl Drop for Bounce<'_, '_> {
    fn drop(&mut self) {
        let (Some(buffer), work) = (self.buffer.take(), self.submission) else { return };
        match buffer.event.get().record(work.stream, &work.scope) {
            Ok(()) => self.home.0.lock().spare.push(Buffer { stream: work.id, ..buffer }),
            Err(fault) => tracing::error!(%fault, "a buffer on the device is written off"),
        }
    }
}

impl Drop for Bounces {
    fn drop(&mut self) {
        match check_process() {
            Ok(()) => self.trim(),
            Err(_) => mem::forget(mem::take(self.0.get_mut())),
        }
    }
}
