//! What the pool's own calls and a device lease tell each other about a guard.
//!
//! cudarc's `SyncOnDrop` borrows an event and reports to no one when it drops, so a lease cannot
//! tell when it may reuse that event. The pool's own calls can do better, but they reach the lease
//! through cudarc's traits. So the lease leaves its count of guards in a thread-local, where the
//! caller finds it straight afterwards.

use std::{
    cell::Cell,
    ptr,
    sync::{
        Arc,
        atomic::Ordering::{Acquire, Relaxed, Release},
    },
};

use cudarc::driver::CudaEvent;

use crate::base::sync::AtomicUsize;

thread_local! {
    /// The address of the event in this thread's latest guard, and that event's count.
    static LATEST: Cell<Option<(usize, Guards)>> = const { Cell::new(None) };
    /// Whether one of the pool's own calls is asking for a guard.
    static ASKING: Cell<bool> = const { Cell::new(false) };
}

/// Calls `ask` for a guard whose event the caller will record by itself.
#[inline]
pub(super) fn for_the_pool<R>(ask: impl FnOnce() -> R) -> R {
    struct Reset;
    impl Drop for Reset {
        #[inline]
        fn drop(&mut self) {
            ASKING.set(false);
        }
    }
    let _reset = Reset;
    ASKING.set(true);
    ask()
}

/// How many guards may still borrow one event.
#[derive(Clone, Default)]
pub(crate) struct Guards(Arc<AtomicUsize>);

impl Guards {
    #[cfg(pinpool_loom)]
    pub(crate) fn counting(guards: usize) -> Guards {
        Guards(Arc::new(guards.into()))
    }

    /// Whether the guard being made is for a caller that records its event, whatever cudarc does.
    pub(crate) fn are_for_the_pool() -> bool {
        ASKING.get()
    }

    /// Counts a guard for `event` that this thread is about to hand out.
    pub(crate) fn add(&self, event: &CudaEvent) {
        self.0.fetch_add(1, Relaxed);
        _ = LATEST.try_with(|latest| latest.set(Some((ptr::from_ref(event).addr(), self.clone()))));
    }

    /// The count of the guard that this thread was just given, if that is for `event`.
    pub(crate) fn of_latest(event: &CudaEvent) -> Option<Guards> {
        let (address, guards) = LATEST.try_with(Cell::take).ok()??;
        (address == ptr::from_ref(event).addr()).then_some(guards)
    }

    /// Says that one guard is gone. Whoever sees that also sees the event's record.
    pub(crate) fn remove(self) {
        self.0.fetch_sub(1, Release);
    }

    /// Says that all are gone, which the lease knows once it has been borrowed exclusively.
    pub(crate) fn clear(&self) {
        self.0.store(0, Relaxed);
    }

    pub(crate) fn any(&self) -> bool {
        self.0.load(Acquire) > 0
    }
}
