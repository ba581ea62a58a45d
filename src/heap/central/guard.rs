//! The guard of the central lock, which serves the queue after every change to the state.

use std::{
    mem,
    ops::{Deref, DerefMut},
    thread,
    time::Duration,
};

use super::{Central, State, Tier};
use crate::base::{
    os,
    sync::{self, LockGuard},
};

/// The locked state. If it was changed while caches were disabled, dropping this serves the queue,
/// unlocks, and then calls wakers. So the dropping thread must hold no other lock of the pool's.
pub(crate) struct Guard<'a, T: Tier> {
    central: &'a Central<T>,
    /// `None` only while this drops or waits.
    state: Option<LockGuard<'a, State<T>>>,
    changed: bool,
}

impl<T: Tier> Central<T> {
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        Guard { central: self, state: Some(self.state.lock()), changed: false }
    }

    /// Locks the state, or returns `None` if caches are disabled. While they are enabled no request
    /// is queued, so this guard need not serve the queue when it drops.
    #[inline(always)]
    pub(crate) fn lock_if_caching(&self) -> Option<impl DerefMut<Target = State<T>>> {
        Some(self.state.lock()).filter(|state| !state.are_caches_disabled())
    }

    /// As [`Self::lock_if_caching`], but it also returns `None` if another thread has the lock.
    #[inline(always)]
    pub(crate) fn try_lock_if_caching(&self) -> Option<impl DerefMut<Target = State<T>>> {
        self.state.try_lock().filter(|state| !state.are_caches_disabled())
    }

    /// Runs `access` on what the tier keeps under the lock. No waker is called.
    pub(crate) fn with_tier_state<R>(&self, access: impl FnOnce(&mut T::Locked) -> R) -> R {
        access(&mut self.state.lock().tier)
    }

    #[cold]
    fn serve_and_unlock(&self, mut state: LockGuard<'_, State<T>>) {
        state.serve();
        self.call_helper(&mut state);
        if state.queue.is_empty() {
            self.enable_caches(&mut state);
        }
        // A waker may call into the pool, and must not find its own thread in the middle of a
        // resize. It is called when that ends, or at the next change by another thread.
        if !state.queue.to_wake.is_empty() && state.resizer != Some(thread::current().id()) {
            let wakers = mem::take(&mut state.queue.to_wake);
            drop(state);
            wakers.into_iter().for_each(os::wake::wake);
        }
    }
}

impl<T: Tier> Guard<'_, T> {
    /// Unlocks until the pool's condition variable is signalled, or for `timeout` if there is one.
    pub(super) fn wait(&mut self, timeout: Option<Duration>) {
        debug_assert!(!self.changed, "the queue would not see the change");
        self.state =
            self.state.take().map(|state| sync::wait(&self.central.changed, state, timeout));
    }
}

impl<T: Tier> Deref for Guard<'_, T> {
    type Target = State<T>;

    #[inline(always)]
    fn deref(&self) -> &State<T> {
        self.state.as_ref().expect("locked")
    }
}

impl<T: Tier> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut State<T> {
        self.changed = true;
        self.state.as_mut().expect("locked")
    }
}

impl<T: Tier> Drop for Guard<'_, T> {
    #[inline(always)]
    fn drop(&mut self) {
        if let Some(state) = self.state.take()
            && self.changed
            && state.are_caches_disabled()
        {
            self.central.serve_and_unlock(state);
        }
    }
}
