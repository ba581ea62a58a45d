//! Telling a forked child from its parent.
//!
//! A child inherits locks that no thread will release, a driver that cannot be used, and pinned
//! memory that the parent still shares. So it leaves all that it inherited alone.

use std::sync::{
    Once,
    atomic::{AtomicU32, Ordering::Relaxed},
};

use crate::{Error, Result, error::Returned};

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
