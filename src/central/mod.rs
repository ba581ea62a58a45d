//! The central pool that the host and device pools share: one heap under one lock, the hard
//! limit, growth, and the queue of requests that cannot be served yet.
//!
//! No driver call and no waker runs under the lock.

mod acquire;
mod fairness;
mod gate;
mod helper;
mod queue;
mod resize;
mod serve;
#[cfg(test)]
mod tests;

use std::{
    sync::{Arc, Weak},
    time::Duration,
};

pub(crate) use acquire::Wait;
use crossbeam::utils::CachePadded;
pub(crate) use gate::CLOSED;
use parking_lot::RwLock;

use crate::{
    ClassRow, ClassStats, Error, Result, Stats,
    carve::{Block, Class, Heap},
    driver::Fault,
    error::Returned,
    os::fork::Process,
    source::Chunks,
    sync::{AtomicU8, Condvar, Mutex, MutexGuard, barrier},
};

/// What lies between leases and the central pool: caches, and blocks that the GPU still uses.
pub(crate) trait Tier: Send + Sync + Sized + 'static {
    /// What the tier keeps under the central lock.
    type Locked: Default + Send;

    /// Empties the caches that can be emptied under the lock. The gate has just closed.
    fn reclaim(central: &Central<Self>, state: &mut State<Self>);

    /// Returns the blocks that need a driver call first. `short` means that growing cannot serve
    /// every request.
    fn collect(central: &Central<Self>, short: bool);
}

/// The sizes that a pool is built with.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Limits {
    pub(crate) limit: usize,
    pub(crate) reserve: usize,
    pub(crate) idle: Option<Duration>,
}

pub(crate) struct Central<T: Tier> {
    /// While it is [`CLOSED`], caches are empty and stay so, and every block that is dropped
    /// comes here. It is closed for as long as any request is queued, so no drop can miss one.
    pub(crate) gate: AtomicU8,
    open: u8,
    pub(crate) process: Process,
    /// A multiple of the source's granule.
    limit: usize,
    idle: Option<Duration>,
    pub(crate) tier: T,
    /// Padded, so that taking the lock never disturbs the line that warm leases read.
    state: CachePadded<Mutex<State<T>>>,
    /// Signalled when the helper has work, and when a resize ends.
    changed: Condvar,
    /// `None` once the pool is torn down, though thread caches may still refer to this struct.
    source: CachePadded<RwLock<Option<Box<dyn Chunks>>>>,
    this: Weak<Central<T>>,
}

pub(crate) struct State<T: Tier> {
    pub(crate) heap: Heap,
    pub(crate) local: T::Locked,
    queue: queue::Queue,
    /// Bytes of blocks that come back by themselves when their copies end.
    pub(crate) dropped: usize,
    /// The latest fault that caused a write-off.
    lost_by: Option<Fault>,
    /// Whether some thread is at the source. One at a time, so the limit holds at every instant.
    resizing: bool,
    gated: bool,
    /// Keeps the gate closed for good.
    cacheless: bool,
    helper: helper::Status,
    /// The figures that only the central pool counts.
    pub(crate) stats: Stats,
}

pub(crate) type Guard<'a, T> = MutexGuard<'a, State<T>>;

impl Limits {
    pub(crate) fn check(self) -> Result<Limits> {
        let Limits { limit, reserve, idle } = self;
        if reserve > limit {
            let problem = format!("{reserve} bytes is more than the limit of {limit}");
            return Err(Error::config("reserve", problem + "; lower it, or raise `limit`"));
        }
        if limit < crate::carve::PAGE {
            return Err(Error::config(
                "limit",
                format!("{limit} bytes is too few; give 4 KiB or more"),
            ));
        }
        if idle.is_some_and(|idle| idle.is_zero()) {
            return Err(Error::config("release_idle_after", "it must be longer than zero"));
        }
        Ok(Limits { limit: limit.min(Class::MAX_BYTES), ..self })
    }
}

