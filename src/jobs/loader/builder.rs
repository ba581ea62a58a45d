//! A loader's settings, and starting its threads.

use std::{sync::Arc, time::Duration};

use crossbeam::channel;
use cudarc::driver::CudaStream;

use super::{
    Draft, Loader,
    batch::Filled,
    consumer::Running,
    dispatcher::{self, Message, Settings},
    draft,
    outbox::Outbox,
    schedule::Schedule,
};
use crate::base::{
    error::{Error, Result},
    os,
};
use crate::cuda::flight::{WorkResult, direct};
use crate::pools::{device::DevicePool, host::Pool};

/// Sixteen cores read the page cache about as fast as it can be read.
const MOST_WORKERS_BY_DEFAULT: usize = 16;

/// The settings of a [`Loader`], from [`Pool::loader`]. One builder can start many epochs.
///
/// ```
/// # let pool = pinpool::Pool::builder().limit(pinpool::MIB).build_unpinned()?;
/// let builder = pool.loader().workers(4).depth(8).in_order(false);
/// for epoch in 0..3 {
///     assert_eq!(builder.start(10, |_, _| Ok(()))?.flatten().count(), 10);
/// }
/// # Ok::<(), pinpool::Error>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct LoaderBuilder {
    pool: Pool,
    device: Option<(DevicePool, Arc<CudaStream>)>,
    workers: usize,
    depth: Option<usize>,
    in_order: bool,
    timeout: Duration,
}

impl Pool {
    /// Starts the settings of a [`Loader`] whose batches are filled in this pool.
    pub fn loader(&self) -> LoaderBuilder {
        LoaderBuilder {
            pool: self.clone(),
            device: None,
            workers: os::threads::cores().min(MOST_WORKERS_BY_DEFAULT),
            depth: None,
            in_order: true,
            timeout: Duration::from_secs(30),
        }
    }
}

impl LoaderBuilder {
    /// Where batches go, and the stream that copies them. Give that stream no other work.
    ///
    /// Without this, each loader over a pinned pool makes a device pool and a stream of its own.
    /// cudarc waits for the whole GPU when it makes a context's only stream.
    pub fn device(self, pool: &DevicePool, stream: &Arc<CudaStream>) -> LoaderBuilder {
        LoaderBuilder { device: Some((pool.clone(), Arc::clone(stream))), ..self }
    }

    /// How many threads fill batches. The default is one for each core, up to 16.
    pub fn workers(self, count: usize) -> LoaderBuilder {
        LoaderBuilder { workers: count, ..self }
    }

    /// The most batches that are begun and not yet taken. Each may hold memory on the host and on
    /// the device. The default is two for each worker.
    pub fn depth(self, batches: usize) -> LoaderBuilder {
        LoaderBuilder { depth: Some(batches), ..self }
    }

    /// Whether batches arrive in order, which is the default, or as they finish.
    pub fn in_order(self, in_order: bool) -> LoaderBuilder {
        LoaderBuilder { in_order, ..self }
    }

    /// How long the consumer waits for a batch that has no room, before it gets [`Error::Timeout`].
    /// Time spent in filling or consuming does not count. The default is 30 seconds.
    pub fn timeout(self, timeout: Duration) -> LoaderBuilder {
        LoaderBuilder { timeout, ..self }
    }

    /// Starts to fill batches `0..count`, by calling `fill` on the workers with each one's number.
    ///
    /// # Errors
    ///
    /// [`Error::Config`] for no workers or no depth, and [`Error::Thread`].
    pub fn start<F>(&self, count: usize, fill: F) -> Result<Loader>
    where
        F: Fn(usize, Draft<'_>) -> WorkResult + Send + Sync + 'static,
    {
        self.pool.check_process()?;
        let depth = self.depth.unwrap_or(self.workers.saturating_mul(2));
        if let Some((key, _)) =
            [("workers", self.workers), ("depth", depth)].iter().find(|(_, n)| *n == 0)
        {
            return Err(Error::config(key, "it must be 1 or more"));
        }
        let LoaderBuilder { in_order, timeout, .. } = *self;
        let settings =
            Settings { pool: self.pool.clone(), device: self.target()?, in_order, timeout };
        let (inbox, outbox) = (channel::unbounded(), Arc::<Outbox>::default());
        let mut schedule = Schedule::new(count);
        // Queuing the jobs first lets each worker fill a batch while the next worker is being
        // started.
        schedule.begin(depth);
        let jobs = schedule.jobs.clone();

        // Made first, so that its drop stops whichever threads have started.
        let mut running = Running::new(schedule, inbox.0.clone(), Arc::clone(&outbox));
        let (fill, dispatcher) = (Arc::new(fill), inbox.0.clone());
        running.spawn("pinpool-loader", move || dispatcher::run(&settings, &outbox, inbox))?;
        for _ in 0..self.workers.min(depth).min(count) {
            let (fill, dispatcher, jobs) = (Arc::clone(&fill), dispatcher.clone(), jobs.clone());
            running.spawn("pinpool-worker", move || {
                for job in &jobs.queue {
                    let outcome = match jobs.is_wanted(job) {
                        true => draft::fill(job, &*fill, &dispatcher),
                        false => Ok(Filled::empty(job.index)),
                    };
                    if dispatcher.send(Message::Filled { position: job.position, outcome }).is_err()
                    {
                        return;
                    }
                }
            })?;
        }
        Ok(Loader::new(running))
    }

    fn target(&self) -> Result<Option<(DevicePool, Arc<CudaStream>)>> {
        let (None, Some(context)) = (&self.device, self.pool.context()) else {
            return Ok(self.device.clone());
        };
        let device = DevicePool::new(&context)?;
        Ok(Some((device, direct::new_stream(&context)?)))
    }
}
