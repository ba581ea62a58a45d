//! What the caches keep, and why.
//!
//! A cached block saves a lock, but it also keeps the free runs on each side of it apart. So:
//!
//! 1. A thread keeps the block that it dropped last, whatever its size, and others up to a bound.
//! 2. A full cache frees its largest blocks, since one of those takes the room of many small ones.
//! 3. A miss frees the cached blocks that could be in its way, while it holds the lock anyway.
//! 4. A thread keeps only the size classes that it leases. It sends the others to the depot, small
//!    ones in batches.
//! 5. A cache whose misses free more blocks than it serves takes none for a while; see `rest.rs`.
//!
//! The peaks quoted here are reserved bytes over live bytes, on the traces in `docs/benchmarks.md`.

#![forbid(unsafe_code)]

use std::hint::select_unpredictable;

use crate::base::sizes::MIB;
use crate::heap::carve::Class;

/// A cache holds at most this fraction of the limit. More would fragment a pool that is tight.
const SHARE_OF_LIMIT: usize = 256;
/// And at most this, which is a loader's batch of 256 ordinary JPEG files.
const MAX_CACHE_BYTES: usize = 32 * MIB;
/// How many classes there are of up to [`MAX_CACHE_BYTES`].
pub(super) const CLASSES: usize = 256;

/// How many blocks a cache holds: four such batches, in 16 KiB of bookkeeping.
pub(super) const MAX_BLOCKS: usize = 1024;
/// How many of those may be of one class. The rest go to the depot, so that a thread that drops far
/// more than it leases still feeds the others.
const MAX_PER_CLASS: usize = 128;

/// A full cache is cut down to this many quarters of its bounds. One lock then serves many drops,
/// and small sizes that are no longer used can never fill the cache.
const QUARTERS_AFTER_EVICTION: usize = 3;

/// Every miss frees the cached blocks of more than this fraction of the bound, which is 1 MiB at
/// most. Without that, `wide-contexts` peaks at 1.38 instead of 1.20 on `Expandable`.
const LARGE_BLOCK: usize = 32;
/// A miss of at least this fraction of the bound frees the small blocks too. Filling 8 MiB takes far
/// longer than the hits that are lost, and `llm-requests` peaks at 1.17 instead of 1.32 there.
const HUGE_MISS: usize = 4;

/// A batch has this many blocks, or as many as make [`BATCH_BYTES`]. That is enough to make the
/// depot's atomic operations cost about a nanosecond for each block.
pub(super) const MAX_BATCH: usize = 32;
const BATCH_BYTES: usize = 2 * MIB;
/// The depot holds this many batches of one class, which is two for each of sixteen producers.
pub(super) const DEPOT_BATCHES: usize = 32;
/// And as many bytes as this many caches.
const DEPOT_CACHES: usize = 2;

/// What a thread has done with one size class.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Demand {
    /// It has at most dropped blocks that other threads leased, as a loader's consumer does.
    NeverLeased,
    Leased,
}

/// The sizes above, worked out for one pool.
#[derive(Clone, Copy)]
pub(crate) struct Policy {
    /// The most bytes in one thread's cache, besides its last block.
    pub(super) cache_bytes: usize,
    batch_bytes: usize,
    least_large: Class,
}

impl Policy {
    pub(crate) fn new(limit: usize) -> Policy {
        let cache_bytes = (limit / SHARE_OF_LIMIT).min(MAX_CACHE_BYTES);
        let least_large = Class::of(cache_bytes / LARGE_BLOCK + 1).expect("it is a small size");
        Policy { cache_bytes, batch_bytes: BATCH_BYTES.min(cache_bytes / 2), least_large }
    }

    /// The least class that a miss of `class` frees, if it frees any.
    ///
    /// `variety` is the size of one block of each class that the thread has leased. While all of
    /// those fit in the cache, misses soon stop by themselves, and freeing would only prolong them.
    #[inline(always)]
    pub(super) fn least_freed_by_miss(self, class: Class, variety: usize) -> Option<Class> {
        let is_huge = class.size() >= self.cache_bytes / HUGE_MISS;
        let least = select_unpredictable(is_huge, Class::LEAST, self.least_large);
        (variety > self.cache_bytes).then_some(least)
    }

    /// Whether a cache that was full, and now holds this much, should go on freeing blocks.
    #[inline(always)]
    pub(super) fn evicts_more(self, bytes: usize, blocks: usize) -> bool {
        4 * bytes > QUARTERS_AFTER_EVICTION * self.cache_bytes
            || 4 * blocks > QUARTERS_AFTER_EVICTION * MAX_BLOCKS
    }

    /// How many blocks of this class move through the depot together.
    pub(super) fn batch_len(self, class: Class) -> usize {
        (self.batch_bytes / class.size()).clamp(1, MAX_BATCH)
    }

    /// Whether a thread that has `held` blocks of a class in its list should pass on the next,
    /// with the rest of a batch.
    #[inline(always)]
    pub(super) fn is_surplus(self, class: Class, demand: Demand, held: usize) -> bool {
        match demand {
            Demand::Leased => held >= MAX_PER_CLASS,
            // The same as `held + 1 >= batch_len`, with no division.
            Demand::NeverLeased => {
                held + 1 >= MAX_BATCH || (held + 2) * class.size() > self.batch_bytes
            }
        }
    }

    pub(super) fn depot_bytes(self) -> usize {
        DEPOT_CACHES * self.cache_bytes
    }
}