impl<T: Tier> Central<T> {
    /// An empty pool. Its owner must call [`Self::start`], and in the end [`Self::tear_down`].
    pub(crate) fn new(source: Box<dyn Chunks>, limits: Limits, tier: T) -> Arc<Central<T>> {
        let layout = source.layout(limits.limit);
        let limit = limits.limit / layout.granule() * layout.granule();
        let open = if barrier::is_asymmetric() { 0 } else { gate::NEEDS_FENCE };
        let state = State {
            heap: Heap::new(layout),
            local: T::Locked::default(),
            queue: queue::Queue::default(),
            dropped: 0,
            lost_by: None,
            resizing: false,
            gated: false,
            cacheless: false,
            helper: helper::Status::NotStarted,
            stats: Stats { limit, ..Stats::default() },
        };
        Arc::new_cyclic(|this| Central {
            gate: AtomicU8::new(open),
            open,
            process: Process::current(),
            limit,
            idle: limits.idle,
            tier,
            state: CachePadded::new(Mutex::new(state)),
            changed: Condvar::new(),
            source: CachePadded::new(RwLock::new(Some(source))),
            this: this.clone(),
        })
    }

    #[inline]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        self.state.lock()
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// Another owner of this struct, for a caller that may be about to drop the last one.
    pub(crate) fn share(&self) -> Arc<Central<T>> {
        self.this.upgrade().expect("a borrowed pool has an owner")
    }

    pub(crate) fn with_source<R>(&self, call: impl FnOnce(&dyn Chunks) -> R) -> R {
        call(self.source.read().as_deref().expect("only a pool with no owner lacks its source"))
    }

    /// The class for `padded` bytes, if the limit can ever hold it.
    #[inline]
    pub(crate) fn class_for(&self, requested: u128, padded: u128) -> Result<Class> {
        match usize::try_from(padded).ok().and_then(Class::of) {
            Some(class) if class.size() <= self.limit => Ok(class),
            _ => {
                self.lock().stats.refusals += 1;
                Err(Error::TooLarge { requested, limit: self.limit, buffer: Returned::NONE })
            }
        }
    }
}

impl<T: Tier> State<T> {
    #[inline]
    pub(crate) fn is_gated(&self) -> bool {
        self.gated
    }

    /// Carves a block, unless other requests are queued.
    #[inline]
    pub(crate) fn take(&mut self, class: Class) -> Option<Block> {
        let block = if self.queue.is_empty() { self.heap.take(class)? } else { return None };
        self.stats.cache_misses += 1;
        Some(block)
    }

    pub(crate) fn give(&mut self, block: Block) {
        self.heap.give(block);
        self.queue.fairness.came_back(block);
    }

    /// Notes that a block will come back when its copy ends.
    #[inline]
    pub(crate) fn expect_back(&mut self, block: Block) {
        self.dropped += block.size();
        if self.gated {
            self.queue.fairness.was_dropped(block);
        }
    }

    /// Gives up on a block. After a fault, every queued request fails with it.
    pub(crate) fn write_off(&mut self, block: Block, fault: Option<Fault>) {
        self.stats.written_off += block.size();
        self.queue.fairness.came_back(block);
        if let Some(fault) = fault {
            self.lost_by = Some(fault);
            self.queue.fail_all(fault);
        }
    }

    /// The statistics, given what the tier holds in caches and in copies not yet dropped.
    pub(crate) fn stats(&self, cached: usize, flying: usize) -> Stats {
        let (reserved, taken) = (self.heap.reserved(), self.heap.taken());
        // The tier's figures were read a moment apart, so they are made to fit.
        let live = taken - self.dropped - self.stats.written_off;
        let cached = cached.min(live);
        let leased = (live - cached).saturating_sub(flying);
        Stats {
            reserved,
            leased,
            in_flight: taken - cached - leased,
            cached,
            free: reserved - taken,
            largest_free_run: self.heap.largest_free_run(),
            ..self.stats
        }
    }

    /// The blocks of each class, given how many of them are cached.
    pub(crate) fn class_stats(&self, cached: impl Fn(Class) -> usize) -> ClassStats {
        let row = |(class, taken): (Class, usize)| {
            let cached = cached(class).min(taken);
            ClassRow { block_size: class.size(), in_use: taken - cached, cached }
        };
        ClassStats { classes: self.heap.census().into_iter().map(row).collect() }
    }
}
