//! The cores that a thread may use.

use std::{cell::Cell, num::NonZero, thread};

#[cfg(all(target_os = "linux", not(miri)))]
use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Cores {
    /// How many can be kept busy: the affinity mask's, or fewer under a container's quota.
    pub(crate) count: usize,
    #[cfg(all(target_os = "linux", not(miri)))]
    mask: Option<CpuSet>,
}

thread_local!(static KNOWN: Cell<Option<Cores>> = const { Cell::new(None) });

/// Makes this thread share out its work as if it had `count` cores, so that tests on a small machine
/// take the routes of a large one.
#[cfg(feature = "__audit")]
pub fn assume_cores(count: usize) {
    KNOWN.set(Some(Cores::of_this_thread().with_count(count)));
}

impl Cores {
    /// A launcher may bind each rank to its own cores at any time, so the mask is read at every call.
    /// The count takes several files to find, and is kept for as long as the mask stays the same.
    pub(crate) fn of_this_thread() -> Cores {
        let now = Cores {
            count: 0,
            #[cfg(all(target_os = "linux", not(miri)))]
            mask: sched_getaffinity(None).ok(),
        };
        let known = KNOWN.get().filter(|&known| known == now.with_count(known.count));
        let count = || thread::available_parallelism().map_or(1, NonZero::get);
        let cores = known.unwrap_or_else(|| now.with_count(count()));
        KNOWN.set(Some(cores));
        cores
    }

    fn with_count(mut self, count: usize) -> Cores {
        self.count = count;
        self
    }

    pub(super) fn keep_this_thread_to(self) {
        #[cfg(all(target_os = "linux", not(miri)))]
        self.mask.inspect(|mask| _ = sched_setaffinity(None, mask));
    }
}
