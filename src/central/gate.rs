//! The gate, which turns the caches off for as long as any request is queued.

use std::{
    sync::atomic::Ordering::{Relaxed, Release},
    task::Waker,
};

use super::{Central, Guard, State, Tier};

/// The gate's bit for "caches may not be used".
pub(crate) const CLOSED: u8 = 1;
/// The gate's bit for "this system has no asymmetric fence".
pub(super) const NEEDS_FENCE: u8 = 2;

impl<T: Tier> Central<T> {
    /// Empties the caches, and keeps them empty until the next [`Self::settle`].
    pub(crate) fn close_gate(&self, state: &mut State<T>) {
        if !std::mem::replace(&mut state.gated, true) {
            // The tier orders this store, with a fence or with its own locks.
            self.gate.store(self.open | CLOSED, Relaxed);
            T::reclaim(self, state);
        }
    }

    /// Empties the caches for good.
    pub(crate) fn stop_caching(&self, state: &mut State<T>) {
        state.cacheless = true;
        self.close_gate(state);
    }

    /// Runs `inspect` with the gate closed, but leaves the caches as they are.
    pub(crate) fn pause<R>(&self, state: &State<T>, inspect: impl FnOnce() -> R) -> R {
        self.gate.store(self.open | CLOSED, Relaxed);
        let result = inspect();
        if !state.gated {
            self.gate.store(self.open, Release);
        }
        result
    }

    /// Unlocks, after serving the queue. Every change to the state ends with this call, unless
    /// the gate was open throughout.
    #[inline]
    pub(crate) fn settle(&self, state: Guard<'_, T>) {
        if state.gated {
            self.settle_gated(state);
        }
    }

    fn settle_gated(&self, mut state: Guard<'_, T>) {
        state.serve();
        self.call_helper(&mut state);
        if state.queue.is_empty() && !state.cacheless {
            state.gated = false;
            // Publishes what was done to the caches to their owners, who load with `Acquire`.
            self.gate.store(self.open, Release);
        }
        let woken = state.queue.take_woken();
        drop(state);
        woken.into_iter().for_each(Waker::wake);
    }
}
