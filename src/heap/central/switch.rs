//! The switch that disables the caches for as long as any request is queued.

use std::{
    mem,
    sync::atomic::Ordering::{Relaxed, Release},
};

use super::{Central, State, Tier};

/// The bit of `cache_flags` for "caches may not be used".
pub(crate) const CACHES_DISABLED: u8 = 1;
/// The bit of `cache_flags` for "this system has no `membarrier`".
pub(super) const NEEDS_BARRIER: u8 = 2;

/// The caches are emptied before carving a block of at least the limit divided by this. Few such
/// blocks fit, so one that is placed beside a cached block can leave no room for the next.
const PLACED_WITH_EMPTY_CACHES: usize = 16;

/// Whether the caches may be used, as the holder of the lock knows it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Caches {
    Enabled,
    /// They are enabled again when the lock is released with no request queued.
    Disabled,
    DisabledForGood,
}

impl<T: Tier> State<T> {
    #[inline(always)]
    pub(crate) fn are_caches_disabled(&self) -> bool {
        self.caches != Caches::Enabled
    }
}

impl<T: Tier> Central<T> {
    /// Whether caches should be emptied before a block of this class is carved.
    #[inline(always)]
    pub(crate) fn needs_empty_caches(&self, class: crate::heap::carve::Class) -> bool {
        class.size() >= self.limit / PLACED_WITH_EMPTY_CACHES
    }

    /// Empties the caches, and keeps them empty until the lock is released with nothing queued.
    pub(crate) fn disable_caches(&self, state: &mut State<T>) {
        if state.caches == Caches::Enabled {
            state.caches = Caches::Disabled;
            // The tier orders this store, with a barrier or with its own locks.
            self.cache_flags.store(self.usual_flags | CACHES_DISABLED, Relaxed);
            let locked = mem::take(&mut state.tier);
            self.tier.reclaim(&locked, |block| state.give(block));
            state.tier = locked;
        }
    }

    /// Empties the caches for good.
    pub(crate) fn disable_caches_for_good(&self, state: &mut State<T>) {
        self.disable_caches(state);
        state.caches = Caches::DisabledForGood;
    }

    pub(super) fn enable_caches(&self, state: &mut State<T>) {
        if state.caches == Caches::Disabled {
            state.caches = Caches::Enabled;
            // Publishes what was done to the caches to their owners, who load with `Acquire`.
            self.cache_flags.store(self.usual_flags, Release);
        }
    }

    /// Runs `inspect` with the caches disabled, but leaves their blocks in them.
    pub(crate) fn pause_caches<R>(&self, state: &State<T>, inspect: impl FnOnce() -> R) -> R {
        self.cache_flags.store(self.usual_flags | CACHES_DISABLED, Relaxed);
        let result = inspect();
        if state.caches == Caches::Enabled {
            self.cache_flags.store(self.usual_flags, Release);
        }
        result
    }
}
