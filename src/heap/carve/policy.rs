//! How much a pool of separate chunks grows by, and why.
//!
//! A large chunk saves pin calls, and its free runs merge into long ones. A small chunk leaves less
//! unused at the pool's peak. The peaks quoted here are reserved bytes over live bytes, as the mean
//! of rescaled and shuffled forms of the traces in `docs/benchmarks.md`.

use super::Class;
use crate::base::sizes::{KIB, MIB};

/// The driver pins no less than this, however little it is asked for.
const MIN_STEP: usize = 2 * MIB;
/// The first chunks are that small too, while the requests are, so a small program holds little.
const SMALL_POOL: usize = 2 * MIN_STEP;
/// Such a request, unless the source says otherwise. Batches of larger blocks could not go round between
/// threads in so small a pool, and it would empty their caches again and again instead of growing.
pub(crate) const SMALL_REQUEST: usize = 32 * KIB;
/// Pinning this much stalls the process for about 0.1 s, so only a larger request pins more.
const MAX_STEP: usize = 256 * MIB;
/// A chunk for several requests is at most this fraction of the limit, so that one lasting lease
/// cannot tie up much of it.
pub(super) const SHARE_OF_LIMIT: usize = 8;
/// The pool grows by this fraction of what it has. It then reaches 4 GiB in 34 pin calls instead of
/// 125. Growing by a quarter overshoots: `jpeg-files` peaks at 1.36 instead of 1.25.
const SHARE_OF_RESERVED: usize = 8;
/// Runs merge only within a chunk, so a chunk has room for this many requests. With room for one,
/// `llm-requests` takes 21 pin calls instead of 13, and peaks at 1.45 instead of 1.39.
const REQUESTS_PER_CHUNK: usize = 4;

/// The least that a pool with this limit grows by. The source prefers `at_most`.
pub(crate) fn least_step(limit: usize, at_most: usize) -> usize {
    (limit / SHARE_OF_LIMIT).clamp(MIN_STEP, at_most)
}

/// A pool that has no free run for a request.
pub(super) struct Growing {
    pub(super) limit: usize,
    pub(super) least_step: usize,
    pub(super) small_request: usize,
    pub(super) reserved: usize,
    /// Bytes of all the chunks that are wholly free, and of the longest of them.
    pub(super) free_chunks: usize,
    pub(super) longest_free_chunk: usize,
    /// The most that the limit lets it add.
    pub(super) room: usize,
}

impl Growing {
    /// The length of the chunk to add for a block of this class.
    pub(super) fn chunk_len(&self, class: Class) -> usize {
        // Whole blocks, or whole slabs. A tail that more of the same size cannot use would make a
        // pool of 20 MiB leases 12% larger.
        let unit = class.slots() * class.size();
        let whole = self.step(class).min(self.room) / unit * unit;
        whole.max(self.headroom(class.span()).min(self.room)).max(class.span())
    }

    fn step(&self, class: Class) -> usize {
        if self.reserved < SMALL_POOL && class.size() <= self.small_request {
            return MIN_STEP.min(self.least_step);
        }
        let several = REQUESTS_PER_CHUNK * class.span().min(self.least_step);
        let several = several.min(self.reserved).min(self.limit / SHARE_OF_LIMIT);
        (self.reserved / SHARE_OF_RESERVED).max(several).clamp(self.least_step, MAX_STEP)
    }

    /// A pool that is mostly free chunks, all too short, is serving a size that keeps rising. It
    /// doubles its longest chunk, so a size that rises to 500 MiB takes 5 pin calls instead of 159.
    fn headroom(&self, request: usize) -> usize {
        let outgrown = 2 * self.free_chunks >= self.reserved && self.longest_free_chunk < request;
        if outgrown { (2 * self.longest_free_chunk).min(request + MAX_STEP) } else { 0 }
    }
}
