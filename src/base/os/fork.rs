//! Telling a forked child from its parent.
//!
//! A child inherits locks that no thread will release, a driver that cannot be used, and pinned
//! memory that the parent still shares. So it leaves all that it inherited alone.

use std::sync::{
    Once,
    atomic::{
        AtomicPtr, AtomicU32,
        Ordering::{Acquire, Relaxed, Release},
    },
};

use crate::base::error::{Error, Result, Returned};

/// How many forks lie between the first process and this one. Written only in a child that has
/// one thread, so no ordering is needed.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// Has `handler` run in each forked child, on the one thread that it has.
///
/// # Safety
///
/// The handler takes no lock and allocates nothing.
pub(crate) unsafe fn in_every_child(_handler: extern "C" fn()) {
    #[cfg(unix)]
    // SAFETY: the handler takes no lock and allocates nothing, so it may run in a forked child.
    unsafe {
        libc::pthread_atfork(None, None, Some(_handler))
    };
}

/// The process that something was made in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Process {
        extern "C" fn count() {
            FORKS.fetch_add(1, Relaxed);
        }
        static WATCH: Once = Once::new();
        // SAFETY: the handler only adds to an atomic.
        WATCH.call_once(|| unsafe { in_every_child(count) });
        Process(FORKS.load(Relaxed))
    }

    /// Whether the caller is a forked child of that process.
    #[inline]
    pub(crate) fn forked(self) -> bool {
        self.0 != FORKS.load(Relaxed)
    }

    #[inline]
    pub(crate) fn check(self) -> Result<()> {
        if self.forked() { Err(Error::Forked { buffer: Returned::NONE }) } else { Ok(()) }
    }
}

/// A static of which each process has its own. A forked child starts afresh, since the value that it
/// inherited may be locked, or count on threads that it lacks.
pub(crate) struct PerProcess<T>(AtomicPtr<(Process, T)>);

impl<T: Default + Send + Sync> PerProcess<T> {
    pub(crate) const fn new() -> Self {
        PerProcess(AtomicPtr::new(std::ptr::null_mut()))
    }

    #[inline]
    pub(crate) fn get(&'static self) -> &'static T {
        loop {
            let known = self.0.load(Acquire);
            // SAFETY: the pointer is null, or to a value that was leaked below and is never changed.
            match unsafe { known.as_ref() } {
                Some((process, value)) if !process.forked() => return value,
                // No lock is taken, which a fork could leave locked. The loser of a race leaks its value.
                _ => {
                    let new = Box::leak(Box::new((Process::current(), T::default())));
                    _ = self.0.compare_exchange(known, new, Release, Relaxed);
                }
            }
        }
    }
}
