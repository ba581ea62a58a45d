//! Whether a shelf's bins are worth what they cost.
//!
//! A block that waits in a bin keeps the free runs on each side of it apart, and a pool of large,
//! mixed sizes then grows for want of one long run. So the bins *rest*, and keep nothing for reuse,
//! when they are seldom hit, and when the pool has just run short. Time is counted in evictions,
//! which happen only off the warm path.

/// Bins that serve a fifth of a thread's leases pay their way.
const PER_HIT: i32 = 4;
/// Evictions that bins may go on for with no hit: when new, and at most. A loader drops a whole
/// batch before it leases the next.
const TRIAL: i32 = 128;
const MOST: i32 = 2048;
/// The length of a rest. Much shorter ones end before a growing pool has reached its size.
const REST: i32 = 4096;

/// Positive while the bins are in use.
pub(super) struct Credit(i32);

impl Credit {
    pub(super) fn new() -> Credit {
        Credit(TRIAL)
    }

    #[inline(always)]
    pub(super) fn is_good(&self) -> bool {
        self.0 > 0
    }

    #[inline(always)]
    pub(super) fn hit(&mut self) {
        self.0 = (self.0 + PER_HIT).min(MOST);
    }

    /// Counts an eviction, and says whether a rest begins with it.
    #[inline]
    pub(super) fn evicted(&mut self) -> bool {
        self.0 = if self.0 > -REST { self.0 - 1 } else { TRIAL };
        self.0 == 0
    }

    /// The pool has had to take every cache back. Bins go on only if they have been doing well.
    pub(super) fn shortage(&mut self) {
        self.0 = (self.0 - MOST / 2).max(0);
    }
}
