//! The central pool that the host and device pools share: one heap under one lock, the hard
//! limit, growth, and the queue of requests that cannot be served yet.
//!
//! No driver call and no waker runs under the lock.

mod acquire;
mod fairness;
mod guard;
mod helper;
mod observer;
mod queue;
mod refusal;
mod resize;
mod serve;
mod state;
mod switch;
#[cfg(test)]
mod tests;

use std::{
    ops::Range,
    sync::{Arc, Weak},
    time::Duration,
};

pub(crate) use acquire::Wait;
use crossbeam::utils::CachePadded;
pub(crate) use guard::Guard;
pub use observer::ChunkEvent;
pub(crate) use observer::Observer;
use parking_lot::RwLock;
pub(crate) use state::State;
pub(crate) use switch::CACHES_DISABLED;

use crate::base::{
    error::{Error, PoolKind, Result},
    os::fork::Process,
    sync::{AtomicU8, Condvar, Lock, barrier},
};
use crate::heap::{
    carve::{Block, Class, Heap},
    source::{Chunks, Hygiene},
};

/// What lies between leases and the central pool: caches, and blocks that the GPU still uses.
pub(crate) trait Tier: Send + Sync + Sized + 'static {
    /// What the tier keeps under the central lock.
    type Locked: Default + Send;

    fn kind(&self) -> PoolKind;

    /// What is done to the bytes of chunks as they come and go. Only host memory can have any.
    fn hygiene(&self) -> Option<Hygiene> {
        None
    }

    /// Empties the caches that can be emptied under the lock. They have just been disabled.
    fn reclaim(&self, _: &Self::Locked, _give: impl FnMut(Block)) {}

    /// Bytes of the blocks whose copies have not been dropped or waited for.
    fn held_in_flight(&self, _: &Self::Locked) -> usize {
        0
    }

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
    /// While this has [`CACHES_DISABLED`], caches are empty and stay so, and every block that is
    /// dropped comes here. That holds for as long as any request is queued, so no drop misses one.
    pub(crate) cache_flags: AtomicU8,
    /// The flags while caches are enabled.
    usual_flags: u8,
    pub(crate) process: Process,
    /// A multiple of the source's granule.
    limit: usize,
    idle: Option<Duration>,
    pub(crate) tier: T,
    /// Padded, so that taking the lock never disturbs the line that warm leases read.
    state: CachePadded<Lock<State<T>>>,
    /// Signalled when the helper has work, and when a resize ends.
    changed: Condvar,
    /// `None` once the pool is torn down, though thread caches may still refer to this struct.
    source: CachePadded<RwLock<Option<Box<dyn Chunks>>>>,
    /// It is cleared at teardown, so that whatever the callback owns is dropped then.
    observer: RwLock<Observer>,
    this: Weak<Central<T>>,
}

impl Limits {
    pub(crate) fn check(self) -> Result<Limits> {
        let Limits { limit, reserve, idle } = self;
        if reserve > limit {
            let problem = format!("{reserve} bytes is more than the limit of {limit}");
            return Err(Error::config("reserve", problem + "; lower it, or raise `limit`"));
        }
        if limit < crate::heap::carve::PAGE {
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
        let usual_flags = if barrier::is_asymmetric() { 0 } else { switch::NEEDS_BARRIER };
        let state = State::new(Heap::new(layout, limit));
        Arc::new_cyclic(|this| Central {
            cache_flags: AtomicU8::new(usual_flags),
            usual_flags,
            process: Process::current(),
            limit,
            idle: limits.idle,
            tier,
            state: CachePadded::new(Lock::new(state)),
            changed: Condvar::default(),
            source: CachePadded::new(RwLock::new(Some(source))),
            observer: RwLock::default(),
            this: this.clone(),
        })
    }

    /// Call this before [`Self::start`], so that the observer hears of the reserve.
    pub(crate) fn observe(&self, observer: Observer) {
        *self.observer.write() = observer;
    }

    pub(crate) fn limit(&self) -> usize {
        self.limit
    }

    /// The addresses of every chunk. A forked child has none.
    pub(crate) fn chunks(&self) -> Vec<Range<usize>> {
        if self.process.forked() { Vec::new() } else { self.lock().heap.chunks() }
    }

    pub(crate) fn starts_chunk(&self, addr: usize) -> bool {
        self.lock().heap.starts_chunk(addr)
    }

    /// Another owner of this struct, for a caller that may be about to drop the last one.
    pub(crate) fn share(&self) -> Arc<Central<T>> {
        self.this.upgrade().expect("a borrowed pool has an owner")
    }

    pub(crate) fn with_source<R>(&self, call: impl FnOnce(&dyn Chunks) -> R) -> R {
        call(self.source.read().as_deref().expect("only a pool with no owner lacks its source"))
    }
}
