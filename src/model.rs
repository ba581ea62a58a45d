//! The parts that loom's models cannot reach through an unpinned pool.

#![allow(missing_debug_implementations, reason = "only the models use these")]

use crate::base::{lock, sync};
use crate::cuda::order;

/// Says whether the system of this thread's later models has `membarrier`.
pub fn assume_membarrier(is_there: bool) {
    sync::barrier::IS_ASYMMETRIC.set(is_there);
}

pub fn acquire_if(are_gone: bool) -> bool {
    sync::acquire_if(are_gone)
}

/// The real central lock. Inside a pool, loom's mutex stands in for it.
#[derive(Default)]
pub struct Lock(lock::Lock<()>);

impl Lock {
    pub fn try_lock(&self) -> Option<impl Sized> {
        self.0.try_lock()
    }
}

#[derive(Clone)]
pub struct Guards(order::Guards);

impl Guards {
    pub fn counting(guards: usize) -> Guards {
        Guards(order::Guards::counting(guards))
    }

    pub fn remove(self) {
        self.0.remove();
    }

    pub fn any(&self) -> bool {
        self.0.any()
    }
}
