//! Telling a forked child from its parent.
//!
//! A child inherits locks that no thread will release, a driver that cannot be used, and pinned
//! memory that the parent still shares. So it leaves all that it inherited alone.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::{Error, Result, error::Returned};

/// How many forks lie between the first process and this one. Written only in a child that has
/// one thread, so no ordering is needed.
static FORKS: AtomicU32 = AtomicU32::new(0);

/// The process that something was made in.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process(u32);

impl Process {
    pub(crate) fn current() -> Process {
        #[cfg(unix)]
        {
            extern "C" fn count() {
                FORKS.fetch_add(1, Relaxed);
            }
            static WATCH: std::sync::Once = std::sync::Once::new();
            // SAFETY: the handler only adds to an atomic, which is safe in a forked child.
            WATCH.call_once(|| unsafe { _ = libc::pthread_atfork(None, None, Some(count)) });
        }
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
