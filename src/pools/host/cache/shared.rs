//! A thread's cache, made safe for other threads to take from.
//!
//! The *owner* is the cache's thread, and a *visitor* is any other thread that needs the cache.
//!
//! The owner sets `busy`, then reads the pool's cache flags. A visitor holds the central lock, sets
//! the flag that disables caches, then reads `busy`. With a memory barrier between each side's
//! store and load, at least one sees the other: the owner backs off, or the visitor waits for it.
//! The owner's barrier is only for the compiler, because the visitor's is a `membarrier`, which acts
//! on every thread. So the owner makes no atomic read-modify-write, and writes only its own memory.
//!
//! An owner that holds the central lock needs none of this, since no visitor can be at work.

use std::sync::{
    Arc,
    atomic::{
        AtomicUsize,
        Ordering::{Acquire, Relaxed, Release, SeqCst},
    },
};

use super::{Policy, ThreadCache, rest::Rest};
use crate::base::sync::{self, AtomicBool, AtomicU8, UnsafeCell, barrier};
use crate::heap::central::CACHES_DISABLED;

/// One thread's part of the statistics. A lease may be counted up on one thread and down on another,
/// so the figures wrap, and mean something only when summed over all threads.
#[derive(Default)]
pub(crate) struct Counters {
    pub(crate) hits: AtomicUsize,
    pub(crate) rounding: AtomicUsize,
    /// Bytes of the leases that an `InFlight` holds.
    pub(crate) in_flight: AtomicUsize,
}

impl Counters {
    /// Adds these figures to `total`, which other threads may be adding to as well.
    pub(super) fn add_to(&self, total: &Counters) {
        total.hits.fetch_add(self.hits.load(Relaxed), Relaxed);
        total.rounding.fetch_add(self.rounding.load(Relaxed), Relaxed);
        total.in_flight.fetch_add(self.in_flight.load(Relaxed), Relaxed);
    }
}

/// Adds to a counter that only this thread writes.
#[inline(always)]
pub(crate) fn bump(counter: &AtomicUsize, amount: usize) {
    counter.store(counter.load(Relaxed).wrapping_add(amount), Relaxed);
}

#[repr(C, align(128))]
pub(crate) struct SharedCache {
    busy: AtomicBool,
    /// A copy of [`ThreadCache::bytes`] that any thread may read.
    pub(crate) bytes: AtomicUsize,
    pub(crate) counters: Counters,
    pub(super) rest: Rest,
    blocks: UnsafeCell<ThreadCache>,
}

// SAFETY: the protocol above gives `blocks` to one thread at a time, and the rest is atomic.
unsafe impl Sync for SharedCache {}

impl SharedCache {
    pub(super) fn new(policy: Policy) -> SharedCache {
        SharedCache {
            busy: AtomicBool::new(false),
            bytes: AtomicUsize::new(0),
            counters: Counters::default(),
            rest: Rest::new(),
            blocks: UnsafeCell::new(ThreadCache::new(policy)),
        }
    }

    /// Runs `access` on the blocks, unless caches are disabled.
    ///
    /// # Safety
    ///
    /// The caller is the owner, `flags` are its pool's, and `access` does not use this cache again.
    #[inline(always)]
    pub(super) unsafe fn try_access<R>(
        &self,
        flags: &AtomicU8,
        access: impl FnOnce(&mut ThreadCache) -> Option<R>,
    ) -> Option<R> {
        self.busy.store(true, Relaxed);
        barrier::light();
        // `Acquire` pairs with the `Release` that enables caches after a visit.
        let enabled = flags.load(Acquire) == 0 || are_enabled_after_barrier(flags);
        // SAFETY: a visitor that disabled caches after that load will see `busy`, and wait.
        let result = if enabled { unsafe { self.access(access) } } else { None };
        self.busy.store(false, Release);
        result
    }

    /// # Safety
    ///
    /// Nothing else uses the blocks until this returns.
    #[inline(always)]
    pub(super) unsafe fn access<R>(&self, access: impl FnOnce(&mut ThreadCache) -> R) -> R {
        self.blocks.with_mut(|blocks| {
            // SAFETY: the caller has the blocks to itself, so this is the only reference to them.
            let blocks = unsafe { &mut *blocks };
            let result = access(blocks);
            self.bytes.store(blocks.bytes(), Relaxed);
            result
        })
    }
}

/// For flags that are not zero: caches are disabled, or the system has no `membarrier`.
#[cfg_attr(target_os = "linux", cold)]
#[inline]
fn are_enabled_after_barrier(flags: &AtomicU8) -> bool {
    sync::fence(SeqCst);
    flags.load(Acquire) & CACHES_DISABLED == 0
}

/// Gives `visit` every thread's cache in turn.
///
/// # Safety
///
/// `caches` is borrowed from under the central lock, and caches are disabled throughout.
pub(crate) unsafe fn visit_all(
    caches: &slab::Slab<Arc<SharedCache>>,
    mut visit: impl FnMut(&mut ThreadCache),
) {
    if !caches.is_empty() {
        barrier::heavy();
    }
    for (_, cache) in caches {
        // An owner is busy for nanoseconds, unless it was preempted. `Acquire` pairs with its
        // `Release`, so that all it did to the cache is visible.
        while cache.busy.load(Acquire) {
            sync::yield_now();
        }
        // SAFETY: the owner is not at work, and will see the flag before it starts again.
        unsafe { cache.access(&mut visit) }
    }
}
