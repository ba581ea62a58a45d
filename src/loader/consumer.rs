//! The consumer's side: taking batches, and stopping the threads.

use std::{
    fmt, future, mem,
    ops::Range,
    pin::pin,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, JoinHandle, Thread},
};

use crossbeam::channel::{Receiver, Sender};

use super::{
    Batch,
    dispatcher::Message,
    outbox::{Delivery, Outbox},
};
use crate::{Error, Result, os::fork::Process};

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
/// Dropping the loader gives back every batch that was not taken. It waits only for the calls of the
/// function that are running, and their [`lease`](crate::Draft::lease) fails at once.
pub struct Loader {
    /// `None` only while this drops.
    running: Option<Running>,
    process: Process,
    untaken: usize,
}

/// A loader's threads, which end when this drops.
pub(super) struct Running {
    dispatcher: Sender<Message>,
    not_begun: Range<usize>,
    /// Takes the numbers of the batches that workers may begin. It goes with the last of them, so that
    /// workers end while the last copies run.
    jobs: Option<Sender<usize>>,
    untaken_jobs: Receiver<usize>,
    outbox: Arc<Outbox>,
    threads: Vec<JoinHandle<()>>,
}

impl Running {
    pub(super) fn new(
        count: usize,
        dispatcher: Sender<Message>,
        (jobs, untaken_jobs): (Sender<usize>, Receiver<usize>),
        outbox: Arc<Outbox>,
    ) -> Running {
        let (not_begun, jobs) = (0..count, Some(jobs));
        Running { dispatcher, not_begun, jobs, untaken_jobs, outbox, threads: Vec::new() }
    }

    pub(super) fn begin(&mut self, batches: usize) {
        if let Some(jobs) = &self.jobs {
            self.not_begun.by_ref().take(batches).for_each(|index| _ = jobs.send(index));
        }
        self.jobs.take_if(|_| self.not_begun.is_empty());
    }

    pub(super) fn spawn(&mut self, name: &str, run: impl FnOnce() + Send + 'static) -> Result<()> {
        let thread = thread::Builder::new().name(name.into()).spawn(run);
        self.threads.push(thread.map_err(|cause| Error::Thread { cause })?);
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        self.jobs = None;
        self.untaken_jobs.try_iter().for_each(drop);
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
    pub(super) fn new(running: Running, count: usize) -> Loader {
        Loader { running: Some(running), process: Process::current(), untaken: count }
    }

    /// As [`next`](Iterator::next), under any executor. Dropping the future loses no batch.
    pub async fn next_async(&mut self) -> Option<Result<Batch>> {
        let running = self.running.as_mut().filter(|_| self.untaken > 0)?;
        let Running { dispatcher, outbox, .. } = &*running;
        if let Err(error) = self.process.check() {
            self.untaken = 0;
            return Some(Err(error));
        }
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
        Some(match delivery {
            Delivery::Timeout(error) => Err(error),
            Delivery::Batch(batch) => {
                self.untaken -= 1;
                running.begin(1);
                batch
            }
        })
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

impl Iterator for Loader {
    type Item = Result<Batch>;

    fn next(&mut self) -> Option<Result<Batch>> {
        let (waker, mut next) =
            (Waker::from(Arc::new(Unpark(thread::current()))), pin!(self.next_async()));
        loop {
            match next.as_mut().poll(&mut Context::from_waker(&waker)) {
                Poll::Ready(batch) => return batch,
                Poll::Pending => thread::park(),
            }
        }
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        if self.process.forked() {
            mem::forget(self.running.take());
        }
    }
}

impl fmt::Debug for Loader {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Loader").field("untaken", &self.untaken).finish_non_exhaustive()
    }
}
