//! The gate, which turns the caches off for as long as any request is queued.

use std::{
    mem,
    sync::atomic::Ordering::{Relaxed, Release},
};

use super::{Central, State, Tier};

/// The gate's bit for "caches may not be used".
pub(crate) const CLOSED: u8 = 1;
/// The gate's bit for "this system has no asymmetric fence".
pub(super) const NEEDS_FENCE: u8 = 2;

/// A request for this fraction of the limit or more is placed with the caches empty. Few such
/// blocks fit, so one that is placed beside a cached block can leave no room for the next.
const PLACED_WITH_EMPTY_CACHES: usize = 16;

/// The gate as the holder of the lock knows it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Gate {
    Open,
    /// It opens when the lock is released with no request queued.
    Closed,
    ClosedForGood,
}

impl<T: Tier> State<T> {
    #[inline(always)]
    pub(crate) fn is_gate_closed(&self) -> bool {
        self.gate != Gate::Open
    }
}

impl<T: Tier> Central<T> {
    /// Whether caches should be emptied before a block of this class is carved.
    #[inline(always)]
    pub(crate) fn needs_empty_caches(&self, class: crate::carve::Class) -> bool {
        class.size() >= self.limit / PLACED_WITH_EMPTY_CACHES
    }

    /// Empties the caches, and keeps them empty until the lock is released with nothing queued.
    pub(crate) fn close_gate(&self, state: &mut State<T>) {
        if state.gate == Gate::Open {
            state.gate = Gate::Closed;
            // The tier orders this store, with a fence or with its own locks.
            self.gate.store(self.open | CLOSED, Relaxed);
            let locked = mem::take(&mut state.tier);
            self.tier.reclaim(&locked, |block| state.give(block));
            state.tier = locked;
        }
    }

    /// Empties the caches for good.
    pub(crate) fn stop_caching(&self, state: &mut State<T>) {
        self.close_gate(state);
        state.gate = Gate::ClosedForGood;
    }

    pub(super) fn reopen_gate(&self, state: &mut State<T>) {
        if state.gate == Gate::Closed {
            state.gate = Gate::Open;
            // Publishes what was done to the caches to their owners, who load with `Acquire`.
            self.gate.store(self.open, Release);
        }
    }

    /// Runs `inspect` with the gate closed, but leaves the caches as they are.
    pub(crate) fn pause_caches<R>(&self, state: &State<T>, inspect: impl FnOnce() -> R) -> R {
        self.gate.store(self.open | CLOSED, Relaxed);
        let result = inspect();
        if state.gate == Gate::Open {
            self.gate.store(self.open, Release);
        }
        result
    }
}
