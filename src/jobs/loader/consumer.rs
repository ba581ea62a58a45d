//! The consumer's side: taking batches, and stopping the threads.

use std::{
    convert::Infallible,
    fmt, future,
    iter::Skip,
    mem,
    ops::ControlFlow,
    sync::Arc,
    thread::{self, JoinHandle},
};

use crossbeam::channel::Sender;

use super::{
    Batch,
    dispatcher::Message,
    outbox::{Delivery, Outbox},
    schedule::Schedule,
};
use crate::base::{
    error::{Error, Result},
    os::fork::Process,
    wait,
};

/// An iterator over [`Batch`]es that worker threads fill in place, and that are uploaded while the
/// consumer works. Over an unpinned pool they stay on the host.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let loader = pool.loader().start(100, |index, draft| {
///     let mut parts = draft.part::<f32>("images", 8 * 784).part::<i64>("labels", 8).lease()?;
///     parts.take::<f32>("images")?.fill(0.5);
///     parts.take::<i64>("labels")?.fill(index as i64);
///     Ok(())
/// })?;
/// for (index, batch) in loader.enumerate() {
///     assert_eq!(batch?.to_vec::<i64>("labels")?, [index as i64; 8]);
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
///
/// Memory is granted in batch order, so any limit that holds one batch makes progress. If the
/// batches that the consumer keeps leave no room for the next, it gets [`Error::Timeout`]. That
/// loses no batch: drop some, and go on.
///
/// A function's error or panic arrives in place of its batch, as [`Error::Batch`], and later batches
/// still follow. An [`Error`] of this crate's arrives as it is.
///
/// Its [`len`](ExactSizeIterator::len) is the number of batches left, which a `Timeout` does not change.
/// [`skip`](Self::skip), `nth`, `step_by`, `last` and `count` pass over batches without filling them, except
/// those that are under way. They pass over the lowest numbers, even if batches arrive as they finish.
///
/// Dropping the loader gives back every batch that was not taken. It waits only for the calls of the
/// function that are running, and their [`lease`](crate::Draft::lease) fails at once.
pub struct Loader {
    /// `None` only while this drops.
    running: Option<Running>,
    process: Process,
}

/// A loader's threads, which end when this drops.
pub(super) struct Running {
    dispatcher: Sender<Message>,
    schedule: Schedule,
    outbox: Arc<Outbox>,
    threads: Vec<JoinHandle<()>>,
}

impl Running {
    pub(super) fn new(
        schedule: Schedule,
        dispatcher: Sender<Message>,
        outbox: Arc<Outbox>,
    ) -> Running {
        Running { dispatcher, schedule, outbox, threads: Vec::new() }
    }

    pub(super) fn spawn(&mut self, name: &str, run: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name(name.into()).spawn(run);
        self.threads.push(thread.map_err(|cause| Error::Thread { cause })?);
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.schedule.stop();
        _ = self.dispatcher.send(Message::Stop);
        self.threads.drain(..).for_each(|thread| _ = thread.join());
    }
}

/// Tells the outbox when a wait is over, even if its future is dropped.
struct Waiting<'a>(&'a Outbox);

impl Drop for Waiting<'_> {
    fn drop(&mut self) {
        self.0.stop_waiting();
    }
}

impl Loader {
    pub(super) fn new(running: Running) -> Loader {
        Loader { running: Some(running), process: Process::current() }
    }

    /// As [`Iterator::skip`], but it skips at once, so that no way of consuming the rest fills a batch
    /// before them.
    pub fn skip(mut self, batches: usize) -> Skip<Loader> {
        if let Some(running) = &mut self.running {
            running.schedule.skip(batches);
        }
        Iterator::skip(self, 0)
    }

    /// As [`next`](Iterator::next), under any executor. Dropping the future loses no batch.
    pub async fn next_async(&mut self) -> Option<Result<Batch>> {
        self.nth_async(0).await
    }

    /// As [`nth`](Iterator::nth), under any executor. The `n` batches are skipped when the future is first
    /// polled, and dropping it loses no other.
    pub async fn nth_async(&mut self, n: usize) -> Option<Result<Batch>> {
        let running = self.running.as_mut().filter(|running| running.schedule.len() > 0)?;
        let Running { dispatcher, outbox, schedule, .. } = running;
        if let Err(error) = self.process.check() {
            schedule.skip(usize::MAX);
            return Some(Err(error));
        }
        schedule.skip(n);
        if schedule.len() == 0 {
            schedule.stop();
            return None;
        }
        loop {
            let waiting = Waiting(outbox);
            let delivery = future::poll_fn(|context| {
                let delivery = outbox.poll(context);
                if delivery.is_pending() {
                    _ = dispatcher.send(Message::Look);
                }
                delivery
            });
            let delivery = delivery.await;
            drop(waiting);
            match delivery {
                Delivery::Timeout(error) => return Some(Err(error)),
                Delivery::Batch(position, batch) if schedule.arrive(position) => {
                    return Some(batch);
                }
                Delivery::Batch(..) => {}
            }
        }
    }
}

impl Iterator for Loader {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        self.nth(0)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        let left = self.running.as_ref().map_or(0, |running| running.schedule.len());
        (left, Some(left))
    }

    fn count(self) -> usize {
        self.len()
    }

    fn last(mut self) -> Option<Result<Batch>> {
        self.nth(self.len().checked_sub(1)?)
    }

    fn nth(&mut self, n: usize) -> Option<Result<Batch>> {
        let Ok(batch) = wait::block_on(self.nth_async(n), &wait::unparker(), || {
            thread::park();
            ControlFlow::<Infallible>::Continue(())
        });
        batch
    }
}

impl ExactSizeIterator for Loader {}

impl Drop for Loader {
    fn drop(&mut self) {
        if self.process.forked() {
            mem::forget(self.running.take());
        }
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("untaken", &self.len()).finish_non_exhaustive()
    }
}
