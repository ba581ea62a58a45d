//! A lock for work that takes tens of nanoseconds, and a condition variable that works with it.
//!
//! An ordinary mutex needs an atomic read-modify-write to unlock, to learn whether anyone sleeps on it.
//! That is a fifth of the cost of a lease from the heap. Nobody sleeps on this lock, so a plain store
//! unlocks it. A thread that finds it taken spins, then yields, then naps between tries.

use std::{
    sync::atomic::Ordering::{Acquire, Relaxed, Release},
    time::Duration,
};

use crossbeam::utils::Backoff;
use parking_lot::lock_api::{self, RawMutex};

use crate::base::sync::ConstAtomicBool;

pub(crate) type Lock<T> = lock_api::Mutex<Taken, T>;
pub(crate) type LockGuard<'a, T> = lock_api::MutexGuard<'a, Taken, T>;

/// A holder that takes this long has been preempted, and may need the waiter's core.
const NAP: Duration = Duration::from_micros(20);

pub(crate) struct Taken(ConstAtomicBool);

// SAFETY: only one swap can find the flag clear, and `Acquire` pairs with the `Release` that cleared it.
unsafe impl RawMutex for Taken {
    const INIT: Taken = Taken(ConstAtomicBool::new(false));
    type Guard = ();

    #[inline(always)]
    fn lock(&self) {
        self.try_lock().unwrap_or_else(|| self.lock_slowly());
    }

    #[inline(always)]
    fn try_lock(&self) -> Option<()> {
        (!self.0.swap(true, Acquire)).then_some(())
    }

    #[inline(always)]
    unsafe fn unlock(&self, (): ()) {
        self.0.store(false, Release);
    }

    fn is_locked(&self) -> bool {
        self.0.load(Relaxed)
    }
}

impl Taken {
    #[cold]
    fn lock_slowly(&self) {
        let backoff = Backoff::new();
        while self.is_locked() || self.try_lock().is_none() {
            if backoff.is_completed() { std::thread::sleep(NAP) } else { backoff.snooze() }
        }
    }
}

/// A condition variable for any lock.
#[derive(Default)]
pub(crate) struct Condvar {
    /// A waiter holds this from before it unlocks until it sleeps, so no signal falls between the two.
    gate: parking_lot::Mutex<()>,
    sleepers: parking_lot::Condvar,
}

impl Condvar {
    pub(crate) fn notify_all(&self) {
        drop(self.gate.lock());
        self.sleepers.notify_all();
    }
}

/// Sleeps until notified, or for `timeout` if there is one.
pub(crate) fn wait<'a, R: RawMutex, T>(
    condvar: &Condvar,
    mut guard: lock_api::MutexGuard<'a, R, T>,
    timeout: Option<Duration>,
) -> lock_api::MutexGuard<'a, R, T> {
    let mut gate = condvar.gate.lock();
    lock_api::MutexGuard::unlocked(&mut guard, move || match timeout {
        Some(timeout) => _ = condvar.sleepers.wait_for(&mut gate, timeout),
        None => condvar.sleepers.wait(&mut gate),
    });
    guard
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn threads_that_take_turns_miss_no_signal() {
        const TURNS: usize = if cfg!(miri) { 20 } else { 2000 };
        let (turn, changed) = (&Lock::new(0), &Condvar::default());
        std::thread::scope(|scope| {
            for player in 0..4 {
                scope.spawn(move || {
                    for _ in 0..TURNS {
                        let mut turn = turn.lock();
                        while *turn % 4 != player {
                            turn = wait(changed, turn, None);
                        }
                        *turn += 1;
                        changed.notify_all();
                    }
                });
            }
        });
        assert_eq!(*turn.lock(), 4 * TURNS);
    }
}
