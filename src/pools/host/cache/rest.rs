//! Whether a thread's cache pays its way.
//!
//! A hit saves about as much as is wasted on a block that is cached and then freed by a miss. So a cache
//! that loses more blocks that way than it serves takes a rest, and drops go straight to the heap. The rest
//! ends early if the heap's lock is found taken: with several threads, a cache pays even if it never
//! hits, since a miss frees its blocks under the lock that the miss takes anyway.

#![forbid(unsafe_code)]

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::policy::MAX_BLOCKS;

/// A rest lasts for this many drops, which is some 60 us of the pool's time.
pub(super) const DROPS: usize = 1024;
/// How many more blocks than it serves a cache may free, while it warms up. Trying again after each
/// rest then wastes some 3% of what caching always would.
pub(super) const WARM_UP: usize = 32;

/// Only the cache's own thread uses these figures.
pub(super) struct Rest {
    drops_left: AtomicUsize,
    /// The cache's hits less the blocks that it has freed, as of the last time that it freed any.
    credit: AtomicUsize,
    hits_then: AtomicUsize,
}

impl Rest {
    pub(super) fn new() -> Rest {
        Rest { drops_left: 0.into(), credit: WARM_UP.into(), hits_then: 0.into() }
    }

    #[inline(always)]
    pub(super) fn is_on(&self) -> bool {
        self.drops_left.load(Relaxed) > 0
    }

    /// Counts a drop of a resting thread. One that could not go `straight` to the heap ends the rest.
    #[inline(always)]
    pub(super) fn dropped(&self, straight: bool) {
        self.drops_left
            .store(if straight { self.drops_left.load(Relaxed) - 1 } else { 0 }, Relaxed);
    }

    /// Counts blocks that were cached in vain, given the thread's hits so far.
    #[inline(always)]
    pub(super) fn freed(&self, blocks: usize, hits: usize) {
        if blocks == 0 {
            return;
        }
        let earned = self.credit.load(Relaxed) + hits.wrapping_sub(self.hits_then.load(Relaxed));
        let credit = earned.checked_sub(blocks).unwrap_or_else(|| {
            self.drops_left.store(DROPS, Relaxed);
            WARM_UP
        });
        // Past hits excuse no more than one cacheful.
        self.credit.store(credit.min(MAX_BLOCKS), Relaxed);
        self.hits_then.store(hits, Relaxed);
    }
}
